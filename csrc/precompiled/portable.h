// Parsed once for all sources outside the simd/ folders. Each of them still includes what it uses.
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>
