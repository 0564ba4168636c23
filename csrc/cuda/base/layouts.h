// Floating [N, C, H, W] tensors to and from channels-last. Few channels would not fill a tile of the transposing
// kernel, so those are left to ATen.
#pragma once

#include <ATen/ops/empty.h>

#include "cuda/base/host.h"
#include "cuda/base/transpose.h"

namespace mylib::cuda {

inline at::Tensor to_channels_last(Stream stream, const at::Tensor& map) {
  constexpr auto kFormat = at::MemoryFormat::ChannelsLast;
  if (map.is_contiguous(kFormat) || !map.is_contiguous() || map.size(1) < kWarpSize) return map.contiguous(kFormat);
  at::Tensor copy = at::empty(map.sizes(), map.options(), kFormat);
  transpose(stream, {map.const_data_ptr(), copy.mutable_data_ptr(), dtype_of(map), /*from_sums=*/false, map.size(0),
                     map.size(1), map.size(2) * map.size(3)});
  return copy;
}

// `source` is channels-last, and `target` is that or contiguous.
inline void copy_from_channels_last(Stream stream, const at::Tensor& source, const at::Tensor& target) {
  const bool from_sums = source.dtype() != target.dtype();
  if (target.is_contiguous(at::MemoryFormat::ChannelsLast) || target.size(1) < kWarpSize ||
      (from_sums && source.scalar_type() != accumulation_type(target))) {
    target.copy_(source);
    return;
  }
  transpose(stream, {source.const_data_ptr(), target.mutable_data_ptr(), dtype_of(target), from_sums, source.size(0),
                     source.size(2) * source.size(3), source.size(1)});
}

}  // namespace mylib::cuda
