#include "cuda/deform/deform_conv2d.h"

#include <ATen/ops/baddbmm.h>
#include <ATen/ops/bmm.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <algorithm>
#include <vector>

#include "cuda/base/host.h"
#include "ops/deform/checks.h"

namespace mylib::cuda {
namespace {

using deform::Arguments;
using deform::Gradients;
using deform::Shape;

constexpr int64_t kWorkspacePerMultiprocessor = 1 << 20;
constexpr int64_t kSortBytesPerSample = 4 * 48;  // places, weights, and what sorting them takes
constexpr int64_t kMaxBlasPitch = INT32_MAX;
constexpr int64_t kMaxPixelColumns = int64_t{1} << 30;

// Slabs of about equal size, as few as fit the workspace.
std::vector<DeformSlab> cut_into_slabs(const Shape& shape, Stream stream, int64_t pixel_bytes) {
  const int64_t workspace = std::min(stream.multiprocessors, 1024) * kWorkspacePerMultiprocessor;
  const int64_t most = std::max<int64_t>(1, workspace / pixel_bytes), area = shape.output_area();
  const auto even_share = [](int64_t total, int64_t limit) { return ceil_div(total, ceil_div(total, limit)); };
  const int64_t images = even_share(shape.images, std::max<int64_t>(1, most / area));
  // Tensor cores want each part of an image to start on 16 bytes.
  const int64_t pixels =
      area <= most || most < 8 ? std::min(area, most) : round_up<int64_t>(even_share(area, most / 8 * 8), 8);
  std::vector<DeformSlab> slabs;
  for (int64_t image = 0; image < shape.images; image += images) {
    for (int64_t pixel = 0; pixel < area; pixel += pixels) {
      slabs.push_back({image, std::min(images, shape.images - image), pixel, std::min(pixels, area - pixel)});
    }
  }
  return slabs;
}

// A slab of an [image, filter, pixel] tensor.
at::Tensor part_of(const at::Tensor& planes, const DeformSlab& slab) {
  return planes.narrow(0, slab.first_image, slab.images).narrow(2, slab.first_pixel, slab.image_pixels);
}

// The first `pixels` rows of a contiguous matrix as [group, pixel, column of the group].
at::Tensor by_group(const at::Tensor& rows, int64_t pixels, int64_t groups) {
  return rows.narrow(0, 0, pixels).view({pixels, groups, -1}).transpose(0, 1);
}

// [group, filter, tap and channel].
at::Tensor weight_matrices(const at::Tensor& weight, const Shape& shape, at::ScalarType dtype) {
  const at::Tensor dense =
      weight.permute({0, 2, 3, 1}).to(dtype, false, false, at::MemoryFormat::Contiguous).contiguous();
  return dense.view({shape.groups, shape.group_filters(), -1});
}

// The operands in the layouts and dtypes that the kernels read.
class Operands {
 public:
  Operands(const Arguments& arguments, bool reads_input)
      : shape(deform::shape_of(arguments)), dtype_(dtype_of(arguments.input)) {
    TORCH_CHECK_VALUE(shape.channels <= kMaxPixelColumns / shape.taps(),
                      "deform_conv2d: on CUDA, input's channels times weight's taps must be at most ", kMaxPixelColumns,
                      ", got ", shape.channels, " * ", shape.taps());
    const at::ScalarType wide = accumulation_type(arguments.input);
    if (reads_input) input_ = arguments.input.contiguous(at::MemoryFormat::ChannelsLast);
    offset_ = arguments.offset.to(wide).flatten(2);
    if (arguments.mask.defined()) mask_ = arguments.mask.to(wide).flatten(2);
  }

  DeformSamples samples(const DeformSlab& slab) const {
    return {shape, slab, dtype_, input_.defined() ? input_.const_data_ptr() : nullptr, planes(offset_), planes(mask_)};
  }

  const Shape shape;

 private:
  static DeformPlanes planes(const at::Tensor& tensor) {
    if (!tensor.defined()) return {};
    return {tensor.const_data_ptr(), tensor.stride(0), tensor.stride(1), tensor.stride(2)};
  }

  Dtype dtype_;
  at::Tensor input_, offset_, mask_;
};

void* data_or_null(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.mutable_data_ptr() : nullptr;
}

void convolve(Stream stream, const Arguments& arguments, const at::Tensor& output) {
  const Operands operands(arguments, /*reads_input=*/true);
  const Shape& shape = operands.shape;
  const int64_t depth = shape.channels * shape.taps();
  const auto slabs = cut_into_slabs(shape, stream, (depth + shape.filters) * output.element_size());
  const at::Tensor weight = weight_matrices(arguments.weight, shape, output.scalar_type());
  const at::Tensor workspace = at::empty({slabs[0].pixels(), depth}, output.options());
  const at::Tensor planes = output.view({shape.images, shape.filters, -1});

  for (const DeformSlab& slab : slabs) {
    launch_deform_sample(stream, operands.samples(slab), workspace.mutable_data_ptr());
    // The product goes straight to the output, unless that would take a separate matrix for each image.
    const at::Tensor part = part_of(planes, slab).transpose(0, 1);
    const bool direct = !output.is_contiguous() || (slab.images == 1 && shape.output_area() <= kMaxBlasPitch);
    const at::Tensor target = direct ? part : at::empty(part.sizes(), output.options());
    at::Tensor product = target.view({shape.groups, shape.group_filters(), slab.pixels()});
    const at::Tensor columns = by_group(workspace, slab.pixels(), shape.groups).transpose(1, 2);
    if (arguments.bias.defined()) {
      at::baddbmm_out(product, arguments.bias.reshape({shape.groups, -1, 1}), weight, columns);
    } else {
      at::bmm_out(product, weight, columns);
    }
    if (!direct) part.copy_(target);
  }
}

void scatter_in_order(Stream stream, const DeformSamples& samples, const at::Tensor& column_grads,
                      const at::Tensor& grad_input) {
  const at::Tensor weights = at::empty({4 * samples.count()}, column_grads.options());
  const at::Tensor places = at::empty(weights.sizes(), weights.options().dtype(at::kLong));
  launch_deform_list_corners(stream, samples, places.mutable_data_ptr<int64_t>(), weights.mutable_data_ptr());
  const auto [sorted, order] = places.sort(/*stable=*/std::optional<bool>(true), /*dim=*/0);
  launch_deform_sum_corners(stream, samples, sorted.const_data_ptr<int64_t>(), order.const_data_ptr<int64_t>(),
                            weights.const_data_ptr(), column_grads.const_data_ptr(), grad_input.mutable_data_ptr());
}

// The wanted gradients but the bias's, in the accumulation type and any layout. The products are in that type too: the
// gradient of an offset is a difference of sums, which 16-bit column gradients would swamp.
Gradients backward(Stream stream, const at::Tensor& grad, const Arguments& arguments, int64_t wanted) {
  const auto wants = [wanted](int operand) { return deform::wants(wanted, operand); };
  const bool positions = wants(deform::kOffset) || wants(deform::kMask), through = positions || wants(deform::kInput);
  const bool in_order = wants(deform::kInput) && wants_determinism();
  const Operands operands(arguments, /*reads_input=*/positions || wants(deform::kWeight));
  const Shape& shape = operands.shape;
  const at::ScalarType wide = accumulation_type(grad);
  const at::TensorOptions options = grad.options().dtype(wide);

  Gradients sums;
  if (wants(deform::kInput)) {
    sums[deform::kInput] = at::empty(arguments.input.sizes(), options, at::MemoryFormat::ChannelsLast).zero_();
  }
  if (wants(deform::kOffset)) sums[deform::kOffset] = at::empty(arguments.offset.sizes(), options);
  if (wants(deform::kMask)) sums[deform::kMask] = at::empty(arguments.mask.sizes(), options);
  at::Tensor weight, grad_weight;
  if (through) weight = weight_matrices(arguments.weight, shape, wide);
  if (wants(deform::kWeight)) {
    const at::Tensor rows = at::empty({shape.filters, shape.y.kernel, shape.x.kernel, shape.group_channels()}, options);
    grad_weight = rows.zero_().view({shape.groups, shape.group_filters(), -1});
    sums[deform::kWeight] = rows.permute({0, 3, 1, 2});
  }

  const int64_t depth = shape.channels * shape.taps();
  const int64_t sort_bytes = in_order ? shape.offset_groups * shape.taps() * kSortBytesPerSample : 0;
  const auto slabs = cut_into_slabs(shape, stream, (depth + shape.filters) * c10::elementSize(wide) + sort_bytes);
  const at::Tensor workspace = at::empty({slabs[0].pixels(), depth}, options);
  const at::Tensor grad_rows = at::empty({slabs[0].pixels(), shape.filters}, options), planes = grad.flatten(2);
  // The kernel replaces the columns' gradients with the columns.
  const DeformGradients targets{through ? workspace.const_data_ptr() : nullptr,
                                grad_weight.defined() ? workspace.mutable_data_ptr() : nullptr,
                                in_order ? nullptr : data_or_null(sums[deform::kInput]),
                                data_or_null(sums[deform::kOffset]), data_or_null(sums[deform::kMask])};

  for (const DeformSlab& slab : slabs) {
    const at::Tensor part = part_of(planes, slab).transpose(1, 2);
    grad_rows.narrow(0, 0, slab.pixels()).view(part.sizes()).copy_(part);
    const at::Tensor grads = by_group(grad_rows, slab.pixels(), shape.groups);
    at::Tensor columns = by_group(workspace, slab.pixels(), shape.groups);
    if (through) at::bmm_out(columns, grads, weight);
    if (in_order) scatter_in_order(stream, operands.samples(slab), workspace, sums[deform::kInput]);
    if (positions || targets.input || targets.columns) launch_deform_backward(stream, operands.samples(slab), targets);
    if (grad_weight.defined()) grad_weight.baddbmm_(grads.transpose(1, 2), columns);
  }
  return sums;
}

at::Tensor empty_result(const deform::ResultSpec& spec, const at::TensorOptions& options) {
  return at::empty(C10_AS_INTARRAYREF_SLOW(spec.sizes), options, spec.format);
}

at::Tensor deform_conv2d(const at::Tensor& input, const at::Tensor& offset, const at::Tensor& weight,
                         const std::optional<at::Tensor>& bias, c10::SymIntArrayRef stride, c10::SymIntArrayRef padding,
                         c10::SymIntArrayRef dilation, const std::optional<at::Tensor>& mask) {
  const Arguments given{input,  offset,  weight,  bias.value_or(at::Tensor()), mask.value_or(at::Tensor()),
                        stride, padding, dilation};
  const deform::ResultSpec spec = deform::check_forward(given);
  const DeviceGuard guard(input);
  const Arguments arguments = deform::promoted(given);
  const at::Tensor output = empty_result(spec, arguments.input.options());
  if (output.numel() > 0) convolve(guard.stream(), arguments, output);
  return output.to(spec.dtype);
}

deform::GradientTuple deform_conv2d_backward(const at::Tensor& grad, const at::Tensor& input, const at::Tensor& offset,
                                             const at::Tensor& weight, c10::SymIntArrayRef stride,
                                             c10::SymIntArrayRef padding, c10::SymIntArrayRef dilation,
                                             const std::optional<at::Tensor>& mask, int64_t wanted) {
  const Arguments given{input, offset, weight, {}, mask.value_or(at::Tensor()), stride, padding, dilation};
  const auto specs = deform::check_backward(grad, given, wanted);
  const DeviceGuard guard(input);
  const Arguments arguments = deform::promoted(given);

  Gradients results;
  if (grad.numel() > 0 && (wanted & ~(1 << deform::kBias))) {
    results = backward(guard.stream(), grad.to(arguments.input.scalar_type()), arguments, wanted);
  }
  if (deform::wants(wanted, deform::kBias))
    results[deform::kBias] = grad.sum({0, 2, 3}, false, accumulation_type(grad));
  for (int i = 0; i < deform::kOperandCount; ++i) {
    at::Tensor& sum = results[i];
    const at::Tensor result = empty_result(specs[i], grad.options().dtype(specs[i].dtype));
    if (!sum.defined()) {
      sum = result.zero_();
    } else if (sum.dtype() != result.dtype() || sum.strides() != result.strides()) {
      sum = result.copy_(sum);
    }
  }
  return std::tuple_cat(results);
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, CUDA, m) {
  m.impl("deform_conv2d", TORCH_FN(deform_conv2d));
  m.impl("_deform_conv2d_backward", TORCH_FN(deform_conv2d_backward));
}

}  // namespace mylib::cuda
