#include "ops/deform/checks.h"

#include "ops/base/arguments.h"

namespace mylib::deform {
namespace {

constexpr const char* kOp = "deform_conv2d";

// Positions are float32, which counts whole pixels this far.
constexpr int64_t kMaxExtent = int64_t{1} << 24;

// Each thread's tiles grow with the kernel.
constexpr int64_t kMaxTaps = int64_t{1} << 16;

void check_pair(const char* name, c10::SymIntArrayRef pair, int64_t least) {
  TORCH_CHECK_VALUE(pair.size() == 2, kOp, ": ", name, " must be one number or two, got ", pair);
  for (const c10::SymInt& value : pair) {
    MYLIB_CHECK_SIZES(value.sym_ge(least) & value.sym_le(kMaxExtent), kOp, ": ", name, " must be from ", least, " to ",
                      kMaxExtent, ", got ", pair);
  }
}

void check_like_input(const char* name, const at::Tensor& tensor, const at::Tensor& input) {
  checks::check_same_device(kOp, name, tensor, "input", input);
  TORCH_CHECK_TYPE(tensor.scalar_type() == input.scalar_type(), kOp, ": ", name, " must have input's dtype, ",
                   input.scalar_type(), ", got ", tensor.scalar_type());
}

void check_tensor_kinds(const Arguments& a) {
  checks::check_rank(kOp, "input", a.input, 4, "[N, C, H, W]");
  checks::check_rank(kOp, "offset", a.offset, 4, "[N, 2 * offset_groups * kH * kW, H', W']");
  checks::check_rank(kOp, "weight", a.weight, 4, "[out_channels, C / groups, kH, kW]");
  checks::check_floating(kOp, "input", a.input);
  checks::check_floating(kOp, "offset", a.offset);
  checks::check_same_device(kOp, "offset", a.offset, "input", a.input);
  check_like_input("weight", a.weight, a.input);
  if (a.bias.defined()) check_like_input("bias", a.bias, a.input);
  if (a.mask.defined()) {
    checks::check_floating(kOp, "mask", a.mask);
    checks::check_same_device(kOp, "mask", a.mask, "input", a.input);
  }
}

void check_groups(const Arguments& a) {
  const auto input = a.input.sym_sizes(), weight = a.weight.sym_sizes();
  for (int dim = 1; dim < 4; ++dim) {
    MYLIB_CHECK_SIZES(input[dim].sym_gt(0), kOp, ": input must have at least one channel, row and column, got ", input);
    MYLIB_CHECK_SIZES(weight[dim].sym_gt(0), kOp, ": weight must have at least one input channel, row and column, got ",
                      weight);
  }
  MYLIB_CHECK_SIZES(weight[2].sym_le(kMaxTaps) & weight[3].sym_le(kMaxTaps), kOp, ": weight must have at most ",
                    kMaxTaps, " taps, got ", weight);
  const c10::SymInt taps = weight[2] * weight[3], &channels = input[1], offset_channels = a.offset.sym_size(1);
  MYLIB_CHECK_SIZES(taps.sym_le(kMaxTaps), kOp, ": weight must have at most ", kMaxTaps, " taps, got ", weight);
  MYLIB_CHECK_SIZES((channels % weight[1]).sym_eq(0), kOp, ": weight.shape[1] must divide input's ", channels,
                    " channels, got ", weight[1]);
  const c10::SymInt groups = channels / weight[1];
  MYLIB_CHECK_SIZES((weight[0] % groups).sym_eq(0), kOp, ": weight.shape[0] must be a multiple of the ", groups,
                    " groups, got ", weight[0]);
  MYLIB_CHECK_SIZES(offset_channels.sym_gt(0) & (offset_channels % (2 * taps)).sym_eq(0), kOp,
                    ": offset.shape[1] must be a positive multiple of 2 * kH * kW = ", 2 * taps, ", got ",
                    offset_channels);
  const c10::SymInt offset_groups = offset_channels / (2 * taps);
  MYLIB_CHECK_SIZES((channels % offset_groups).sym_eq(0), kOp, ": the number of offset groups must divide input's ",
                    channels, " channels, got ", offset_groups, " from offset.shape[1] = ", offset_channels);
}

c10::SymInt output_extent(const Arguments& a, int axis) {
  const char* name = axis == 0 ? "height" : "width";
  const c10::SymInt extent = a.input.sym_size(2 + axis);
  MYLIB_CHECK_SIZES(extent.sym_le(kMaxExtent - 2 * a.padding[axis]), kOp, ": input's ", name,
                    " with padding must be at most ", kMaxExtent, ", got ", extent, " + 2 * ", a.padding[axis]);
  const c10::SymInt padded = extent + 2 * a.padding[axis];
  const c10::SymInt reach = a.dilation[axis] * (a.weight.sym_size(2 + axis) - 1) + 1;
  MYLIB_CHECK_SIZES(padded.sym_ge(reach), kOp, ": input's ", name,
                    " with padding must be at least the dilated kernel's, ", reach, ", got ", padded);
  return (padded - reach) / a.stride[axis] + 1;
}

}  // namespace

ResultSpec check_forward(const Arguments& a) {
  check_tensor_kinds(a);
  check_pair("stride", a.stride, 1);
  check_pair("padding", a.padding, 0);
  check_pair("dilation", a.dilation, 1);
  check_groups(a);
  const c10::SymInt images = a.input.sym_size(0), filters = a.weight.sym_size(0);
  const c10::SymInt height = output_extent(a, 0), width = output_extent(a, 1);
  checks::check_shape(kOp, "offset", a.offset, {images, a.offset.sym_size(1), height, width});
  if (a.mask.defined()) checks::check_shape(kOp, "mask", a.mask, {images, a.offset.sym_size(1) / 2, height, width});
  if (a.bias.defined()) checks::check_shape(kOp, "bias", a.bias, {filters});
  // The offset's sizes are equal to the computed ones, and simpler when they are symbolic.
  return {{images, filters, a.offset.sym_size(2), a.offset.sym_size(3)},
          a.input.scalar_type(),
          a.input.suggest_memory_format()};
}

std::array<ResultSpec, kOperandCount> check_backward(const at::Tensor& grad, const Arguments& a, int64_t wanted) {
  const ResultSpec output = check_forward(a);
  checks::check_shape(kOp, "grad", grad, output.sizes);
  check_like_input("grad", grad, a.input);
  const int64_t all = (1 << (a.mask.defined() ? kOperandCount : kMask)) - 1;
  TORCH_CHECK_VALUE(wanted >= 0 && wanted <= all, kOp, ": wanted must be from 0 to ", all, ", got ", wanted);

  const auto like = [](const at::Tensor& tensor, at::MemoryFormat format = at::MemoryFormat::Contiguous) {
    return ResultSpec{c10::SymDimVector(tensor.sym_sizes()), tensor.scalar_type(), format};
  };
  const ResultSpec absent{{0}, output.dtype, at::MemoryFormat::Contiguous};
  return {wants(wanted, kInput) ? like(a.input, output.format) : absent,
          wants(wanted, kOffset) ? like(a.offset) : absent, wants(wanted, kWeight) ? like(a.weight) : absent,
          wants(wanted, kBias) ? ResultSpec{{output.sizes[1]}, output.dtype, at::MemoryFormat::Contiguous} : absent,
          wants(wanted, kMask) ? like(a.mask) : absent};
}

Shape shape_of(const Arguments& a) {
  const auto axis = [&](int i) {
    return Axis{a.input.size(2 + i),      a.offset.size(2 + i),      a.weight.size(2 + i),
                a.stride[i].expect_int(), a.padding[i].expect_int(), a.dilation[i].expect_int()};
  };
  const int64_t channels = a.input.size(1), taps = a.weight.size(2) * a.weight.size(3);
  return {a.input.size(0), channels, a.weight.size(0), channels / a.weight.size(1), a.offset.size(1) / (2 * taps),
          axis(0),         axis(1)};
}

Arguments promoted(const Arguments& a) {
  const auto is_double = [](const at::Tensor& tensor) {
    return tensor.defined() && tensor.scalar_type() == at::kDouble;
  };
  if (!is_double(a.input) && !is_double(a.offset) && !is_double(a.mask)) return a;
  const auto widen = [](const at::Tensor& tensor) { return tensor.defined() ? tensor.to(at::kDouble) : tensor; };
  return {widen(a.input), widen(a.offset), widen(a.weight), widen(a.bias),
          widen(a.mask),  a.stride,        a.padding,       a.dilation};
}

}  // namespace mylib::deform
