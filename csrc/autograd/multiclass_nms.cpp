// The detections' boxes and scores are gathered from the inputs, seen as [B, rows, 4] and [B, rows, 1].
#include "mylib/multiclass_nms.h"

#include <ATen/ops/constant_pad_nd.h>
#include <torch/library.h>

#include "autograd/node.h"

namespace mylib::autograd {
namespace {

// The row of each detection in an input of `leading` sizes [B, N] or [B, N, C]. It is negative for padding.
at::Tensor rows_in(c10::SymIntArrayRef leading, const at::Tensor& labels, const at::Tensor& indices) {
  return leading.size() == 2 ? indices : indices.mul(c10::Scalar(leading[2])).add(labels);
}

c10::SymInt row_count_of(c10::SymIntArrayRef leading) {
  return leading.size() == 2 ? leading[1] : leading[1] * leading[2];
}

at::Tensor scatter(const at::Tensor& grad, c10::SymIntArrayRef leading, const Saved& saved) {
  const at::Tensor rows = rows_in(leading, saved.tensors[0], saved.tensors[1]);
  c10::SymDimVector sizes(leading.begin(), leading.end());
  sizes.push_back(grad.sym_size(2));
  return ops::detail::multiclass_nms_backward(grad, rows, row_count_of(leading)).reshape_symint(sizes);
}

// [B, K, D] from `values` [B, rows, D], with zeros for padding.
at::Tensor gather_rows(const at::Tensor& values, const at::Tensor& rows) {
  const at::Tensor sources = rows.clamp_min(-1).add(1).unsqueeze(2).expand_symint({-1, -1, values.sym_size(2)});
  return at::constant_pad_nd(values, {0, 0, 1, 0}).gather(1, sources);
}

at::Tensor gather(const at::Tensor& values, const at::Tensor& labels, const at::Tensor& indices) {
  const c10::SymIntArrayRef leading = values.sym_sizes().slice(0, values.dim() - 1);
  const at::Tensor as_rows = values.reshape_symint({leading[0], row_count_of(leading), values.sym_size(-1)});
  return gather_rows(as_rows, rows_in(leading, labels, indices));
}

Tensors backward(const Tensors& grads, const Saved& saved, const std::vector<bool>& needed) {
  const c10::SymIntArrayRef sizes = saved.sizes;
  Tensors result(2);
  if (needed[0] && grads[0].defined()) result[0] = scatter(grads[0], sizes.slice(0, saved.constants[0].toInt()), saved);
  if (needed[1] && grads[1].defined()) result[1] = scatter(grads[1].unsqueeze(2), sizes, saved).squeeze(3);
  return result;
}

auto multiclass_nms(const at::Tensor& boxes, const at::Tensor& scores, double iou_threshold, double score_threshold,
                    c10::SymInt max_output) {
  auto result = below_autograd(ops::multiclass_nms, boxes, scores, iou_threshold, score_threshold, max_output);
  const auto& [kept_boxes, kept_scores, labels, indices, counts] = result;
  if (needs_graph({boxes, scores})) {
    // Integer boxes cannot have a gradient function.
    const at::Tensor differentiable_boxes = boxes.is_floating_point() ? kept_boxes : at::Tensor();
    record("MulticlassNmsBackward", backward, {boxes, scores}, {differentiable_boxes, kept_scores},
           {{labels, indices}, scores.sym_sizes().vec(), {boxes.dim() - 1}});
  }
  if (const at::Tensor tangent = tangent_of(boxes); tangent.defined()) {
    set_tangent(kept_boxes, gather(tangent, labels, indices));
  }
  if (const at::Tensor tangent = tangent_of(scores); tangent.defined()) {
    set_tangent(kept_scores, gather(tangent.unsqueeze(3), labels, indices).squeeze(2));
  }
  return result;
}

at::Tensor multiclass_nms_backward(const at::Tensor& grad, const at::Tensor& rows, c10::SymInt row_count) {
  at::Tensor sums = below_autograd(ops::detail::multiclass_nms_backward, grad, rows, row_count);
  if (needs_graph({grad})) {
    const Backward transpose = [](const Tensors& grads, const Saved& saved, const std::vector<bool>&) {
      return Tensors{gather_rows(grads[0], saved.tensors[0])};
    };
    record("MulticlassNmsBackwardBackward", transpose, {grad}, {sums}, {{rows}});
  }
  if (const at::Tensor tangent = tangent_of(grad); tangent.defined()) {
    set_tangent(sums, ops::detail::multiclass_nms_backward(tangent, rows, row_count));
  }
  return sums;
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, Autograd, m) {
  m.impl("multiclass_nms", TORCH_FN(multiclass_nms));
  m.impl("_multiclass_nms_backward", TORCH_FN(multiclass_nms_backward));
}

}  // namespace mylib::autograd
