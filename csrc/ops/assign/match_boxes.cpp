#include "mylib/match_boxes.h"

#include <torch/library.h>

#include "ops/assign/checks.h"
#include "ops/base/arguments.h"
#include "ops/base/dispatch.h"

namespace mylib {

at::ScalarType checks::check_match_boxes(const at::Tensor& truth, const at::Tensor& anchors, double high_threshold,
                                         double low_threshold) {
  constexpr const char* op = "match_boxes";
  check_rank(op, "truth", truth, 2, "[G, 4]");
  check_rank(op, "anchors", anchors, 2, "[A, 4]");
  check_shape(op, "truth", truth, {truth.sym_size(0), 4});
  check_shape(op, "anchors", anchors, {anchors.sym_size(0), 4});
  check_coordinates(op, "truth", truth);
  check_coordinates(op, "anchors", anchors);
  check_same_device(op, "anchors", anchors, "truth", truth);
  TORCH_CHECK_VALUE(low_threshold <= high_threshold, op, ": low_threshold must be at most high_threshold, got ",
                    low_threshold, " and ", high_threshold);
  return truth.scalar_type() == at::kDouble || anchors.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
}

namespace ops {

std::tuple<at::Tensor, at::Tensor> match_boxes(const at::Tensor& truth, const at::Tensor& anchors,
                                               double high_threshold, double low_threshold, bool allow_low_quality) {
  static const auto op = find_operator<decltype(match_boxes)>("mylib::match_boxes");
  return op.call(truth, anchors, high_threshold, low_threshold, allow_low_quality);
}

namespace {

std::tuple<at::Tensor, at::Tensor> match_boxes_meta(const at::Tensor& truth, const at::Tensor& anchors,
                                                    double high_threshold, double low_threshold, bool) {
  const at::ScalarType dtype = checks::check_match_boxes(truth, anchors, high_threshold, low_threshold);
  const c10::SymInt count = anchors.sym_size(0);
  return {anchors.new_empty_symint({count}, at::kLong), anchors.new_empty_symint({count}, dtype)};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mylib, m) {
  m.def(
      "match_boxes(Tensor truth, Tensor anchors, float high_threshold, float low_threshold, "
      "bool allow_low_quality=False) -> (Tensor, Tensor)",
      {at::Tag::pt2_compliant_tag});
}

TORCH_LIBRARY_IMPL(mylib, Meta, m) {
  m.impl("match_boxes", TORCH_FN(match_boxes_meta));
}

}  // namespace ops
}  // namespace mylib
