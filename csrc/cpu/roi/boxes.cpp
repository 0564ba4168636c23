#include "cpu/roi/boxes.h"

#include <algorithm>
#include <tuple>

#include "cpu/base/tensors.h"
#include "ops/roi/pyramid.h"

namespace mylib::cpu {
namespace {

// Empty if there is only one map.
std::vector<int64_t> choose_maps(const roi::LevelRule& rule, const at::Tensor& boxes) {
  const at::Tensor octaves = roi::octaves_of(rule, boxes);
  if (!octaves.defined()) return {};
  std::vector<int64_t> maps(boxes.size(0));
  with_compute_type(octaves.scalar_type(), [&](auto zero) {
    const auto* values = octaves.const_data_ptr<decltype(zero)>();
    for (size_t row = 0; row < maps.size(); ++row) maps[row] = rule.map_at(values[row]);
  });
  return maps;
}

}  // namespace

at::ArrayRef<PlacedBox> PlacedBoxes::of_image(int64_t image) const {
  const auto [first, last] = std::equal_range(placed.data(), placed.data() + placed.size(), PlacedBox{image},
                                              [](const PlacedBox& a, const PlacedBox& b) { return a.image < b.image; });
  return {first, last};
}

PlacedBoxes place_boxes(const roi::Call& call, const at::Tensor& boxes, const at::Tensor& like, int64_t batch) {
  const at::ScalarType type = roi::coordinate_type(like, boxes);
  PlacedBoxes result{(boxes.scalar_type() == type ? boxes : boxes.to(type)).contiguous()};
  const int64_t count = boxes.size(0), columns = call.box_columns();
  const std::vector<int64_t> maps = choose_maps(roi::level_rule_of(call), boxes);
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
      const int64_t map = maps.empty() ? 0 : maps[row];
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
