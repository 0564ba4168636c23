#include "cpu/roi/boxes.h"

#include <c10/util/bit_cast.h>

#include <algorithm>

#include "cpu/base/radix_sort.h"
#include "cpu/base/scratch.h"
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

template <typename KeyOf>
void sort_by(PlacedBox* boxes, int64_t count, KeyOf key_of) {
  const auto earlier = [&](const PlacedBox& a, const PlacedBox& b) { return key_of(a) < key_of(b); };
  if (std::is_sorted(boxes, boxes + count, earlier)) return;
  const std::vector<PlacedBox> unsorted(boxes, boxes + count);
  const Scratch<Keyed<decltype(key_of(*boxes))>> order(count);
  for (int64_t i = 0; i < count; ++i) order[i] = {key_of(boxes[i]), uint32_t(i)};
  sort_by_key(order.data(), count);
  for (int64_t i = 0; i < count; ++i) boxes[i] = unsorted[order[i].index];
}

// For four or five values, without a loop.
template <typename G>
bool is_finite(const G* values, int64_t count) {
  return (values[0] * 0 + values[1] * 0) + (values[2] * 0 + values[3] * 0) + values[count - 1] * 0 == 0;
}

// Bits that count up as the value does.
uint32_t in_order(float value) {
  const auto bits = c10::bit_cast<uint32_t>(value + 0.0f);
  return bits >> 31 ? ~bits : bits | 1u << 31;
}

}  // namespace

void sort_by_image(PlacedBox* boxes, int64_t count) {
  sort_by(boxes, count, [](const PlacedBox& box) { return uint64_t(box.image); });
}

void sort_by_image_and_top(PlacedBox* boxes, int64_t count) {
  sort_by(boxes, count, [](const PlacedBox& box) { return in_order(box.top); });
  sort_by_image(boxes, count);
}

BoxList boxes_of_image(BoxList boxes, int64_t image) {
  const auto [first, last] = std::equal_range(boxes.begin(), boxes.end(), PlacedBox{image},
                                              [](const PlacedBox& a, const PlacedBox& b) { return a.image < b.image; });
  return {first, last};
}

PlacedBoxes place_boxes(const roi::Call& call, const at::Tensor& boxes, const at::Tensor& like, int64_t batch) {
  const int64_t count = boxes.size(0), columns = call.box_columns();
  TORCH_CHECK_VALUE(count <= UINT32_MAX, call.name(), ": expected at most ", UINT32_MAX, " boxes, got ", count);
  const at::ScalarType type = roi::coordinate_type(like, boxes);
  PlacedBoxes result{(boxes.scalar_type() == type ? boxes : boxes.to(type)).contiguous()};
  const std::vector<int64_t> maps = choose_maps(roi::level_rule_of(call), boxes);
  result.placed.resize(count);
  PlacedBox* next = result.placed.data();
  with_compute_type(type, [&](auto zero) {
    using G = decltype(zero);
    const G* box = result.coordinates.const_data_ptr<G>();
    for (int64_t row = 0; row < count; ++row, box += columns) {
      TORCH_CHECK_INDEX(roi::is_batch_index(box[0], batch), call.name(), ": row ", row, " of boxes has batch index ",
                        box[0], ", expected one from 0 to below the batch size, ", batch);
      const int64_t map = maps.empty() ? 0 : maps[row];
      if (!is_finite(box + 1, columns - 1)) {
        result.not_finite.push_back(int64_t{row});
      } else if (map < 0) {
        result.without_map.push_back(int64_t{row});
      } else {
        *next++ = {map * batch + int64_t(box[0]), uint32_t(row), float(std::clamp<G>(box[2], -1e30, 1e30))};
      }
    }
  });
  result.placed.resize(next - result.placed.data());
  return result;
}

}  // namespace mylib::cpu
