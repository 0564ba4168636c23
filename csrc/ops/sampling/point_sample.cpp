#include "mylib/point_sample.h"

#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <array>
#include <vector>

#include "ops/base/arguments.h"
#include "ops/base/dispatch.h"
#include "ops/sampling/point_checks.h"

namespace mylib::checks {

constexpr const char* kOp = "point_sample";

c10::SymDimVector point_sample(const at::Tensor& input, const at::Tensor& points) {
  check_rank(kOp, "input", input, 4, "[N, C, H, W]");
  check_rank(kOp, "points", points, 3, "[N, P, 2]");
  check_shape(kOp, "points", points, {input.sym_size(0), points.sym_size(1), 2});
  check_floating(kOp, "input", input);
  check_floating(kOp, "points", points);
  check_same_device(kOp, "points", points, "input", input);
  MYLIB_CHECK_SIZES(input.sym_size(2).sym_gt(0) & input.sym_size(3).sym_gt(0), kOp,
                    ": input must have a positive height and width, got shape ", input.sym_sizes());
  const auto height = input.sym_size(2).maybe_as_int(), width = input.sym_size(3).maybe_as_int();
  TORCH_CHECK_VALUE(!height || !width || *height <= kMaxPointSamplePixels / *width, kOp, ": input must have at most ",
                    kMaxPointSamplePixels, " pixels in a map, got shape ", input.sym_sizes());
  return {input.sym_size(0), input.sym_size(1), points.sym_size(1)};
}

void point_sample_backward(const at::Tensor& grad, const at::Tensor& input, const at::Tensor& points) {
  check_shape(kOp, "grad", grad, point_sample(input, points));
  check_same_device(kOp, "grad", grad, "input", input);
  TORCH_CHECK_TYPE(grad.scalar_type() == input.scalar_type(), kOp, ": grad must be ", input.scalar_type(),
                   ", as input is, got ", grad.scalar_type());
}

}  // namespace mylib::checks

namespace mylib::ops {

at::Tensor point_sample(const at::Tensor& input, const at::Tensor& points) {
  static const auto op = find_operator<decltype(point_sample)>("mylib::point_sample");
  return op.call(input, points);
}

namespace {

at::Tensor forward_meta(const at::Tensor& input, const at::Tensor& points) {
  return at::empty_symint(checks::point_sample(input, points), input.options());
}

std::vector<at::Tensor> backward_meta(const at::Tensor& grad, const at::Tensor& input, const at::Tensor& points,
                                      std::array<bool, 2> needed) {
  checks::point_sample_backward(grad, input, points);
  std::vector<at::Tensor> gradients;
  if (needed[0]) gradients.push_back(at::empty_symint(input.sym_sizes(), input.options()));
  if (needed[1]) gradients.push_back(at::empty_symint(points.sym_sizes(), points.options()));
  return gradients;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mylib, m) {
  m.def("point_sample(Tensor input, Tensor points) -> Tensor", {at::Tag::pt2_compliant_tag});
  m.def("_point_sample_backward(Tensor grad, Tensor input, Tensor points, bool[2] needed) -> Tensor[]",
        {at::Tag::pt2_compliant_tag});
}

TORCH_LIBRARY_IMPL(mylib, Meta, m) {
  m.impl("point_sample", TORCH_FN(forward_meta));
  m.impl("_point_sample_backward", TORCH_FN(backward_meta));
}

}  // namespace mylib::ops
