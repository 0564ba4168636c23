// Positions are located a vector of pixels at a time. Each sample is then read a vector of channels at a time, and a
// square of samples is transposed in registers, so that the columns have adjacent pixels. A corner outside the map
// points at zeros, which needs no branch and cannot leak a NaN pixel.
#include "cpu/deform/simd/sampling.h"

#include "common/bilinear.h"
#include "cpu/base/simd/transpose.h"
#include "cpu/base/simd/vec.h"

namespace mylib::cpu {
namespace {

using bilinear::Corners;
using bilinear::Use;

template <typename T>
alignas(64) constexpr T kZeros[kMaxChunkChannels] = {};

// The cells that one tap of every pixel in a tile falls into.
template <typename T>
struct alignas(64) TapCells {
  T top[kMaxTilePixels], left[kMaxTilePixels], down[kMaxTilePixels], right[kMaxTilePixels];
  T weights[4][kMaxTilePixels];  // times the mask

  template <Use use>
  void locate(const deform::Shape& shape, const TileSamples<T>& tile, int64_t tap) {
    const Vec<T> tap_y(static_cast<T>(tap / shape.x.kernel * shape.y.dilation));
    const Vec<T> tap_x(static_cast<T>(tap % shape.x.kernel * shape.x.dilation));
    const Vec<T> height(static_cast<T>(shape.y.input)), width(static_cast<T>(shape.x.input));
    const T *origin_y = tile.origin_y, *offset_y = tile.offsets[2 * tap];
    const T *origin_x = tile.origin_x, *offset_x = tile.offsets[2 * tap + 1];
    const T* mask = tile.mask.data ? tile.mask[tap] : nullptr;
    for (int64_t i = 0, pixels = tile.pixels; i < pixels; i += kLanes<T>) {
      const auto load = [i](const T* row) { return Vec<T>::loadu(row + i); };
      const auto y = bilinear::locate<use>(load(origin_y) + tap_y + load(offset_y), height);
      const auto x = bilinear::locate<use>(load(origin_x) + tap_x + load(offset_x), width);
      const auto scaled = bilinear::weights(y.fraction, x.fraction, mask ? load(mask) : Vec<T>(1));
      y.low.store(top + i);
      x.low.store(left + i);
      if constexpr (use == Use::kDerivative) {
        y.fraction.store(down + i);
        x.fraction.store(right + i);
      }
      for (int corner = 0; corner < 4; ++corner) scaled.at[corner].store(weights[corner] + i);
    }
  }
};

// Where the corners of each cell are in a map. T is const for a map that is only read.
template <typename T>
class alignas(64) CornerAddresses {
 public:
  // The map holds `rows` of each image, from `first_row` on. Corners outside it get the address `elsewhere`.
  CornerAddresses(const deform::Shape& shape, const TileSamples<std::remove_const_t<T>>& tile, ChunkMap<T> map,
                  T* elsewhere, int64_t first_row, int64_t rows)
      : pixels_(tile.pixels),
        first_row_(first_row),
        rows_(rows),
        height_(shape.y.input),
        width_(shape.x.input),
        pixel_bytes_(map.pixel_stride * sizeof(T)),
        elsewhere_(reinterpret_cast<uintptr_t>(elsewhere)) {
    const uintptr_t start = reinterpret_cast<uintptr_t>(map.data) - elsewhere_;
    const uintptr_t image_bytes = rows * shape.x.input * pixel_bytes_;
    for (int64_t i = 0; i < pixels_; ++i) image_starts_[i] = start + (tile.image[i] - map.first_image) * image_bytes;
  }

  void find(const TapCells<std::remove_const_t<T>>& cells) {
    const bool small_image = (height_ + uintptr_t{2}) * (width_ + 2) * pixel_bytes_ <= INT32_MAX;
    small_image ? find_with<int32_t>(cells) : find_with<int64_t>(cells);
  }

  C10_ALWAYS_INLINE T* at(int corner, int64_t pixel) const { return reinterpret_cast<T*>(addresses_[corner][pixel]); }

 private:
  // Written for the compiler to vectorise. `Bytes` holds any distance within an image.
  template <typename Bytes>
  void find_with(const TapCells<std::remove_const_t<T>>& cells) {
    const uint32_t height = rows_, width = width_;
    const int32_t first_row = first_row_;
    const uintptr_t pixel_bytes = pixel_bytes_, row_bytes = width * pixel_bytes, elsewhere = elsewhere_;
    const auto all_if = [](bool condition) { return -static_cast<int32_t>(condition); };
    for (int64_t i = 0, pixels = pixels_; i < pixels; ++i) {
      const int32_t y = static_cast<int32_t>(cells.top[i]) - first_row, x = static_cast<int32_t>(cells.left[i]);
      const int32_t top = all_if(uint32_t(y) < height), bottom = all_if(uint32_t(y + 1) < height);
      const int32_t left = all_if(uint32_t(x) < width), right = all_if(uint32_t(x + 1) < width);
      const uintptr_t first = image_starts_[i] + intptr_t{y * Bytes(row_bytes) + x * Bytes(pixel_bytes)};
      addresses_[0][i] = elsewhere + (first & intptr_t{top & left});
      addresses_[1][i] = elsewhere + ((first + pixel_bytes) & intptr_t{top & right});
      addresses_[2][i] = elsewhere + ((first + row_bytes) & intptr_t{bottom & left});
      addresses_[3][i] = elsewhere + ((first + row_bytes + pixel_bytes) & intptr_t{bottom & right});
    }
  }

  uintptr_t addresses_[4][kMaxTilePixels];
  uintptr_t image_starts_[kMaxTilePixels];  // relative to `elsewhere_`
  int64_t pixels_;
  uint32_t first_row_, rows_, height_, width_;
  uintptr_t pixel_bytes_, elsewhere_;
};

// One sample's corners and their weights.
template <typename T>
struct Tap {
  using V = Vec<std::remove_const_t<T>>;

  C10_ALWAYS_INLINE Tap(const TapCells<std::remove_const_t<T>>& cells, const CornerAddresses<T>& addresses,
                        int64_t pixel) {
    for (int i = 0; i < 4; ++i) {
      corners[i] = addresses.at(i, pixel);
      weights[i] = V(cells.weights[i][pixel]);
    }
  }

  C10_ALWAYS_INLINE Tap(T* const* addresses, const T* shares) {
    for (int i = 0; i < 4; ++i) corners[i] = addresses[i], weights[i] = V(shares[i]);
  }

  C10_ALWAYS_INLINE V sample(int64_t channel) const {
    const auto at = [&](int corner) { return V::loadu(corners[corner] + channel); };
    return fmadd(weights[3], at(3), fmadd(weights[2], at(2), fmadd(weights[1], at(1), weights[0] * at(0))));
  }

  T* corners[4];
  V weights[4];
};

// In the functions below, `rows` are one tap's rows of the columns: one for each channel.

template <typename T>
void sample_narrow(const TapCells<T>& cells, const CornerAddresses<const T>& corners, int64_t pixels, int64_t channels,
                   Rows<T> rows) {
  for (int64_t channel = 0; channel < channels; ++channel) {
    T* __restrict row = rows[channel];
    for (int64_t i = 0; i < pixels; ++i) {
      const auto term = [&](int corner) { return cells.weights[corner][i] * corners.at(corner, i)[channel]; };
      row[i] = (term(0) + term(1)) + (term(2) + term(3));
    }
  }
}

template <typename T>
void sample_wide(const TapCells<T>& cells, const CornerAddresses<const T>& corners, int64_t pixels, int64_t channels,
                 Rows<T> rows) {
  constexpr int kSide = kLanes<T>;
  for (int64_t first = 0; first < pixels; first += kSide) {
    for (int64_t channel = 0; channel < channels; channel += kSide) {
      Vec<T> square[kSide];
#pragma GCC unroll 16
      for (int i = 0; i < kSide; ++i) square[i] = Tap<const T>(cells, corners, first + i).sample(channel);
      transpose_lanes<T>(square);
#pragma GCC unroll 16
      for (int i = 0; i < kSide; ++i) {
        if (channel + i < channels) square[i].store(rows[channel + i] + first);
      }
    }
  }
}

// The gradients of the samples of a vector of pixels, with the channels of each pixel adjacent.
template <typename T>
class alignas(64) PixelGradients {
 public:
  explicit PixelGradients(int64_t channels)
      : last_lanes_(Vec<T>::arange(T(0), T(1)) < Vec<T>(static_cast<T>(channels % kLanes<T>))),
        channels_(channels),
        whole_(channels - channels % kLanes<T>) {}

  void load(Rows<const T> rows, int64_t first) {
    for (int64_t channel = 0; channel < channels_; channel += kLanes<T>) {
      Vec<T> square[kLanes<T>];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes<T>; ++i) {
        square[i] = channel + i < channels_ ? Vec<T>::loadu(rows[channel + i] + first) : Vec<T>(0);
      }
      transpose_lanes<T>(square);
      for (int i = 0; i < kLanes<T>; ++i) square[i].store(values_[i] + channel);
    }
  }

  // For each pixel, the product of its gradients with the channels at one corner.
  Vec<T> products(const CornerAddresses<const T>& corners, int corner, int64_t first) const {
    Vec<T> sums[kLanes<T>];
    for (Vec<T>& sum : sums) sum = Vec<T>(0);
    for_each_vector([&](int64_t channel, auto keep) {
#pragma GCC unroll 16
      for (int i = 0; i < kLanes<T>; ++i) {
        const Vec<T> value = keep(Vec<T>::loadu(corners.at(corner, first + i) + channel));
        sums[i] = fmadd(Vec<T>::loadu(values_[i] + channel), value, sums[i]);
      }
    });
    return sum_each<T>(sums);
  }

  void scatter(const TapCells<T>& cells, const CornerAddresses<T>& corners, int64_t first) const {
    for (int i = 0; i < kLanes<T>; ++i) {
      const Tap<T> tap(cells, corners, first + i);
      for_each_vector([&](int64_t channel, auto keep) {
        const Vec<T> grad = Vec<T>::loadu(values_[i] + channel);
        for (int corner = 0; corner < 4; ++corner) {
          T* target = tap.corners[corner] + channel;
          (Vec<T>::loadu(target) + keep(tap.weights[corner] * grad)).store(target);
        }
      });
    }
  }

 private:
  // Calls `body(channel, keep)`, where `keep` zeroes the lanes that belong to the next pixel.
  template <typename Body>
  C10_ALWAYS_INLINE void for_each_vector(const Body& body) const {
    const int64_t whole = whole_;
    for (int64_t channel = 0; channel < whole; channel += kLanes<T>) body(channel, [](const Vec<T>& v) { return v; });
    if (whole < channels_) body(whole, [this](const Vec<T>& v) { return v & last_lanes_; });
  }

  T values_[kLanes<T>][kMaxChunkChannels];
  Vec<T> last_lanes_;
  int64_t channels_, whole_;
};

template <typename T>
Vec<T> narrow_products(Rows<const T> rows, int64_t channels, const CornerAddresses<const T>& corners, int corner,
                       int64_t first) {
  Vec<T> sum(0);
  for (int64_t channel = 0; channel < channels; ++channel) {
    T values[kLanes<T>];
    for (int i = 0; i < kLanes<T>; ++i) values[i] = corners.at(corner, first + i)[channel];
    sum = fmadd(Vec<T>::loadu(rows[channel] + first), Vec<T>::loadu(values), sum);
  }
  return sum;
}

template <typename T>
void scatter_narrow(Rows<const T> rows, int64_t channels, const TapCells<T>& cells, const CornerAddresses<T>& corners,
                    int64_t first) {
  for (int64_t channel = 0; channel < channels; ++channel) {
    for (int64_t i = first; i < first + kLanes<T>; ++i) {
      const T grad = rows[channel][i];
      for (int corner = 0; corner < 4; ++corner) corners.at(corner, i)[channel] += cells.weights[corner][i] * grad;
    }
  }
}

// A sample of a depthwise layer, kept while the channels go through it in blocks.
template <typename T>
struct KeptSample {
  const T* corners[4];
  T weights[4];
};

// Adds `taps` samples of each pixel, in kVectors vectors from `channel` on. So few channels of the pixels nearby fit
// the first-level cache, where the next pixel finds them again.
template <int kVectors, typename T>
C10_NOINLINE void sum_taps(const KeptSample<T>* samples, int64_t pixels, int64_t taps, int64_t channel,
                           Rows<const T> weights, Rows<T> sums) {
  for (int64_t pixel = 0; pixel < pixels; ++pixel) {
    Vec<T> sum[kVectors];
    for (int i = 0; i < kVectors; ++i) sum[i] = Vec<T>::loadu(sums[pixel] + channel + i * kLanes<T>);
    for (int64_t index = 0; index < taps; ++index, ++samples) {
      const Tap<const T> tap(samples->corners, samples->weights);
#pragma GCC unroll 8
      for (int i = 0; i < kVectors; ++i) {
        const int64_t first = channel + i * kLanes<T>;
        sum[i] = fmadd(Vec<T>::loadu(weights[index] + first), tap.sample(first), sum[i]);
      }
    }
    for (int i = 0; i < kVectors; ++i) sum[i].store(sums[pixel] + channel + i * kLanes<T>);
  }
}

template <typename T>
C10_ALWAYS_INLINE void add_to(T* target, const Vec<T>& value) {
  (Vec<T>::loadu(target) + value).store(target);
}

}  // namespace

template <Isa isa, typename T>
void DeformSamplingKernels<isa, T>::sample(const deform::Shape& shape, const TileSamples<T>& tile,
                                           ChunkMap<const T> input, Rows<T> columns) {
  TapCells<T> cells;
  CornerAddresses<const T> corners(shape, tile, input, kZeros<T>, 0, shape.y.input);
  const auto sample_tap = input.channels <= kNarrowChunk ? sample_narrow<T> : sample_wide<T>;
  for (int64_t tap = 0, taps = shape.taps(); tap < taps; ++tap) {
    cells.template locate<Use::kValue>(shape, tile, tap);
    corners.find(cells);
    sample_tap(cells, corners, tile.pixels, input.channels, {columns[tap], taps * columns.pitch});
  }
}

template <Isa isa, typename T>
void DeformSamplingKernels<isa, T>::convolve_depthwise(const deform::Shape& shape, const TileSamples<T>& tile,
                                                       ChunkMap<const T> input, Rows<const T> weights, Rows<T> sums) {
  TapCells<T> cells;
  CornerAddresses<const T> corners(shape, tile, input, kZeros<T>, 0, shape.y.input);
  constexpr int64_t kMostTaps = 25, kBlockBytes = 128, kBlock = kBlockBytes / sizeof(T);
  KeptSample<T> samples[kMaxDepthwisePixels * kMostTaps];
  const int64_t pixels = tile.pixels, channels = round_up(input.channels, kLanes<T>);
  for (int64_t first = 0; first < shape.taps(); first += kMostTaps) {
    const int64_t taps = lesser<int64_t>(kMostTaps, shape.taps() - first);
    for (int64_t index = 0; index < taps; ++index) {
      cells.template locate<Use::kValue>(shape, tile, first + index);
      corners.find(cells);
      for (int64_t pixel = 0; pixel < pixels; ++pixel) {
        KeptSample<T>& sample = samples[pixel * taps + index];
        for (int i = 0; i < 4; ++i)
          sample.corners[i] = corners.at(i, pixel), sample.weights[i] = cells.weights[i][pixel];
      }
    }
    int64_t channel = 0;
    for (; channel + kBlock <= channels; channel += kBlock) {
      sum_taps<kBlock / kLanes<T>>(samples, pixels, taps, channel, weights.from(first), sums);
    }
    for (; channel < channels; channel += kLanes<T>)
      sum_taps<1>(samples, pixels, taps, channel, weights.from(first), sums);
  }
}

template <Isa isa, typename T>
void DeformSamplingKernels<isa, T>::backpropagate(const deform::Shape& shape, const TileSamples<T>& tile,
                                                  ChunkMap<const T> input, Rows<const T> column_grads,
                                                  const SampleGradients<T>& grads) {
  const int64_t channels = input.channels;
  const bool narrow = channels <= kNarrowChunk, reads_input = grads.offsets.data || grads.mask.data;
  alignas(64) T discarded[kMaxChunkChannels] = {};
  TapCells<T> cells;
  CornerAddresses<const T> sources(shape, tile, input, kZeros<T>, 0, shape.y.input);
  CornerAddresses<T> targets(shape, tile, grads.input, discarded, grads.first_row, grads.rows);
  PixelGradients<T> wide(channels);

  for (int64_t tap = 0, taps = shape.taps(); tap < taps; ++tap) {
    const Rows<const T> rows{column_grads[tap], taps * column_grads.pitch};
    cells.template locate<Use::kDerivative>(shape, tile, tap);
    if (reads_input) sources.find(cells);
    if (grads.input.data) targets.find(cells);

    for (int64_t first = 0; first < tile.pixels; first += kLanes<T>) {
      if (!narrow) wide.load(rows, first);
      if (grads.input.data) {
        narrow ? scatter_narrow(rows, channels, cells, targets, first) : wide.scatter(cells, targets, first);
      }
      if (!reads_input) continue;

      // Interpolation is linear, so the channels can be summed at the corners first.
      Corners<Vec<T>> sums;
#pragma GCC unroll 1
      for (int i = 0; i < 4; ++i) {
        sums.at[i] = narrow ? narrow_products(rows, channels, sources, i, first) : wide.products(sources, i, first);
      }
      const auto at =
          bilinear::interpolate(sums, Vec<T>::loadu(cells.down + first), Vec<T>::loadu(cells.right + first));
      if (grads.mask.data) add_to(grads.mask[tap] + first, at.value);
      if (grads.offsets.data) {
        const Vec<T> scale = tile.mask.data ? Vec<T>::loadu(tile.mask[tap] + first) : Vec<T>(1);
        add_to(grads.offsets[2 * tap] + first, at.slope_y * scale);
        add_to(grads.offsets[2 * tap + 1] + first, at.slope_x * scale);
      }
    }
  }
}

template struct DeformSamplingKernels<kIsa, float>;
template struct DeformSamplingKernels<kIsa, double>;

}  // namespace mylib::cpu
