// The shapes of the RoI operators' results, for meta and fake tensors.
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include "ops/roi/checks.h"
#include "ops/roi/kernels.h"

namespace mylib::roi {
namespace {

at::Tensor forward(const Call& call, at::TensorList maps, const at::Tensor& boxes, c10::SymIntArrayRef output_size) {
  const auto shape = check_forward(call, maps, boxes, output_size);
  return at::empty_symint(shape, maps[0].options());
}

std::vector<at::Tensor> backward(const Call& call, const at::Tensor& grad, const at::Tensor& boxes,
                                 const MapLayouts& layouts) {
  check_backward(call, grad, boxes, layouts);
  std::vector<at::Tensor> grads;
  for (size_t map = 0; map < call.scales.size(); ++map) {
    grads.push_back(at::empty_symint(layouts.sizes_of(map), grad.options(), layouts.format_of(map)));
  }
  return grads;
}

std::tuple<at::Tensor, at::Tensor> pool_with_argmax(const at::Tensor& input, const at::Tensor& boxes,
                                                    c10::SymIntArrayRef output_size, double scale) {
  const at::Tensor output = forward({Operator::kRoiPool, {scale}}, input, boxes, output_size);
  return {output, at::empty_symint(output.sym_sizes(), input.options().dtype(at::kInt))};
}

at::Tensor scatter(const at::Tensor& grad, const at::Tensor& boxes, c10::SymIntArrayRef input_size, bool channels_last,
                   const at::Tensor& argmax) {
  const int64_t flag = channels_last;
  const MapLayouts layout{input_size, flag};
  check_scatter(grad, boxes, argmax, layout);
  return at::empty_symint(input_size, grad.options(), layout.format_of(0));
}

at::Tensor gather(const at::Tensor& input, const at::Tensor& boxes, const at::Tensor& argmax) {
  check_gather(input, boxes, argmax);
  return at::empty_symint(argmax.sym_sizes(), input.options());
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, Meta, m) {
  Kernels<forward, backward>::register_in(m);
  m.impl("_roi_pool_with_argmax", TORCH_FN(pool_with_argmax));
  m.impl("_roi_pool_backward", TORCH_FN(scatter));
  m.impl("_roi_pool_gather", TORCH_FN(gather));
}

}  // namespace mylib::roi
