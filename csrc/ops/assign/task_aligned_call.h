// A checked call of task_aligned_assign, for Meta, CPU and CUDA alike.
#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <optional>

#include "common/task_aligned.h"

namespace mylib {

struct TaskAlignedCall {
  at::Tensor scores, boxes, points, truth, labels;
  std::optional<at::Tensor> valid;
  int64_t topk;
  double alpha, beta, min_side;
  std::optional<int64_t> final_topk;
  double eps;
  std::optional<double> small_side;
  bool ties_as_topk;

  // Returns the dtype of the weights, which is also what kernels compute in.
  at::ScalarType check() const;

  // Makes every tensor but the scores contiguous and of its kernel's type. The result points into this call.
  template <typename T>
  TaskAligned<T> for_kernels() {
    for (at::Tensor* tensor : {&boxes, &points, &truth}) {
      *tensor = tensor->to(c10::CppTypeToScalarType<T>::value).contiguous();
    }
    labels = labels.to(at::kLong).contiguous();
    if (valid) valid = valid->contiguous();
    TaskAligned<T> p{};
    p.images = scores.size(0), p.anchors = scores.size(1), p.classes = scores.size(2);
    p.objects = truth.size(1), p.columns = truth.size(2);
    std::copy_n(scores.strides().begin(), 3, p.score_strides);
    p.boxes = boxes.const_data_ptr<T>(), p.points = points.const_data_ptr<T>(), p.truth = truth.const_data_ptr<T>();
    p.labels = labels.const_data_ptr<int64_t>();
    p.valid = valid ? valid->const_data_ptr<bool>() : nullptr;
    p.topk = std::min(topk, p.anchors), p.final_topk = std::min(final_topk.value_or(p.anchors), p.anchors);
    p.alpha = static_cast<T>(alpha), p.beta = static_cast<T>(beta);
    p.min_side = static_cast<T>(min_side), p.eps = static_cast<T>(eps);
    p.small_side = static_cast<T>(std::min(small_side.value_or(min_side), min_side));
    return p;
  }
};

}  // namespace mylib
