// A depthwise layer uses each sample for one product, so columns would cost far more than the arithmetic. These kernels
// multiply each sample where it is read, by teams (see samples.cuh). A team has one pack of channels for each lane: a
// line of its offset group's channels.
#include "cuda/deform/samples.cuh"

namespace mylib::cuda {
namespace {

template <typename A>
using Located = Footprint<A, bilinear::Use::kValue>;

template <int N>
struct Line {
  uint32_t group, channel;  // a lane past the group's channels repeats the first, and writes nothing
  bool has_channels;

  MYLIB_HOST_DEVICE static uint32_t in_group(const DeformGeometry& all) {
    return ceil_div<uint32_t>(all.group_channels, all.team() * N);
  }
  MYLIB_HOST_DEVICE static int64_t count(const DeformGeometry& all) {
    return int64_t{in_group(all)} * all.groups.value;
  }

  __device__ Line(const DeformGeometry& all, uint32_t index) : group(index / in_group(all)) {
    const uint32_t own = (index % in_group(all) * all.team() + all.member()) * N;
    has_channels = own < all.group_channels;
    channel = group * all.group_channels + (has_channels ? own : 0);
  }
};

MYLIB_HOST_DEVICE int64_t tiles_of(const DeformGeometry& all) {
  return ceil_div<int64_t>(int64_t{all.rows} << all.team_bits, kDeformThreads);
}

// A block has a tile of pixels and a team has one of them. Its lanes locate different taps.
template <typename T, int N>
__global__ void __launch_bounds__(kDeformThreads, sizeof(T) == 8 ? 2 : 3)
    forward_kernel(const __grid_constant__ DeformGeometry all, const T* bias, T* result) {
  using A = Acc<T>;
  const uint32_t taps = all.taps.value;
  for (int64_t task : block_stride(tiles_of(all) * Line<N>::count(all))) {
    const Line<N> line(all, uint32_t(take_digit(task, Line<N>::count(all))));
    const uint32_t row = all.pixel_of_rank(uint32_t((task * kDeformThreads + threadIdx.x) >> all.team_bits), all.rows);
    Pack<A, N> sums{};
#pragma unroll 1
    for (uint32_t first = 0; first < taps; first += all.team()) {
      const DeformSample own{row, min(first + all.member(), taps - 1), line.group};
      const Stencil<A>* stencils = share_with_team(all, Located<A>(all, own).stencil(all));
      const int count = min(all.team(), int(taps - first));
#pragma unroll 2
      for (int i = 0; i < count; ++i) {
        const Stencil<A> stencil = stencils[i];
        const CornerValues<T, N> corners(all, stencil, line.channel);
        add_products(sums, all.depthwise_weight<T, N>(first + i, line.channel), corners.blended(stencil));
      }
    }
    if (row >= all.rows || !line.has_channels) continue;
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] += bias ? widen(bias[line.channel + i]) : A(0);
    store_pack<N>(result + (row * all.channels + line.channel), sums);
  }
}

// A block has one tap of a share of the rows. Its lanes locate different rows.
template <typename T, int N>
__global__ void __launch_bounds__(kDeformThreads, sizeof(T) == 8 ? 2 : 3)
    weight_kernel(const __grid_constant__ DeformGeometry all, const T* grads, Acc<T>* shares) {
  using A = Acc<T>;
  __shared__ Pack<A, N> of_thread[kDeformThreads];
  for (int64_t task :
       block_stride(ceil_div<int64_t>(all.rows, kDepthwiseShare) * Line<N>::count(all) * all.taps.value)) {
    const auto tap = uint32_t(take_digit(task, all.taps.value));
    const Line<N> line(all, uint32_t(take_digit(task, Line<N>::count(all))));
    const uint32_t begin = uint32_t(task * kDepthwiseShare), end = min(begin + uint32_t{kDepthwiseShare}, all.rows);
    Pack<A, N> sums{};
#pragma unroll 1
    for (uint32_t first = begin; first < end; first += kDeformThreads) {
      const DeformSample own{first + threadIdx.x, tap, line.group};
      const Stencil<A>* stencils = share_with_team(all, Located<A>(all, own).stencil(all));
      const uint32_t first_row = own.row - all.member();
      const int count = min(all.team(), int(end) - int(first_row));
#pragma unroll 2
      for (int i = 0; i < count; ++i) {
        const Stencil<A> stencil = stencils[i];
        const CornerValues<T, N> corners(all, stencil, line.channel);
        const auto grad = Stored<T, N>::read_only(grads + ((first_row + i) * all.channels + line.channel));
        add_products(sums, grad.widened(), corners.blended(stencil));
      }
    }
    of_thread[threadIdx.x] = sums;
    __syncthreads();
    if (threadIdx.x == all.member() && line.has_channels) {
      for (int other = threadIdx.x + all.team(); other < kDeformThreads; other += all.team()) {
        add_scaled(sums, A(1), of_thread[other]);
      }
      store_pack<N>(shares + (task * all.taps.value + tap) * all.channels + line.channel, sums);
    }
    __syncthreads();
  }
}

}  // namespace

void launch_depthwise(Stream stream, const DeformSamples& samples, const void* bias, void* result) {
  with_geometry(samples, result, [&](auto element, auto pack, const DeformGeometry& all) {
    using T = decltype(element);
    constexpr int kPack = decltype(pack)::value;
    launch(forward_kernel<T, kPack>, stream,
           grid_for_blocks(stream, tiles_of(all) * Line<kPack>::count(all), kDeformThreads), all,
           static_cast<const T*>(bias), static_cast<T*>(result));
  });
}

void launch_depthwise_weight(Stream stream, const DeformSamples& samples, const void* grads, void* sums) {
  with_geometry(samples, grads, [&](auto element, auto pack, const DeformGeometry& all) {
    using T = decltype(element);
    constexpr int kPack = decltype(pack)::value;
    const int64_t tasks = ceil_div<int64_t>(all.rows, kDepthwiseShare) * Line<kPack>::count(all) * all.taps.value;
    launch(weight_kernel<T, kPack>, stream, grid_for_blocks(stream, tasks, kDeformThreads), all,
           static_cast<const T*>(grads), static_cast<Acc<T>*>(sums));
  });
}

}  // namespace mylib::cuda
