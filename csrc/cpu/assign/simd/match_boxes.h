#pragma once

#include <cstdint>

#include "common/match_boxes.h"
#include "cpu/base/isa.h"

namespace mylib::cpu {

constexpr int64_t kAnchorsPerBlock = 64;

// A true box's highest IoU, and the blocks of anchors between which it is reached.
template <typename T>
struct Peak {
  T iou = 0;
  int64_t first_block = INT64_MAX, last_block = -1;

  void include(const Peak& other) {
    if (outranks(other.iou, iou)) {
      *this = other;
    } else if (other.iou == iou) {
      first_block = lesser(first_block, other.first_block);
      last_block = greater(last_block, other.last_block);
    }
  }
};

template <typename T>
struct Matching {
  // Each row of `reach` is padded to a multiple of this, with bounds that meet nothing.
  static constexpr int64_t kReachPadding = 16;

  const Box<T>* truth;
  int64_t truth_count;
  const T* reach;  // rows of x1, y1, x2 and y2: outside these bounds, a true box has an IoU of 0
  const Box<T>* anchors;
  int64_t anchor_count;
  Box<T>* envelopes;  // of each block; NaN if the area of an anchor in it is not finite
  T high_threshold, low_threshold;
  int64_t* matches;
  T* ious;
};

template <Isa, typename T>
struct MatchKernels {
  // Writes the block's envelope, and each anchor's best true box and IoU. Raises `peaks` unless it is null.
  static void find_best(const Matching<T>& matching, int64_t block, Peak<T>* peaks);

  // Marks the block's anchors that miss a threshold, but for those that reach one of `peaks`, which may be null.
  static void apply_thresholds(const Matching<T>& matching, int64_t block, const Peak<T>* peaks);
};

}  // namespace mylib::cpu
