// Fast NMS. No decision depends on another, so a block compares a slice of candidates with its share of the better
// ones, a slice at a time through shared memory, and stops once all its candidates are dropped.
#include "cuda/nms/fast_nms.h"

#include "common/rotated_formulas.h"
#include "cuda/base/launch.cuh"
#include "cuda/nms/overlap.cuh"

namespace mylib::cuda {
namespace {

constexpr int kSlice = 128;
constexpr int kMostBlocksPerSlice = 16;

template <typename BoxShape>
struct ByIou {
  using Shape = BoxShape;
  OverlapTest<Shape> overlaps;

  __device__ Shape shape(const void* shapes, int64_t index) const { return static_cast<const Shape*>(shapes)[index]; }
  __device__ bool operator()(const Shape& a, const Shape& b) const { return overlaps(a, b); }
};

template <typename T>
struct ByProbIou {
  using Shape = ProbIou::Shape<T>;
  double threshold;

  __device__ Shape shape(const void* rows, int64_t index) const {
    return ProbIou{}.shape_of(static_cast<const T*>(rows) + index * ProbIou::kColumns);
  }
  __device__ bool operator()(const Shape& a, const Shape& b) const { return ProbIou{}(a, b) > threshold; }
};

template <typename Metric>
__global__ void __launch_bounds__(kSlice, 4)
    drop_overlapped(NmsLists list, Metric metric, int64_t slices, int64_t blocks_per_slice, int32_t* dropped) {
  using Candidate = Item<typename Metric::Shape>;
  __shared__ Candidate better[kSlice];
  const auto at_rank = [&](int64_t rank) {
    const int64_t index = list.order[lesser(rank, list.length - 1)];
    return Candidate{metric.shape(list.shapes, index), list.labels ? list.labels[index] : 0};
  };
  for (int64_t task : block_stride(slices * blocks_per_slice)) {
    const int64_t slice = task / blocks_per_slice, rank = slice * kSlice + threadIdx.x;
    const Candidate candidate = at_rank(rank);
    bool alive = rank < list.length;
    for (int64_t other = task % blocks_per_slice; other <= slice && __syncthreads_or(alive);
         other += blocks_per_slice) {
      better[threadIdx.x] = at_rank(other * kSlice + threadIdx.x);
      __syncthreads();
      const int count = other == slice ? threadIdx.x : kSlice;
      for (int i = 0; alive && i < count; ++i) {
        alive = !(better[i].label == candidate.label && metric(better[i].shape, candidate.shape));
      }
    }
    if (!alive && rank < list.length) atomicOr(&dropped[rank], 1);
  }
}

__global__ void keep_undropped(NmsLists list, const int32_t* dropped, const int64_t* places) {
  for (int64_t rank : grid_stride(list.length)) {
    if (!dropped[rank] && places[rank] <= list.max_output) list.kept[places[rank] - 1] = list.order[rank];
    if (rank == list.length - 1) *list.counts = lesser(places[rank], list.max_output);
  }
}

}  // namespace

void launch_drop_overlapped(Stream stream, const NmsLists& list, bool by_probiou, int32_t* dropped) {
  const int64_t slices = ceil_div<int64_t>(list.length, kSlice);
  const int64_t blocks_per_slice = std::min<int64_t>(slices, kMostBlocksPerSlice);
  const auto run = [&](auto metric) {
    launch(drop_overlapped<decltype(metric)>, stream, grid_for_blocks(stream, slices * blocks_per_slice, kSlice), list,
           metric, slices, blocks_per_slice, dropped);
  };
  if (by_probiou) {
    return list.boxes_are_double ? run(ByProbIou<double>{list.iou_threshold})
                                 : run(ByProbIou<float>{list.iou_threshold});
  }
  with_shape(list.kind, [&](auto shape) {
    using Shape = decltype(shape);
    run(ByIou<Shape>{OverlapTest<Shape>(list)});
  });
}

void launch_keep_undropped(Stream stream, const NmsLists& list, const int32_t* dropped, const int64_t* places) {
  launch(keep_undropped, stream, grid_for_threads(stream, list.length), list, dropped, places);
}

}  // namespace mylib::cuda
