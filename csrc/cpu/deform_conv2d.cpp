// The forward: a task takes a strip of pixels through every chunk of channels, and writes its outputs once.
#include <torch/library.h>

#include "cpu/deform_tiles.h"
#include "cpu/parallel.h"
#include "cpu/tensors.h"

namespace mylib::cpu {
namespace {

// A weight or bias as a contiguous tensor of T, copied only if it is not one.
template <typename T>
at::Tensor dense(const at::Tensor& parameter) {
  if (!parameter.defined() || (parameter.dtype().Match<T>() && parameter.is_contiguous())) return parameter;
  return empty_output(parameter.sizes(), c10::CppTypeToScalarType<T>::value).copy_(parameter);
}

// A strip of several tiles finds a chunk's input and weights still in cache. An output's value does not depend on its
// strip, so strips may shrink until every thread has as many, and enough to even out.
template <typename T>
int64_t strip_pixels_of(const DeformPlan<T>& plan) {
  constexpr int64_t kSumBytes = 192 << 10, kMostTiles = 8, kStripsPerThread = 8;
  const int64_t pixels = plan.all_pixels().count, threads = plan.threaded ? thread_count() : 1;
  const int64_t fitting = kSumBytes / (plan.shape.filters * plan.tile_pixels * sizeof(T));
  const int64_t spare = pixels / (plan.tile_pixels * threads * kStripsPerThread);
  const int64_t most = std::clamp<int64_t>(std::min(fitting, spare), 1, kMostTiles) * plan.tile_pixels;
  const int64_t strips = round_up(ceil_div(pixels, most), threads);
  return round_up(ceil_div(pixels, strips), most > plan.tile_pixels ? plan.panel_width : plan.lanes);
}

template <typename T>
void convolve(const deform::Arguments& arguments, const at::Tensor& output) {
  const DeformPlan<T> plan(deform::shape_of(arguments), kMaxChunkChannels);
  const deform::Shape& shape = plan.shape;
  const ChunkedInput<T> input(plan, arguments.input);
  const at::Tensor dense_weight = dense<T>(arguments.weight), dense_bias = dense<T>(arguments.bias);
  const Rows<const T> weight{dense_weight.const_data_ptr<T>(), shape.group_channels() * shape.taps()};
  const T* bias = dense_bias.defined() ? dense_bias.const_data_ptr<T>() : nullptr;
  const PixelTensor<T> result(plan, output);
  const int64_t strip_pixels = strip_pixels_of(plan);

  const auto work = [&](TaskQueue& tasks) {
    TileLoader<T> loader(plan, arguments);
    const Tile<T> columns(plan.chunk_channels * shape.taps(), plan.tile_pixels);
    const Tile<T> sums(shape.filters, spread_pitch(strip_pixels));
    for (int64_t task; tasks.next(task);) {
      const Span strip = piece(plan.all_pixels(), strip_pixels, task);
      for (int64_t filter = 0; filter < shape.filters; ++filter) {
        plan.fill(sums.rows()[filter], strip_pixels, bias ? bias[filter] : T(0));
      }
      for (int64_t chunk = 0; chunk < plan.chunk_count(); ++chunk) {
        const Span channels = plan.channels_of(chunk);
        for (int64_t tile = 0; tile * plan.tile_pixels < strip.count; ++tile) {
          const Span pixels = piece(strip, plan.tile_pixels, tile);
          plan.sample(shape, loader.load(pixels, plan.offset_group_of(chunk)), input.map(channels), columns.rows());
          plan.for_each_group(channels, [&](Span rows, Span filters, int64_t weight_column) {
            plan.multiply(sums.rows().from(filters.first, pixels.first - strip.first),
                          weight.from(filters.first, weight_column), columns.rows(rows.first),
                          {filters.count, pixels.count, rows.count}, /*accumulate=*/true);
          });
        }
      }
      result.write_planes(sums.rows(), {0, shape.filters}, strip);
    }
  };
  parallel_workers(ceil_div(plan.all_pixels().count, strip_pixels), work, plan.threaded);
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
  if (output.numel() > 0) with_compute_type(dtype, [&](auto t) { convolve<decltype(t)>(arguments, output); });
  return dtype == spec.dtype ? output : output.to(spec.dtype);
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, CPU, m) {
  m.impl("deform_conv2d", TORCH_FN(deform_conv2d));
}

}  // namespace mylib::cpu
