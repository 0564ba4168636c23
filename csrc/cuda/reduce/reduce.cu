// A thread keeps a total for each element of its pack, whichever axis that lies along, so inner and outer reductions
// differ only in which threads then combine their totals. Totals are integers: any order gives the same bits.
//
// A thread issues four loads before it uses the first, so that it waits for memory once for them all.
#include <cstring>

#include "cuda/base/collective.cuh"
#include "cuda/base/indexing.cuh"
#include "cuda/base/launch.cuh"
#include "cuda/base/packs.cuh"
#include "cuda/reduce/reduce.h"

namespace mylib::cuda {
namespace {

struct Larger {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a > b ? a : b;
  }
};

// `locate` as a loop. nvcc would unroll that one, with its divisions, for each load in flight.
__device__ ReduceOffsets locate_in_loop(const ReduceAxis* axes, int count, int64_t index) {
  ReduceOffsets offsets;
#pragma unroll 1
  for (; count > 1; --count, ++axes) offsets = offsets + axes->stride * take_digit(index, axes->size);
  return offsets + axes->stride * index;
}

// A thread's share of its block's task: one slot, and every `workers`-th position of one part.
class Share {
 public:
  __device__ Share(const ReduceGrid& grid, int64_t task) : grid_(grid) {
    const int thread = threadIdx.x, slot_bits = grid.slot_bits();
    const int64_t tile = grid.parts == 1 ? task : task / grid.parts,
                  first = (task - tile * grid.parts) * grid.part_size;
    const int64_t slot =
        (tile << slot_bits) + (grid.runs_inside ? thread >> grid.worker_bits : thread & ((1 << slot_bits) - 1));
    const int worker = grid.runs_inside ? thread & (grid.workers() - 1) : thread >> slot_bits;
    has_slot_ = slot < grid.slots;
    leads_ = has_slot_ && worker == 0;
    start_ = locate_in_loop(grid.axes, grid.kept_axes, has_slot_ ? slot : 0);
    begin_ = first + worker;
    end_ = has_slot_ ? min(first + grid.part_size, grid.positions) : 0;
  }

  // The start of the slice to which element `i` of a pack belongs. Threads past the last slot get the first.
  __device__ ReduceOffsets slice(int i) const { return start_ + grid_.pack_step * (grid_.runs_inside ? 0 : i); }

  // Whether this thread, alone in its block, reports the total of element `i`.
  __device__ bool reports(int i) const { return leads_ && (i == 0 || !grid_.runs_inside); }

  // Calls `visit(bits, offset in the input's gradient, is_repeat)` for each of the thread's packs of `input`. The last
  // loads are made up to a whole set by repeating a pack, because a branch among them would make each wait for the
  // last.
  template <int N, typename Key, typename Visit>
  __device__ void for_each_pack(const Key* input, Visit visit) const {
    const ReduceAxis* reduced = grid_.axes + grid_.kept_axes;
    if (grid_.reduced_axes == 1) {  // no divisions
      const ReduceOffsets stride = reduced->stride;
      load_in_sets<N>(input, visit, [&](int64_t position) { return stride * position; });
    } else {
      load_in_sets<N>(input, visit,
                      [&](int64_t position) { return locate_in_loop(reduced, grid_.reduced_axes, position); });
    }
  }

  // Gives each element the block's total for its slice. The whole block must call it.
  template <typename T, int N, typename Combine>
  __device__ void combine(T (&totals)[N], Combine function) const {
    if (grid_.runs_inside) {
#pragma unroll
      for (int i = 1; i < N; ++i) totals[0] = function(totals[0], totals[i]);
      totals[0] = among_threads(totals[0], 1, grid_.workers(), function);
#pragma unroll
      for (int i = 1; i < N; ++i) totals[i] = totals[0];
    } else if (grid_.workers() > 1) {
#pragma unroll
      for (int i = 0; i < N; ++i)
        totals[i] = among_threads(totals[i], 1 << grid_.slot_bits(), kReduceThreads, function);
    }
  }

 private:
  template <int N, typename Key, typename Visit, typename Locate>
  __device__ void load_in_sets(const Key* input, Visit visit, Locate offsets_of) const {
    const int workers = grid_.workers();
#pragma unroll 1
    for (int64_t first = begin_; first < end_; first += kReduceLoads * workers) {
      Stored<Key, N> loaded[kReduceLoads];
      int64_t in_gradient[kReduceLoads];
#pragma unroll
      for (int i = 0; i < kReduceLoads; ++i) {
        const ReduceOffsets at = start_ + offsets_of(first + i * workers < end_ ? first + i * workers : first);
        loaded[i] = Stored<Key, N>::read_only(input + at.input);
        in_gradient[i] = at.grad_input;
      }
#pragma unroll
      for (int i = 0; i < kReduceLoads; ++i) visit(loaded[i].unpacked(), in_gradient[i], first + i * workers >= end_);
    }
  }

  // Combines the threads whose indices differ only in the bits from `low` up to, but not including, `high`.
  template <typename T, typename Combine>
  __device__ static T among_threads(T value, int low, int high, Combine function) {
    for (; low < high && low < kWarpSize; low *= 2) value = function(value, shuffle_xor(value, low));
    if (low == high) return value;
    __shared__ T of_thread[kReduceThreads];
    of_thread[threadIdx.x] = value;
    __syncthreads();
#pragma unroll 1
    for (int other = low; other < high; other += low) value = function(value, of_thread[threadIdx.x ^ other]);
    __syncthreads();  // the next call writes of_thread again
    return value;
  }

  const ReduceGrid& grid_;
  ReduceOffsets start_;
  int64_t begin_, end_;
  bool has_slot_, leads_;
};

// Without launch bounds the compiler would save registers by issuing the loads one or two at a time.
template <typename Key, int N>
__global__ void __launch_bounds__(kReduceThreads, N < 16 ? 4 : 2)
    reduce_kernel(const __grid_constant__ ReduceGrid grid, Ranking<Key> ranking, const Key* input, Key* result,
                  int64_t* totals) {
  for (int64_t task : block_stride(grid.tasks())) {
    const Share share(grid, task);
    Key best[N];
#pragma unroll
    for (int i = 0; i < N; ++i) best[i] = Ranking<Key>::kLowest;
    share.for_each_pack<N>(input, [&](const Pack<Key, N>& bits, int64_t, bool) {
#pragma unroll
      for (int i = 0; i < N; ++i) best[i] = Larger()(best[i], ranking.key(bits[i]));
    });
    share.combine(best, Larger());
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (!share.reports(i)) continue;
      if (totals) {
        atomicMax(reinterpret_cast<long long*>(totals + share.slice(i).result), static_cast<long long>(best[i]));
      } else {
        result[share.slice(i).result] = ranking.bits(best[i]);
      }
    }
  }
}

template <typename Key>
__global__ void keys_to_values_kernel(Ranking<Key> ranking, const int64_t* keys, Key* result, int64_t count) {
  for (int64_t i : grid_stride(count)) result[i] = ranking.bits(static_cast<Key>(keys[i]));
}

template <typename T, typename Key>
__device__ Key divide_as(Key bits, int64_t divisor) {
  T value;
  memcpy(static_cast<void*>(&value), &bits, sizeof(T));
  value = narrow<T>(widen(value) / static_cast<Acc<T>>(divisor));
  memcpy(&bits, &value, sizeof(T));
  return bits;
}

template <typename Key>
__device__ Key divide(Dtype dtype, Key bits, int64_t divisor) {
  if constexpr (sizeof(Key) == 2) {
    return dtype == Dtype::Float16 ? divide_as<Half>(bits, divisor) : divide_as<BFloat16>(bits, divisor);
  } else {
    return divide_as<std::conditional_t<sizeof(Key) == 4, float, double>>(bits, divisor);
  }
}

// With one part a block does both steps, while its slices are in cache. With several, each step is a launch.
enum Steps { kCount = 1, kSpread = 2, kBoth = 3 };

template <typename Key, int N>
__global__ void __launch_bounds__(kReduceThreads, 2)
    reduce_backward_kernel(const __grid_constant__ ReduceGrid grid, Ranking<Key> ranking, Dtype dtype,
                           ReduceGradientData<Key> data, Steps steps) {
  for (int64_t task : block_stride(grid.tasks())) {
    const Share share(grid, task);
    Key cutoff[N], portion[N];
    int ties[N] = {};
#pragma unroll
    for (int i = 0; i < N; ++i) cutoff[i] = ranking.cutoff(data.result[share.slice(i).result]);
    if (steps & kCount) {
      share.for_each_pack<N>(data.input, [&](const Pack<Key, N>& bits, int64_t, bool is_repeat) {
#pragma unroll
        for (int i = 0; i < N; ++i) ties[i] += !is_repeat & (ranking.key(bits[i]) >= cutoff[i]);
      });
      share.combine(ties, Sum());
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const ReduceOffsets slice = share.slice(i);
      if (steps & kSpread) {
        portion[i] = divide(dtype, data.grad[slice.grad], steps == kBoth ? ties[i] : data.totals[slice.result]);
      } else if (share.reports(i)) {
        atomicAdd(reinterpret_cast<unsigned long long*>(data.totals + slice.result),
                  static_cast<unsigned long long>(ties[i]));
      }
    }
    if (steps == kCount) continue;
    share.for_each_pack<N>(data.input, [&](Pack<Key, N> bits, int64_t in_gradient, bool) {
#pragma unroll
      for (int i = 0; i < N; ++i) bits[i] = ranking.key(bits[i]) >= cutoff[i] ? portion[i] : Key{0};
      store_whole(data.grad_input + in_gradient, bits);
    });
  }
}

}  // namespace

template <typename Key>
void launch_reduce(Stream stream, const ReduceGrid& grid, Ranking<Key> ranking, const Key* input, Key* result,
                   int64_t* totals) {
  const auto kernel = grid.pack == 1 ? reduce_kernel<Key, 1> : reduce_kernel<Key, kWidestPack<Key>>;
  launch(kernel, stream, grid_for_blocks(stream, grid.tasks(), kReduceThreads), grid, ranking, input, result, totals);
  if (!totals) return;
  const int64_t count = grid.slots * (grid.runs_inside ? 1 : grid.pack);
  launch(keys_to_values_kernel<Key>, stream, grid_for_threads(stream, count), ranking, totals, result, count);
}

template <typename Key>
void launch_reduce_backward(Stream stream, const ReduceGrid& grid, Ranking<Key> ranking, Dtype dtype,
                            const ReduceGradientData<Key>& data) {
  const auto kernel = grid.pack == 1 ? reduce_backward_kernel<Key, 1> : reduce_backward_kernel<Key, kWidestPack<Key>>;
  const Grid blocks = grid_for_blocks(stream, grid.tasks(), kReduceThreads);
  if (data.totals) launch(kernel, stream, blocks, grid, ranking, dtype, data, kCount);
  launch(kernel, stream, blocks, grid, ranking, dtype, data, data.totals ? kSpread : kBoth);
}

template void launch_reduce(Stream, const ReduceGrid&, Ranking<int8_t>, const int8_t*, int8_t*, int64_t*);
template void launch_reduce(Stream, const ReduceGrid&, Ranking<int16_t>, const int16_t*, int16_t*, int64_t*);
template void launch_reduce(Stream, const ReduceGrid&, Ranking<int32_t>, const int32_t*, int32_t*, int64_t*);
template void launch_reduce(Stream, const ReduceGrid&, Ranking<int64_t>, const int64_t*, int64_t*, int64_t*);
template void launch_reduce_backward(Stream, const ReduceGrid&, Ranking<int16_t>, Dtype,
                                     const ReduceGradientData<int16_t>&);
template void launch_reduce_backward(Stream, const ReduceGrid&, Ranking<int32_t>, Dtype,
                                     const ReduceGradientData<int32_t>&);
template void launch_reduce_backward(Stream, const ReduceGrid&, Ranking<int64_t>, Dtype,
                                     const ReduceGradientData<int64_t>&);

}  // namespace mylib::cuda
