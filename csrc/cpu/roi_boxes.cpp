#include "cpu/roi_boxes.h"

#include <algorithm>
#include <tuple>

#include "cpu/tensors.h"

namespace mylib::cpu {

PlacedBoxes place_boxes(const roi::Call& call, const at::Tensor& boxes, const at::Tensor& like, int64_t batch) {
  const at::ScalarType type = roi::coordinate_type(like, boxes);
  PlacedBoxes result{(boxes.scalar_type() == type ? boxes : boxes.to(type)).contiguous()};
  const int64_t count = boxes.size(0), columns = call.box_columns();
  const roi::LevelRule rule = call.level_rule();
  const bool wide_boxes = boxes.scalar_type() == at::kDouble;
  result.placed.reserve(count);
  with_compute_type(type, [&](auto zero) {
    const auto* box = result.coordinates.const_data_ptr<decltype(zero)>();
    for (int64_t row = 0; row < count; ++row, box += columns) {
      TORCH_CHECK_INDEX(roi::is_batch_index(box[0], batch), call.name(), ": row ", row, " of boxes has batch index ",
                        box[0], ", expected one from 0 to below the batch size, ", batch);
      if (!roi::all_finite(box + 1, columns - 1)) {
        result.not_finite.push_back(row);
        continue;
      }
      const int64_t map = rule.count == 1 ? 0
                          : wide_boxes    ? rule.map_for<double>(box[1], box[2], box[3], box[4])
                                          : rule.map_for<float>(box[1], box[2], box[3], box[4]);
      if (map < 0) {
        result.without_map.push_back(row);
      } else {
        result.placed.push_back({map * batch + int64_t(box[0]), float(roi::clamped<double>(box[2], -1e30, 1e30)), row});
      }
    }
  });
  const auto earlier = [](const PlacedBox& a, const PlacedBox& b) {
    return std::tie(a.image, a.top, a.row) < std::tie(b.image, b.top, b.row);
  };
  if (!std::is_sorted(result.placed.begin(), result.placed.end(), earlier)) {
    std::sort(result.placed.begin(), result.placed.end(), earlier);
  }
  return result;
}

}  // namespace mylib::cpu
