// Parsed once for all sources outside cpu/simd/. Each of them still includes what it uses.
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>
