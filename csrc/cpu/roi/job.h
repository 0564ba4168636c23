// What the steps of a RoI call on the CPU know of it.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include "cpu/roi/boxes.h"
#include "ops/roi/call.h"

namespace mylib::cpu {

// How a map's channels get into the lanes of a vector.
enum class RoiLayout {
  kPlanes,  // in place, by transposing lines
  kPixels,  // in place, where they are adjacent
  kTiled,   // from a transposed copy of the planes
};

struct RoiMap {
  at::Tensor tensor;  // the features or their gradient, or a copy with other strides
  RoiLayout layout;
};

struct RoiJob {
  const roi::Call& call;
  const PlacedBoxes& boxes;
  roi::Options options;
  bool backward;
  int64_t batch, channels, rows, columns;  // the last three of the pooled tensor
  int64_t lanes;                           // of the kernels' vectors
  c10::SmallVector<RoiMap, 5> maps = {};

  bool is_rotated() const { return options.method == roi::Method::kRotated; }
  int64_t bins() const { return rows * columns; }
  const RoiMap& map_of(int64_t image) const { return maps[image / batch]; }

  // Whether the planes kernels fill a vector with rows of bins, because channels would leave it half empty. This must
  // not depend on the thread count: the two ways round differently.
  bool has_rows_in_lanes() const { return !options.position_sensitive && 2 * channels <= lanes && rows > channels; }
};

}  // namespace mylib::cpu
