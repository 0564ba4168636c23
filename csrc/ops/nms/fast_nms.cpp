#include "mylib/fast_nms.h"

#include <torch/library.h>

#include "ops/base/dispatch.h"
#include "ops/nms/checks.h"

namespace mylib {

NmsMetric checks::check_fast_nms(const at::Tensor& boxes, const at::Tensor& scores,
                                 const std::optional<at::Tensor>& idxs, const std::optional<c10::SymInt>& max_output,
                                 std::string_view metric) {
  TORCH_CHECK_VALUE(metric == "iou" || metric == "probiou", "fast_nms: metric must be 'iou' or 'probiou', got '",
                    metric, "'");
  const bool rotated = metric == "probiou" || are_rotated(boxes);
  check_nms("fast_nms", boxes, rotated ? 5 : 4, scores, idxs, max_output);
  return metric == "probiou" ? NmsMetric::kProbIou : rotated ? NmsMetric::kRotatedIou : NmsMetric::kIou;
}

namespace ops {

at::Tensor fast_nms(const at::Tensor& boxes, const at::Tensor& scores, double iou_threshold,
                    const std::optional<at::Tensor>& idxs, std::optional<c10::SymInt> max_output,
                    std::string_view metric) {
  static const auto op = find_operator<decltype(fast_nms)>("mylib::fast_nms");
  return op.call(boxes, scores, iou_threshold, idxs, std::move(max_output), metric);
}

namespace {

void check_for_shape_rule(const at::Tensor& boxes, const at::Tensor& scores, const std::optional<at::Tensor>& idxs,
                          std::optional<c10::SymInt> max_output, std::string_view metric) {
  checks::check_fast_nms(boxes, scores, idxs, max_output, metric);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mylib, m) {
  m.def(
      "fast_nms(Tensor boxes, Tensor scores, float iou_threshold, Tensor? idxs=None, SymInt? max_output=None, "
      "str metric='iou') -> Tensor",
      {at::Tag::dynamic_output_shape, at::Tag::pt2_compliant_tag});
  m.def("_check_fast_nms(Tensor boxes, Tensor scores, Tensor? idxs, SymInt? max_output, str metric) -> ()",
        check_for_shape_rule);
}

}  // namespace ops
}  // namespace mylib
