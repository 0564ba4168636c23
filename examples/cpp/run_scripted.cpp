// Runs the model that save_scripted.py saved. No mylib symbol is named here: linking registers the operators.
#include <ATen/ops/ones.h>
#include <ATen/ops/tensor.h>
#include <torch/csrc/jit/serialization/import.h>

#include <iostream>

int main(int argc, char** argv) {
  if (argc != 2) {
    std::cerr << "usage: run_scripted MODEL.pt\n";
    return 2;
  }
  try {
    const at::Tensor boxes = at::tensor({0, 0, 10, 10, 1, 1, 11, 11, 20, 20, 30, 30}).view({3, 4}).to(at::kFloat);
    const at::Tensor scores = at::tensor({0.8f, 0.9f, 0.7f});
    const at::Tensor pooled = torch::jit::load(argv[1]).forward({at::ones({1, 8, 32, 32}), boxes, scores}).toTensor();
    std::cout << "pooled " << pooled.sizes() << "\nsum " << pooled.sum().item<float>() << '\n';
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
