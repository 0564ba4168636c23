#pragma once

#include <cstdint>

#include "common/box_iou.h"
#include "cuda/base/types.h"

namespace mylib::cuda {

enum class ShapeKind { kFloatBox, kDoubleBox, kRotatedBox };

// The longest list that can be selected from without being ranked first.
constexpr int kMostUnranked = 1024;

// Lists of candidates to select from, each on its own: the images of multiclass_nms, or the one list of the others.
struct NmsLists {
  int64_t lists, length;

  // Candidate i of a list has shape i / candidates_per_shape, and the class labels[i] or else i % classes.
  ShapeKind kind;
  const void* shapes;  // [lists, length / candidates_per_shape]
  const int64_t* labels;
  uint32_t candidates_per_shape, classes;

  const int64_t* order;    // [lists, length]: the candidates, best first. Null for one list that is not ranked.
  const uint32_t* ranked;  // [lists]: how many `order` holds. Null if it holds all.
  const float* scores;     // [length]: those of a list that is not ranked

  double iou_threshold;
  OverlapMode mode;
  bool boxes_are_double;
  int64_t max_output;  // from 1 to `length`

  int64_t* kept;     // [lists, max_output]: the survivors, best first
  int64_t* counts;   // [lists]: how many they are
  int64_t* leaders;  // [length]: the result of nms_groups, or null
};

// Two ways to fill `kept` and `counts`. The second takes only ranked, upright boxes, and does not fill `leaders`.
int64_t chunks_workspace_bytes(const NmsLists& lists);
void launch_chunks(Stream stream, const NmsLists& lists, void* workspace);

int64_t short_output_workspace_bytes(const NmsLists& lists);
void launch_short_output(Stream stream, const NmsLists& lists, void* workspace);

// Turns the survivors of multiclass_nms into its padded results. Boxes and scores are contiguous, of any dtype.
struct DetectionGather {
  const char *boxes, *scores;
  int64_t box_bytes, score_bytes, max_output;
  char *kept_boxes, *kept_scores;
  int64_t *labels, *indices;
};

void launch_gather_detections(Stream stream, const NmsLists& lists, const DetectionGather& gather);

}  // namespace mylib::cuda
