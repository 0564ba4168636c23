// A team of adjacent threads takes a sample, and each takes packs of its channels, so that a team reads and writes
// whole cache lines. Neighbouring teams take neighbouring pixels, whose offsets and corners lie close together.
#include "common/bilinear.h"
#include "cuda/base/collective.cuh"
#include "cuda/base/launch.cuh"
#include "cuda/base/numeric.cuh"
#include "cuda/deform/deform_conv2d.h"

namespace mylib::cuda {
namespace {

using bilinear::Corners;
using bilinear::Use;

constexpr int kThreads = 256;

// Which sample an index stands for, and where its values are in the columns.
struct Sample {
  __device__ Sample(const DeformSamples& all, uint32_t index) {
    const uint32_t pixels = all.slab.pixels(), image_pixels = all.slab.image_pixels, taps = all.shape.taps();
    const uint32_t in_slab = index % pixels;
    plane = index / pixels;
    tap = plane % taps;
    image = all.slab.first_image + in_slab / image_pixels;
    pixel = all.slab.first_pixel + in_slab % image_pixels;
    channels = uint32_t(all.shape.channels) / uint32_t(all.shape.offset_groups);
    first_channel = plane / taps * channels;
    group_channels_ = uint32_t(all.shape.channels) / uint32_t(all.shape.groups);
    group_gap_ = (taps - 1) * group_channels_;
    start_ = in_slab * uint32_t(all.shape.channels) * taps + tap * group_channels_;
  }

  // `channel` counts within the offset group.
  __device__ uint32_t column(uint32_t channel) const {
    channel += first_channel;
    return start_ + channel + channel / group_channels_ * group_gap_;
  }

  template <typename A>
  __device__ A read(const DeformPlanes& planes, int64_t channel) const {
    const int64_t at = image * planes.image_stride + channel * planes.channel_stride + pixel * planes.pixel_stride;
    return static_cast<const A*>(planes.data)[at];
  }

  int64_t image, pixel;
  uint32_t plane;  // the mask's channel
  uint32_t tap, first_channel, channels;

 private:
  uint32_t start_, group_channels_, group_gap_;
};

// Where a sample falls in the input.
template <typename A>
struct Footprint {
  Corners<int64_t> places;  // of the offset group's first channel; -1 outside the map
  Corners<A> weights;       // times the mask
  A down, right, scale;
  bool has_value;  // false at -1, where there is only a slope
};

template <Use use, typename A>
__device__ Footprint<A> footprint_of(const DeformSamples& all, const Sample& sample) {
  const deform::Axis &rows = all.shape.y, &columns = all.shape.x;
  const uint32_t tap_y = sample.tap / uint32_t(columns.kernel), tap_x = sample.tap % uint32_t(columns.kernel);
  const int64_t out_y = sample.pixel / columns.output, out_x = sample.pixel - out_y * columns.output;
  const A at_y = A(rows.origin(out_y) + tap_y * rows.dilation) + sample.read<A>(all.offset, 2 * int64_t{sample.plane});
  const A at_x =
      A(columns.origin(out_x) + tap_x * columns.dilation) + sample.read<A>(all.offset, 2 * int64_t{sample.plane} + 1);
  const auto y = bilinear::locate<use>(at_y, A(rows.input)), x = bilinear::locate<use>(at_x, A(columns.input));

  Footprint<A> result;
  result.down = y.fraction;
  result.right = x.fraction;
  result.scale = all.mask.data ? sample.read<A>(all.mask, sample.plane) : A(1);
  result.weights = bilinear::weights(y.fraction, x.fraction, result.scale);
  result.has_value = at_y != A(-1) && at_x != A(-1);
#pragma unroll
  for (int corner = 0; corner < 4; ++corner) {
    const int row = static_cast<int>(y.low) + corner / 2, column = static_cast<int>(x.low) + corner % 2;
    const bool inside = bilinear::has_pixel(row, column, rows.input, columns.input);
    const int64_t pixel = (sample.image * rows.input + row) * columns.input + column;
    result.places.at[corner] = inside ? pixel * all.shape.channels + sample.first_channel : -1;
  }
  return result;
}

template <int N, typename T>
__device__ Pack<Acc<T>, N> load_corner(const T* input, int64_t place, uint32_t channel) {
  return place >= 0 ? load_pack<N>(input + place + channel) : Pack<Acc<T>, N>{};
}

template <typename A, int N>
__device__ void add_scaled(Pack<A, N>& sum, A factor, const Pack<A, N>& values) {
#pragma unroll
  for (int i = 0; i < N; ++i) sum[i] = fma(factor, values[i], sum[i]);
}

// Teams are 1 << team_bits threads wide. A block takes a round of consecutive items, one for each team.
struct Teams {
  int team_bits;
  int64_t items;

  MYLIB_HOST_DEVICE int size() const { return 1 << team_bits; }
  MYLIB_HOST_DEVICE int64_t rounds() const { return ceil_div<int64_t>(items << team_bits, kThreads); }
  __device__ int64_t item(int64_t round) const { return (round * kThreads + threadIdx.x) >> team_bits; }
  __device__ uint32_t member() const { return threadIdx.x & (size() - 1); }
};

template <typename T, int N>
__global__ void sample_kernel(DeformSamples all, Teams teams, T* __restrict__ columns) {
  using A = Acc<T>;
  const T* __restrict__ input = static_cast<const T*>(all.input);
  for (int64_t round : block_stride(teams.rounds())) {
    if (teams.item(round) >= teams.items) continue;
    const Sample sample(all, teams.item(round));
    const auto footprint = footprint_of<Use::kValue, A>(all, sample);
    for (uint32_t channel = teams.member() * N; channel < sample.channels; channel += teams.size() * N) {
      Pack<A, N> value{};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        add_scaled(value, footprint.weights.at[i], load_corner<N>(input, footprint.places.at[i], channel));
      }
      store_pack<N>(columns + sample.column(channel), value);
    }
  }
}

// Adds the gradient of one thread's channels of a sample to its corners.
template <int N, typename A>
__device__ void spread(const Sample& sample, const Footprint<A>& footprint, Teams teams, const DeformGradients& grads) {
  for (uint32_t channel = teams.member() * N; channel < sample.channels; channel += teams.size() * N) {
    const Pack<A, N> grad = load_pack<N>(static_cast<const A*>(grads.column_grads) + sample.column(channel));
#pragma unroll
    for (int corner = 0; corner < 4; ++corner) {
      if (footprint.places.at[corner] < 0) continue;
      Pack<A, N> share{};
      add_scaled(share, footprint.weights.at[corner], grad);
      atomic_add(static_cast<A*>(grads.input) + footprint.places.at[corner] + channel, share);
    }
  }
}

// One thread's channels of a sample. Returns the products of their gradients with each corner.
template <typename T, int N, typename A>
__device__ Corners<A> backpropagate(const T* input, const Sample& sample, const Footprint<A>& footprint, Teams teams,
                                    const DeformGradients& grads) {
  Corners<A> products{};
  for (uint32_t channel = teams.member() * N; channel < sample.channels; channel += teams.size() * N) {
    const uint32_t column = sample.column(channel);
    Pack<A, N> grad{}, value{};
    if (grads.column_grads) grad = load_pack<N>(static_cast<const A*>(grads.column_grads) + column);
#pragma unroll
    for (int corner = 0; corner < 4; ++corner) {
      const int64_t place = footprint.places.at[corner];
      const Pack<A, N> pixel = load_corner<N>(input, input ? place : -1, channel);
      add_scaled(value, footprint.weights.at[corner], footprint.has_value ? pixel : Pack<A, N>{});
#pragma unroll
      for (int i = 0; i < N; ++i) products.at[corner] = fma(grad[i], pixel[i], products.at[corner]);
    }
    if (grads.columns) store_pack<N>(static_cast<A*>(grads.columns) + column, value);
  }
  return products;
}

template <typename T, int N>
__global__ void backward_kernel(DeformSamples all, Teams teams, DeformGradients grads) {
  using A = Acc<T>;
  for (int64_t round : block_stride(teams.rounds())) {
    // A team without a sample still takes part in the shuffles.
    const bool active = teams.item(round) < teams.items;
    const Sample sample(all, active ? teams.item(round) : 0);
    const auto footprint = footprint_of<Use::kDerivative, A>(all, sample);
    if (active && grads.input) {
      adds_at_once<A, N>() ? spread<N>(sample, footprint, teams, grads) : spread<1>(sample, footprint, teams, grads);
    }
    __syncwarp();  // the columns may overwrite gradients that another lane has just read
    Corners<A> products{};
    if (active) products = backpropagate<T, N>(static_cast<const T*>(all.input), sample, footprint, teams, grads);
    if (!grads.offset && !grads.mask) continue;

    const auto add = [](Corners<A> a, const Corners<A>& b) {
#pragma unroll
      for (int i = 0; i < 4; ++i) a.at[i] += b.at[i];
      return a;
    };
    const auto at = bilinear::interpolate(warp_reduce(products, add, teams.size()), footprint.down, footprint.right);
    if (!active || teams.member() != 0) continue;
    const int64_t area = all.shape.output_area();
    const int64_t plane = sample.image * all.shape.offset_groups * all.shape.taps() + sample.plane;
    if (grads.mask) static_cast<A*>(grads.mask)[plane * area + sample.pixel] = at.value;
    if (grads.offset) {
      static_cast<A*>(grads.offset)[2 * plane * area + sample.pixel] = at.slope_y * footprint.scale;
      static_cast<A*>(grads.offset)[(2 * plane + 1) * area + sample.pixel] = at.slope_x * footprint.scale;
    }
  }
}

template <typename A>
__global__ void list_corners_kernel(DeformSamples all, int64_t* places, A* weights) {
  for (int64_t index : grid_stride(all.count())) {
    const auto footprint = footprint_of<Use::kDerivative, A>(all, Sample(all, index));
#pragma unroll
    for (int corner = 0; corner < 4; ++corner) {
      places[4 * index + corner] = footprint.places.at[corner];
      weights[4 * index + corner] = footprint.weights.at[corner];
    }
  }
}

// The team at the start of a run of equal places sums the run, in order.
template <typename A, int N>
__global__ void sum_corners_kernel(DeformSamples all, Teams teams, const int64_t* places, const int64_t* order,
                                   const A* weights, const A* column_grads, A* grad_input) {
  const uint32_t channels = all.shape.offset_group_channels();
  for (int64_t round : block_stride(teams.rounds())) {
    const int64_t first = teams.item(round);
    if (first >= teams.items) continue;
    const int64_t place = places[first];
    if (place < 0 || (first > 0 && places[first - 1] == place)) continue;
    for (uint32_t channel = teams.member() * N; channel < channels; channel += teams.size() * N) {
      Pack<A, N> sum = load_pack<N>(grad_input + place + channel);
      for (int64_t i = first; i < teams.items && places[i] == place; ++i) {
        const int64_t entry = order[i];
        add_scaled(sum, weights[entry], load_pack<N>(column_grads + Sample(all, entry / 4).column(channel)));
      }
      store_pack<N>(grad_input + place + channel, sum);
    }
  }
}

// Calls `body(pack, teams)`, where `pack` is the constant kWide if packs that wide stay aligned and within groups, or
// else 1.
template <int kWide, typename Body>
void with_teams(const DeformSamples& all, int64_t items, const Body& body) {
  const int64_t channels = all.shape.offset_group_channels();
  const auto run = [&](auto pack) {
    constexpr int kPack = decltype(pack)::value, kLineThreads = kPack == 1 ? kWarpSize : 8;
    Teams teams{0, items};
    while (teams.size() < kLineThreads && teams.size() * kPack < channels) ++teams.team_bits;
    body(pack, teams);
  };
  const bool wide = channels % kWide == 0 && all.shape.group_channels() % kWide == 0 && is_aligned(all.input, 16);
  wide ? run(std::integral_constant<int, kWide>{}) : run(std::integral_constant<int, 1>{});
}

Grid grid_of(Stream stream, Teams teams) {
  return grid_for_blocks(stream, teams.rounds(), kThreads);
}

}  // namespace

void launch_deform_sample(Stream stream, const DeformSamples& samples, void* columns) {
  dispatch_floating(samples.dtype, [&](auto element) {
    using T = decltype(element);
    with_teams<kWidestPack<T>>(samples, samples.count(), [&](auto pack, Teams teams) {
      launch(sample_kernel<T, decltype(pack)::value>, stream, grid_of(stream, teams), samples, teams,
             static_cast<T*>(columns));
    });
  });
}

void launch_deform_backward(Stream stream, const DeformSamples& samples, const DeformGradients& grads) {
  dispatch_floating(samples.dtype, [&](auto element) {
    using T = decltype(element);
    with_teams<kWidestPack<Acc<T>>>(samples, samples.count(), [&](auto pack, Teams teams) {
      launch(backward_kernel<T, decltype(pack)::value>, stream, grid_of(stream, teams), samples, teams, grads);
    });
  });
}

void launch_deform_list_corners(Stream stream, const DeformSamples& samples, int64_t* places, void* weights) {
  dispatch_floating(samples.dtype, [&](auto element) {
    using A = Acc<decltype(element)>;
    launch(list_corners_kernel<A>, stream, grid_for_threads(stream, samples.count()), samples, places,
           static_cast<A*>(weights));
  });
}

void launch_deform_sum_corners(Stream stream, const DeformSamples& samples, const int64_t* sorted_places,
                               const int64_t* order, const void* weights, const void* column_grads, void* grad_input) {
  dispatch_floating(samples.dtype, [&](auto element) {
    using A = Acc<decltype(element)>;
    with_teams<kWidestPack<A>>(samples, 4 * samples.count(), [&](auto pack, Teams teams) {
      launch(sum_corners_kernel<A, decltype(pack)::value>, stream, grid_of(stream, teams), samples, teams,
             sorted_places, order, static_cast<const A*>(weights), static_cast<const A*>(column_grads),
             static_cast<A*>(grad_input));
    });
  });
}

}  // namespace mylib::cuda
