// Bilinear sampling for a tile of output pixels and a chunk of channels that share their offsets.
//
// The columns of a tile have a row for each channel and tap, in the weight's order, and a column for each pixel.
#pragma once

#include <cstdint>

#include "common/deform_conv2d.h"
#include "cpu/base/isa.h"
#include "cpu/base/simd/matrix_tiles.h"

namespace mylib::cpu {

constexpr int64_t kMaxTilePixels = 128;
constexpr int64_t kMaxDepthwisePixels = 32;  // in a tile
constexpr int64_t kMaxChunkChannels = 128;

// A chunk's last vector is whole, so it may run this many values past a pixel's channels, and past the map.
constexpr int64_t kMapSlack = 16;

// Chunks of at most this many channels are sampled value by value, and need no slack.
constexpr int64_t kNarrowChunk = 2;

// Where a tile samples. `pixels` is a multiple of the vector width; padding lies outside the map.
template <typename T>
struct TileSamples {
  int64_t pixels;
  const T *origin_y, *origin_x;  // of each pixel's first tap
  const int64_t* image;          // of each pixel
  Rows<const T> offsets;         // y and x for each tap
  Rows<const T> mask;            // one row for each tap, or null
};

// A chunk's channels, adjacent in memory, for each input pixel from the start of `first_image`.
template <typename T>
struct ChunkMap {
  T* data;
  int64_t channels, pixel_stride, first_image;
};

// What a tile's gradients are added to. Any may be null.
template <typename T>
struct SampleGradients {
  ChunkMap<T> input;
  int64_t first_row, rows;  // the band of each image that `input` holds; other rows get nothing
  Rows<T> offsets, mask;
};

template <Isa, typename T>
struct DeformSamplingKernels {
  static void sample(const deform::Shape& shape, const TileSamples<T>& tile, ChunkMap<const T> input, Rows<T> columns);

  // Multiplies each sample by its channel's weight for the tap (a row of `weights`), and adds it to its pixel's row of
  // `sums`. Both have room for whole vectors.
  static void convolve_depthwise(const deform::Shape& shape, const TileSamples<T>& tile, ChunkMap<const T> input,
                                 Rows<const T> weights, Rows<T> sums);

  // The adjoint of `sample`. It reads `input` only for the gradients of offsets and mask.
  static void backpropagate(const deform::Shape& shape, const TileSamples<T>& tile, ChunkMap<const T> input,
                            Rows<const T> column_grads, const SampleGradients<T>& grads);
};

}  // namespace mylib::cpu
