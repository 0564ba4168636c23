// Argument checks of the NMS family. A result whose length depends on data needs a shape rule in Python, which reaches
// these through the operators _check_nms and _check_soft_nms.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <string_view>

namespace mylib {

enum class NmsMetric { kIou, kRotatedIou, kProbIou };

}  // namespace mylib

namespace mylib::checks {

// Kernels number their candidates in 32 bits.
constexpr int64_t kMostNmsCandidates = UINT32_MAX;

// For operators that select from one list of boxes, each of `columns` values.
void check_nms(const char* op, const at::Tensor& boxes, int64_t columns, const at::Tensor& scores,
               const std::optional<at::Tensor>& idxs, const std::optional<c10::SymInt>& max_output);

NmsMetric check_fast_nms(const at::Tensor& boxes, const at::Tensor& scores, const std::optional<at::Tensor>& idxs,
                         const std::optional<c10::SymInt>& max_output, std::string_view metric);

void check_soft_nms(const at::Tensor& boxes, const at::Tensor& scores, double sigma, std::string_view method,
                    const std::optional<at::Tensor>& idxs, const std::optional<c10::SymInt>& max_output);

// multiclass_nms pads its results to `max_output`, so that alone sets their size.
constexpr int64_t kMostPaddedOutputs = 1 << 24;

void check_multiclass_nms(const at::Tensor& boxes, const at::Tensor& scores, const c10::SymInt& max_output);

}  // namespace mylib::checks
