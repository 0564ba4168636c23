// The gradient of deform_conv2d's input. Each sample adds its gradient to its four corners.
//
// The taps of neighbouring pixels fall in the same cells: with a 3 × 3 kernel, about nine in each. So a block takes all
// the taps of a tile of pixels, and merges their corners before the atomics: see cuda/base/merge.cuh. For sums in a
// fixed order, the corners are instead listed, sorted by ATen, and added up by the pixel that they fall on.
#include "cuda/base/merge.cuh"
#include "cuda/deform/samples.cuh"

namespace mylib::cuda {
namespace {

template <typename A>
using Located = Footprint<A, bilinear::Use::kDerivative>;

// The samples of one image and group are numbered [run of 32 pixels, tap, pixel of the run], so that a warp locates one
// tap of a small tile. Tasks are [image, stretch of those samples, group, slab of channels].
template <typename T>
__global__ void __launch_bounds__(kMergeThreads, 2)
    merge_kernel(const __grid_constant__ DeformGeometry all, int64_t stretches, int64_t slabs, bool packed,
                 const T* grads, Acc<T>* sums) {
  using A = Acc<T>;
  __shared__ CellMerger<A> merger;
  const uint32_t pixels = all.image_pixels.value;
  for (int64_t task : block_stride(all.slab.images * stretches * all.groups.value * slabs)) {
    const auto in_group = uint32_t(take_digit(task, slabs) * kMergeChannels);
    const auto group = uint32_t(take_digit(task, all.groups.value));
    const auto stretch = uint32_t(take_digit(task, stretches));
    const uint32_t image = uint32_t(task), first_channel = group * all.group_channels + in_group;
    const MergeTarget<A> target{
        sums + (all.slab.first_image + image) * all.shape.input_area() * all.channels + first_channel,
        all.channels,
        int32_t(all.shape.y.input),
        int32_t(all.shape.x.input),
        min(int(all.group_channels - in_group), kMergeChannels),
        packed};
    const int count = merger.sort(target, [&](int i) {
      const Divisor::Result tap = all.taps.divide(stretch * (kMergeSamples<A> / kWarpSize) + i / kWarpSize);
      const uint32_t rank = tap.quotient * kWarpSize + i % kWarpSize;
      const uint32_t row = rank < pixels ? image * pixels + all.pixel_of_rank(rank, pixels) : all.rows;
      const Located<A> footprint(all, {row, tap.remainder, group});
      return MergedSample<A>{footprint.top, footprint.left, int32_t(row), int32_t(tap.remainder), footprint.weights()};
    });
    const auto spread = [&](auto depthwise) {
      merger.spread(target, count, [&](int32_t row, int32_t tap, int channel, auto pack) {
        return all.gradient<T, decltype(pack)::value>(decltype(depthwise)::value, grads, row, tap,
                                                      first_channel + channel);
      });
    };
    all.channel_weight ? spread(std::true_type{}) : spread(std::false_type{});
  }
}

// Samples are listed as [group, tap, row].
__device__ DeformSample listed_sample(const DeformGeometry& all, uint32_t index) {
  const Divisor::Result tap = all.taps.divide(index / all.rows);
  return {index % all.rows, tap.remainder, tap.quotient};
}

template <typename A>
__global__ void list_corners_kernel(const __grid_constant__ DeformGeometry all, int64_t* places, A* weights) {
  for (int64_t index : grid_stride(all.count())) {
    const DeformSample sample = listed_sample(all, uint32_t(index));
    const Stencil<A> stencil = Located<A>(all, sample).stencil(all);
#pragma unroll
    for (int corner = 0; corner < 4; ++corner) {
      places[4 * index + corner] =
          stencil.has(corner) ? stencil.place_of(all, corner) + sample.group * all.group_channels : -1;
      weights[4 * index + corner] = stencil.weights.at[corner];
    }
  }
}

// The team at the start of a run of equal places sums the run, in order.
template <typename T, int N>
__global__ void __launch_bounds__(kDeformThreads, 2)
    sum_corners_kernel(const __grid_constant__ DeformGeometry all, const int64_t* places, const int64_t* order,
                       const Acc<T>* weights, const T* grads, Acc<T>* sums) {
  const int64_t corners = 4 * all.count();
  for (int64_t thread : grid_stride(corners << all.team_bits)) {
    const int64_t first = thread >> all.team_bits, place = places[first];
    if (place < 0 || (first > 0 && places[first - 1] == place)) continue;
#pragma unroll 1
    for (uint32_t channel = all.member() * N; channel < all.group_channels; channel += all.team() * N) {
      Pack<Acc<T>, N> sum = load_pack<N>(sums + place + channel);
#pragma unroll 1
      for (int64_t i = first; i < corners && places[i] == place; ++i) {
        const DeformSample sample = listed_sample(all, uint32_t(order[i] / 4));
        add_scaled(sum, weights[order[i]],
                   all.gradient<T, N>(all.channel_weight, grads, sample.row, sample.tap,
                                      sample.group * all.group_channels + channel));
      }
      store_pack<N>(sums + place + channel, sum);
    }
  }
}

}  // namespace

void launch_deform_merge(Stream stream, const DeformSamples& samples, const void* grads, void* sums) {
  const deform::Shape& shape = samples.shape;
  dispatch_floating(samples.dtype, [&](auto element) {
    using T = decltype(element);
    const int64_t numbered = round_up<int64_t>(samples.slab.image_pixels, kWarpSize) * shape.taps();
    const int64_t stretches = ceil_div<int64_t>(numbered, kMergeSamples<Acc<T>>);
    const int64_t slabs = ceil_div<int64_t>(shape.offset_group_channels(), kMergeChannels);
    const Grid grid =
        grid_for_blocks(stream, samples.slab.images * stretches * shape.offset_groups * slabs, kMergeThreads);
    launch(merge_kernel<T>, stream, grid, DeformGeometry::of(samples), stretches, slabs,
           has_whole_packs(samples, kMergePack, grads), static_cast<const T*>(grads), static_cast<Acc<T>*>(sums));
  });
}

void launch_deform_list_corners(Stream stream, const DeformSamples& samples, int64_t* places, void* weights) {
  dispatch_floating(samples.dtype, [&](auto element) {
    using A = Acc<decltype(element)>;
    launch(list_corners_kernel<A>, stream, grid_for_threads(stream, samples.count()), DeformGeometry::of(samples),
           places, static_cast<A*>(weights));
  });
}

void launch_deform_sum_corners(Stream stream, const DeformSamples& samples, const int64_t* sorted_places,
                               const int64_t* order, const void* weights, const void* grads, void* sums) {
  with_geometry(samples, grads, [&](auto element, auto pack, const DeformGeometry& all) {
    using T = decltype(element);
    launch(sum_corners_kernel<T, decltype(pack)::value>, stream,
           grid_for_threads(stream, 4 * all.count() * all.team(), kDeformThreads), all, sorted_places, order,
           static_cast<const Acc<T>*>(weights), static_cast<const T*>(grads), static_cast<Acc<T>*>(sums));
  });
}

}  // namespace mylib::cuda
