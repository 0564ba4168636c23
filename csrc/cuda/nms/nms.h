#pragma once

#include <cstdint>

#include "cuda/base/types.h"

namespace mylib::cuda {

enum class ShapeKind { kFloatBox, kDoubleBox, kRotatedBox };

// Lists of candidates to select from, each on its own: the images of multiclass_nms, or the one list of the others.
struct NmsLists {
  int64_t lists, length;

  // Candidate i of a list has shape i / candidates_per_shape, and the class labels[i] or else i % classes.
  ShapeKind kind;
  const void* shapes;  // [lists, length / candidates_per_shape]
  const int64_t* labels;
  uint32_t candidates_per_shape, classes;

  const int64_t* order;    // [lists, length]: the candidates, best first
  const uint32_t* ranked;  // [lists]: how many `order` holds. Null if it holds all.

  double iou_threshold;
  bool boxes_are_double;
  int64_t max_output;  // from 1 to `length`

  int64_t* kept;    // [lists, max_output]: the survivors, best first
  int64_t* counts;  // [lists]: how many they are
};

// Signed integers as wide as the float or double scores, which sort best first.
void launch_score_keys(Stream stream, bool wide, const void* scores, int64_t count, void* keys);

int64_t nms_workspace_bytes(const NmsLists& lists);

void launch_nms(Stream stream, const NmsLists& lists, void* workspace);

// Turns the survivors of multiclass_nms into its padded results. Boxes and scores are contiguous, of any dtype.
struct DetectionGather {
  const char *boxes, *scores;
  int64_t box_bytes, score_bytes, max_output;
  char *kept_boxes, *kept_scores;
  int64_t *labels, *indices;
};

void launch_gather_detections(Stream stream, const NmsLists& lists, const DetectionGather& gather);

}  // namespace mylib::cuda
