// The arguments of the NMS operators in the form that kernels read, on any device.
#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <cmath>
#include <optional>
#include <tuple>

namespace mylib {

// Contiguous float64 if it is float64, otherwise contiguous float32.
inline at::Tensor in_compute_type(const at::Tensor& tensor) {
  const bool ready = tensor.scalar_type() == at::kFloat || tensor.scalar_type() == at::kDouble;
  return (ready ? tensor : tensor.to(at::kFloat)).contiguous();
}

// Contiguous int64 values that are equal where `idxs` are, with NaN as one more class. Undefined without `idxs`.
inline at::Tensor class_labels(const std::optional<at::Tensor>& idxs) {
  if (!idxs || !idxs->defined()) return {};
  if (idxs->scalar_type() == at::kLong) return idxs->contiguous();
  if (!idxs->is_floating_point()) return idxs->to(at::kLong).contiguous();
  const at::Tensor wide = idxs->detach().to(at::kDouble);
  return wide.add(0.0).masked_fill_(wide.isnan(), NAN).contiguous().view(at::kLong);  // -0 + 0 is +0
}

inline const int64_t* labels_or_null(const at::Tensor& labels) {
  return labels.defined() ? labels.const_data_ptr<int64_t>() : nullptr;
}

inline int64_t output_limit(std::optional<int64_t> max_output, int64_t count) {
  return std::min(max_output.value_or(count), count);
}

// Rounded to the scores' dtype, as in `scores > threshold`.
inline double score_threshold_as(at::ScalarType dtype, double threshold) {
  if (dtype == at::kDouble) return threshold;
  const float single = static_cast<float>(threshold);
  if (dtype == at::kHalf) return static_cast<float>(c10::Half(single));
  return dtype == at::kBFloat16 ? static_cast<float>(c10::BFloat16(single)) : single;
}

// The uninitialised results of multiclass_nms.
struct Detections {
  Detections(const at::Tensor& all_boxes, const at::Tensor& all_scores, const c10::SymInt& max_output)
      : boxes(all_boxes.new_empty_symint({all_boxes.sym_size(0), max_output, 4})),
        scores(all_scores.new_empty_symint({all_boxes.sym_size(0), max_output})),
        labels(scores.new_empty_symint(scores.sym_sizes(), at::kLong)),
        indices(scores.new_empty_symint(scores.sym_sizes(), at::kLong)),
        counts(scores.new_empty_symint({all_boxes.sym_size(0)}, at::kLong)) {}

  auto as_tuple() const { return std::make_tuple(boxes, scores, labels, indices, counts); }

  at::Tensor boxes, scores, labels, indices, counts;
};

}  // namespace mylib
