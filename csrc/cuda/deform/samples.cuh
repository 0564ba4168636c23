// Locating and reading the samples of deform_conv2d, for all its kernels.
//
// A team of up to eight adjacent lanes reads a sample, and each lane takes packs of its channels, so that a team reads
// and writes whole cache lines. Locating a sample costs more than reading it. So every lane locates a different sample,
// and leaves its stencil in shared memory; the team then reads those samples one after the other.
#pragma once

#include "common/bilinear.h"
#include "cuda/base/indexing.cuh"
#include "cuda/base/launch.cuh"
#include "cuda/base/maps.cuh"
#include "cuda/base/packs.cuh"
#include "cuda/deform/deform_conv2d.h"

namespace mylib::cuda {

constexpr int kDeformThreads = 256;
constexpr int kWidestDeformTeam = 8;

struct DeformSample {
  uint32_t row, tap, group;  // a row past the slab stands for no sample
};

// A slab's samples, with what it takes to find one in 32-bit arithmetic.
struct DeformGeometry : DeformSamples {
  Divisor image_pixels, output_width, kernel_width, taps, groups, weight_group_channels;
  uint32_t rows, channels, group_channels;  // a group is an offset group
  uint32_t first_y, first_x;                // of the slab in its first image
  int team_bits;

  // For lanes that take packs of `pack` channels.
  static DeformGeometry of(const DeformSamples& samples, int pack = 1) {
    const deform::Shape& shape = samples.shape;
    int team_bits = 0;
    while ((1 << team_bits) < kWidestDeformTeam && (pack << team_bits) < shape.offset_group_channels()) ++team_bits;
    return {samples,
            Divisor::of(samples.slab.image_pixels),
            Divisor::of(shape.x.output),
            Divisor::of(shape.x.kernel),
            Divisor::of(shape.taps()),
            Divisor::of(shape.offset_groups),
            Divisor::of(shape.group_channels()),
            uint32_t(samples.slab.pixels()),
            uint32_t(shape.channels),
            uint32_t(shape.offset_group_channels()),
            uint32_t(samples.slab.first_pixel / shape.x.output),
            uint32_t(samples.slab.first_pixel % shape.x.output),
            team_bits};
  }

  MYLIB_HOST_DEVICE int team() const { return 1 << team_bits; }
  __device__ uint32_t member() const { return threadIdx.x & (team() - 1); }

  // `channel` counts through all groups, here and below.
  __device__ uint32_t in_columns(uint32_t row, uint32_t tap, uint32_t channel) const {
    const Divisor::Result at = weight_group_channels.divide(channel);
    return row * (channels * taps.value) + (at.quotient * taps.value + tap) * weight_group_channels.value +
           at.remainder;
  }

  // N channels of a sample's gradient. For a depthwise layer it is one product, made where it is used.
  template <typename T, int N>
  __device__ Pack<Acc<T>, N> gradient(bool depthwise, const void* grads, uint32_t row, uint32_t tap,
                                      uint32_t channel) const {
    if (!depthwise) return Stored<T, N>::at(static_cast<const T*>(grads) + in_columns(row, tap, channel)).widened();
    const auto result = Stored<T, N>::read_only(static_cast<const T*>(grads) + (row * channels + channel));
    Pack<Acc<T>, N> product{};
    add_products(product, depthwise_weight<T, N>(tap, channel), result.widened());
    return product;
  }

  template <typename T, int N>
  __device__ Pack<Acc<T>, N> depthwise_weight(uint32_t tap, uint32_t channel) const {
    return Stored<T, N>::read_only(static_cast<const T*>(channel_weight) + (tap * channels + channel)).widened();
  }

  // Takes the `count` pixels that start a slab, or one of its images, tile by tile.
  __device__ uint32_t pixel_of_rank(uint32_t rank, uint32_t count) const {
    return in_bands<8>(rank, output_width.divide(count).quotient, output_width.value);
  }
};

// Where a sample's offsets and mask value are.
struct Steering {
  int64_t image, plane;
  uint32_t y, x;

  __device__ Steering(const DeformGeometry& all, const DeformSample& sample) {
    const Divisor::Result in_slab = all.image_pixels.divide(min(sample.row, all.rows - 1));
    const Divisor::Result in_image = all.output_width.divide(all.first_x + in_slab.remainder);
    image = all.slab.first_image + in_slab.quotient;
    plane = sample.group * all.taps.value + sample.tap;
    y = all.first_y + in_image.quotient;
    x = in_image.remainder;
  }

  __device__ int64_t in_mask(const Maps& maps) const {
    return image * maps.image_stride + offset_of(maps, plane, y, x);
  }
  __device__ int64_t in_offset(const Maps& maps, int axis) const {
    return image * maps.image_stride + offset_of(maps, 2 * plane + axis, y, x);
  }
};

// What it takes to read a sample.
template <typename A>
struct alignas(16) Stencil {
  int64_t place;     // in the input, of channel 0 of the top left corner
  uint32_t corners;  // a bit for each that is on the map
  bool has_value;    // false at -1, where there is only a slope
  bilinear::Corners<A> weights;

  __device__ bool has(int corner) const { return corners >> corner & 1; }

  __device__ int64_t place_of(const DeformGeometry& all, int corner) const {
    return place + (corner / 2 * all.shape.x.input + corner % 2) * all.shape.channels;
  }
};

// Where a sample falls in the input.
template <typename A, bilinear::Use use>
struct Footprint {
  int64_t image;
  int32_t top, left;
  A down, right, scale;
  bool has_value;

  __device__ Footprint(const DeformGeometry& all, const DeformSample& sample) {
    const deform::Axis &rows = all.shape.y, &columns = all.shape.x;
    const Steering at(all, sample);
    const A offset_y = load<A>(all.offset, at.in_offset(all.offset, 0));
    const A offset_x = load<A>(all.offset, at.in_offset(all.offset, 1));
    scale = all.mask.data ? load<A>(all.mask, at.in_mask(all.mask)) : A(1);
    // Whole positions lie within 2²⁴ of the origin.
    const Divisor::Result tap = all.kernel_width.divide(sample.tap);
    const A at_y = A(int32_t(rows.origin(at.y) + tap.quotient * rows.dilation)) + offset_y;
    const A at_x = A(int32_t(columns.origin(at.x) + tap.remainder * columns.dilation)) + offset_x;
    const auto y = bilinear::locate<use>(at_y, A(int32_t(rows.input)));
    const auto x = bilinear::locate<use>(at_x, A(int32_t(columns.input)));
    image = at.image;
    top = sample.row < all.rows ? int32_t(y.low) : bilinear::kOutside;
    left = int32_t(x.low);
    down = y.fraction;
    right = x.fraction;
    has_value = at_y != A(-1) && at_x != A(-1);
  }

  __device__ bilinear::Corners<A> weights() const { return bilinear::weights(down, right, scale); }

  __device__ Stencil<A> stencil(const DeformGeometry& all) const {
    const int64_t height = all.shape.y.input, width = all.shape.x.input;
    uint32_t corners = 0;
#pragma unroll
    for (int corner = 0; corner < 4; ++corner) {
      corners |= uint32_t{bilinear::has_pixel(top + corner / 2, left + corner % 2, height, width)} << corner;
    }
    return {((image * height + top) * width + left) * all.shape.channels, corners, has_value, weights()};
  }
};

// Returns the stencils of this lane's team, which last until the next call. The whole warp must call it.
template <typename A>
__device__ const Stencil<A>* share_with_team(const DeformGeometry& all, const Stencil<A>& own) {
  __shared__ Stencil<A> stencils[kDeformThreads / kWidestDeformTeam]
                                [kWidestDeformTeam + 1];  // padded against conflicts
  Stencil<A>* slot = &stencils[threadIdx.x / kWidestDeformTeam][threadIdx.x % kWidestDeformTeam];
  __syncwarp();
  *slot = own;
  __syncwarp();
  return slot - all.member();
}

// N channels of a sample's four corners, with zeros off the map.
template <typename T, int N>
struct CornerValues {
  Stored<T, N> at[4];

  __device__ CornerValues(const DeformGeometry& all, const Stencil<Acc<T>>& stencil, uint32_t channel) {
    const T* first = static_cast<const T*>(all.input) + channel;
#pragma unroll
    for (int i = 0; i < 4; ++i) at[i] = Stored<T, N>::read_only(first + stencil.place_of(all, i), stencil.has(i));
  }

  __device__ Pack<Acc<T>, N> blended(const Stencil<Acc<T>>& stencil) const {
    Pack<Acc<T>, N> sum{};
#pragma unroll
    for (int i = 0; i < 4; ++i) add_scaled(sum, stencil.weights.at[i], at[i].widened());
    return sum;
  }
};

// Whether packs of `pack` channels stay within their groups, and aligned in the input, the weight and `other`.
inline bool has_whole_packs(const DeformSamples& samples, int pack, const void* other) {
  const deform::Shape& shape = samples.shape;
  return shape.offset_group_channels() % pack == 0 && (samples.channel_weight || shape.group_channels() % pack == 0) &&
         is_aligned(samples.input, 16) && is_aligned(samples.channel_weight, 16) && is_aligned(other, 16);
}

// Calls `body(T{}, pack, geometry)`, where `pack` is a constant: the widest if it can be, or else 1.
template <typename Body>
void with_geometry(const DeformSamples& samples, const void* other, Body&& body) {
  dispatch_floating(samples.dtype, [&](auto element) {
    constexpr int kPack = kWidestPack<decltype(element)>;
    if (has_whole_packs(samples, kPack, other)) {
      body(element, std::integral_constant<int, kPack>{}, DeformGeometry::of(samples, kPack));
    } else {
      body(element, std::integral_constant<int, 1>{}, DeformGeometry::of(samples));
    }
  });
}

}  // namespace mylib::cuda
