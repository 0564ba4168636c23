// One driver for every function of two boxes: each against each, or row by row, and the gradient of either side.
//
// An operator is a formula (common/box_formulas.h), a name below and a line in ops/boxes/pairs.cpp. The loops are in
// cpu/boxes/simd/pairs.cpp and cuda/boxes/pairs.cu. They get the gradient by running the formula on dual numbers.
#pragma once

#include <cstdint>
#include <type_traits>

#include "common/box_formulas.h"
#include "common/dual.h"
#include "common/rotated_formulas.h"

namespace mylib {

enum class Formula {
  kIou,
  kGeneralizedIou,
  kDistanceIou,
  kCompleteIou,
  kProbIou,
  kGeneralizedLoss,
  kDistanceLoss,
  kCompleteLoss,
  kRotatedLoss,
};

constexpr int columns_of(Formula formula) {
  return formula == Formula::kProbIou || formula == Formula::kRotatedLoss ? 5 : 4;
}

// Calls `body(formula)`, for a formula that is computed in T.
template <typename T, typename Body>
void with_formula(Formula formula, const PairOptions& options, Body&& body) {
  switch (formula) {
    case Formula::kIou:
      return body(Iou{options});
    case Formula::kGeneralizedIou:
      return body(PenalisedIou<Penalty::kHull, false>{options});
    case Formula::kDistanceIou:
      return body(PenalisedIou<Penalty::kDistance, false>{options});
    case Formula::kCompleteIou:
      return body(CompleteIou{options});
    case Formula::kProbIou:
      return body(ProbIou{options});
    case Formula::kGeneralizedLoss:
      return body(PenalisedIou<Penalty::kHull, true>{options});
    case Formula::kDistanceLoss:
      return body(PenalisedIou<Penalty::kDistance, true>{options});
    case Formula::kCompleteLoss:
      return body(PenalisedIou<Penalty::kDistanceAndAspect, true>{options});
    case Formula::kRotatedLoss:
      if constexpr (std::is_same_v<T, double>) body(RotatedIouLoss{options});
  }
}

// Contiguous boxes of float or double, for each entry of a batch.
struct BoxList {
  const void* boxes;
  int64_t count;
  bool is_shared;  // one list serves the whole batch

  template <typename T>
  MYLIB_HOST_DEVICE const T* row(int64_t entry, int64_t index, int columns) const {
    return static_cast<const T*>(boxes) + ((is_shared ? 0 : entry * count) + index) * columns;
  }
};

// The values are [batch, first.count, second.count] or, paired, [first.count] in a batch of one.
struct Pairs {
  Formula formula;
  PairOptions options;
  bool paired;
  int64_t batch;
  BoxList first, second;
};

// The gradient of one side's boxes. A box's partners are all of the other side or, paired, the one in its row.
struct PairGradient {
  bool of_first;
  const void* upstream;
  int64_t entry_stride, own_stride, partner_stride;  // in `upstream`
  double scale;
  void* gradient;  // [batch, boxes of that side, columns]
};

// The slope of a formula along one of the numbers of two boxes, counted from the first's to the second's.
template <typename F, typename V>
MYLIB_HOST_DEVICE V slope_of(const F& formula, const V* first, const V* second, int variable) {
  Dual<V> a[F::kColumns], b[F::kColumns];
  for (int c = 0; c < F::kColumns; ++c) {
    a[c] = {first[c], V(variable == c ? 1 : 0)};
    b[c] = {second[c], V(variable == F::kColumns + c ? 1 : 0)};
  }
  return formula(formula.shape_of(a), formula.shape_of(b)).slope;
}

}  // namespace mylib
