#pragma once

#include "cuda/base/maps.h"

namespace mylib::cuda {

template <typename T>
struct PointSamples {
  Maps input;
  const T* points;  // dense [images, point_count, 2]
  int64_t images, point_count;
  Maps samples;  // the output or its gradient, which are dense
};

// Results are dense.
template <typename T>
struct PointLaunchers {
  static void forward(Stream stream, const PointSamples<T>& problem);

  // Adds to `result`: by atomics or, if `ordered`, with one thread for each map.
  static void input_gradient(Stream stream, const PointSamples<T>& problem, bool ordered, T* result);

  static void points_gradient(Stream stream, const PointSamples<T>& problem, T* result);
};

}  // namespace mylib::cuda
