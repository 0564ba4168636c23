#include "cuda/reduce/reduce.h"

#include <ATen/ops/full.h>
#include <torch/library.h>

#include <algorithm>
#include <limits>

#include "cuda/base/host.h"
#include "ops/reduce/checks.h"

namespace mylib::cuda {
namespace {

constexpr int64_t kThreadsPerMultiprocessor = 2048;
constexpr int64_t kMostInPart = int64_t{1} << 30;  // elements, so that a block counts ties in 32 bits

// Whether every load and store can move `pack` elements along `inner`, one of the grid's axes.
bool can_pack(const ReduceGrid& grid, const ReduceAxis& inner, int pack) {
  const auto keeps_alignment = [&](const ReduceAxis& axis) {
    return &axis == &inner || (axis.stride.input % pack == 0 && axis.stride.grad_input % pack == 0);
  };
  return inner.stride.input == 1 && inner.stride.grad_input <= 1 && inner.size % pack == 0 &&
         std::all_of(grid.axes, grid.axes + grid.kept_axes + grid.reduced_axes, keeps_alignment);
}

// Takes as few threads for a slot as fill the GPU and keep a warp's loads adjacent.
void share_slots(ReduceGrid& grid, Stream stream) {
  const int64_t resident = stream.multiprocessors * kThreadsPerMultiprocessor;
  const int64_t adjacent_slots = grid.runs_inside ? 1 : std::min<int64_t>(grid.axes[0].size, kWarpSize);
  const auto wants_more = [&](int workers) {
    const bool coalesces_better = grid.runs_inside && workers < kWarpSize;
    return (coalesces_better || grid.slots * workers < resident) && 2 * workers * adjacent_slots <= kReduceThreads &&
           grid.positions > workers * kReduceLoads;
  };
  while (wants_more(grid.workers())) ++grid.worker_bits;
  const int64_t to_fill = resident / kReduceThreads / grid.tiles();
  const int64_t worthwhile = grid.positions / (4 * kReduceLoads * grid.workers());
  grid.parts = std::max(std::min(to_fill, worthwhile), ceil_div(grid.positions, kMostInPart / grid.pack));
  grid.part_size = ceil_div(grid.positions, grid.parts);
}

ReduceGrid plan(const checks::ReduceLayout& layout, const at::Tensor& input, Stream stream) {
  ReduceGrid grid{};
  grid.kept_axes = layout.kept.size();
  grid.reduced_axes = layout.reduced.size();
  std::copy(layout.reduced.begin(), layout.reduced.end(), std::copy(layout.kept.begin(), layout.kept.end(), grid.axes));
  ReduceAxis &lanes = grid.axes[0], &run = grid.axes[grid.kept_axes];
  grid.runs_inside = run.stride.input > 0 && (lanes.stride.input == 0 || run.stride.input < lanes.stride.input);

  ReduceAxis& inner = grid.runs_inside ? run : lanes;
  const int widest = 16 / input.element_size();
  grid.pack = is_aligned(input.const_data_ptr(), 16) && can_pack(grid, inner, widest) ? widest : 1;
  grid.pack_step = inner.stride;
  inner = {inner.size / grid.pack, inner.stride * grid.pack};
  grid.slots = checks::position_count(layout.kept) / (grid.runs_inside ? 1 : grid.pack);
  grid.positions = checks::position_count(layout.reduced) / (grid.runs_inside ? grid.pack : 1);
  share_slots(grid, stream);
  return grid;
}

at::Tensor totals_for(const ReduceGrid& grid, const at::Tensor& result, int64_t start) {
  return grid.parts > 1 ? at::full({result.numel()}, start, result.options().dtype(at::kLong)) : at::Tensor();
}

template <typename Key>
Key* bits_of(const at::Tensor& tensor) {
  return tensor.defined() ? static_cast<Key*>(const_cast<void*>(tensor.const_data_ptr())) : nullptr;
}

template <bool kLargest>
at::Tensor reduce(const at::Tensor& input, at::OptionalIntArrayRef dim, bool keepdim) {
  const checks::Reduction reduction(input, dim, keepdim, kLargest);
  const DeviceGuard guard(input);
  at::Tensor result = reduction.empty_result();
  if (result.numel() == 0) return result;
  const ReduceGrid grid = plan(reduction.layout(result), input, guard.stream());
  const at::Tensor totals = totals_for(grid, result, std::numeric_limits<int64_t>::min());
  reduction.with_ranking([&](auto ranking) {
    using Key = decltype(ranking.flip);
    launch_reduce<Key>(guard.stream(), grid, ranking, bits_of<Key>(input), bits_of<Key>(result),
                       bits_of<int64_t>(totals));
  });
  return result;
}

at::Tensor reduce_backward(const at::Tensor& grad, const at::Tensor& input, const at::Tensor& result,
                           at::OptionalIntArrayRef dim, bool keepdim, bool largest) {
  const checks::Reduction reduction(input, dim, keepdim, largest);
  const DeviceGuard guard(input);
  at::Tensor grad_input = reduction.empty_grad_input(grad, result);
  if (grad_input.numel() == 0) return grad_input;
  const at::Tensor dense_result = result.contiguous();  // its offsets also index the totals
  const ReduceGrid grid = plan(reduction.layout(dense_result, grad, grad_input), input, guard.stream());
  const at::Tensor totals = totals_for(grid, result, 0);
  reduction.with_floating_ranking([&](auto ranking, auto) {
    using Key = decltype(ranking.flip);
    launch_reduce_backward<Key>(guard.stream(), grid, ranking, dtype_of(input),
                                {bits_of<Key>(grad), bits_of<Key>(input), bits_of<Key>(dense_result),
                                 bits_of<Key>(grad_input), bits_of<int64_t>(totals)});
  });
  return grad_input;
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, CUDA, m) {
  m.impl("reduce_min", TORCH_FN(reduce<false>));
  m.impl("reduce_max", TORCH_FN(reduce<true>));
  m.impl("_reduce_backward", TORCH_FN(reduce_backward));
}

}  // namespace mylib::cuda
