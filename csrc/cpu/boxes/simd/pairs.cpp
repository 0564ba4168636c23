// The loops of common/box_pairs.h, with boxes in the lanes.
//
// A tile of the matrix turns its rows and columns into shapes once, so a pair costs only its formula. A gradient takes
// a vector of one side's boxes through their partners in order, so it needs no atomics and no second matrix.
#include "cpu/boxes/simd/pairs.h"

#include <cstring>

#include "cpu/base/simd/lanes.h"

namespace mylib::cpu {
namespace {

template <typename F, typename T>
using ShapeLanes = typename F::template Shape<Lanes<T>>;

template <int kColumns, typename T>
C10_ALWAYS_INLINE void load_boxes(const T* rows, int64_t count, Lanes<T>* columns) {
  for (int c = 0; c < kColumns; ++c) columns[c] = gather_lanes(rows + c, kColumns, count);
}

template <typename F, typename T>
MYLIB_FLATTEN C10_NOINLINE void make_shapes(F formula, const T* rows, int64_t count, ShapeLanes<F, T>* shapes) {
  for (int64_t i = 0; i < count; i += kLaneCount<T>) {
    Lanes<T> columns[F::kColumns];
    load_boxes<F::kColumns>(rows + i * F::kColumns, count - i, columns);
    *shapes++ = formula.shape_of(columns);
  }
}

// One of the shapes, in every lane. A shape is nothing but numbers.
template <typename T, typename Shape>
C10_ALWAYS_INLINE Shape broadcast(const Shape* shapes, int64_t index) {
  constexpr int kFields = sizeof(Shape) / sizeof(Lanes<T>);
  const char* first = reinterpret_cast<const char*>(shapes + index / kLaneCount<T>) + index % kLaneCount<T> * sizeof(T);
  Shape shape;
  for (int field = 0; field < kFields; ++field) {
    T value;
    std::memcpy(&value, first + field * sizeof(Lanes<T>), sizeof(T));
    reinterpret_cast<Lanes<T>*>(&shape)[field] = Lanes<T>(value);
  }
  return shape;
}

// Room for shapes, which is not cleared as an array of vectors would be.
template <typename F, typename T, int64_t kCount>
union Shapes {
  Shapes() {}  // NOLINT
  ShapeLanes<F, T> at[kCount / kLaneCount<T>];
};

template <typename F, typename T>
MYLIB_FLATTEN void fill_tile(const F formula, const T* first, int64_t rows, const T* second, int64_t columns, T* values,
                             int64_t stride) {
  Shapes<F, T, kMostTileRows> row_shapes;
  Shapes<F, T, kMostTileColumns> column_shapes;
  make_shapes(formula, first, rows, row_shapes.at);
  make_shapes(formula, second, columns, column_shapes.at);
  for (int64_t i = 0; i < rows; ++i, values += stride) {
    const ShapeLanes<F, T> row = broadcast<T>(row_shapes.at, i);
    // Where rows are adjacent, a row's last vector may run into the next ones, which are written later.
    const int64_t room = stride == columns ? (rows - i) * columns : columns;
    const ShapeLanes<F, T>* column = column_shapes.at;
    for (int64_t j = 0; j < columns; j += kLaneCount<T>)
      scatter_lanes(values + j, 1, room - j, formula(row, *column++));
  }
}

template <typename F, typename T>
MYLIB_FLATTEN void fill_paired(const F formula, const T* first, const T* second, int64_t count, T* values) {
  Shapes<F, T, kMostTileRows> a, b;
  for (int64_t begin = 0; begin < count; begin += kMostTileRows) {
    const int64_t rows = lesser(kMostTileRows, count - begin);
    make_shapes(formula, first + begin * F::kColumns, rows, a.at);
    make_shapes(formula, second + begin * F::kColumns, rows, b.at);
    for (int64_t i = 0; i * kLaneCount<T> < rows; ++i) {
      scatter_lanes(values + begin + i * kLaneCount<T>, 1, rows - i * kLaneCount<T>, formula(a.at[i], b.at[i]));
    }
  }
}

// Adding runs of this many terms, and then the runs, keeps a long sum accurate.
constexpr int64_t kPartnersPerRun = 256;

template <typename T, typename F>
void fill_gradient(const F formula, const Pairs& pairs, const PairGradient& wanted, int64_t entry, BoxSpan boxes) {
  using V = Lanes<T>;
  constexpr int kColumns = F::kColumns;
  const BoxList &own_list = wanted.of_first ? pairs.first : pairs.second,
                &partner_list = wanted.of_first ? pairs.second : pairs.first;
  const int64_t partners = pairs.paired ? 1 : partner_list.count, end = boxes.begin + boxes.count;
  for (int64_t i = boxes.begin; i < end; i += kLaneCount<T>) {
    const T* upstream = static_cast<const T*>(wanted.upstream) + entry * wanted.entry_stride + i * wanted.own_stride;
    V own[kColumns], partner[kColumns], total[kColumns], run[kColumns];
    load_boxes<kColumns>(own_list.row<T>(entry, i, kColumns), end - i, own);
    for (int c = 0; c < kColumns; ++c) total[c] = run[c] = V(0);
    for (int64_t j = 0; j < partners; ++j) {
      if (pairs.paired) {
        load_boxes<kColumns>(partner_list.row<T>(entry, i, kColumns), end - i, partner);
      } else {
        for (int c = 0; c < kColumns; ++c) partner[c] = V(partner_list.row<T>(entry, j, kColumns)[c]);
      }
      const V weight = gather_lanes(upstream + j * wanted.partner_stride, wanted.own_stride, end - i);
      const auto value = slopes_of(formula, own, partner, wanted.of_first);
      for (int c = 0; c < kColumns; ++c) run[c] = run[c] + value.slopes[c] * weight;
      if ((j + 1) % kPartnersPerRun != 0) continue;
      for (int c = 0; c < kColumns; ++c) total[c] = total[c] + run[c], run[c] = V(0);
    }
    T* target = static_cast<T*>(wanted.gradient) + (entry * own_list.count + i) * kColumns;
    for (int c = 0; c < kColumns; ++c) {
      scatter_lanes(target + c, kColumns, end - i, (total[c] + run[c]) * V(static_cast<T>(wanted.scale)));
    }
  }
}

}  // namespace

template <Isa isa, typename T>
void PairKernels<isa, T>::tile(const Pairs& pairs, int64_t entry, BoxSpan rows, BoxSpan columns, T* values,
                               int64_t stride) {
  with_formula<T>(pairs.formula, pairs.options, [&](auto formula) {
    constexpr int kColumns = decltype(formula)::kColumns;
    if constexpr (!decltype(formula)::kIsLoss) {
      fill_tile(formula, pairs.first.row<T>(entry, rows.begin, kColumns), rows.count,
                pairs.second.row<T>(entry, columns.begin, kColumns), columns.count, values, stride);
    }
  });
}

template <Isa isa, typename T>
void PairKernels<isa, T>::paired(const Pairs& pairs, BoxSpan rows, T* values) {
  with_formula<T>(pairs.formula, pairs.options, [&](auto formula) {
    constexpr int kColumns = decltype(formula)::kColumns;
    fill_paired(formula, pairs.first.row<T>(0, rows.begin, kColumns), pairs.second.row<T>(0, rows.begin, kColumns),
                rows.count, values);
  });
}

template <Isa isa, typename T>
void PairKernels<isa, T>::gradient(const Pairs& pairs, const PairGradient& wanted, int64_t entry, BoxSpan boxes) {
  with_formula<T>(pairs.formula, pairs.options,
                  [&](auto formula) { fill_gradient<T>(formula, pairs, wanted, entry, boxes); });
}

template struct PairKernels<kIsa, float>;
template struct PairKernels<kIsa, double>;

}  // namespace mylib::cpu
