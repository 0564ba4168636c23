// The geometry of a deformable convolution.
#pragma once

#include <cstdint>

#include "common/host_device.h"

namespace mylib::deform {

struct Axis {
  int64_t input, output, kernel, stride, padding, dilation;

  // Where the first tap of an output position lies before any offset.
  MYLIB_HOST_DEVICE int64_t origin(int64_t position) const { return position * stride - padding; }
};

struct Shape {
  int64_t images, channels, filters, groups, offset_groups;
  Axis y, x;

  MYLIB_HOST_DEVICE int64_t taps() const { return y.kernel * x.kernel; }
  MYLIB_HOST_DEVICE int64_t input_area() const { return y.input * x.input; }
  MYLIB_HOST_DEVICE int64_t output_area() const { return y.output * x.output; }
  MYLIB_HOST_DEVICE int64_t group_channels() const { return channels / groups; }
  MYLIB_HOST_DEVICE int64_t group_filters() const { return filters / groups; }
  MYLIB_HOST_DEVICE int64_t offset_group_channels() const { return channels / offset_groups; }
};

}  // namespace mylib::deform
