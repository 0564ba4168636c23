#pragma once

#include <cstdint>

#include "common/match_boxes.h"
#include "cuda/base/types.h"

namespace mylib::cuda {

template <typename T>
struct BoxSets {
  const Box<T>*truth, *anchors;
  int64_t truth_count, anchor_count;
};

// Writes [truth_count, parts]: each true box's highest IoU in each part of the anchors.
template <typename T>
void launch_peaks(Stream stream, const BoxSets<T>& boxes, int64_t parts, T* peaks);

// An anchor whose IoU with a true box equals that box's peak passes the thresholds. `peaks` may be null.
template <typename T>
void launch_matches(Stream stream, const BoxSets<T>& boxes, const T* peaks, T high_threshold, T low_threshold,
                    int64_t* matches, T* ious);

}  // namespace mylib::cuda
