#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>

#include "common/route.h"
#include "cpu/base/isa.h"
#include "cpu/base/parallel.h"

namespace mylib::cpu {

// A tensor [..., maps, height, width] in any strides. Its dtype is the compute type or, beside float, a half type.
struct StoredMaps {
  const void* data;
  c10::ScalarType dtype;
  int64_t count;
  int32_t height, width;
  int64_t image_stride, map_stride, row_stride, column_stride;
  int64_t element_size;
  int64_t reach;  // the elements from the first to past the last

  int64_t offset(int64_t map, int64_t y, int64_t x) const {
    return map * map_stride + y * row_stride + x * column_stride;
  }
};

// A task: some rows of one of the results or, in the backward, of one map's gradient.
struct Band {
  int64_t index;
  PixelSpan rows;
};

template <typename T>
struct RouteProblem {
  StoredMaps maps;
  int32_t height, width;  // of the results
  const Window* windows;  // one for each result
  const Band* bands;

  // Either the taps that all results share, or a box for each to be pasted into.
  const Taps<T>*rows, *columns;
  const PastedBox* pasted;

  // If not null, [results, maps]: a result's map is this mix of all the maps, which are then of type T in dense rows.
  const T* coefficients;
};

// What becomes of the values.
template <typename T>
struct RouteOutput {
  enum Kind { kValues, kAbove, kAtLeast, kCounts } kind;
  void* data;  // contiguous [results, height, width]; for kCounts, int64 [bands, 2]
  c10::ScalarType dtype;
  T threshold, second_threshold;  // kCounts counts the values above each
};

template <Isa, typename T>
struct RouteKernels {
  static void forward(const RouteProblem<T>& problem, const RouteOutput<T>& output, TaskQueue& tasks);

  // Writes the bands of `grad_maps`, which is contiguous, starts as zeros and has one map for each result.
  static void backward(const RouteProblem<T>& problem, const StoredMaps& grad, T* grad_maps, TaskQueue& tasks);
};

// For whole results that share their taps, without `coefficients`.
template <Isa, typename T>
struct RouteStackKernels {
  static int64_t stack_size();

  // A band's index counts stacks. kCounts adds to int64 [bands, stack_size(), 2].
  static void forward(const RouteProblem<T>& problem, const RouteOutput<T>& output, TaskQueue& tasks);

  // Does what RouteArgmaxKernels does.
  static void label(const RouteProblem<T>& problem, int64_t* labels, TaskQueue& tasks);
};

template <Isa, typename T>
struct RouteArgmaxKernels {
  // Here a result is an image, and the maps are its classes.
  static void forward(const RouteProblem<T>& problem, int64_t* labels, TaskQueue& tasks);
};

}  // namespace mylib::cpu
