// The levels, queries and samples of deformable attention, as all its kernels find them.
#pragma once

#include "common/bilinear.h"
#include "cuda/base/indexing.cuh"
#include "cuda/base/launch.cuh"
#include "cuda/base/packs.cuh"
#include "cuda/sampling/ms_deform_attn.h"

namespace mylib::cuda {

// The level that follows `previous`. Each is checked before a pixel of it is read.
__device__ inline AttentionLevel next_level(const AttentionProblem& problem, int index,
                                            const AttentionLevel& previous) {
  const LevelShapes& shapes = problem.shapes;
  const int32_t first = previous.first_pixel + previous.height * previous.width;
  if (!shapes.on_device) return {shapes.by_value[2 * index], shapes.by_value[2 * index + 1], first};
  const int64_t height = shapes.on_device[2 * int64_t{index}], width = shapes.on_device[2 * int64_t{index} + 1];
  const int64_t left = problem.sizes.pixels - first;
  const bool is_last = index + 1 == problem.sizes.levels;
  const bool fits = height > 0 && width > 0 && height <= left && width <= left &&
                    (is_last ? height * width == left : height * width < left);
  assert(fits && "ms_deform_attn: spatial_shapes must be positive and add up to the pixels of value");
  return {static_cast<int32_t>(height), static_cast<int32_t>(width), first};
}

__device__ inline void list_levels(const AttentionProblem& problem, AttentionLevel* levels) {
  AttentionLevel level{};
#pragma unroll 1
  for (int index = 0; index < problem.sizes.levels; ++index) levels[index] = level = next_level(problem, index, level);
}

// The whole block must call it.
__device__ inline const AttentionLevel* read_levels(const AttentionProblem& problem) {
  __shared__ AttentionLevel few[LevelShapes::kFew];
  if (problem.shapes.listed) return problem.shapes.listed;
  if (threadIdx.x == 0) list_levels(problem, few);
  __syncthreads();
  return few;
}

__device__ inline AttentionLevel level_of_pixel(const AttentionLevel* levels, int64_t pixel) {
  while (pixel >= levels->first_pixel + levels->height * levels->width) ++levels;
  return *levels;
}

// If there are as many queries as pixels, they probably are the pixels, as in an encoder. They are then taken tile by
// tile. That only reorders them, so a wrong guess does no harm.
template <uint32_t kBand>
__device__ int64_t query_of_rank(const AttentionSizes& sizes, const AttentionLevel* levels, int64_t rank) {
  if (sizes.queries != sizes.pixels || sizes.levels == 0 || sizes.levels > LevelShapes::kFew) return rank;
  const AttentionLevel level = level_of_pixel(levels, rank);
  return level.first_pixel + in_bands<kBand>(uint32_t(rank - level.first_pixel), level.height, level.width);
}

// The index of a query and head's first sample.
__device__ inline int64_t first_sample(const AttentionSizes& sizes, int64_t image, int64_t query, int64_t head) {
  return ((image * sizes.queries + query) * sizes.heads + head) * sizes.samples();
}

// A sample as it is given. One that does not exist lies outside every level, and has no weight.
template <typename Real>
struct AttentionPoint {
  Real x = -4, y = -4, attention = 0;

  __device__ AttentionPoint(const AttentionProblem& problem, int64_t index, bool exists = true) {
    if (!exists) return;
    x = __ldg(static_cast<const Real*>(problem.locations) + 2 * index);
    y = __ldg(static_cast<const Real*>(problem.locations) + 2 * index + 1);
    attention = __ldg(static_cast<const Real*>(problem.weights) + index);
  }

  __device__ bilinear::Cell<Real> cell(const AttentionLevel& level) const {
    return bilinear::Cell<Real>::at_normalized(y, x, level.height, level.width);
  }
};

inline bool has_whole_packs(const AttentionProblem& problem, const HeadRows& rows, int pack, int element_bytes) {
  return is_aligned(rows.data, pack * element_bytes) &&
         (problem.sizes.depth | rows.batch_stride | rows.row_stride | rows.head_stride) % pack == 0;
}

// Calls `body(T{}, pack)` with the widest pack that both tensors are aligned for.
template <typename Body>
void with_element_and_pack(const AttentionProblem& problem, const HeadRows& one, const HeadRows& other, Body body) {
  dispatch_floating(problem.dtype, [&](auto element) {
    constexpr int kPack = kWidestPack<decltype(element)>;
    if (has_whole_packs(problem, one, kPack, sizeof element) &&
        has_whole_packs(problem, other, kPack, sizeof element)) {
      body(element, std::integral_constant<int, kPack>{});
    } else {
      body(element, std::integral_constant<int, 1>{});
    }
  });
}

}  // namespace mylib::cuda
