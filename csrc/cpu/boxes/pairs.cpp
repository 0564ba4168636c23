// Cuts the operators on pairs of boxes into tasks.
#include "ops/boxes/pairs.h"

#include <ATen/ops/scalar_tensor.h>

#include <algorithm>
#include <numeric>

#include "cpu/base/parallel.h"
#include "cpu/base/scratch.h"
#include "cpu/base/tensors.h"
#include "cpu/boxes/simd/pairs.h"

namespace mylib::cpu {
namespace {

constexpr int64_t kPairedRowsPerTask = 2048;
constexpr int64_t kFewestPairsForThreads = 16384;
constexpr int64_t kSlopesPerTask = 512;  // a pair's slopes cost many times its value
constexpr int64_t kWidestVectorBytes = 64;

BoxSpan span_of(int64_t index, int64_t length, int64_t total) {
  return {index * length, std::min(length, total - index * length)};
}

// Integer boxes are computed in double and give floats, so those go through a buffer.
template <typename Kernels, typename T, typename Result>
void fill_matrices(const Pairs& pairs, Result* values) {
  const int64_t rows = pairs.first.count, columns = pairs.second.count;
  const int64_t row_tiles = ceil_div(rows, kMostTileRows), tiles = row_tiles * ceil_div(columns, kMostTileColumns);
  const auto fill_tiles = [&](TaskQueue& tasks) {
    constexpr bool kDirect = std::is_same_v<T, Result>;
    const Scratch<T> buffer(kDirect ? 0 : std::min(rows, kMostTileRows) * std::min(columns, kMostTileColumns));
    // Rows run fastest, so that threads fault different pages in.
    for (int64_t task; tasks.next(task);) {
      const int64_t entry = task / tiles;
      const BoxSpan down = span_of(task % row_tiles, kMostTileRows, rows);
      const BoxSpan across = span_of(task % tiles / row_tiles, kMostTileColumns, columns);
      Result* corner = values + (entry * rows + down.begin) * columns + across.begin;
      if constexpr (kDirect) {
        Kernels::tile(pairs, entry, down, across, corner, columns);
      } else {
        Kernels::tile(pairs, entry, down, across, buffer.data(), across.count);
        for (int64_t i = 0; i < down.count; ++i)
          std::copy_n(&buffer[i * across.count], across.count, corner + i * columns);
      }
    }
  };
  parallel_workers(pairs.batch * tiles, fill_tiles, pairs.batch * rows * columns >= kFewestPairsForThreads);
}

// Calls `take(task, span, values)` for each task's rows.
template <typename Kernels, typename T, typename Take>
void visit_paired(const Pairs& pairs, Take take) {
  parallel_tasks(ceil_div(pairs.first.count, kPairedRowsPerTask), [&](int64_t task) {
    const BoxSpan rows = span_of(task, kPairedRowsPerTask, pairs.first.count);
    T values[kPairedRowsPerTask];
    Kernels::paired(pairs, rows, values);
    take(task, rows, values);
  });
}

template <typename Kernels, typename T>
at::Tensor summed_values(const Pairs& pairs) {
  std::vector<double> sums(ceil_div(pairs.first.count, kPairedRowsPerTask));
  visit_paired<Kernels, T>(pairs, [&](int64_t task, BoxSpan rows, const T* values) {
    sums[task] = std::accumulate(values, values + rows.count, 0.0);
  });
  return at::scalar_tensor(std::accumulate(sums.begin(), sums.end(), 0.0), at::kDouble);
}

template <typename Kernels, typename T, typename Result>
void fill_values(const Pairs& pairs, Result* result) {
  if (!pairs.paired) return fill_matrices<Kernels, T>(pairs, result);
  visit_paired<Kernels, T>(
      pairs, [&](int64_t, BoxSpan rows, const T* values) { std::copy_n(values, rows.count, result + rows.begin); });
}

at::Tensor values(const Pairs& pairs, const at::Tensor& like, at::IntArrayRef sizes, at::ScalarType dtype,
                  bool summed) {
  return with_compute_type(like.scalar_type(), [&](auto zero) {
    return with_isa([&](auto isa) {
      using T = decltype(zero);
      using Kernels = PairKernels<isa(), T>;
      if (summed) return summed_values<Kernels, T>(pairs);
      at::Tensor result = empty_output(sizes, dtype);
      if (dtype == at::kFloat) {
        fill_values<Kernels, T>(pairs, result.mutable_data_ptr<float>());
      } else {
        fill_values<Kernels, T>(pairs, result.mutable_data_ptr<T>());
      }
      return result;
    });
  });
}

void gradient(const Pairs& pairs, const at::Tensor& like, const PairGradient& wanted) {
  const int64_t count = (wanted.of_first ? pairs.first : pairs.second).count;
  const int64_t partners = pairs.paired ? 1 : (wanted.of_first ? pairs.second : pairs.first).count;
  const int64_t lanes = kWidestVectorBytes / like.element_size();
  const int64_t length = round_up(ceil_div(kSlopesPerTask, std::max<int64_t>(partners, 1)), lanes);
  const int64_t spans = ceil_div(count, length);
  parallel_tasks(pairs.batch * spans, [&](int64_t task) {
    with_compute_type(like.scalar_type(), [&](auto zero) {
      with_isa([&](auto isa) {
        PairKernels<isa(), decltype(zero)>::gradient(pairs, wanted, task / spans, span_of(task % spans, length, count));
      });
    });
  });
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, CPU, m) {
  register_pair_kernels(m, {values, gradient});
}

}  // namespace mylib::cpu
