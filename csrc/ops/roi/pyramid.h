// Which map of a feature pyramid a box is pooled from. `LevelRule::map_at` makes the choice from these two.
#pragma once

#include <ATen/core/Tensor.h>

#include <cmath>

#include "ops/roi/call.h"

namespace mylib::roi {

inline LevelRule level_rule_of(const Call& call) {
  if (call.scales.size() == 1) return {};
  const auto level_of = [](double scale) { return std::trunc(-std::log2(float(scale))); };
  return {int64_t(call.scales.size()), level_of(call.scales.front()), level_of(call.scales.back()),
          call.canonical_scale, double(call.canonical_level)};
}

// Undefined if there is only one map. It is computed by torch's kernels, which do not always give the nearest float: a
// box on the edge of a level must go where torchvision puts it.
inline at::Tensor octaves_of(const LevelRule& rule, const at::Tensor& boxes) {
  if (rule.count == 1) return {};
  const at::Tensor corners = boxes.to(coordinate_type(boxes, boxes));
  const at::Tensor sides = corners.narrow(1, 3, 2).sub(corners.narrow(1, 1, 2));
  return sides.select(1, 0).mul(sides.select(1, 1)).contiguous().sqrt_().div_(rule.canonical_scale).log2_();
}

}  // namespace mylib::roi
