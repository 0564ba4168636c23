#pragma once

#include "cuda/base/types.h"

namespace mylib::cuda {

// A floating or bool tensor [maps, height, width] or [images, maps, height, width], in any strides.
struct Maps {
  void* data;
  Dtype dtype;
  int64_t count;
  int32_t height, width;
  int64_t image_stride, map_stride, row_stride, column_stride;
};

}  // namespace mylib::cuda
