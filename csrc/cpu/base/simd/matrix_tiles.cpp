#include "cpu/base/simd/matrix_tiles.h"

#include <cstring>

#include "common/host_device.h"
#include "cpu/base/simd/prefetch.h"
#include "cpu/base/simd/transpose.h"
#include "cpu/base/simd/vec.h"

namespace mylib::cpu {
namespace {

// A block of kBlockRows by kBlockVectors sums fills the registers that its operands leave.
constexpr int kBlockRows = 6;
#if defined(CPU_CAPABILITY_AVX512) || defined(__aarch64__)
constexpr int kBlockVectors = 4;
#elif defined(CPU_CAPABILITY_AVX2)
constexpr int kBlockVectors = 2;
#else
constexpr int kBlockVectors = 1;  // two SSE registers
#endif

#if defined(CPU_CAPABILITY_DEFAULT) && !defined(__aarch64__)
// Here at::vec's vectors are arrays, which the compiler keeps in memory.
template <typename T>
struct Register {
  typedef T Lanes __attribute__((vector_size(16)));
  Lanes lanes;

  Register() = default;
  explicit Register(T value) : lanes(value - Lanes{}) {}

  static constexpr int size() { return sizeof(Lanes) / sizeof(T); }
  static Register loadu(const T* source) {
    Register result;
    std::memcpy(&result.lanes, source, sizeof(Lanes));
    return result;
  }
  void store(T* target) const { std::memcpy(target, &lanes, sizeof(Lanes)); }

  friend Register operator+(Register a, Register b) { return a.lanes += b.lanes, a; }
  friend Register fmadd(Register a, Register b, Register c) { return c.lanes += a.lanes * b.lanes, c; }
};
#else
template <typename T>
using Register = Vec<T>;
#endif

template <typename T, typename Target, typename Source>
void copy_transposed(Rows<Target> target, Rows<const Source> source, int64_t rows, int64_t columns) {
  constexpr int64_t kSide = kLanes<T>;
  const int64_t whole_rows = rows - rows % kSide, whole_columns = columns - columns % kSide;
  const auto copy_square = [&](int64_t row, int64_t column) {
    Vec<T> square[kSide];
    for (int i = 0; i < kSide; ++i) square[i] = load_as<T>(source[column + i] + row);
    transpose_lanes<T>(square);
    for (int i = 0; i < kSide; ++i) store_as(target[row + i] + column, square[i]);
  };
  // Rows that lie far apart tend to share cache sets, so a band of them is finished before the next is begun.
  const bool by_target = target.pitch >= source.pitch;
  for (int64_t outer = 0; outer < (by_target ? whole_rows : whole_columns); outer += kSide) {
    for (int64_t inner = 0; inner < (by_target ? whole_columns : whole_rows); inner += kSide) {
      copy_square(by_target ? outer : inner, by_target ? inner : outer);
    }
  }
  for (int64_t column = whole_columns; column < columns; ++column) {
    for (int64_t row = 0; row < whole_rows; ++row) target[row][column] = static_cast<T>(source[column][row]);
  }
  for (int64_t row = whole_rows; row < rows; ++row) {
    for (int64_t column = 0; column < columns; ++column) target[row][column] = static_cast<T>(source[column][row]);
  }
}

template <int kRows, int kVectors, typename T>
C10_ALWAYS_INLINE void multiply_block(Rows<T> c, Rows<const T> a, Rows<const T> b, int64_t depth, bool accumulate) {
  if (depth < 1) return;  // never so; a loop that may be skipped would keep its sums in memory
  using R = Register<T>;
  constexpr int kRegisters = kVectors * kLanes<T> / R::size();
  R sums[kRows][kRegisters];
#pragma GCC unroll 6
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < kRegisters; ++j) sums[i][j] = R(0);
  }
#pragma GCC unroll 4
  for (int64_t k = 0; k < depth; ++k) {
    R right[kRegisters];
#pragma GCC unroll 4
    for (int j = 0; j < kRegisters; ++j) right[j] = R::loadu(b[k] + j * R::size());
#pragma GCC unroll 6
    for (int i = 0; i < kRows; ++i) {
      const R left(a[i][k]);
#pragma GCC unroll 4
      for (int j = 0; j < kRegisters; ++j) sums[i][j] = fmadd(left, right[j], sums[i][j]);
    }
  }
#pragma GCC unroll 6
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < kRegisters; ++j) {
      T* target = c[i] + j * R::size();
      (accumulate ? R::loadu(target) + sums[i][j] : sums[i][j]).store(target);
    }
  }
}

C10_ALWAYS_INLINE void fetch_a_row(Lookahead& ahead) {
  for (Lookahead::Region& region : ahead.regions) {
    if (region.rows == 0) continue;
    prefetch(region.data, --region.rows * region.pitch_bytes, region.row_bytes);
    return;
  }
}

// kRows rows of `a` stay in the first-level cache while all of `b` streams past them.
template <int kRows, int kVectors, typename T>
C10_NOINLINE void multiply_band(Rows<T> c, Rows<const T> a, Rows<const T> b, int64_t width, int64_t depth,
                                bool accumulate, Lookahead& ahead) {
  constexpr int64_t kStep = kVectors * kLanes<T>;
  int64_t done = 0;
  for (; done + kStep <= width; done += kStep) {
    fetch_a_row(ahead);
    multiply_block<kRows, kVectors>(c.from(0, done), a, b.from(0, done), depth, accumulate);
  }
  if constexpr (kVectors > 1) {
    if (done == width) return;
    multiply_band<kRows, kVectors / 2>(c.from(0, done), a, b.from(0, done), width - done, depth, accumulate, ahead);
  }
}

// To the nearest, and even among two, in the upper half of the word.
C10_ALWAYS_INLINE uint32_t as_bfloat16(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof(bits));
  return value != value ? 0x7fc00000 : (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
}

}  // namespace

template <Isa isa, typename T>
int64_t MatrixKernels<isa, T>::lanes() {
  return kLanes<T>;
}

template <Isa isa, typename T>
int64_t MatrixKernels<isa, T>::panel_width() {
  return kBlockVectors * kLanes<T>;
}

template <Isa isa, typename T>
void MatrixKernels<isa, T>::fill(T* target, int64_t count, T value) {
  for (int64_t i = 0; i < count; i += kLanes<T>) Vec<T>(value).store(target + i);
}

template <Isa isa, typename T>
void MatrixKernels<isa, T>::read(Rows<T> target, StoredMatrix source, int64_t rows, int64_t columns) {
  with_stored_type<T>(source.dtype, [&](auto stored) {
    using Stored = decltype(stored);
    const Rows<const Stored> from{static_cast<const Stored*>(source.data), source.row_stride};
    if (source.column_stride == 1 && columns >= kLanes<T>) {
      for (int64_t row = 0; row < rows; ++row) convert_row<T>(target[row], from[row], columns);
    } else if (source.row_stride == 1) {
      copy_transposed<T>(target, Rows<const Stored>{from.data, source.column_stride}, rows, columns);
    } else {
      for (int64_t row = 0; row < rows; ++row) {
        for (int64_t i = 0; i < columns; ++i) target[row][i] = static_cast<T>(from[row][i * source.column_stride]);
      }
    }
  });
}

template <Isa isa, typename T>
void MatrixKernels<isa, T>::write(StoredMatrix target, Rows<const T> source, int64_t rows, int64_t columns) {
  with_stored_type<T>(target.dtype, [&](auto stored) {
    using Stored = decltype(stored);
    const Rows<Stored> to{static_cast<Stored*>(target.data), target.row_stride};
    if (target.column_stride == 1 && columns >= kLanes<T>) {
      for (int64_t row = 0; row < rows; ++row) convert_row<T>(to[row], source[row], columns);
    } else if (target.row_stride == 1) {
      copy_transposed<T>(Rows<Stored>{to.data, target.column_stride}, source, columns, rows);
    } else {
      for (int64_t row = 0; row < rows; ++row) {
        for (int64_t i = 0; i < columns; ++i) to[row][i * target.column_stride] = source[row][i];
      }
    }
  });
}

template <Isa isa, typename T>
void MatrixKernels<isa, T>::pair_rows(Rows<uint32_t> target, Rows<const T> source, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; row += 2) {
    const bool has_partner = row + 1 < rows;
    const T *upper = source[row], *lower = source[row + has_partner];
    const uint32_t kept = has_partner ? ~0u : 0;
    uint32_t* pairs = target[row / 2];
#pragma omp simd
    for (int64_t i = 0; i < columns; ++i) pairs[i] = as_bfloat16(upper[i]) >> 16 | (as_bfloat16(lower[i]) & kept);
  }
}

template <Isa isa, typename T>
void MatrixKernels<isa, T>::multiply(Rows<T> c, Rows<const T> a, Rows<const T> b, ProductSize size, bool accumulate,
                                     Lookahead& ahead) {
  const int64_t width = round_up(size.n, kLanes<T>);
  // Fewer rows take wider blocks, to keep enough independent sums in flight.
  constexpr int kWide = kBlockVectors == 1 ? 2 : 4;
  for (int64_t row = 0; row < size.m;) {
    const int64_t left = size.m - row;
    if (left >= kBlockRows && left != 8) {  // 4 + 4 is faster than 6 + 2
      multiply_band<kBlockRows, kBlockVectors>(c.from(row), a.from(row), b, width, size.k, accumulate, ahead);
      row += kBlockRows;
    } else if (left >= 4) {
      multiply_band<4, kBlockVectors>(c.from(row), a.from(row), b, width, size.k, accumulate, ahead);
      row += 4;
    } else if (left >= 2) {
      multiply_band<2, kWide>(c.from(row), a.from(row), b, width, size.k, accumulate, ahead);
      row += 2;
    } else {
      multiply_band<1, kWide>(c.from(row), a.from(row), b, width, size.k, accumulate, ahead);
      row += 1;
    }
  }
}

template <Isa isa, typename T>
void MatrixKernels<isa, T>::add_row_products(Rows<T> c, Rows<const T> a, Rows<const T> b, ProductSize size) {
  constexpr int64_t kSide = kLanes<T>;
  for (int64_t first = 0; first < size.m; first += kSide) {
    const int64_t count = size.m - first < kSide ? size.m - first : kSide;
    for (int64_t column = 0; column < size.n; ++column) {
      Vec<T> sums[kSide];
      for (int i = 0; i < kSide; ++i) {
        Vec<T> sum(0);
        for (int64_t k = 0; i < count && k < size.k; k += kSide) {
          sum = fmadd(Vec<T>::loadu(a[first + i] + k), Vec<T>::loadu(b[column] + k), sum);
        }
        sums[i] = sum;
      }
      T totals[kSide];
      sum_each<T>(sums).store(totals);
      for (int i = 0; i < count; ++i) c[first + i][column] += totals[i];
    }
  }
}

template struct MatrixKernels<kIsa, float>;
template struct MatrixKernels<kIsa, double>;

}  // namespace mylib::cpu
