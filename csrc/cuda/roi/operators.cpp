// The tensor side of the RoI family on CUDA. launchers.h has the outline.
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <algorithm>
#include <utility>

#include "cuda/base/host.h"
#include "cuda/base/layouts.h"
#include "cuda/roi/launchers.h"
#include "ops/roi/checks.h"
#include "ops/roi/kernels.h"
#include "ops/roi/pyramid.h"

namespace mylib::cuda {
namespace {

using roi::Call;
using roi::Method;
using Tensors = std::vector<at::Tensor>;

// The kernels have one type for coordinates and sums, so float64 boxes take narrower features to float64.
at::ScalarType working_type(const at::Tensor& features, const at::Tensor& boxes) {
  return roi::coordinate_type(features, boxes) == at::kDouble ? at::kDouble : features.scalar_type();
}

// roi_align and the pyramid pooler. Their kernels work on any layout in place, and use no atomics.
bool is_upright(const Call& call) {
  return call.options().method == Method::kBilinear && !call.options().position_sensitive;
}

// Whether the RoIs read enough of the maps to pay for a channels-last copy, on which a warp's accesses are adjacent.
bool repays_channels_last(const Call& call, at::IntArrayRef pooled_shape, double map_pixels) {
  if (is_upright(call) || call.options().position_sensitive) return false;
  const double bins = double(pooled_shape[0]) * double(pooled_shape[2] * pooled_shape[3]);
  return pooled_shape[1] >= kWarpSize && 4 * bins >= map_pixels;
}

bool is_packed(const at::Tensor& map) {
  const auto is_whole_packs = [](int64_t count) { return count % kChannelsPerThread == 0; };
  return map.stride(1) == 1 && is_whole_packs(map.size(1)) && is_whole_packs(map.stride(0)) &&
         is_whole_packs(map.stride(2)) && is_whole_packs(map.stride(3)) &&
         is_aligned(map.const_data_ptr(), kChannelsPerThread * map.element_size());
}

Map describe(const at::Tensor& map) {
  // Only maps that this file has just made are written through the pointer.
  void* data = const_cast<void*>(map.const_data_ptr());
  return {data, map.stride(0), map.stride(1), map.stride(2), map.stride(3), int32_t(map.size(2)), int32_t(map.size(3))};
}

// A call whose boxes have been located. `pooled` is its result or that result's gradient, in the working type.
struct Located {
  at::Tensor regions;
  Pooling pooling{};

  Located(Stream stream, const Call& call, at::TensorList maps, const at::Tensor& boxes, const at::Tensor& pooled)
      : regions(at::empty({boxes.size(0), kRegionBytes}, pooled.options().dtype(at::kByte))) {
    pooling.map_count = int(maps.size());
    pooling.dtype = dtype_of(pooled);
    pooling.options = call.options();
    pooling.images = maps[0].size(0);
    pooling.rois = pooled.size(0);
    pooling.channels = pooled.size(1);
    pooling.bin_rows = int(pooled.size(2));
    pooling.bin_columns = int(pooled.size(3));
    pooling.regions = regions.mutable_data_ptr();
    pooling.packed = !pooling.options.position_sensitive && std::all_of(maps.begin(), maps.end(), is_packed);
    std::transform(maps.begin(), maps.end(), pooling.maps, describe);

    const at::Tensor coordinates = boxes.to(accumulation_type(pooled)).contiguous();
    const at::Tensor octaves = roi::octaves_of(roi::level_rule_of(call), boxes);
    Boxes described{coordinates.const_data_ptr(),
                    octaves.defined() ? octaves.const_data_ptr() : nullptr,
                    boxes.scalar_type() == at::kDouble,
                    {},
                    roi::level_rule_of(call)};
    std::copy(call.scales.begin(), call.scales.end(), described.scales);
    locate_boxes(stream, pooling, described);
  }
};

std::tuple<at::Tensor, at::Tensor> pool(const Call& call, at::TensorList inputs, const at::Tensor& boxes,
                                        c10::SymIntArrayRef output_size, bool argmax_wanted) {
  const c10::SymDimVector shape = roi::check_forward(call, inputs, boxes, output_size);
  const DeviceGuard guard(boxes);
  const Stream stream = guard.stream();
  const at::ScalarType dtype = working_type(inputs[0], boxes);
  const at::Tensor output = at::empty_symint(shape, inputs[0].options().dtype(dtype));
  const at::Tensor argmax = argmax_wanted ? at::empty(output.sizes(), output.options().dtype(at::kInt)) : at::Tensor();

  double pixels = 0;
  for (const at::Tensor& input : inputs) pixels += double(input.size(0)) * double(input.size(2) * input.size(3));
  Tensors maps;
  for (const at::Tensor& input : inputs) {
    const at::Tensor map = input.to(dtype);
    const bool transposes = map.is_contiguous() && repays_channels_last(call, output.sizes(), pixels);
    maps.push_back(transposes ? to_channels_last(stream, map) : map);
  }

  const Located located(stream, call, maps, boxes, output);
  const Method method = call.options().method;
  if (method == Method::kMaximum || method == Method::kAverage) {
    auto* places = argmax_wanted ? static_cast<uint32_t*>(argmax.mutable_data_ptr()) : nullptr;
    pool_pixels(stream, located.pooling, output.mutable_data_ptr(), places);
  } else if (output.size(1) <= kFewChannels) {
    pool_few_channels(stream, located.pooling, output.mutable_data_ptr());
  } else if (is_upright(call)) {
    pool_upright(stream, located.pooling, output.mutable_data_ptr());
  } else {
    pool_bilinear(stream, located.pooling, output.mutable_data_ptr());
  }
  return {output.to(inputs[0].scalar_type()), argmax};
}

Tensors spread(const Call& call, const at::Tensor& upstream, const at::Tensor& boxes, const roi::MapLayouts& layouts,
               const uint32_t* argmax_or_null) {
  const DeviceGuard guard(boxes);
  const Stream stream = guard.stream();
  const at::Tensor grad = upstream.to(working_type(upstream, boxes)).contiguous();
  const Method method = call.options().method;
  const bool ordered = is_upright(call) || wants_determinism();

  double pixels = 0;
  for (size_t i = 0; i < call.scales.size(); ++i) {
    const at::IntArrayRef sizes = C10_AS_INTARRAYREF_SLOW(layouts.sizes_of(i));
    pixels += double(sizes[0]) * double(sizes[2] * sizes[3]);
  }
  // An argmax is another pixel for each channel, so no layout brings a warp's atomics together.
  const bool transposes = !ordered && method != Method::kMaximum && repays_channels_last(call, grad.sizes(), pixels);
  const auto options = ordered ? grad.options() : grad.options().dtype(accumulation_type(grad));
  Tensors maps;
  for (size_t i = 0; i < call.scales.size(); ++i) {
    const at::MemoryFormat format = transposes ? at::MemoryFormat::ChannelsLast : layouts.format_of(i);
    maps.push_back(at::empty_symint(layouts.sizes_of(i), options, format));
    if (!ordered) maps.back().zero_();
  }

  const Located located(stream, call, maps, boxes, grad);
  if (is_upright(call)) {
    const at::Tensor scratch = at::empty({upright_scratch_words(located.pooling)}, grad.options().dtype(at::kInt));
    spread_upright(stream, located.pooling, grad.const_data_ptr(), static_cast<uint32_t*>(scratch.mutable_data_ptr()));
  } else if (ordered) {
    spread_in_order(stream, located.pooling, grad.const_data_ptr(), argmax_or_null);
  } else if (method == Method::kMaximum) {
    spread_argmax(stream, located.pooling, grad.const_data_ptr(), argmax_or_null);
  } else if (method == Method::kAverage) {
    spread_average(stream, located.pooling, grad.const_data_ptr());
  } else if (grad.size(1) <= kFewChannels) {
    spread_few_channels(stream, located.pooling, grad.const_data_ptr());
  } else {
    spread_bilinear(stream, located.pooling, grad.const_data_ptr());
  }

  for (size_t i = 0; i < maps.size(); ++i) {
    if (transposes && !layouts.channels_last[i]) {
      const at::Tensor sums = std::exchange(maps[i], at::empty(maps[i].sizes(), grad.options()));
      copy_from_channels_last(stream, sums, maps[i]);
    }
    maps[i] = maps[i].to(upstream.scalar_type());
  }
  return maps;
}

at::Tensor forward(const Call& call, at::TensorList maps, const at::Tensor& boxes, c10::SymIntArrayRef output_size) {
  return std::get<0>(pool(call, maps, boxes, output_size, /*argmax_wanted=*/false));
}

Tensors backward(const Call& call, const at::Tensor& grad, const at::Tensor& boxes, const roi::MapLayouts& layouts) {
  roi::check_backward(call, grad, boxes, layouts);
  return spread(call, grad, boxes, layouts, nullptr);
}

std::tuple<at::Tensor, at::Tensor> pool_with_argmax(const at::Tensor& input, const at::Tensor& boxes,
                                                    c10::SymIntArrayRef output_size, double scale) {
  return pool({roi::Operator::kRoiPool, {scale}}, input, boxes, output_size, /*argmax_wanted=*/true);
}

at::Tensor scatter(const at::Tensor& grad, const at::Tensor& boxes, c10::SymIntArrayRef input_size, bool channels_last,
                   const at::Tensor& argmax) {
  const int64_t flag = channels_last;
  const roi::MapLayouts layout{input_size, flag};
  roi::check_scatter(grad, boxes, argmax, layout);
  const at::Tensor places = argmax.contiguous();
  return spread({roi::Operator::kRoiPool, {1}}, grad, boxes, layout,
                static_cast<const uint32_t*>(places.const_data_ptr()))[0];
}

at::Tensor gather(const at::Tensor& input, const at::Tensor& boxes, const at::Tensor& argmax) {
  roi::check_gather(input, boxes, argmax);
  const DeviceGuard guard(input);
  const at::Tensor map = input.to(working_type(input, boxes)), places = argmax.contiguous();
  const at::Tensor output = at::empty(argmax.sizes(), map.options());
  const Located located(guard.stream(), {roi::Operator::kRoiPool, {1}}, map, boxes, output);
  gather_argmax(guard.stream(), located.pooling, static_cast<const uint32_t*>(places.const_data_ptr()),
                output.mutable_data_ptr());
  return output.to(input.scalar_type());
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, CUDA, m) {
  roi::Kernels<forward, backward>::register_in(m);
  m.impl("_roi_pool_with_argmax", TORCH_FN(pool_with_argmax));
  m.impl("_roi_pool_backward", TORCH_FN(scatter));
  m.impl("_roi_pool_gather", TORCH_FN(gather));
}

}  // namespace mylib::cuda
