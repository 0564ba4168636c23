// Turns the schemas of the RoI operators into a `roi::Call`, so that a dispatch key serves them all with two functions.
#pragma once

#include <torch/library.h>

#include "ops/roi/call.h"

namespace mylib::roi {

using Forward = at::Tensor(const Call& call, at::TensorList maps, const at::Tensor& boxes,
                           c10::SymIntArrayRef output_size);
using Backward = std::vector<at::Tensor>(const Call& call, const at::Tensor& grad, const at::Tensor& boxes,
                                         const MapLayouts& layouts);

// `forward` also serves roi_pool. Its three private operators, which work with an argmax, are registered apart.
template <Forward* forward, Backward* backward>
class Kernels {
 public:
  static void register_in(torch::Library& m) {
    m.impl("roi_align", TORCH_FN(align<Operator::kRoiAlign>));
    m.impl("_roi_align_backward", TORCH_FN(align_backward<Operator::kRoiAlign>));
    m.impl("roi_align_rotated", TORCH_FN(align<Operator::kRoiAlignRotated>));
    m.impl("_roi_align_rotated_backward", TORCH_FN(align_backward<Operator::kRoiAlignRotated>));
    m.impl("multiscale_roi_align", TORCH_FN(multiscale));
    m.impl("_multiscale_roi_align_backward", TORCH_FN(multiscale_backward));
    m.impl("ps_roi_align", TORCH_FN(ps_align));
    m.impl("_ps_roi_align_backward", TORCH_FN(ps_align_backward));
    m.impl("ps_roi_pool", TORCH_FN(pool<Operator::kPsRoiPool>));
    m.impl("_ps_roi_pool_backward", TORCH_FN(ps_pool_backward));
    m.impl("roi_pool", TORCH_FN(pool<Operator::kRoiPool>));
  }

 private:
  using Tensor = at::Tensor;
  using Sizes = c10::SymIntArrayRef;

  static Tensor backward_to_one_map(const Call& call, const Tensor& grad, const Tensor& boxes, Sizes input_size,
                                    int64_t channels_last) {
    return backward(call, grad, boxes, {input_size, channels_last})[0];
  }

  template <Operator op>
  static Tensor align(const Tensor& input, const Tensor& boxes, Sizes output_size, double scale, int64_t ratio,
                      bool aligned) {
    return forward({op, {scale}, ratio, aligned}, input, boxes, output_size);
  }

  template <Operator op>
  static Tensor align_backward(const Tensor& grad, const Tensor& boxes, Sizes input_size, bool channels_last,
                               double scale, int64_t ratio, bool aligned) {
    return backward_to_one_map({op, {scale}, ratio, aligned}, grad, boxes, input_size, channels_last);
  }

  static Tensor multiscale(at::TensorList features, const Tensor& boxes, Sizes output_size, at::ArrayRef<double> scales,
                           int64_t ratio, bool aligned, double canonical_scale, int64_t canonical_level) {
    const Call call{Operator::kMultiscaleRoiAlign, scales.vec(), ratio, aligned, canonical_scale, canonical_level};
    return forward(call, features, boxes, output_size);
  }

  static std::vector<Tensor> multiscale_backward(const Tensor& grad, const Tensor& boxes, Sizes input_size,
                                                 at::IntArrayRef channels_last, at::ArrayRef<double> scales,
                                                 int64_t ratio, bool aligned, double canonical_scale,
                                                 int64_t canonical_level) {
    const Call call{Operator::kMultiscaleRoiAlign, scales.vec(), ratio, aligned, canonical_scale, canonical_level};
    return backward(call, grad, boxes, {input_size, channels_last});
  }

  static Tensor ps_align(const Tensor& input, const Tensor& boxes, Sizes output_size, double scale, int64_t ratio) {
    return forward({Operator::kPsRoiAlign, {scale}, ratio}, input, boxes, output_size);
  }

  static Tensor ps_align_backward(const Tensor& grad, const Tensor& boxes, Sizes input_size, bool channels_last,
                                  double scale, int64_t ratio) {
    return backward_to_one_map({Operator::kPsRoiAlign, {scale}, ratio}, grad, boxes, input_size, channels_last);
  }

  template <Operator op>
  static Tensor pool(const Tensor& input, const Tensor& boxes, Sizes output_size, double scale) {
    return forward({op, {scale}}, input, boxes, output_size);
  }

  static Tensor ps_pool_backward(const Tensor& grad, const Tensor& boxes, Sizes input_size, bool channels_last,
                                 double scale) {
    return backward_to_one_map({Operator::kPsRoiPool, {scale}}, grad, boxes, input_size, channels_last);
  }
};

}  // namespace mylib::roi
