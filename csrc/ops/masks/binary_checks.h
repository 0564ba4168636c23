// The checks of the operators on binary masks, on symbolic sizes.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <string_view>

#include "common/mask_overlap.h"

namespace mylib::checks {

void check_binary_masks(const char* op, const char* name, const at::Tensor& masks);

void check_masks_to_boxes(const at::Tensor& masks);

OverlapMode check_mask_iou(const at::Tensor& masks1, const at::Tensor& masks2, std::string_view mode);

OverlapMode check_mask_nms(const at::Tensor& masks, const at::Tensor& scores, const std::optional<at::Tensor>& idxs,
                           std::string_view mode);

// Labels and areas are int32.
constexpr int64_t kMostLabelledPixels = INT32_MAX;

void check_connected_components(const at::Tensor& masks, int64_t connectivity);

// A few bytes of run lengths can ask for any amount of memory: the limits for one mask, and for one call.
constexpr int64_t kMostPixelsOfDecodedMask = int64_t{1} << 31;
constexpr int64_t kMostDecodedPixels = int64_t{1} << 34;

// int64 [N, 2], on the device of `other`.
void check_spans(const char* name, const at::Tensor& spans, const char* other_name, const at::Tensor& other);

void check_decoded_size(const c10::SymInt& count, c10::SymIntArrayRef size);

void check_decode_rle(const at::Tensor& counts, const at::Tensor& spans, c10::SymIntArrayRef size);

}  // namespace mylib::checks
