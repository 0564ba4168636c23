// Operators on [N, H, W] binary masks: bool, or of any other dtype with non-zero as set. None has a gradient.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string_view>
#include <tuple>

#include "api.h"

namespace mylib::ops {

// float32 [N, 4]: the least and greatest x and y of each mask's pixels, as (x1, y1, x2, y2). Zeros for an empty mask.
MYLIB_API at::Tensor masks_to_boxes(const at::Tensor& masks);

// float32 [N, M]: the pixels that two masks share, over their union ("iou"), the first's area ("iof") or the smaller
// area ("ios").
MYLIB_API at::Tensor mask_iou(const at::Tensor& masks1, const at::Tensor& masks2, std::string_view mode = "iou");

// Indices of the masks that no better kept mask of their class overlaps by more than `iou_threshold`, best first.
MYLIB_API at::Tensor mask_nms(const at::Tensor& masks, const at::Tensor& scores, double iou_threshold,
                              const std::optional<at::Tensor>& idxs = std::nullopt, std::string_view mode = "iou");

// int32 (labels, areas), each [N, H, W]: the number of each pixel's component, from 1, and its area. 0 where clear.
MYLIB_API std::tuple<at::Tensor, at::Tensor> connected_components(const at::Tensor& masks, int64_t connectivity = 8);

// COCO's run lengths as (counts, spans): those of mask i are counts[spans[i][0]] up to counts[spans[i][1]]. `counts`
// holds the characters of COCO's compressed form as uint8, or else the lengths themselves as int64.
MYLIB_API std::tuple<at::Tensor, at::Tensor> encode_rle(const at::Tensor& masks, bool compressed = true);

// The inverse: bool [N, H, W] for `size` = {H, W}.
MYLIB_API at::Tensor decode_rle(const at::Tensor& counts, const at::Tensor& spans, c10::SymIntArrayRef size);

}  // namespace mylib::ops
