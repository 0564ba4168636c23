// The forward: a task takes a strip of pixels through every chunk of channels, and writes its outputs once.
//
// For each tile, simd/sampling.cpp fills the columns. They are multiplied at once by the weights, which are read in
// place, while the next tile is prefetched. The product's vectors run along pixels, so it serves any number of groups
// and filters. A plain depthwise layer skips the columns. When pixels are too few for the threads, all columns are
// sampled first, and tasks then split the filters.
#include <torch/library.h>

#include <vector>

#include "cpu/base/parallel.h"
#include "cpu/base/tensors.h"
#include "cpu/deform/tiles.h"

namespace mylib::cpu {
namespace {

constexpr int64_t kNarrowestStrip = 32;  // in pixels, that repays a pass over all weights
constexpr int64_t kFiltersWorthSplitting = 24;
constexpr int64_t kFiltersPerBlock = 6;  // of the product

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
  const int64_t pixels = plan.all_pixels().count, threads = plan.threads(), tile = plan.tile_pixels;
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

// The operands of a call, as its tasks use them.
template <typename T>
struct Convolution {
  Convolution(const deform::Arguments& arguments, const at::Tensor& output)
      : arguments(arguments),
        plan(DeformPlan<T>::for_columns(arguments)),
        input(plan, arguments.input),
        weight(plan.multiplies_bfloat16 ? arguments.weight.contiguous() : dense<T>(arguments.weight)),
        bias(dense<T>(arguments.bias)),
        result(plan, output) {}

  // In both, `sums` starts at the first of `filters`.
  void start_sums(Rows<T> sums, Span filters, int64_t pixels) const {
    const T* values = bias.defined() ? bias.const_data_ptr<T>() + filters.first : nullptr;
    for (int64_t i = 0; i < filters.count; ++i)
      plan.fill(sums[i], round_up(pixels, plan.lanes), values ? values[i] : T(0));
  }

  void add_products(Multiplier<T>& multiply, Rows<T> sums, Span filters, int64_t pixels, Span channels,
                    Rows<const T> columns, Lookahead ahead) const {
    const auto with_weights = [&](const auto* data) {
      const Rows<std::remove_pointer_t<decltype(data)>> weights{data, plan.shape.group_channels() * plan.shape.taps()};
      plan.for_each_group(channels, filters, [&](Span rows, Span group, int64_t weight_column) {
        multiply(sums.from(group.first - filters.first), weights.from(group.first, weight_column),
                 columns.from(rows.first), {group.count, pixels, rows.count}, /*accumulate=*/true, ahead);
      });
    };
    plan.multiplies_bfloat16 ? with_weights(weight.const_data_ptr<at::BFloat16>())
                             : with_weights(weight.const_data_ptr<T>());
  }

  const deform::Arguments& arguments;
  const DeformPlan<T> plan;
  const ChunkedInput<T> input;
  const at::Tensor weight, bias;
  const PixelTensor<T> result;
};

template <typename T>
void convolve_by_strips(const Convolution<T>& call) {
  const DeformPlan<T>& plan = call.plan;
  const deform::Shape& shape = plan.shape;
  const Span filters{0, shape.filters};
  const std::vector<Span> strips = cut_into_strips(plan);

  const auto work = [&](TaskQueue& tasks) {
    TileLoader<T> loader(plan, call.arguments);
    Multiplier<T> multiply(plan);
    const Tile<T> columns(plan.chunk_channels * shape.taps(), plan.tile_pixels);
    const Tile<T> sums(shape.filters, spread_pitch(strips[0].count));
    for (int64_t task; tasks.next(task);) {
      const Span strip = strips[task];
      call.start_sums(sums.rows(), filters, strip.count);
      for (int64_t chunk = 0; chunk < plan.chunk_count(); ++chunk) {
        const Span channels = plan.channels_of(chunk);
        for (int64_t tile = 0; tile * plan.tile_pixels < strip.count; ++tile) {
          const Span pixels = piece(strip, plan.tile_pixels, tile);
          plan.sample(shape, loader.load(pixels, plan.offset_group_of(chunk)), call.input.map(channels),
                      columns.rows());
          call.add_products(multiply, sums.rows().from(0, pixels.first - strip.first), filters, pixels.count, channels,
                            columns.rows(), next_reads(plan, call.input, loader, strip, chunk, tile));
        }
      }
      call.result.write_planes(sums.rows(), filters, strip);
    }
  };
  parallel_workers(strips.size(), work, plan.threaded);
}

// It adds the same products in the same order as `convolve_by_strips`.
template <typename T>
void convolve_by_filters(const Convolution<T>& call) {
  const DeformPlan<T>& plan = call.plan;
  const deform::Shape& shape = plan.shape;
  const int64_t tiles = ceil_div(plan.all_pixels().count, plan.tile_pixels), chunks = plan.chunk_count();
  const Tile<T> columns(tiles * shape.channels * shape.taps(), plan.tile_pixels);
  const auto columns_of = [&](int64_t tile, Span channels) {
    return columns.rows((tile * shape.channels + channels.first) * shape.taps());
  };
  parallel_workers(tiles * chunks, [&](TaskQueue& tasks) {
    TileLoader<T> loader(plan, call.arguments);
    for (int64_t task; tasks.next(task);) {
      const int64_t tile = task / chunks, chunk = task % chunks;
      const Span pixels = piece(plan.all_pixels(), plan.tile_pixels, tile), channels = plan.channels_of(chunk);
      plan.sample(shape, loader.load(pixels, plan.offset_group_of(chunk)), call.input.map(channels),
                  columns_of(tile, channels));
    }
  });

  const int64_t share = round_up(ceil_div(shape.filters * tiles, 4 * plan.threads()), kFiltersPerBlock);
  const int64_t shares = ceil_div(shape.filters, share);
  parallel_workers(tiles * shares, [&](TaskQueue& tasks) {
    Multiplier<T> multiply(plan);
    const Tile<T> sums(share, plan.tile_pixels);
    for (int64_t task; tasks.next(task);) {
      const int64_t tile = task / shares;
      const Span pixels = piece(plan.all_pixels(), plan.tile_pixels, tile),
                 filters = piece({0, shape.filters}, share, task % shares);
      call.start_sums(sums.rows(), filters, pixels.count);
      for (int64_t chunk = 0; chunk < chunks; ++chunk) {
        const Span channels = plan.channels_of(chunk);
        call.add_products(multiply, sums.rows(), filters, pixels.count, channels, columns_of(tile, channels), {});
      }
      call.result.write_planes(sums.rows(), filters, pixels);
    }
  });
}

template <typename T>
void convolve(const deform::Arguments& arguments, const at::Tensor& output) {
  const Convolution<T> call(arguments, output);
  const int64_t threads = call.plan.threads(), narrowest_strip = std::max(kNarrowestStrip, call.plan.panel_width);
  const bool few_pixels = threads > 1 && call.plan.all_pixels().count < threads * narrowest_strip;
  const bool splits_filters = few_pixels && call.plan.shape.group_filters() >= kFiltersWorthSplitting;
  splits_filters ? convolve_by_filters(call) : convolve_by_strips(call);
}

// With one filter for each channel, and vectors of channels that share offsets, samples are summed without columns.
bool is_depthwise(const deform::Shape& shape) {
  return shape.groups == shape.channels && shape.filters == shape.channels &&
         shape.offset_group_channels() > kNarrowChunk;
}

// A task takes one chunk through a strip of tiles.
template <typename T>
void convolve_depthwise(const deform::Arguments& arguments, const at::Tensor& output) {
  constexpr int64_t kStripPixels = 4 * kMaxDepthwisePixels;
  const DeformPlan<T> plan(deform::shape_of(arguments), kMaxChunkChannels, kMaxDepthwisePixels);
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
