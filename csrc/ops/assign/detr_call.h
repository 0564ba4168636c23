// Checked calls of detr_matching_cost and detr_losses, for Meta, CPU and CUDA alike.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string_view>

#include "common/detr.h"

namespace mylib {

// The tensors that both operators take.
struct DetrCall {
  DetrCall(const char* op, const at::Tensor& logits, const at::Tensor& boxes, const at::Tensor& truth,
           const at::Tensor& labels);

  // Makes the tensors contiguous and of their kernel's type. The result points into this call.
  template <typename T>
  DetrBatch<T> for_kernels() {
    make_dense();
    return {logits.size(0),
            logits.size(1),
            logits.size(2),
            logits.size(3),
            truth.size(1),
            logits.const_data_ptr(),
            boxes.const_data_ptr<T>(),
            truth.const_data_ptr<T>(),
            labels.const_data_ptr<int64_t>()};
  }

  const char* op;
  at::Tensor logits, boxes, truth, labels;
  at::ScalarType compute_type;  // also the result's

 protected:
  void check_indices(const char* name, const at::Tensor& tensor, c10::SymIntArrayRef shape) const;

 private:
  void make_dense();
};

struct DetrCostCall : DetrCall {
  DetrCostCall(const at::Tensor& logits, const at::Tensor& boxes, const at::Tensor& truth, const at::Tensor& labels,
               const std::optional<at::Tensor>& counts, std::string_view class_cost, double class_weight,
               double l1_weight, double giou_weight, double alpha, double gamma, double eps);

  DetrCostOptions options;
};

struct DetrLossCall : DetrCall {
  DetrLossCall(const at::Tensor& logits, const at::Tensor& boxes, const at::Tensor& truth, const at::Tensor& labels,
               const at::Tensor& matches, std::string_view class_loss, double alpha, double gamma, bool detach_focus,
               double background_weight, double eps);

  void check_upstream(const at::Tensor& grad) const;

  DetrLossOptions options;
};

}  // namespace mylib
