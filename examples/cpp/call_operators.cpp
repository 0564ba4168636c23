// Calls nms and roi_align, and runs a backward pass, with no Python in the process.
#include <ATen/ops/ones.h>
#include <ATen/ops/tensor.h>
#include <mylib/nms.h>
#include <mylib/roi_align.h>

#include <iostream>

int main() {
  // Each row is an image index and a box. The first two overlap.
  const at::Tensor rois = at::tensor({0, 0, 0, 10, 10, 0, 1, 1, 11, 11, 0, 20, 20, 30, 30}).view({3, 5}).to(at::kFloat);
  const at::Tensor kept = mylib::ops::nms(rois.slice(1, 1), at::tensor({0.8f, 0.9f, 0.7f}), 0.5);

  const at::Tensor features = at::ones({1, 8, 32, 32}).requires_grad_();
  const at::Tensor pooled = mylib::ops::roi_align(features, rois.index_select(0, kept), {7, 7});
  pooled.sum().backward();

  std::cout << "kept " << at::IntArrayRef(kept.const_data_ptr<int64_t>(), kept.numel()) << "\npooled " << pooled.sizes()
            << "\ngradient sum " << features.grad().sum().item<float>() << '\n';
}
