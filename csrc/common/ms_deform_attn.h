// The sizes, levels and tensors of deformable attention, as its kernels see them.
#pragma once

#include <cstdint>

#include "common/host_device.h"

namespace mylib {

// The most pixels in all levels together, so that a pixel's number and coordinates fit 32 bits.
constexpr int64_t kMaxAttentionPixels = int64_t{1} << 30;

struct AttentionSizes {
  int64_t batch, pixels, heads, depth, queries, levels, points;

  MYLIB_HOST_DEVICE int64_t samples() const { return levels * points; }  // of one query and head
};

// A tensor [B, rows, heads, D] whose last dimension is dense. Strides count elements.
struct HeadRows {
  void* data;
  int64_t batch_stride, row_stride, head_stride;

  template <typename T>
  MYLIB_HOST_DEVICE T* row(int64_t image, int64_t index, int64_t head) const {
    return static_cast<T*>(data) + image * batch_stride + index * row_stride + head * head_stride;
  }
};

struct AttentionLevel {
  int32_t height, width, first_pixel;
};

}  // namespace mylib
