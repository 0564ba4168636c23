// Input, weight and bias are cast as conv2d's are. Offsets and mask keep their precision.
#include "mylib/deform_conv2d.h"

#include <ATen/autocast_mode.h>
#include <torch/library.h>

#include "autocast/keep_dtypes.h"

namespace mylib::autocast {
namespace {

template <c10::DeviceType device>
at::Tensor deform_conv2d(const at::Tensor& input, const at::Tensor& offset, const at::Tensor& weight,
                         const std::optional<at::Tensor>& bias, c10::SymIntArrayRef stride, c10::SymIntArrayRef padding,
                         c10::SymIntArrayRef dilation, const std::optional<at::Tensor>& mask) {
  const c10::impl::ExcludeDispatchKeyGuard guard(c10::autocast_dispatch_keyset);
  const auto cast = [](const auto& tensor) {
    return at::autocast::cached_cast(at::autocast::get_autocast_dtype(device), tensor, device);
  };
  return ops::deform_conv2d(cast(input), offset, cast(weight), cast(bias), stride, padding, dilation, mask);
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, AutocastCPU, m) {
  m.impl("deform_conv2d", TORCH_FN(deform_conv2d<c10::DeviceType::CPU>));
}

TORCH_LIBRARY_IMPL(mylib, AutocastCUDA, m) {
  m.impl("deform_conv2d", TORCH_FN(deform_conv2d<c10::DeviceType::CUDA>));
}

MYLIB_KEEP_DTYPES("_deform_conv2d_backward");

}  // namespace mylib::autocast
