#pragma once

#include <cstdint>

#include "common/box_fusion.h"
#include "cuda/base/types.h"

namespace mylib::cuda {

struct FusionSlot {
  FusedBox fused;
  int64_t label, first_row;
};

struct Fusion {
  int64_t count;          // at least 1
  const int64_t* order;   // the rows, best first
  const int64_t* labels;  // or null
  double iou_threshold;
  int64_t models;

  Box<double>* boxes;  // these two are read and overwritten, as ops/nms/fusion.h says
  double* scores;
  FusionSlot* slots;      // [count]: scratch
  uint32_t* fused_count;  // it must start at 0
};

void launch_fusion(Stream stream, const Fusion& fusion);

}  // namespace mylib::cuda
