// The checks of the operators on polygons, on symbolic sizes.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace mylib::checks {

// It keeps every pixel well within the grid that COCO draws on.
constexpr int64_t kLongestSideForPolygons = int64_t{1} << 24;

// Each edge costs a step for every column of the image that it crosses. The outline of a mask takes at most two for
// each pixel, so whatever masks one call may decode, it may also decode from their outlines.
constexpr int64_t kMostCrossedColumns = int64_t{1} << 35;

void check_decode_polygons(const at::Tensor& points, const at::Tensor& polygons, const at::Tensor& spans,
                           c10::SymIntArrayRef size);

void check_masks_to_polygons(const at::Tensor& masks, double tolerance);

}  // namespace mylib::checks
