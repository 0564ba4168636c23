#include "cuda/nms/soft_nms.h"

#include <torch/library.h>

#include "cuda/base/host.h"
#include "ops/nms/arguments.h"
#include "ops/nms/checks.h"

namespace mylib::cuda {
namespace {

std::tuple<at::Tensor, at::Tensor> soft_nms(const at::Tensor& boxes, const at::Tensor& scores, double iou_threshold,
                                            double sigma, double score_threshold, std::string_view method,
                                            const std::optional<at::Tensor>& idxs, std::optional<int64_t> max_output) {
  checks::check_soft_nms(boxes, scores, sigma, method, idxs, max_output);
  const DeviceGuard guard(boxes);
  const int64_t count = boxes.size(0), limit = output_limit(max_output, count);
  const at::Tensor indices = boxes.new_empty({limit}, at::kLong), lowered = boxes.new_empty({limit}, at::kDouble);
  if (limit == 0) return {indices, lowered.to(scores.scalar_type())};
  const at::Tensor rows = in_compute_type(boxes), labels = class_labels(idxs), taken = indices.new_empty({1});
  const at::Tensor current = lowered.new_empty({count}).copy_(scores);
  const SoftNmsBuffers buffers{count,
                               limit,
                               labels_or_null(labels),
                               current.mutable_data_ptr<double>(),
                               indices.mutable_data_ptr<int64_t>(),
                               lowered.mutable_data_ptr<double>(),
                               taken.mutable_data_ptr<int64_t>()};
  const auto run = [&](auto zero) {
    using T = decltype(zero);
    const SoftDecay<T> decay(method == "gaussian", iou_threshold, sigma,
                             score_threshold_as(scores.scalar_type(), score_threshold));
    launch_soft_nms(guard.stream(), static_cast<const Box<T>*>(rows.const_data_ptr()), decay, buffers);
  };
  rows.scalar_type() == at::kDouble ? run(double{}) : run(float{});
  const int64_t size = guard.read_back(buffers.taken);
  return {indices.resize_({size}), lowered.resize_({size}).to(scores.scalar_type())};
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, CUDA, m) {
  m.impl("soft_nms", TORCH_FN(soft_nms));
}

}  // namespace mylib::cuda
