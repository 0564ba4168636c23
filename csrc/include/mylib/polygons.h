// COCO's polygons, to and from binary masks. Neither function has a gradient.
//
// Three tensors hold the polygons of N masks. `points` is [P, 2], as (x, y). `polygons` is int64 [K, 2]: the points of
// polygon k are points[polygons[k][0]] up to points[polygons[k][1]]. `spans` is int64 [N, 2], and says in the same way
// which polygons each mask has.
#pragma once

#include <ATen/core/Tensor.h>

#include <tuple>

#include "api.h"

namespace mylib::ops {

// bool [N, H, W] for `size` = {H, W}: the union of each mask's polygons, with the pixels that pycocotools gives.
MYLIB_API at::Tensor decode_polygons(const at::Tensor& points, const at::Tensor& polygons, const at::Tensor& spans,
                                     c10::SymIntArrayRef size);

// int64 (points, polygons, spans): a polygon along the pixels' edges for each component of the [N, H, W] masks. Corners
// are dropped while the outline moves by no more than `tolerance` pixels.
MYLIB_API std::tuple<at::Tensor, at::Tensor, at::Tensor> masks_to_polygons(const at::Tensor& masks,
                                                                           double tolerance = 0.0);

}  // namespace mylib::ops
