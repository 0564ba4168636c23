#include "cuda/deform/deform_conv2d.h"

#include <ATen/ops/baddbmm.h>
#include <ATen/ops/bmm.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <algorithm>
#include <vector>

#include "cuda/base/layouts.h"
#include "cuda/base/tensors.h"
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

// A slab of a channels-last tensor, as [row, channel].
at::Tensor rows_of(const at::Tensor& tensor, const DeformSlab& slab) {
  const int64_t first = slab.first_image * tensor.size(2) * tensor.size(3) + slab.first_pixel;
  return tensor.permute({0, 2, 3, 1}).view({-1, tensor.size(1)}).narrow(0, first, slab.pixels());
}

// The first `pixels` rows of a contiguous matrix as [group, pixel, column of the group].
at::Tensor by_group(const at::Tensor& rows, int64_t pixels, int64_t groups) {
  return rows.narrow(0, 0, pixels).view({pixels, groups, -1}).transpose(0, 1);
}

void* data_or_null(const at::Tensor& tensor) {
  return tensor.defined() ? const_cast<void*>(tensor.const_data_ptr()) : nullptr;
}

Maps maps_or_null(const at::Tensor& tensor) {
  return tensor.defined() ? maps_of(tensor) : Maps{};
}

// The operands in the layouts that the kernels read.
class Operands {
 public:
  Operands(Stream stream, const Arguments& arguments, bool reads_input)
      : shape(deform::shape_of(arguments)),
        is_depthwise(shape.group_channels() == 1 && shape.group_filters() == 1),
        arguments_(arguments) {
    TORCH_CHECK_VALUE(shape.channels <= kMaxPixelColumns / shape.taps(),
                      "deform_conv2d: on CUDA, input's channels times weight's taps must be at most ", kMaxPixelColumns,
                      ", got ", shape.channels, " * ", shape.taps());
    if (reads_input) input_ = to_channels_last(stream, arguments.input);
    weight = is_depthwise
                 ? arguments.weight.permute({1, 2, 3, 0}).contiguous()
                 : arguments.weight.permute({0, 2, 3, 1}).contiguous().view({shape.groups, shape.group_filters(), -1});
  }

  int64_t depth() const { return shape.channels * shape.taps(); }

  // What a pixel takes of the workspace, with so many matrices of columns. A depthwise layer has none, and is cut into
  // slabs only to keep its indices within 32 bits.
  int64_t pixel_bytes(int matrices) const {
    if (is_depthwise) return shape.channels + shape.offset_groups * shape.taps();
    return (matrices * depth() + shape.filters) * weight.element_size();
  }

  DeformSamples samples(const DeformSlab& slab) const {
    return {shape,
            slab,
            dtype_of(weight),
            data_or_null(input_),
            maps_of(arguments_.offset),
            maps_or_null(arguments_.mask),
            is_depthwise ? weight.const_data_ptr() : nullptr};
  }

  const Shape shape;
  const bool is_depthwise;
  at::Tensor weight;  // [tap, channel] if depthwise, and otherwise [group, filter, tap and channel]

 private:
  const Arguments& arguments_;
  at::Tensor input_;
};

void convolve_depthwise(Stream stream, const Operands& operands, const at::Tensor& bias, const at::Tensor& output) {
  constexpr auto kFormat = at::MemoryFormat::ChannelsLast;
  const at::Tensor result =
      output.is_contiguous(kFormat) ? output : at::empty(output.sizes(), output.options(), kFormat);
  const at::Tensor dense_bias = bias.defined() ? bias.contiguous() : bias;
  for (const DeformSlab& slab : cut_into_slabs(operands.shape, stream, operands.pixel_bytes(0))) {
    launch_depthwise(stream, operands.samples(slab), data_or_null(dense_bias),
                     rows_of(result, slab).mutable_data_ptr());
  }
  if (!result.is_same(output)) copy_from_channels_last(stream, result, output);
}

void convolve(Stream stream, const Arguments& arguments, const at::Tensor& output) {
  const Operands operands(stream, arguments, /*reads_input=*/true);
  if (operands.is_depthwise) return convolve_depthwise(stream, operands, arguments.bias, output);
  const Shape& shape = operands.shape;
  const auto slabs = cut_into_slabs(shape, stream, operands.pixel_bytes(1));
  const at::Tensor workspace = at::empty({slabs[0].pixels(), operands.depth()}, output.options());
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
      at::baddbmm_out(product, arguments.bias.reshape({shape.groups, -1, 1}), operands.weight, columns);
    } else {
      at::bmm_out(product, operands.weight, columns);
    }
    if (!direct) part.copy_(target);
  }
}

// Adds a slab's part to the input's gradient, if that is wanted. `grads` is as launch_deform_merge takes it.
void spread(Stream stream, const DeformSamples& samples, const at::Tensor& grads, const at::Tensor& sums) {
  if (!sums.defined()) return;
  if (!wants_determinism())
    return launch_deform_merge(stream, samples, grads.const_data_ptr(), sums.mutable_data_ptr());
  const at::Tensor weights = sums.new_empty({4 * samples.count()}), places = sums.new_empty(weights.sizes(), at::kLong);
  launch_deform_list_corners(stream, samples, places.mutable_data_ptr<int64_t>(), weights.mutable_data_ptr());
  const auto [sorted, order] = places.sort(/*stable=*/std::optional<bool>(true), /*dim=*/0);
  launch_deform_sum_corners(stream, samples, sorted.const_data_ptr<int64_t>(), order.const_data_ptr<int64_t>(),
                            weights.const_data_ptr(), grads.const_data_ptr(), sums.mutable_data_ptr());
}

// The backward of one call. `sums` holds the wanted gradients but the bias's, in any dtype and layout.
class Backward {
 public:
  Backward(Stream stream, const at::Tensor& grad, const Arguments& arguments, int64_t wanted)
      : stream_(stream),
        steers_(deform::wants(wanted, deform::kOffset) || deform::wants(wanted, deform::kMask)),
        operands_(stream, arguments, /*reads_input=*/steers_ || deform::wants(wanted, deform::kWeight)),
        grad_(to_channels_last(stream, grad)) {
    const at::TensorOptions wide = grad.options().dtype(accumulation_type(grad));
    const auto zeros_for = [&](const at::Tensor& tensor) {
      return at::empty(tensor.sizes(), wide, at::MemoryFormat::ChannelsLast).zero_();
    };
    if (deform::wants(wanted, deform::kInput)) sums[deform::kInput] = zeros_for(arguments.input);
    if (deform::wants(wanted, deform::kWeight)) sums[deform::kWeight] = zeros_for(arguments.weight);
    if (deform::wants(wanted, deform::kOffset))
      sums[deform::kOffset] = arguments.offset.new_empty(arguments.offset.sizes());
    if (deform::wants(wanted, deform::kMask)) sums[deform::kMask] = arguments.mask.new_empty(arguments.mask.sizes());
    operands_.is_depthwise ? without_columns() : through_columns();
  }

  Gradients sums;

 private:
  std::vector<DeformSlab> slabs(int matrices) const {
    const Shape& shape = operands_.shape;
    const bool sorts = sums[deform::kInput].defined() && wants_determinism();
    const int64_t sort_bytes = sorts ? shape.offset_groups * shape.taps() * kSortBytesPerSample : 0;
    return cut_into_slabs(shape, stream_, operands_.pixel_bytes(matrices) + sort_bytes);
  }

  DeformSlopes slopes(const at::Tensor& grads, const at::Tensor& residuals = {}, const at::Tensor& columns = {}) const {
    return {steers_ ? grads.const_data_ptr() : nullptr, data_or_null(residuals), data_or_null(columns),
            maps_or_null(sums[deform::kOffset]), maps_or_null(sums[deform::kMask])};
  }

  void without_columns() const {
    const at::Tensor& grad_weight = sums[deform::kWeight];
    for (const DeformSlab& slab : slabs(0)) {
      const DeformSamples samples = operands_.samples(slab);
      const at::Tensor grads = rows_of(grad_, slab);
      spread(stream_, samples, grads, sums[deform::kInput]);
      if (steers_) launch_deform_slopes(stream_, samples, slopes(grads));
      if (!grad_weight.defined()) continue;
      const at::Tensor shares =
          grad_weight.new_empty({ceil_div(slab.pixels(), kDepthwiseShare), samples.shape.taps(), grads.size(1)});
      launch_depthwise_weight(stream_, samples, grads.const_data_ptr(), shares.mutable_data_ptr());
      grad_weight.view({grads.size(1), -1}).add_(shares.sum(0).t());
    }
  }

  // Products are in the input's dtype, so 16-bit ones run on tensor cores. Rounding the columns' gradients costs the
  // offsets' gradient about one rounding to that dtype, even on smooth maps, since all four corners meet the same
  // rounded numbers. If that gradient or the mask's is wider, a second product gives what the rounding took.
  bool needs_residuals() const {
    const auto differs = [&](const at::Tensor& sum) { return sum.defined() && sum.dtype() != grad_.dtype(); };
    return grad_.element_size() == 2 && (differs(sums[deform::kOffset]) || differs(sums[deform::kMask]));
  }

  void through_columns() const {
    const Shape& shape = operands_.shape;
    const at::Tensor &weight = operands_.weight, &grad_weight = sums[deform::kWeight];
    const std::vector<DeformSlab> all = slabs(1 + needs_residuals());
    const at::Tensor workspace = grad_.new_empty({all[0].pixels(), operands_.depth()});
    const at::Tensor residuals = needs_residuals() ? grad_.new_empty(workspace.sizes()) : at::Tensor();
    for (const DeformSlab& slab : all) {
      const DeformSamples samples = operands_.samples(slab);
      const at::Tensor grads = by_group(rows_of(grad_, slab), slab.pixels(), shape.groups);
      at::Tensor columns = by_group(workspace, slab.pixels(), shape.groups);
      if (steers_ || sums[deform::kInput].defined()) at::bmm_out(columns, grads, weight);
      if (residuals.defined()) {
        at::Tensor rest = by_group(residuals, slab.pixels(), shape.groups);
        at::baddbmm_out(rest, columns, grads, weight, /*beta=*/-1);
      }
      spread(stream_, samples, workspace, sums[deform::kInput]);
      if (grad_weight.defined()) {
        // The kernel replaces the columns' gradients with the columns.
        launch_deform_slopes(stream_, samples, slopes(workspace, residuals, workspace));
        grad_weight.permute({0, 2, 3, 1}).view(weight.sizes()).add_(at::bmm(grads.transpose(1, 2), columns));
      } else if (steers_) {
        launch_deform_slopes(stream_, samples, slopes(workspace, residuals));
      }
    }
  }

  const Stream stream_;
  const bool steers_;  // whether the offsets' gradient is wanted, or the mask's
  const Operands operands_;
  const at::Tensor grad_;
};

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
    results = Backward(guard.stream(), grad.to(arguments.input.scalar_type()), arguments, wanted).sums;
  }
  if (deform::wants(wanted, deform::kBias))
    results[deform::kBias] = grad.sum({0, 2, 3}, false, accumulation_type(grad));
  for (int i = 0; i < deform::kOperandCount; ++i) {
    at::Tensor& sum = results[i];
    const at::Tensor result = empty_result(specs[i], grad.options().dtype(specs[i].dtype));
    if (!sum.defined()) {
      sum = result.zero_();
    } else if (sum.dtype() != result.dtype() || sum.strides() != result.strides()) {
      i == deform::kInput ? copy_from_channels_last(guard.stream(), sum, result) : void(result.copy_(sum));
      sum = result;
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
