// What the steps of a RoI call on the CPU know of it.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include "cpu/base/tensors.h"
#include "cpu/roi/boxes.h"
#include "cpu/roi/frame.h"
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
  const at::Tensor& coordinates;
  roi::Options options;
  bool backward;
  int64_t batch, channels, rows, columns;     // the last three of the pooled tensor
  c10::SmallVector<RoiFrame, 5> frames = {};  // of each map

  // These four are only for the boxes that go through taps.
  bool with_planes = false;  // a map may take the planes kernels
  int64_t lanes = 0;         // of the kernels' vectors
  c10::SmallVector<RoiMap, 5> maps = {};
  bool adds = false;  // the gradient already holds zeros, or other boxes' share

  bool is_rotated() const { return options.method == roi::Method::kRotated; }
  int64_t bins() const { return rows * columns; }
  int64_t level_of(int64_t image) const { return image < batch ? 0 : image / batch; }
  const RoiMap& map_of(int64_t image) const { return maps[level_of(image)]; }
  const RoiFrame& frame_of(int64_t image) const { return frames[level_of(image)]; }

  // Calls `body(coordinates_of)`, where `coordinates_of(box)` points past the box's image index.
  template <typename Body>
  void with_coordinates(Body&& body) const {
    with_compute_type(coordinates.scalar_type(), [&](auto zero) {
      const auto* first = coordinates.const_data_ptr<decltype(zero)>();
      body([first, step = call.box_columns()](const PlacedBox& box) { return first + box.row * step + 1; });
    });
  }

  // Whether the planes kernels fill a vector with rows of bins, because channels would leave it half empty. This must
  // not depend on the thread count: the two ways round differently.
  bool has_rows_in_lanes() const { return !options.position_sensitive && 2 * channels <= lanes && rows > channels; }
};

}  // namespace mylib::cpu
