#include "mylib/soft_nms.h"

#include <torch/library.h>

#include "ops/base/dispatch.h"
#include "ops/nms/checks.h"

namespace mylib {

void checks::check_soft_nms(const at::Tensor& boxes, const at::Tensor& scores, double sigma, std::string_view method,
                            const std::optional<at::Tensor>& idxs, const std::optional<c10::SymInt>& max_output) {
  check_nms("soft_nms", boxes, 4, scores, idxs, max_output);
  TORCH_CHECK_VALUE(method == "linear" || method == "gaussian",
                    "soft_nms: method must be 'linear' or 'gaussian', got '", method, "'");
  TORCH_CHECK_VALUE(method == "linear" || sigma > 0, "soft_nms: sigma must be positive, got ", sigma);
}

namespace ops {

std::tuple<at::Tensor, at::Tensor> soft_nms(const at::Tensor& boxes, const at::Tensor& scores, double iou_threshold,
                                            double sigma, double score_threshold, std::string_view method,
                                            const std::optional<at::Tensor>& idxs,
                                            std::optional<c10::SymInt> max_output) {
  static const auto op = find_operator<decltype(soft_nms)>("mylib::soft_nms");
  return op.call(boxes, scores, iou_threshold, sigma, score_threshold, method, idxs, std::move(max_output));
}

namespace {

// The shape rule is in Python, as that of nms is.
void check_for_shape_rule(const at::Tensor& boxes, const at::Tensor& scores, double sigma, std::string_view method,
                          const std::optional<at::Tensor>& idxs, std::optional<c10::SymInt> max_output) {
  checks::check_soft_nms(boxes, scores, sigma, method, idxs, max_output);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mylib, m) {
  m.def(
      "soft_nms(Tensor boxes, Tensor scores, float iou_threshold=0.3, float sigma=0.5, float score_threshold=0.001, "
      "str method='linear', Tensor? idxs=None, SymInt? max_output=None) -> (Tensor, Tensor)",
      {at::Tag::dynamic_output_shape, at::Tag::pt2_compliant_tag});
  m.def("_check_soft_nms(Tensor boxes, Tensor scores, float sigma, str method, Tensor? idxs, SymInt? max_output) -> ()",
        check_for_shape_rule);
}

}  // namespace ops
}  // namespace mylib
