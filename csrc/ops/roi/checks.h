// One description of a call to any RoI operator, with its checks and shapes.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include <vector>

#include "common/roi.h"

namespace mylib::roi {

enum class Operator { kRoiAlign, kRoiAlignRotated, kMultiscaleRoiAlign, kPsRoiAlign, kPsRoiPool, kRoiPool };

// The arguments that are neither tensors nor sizes. All but the pyramid pooler have one map, and so one scale.
struct Call {
  Operator op;
  c10::SmallVector<double, 5> scales;
  int64_t sampling_ratio = -1;
  bool aligned = false;
  double canonical_scale = 224;
  int64_t canonical_level = 4;

  const char* name() const;
  Options options() const;
  LevelRule level_rule() const;
  int64_t box_columns() const { return op == Operator::kRoiAlignRotated ? 6 : 5; }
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

// Checks a forward call and returns the shape of its result.
c10::SymDimVector check_forward(const Call& call, at::TensorList maps, const at::Tensor& boxes,
                                c10::SymIntArrayRef output_size);

void check_backward(const Call& call, const at::Tensor& grad, const at::Tensor& boxes, const MapLayouts& layouts);

// The checks of roi_pool's two private operators that take an argmax.
void check_scatter(const at::Tensor& grad, const at::Tensor& boxes, const at::Tensor& argmax, const MapLayouts& layout);
void check_gather(const at::Tensor& input, const at::Tensor& boxes, const at::Tensor& argmax);

// What LevelRule::map_at takes, for each box; undefined if there is only one map. It is computed by torch's kernels,
// which do not always give the nearest float: a box on the edge of a level must go where torchvision puts it.
at::Tensor octaves_of(const LevelRule& rule, const at::Tensor& boxes);

// G of common/roi.h.
inline at::ScalarType coordinate_type(const at::Tensor& features, const at::Tensor& boxes) {
  return features.scalar_type() == at::kDouble || boxes.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
}

}  // namespace mylib::roi
