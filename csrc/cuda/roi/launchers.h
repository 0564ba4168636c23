// The RoI family on CUDA. A call first locates its boxes, one thread each, and then pools every map in one launch.
//
//   locate.cu           boxes to regions: image, map, geometry
//   upright_pool.cu     roi_align and the pyramid pooler
//   upright_spread.cu   their backward, which needs no atomics
//   bilinear.cu         roi_align_rotated and ps_roi_align; their atomic backward
//   few_channels.cu     the forward of all those for masks and images; the atomic backward of the last two
//   pixels.cu           roi_pool and ps_roi_pool; their atomic backward
//   ordered.cu          the deterministic backward of those that otherwise use atomics
#pragma once

#include <cstdint>

#include "common/roi.h"
#include "cuda/base/types.h"

namespace mylib::cuda {

constexpr int64_t kRegionBytes = 128;
constexpr int kChannelsPerThread = 4;
constexpr int kFewChannels = 4;  // the most that the kernels for few channels take

// A feature map, or its gradient, with any strides.
struct Map {
  void* data;
  int64_t image_stride, channel_stride, row_stride, column_stride;
  int32_t height, width;
};

// Coordinates have the type of sums: double if `dtype` is, otherwise float.
struct Pooling {
  Map maps[roi::kMaxLevels];
  int map_count;
  bool packed;  // in every map, each kChannelsPerThread channels of a pixel are adjacent and aligned
  Dtype dtype;
  roi::Options options;
  int64_t images, rois;
  int64_t channels;  // of the pooled tensor, which is contiguous
  int bin_rows, bin_columns;
  void* regions;  // kRegionBytes of scratch for each RoI

  MYLIB_HOST_DEVICE int bins() const { return bin_rows * bin_columns; }
};

struct Boxes {
  const void* data;     // contiguous
  const void* octaves;  // null if there is only one map
  bool were_double;     // levels are chosen in the boxes' own precision
  double scales[roi::kMaxLevels];
  roi::LevelRule level_rule;
};

// Fills `pooling.regions`, which all that follows reads.
void locate_boxes(Stream stream, const Pooling& pooling, const Boxes& boxes);

void pool_upright(Stream stream, const Pooling& pooling, void* output);
void pool_bilinear(Stream stream, const Pooling& pooling, void* output);
void pool_few_channels(Stream stream, const Pooling& pooling, void* output);
void pool_pixels(Stream stream, const Pooling& pooling, void* output, uint32_t* argmax_or_null);
void gather_argmax(Stream stream, const Pooling& pooling, const uint32_t* argmax, void* output);

// These add to maps that hold the type of sums.
void spread_bilinear(Stream stream, const Pooling& pooling, const void* grad);
void spread_few_channels(Stream stream, const Pooling& pooling, const void* grad);
void spread_average(Stream stream, const Pooling& pooling, const void* grad);
void spread_argmax(Stream stream, const Pooling& pooling, const void* grad, const uint32_t* argmax);

// These write every element of maps that hold `pooling.dtype`.
void spread_upright(Stream stream, const Pooling& pooling, const void* grad, uint32_t* scratch);
void spread_in_order(Stream stream, const Pooling& pooling, const void* grad, const uint32_t* argmax_or_null);

int64_t upright_scratch_words(const Pooling& pooling);

}  // namespace mylib::cuda
