#pragma once

#include <cstdint>

#include "common/mask_overlap.h"
#include "cuda/base/types.h"

namespace mylib::cuda {

// `masks` is contiguous, a byte a pixel. `reaches` is [count, 4] scratch that holds zeros.
void launch_masks_to_boxes(Stream stream, const uint8_t* masks, int64_t count, int64_t height, int64_t width,
                           int64_t* reaches, float* boxes);

struct MaskSummary {
  int64_t area;
  int64_t first_word, end_word;  // the words outside them are 0
};

// Pixel i of a mask, counted by rows, is bit i % 32 of its word i / 32.
struct PackedMasks {
  int64_t count, words_per_mask;
  uint32_t* words;
  MaskSummary* summaries;
};

void launch_pack_masks(Stream stream, const uint8_t* masks, int64_t pixels_per_mask, const PackedMasks& packed);

void launch_mask_iou(Stream stream, const PackedMasks& first, const PackedMasks& second, OverlapMode mode,
                     float* overlaps);

constexpr int64_t kMasksPerRound = 256;

struct MaskSelection {
  PackedMasks masks;
  const int64_t* order;   // the masks, best first
  const int64_t* labels;  // or null
  OverlapMode mode;
  double threshold;

  bool* dropped;     // by rank; false at the start
  bool* suppresses;  // [at most kMasksPerRound, masks.count] scratch
  int64_t* kept;
  int64_t* kept_count;  // 0 at the start
};

void launch_mask_nms(Stream stream, const MaskSelection& selection);

}  // namespace mylib::cuda
