// Masks from small maps, with no full-size map in between.
//
// A route takes a map to `size` = (H, W). With `via` = (h, w) it is first resized to that; `crop` = (top, left, height,
// width) then cuts a part out; then it is resized to `size`. Each resize is bilinear, without align_corners.
// A threshold of std::nullopt gives the values in place of a bool mask.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "api.h"

namespace mylib::ops {

// [N, h, w] to [N, H, W], set where the value is greater than the threshold.
MYLIB_API at::Tensor resize_masks(const at::Tensor& logits, c10::SymIntArrayRef size,
                                  std::optional<double> threshold = 0.0, at::OptionalSymIntArrayRef via = std::nullopt,
                                  at::OptionalSymIntArrayRef crop = std::nullopt);

// resize_masks of coefficients [N, C] times prototypes [C, h, w], inside each of the boxes [N, 4] and clear elsewhere.
// Pixel (x, y) of the result is inside if x1 <= x < x2 and y1 <= y < y2.
MYLIB_API at::Tensor assemble_masks(const at::Tensor& prototypes, const at::Tensor& coefficients,
                                    const at::Tensor& boxes, c10::SymIntArrayRef size,
                                    std::optional<double> threshold = 0.0,
                                    at::OptionalSymIntArrayRef via = std::nullopt,
                                    at::OptionalSymIntArrayRef crop = std::nullopt);

// float32 [N]: the resized pixels above threshold + offset, over those above threshold - offset; 0 if there are none.
MYLIB_API at::Tensor mask_stability(const at::Tensor& logits, c10::SymIntArrayRef size, double threshold = 0.0,
                                    double offset = 1.0, at::OptionalSymIntArrayRef via = std::nullopt,
                                    at::OptionalSymIntArrayRef crop = std::nullopt);

// [C, h, w] or [B, C, h, w] to each resized pixel's best class, as int64 [H, W] or [B, H, W].
MYLIB_API at::Tensor resize_argmax(const at::Tensor& scores, c10::SymIntArrayRef size,
                                   at::OptionalSymIntArrayRef via = std::nullopt,
                                   at::OptionalSymIntArrayRef crop = std::nullopt);

// Stretches each of the masks [N, m, m] over its box in [N, H, W], set at or above the threshold. Aligned, each pixel's
// centre is sampled with zeros around the mask; otherwise boxes snap to pixels as in torchvision.
MYLIB_API at::Tensor paste_masks(const at::Tensor& masks, const at::Tensor& boxes, c10::SymIntArrayRef size,
                                 std::optional<double> threshold = 0.5, bool aligned = true);

// [N]: the binary cross-entropy of coefficients [N, C] times prototypes [C, h, w], as logits, against targets
// [N, h, w], summed inside each box.
MYLIB_API at::Tensor assembled_mask_loss(const at::Tensor& prototypes, const at::Tensor& coefficients,
                                         const at::Tensor& boxes, const at::Tensor& targets);

}  // namespace mylib::ops
