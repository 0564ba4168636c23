#pragma once

#include <c10/util/FunctionRef.h>

#include <cstdint>

#include "common/suppression.h"
#include "cpu/base/isa.h"

namespace mylib::cpu {

template <typename T>
struct Candidate {
  Box<T> box;
  T area;         // NaN for a box that can neither suppress nor be suppressed
  uint32_t rank;  // its place among the candidates of all classes, best first
};

struct Suppression {
  double iou_threshold;
  int64_t max_output;
  // Set for shapes other than upright boxes, which are computed in double. A candidate then has the shape's envelope
  // and the shape's own area, and this decides, by rank, the pairs that those cannot rule out.
  c10::function_ref<bool(uint32_t, uint32_t)> shapes_overlap = {};
  bool dropped_boxes_suppress = false;  // Fast NMS
  OverlapMode mode = OverlapMode::kUnion;
  // Set for nms_groups, by rank. Each entry starts as its own rank, and is lowered to that of the best kept suppressor.
  uint32_t* leaders = nullptr;

  bool is_plain() const { return mode == OverlapMode::kUnion && !shapes_overlap && !leaders; }

  template <typename T>
  Reach<T> reach() const {
    return {iou_threshold, mode, static_cast<bool>(shapes_overlap)};
  }

  // A bound on the boxes that an index will hold, of `count` candidates.
  int64_t most_filed(int64_t count) const { return dropped_boxes_suppress ? count : max_output; }
};

template <Isa, typename T>
struct NmsKernels {
  // Greedy suppression among the candidates of one class, best first. Sets `keep[rank]` for those that survive.
  static void select(const Candidate<T>* candidates, int64_t count, const Suppression& rule, bool* keep);
};

}  // namespace mylib::cpu
