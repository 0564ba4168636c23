#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "api.h"

namespace mylib::ops {

// For [..., Q, T] costs, each column's row in a matching of least total cost, as int64 [..., T]. Only the first
// `counts[...]` columns take part. A column without a row gets -1.
MYLIB_API at::Tensor linear_assignment(const at::Tensor& costs, const std::optional<at::Tensor>& counts = std::nullopt);

}  // namespace mylib::ops
