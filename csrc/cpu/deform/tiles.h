// What the forward and the backward of deform_conv2d share on the CPU.
//
// Output pixels, numbered through the whole batch, are cut into tiles of about a hundred, and input channels into
// chunks that share their offsets. The columns of one tile and one chunk fit the second-level cache, and are multiplied
// as soon as they are sampled.
#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>

#include "cpu/base/bfloat16_product.h"
#include "cpu/base/parallel.h"
#include "cpu/base/scratch.h"
#include "cpu/base/simd/matrix_tiles.h"
#include "cpu/deform/simd/sampling.h"
#include "ops/deform/checks.h"

namespace mylib::cpu {

struct Span {
  int64_t first, count;

  int64_t end() const { return first + count; }
};

// The `index`-th piece of `size` in `whole`; the last may be shorter.
inline Span piece(Span whole, int64_t size, int64_t index) {
  return {whole.first + index * size, std::min(size, whole.count - index * size)};
}

// Its count is not positive if they have nothing in common.
inline Span shared_part(Span a, Span b) {
  const int64_t first = std::max(a.first, b.first);
  return {first, std::min(a.end(), b.end()) - first};
}

// The kernels of the instruction set in use.
template <typename T>
struct DeformKernels {
  DeformKernels();

  using Matrix = MatrixKernels<Isa::kBaseline, T>;
  using Sampling = DeformSamplingKernels<Isa::kBaseline, T>;

  int64_t lanes, panel_width;
  decltype(&Matrix::fill) fill;
  decltype(&Matrix::read) read;
  decltype(&Matrix::write) write;
  decltype(&Matrix::multiply) multiply;
  decltype(&Matrix::add_row_products) add_row_products;
  decltype(&Sampling::sample) sample;
  decltype(&Sampling::convolve_depthwise) convolve_depthwise;
  decltype(&Sampling::backpropagate) backpropagate;
};

// How a call is cut up. All of it follows from the shape and the instruction set, so sums do too.
template <typename T>
struct DeformPlan : DeformKernels<T> {
  // Chunks and tiles are as large as asked, or as the shape allows.
  DeformPlan(const deform::Shape& shape, int64_t most_chunk_channels, int64_t most_tile_pixels);

  // A plan whose columns fit the cache.
  static DeformPlan for_columns(const deform::Arguments& arguments, int64_t most_chunk_channels = kMaxChunkChannels);

  Span all_pixels() const { return {0, shape.images * shape.output_area()}; }
  int64_t chunk_count() const { return shape.offset_groups * chunks_per_offset_group; }
  int64_t offset_group_of(int64_t chunk) const { return chunk / chunks_per_offset_group; }
  Span channels_of(int64_t chunk) const;

  // The filters that read any of `channels`, and the most there are for a chunk.
  Span filters_of(Span channels) const;
  int64_t most_chunk_filters() const;

  // Calls `body(rows, filters, weight_column)` for each weight group that has some of `channels`: `rows` of the chunk's
  // columns meet `filters` of the weight matrix, starting at its `weight_column`.
  template <typename Body>
  void for_each_group(Span channels, const Body& body) const {
    const int64_t width = shape.group_channels(), filters = shape.group_filters(), taps = shape.taps();
    for (int64_t group = channels.first / width, first = channels.first; first < channels.end(); ++group) {
      const int64_t end = std::min((group + 1) * width, channels.end());
      body(Span{(first - channels.first) * taps, (end - first) * taps}, Span{group * filters, filters},
           (first - group * width) * taps);
      first = end;
    }
  }

  // The same for `some` of the filters.
  template <typename Body>
  void for_each_group(Span channels, Span some, const Body& body) const {
    for_each_group(channels, [&](Span rows, Span filters, int64_t weight_column) {
      if (const Span chosen = shared_part(filters, some); chosen.count > 0) body(rows, chosen, weight_column);
    });
  }

  int64_t threads() const { return threaded ? thread_count() : 1; }

  deform::Shape shape;
  int64_t chunk_channels, chunks_per_offset_group, tile_pixels;
  bool threaded, multiplies_bfloat16 = false;
};

// One thread's products, in the type that the plan chose.
template <typename T>
class Multiplier {
 public:
  explicit Multiplier(const DeformPlan<T>& plan) : plan_(plan) {}

  // `a` may be stored as bfloat16 if the plan multiplies that.
  template <typename Stored>
  void operator()(Rows<T> c, Rows<const Stored> a, Rows<const T> b, ProductSize size, bool accumulate,
                  Lookahead& ahead) {
    if constexpr (std::is_same_v<T, float>) {
      if (plan_.multiplies_bfloat16) return narrow_.multiply(c, a, b, size, accumulate);
    }
    if constexpr (std::is_same_v<T, Stored>) plan_.multiply(c, a, b, size, accumulate, ahead);
  }

 private:
  const DeformPlan<T>& plan_;
  BFloat16Product narrow_;
};

// Room for `count` values in whole vectors, and not a multiple of a size that would crowd rows into few cache sets.
inline int64_t spread_pitch(int64_t count) {
  return round_up<int64_t>(count, 16) | 16;
}

// Part of a contiguous weight or its gradient, transposed: a row for each channel and tap, a column for each filter.
inline StoredMatrix transposed_block(const at::Tensor& weight, int64_t first_filter, int64_t first_column) {
  const int64_t pitch = weight.numel() / weight.size(0);
  char* data = static_cast<char*>(const_cast<void*>(weight.const_data_ptr()));
  return {data + (first_filter * pitch + first_column) * weight.element_size(), weight.scalar_type(), 1, pitch};
}

// A scratch matrix.
template <typename T>
class Tile {
 public:
  Tile(int64_t rows, int64_t pitch) : values_(rows * pitch), pitch_(pitch) {}

  Rows<T> rows(int64_t first = 0) const { return {values_.data() + first * pitch_, pitch_}; }

 private:
  Scratch<T> values_;
  int64_t pitch_;
};

// Copies between scratch and an [N, C, H, W] tensor of any strides and dtype.
template <typename T>
class PixelTensor {
 public:
  // An undefined tensor can be neither read nor written.
  PixelTensor(const DeformKernels<T>& kernels, const at::Tensor& tensor);

  bool defined() const { return data_ != nullptr; }

  // Planes have a row for each channel. Reading pads each row with zeros to whole vectors.
  void read_planes(Rows<T> target, Span channels, Span pixels) const;
  void write_planes(Rows<const T> source, Span channels, Span pixels) const;

  // The planes inside the tensor, if they are whole vectors of adjacent T. Otherwise they are read into `spare`.
  Rows<const T> view_planes(Rows<T> spare, Span channels, Span pixels) const;

  // The start of what reading these planes would touch; nothing, unless pixels are adjacent.
  Lookahead::Region region(Span channels, Span pixels) const;

  // These have a row for each pixel.
  void read_pixels(Rows<T> target, Span channels, Span pixels) const;
  void write_pixels(Rows<const T> source, Span channels, Span pixels) const;

 private:
  template <typename Body>
  void for_each_run(int64_t channel, Span pixels, const Body& body) const;

  const DeformKernels<T>& kernels_;
  char* data_ = nullptr;
  c10::ScalarType dtype_ = c10::ScalarType::Undefined;
  int64_t area_ = 0, run_length_ = 0;  // a run is a row of the image, or the whole image if its rows adjoin
  int64_t image_stride_ = 0, channel_stride_ = 0, run_stride_ = 0, pixel_stride_ = 0;
};

// The input with each chunk's channels adjacent: the tensor itself if it is so already, or else a copy.
template <typename T>
class ChunkedInput {
 public:
  ChunkedInput() = default;  // maps without data
  ChunkedInput(const DeformPlan<T>& plan, const at::Tensor& input);

  ChunkMap<const T> map(Span channels) const;

  // One of `parts` of the rows that `pixels` will sample if offsets are moderate; nothing, if they are too many to
  // cache.
  Lookahead::Region region(const deform::Shape& shape, Span channels, Span pixels, int64_t part, int64_t parts) const;

 private:
  const T* in_place_ = nullptr;
  Scratch<T> copy_;
  int64_t pixels_ = 0, channels_ = 0;
};

// One thread's copy of the positions, offsets and mask of the tile that it is working on.
template <typename T>
class TileLoader {
 public:
  TileLoader(const DeformPlan<T>& plan, const deform::Arguments& arguments);

  // Reads only what differs from the last call. The result lasts until the next.
  TileSamples<T> load(Span pixels, int64_t offset_group);

  // What `load` would read, in the first two regions.
  Lookahead lookahead(Span pixels, int64_t offset_group) const;

 private:
  void find_origins(Span pixels);

  const DeformPlan<T>& plan_;
  PixelTensor<T> offset_, mask_;
  Tile<T> offset_tile_, mask_tile_;
  alignas(64) T origin_y_[kMaxTilePixels], origin_x_[kMaxTilePixels];
  int64_t image_[kMaxTilePixels];
  Rows<const T> offset_rows_{}, mask_rows_{};
  int64_t first_pixel_ = -1, offset_group_ = -1;
};

}  // namespace mylib::cpu
