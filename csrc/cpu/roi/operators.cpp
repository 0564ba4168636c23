// The CPU kernels of the RoI family.
#include <ATen/OpMathType.h>
#include <torch/library.h>

#include <algorithm>
#include <cmath>

#include "common/host_device.h"
#include "cpu/base/pages.h"
#include "cpu/base/parallel.h"
#include "cpu/base/scratch.h"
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
constexpr int64_t kMaximaWorthThreads = 20000;
constexpr int64_t kPixelsPerMaximumInTile = 4;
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

// Where the channels of a task lie in an array: that of a map, or a tile.
struct Planes {
  int64_t origin, channel_stride, pixel_stride;

  Planes from(int64_t channel) const { return {origin + channel * channel_stride, channel_stride, pixel_stride}; }
};

// The bins are all of the first of `planes`, or else one of each. Not inlined, and given values, so that the loop keeps
// them in registers.
template <bool kOneOfEachPlane, typename Visit>
C10_NOINLINE void visit_maxima(const uint32_t* pixels, roi::Span bins, Planes planes, int64_t plane, Visit visit) {
#pragma GCC unroll 4
  for (int64_t bin = bins.begin; bin < bins.end; ++bin) {
    if (C10_LIKELY(pixels[bin] < plane)) {
      visit(planes.origin + pixels[bin] * planes.pixel_stride, bin);
    } else if (pixels[bin] != roi::kNoPixel) {
      refuse_argmax(pixels[bin], plane);
    }
    if constexpr (kOneOfEachPlane) planes.origin += planes.channel_stride;
  }
}

// The maxima of roi_pool, cut into tasks. A task has all that falls on some planes of the dense map.
class Maxima {
 public:
  Maxima(std::vector<PlacedBox>& boxes, const Tensor& argmax, const Tensor& map)
      : boxes_(boxes),
        argmax_(argmax.contiguous()),
        images_(map.size(0)),
        channels_(map.size(1)),
        bins_(argmax.size(2) * argmax.size(3)),
        pixels_(map.size(2) * map.size(3)),
        planar_(map.is_contiguous()) {
    const int64_t share = images_ * channels_ / (kTasksPerThread * thread_count());
    const int64_t fewest = bins_ == 1 ? 8 : 1;  // A box's few values would not repay a visit from each task.
    slice_ = planar_ ? std::clamp<int64_t>(share, fewest, 8) : share < 32 ? 16 : 32;
    (channels_ * bins_ >= kValuesWorthSorting ? sort_by_image_and_top : sort_by_image)(boxes.data(), boxes.size());
  }

  struct Task {
    int64_t image, first_channel, channels;
    Planes in_map;
  };

  int64_t most_task_channels() const { return std::min(slice_, channels_); }

  // Calls `run(task, tile)`, where `tile` is the thread's room for `tile_size` values.
  template <typename T, typename Run>
  void for_each_task(int64_t tile_size, Run run) const {
    const int64_t slices = ceil_div(channels_, slice_), channel_stride = planar_ ? pixels_ : 1;
    const auto work = [&](TaskQueue& tasks) {
      const Scratch<T> tile(tile_size);
      for (int64_t task; tasks.next(task);) {
        const int64_t image = task / slices, first = task % slices * slice_;
        const Planes planes{image * channels_ * pixels_ + first * channel_stride, channel_stride,
                            planar_ ? 1 : channels_};
        run(Task{image, first, std::min(slice_, channels_ - first), planes}, tile.data());
      }
    };
    parallel_workers(images_ * slices, work, argmax_.numel() + images_ * channels_ * pixels_ / 8 > kMaximaWorthThreads);
  }

  // Calls `visit(offset in `planes`, offset in the pooled tensor)` for each bin that has a maximum. `pooled` is only
  // prefetched.
  template <typename T, typename Visit>
  void for_each(const Task& task, Planes planes, const T* pooled, Visit visit) const {
    const auto* pixels = static_cast<const uint32_t*>(argmax_.const_data_ptr());
    const BoxList mine = boxes_of_image(boxes_, task.image);
    for (const PlacedBox& box : mine) {
      const int64_t to_next = (int64_t{std::min(&box + 1, &mine.back())->row} - box.row) * channels_ * bins_;
      const int64_t first = (box.row * channels_ + task.first_channel) * bins_;
      if (bins_ == 1) {  // A call for each channel would cost more than its one value.
        prefetch(pixels, first + to_next, task.channels);
        prefetch(pooled, first + to_next, task.channels);
        visit_maxima<true>(pixels, {first, first + task.channels}, planes, pixels_, visit);
        continue;
      }
      for (int64_t channel = 0; channel < task.channels; ++channel) {
        const int64_t bin = first + channel * bins_;
        prefetch(pixels, bin + to_next, bins_);
        prefetch(pooled, bin + to_next, bins_);
        visit_maxima<false>(pixels, {bin, bin + bins_}, planes.from(channel), pixels_, visit);
      }
    }
  }

 private:
  BoxList boxes_;
  Tensor argmax_;
  int64_t images_, channels_, bins_, pixels_, slice_;
  bool planar_;
};

// In a channels-last map, a task's pixels lie far apart and share few cache sets. If it will visit many of them, it
// sums in a tile, and writes each pixel once.
template <typename T>
void add_to_maxima(const Maxima& maxima, const Tensor& grad, const Tensor& sums) {
  const int64_t pixels = sums.size(2) * sums.size(3);
  const bool planar = sums.is_contiguous();
  const bool tiled =
      !planar && sums.size(1) > maxima.most_task_channels() && kPixelsPerMaximumInTile * grad.numel() > sums.numel();
  if (!planar && !tiled) clear(sums);
  T* map = sums.mutable_data_ptr<T>();
  const T* source = grad.const_data_ptr<T>();
  maxima.for_each_task<T>(tiled ? pixels * maxima.most_task_channels() : 0, [&](const Maxima::Task& task, T* tile) {
    const Planes planes = tiled ? Planes{0, 1, task.channels} : task.in_map;
    T* target = tiled ? tile : map;
    if (planar || tiled) std::fill_n(target + planes.origin, task.channels * pixels, T(0));
    maxima.for_each(task, planes, source, [=](int64_t pixel, int64_t bin) { target[pixel] += source[bin]; });
    for (int64_t pixel = 0; tiled && pixel < pixels; ++pixel) {
      std::copy_n(tile + pixel * task.channels, task.channels,
                  map + task.in_map.origin + pixel * task.in_map.pixel_stride);
    }
  });
}

Tensor scatter(const Tensor& grad, const Tensor& boxes, Sizes input_size, bool channels_last, const Tensor& argmax) {
  const int64_t flag = channels_last;
  const roi::MapLayouts layout{input_size, flag};
  roi::check_scatter(grad, boxes, argmax, layout);
  PlacedBoxes placed = place_boxes({roi::Operator::kRoiPool, {1}}, boxes, grad, input_size[0].expect_int());
  const Tensor sums = empty_sums(layout, 0, grad), wide = grad.to(sums.scalar_type()).contiguous();
  const Maxima maxima(placed.placed, argmax, sums);
  with_compute_type(sums.scalar_type(), [&](auto zero) { add_to_maxima<decltype(zero)>(maxima, wide, sums); });
  return narrowed(sums, layout, 0, grad);
}

Tensor gather(const Tensor& input, const Tensor& boxes, const Tensor& argmax) {
  roi::check_gather(input, boxes, argmax);
  PlacedBoxes placed = place_boxes({roi::Operator::kRoiPool, {1}}, boxes, input, input.size(0));
  const Tensor wide = input.to(at::toOpMathType(input.scalar_type())).contiguous(input.suggest_memory_format());
  const Tensor output = empty_output(argmax.sizes(), wide.scalar_type()).zero_();
  const Maxima maxima(placed.placed, argmax, wide);
  with_compute_type(wide.scalar_type(), [&](auto zero) {
    using T = decltype(zero);
    T* target = output.mutable_data_ptr<T>();
    const T* source = wide.const_data_ptr<T>();
    maxima.for_each_task<T>(0, [&](const Maxima::Task& task, T*) {
      maxima.for_each(task, task.in_map, target, [=](int64_t pixel, int64_t bin) { target[bin] = source[pixel]; });
    });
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
