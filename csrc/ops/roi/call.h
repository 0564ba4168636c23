// One description of a call to any RoI operator.
#pragma once

#include <ATen/core/Tensor.h>

#include <tuple>
#include <vector>

#include "common/roi.h"

namespace mylib::roi {

// A switch over these has no default, so that the compiler points at each one that a new operator must join.
enum class Operator { kRoiAlign, kRoiAlignRotated, kMultiscaleRoiAlign, kPsRoiAlign, kPsRoiPool, kRoiPool };

[[noreturn]] inline void refuse_unknown(Operator op) {
  C10_THROW_ERROR(Error, c10::str("mylib: there is no RoI operator ", static_cast<int>(op)));
}

// The arguments that are neither tensors nor sizes. All but the pyramid pooler have one map, and so one scale.
struct Call {
  Operator op;
  std::vector<double> scales;
  int64_t sampling_ratio = -1;
  bool aligned = false;
  double canonical_scale = 224;
  int64_t canonical_level = 4;

  auto fields() { return std::tie(op, scales, sampling_ratio, aligned, canonical_scale, canonical_level); }

  const char* name() const { return kind().name; }
  Options options() const { return kind().options; }
  int64_t box_columns() const { return op == Operator::kRoiAlignRotated ? 6 : 5; }

 private:
  struct Kind {
    const char* name;
    Options options;
  };

  Kind kind() const {
    switch (op) {
      case Operator::kRoiAlign:
        return {"roi_align", {Method::kBilinear, false, sampling_ratio, aligned}};
      case Operator::kRoiAlignRotated:
        return {"roi_align_rotated", {Method::kRotated, false, sampling_ratio, aligned}};
      case Operator::kMultiscaleRoiAlign:
        return {"multiscale_roi_align", {Method::kBilinear, false, sampling_ratio, aligned}};
      case Operator::kPsRoiAlign:
        return {"ps_roi_align", {Method::kBilinear, true, sampling_ratio, true}};
      case Operator::kPsRoiPool:
        return {"ps_roi_pool", {Method::kAverage, true}};
      case Operator::kRoiPool:
        return {"roi_pool", {Method::kMaximum}};
    }
    refuse_unknown(op);
  }
};

// What a backward operator needs to know of the maps.
struct MapLayouts {
  c10::SymIntArrayRef sizes;      // N, C, H and W of each, one after another
  at::IntArrayRef channels_last;  // 0 or 1 for each

  c10::SymIntArrayRef sizes_of(size_t map) const { return sizes.slice(4 * map, 4); }
  at::MemoryFormat format_of(size_t map) const {
    return channels_last[map] ? at::MemoryFormat::ChannelsLast : at::MemoryFormat::Contiguous;
  }
};

// G of common/roi.h.
inline at::ScalarType coordinate_type(const at::Tensor& features, const at::Tensor& boxes) {
  return features.scalar_type() == at::kDouble || boxes.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
}

}  // namespace mylib::roi
