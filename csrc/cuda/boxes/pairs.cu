// The loops of common/box_pairs.h. No sum uses atomics, so gradients have the same bits on every run.
#include "cuda/boxes/pairs.h"

#include "cuda/base/collective.cuh"
#include "cuda/base/launch.cuh"

namespace mylib::cuda {
namespace {

constexpr int kThreads = 128, kRowsPerTask = 16;
constexpr int kBlocksWithoutSpills = 4;  // on a multiprocessor; left to itself, ptxas aims for more

template <typename T>
struct Values {
  void* data;
  bool wide;

  __device__ void set(int64_t index, T value) const {
    if (std::is_same_v<T, double> && wide) {
      static_cast<double*>(data)[index] = value;
    } else {
      static_cast<float*>(data)[index] = static_cast<float>(value);
    }
  }
};

template <typename F, typename T>
__global__ void __launch_bounds__(kThreads) paired_values(F formula, Pairs p, Values<T> values) {
  for (int64_t i : grid_stride(p.first.count)) {
    values.set(i, formula(formula.shape_of(p.first.row<T>(0, i, F::kColumns)),
                          formula.shape_of(p.second.row<T>(0, i, F::kColumns))));
  }
}

// A thread holds one column's shape while it goes down a few rows, whose shapes the block shares.
template <typename F, typename T>
__global__ void __launch_bounds__(kThreads, kBlocksWithoutSpills)
    matrix_values(F formula, Pairs p, Values<T> values, int64_t row_tasks, int64_t column_tasks) {
  __shared__ typename F::template Shape<T> rows[kRowsPerTask];
  for (int64_t task : block_stride(p.batch * row_tasks * column_tasks)) {
    const int64_t entry = task / column_tasks / row_tasks, top = task / column_tasks % row_tasks * kRowsPerTask;
    const int64_t column = task % column_tasks * kThreads + threadIdx.x;
    const int height = static_cast<int>(lesser<int64_t>(kRowsPerTask, p.first.count - top));
    for (int i : thread_stride(height)) rows[i] = formula.shape_of(p.first.row<T>(entry, top + i, F::kColumns));
    __syncthreads();
    if (column < p.second.count) {
      const auto shape = formula.shape_of(p.second.row<T>(entry, column, F::kColumns));
      for (int i = 0; i < height; ++i) {
        values.set((entry * p.first.count + top + i) * p.second.count + column, formula(rows[i], shape));
      }
    }
    __syncthreads();
  }
}

// `team` adjacent lanes share a box's partners.
template <typename F, typename T>
__global__ void __launch_bounds__(kThreads) gradients(F formula, Pairs p, PairGradient g, int team, int64_t boxes) {
  constexpr int kColumns = F::kColumns;
  const BoxList own = g.of_first ? p.first : p.second, others = g.of_first ? p.second : p.first;
  const int64_t partners = p.paired ? 1 : others.count;
  for (int64_t task : block_stride(ceil_div<int64_t>(boxes * team, kThreads))) {
    const int64_t box = (task * kThreads + threadIdx.x) / team, entry = box / own.count, index = box % own.count;
    const int member = threadIdx.x % team;
#pragma unroll 1
    for (int c = 0; c < kColumns; ++c) {
      T sum = 0;
      for (int64_t j = member; box < boxes && j < partners; j += team) {
        const T *mine = own.row<T>(entry, index, kColumns),
                *other = others.row<T>(entry, p.paired ? index : j, kColumns);
        const T weight =
            static_cast<const T*>(g.upstream)[entry * g.entry_stride + index * g.own_stride + j * g.partner_stride];
        sum += weight *
               slope_of(formula, g.of_first ? mine : other, g.of_first ? other : mine, g.of_first ? c : kColumns + c);
      }
      sum = warp_reduce(sum, Sum{}, team);
      if (box < boxes && member == 0) static_cast<T*>(g.gradient)[box * kColumns + c] = sum * static_cast<T>(g.scale);
    }
  }
}

template <typename T>
void launch_values(Stream stream, const Pairs& p, Values<T> values) {
  with_formula<T>(p.formula, p.options, [&](auto formula) {
    using F = decltype(formula);
    if (p.paired) {
      return launch(paired_values<F, T>, stream, grid_for_threads(stream, p.first.count, kThreads), formula, p, values);
    }
    if constexpr (!F::kIsLoss) {
      const int64_t rows = ceil_div<int64_t>(p.first.count, kRowsPerTask);
      const int64_t columns = ceil_div<int64_t>(p.second.count, kThreads);
      launch(matrix_values<F, T>, stream, grid_for_blocks(stream, p.batch * rows * columns, kThreads), formula, p,
             values, rows, columns);
    }
  });
}

template <typename T>
void launch_gradient(Stream stream, const Pairs& p, const PairGradient& g) {
  const int64_t boxes = p.batch * (g.of_first ? p.first : p.second).count;
  const int team = !p.paired && (g.of_first ? p.second : p.first).count >= kWarpSize ? kWarpSize : 1;
  with_formula<T>(p.formula, p.options, [&](auto formula) {
    launch(gradients<decltype(formula), T>, stream, grid_for_threads(stream, boxes * team, kThreads), formula, p, g,
           team, boxes);
  });
}

}  // namespace

void launch_pair_values(Stream stream, const Pairs& pairs, bool wide, void* values, bool wide_values) {
  if (wide) return launch_values<double>(stream, pairs, {values, wide_values});
  launch_values<float>(stream, pairs, {values, false});
}

void launch_pair_gradient(Stream stream, const Pairs& pairs, bool wide, const PairGradient& wanted) {
  (wide ? launch_gradient<double> : launch_gradient<float>)(stream, pairs, wanted);
}

}  // namespace mylib::cuda
