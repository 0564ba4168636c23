#include <torch/library.h>

#include "autocast/keep_dtypes.h"

namespace mylib::autocast {

TORCH_LIBRARY_IMPL(mylib, AutocastCPU, m) {
  m.impl("reduce_min", keep_dtypes());
  m.impl("reduce_max", keep_dtypes());
}

TORCH_LIBRARY_IMPL(mylib, AutocastCUDA, m) {
  m.impl("reduce_min", keep_dtypes());
  m.impl("reduce_max", keep_dtypes());
}

}  // namespace mylib::autocast
