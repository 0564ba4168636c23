// All that mylib asks of torch's CUDA runtime. Operators reach it through DeviceGuard.
#pragma once

#include <cstddef>

#include "cuda/base/types.h"

namespace mylib::cuda::detail {

Stream current_stream();
void copy_to_host(void* target, const void* on_device, size_t bytes);

}  // namespace mylib::cuda::detail
