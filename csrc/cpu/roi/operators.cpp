// The CPU kernels of the RoI family.
#include <ATen/OpMathType.h>
#include <torch/library.h>

#include <algorithm>
#include <cmath>

#include "common/host_device.h"
#include "cpu/base/parallel.h"
#include "cpu/base/simd/prefetch.h"
#include "cpu/base/tensors.h"
#include "cpu/roi/boxes.h"
#include "cpu/roi/plan.h"
#include "ops/roi/checks.h"
#include "ops/roi/kernels.h"

namespace mylib::cpu {
namespace {

using at::Tensor;
using Sizes = c10::SymIntArrayRef;

constexpr int64_t kTasksPerThread = 4;
constexpr int64_t kValuesWorthSorting = 32;  // of a box, for which it pays to go from the top down

void fill_rows(const Tensor& tensor, const std::vector<int64_t>& rows, const c10::Scalar& value) {
  if (rows.empty()) return;
  const Tensor index = empty_output({int64_t(rows.size())}, at::kLong);
  std::copy(rows.begin(), rows.end(), index.mutable_data_ptr<int64_t>());
  tensor.index_fill_(0, index, value);
}

std::tuple<Tensor, Tensor> pool(const roi::Call& call, at::TensorList maps, const Tensor& boxes, Sizes output_size,
                                bool with_argmax) {
  const c10::SymDimVector shape = roi::check_forward(call, maps, boxes, output_size);
  PlacedBoxes placed = place_boxes(call, boxes, maps[0], maps[0].size(0));
  const Tensor output = empty_output(C10_AS_INTARRAYREF_SLOW(shape), maps[0].scalar_type());
  const Tensor argmax = with_argmax ? empty_output(output.sizes(), at::kInt) : Tensor();
  pool_boxes(call, placed, maps, output, argmax);
  fill_rows(output, placed.not_finite, NAN);
  fill_rows(output, placed.without_map, 0);
  if (with_argmax) fill_rows(argmax, placed.not_finite, int32_t(roi::kNoPixel));
  return {output, argmax};
}

Tensor forward(const roi::Call& call, at::TensorList maps, const Tensor& boxes, Sizes output_size) {
  return std::get<0>(pool(call, maps, boxes, output_size, false));
}

std::tuple<Tensor, Tensor> pool_with_argmax(const Tensor& input, const Tensor& boxes, Sizes output_size, double scale) {
  return pool({roi::Operator::kRoiPool, {scale}}, input, boxes, output_size, true);
}

// Gradients are summed in the compute type, and narrowed once.
Tensor empty_sums(const roi::MapLayouts& layouts, size_t map, const Tensor& grad) {
  return empty_output(C10_AS_INTARRAYREF_SLOW(layouts.sizes_of(map)), at::toOpMathType(grad.scalar_type()),
                      layouts.format_of(map));
}

Tensor narrowed(const Tensor& sums, const roi::MapLayouts& layouts, size_t map, const Tensor& grad) {
  if (sums.scalar_type() == grad.scalar_type()) return sums;
  return empty_output(sums.sizes(), grad.scalar_type(), layouts.format_of(map)).copy_(sums);
}

std::vector<Tensor> backward(const roi::Call& call, const Tensor& grad, const Tensor& boxes,
                             const roi::MapLayouts& layouts) {
  roi::check_backward(call, grad, boxes, layouts);
  PlacedBoxes placed = place_boxes(call, boxes, grad, layouts.sizes[0].expect_int());
  std::vector<Tensor> grads;
  for (size_t map = 0; map < call.scales.size(); ++map) grads.push_back(empty_sums(layouts, map, grad));
  spread_boxes(call, placed, grad.contiguous(), grads);
  for (size_t map = 0; map < grads.size(); ++map) grads[map] = narrowed(grads[map], layouts, map, grad);
  return grads;
}

[[noreturn]] C10_NOINLINE void refuse_argmax(uint32_t pixel, int64_t plane) {
  C10_THROW_ERROR(IndexError, c10::str("roi_pool: argmax must be -1 or below ", plane, ", got ", pixel));
}

// Not inlined, and given values, so that the loop keeps them in registers.
template <typename Visit>
C10_NOINLINE void visit_maxima(const uint32_t* pixels, roi::Span bins, int64_t origin, int64_t pixel_stride,
                               int64_t plane, Visit visit) {
#pragma GCC unroll 4
  for (int64_t bin = bins.begin; bin < bins.end; ++bin) {
    if (C10_LIKELY(pixels[bin] < plane)) {
      visit(origin + pixels[bin] * pixel_stride, bin);
    } else if (pixels[bin] != roi::kNoPixel) {
      refuse_argmax(pixels[bin], plane);
    }
  }
}

// Calls `visit(offset in the dense `map`, offset in the pooled tensor)` for each bin that has a maximum. One thread
// sees all that falls on a plane, and calls `begin_planes(offset, count)` first. `pooled` is only prefetched.
template <typename T, typename BeginPlanes, typename Visit>
void for_each_maximum(std::vector<PlacedBox>& boxes, const Tensor& argmax, const Tensor& map, const T* pooled,
                      BeginPlanes begin_planes, Visit visit) {
  const int64_t channels = map.size(1), bins = argmax.size(2) * argmax.size(3), plane = map.size(2) * map.size(3);
  const bool planar = map.is_contiguous();
  const int64_t channel_stride = planar ? plane : 1, pixel_stride = planar ? 1 : channels;
  const int64_t share = map.size(0) * channels / (kTasksPerThread * thread_count());
  const int64_t slice = planar       ? std::clamp<int64_t>(share, 1, 8)
                        : share < 32 ? 16
                                     : 32,
                slices = ceil_div(channels, slice);
  (channels * bins >= kValuesWorthSorting ? sort_by_image_and_top : sort_by_image)(boxes.data(), boxes.size());
  const auto* pixels = static_cast<const uint32_t*>(argmax.const_data_ptr());
  const auto run_task = [&](int64_t task) {
    const int64_t image = task / slices, first = task % slices * slice, end = std::min(first + slice, channels);
    const int64_t origin = image * channels * plane;
    begin_planes(origin + first * channel_stride, end - first);
    const auto mine = boxes_of_image(boxes, image);
    for (const PlacedBox& box : mine) {
      const int64_t next_row = std::min(&box + 1, &mine.end()[-1])->row;
      for (int64_t channel = first; channel < end; ++channel) {
        const int64_t bin = (box.row * channels + channel) * bins;
        prefetch(pixels, bin + (next_row - box.row) * channels * bins, bins);
        prefetch(pooled, bin + (next_row - box.row) * channels * bins, bins);
        visit_maxima(pixels, {bin, bin + bins}, origin + channel * channel_stride, pixel_stride, plane, visit);
      }
    }
  };
  parallel_tasks(map.size(0) * slices, run_task, argmax.numel() + map.numel() / 8 > 20000);
}

Tensor scatter(const Tensor& grad, const Tensor& boxes, Sizes input_size, bool channels_last, const Tensor& argmax) {
  const int64_t flag = channels_last;
  const roi::MapLayouts layout{input_size, flag};
  roi::check_scatter(grad, boxes, argmax, layout);
  PlacedBoxes placed = place_boxes({roi::Operator::kRoiPool, {1}}, boxes, grad, input_size[0].expect_int());
  const Tensor sums = empty_sums(layout, 0, grad), wide = grad.to(sums.scalar_type()).contiguous();
  const int64_t cleared_by_task = sums.is_contiguous() ? sums.size(2) * sums.size(3) : 0;
  if (!cleared_by_task) clear(sums);
  with_compute_type(sums.scalar_type(), [&](auto zero) {
    auto* target = sums.mutable_data_ptr<decltype(zero)>();
    const auto* source = wide.const_data_ptr<decltype(zero)>();
    for_each_maximum(
        placed.placed, argmax.contiguous(), sums, source,
        [=](int64_t offset, int64_t count) {
          std::fill_n(target + offset, count * cleared_by_task, decltype(zero)(0));
        },
        [=](int64_t pixel, int64_t bin) { target[pixel] += source[bin]; });
  });
  return narrowed(sums, layout, 0, grad);
}

Tensor gather(const Tensor& input, const Tensor& boxes, const Tensor& argmax) {
  roi::check_gather(input, boxes, argmax);
  PlacedBoxes placed = place_boxes({roi::Operator::kRoiPool, {1}}, boxes, input, input.size(0));
  const Tensor wide = input.to(at::toOpMathType(input.scalar_type())).contiguous(input.suggest_memory_format());
  const Tensor output = empty_output(argmax.sizes(), wide.scalar_type()).zero_();
  with_compute_type(wide.scalar_type(), [&](auto zero) {
    auto* target = output.mutable_data_ptr<decltype(zero)>();
    const auto* source = wide.const_data_ptr<decltype(zero)>();
    for_each_maximum(
        placed.placed, argmax.contiguous(), wide, target, [](int64_t, int64_t) {},
        [=](int64_t pixel, int64_t bin) { target[bin] = source[pixel]; });
  });
  return output.to(input.scalar_type());
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, CPU, m) {
  roi::Kernels<forward, backward>::register_in(m);
  m.impl("_roi_pool_with_argmax", TORCH_FN(pool_with_argmax));
  m.impl("_roi_pool_backward", TORCH_FN(scatter));
  m.impl("_roi_pool_gather", TORCH_FN(gather));
}

}  // namespace mylib::cpu
