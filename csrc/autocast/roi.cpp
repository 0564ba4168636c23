#include <torch/library.h>

#include "autocast/keep_dtypes.h"

namespace mylib::autocast {
namespace {

void register_roi_rules(torch::Library& m) {
  for (const char* name :
       {"roi_align", "roi_align_rotated", "multiscale_roi_align", "ps_roi_align", "ps_roi_pool", "roi_pool"}) {
    m.impl(name, keep_dtypes());
  }
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, AutocastCPU, m) {
  register_roi_rules(m);
}
TORCH_LIBRARY_IMPL(mylib, AutocastCUDA, m) {
  register_roi_rules(m);
}

}  // namespace mylib::autocast
