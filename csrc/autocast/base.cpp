#include <torch/library.h>

#include "autocast/keep_dtypes.h"

namespace mylib::autocast {

TORCH_LIBRARY_IMPL(mylib, AutocastCPU, m) {
  m.impl("new_empty_tensor", keep_dtypes());
}

TORCH_LIBRARY_IMPL(mylib, AutocastCUDA, m) {
  m.impl("new_empty_tensor", keep_dtypes());
}

}  // namespace mylib::autocast
