// The detections' boxes and scores are gathered from the inputs, seen as [B, rows, 4] and [B, rows, 1].
#include "mylib/multiclass_nms.h"

#include <ATen/ops/constant_pad_nd.h>
#include <torch/library.h>

#include "autograd/linear.h"

namespace mylib::autograd {
namespace {

// From [B, row_count, D] to [B, K, D]. A negative row is padding, and gives zeros.
struct RowGather {
  at::Tensor rows;
  c10::SymInt row_count;

  auto fields() { return std::tie(rows, row_count); }

  Tensors apply(const Tensors& values) const {
    const at::Tensor sources = rows.clamp_min(-1).add(1).unsqueeze(2).expand_symint({-1, -1, values[0].sym_size(2)});
    return {at::constant_pad_nd(values[0], {0, 0, 1, 0}).gather(1, sources)};
  }

  Tensors transpose(const Tensors& grads, const std::vector<bool>& = {}) const {
    return {ops::detail::multiclass_nms_backward(grads[0], rows, row_count)};
  }
};

// From the boxes and scores of all candidates to those of the detections.
struct Selection {
  at::Tensor labels, indices;
  SymInts box_sizes, score_sizes;  // [B, N] or [B, N, C]: without the four coordinates

  auto fields() { return std::tie(labels, indices, box_sizes, score_sizes); }

  Tensors apply(const Tensors& inputs) const {
    Tensors kept(2);
    if (inputs[0].defined()) kept[0] = gather(inputs[0], box_sizes);
    if (inputs[1].defined()) kept[1] = gather(inputs[1].unsqueeze(3), score_sizes).squeeze(2);
    return kept;
  }

  Tensors transpose(const Tensors& grads, const std::vector<bool>& needed) const {
    Tensors sums(2);
    if (needed[0] && grads[0].defined()) sums[0] = scatter(grads[0], box_sizes);
    if (needed[1] && grads[1].defined()) sums[1] = scatter(grads[1].unsqueeze(2), score_sizes).squeeze(3);
    return sums;
  }

  RowGather rows_in(const SymInts& sizes) const {
    if (sizes.size() == 2) return {indices, sizes[1]};
    return {indices.mul(c10::Scalar(sizes[2])).add(labels), sizes[1] * sizes[2]};
  }

  at::Tensor gather(const at::Tensor& values, const SymInts& sizes) const {
    const RowGather rows = rows_in(sizes);
    return rows.apply({values.reshape_symint({sizes[0], rows.row_count, values.sym_size(-1)})})[0];
  }

  at::Tensor scatter(const at::Tensor& grad, SymInts sizes) const {
    const at::Tensor sums = rows_in(sizes).transpose({grad})[0];
    sizes.push_back(grad.sym_size(2));
    return sums.reshape_symint(sizes);
  }
};

auto multiclass_nms(const at::Tensor& boxes, const at::Tensor& scores, double iou_threshold, double score_threshold,
                    c10::SymInt max_output) {
  auto result = below_autograd(ops::multiclass_nms, boxes, scores, iou_threshold, score_threshold, max_output);
  // Integer boxes cannot have a gradient function.
  const at::Tensor kept_boxes = boxes.is_floating_point() ? std::get<0>(result) : at::Tensor();
  const at::Tensor &kept_scores = std::get<1>(result), &labels = std::get<2>(result), &indices = std::get<3>(result);
  derive_linear("MulticlassNmsBackward", {boxes, scores}, {kept_boxes, kept_scores}, [&] {
    return Selection{labels, indices, boxes.sym_sizes().slice(0, boxes.dim() - 1).vec(), scores.sym_sizes().vec()};
  });
  return result;
}

at::Tensor multiclass_nms_backward(const at::Tensor& grad, const at::Tensor& rows, c10::SymInt row_count) {
  const at::Tensor sums = below_autograd(ops::detail::multiclass_nms_backward, grad, rows, row_count);
  derive_transposed("MulticlassNmsBackwardBackward", grad, sums, [&] { return RowGather{rows, row_count}; });
  return sums;
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, Autograd, m) {
  m.impl("multiclass_nms", TORCH_FN(multiclass_nms));
  m.impl("_multiclass_nms_backward", TORCH_FN(multiclass_nms_backward));
}

}  // namespace mylib::autograd
