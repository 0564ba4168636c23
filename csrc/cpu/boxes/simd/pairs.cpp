// The loops of common/box_pairs.h, with boxes in the lanes.
//
// A tile of the matrix turns its rows and columns into shapes once, so a pair costs only its formula. A gradient takes
// a vector of one side's boxes through their partners in order, so it needs no atomics and no second matrix.
#include "cpu/boxes/simd/pairs.h"

#include <cstring>
#include <new>
#include <numeric>
#include <optional>

#include "cpu/base/simd/lanes.h"
#include "cpu/base/simd/prefetch.h"

namespace mylib::cpu {
namespace {

template <typename F, typename T>
using ShapeLanes = typename F::template Shape<Lanes<T>>;

template <typename T>
C10_ALWAYS_INLINE void load_boxes(const T* rows, int width, int64_t count, Lanes<T>* columns) {
  for (int c = 0; c < width; ++c) columns[c] = gather_lanes(rows + c, width, count);
}

template <typename F, typename T>
MYLIB_FLATTEN C10_NOINLINE void make_shapes(F formula, const T* rows, int64_t count, ShapeLanes<F, T>* shapes) {
  for (int64_t i = 0; i < count; i += kLaneCount<T>) {
    Lanes<T> columns[F::kColumns];
    load_boxes(rows + i * F::kColumns, F::kColumns, count - i, columns);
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
  T overhanging[kMostTileColumns];
  make_shapes(formula, first, rows, row_shapes.at);
  make_shapes(formula, second, columns, column_shapes.at);
  for (int64_t i = 0; i < rows; ++i, values += stride) {
    const ShapeLanes<F, T> row = broadcast<T>(row_shapes.at, i);
    // Where rows are adjacent, a row's last vector may run into the next ones, which are written later.
    const int64_t room = stride == columns ? (rows - i) * columns : columns;
    T* target = room >= round_up(columns, kLaneCount<T>) ? values : overhanging;
    const ShapeLanes<F, T>* column = column_shapes.at;
    for (int64_t j = 0; j < columns; j += kLaneCount<T>) {
      prefetch(values, stride + j, 1);
      store_lanes(target + j, formula(row, *column++));
    }
    if (target != values) std::memcpy(values, target, columns * sizeof(T));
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
constexpr int kMostColumns = 5, kMostFields = 16;

// Room for any formula's shape of dual numbers.
template <typename T>
struct DualShape {
  alignas(64) T fields[kMostFields][kLaneCount<T>];
};

// A formula's two steps on dual numbers. A shape can cost more than the rest, so the loops below reuse it. They call
// these through pointers, and so are compiled once for each type and not for each formula.
template <typename T>
struct DualFormula {
  // The shape's slopes are along the column `variable`, or 0 if there is no such column.
  void (*make_shape)(const PairOptions&, const Lanes<T>* columns, int variable, DualShape<T>& shape);
  Lanes<T> (*slope)(const PairOptions&, const DualShape<T>& first, const DualShape<T>& second);

  template <typename F>
  explicit DualFormula(F) : make_shape(make_shape_by<F>), slope(slope_by<F>) {}

 private:
  template <typename F>
  using Shape = typename F::template Shape<Dual<Lanes<T>>>;

  template <typename F>
  MYLIB_FLATTEN static void make_shape_by(const PairOptions& options, const Lanes<T>* columns, int variable,
                                          DualShape<T>& shape) {
    static_assert(sizeof(Shape<F>) <= sizeof(DualShape<T>));
    Dual<Lanes<T>> row[F::kColumns];
    for (int c = 0; c < F::kColumns; ++c) row[c] = {columns[c], Lanes<T>(variable == c ? 1 : 0)};
    new (&shape) Shape<F>(F{options}.shape_of(row));
  }

  template <typename F>
  MYLIB_FLATTEN static Lanes<T> slope_by(const PairOptions& options, const DualShape<T>& first,
                                         const DualShape<T>& second) {
    return F{options}(reinterpret_cast<const Shape<F>&>(first), reinterpret_cast<const Shape<F>&>(second)).slope;
  }
};

// A vector of boxes of the side whose gradient is wanted, as a shape for each of their columns.
template <typename T>
class OwnBoxes {
 public:
  OwnBoxes(const DualFormula<T>& formula, const Pairs& pairs, bool are_first, const Lanes<T>* columns)
      : formula_(formula), options_(pairs.options), are_first_(are_first) {
    for (int c = 0; c < columns_of(pairs.formula); ++c) formula.make_shape(options_, columns, c, shapes_[c]);
  }

  Lanes<T> slope(int column, const DualShape<T>& partner) const {
    return are_first_ ? formula_.slope(options_, shapes_[column], partner)
                      : formula_.slope(options_, partner, shapes_[column]);
  }

 private:
  const DualFormula<T>& formula_;
  const PairOptions& options_;
  const bool are_first_;
  DualShape<T> shapes_[kMostColumns];
};

// The shapes of up to a vector of partners.
template <typename T>
void load_partners(const DualFormula<T>& formula, const Pairs& pairs, const T* rows, int64_t count,
                   DualShape<T>& shape) {
  Lanes<T> columns[kMostColumns];
  load_boxes(rows, columns_of(pairs.formula), count, columns);
  formula.make_shape(pairs.options, columns, -1, shape);
}

struct GradientLists {
  const BoxList &own, &partners;
};

GradientLists lists_for(const PairGradient& wanted, const Pairs& pairs) {
  return wanted.of_first ? GradientLists{pairs.first, pairs.second} : GradientLists{pairs.second, pairs.first};
}

// For a box that has too few companions to fill a vector: its partners take the lanes.
template <typename T>
void fill_gradient_of_one(const DualFormula<T>& formula, const Pairs& pairs, const PairGradient& wanted, int64_t entry,
                          int64_t box) {
  using V = Lanes<T>;
  const int columns = columns_of(pairs.formula);
  const auto [own_list, partner_list] = lists_for(wanted, pairs);
  const T* upstream = static_cast<const T*>(wanted.upstream) + entry * wanted.entry_stride + box * wanted.own_stride;
  V row[kMostColumns];
  for (int c = 0; c < columns; ++c) row[c] = V(own_list.row<T>(entry, box, columns)[c]);
  const OwnBoxes<T> own(formula, pairs, wanted.of_first, row);
  DualShape<T> partners;
  double totals[kMostColumns] = {};
  for (int64_t j = 0; j < partner_list.count; j += kLaneCount<T>) {
    const int64_t count = lesser(kLaneCount<T>, partner_list.count - j);
    load_partners(formula, pairs, partner_list.row<T>(entry, j, columns), count, partners);
    const V weight = gather_lanes(upstream + j * wanted.partner_stride, wanted.partner_stride, count);
    for (int c = 0; c < columns; ++c) {
      T terms[kLaneCount<T>];
      store_lanes(terms, weight * own.slope(c, partners));
      totals[c] += std::accumulate(terms, terms + count, T(0));
    }
  }
  T* target = static_cast<T*>(wanted.gradient) + (entry * own_list.count + box) * columns;
  for (int c = 0; c < columns; ++c) target[c] = static_cast<T>(totals[c]) * static_cast<T>(wanted.scale);
}

template <typename T>
void fill_gradient(const DualFormula<T>& formula, const Pairs& pairs, const PairGradient& wanted, int64_t entry,
                   BoxSpan boxes) {
  using V = Lanes<T>;
  const int columns = columns_of(pairs.formula);
  const auto [own_list, partner_list] = lists_for(wanted, pairs);
  const int64_t partners = pairs.paired ? 1 : partner_list.count, end = boxes.begin + boxes.count;
  V rows[kMostColumns], total[kMostColumns], run[kMostColumns];
  DualShape<T> partner, next_partners = {};
  for (int64_t i = boxes.begin; i < end; i += kLaneCount<T>) {
    const T* upstream = static_cast<const T*>(wanted.upstream) + entry * wanted.entry_stride + i * wanted.own_stride;
    load_boxes(own_list.row<T>(entry, i, columns), columns, end - i, rows);
    const OwnBoxes<T> own(formula, pairs, wanted.of_first, rows);
    for (int c = 0; c < columns; ++c) total[c] = run[c] = V(0);
    for (int64_t j = 0; j < partners; ++j) {
      if (pairs.paired) {
        load_partners(formula, pairs, partner_list.row<T>(entry, i, columns), end - i, partner);
      } else {
        const int64_t lane = j % kLaneCount<T>;
        if (lane == 0)
          load_partners(formula, pairs, partner_list.row<T>(entry, j, columns), partners - j, next_partners);
        for (int field = 0; field < kMostFields; ++field)
          store_lanes(partner.fields[field], V(next_partners.fields[field][lane]));
      }
      const V weight = gather_lanes(upstream + j * wanted.partner_stride, wanted.own_stride, end - i);
      for (int c = 0; c < columns; ++c) {
        run[c] = run[c] + weight * own.slope(c, partner);
        if ((j + 1) % kPartnersPerRun == 0) total[c] = total[c] + run[c], run[c] = V(0);
      }
    }
    T* target = static_cast<T*>(wanted.gradient) + (entry * own_list.count + i) * columns;
    for (int c = 0; c < columns; ++c) {
      scatter_lanes(target + c, columns, end - i, (total[c] + run[c]) * V(static_cast<T>(wanted.scale)));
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
  std::optional<DualFormula<T>> steps;
  with_formula<T>(pairs.formula, pairs.options, [&](auto formula) { steps.emplace(formula); });
  if (pairs.paired || 2 * boxes.count > kLaneCount<T>) return fill_gradient(*steps, pairs, wanted, entry, boxes);
  for (int64_t i = 0; i < boxes.count; ++i) fill_gradient_of_one(*steps, pairs, wanted, entry, boxes.begin + i);
}

template struct PairKernels<kIsa, float>;
template struct PairKernels<kIsa, double>;

}  // namespace mylib::cpu
