// The forward: a task takes a strip of pixels through every chunk of channels, and writes its outputs once.
//
// For each tile, simd/sampling.cpp fills the columns. They are multiplied at once by the weights, which are read in
// place, while the next tile is prefetched. The product's vectors run along pixels, so it serves any number of groups
// and filters. A plain depthwise layer skips the columns.
#include <torch/library.h>

#include <vector>

#include "cpu/base/parallel.h"
#include "cpu/base/tensors.h"
#include "cpu/deform/tiles.h"

namespace mylib::cpu {
namespace {

// A weight or bias as a contiguous tensor of T, copied only if it is not one.
template <typename T>
at::Tensor dense(const at::Tensor& parameter) {
  if (!parameter.defined() || (parameter.dtype().Match<T>() && parameter.is_contiguous())) return parameter;
  return empty_output(parameter.sizes(), c10::CppTypeToScalarType<T>::value).copy_(parameter);
}

// A strip of several tiles finds a chunk's input and weights still in cache. An output's value does not depend on its
// strip, so strips shrink towards the end, for the threads to finish together. The first is the longest.
template <typename T>
std::vector<Span> cut_into_strips(const DeformPlan<T>& plan) {
  constexpr int64_t kSumBytes = 192 << 10, kMostTiles = 8;
  const int64_t pixels = plan.all_pixels().count, threads = plan.threaded ? thread_count() : 1, tile = plan.tile_pixels;
  const int64_t most_tiles = std::clamp<int64_t>(kSumBytes / (plan.shape.filters * tile * sizeof(T)), 1, kMostTiles);
  const int64_t least =
      std::min(tile, round_up(ceil_div(pixels, round_up(ceil_div(pixels, tile), threads)), plan.lanes));
  std::vector<Span> strips;
  for (int64_t first = 0; first < pixels; first = strips.back().end()) {
    const int64_t tiles = std::min(most_tiles, (pixels - first) / (2 * threads * tile));
    strips.push_back({first, std::min(std::max(tiles * tile, least), pixels - first)});
  }
  return strips;
}

// What to fetch while a tile is multiplied: the next tile's offsets, and a share of the next chunk's input.
template <typename T>
Lookahead next_reads(const DeformPlan<T>& plan, const ChunkedInput<T>& input, const TileLoader<T>& loader, Span strip,
                     int64_t chunk, int64_t tile) {
  const int64_t tiles = ceil_div(strip.count, plan.tile_pixels), next_tile = (tile + 1) % tiles;
  const bool last_chunk = chunk + 1 == plan.chunk_count();
  if (last_chunk && next_tile == 0) return {};
  Lookahead ahead =
      loader.lookahead(piece(strip, plan.tile_pixels, next_tile), plan.offset_group_of(chunk + (next_tile == 0)));
  if (!last_chunk) ahead.regions[2] = input.region(plan.shape, plan.channels_of(chunk + 1), strip, tile, tiles);
  return ahead;
}

template <typename T>
void convolve(const deform::Arguments& arguments, const at::Tensor& output) {
  const auto plan = DeformPlan<T>::for_columns(deform::shape_of(arguments));
  const deform::Shape& shape = plan.shape;
  const ChunkedInput<T> input(plan, arguments.input);
  const at::Tensor dense_weight = dense<T>(arguments.weight), dense_bias = dense<T>(arguments.bias);
  const Rows<const T> weight{dense_weight.const_data_ptr<T>(), shape.group_channels() * shape.taps()};
  const T* bias = dense_bias.defined() ? dense_bias.const_data_ptr<T>() : nullptr;
  const PixelTensor<T> result(plan, output);
  const std::vector<Span> strips = cut_into_strips(plan);

  const auto work = [&](TaskQueue& tasks) {
    TileLoader<T> loader(plan, arguments);
    const Tile<T> columns(plan.chunk_channels * shape.taps(), plan.tile_pixels);
    const Tile<T> sums(shape.filters, spread_pitch(strips[0].count));
    for (int64_t task; tasks.next(task);) {
      const Span strip = strips[task];
      for (int64_t filter = 0; filter < shape.filters; ++filter) {
        plan.fill(sums.rows()[filter], round_up(strip.count, plan.lanes), bias ? bias[filter] : T(0));
      }
      for (int64_t chunk = 0; chunk < plan.chunk_count(); ++chunk) {
        const Span channels = plan.channels_of(chunk);
        for (int64_t tile = 0; tile * plan.tile_pixels < strip.count; ++tile) {
          const Span pixels = piece(strip, plan.tile_pixels, tile);
          plan.sample(shape, loader.load(pixels, plan.offset_group_of(chunk)), input.map(channels), columns.rows());
          Lookahead ahead = next_reads(plan, input, loader, strip, chunk, tile);
          plan.for_each_group(channels, [&](Span rows, Span filters, int64_t weight_column) {
            plan.multiply(sums.rows().from(filters.first, pixels.first - strip.first),
                          weight.from(filters.first, weight_column), columns.rows(rows.first),
                          {filters.count, pixels.count, rows.count}, /*accumulate=*/true, ahead);
          });
        }
      }
      result.write_planes(sums.rows(), {0, shape.filters}, strip);
    }
  };
  parallel_workers(strips.size(), work, plan.threaded);
}

// With one filter for each channel, and vectors of channels that share offsets, samples are summed without columns.
bool is_depthwise(const deform::Shape& shape) {
  return shape.groups == shape.channels && shape.filters == shape.channels &&
         shape.offset_group_channels() > kNarrowChunk;
}

// A task takes one chunk through a strip of tiles.
template <typename T>
void convolve_depthwise(const deform::Arguments& arguments, const at::Tensor& output) {
  constexpr int64_t kTilePixels = 32, kStripPixels = 4 * kTilePixels;
  const DeformPlan<T> plan(deform::shape_of(arguments), kMaxChunkChannels, kTilePixels);
  const int64_t taps = plan.shape.taps(), pitch = round_up(plan.chunk_channels, plan.lanes);
  const ChunkedInput<T> input(plan, arguments.input);
  const at::Tensor weight = arguments.weight.contiguous(), bias = dense<T>(arguments.bias);
  const PixelTensor<T> result(plan, output);
  const int64_t strips = ceil_div(plan.all_pixels().count, kStripPixels);

  const auto work = [&](TaskQueue& tasks) {
    TileLoader<T> loader(plan, arguments);
    const Tile<T> weights(taps, pitch), sums(plan.tile_pixels, pitch);
    plan.fill(weights.rows().data, taps * pitch, T(0));
    for (int64_t task; tasks.next(task);) {
      const int64_t chunk = task / strips;
      const Span channels = plan.channels_of(chunk), strip = piece(plan.all_pixels(), kStripPixels, task % strips);
      plan.read(weights.rows(), transposed_block(weight, channels.first, 0), taps, channels.count);
      T start[kMaxChunkChannels] = {};
      if (bias.defined()) std::copy_n(bias.const_data_ptr<T>() + channels.first, channels.count, start);
      for (int64_t tile = 0; tile * plan.tile_pixels < strip.count; ++tile) {
        const Span pixels = piece(strip, plan.tile_pixels, tile);
        const TileSamples<T> samples = loader.load(pixels, plan.offset_group_of(chunk));
        plan.read(sums.rows(), {start, c10::CppTypeToScalarType<T>::value, 0, 1}, samples.pixels, pitch);
        plan.convolve_depthwise(plan.shape, samples, input.map(channels), weights.rows(), sums.rows());
        result.write_pixels(sums.rows(), channels, pixels);
      }
    }
  };
  parallel_workers(plan.chunk_count() * strips, work, plan.threaded);
}

at::Tensor deform_conv2d(const at::Tensor& input, const at::Tensor& offset, const at::Tensor& weight,
                         const std::optional<at::Tensor>& bias, c10::SymIntArrayRef stride, c10::SymIntArrayRef padding,
                         c10::SymIntArrayRef dilation, const std::optional<at::Tensor>& mask) {
  const deform::Arguments given{input,  offset,  weight,  bias.value_or(at::Tensor()), mask.value_or(at::Tensor()),
                                stride, padding, dilation};
  const deform::ResultSpec spec = deform::check_forward(given);
  const deform::Arguments arguments = deform::promoted(given);
  const at::ScalarType dtype = arguments.input.scalar_type();
  const at::Tensor output = empty_output(C10_AS_INTARRAYREF_SLOW(spec.sizes), dtype, spec.format);
  if (output.numel() > 0) {
    with_compute_type(dtype, [&](auto zero) {
      using T = decltype(zero);
      is_depthwise(deform::shape_of(arguments)) ? convolve_depthwise<T>(arguments, output)
                                                : convolve<T>(arguments, output);
    });
  }
  return dtype == spec.dtype ? output : output.to(spec.dtype);
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, CPU, m) {
  m.impl("deform_conv2d", TORCH_FN(deform_conv2d));
}

}  // namespace mylib::cpu
