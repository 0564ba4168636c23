// A call of dynamic_k_assign, and the registration that Meta, CPU and CUDA share.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string_view>
#include <tuple>

#include "common/dynamic_k.h"

namespace mylib {

struct DynamicKCall {
  at::Tensor scores, boxes, points, strides, truth, labels;
  std::optional<at::Tensor> valid;
  std::string_view rule;
  int64_t topk;
  double radius, iou_weight, class_weight;
  std::optional<at::Tensor> centres;

  // Returns the dtype of the IoUs, which is also what kernels compute in.
  at::ScalarType check() const;

  // Makes every tensor contiguous and of its kernel's type. The result points into this call.
  template <typename T>
  DynamicK<T> for_kernels();
};

// The operator's kernel, from one that takes a checked call and that dtype.
template <std::tuple<at::Tensor, at::Tensor> (*kKernel)(DynamicKCall&, at::ScalarType)>
std::tuple<at::Tensor, at::Tensor> dynamic_k_kernel(const at::Tensor& scores, const at::Tensor& boxes,
                                                    const at::Tensor& points, const at::Tensor& strides,
                                                    const at::Tensor& truth, const at::Tensor& labels,
                                                    const std::optional<at::Tensor>& valid, std::string_view rule,
                                                    int64_t topk, double radius, double iou_weight, double class_weight,
                                                    const std::optional<at::Tensor>& centres) {
  DynamicKCall call{scores, boxes, points, strides,    truth,        labels, valid,
                    rule,   topk,  radius, iou_weight, class_weight, centres};
  return kKernel(call, call.check());
}

}  // namespace mylib
