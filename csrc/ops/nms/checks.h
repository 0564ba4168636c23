// Argument checks of the NMS family. A result whose length depends on data needs a shape rule in Python, which reaches
// these through the operators named _check_....
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <string_view>

#include "common/box_iou.h"

namespace mylib {

enum class NmsMetric { kIou, kRotatedIou, kProbIou };

// For the operators that take both upright and rotated boxes.
inline bool are_rotated(const at::Tensor& boxes) {
  return boxes.dim() == 2 && boxes.sym_size(1) == 5;
}

}  // namespace mylib

namespace mylib::checks {

// Kernels number their candidates in 32 bits.
constexpr int64_t kMostNmsCandidates = UINT32_MAX;

// For operators that select from one list of boxes, each of `columns` values.
OverlapMode check_nms(const char* op, const at::Tensor& boxes, int64_t columns, const at::Tensor& scores,
                      const std::optional<at::Tensor>& idxs, const std::optional<c10::SymInt>& max_output,
                      std::string_view mode = "iou");

OverlapMode check_nms_groups(const at::Tensor& boxes, const at::Tensor& scores, const std::optional<at::Tensor>& idxs,
                             std::string_view mode);

void check_fuse_boxes(const at::Tensor& boxes, const at::Tensor& scores, const std::optional<at::Tensor>& idxs,
                      int64_t models);

NmsMetric check_fast_nms(const at::Tensor& boxes, const at::Tensor& scores, const std::optional<at::Tensor>& idxs,
                         const std::optional<c10::SymInt>& max_output, std::string_view metric);

void check_soft_nms(const at::Tensor& boxes, const at::Tensor& scores, double sigma, std::string_view method,
                    const std::optional<at::Tensor>& idxs, const std::optional<c10::SymInt>& max_output);

// multiclass_nms pads its results to `max_output`, so that alone sets their size.
constexpr int64_t kMostPaddedOutputs = 1 << 24;

void check_multiclass_nms(const at::Tensor& boxes, const at::Tensor& scores, const c10::SymInt& max_output);

}  // namespace mylib::checks
