#include "cpu/masks/route_plan.h"

#include <algorithm>

#include "cpu/base/simd/matrix_tiles.h"
#include "cpu/base/tensors.h"
#include "ops/masks/route_checks.h"

namespace mylib::cpu {
namespace {

// Work counts pixels of a plain enlargement, of which a thread makes about five in a nanosecond.
constexpr double kLeastThreadedWork = 1 << 16, kLeastBandWork = 1 << 14, kMostBandWork = 1 << 22;
constexpr int64_t kBandsPerThread = 6;
constexpr int64_t kLeastBandRows = 8;  // each band widens a row or two that its neighbour does too

}  // namespace

StoredMaps stored_maps(const at::Tensor& tensor) {
  int64_t reach = 1;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) reach += (tensor.size(dim) - 1) * tensor.stride(dim);
  return {tensor.const_data_ptr(),
          tensor.scalar_type(),
          tensor.size(-3),
          static_cast<int32_t>(tensor.size(-2)),
          static_cast<int32_t>(tensor.size(-1)),
          tensor.dim() == 4 ? tensor.stride(0) : 0,
          tensor.stride(-3),
          tensor.stride(-2),
          tensor.stride(-1),
          tensor.element_size(),
          reach};
}

std::vector<Window> windows_inside(const at::Tensor& boxes, int64_t height, int64_t width) {
  const at::Tensor wide = boxes.to(at::kDouble).contiguous();
  const double* box = wide.const_data_ptr<double>();
  std::vector<Window> windows(boxes.size(0));
  for (Window& window : windows) {
    window = window_inside(box, height, width);
    box += 4;
  }
  return windows;
}

std::vector<PastedBox> pasted_boxes(const at::Tensor& boxes, const at::Tensor& masks, bool aligned) {
  const at::Tensor wide = boxes.to(at::kDouble).contiguous();
  const Pasting pasting = checks::pasting(masks, boxes, aligned);
  const double* box = wide.const_data_ptr<double>();
  std::vector<PastedBox> pasted(boxes.size(0));
  for (PastedBox& entry : pasted) {
    entry = pasting.into(box);
    box += 4;
  }
  return pasted;
}

Bands cut_into_bands(const std::vector<Window>& windows, double pixel_cost) {
  double work = 0;
  for (const Window& window : windows) work += window.empty() ? 0 : pixel_cost * window.height() * window.width();
  const double share = std::clamp(work / (kBandsPerThread * thread_count()), kLeastBandWork, kMostBandWork);
  Bands bands{{}, work >= kLeastThreadedWork};
  for (size_t index = 0; index < windows.size(); ++index) {
    const Window& window = windows[index];
    if (window.empty()) continue;
    const int64_t height = window.height();
    const auto rows = std::max(static_cast<int64_t>(share / (pixel_cost * window.width())), kLeastBandRows);
    const int64_t count = (height + rows - 1) / rows;
    const auto edge = [&](int64_t i) { return static_cast<int32_t>(window.rows.first + height * i / count); };
    for (int64_t i = 0; i < count; ++i) bands.list.push_back({static_cast<int64_t>(index), {edge(i), edge(i + 1)}});
  }
  return bands;
}

// The costs are rough counts of cycles for one map.
bool repays_stacking(const StoredMaps& maps, int64_t height, int64_t width, bool for_labels) {
  constexpr int64_t kUsualStack = 8;
  const double rows_read = std::min<int64_t>(maps.height, 2 * height), pixels = 1.0 * height * width;
  const double row_alone =
      maps.width * (maps.column_stride == 1 ? 0.2 : 2) + width * (maps.width > 2 * width ? 3 : 0.6);
  const double alone = for_labels ? rows_read * (40 + row_alone) + 0.1 * pixels
                                  : rows_read * (100 + row_alone) + 150 * height + 0.3 * pixels;
  const double row_stacked = std::min<int64_t>(maps.width, 2 * width) * (maps.map_stride == 1 ? 0.5 : 2) + 0.7 * width;
  const double stacked = rows_read * row_stacked + 10 * height + (for_labels ? 3 : 2) * pixels;
  return stacked * round_up(maps.count, kUsualStack) < alone * maps.count;
}

at::Tensor with_dense_rows(const at::Tensor& maps, at::ScalarType dtype) {
  const at::Tensor wide = maps.to(dtype);
  if (wide.stride(2) == 1) return wide;
  if (!wide.permute({1, 2, 0}).is_contiguous() || wide.numel() == 0) return wide.contiguous();
  // torch would transpose channels-last maps value by value.
  constexpr int64_t kPixelsPerTask = 512;
  const int64_t count = wide.size(0), pixels = wide.size(1) * wide.size(2);
  at::Tensor planes = empty_output(wide.sizes(), dtype);
  with_compute_type(dtype, [&](auto zero) {
    using T = decltype(zero);
    const auto read = with_isa([](auto isa) { return &MatrixKernels<isa(), T>::read; });
    T *const source = const_cast<T*>(wide.const_data_ptr<T>()), *const target = planes.mutable_data_ptr<T>();
    const auto transpose = [&](int64_t task) {
      const int64_t first = task * kPixelsPerTask;
      read({target + first, pixels}, {source + first * count, dtype, 1, count}, count,
           std::min(kPixelsPerTask, pixels - first));
    };
    parallel_tasks(ceil_div(pixels, kPixelsPerTask), transpose, wide.numel() >= kLeastThreadedWork);
  });
  return planes;
}

}  // namespace mylib::cpu
