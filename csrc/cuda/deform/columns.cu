// Reads the samples of deform_conv2d into columns, by teams (see samples.cuh).
//
// The backward reads them again for the weight's gradient. It then also takes the dot product of each corner with the
// sample's gradient, and those four numbers give the gradients of the sample's offsets and mask value.
#include "cuda/base/collective.cuh"
#include "cuda/deform/samples.cuh"

namespace mylib::cuda {
namespace {

using bilinear::Corners;
using bilinear::Use;

// Samples are numbered [run of eight rows, tap, group, row of the run]. A run's offsets are adjacent, a team stays
// within one run, and a block has all the taps of a few runs, whose corners it mostly finds in the L1 cache.
constexpr int kRun = kWidestDeformTeam;

MYLIB_HOST_DEVICE int64_t rounds_of(const DeformGeometry& all) {
  return ceil_div<int64_t>(round_up<int64_t>(all.rows, kRun) * all.taps.value * all.groups.value, kDeformThreads);
}

__device__ DeformSample own_sample(const DeformGeometry& all, int64_t round) {
  const Divisor::Result group = all.groups.divide(uint32_t(round) * (kDeformThreads / kRun) + threadIdx.x / kRun);
  const Divisor::Result tap = all.taps.divide(group.quotient);
  return {tap.quotient * kRun + threadIdx.x % kRun, tap.remainder, group.remainder};
}

// This lane's packs of a sample's channels.
template <int N>
__device__ Stride<uint32_t> own_channels(const DeformGeometry& all, const DeformSample& sample) {
  const uint32_t first = sample.group * all.group_channels;
  return {first + all.member() * N, first + all.group_channels, uint32_t(all.team() * N)};
}

template <typename T, int N>
__global__ void __launch_bounds__(kDeformThreads, sizeof(T) == 8 ? 2 : 3)
    sample_kernel(const __grid_constant__ DeformGeometry all, T* columns) {
  using A = Acc<T>;
  for (int64_t round : block_stride(rounds_of(all))) {
    const DeformSample own = own_sample(all, round);
    const Stencil<A>* stencils = share_with_team(all, Footprint<A, Use::kValue>(all, own).stencil(all));
    // Two samples at a time keep eight loads in flight.
    const uint32_t first_row = own.row - all.member(), end = min(first_row + all.team(), all.rows);
#pragma unroll 1
    for (uint32_t row = first_row; row < end; row += 2) {
      const bool has_second = row + 1 < end;
      const Stencil<A> first = stencils[row - first_row];
      Stencil<A> second = stencils[row - first_row + has_second];
      if (!has_second) second.corners = 0;
#pragma unroll 1
      for (uint32_t channel : own_channels<N>(all, own)) {
        const CornerValues<T, N> of_first(all, first, channel), of_second(all, second, channel);
        store_pack<N>(columns + all.in_columns(row, own.tap, channel), of_first.blended(first));
        if (has_second) store_pack<N>(columns + all.in_columns(row + 1, own.tap, channel), of_second.blended(second));
      }
    }
  }
}

// This lane's channels of one sample. Returns the dot products of their gradients with each corner.
template <typename T, int N, typename A>
__device__ Corners<A> revisit(const DeformGeometry& all, const DeformSlopes& slopes, const DeformSample& sample,
                              const Stencil<A> stencil) {
  Corners<A> dots{};
#pragma unroll 1
  for (uint32_t channel : own_channels<N>(all, sample)) {
    const uint32_t column = all.in_columns(sample.row, sample.tap, channel);
    CornerValues<T, N> corners(all, stencil, channel);
    if (slopes.grads) {
      const auto residual = Stored<T, N>::read_only(static_cast<const T*>(slopes.residuals) + column, slopes.residuals);
      Pack<A, N> grad = all.gradient<T, N>(all.channel_weight, slopes.grads, sample.row, sample.tap, channel);
      if (sizeof(T) == 2 && slopes.residuals) add_scaled(grad, A(1), residual.widened());
#pragma unroll
      for (int i = 0; i < 4; ++i) add_dot(dots.at[i], grad, corners.at[i].widened());
    }
    if (!slopes.columns) continue;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (!stencil.has_value) corners.at[i] = {};
    }
    store_pack<N>(static_cast<T*>(slopes.columns) + column, corners.blended(stencil));
  }
  return dots;
}

template <typename T, int N>
__global__ void __launch_bounds__(kDeformThreads, 2)
    slopes_kernel(const __grid_constant__ DeformGeometry all, const __grid_constant__ DeformSlopes slopes) {
  using A = Acc<T>;
  for (int64_t round : block_stride(rounds_of(all))) {
    const DeformSample own = own_sample(all, round);
    const Footprint<A, Use::kDerivative> footprint(all, own);
    const Stencil<A>* stencils = share_with_team(all, footprint.stencil(all));
    Corners<A> own_dots{};
#pragma unroll 1
    for (int member = 0; member < all.team(); ++member) {
      const DeformSample sample{own.row - all.member() + member, own.tap, own.group};
      Corners<A> dots{};
      if (sample.row < all.rows) dots = revisit<T, N>(all, slopes, sample, stencils[member]);
      if (!slopes.grads) continue;
      const auto add = [](Corners<A> a, const Corners<A>& b) {
#pragma unroll
        for (int i = 0; i < 4; ++i) a.at[i] += b.at[i];
        return a;
      };
      dots = warp_reduce(dots, add, all.team());
      if (sample.row == own.row) own_dots = dots;
    }
    if (own.row >= all.rows) continue;
    const Steering place(all, own);
    const auto at = bilinear::interpolate(own_dots, footprint.down, footprint.right);
    if (slopes.mask.data) store(slopes.mask, place.in_mask(slopes.mask), at.value);
    if (slopes.offset.data) {
      store(slopes.offset, place.in_offset(slopes.offset, 0), at.slope_y * footprint.scale);
      store(slopes.offset, place.in_offset(slopes.offset, 1), at.slope_x * footprint.scale);
    }
  }
}

}  // namespace

void launch_deform_sample(Stream stream, const DeformSamples& samples, void* columns) {
  with_geometry(samples, columns, [&](auto element, auto pack, const DeformGeometry& all) {
    using T = decltype(element);
    launch(sample_kernel<T, decltype(pack)::value>, stream, grid_for_blocks(stream, rounds_of(all), kDeformThreads),
           all, static_cast<T*>(columns));
  });
}

void launch_deform_slopes(Stream stream, const DeformSamples& samples, const DeformSlopes& slopes) {
  with_geometry(samples, slopes.grads, [&](auto element, auto pack, const DeformGeometry& all) {
    launch(slopes_kernel<decltype(element), decltype(pack)::value>, stream,
           grid_for_blocks(stream, rounds_of(all), kDeformThreads), all, slopes);
  });
}

}  // namespace mylib::cuda
