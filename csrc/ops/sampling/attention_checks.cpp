#include "ops/sampling/attention_checks.h"

#include <iomanip>

#include "ops/base/arguments.h"

namespace mylib::checks {
namespace {

constexpr const char* kOp = "ms_deform_attn";

}  // namespace

Attention::Attention(at::Tensor value, at::Tensor shapes, at::Tensor locations, at::Tensor weights)
    : value_(std::move(value)),
      shapes_(std::move(shapes)),
      locations_(std::move(locations)),
      weights_(std::move(weights)) {
  check_rank(kOp, "value", value_, 4, "[B, S, heads, D]");
  check_rank(kOp, "spatial_shapes", shapes_, 2, "[L, 2]");
  check_rank(kOp, "sampling_locations", locations_, 6, "[B, Q, heads, L, P, 2]");
  check_shape(kOp, "spatial_shapes", shapes_, {shapes_.sym_size(0), 2});
  const c10::SymDimVector expected{value_.sym_size(0),  locations_.sym_size(1), value_.sym_size(2),
                                   shapes_.sym_size(0), locations_.sym_size(4), 2};
  check_shape(kOp, "sampling_locations", locations_, expected);
  check_shape(kOp, "attention_weights", weights_, c10::SymIntArrayRef(expected).slice(0, 5));

  check_floating(kOp, "value", value_);
  check_floating(kOp, "sampling_locations", locations_);
  check_floating(kOp, "attention_weights", weights_);
  TORCH_CHECK_TYPE(c10::isIntegralType(shapes_.scalar_type(), /*includeBool=*/false), kOp,
                   ": spatial_shapes must be of an integer type, got ", shapes_.scalar_type());

  check_same_device(kOp, "sampling_locations", locations_, "value", value_);
  check_same_device(kOp, "attention_weights", weights_, "value", value_);
  if (!shapes_.is_cpu()) check_same_device(kOp, "spatial_shapes", shapes_, "value", value_);
}

void Attention::check_grad(const at::Tensor& grad) const {
  check_shape(kOp, "grad", grad, output_shape());
  check_same_device(kOp, "grad", grad, "value", value_);
  TORCH_CHECK_TYPE(grad.scalar_type() == value_.scalar_type(), kOp, ": grad must be ", value_.scalar_type(),
                   ", as value is, got ", grad.scalar_type());
}

c10::SymDimVector Attention::output_shape() const {
  return {value_.sym_size(0), locations_.sym_size(1), value_.sym_size(2) * value_.sym_size(3)};
}

at::ScalarType Attention::compute_type() const {
  const auto is_double = [](const at::Tensor& tensor) { return tensor.scalar_type() == at::kDouble; };
  return is_double(value_) || is_double(locations_) || is_double(weights_) ? at::kDouble : at::kFloat;
}

AttentionSizes Attention::sizes() const {
  TORCH_CHECK_VALUE(value_.size(1) <= kMaxAttentionPixels, kOp, ": value must have at most ", kMaxAttentionPixels,
                    " pixels, got shape ", value_.sizes());
  return {value_.size(0),     value_.size(1),     value_.size(2),    value_.size(3),
          locations_.size(1), locations_.size(3), locations_.size(4)};
}

AttentionOperands Attention::operands() const {
  return {sizes(), like_value(value_), locations_.to(compute_type()).contiguous(),
          weights_.to(compute_type()).contiguous()};
}

std::vector<AttentionLevel> Attention::levels() const {
  const at::Tensor shapes = shapes_.to(at::kLong);
  const auto rows = shapes.accessor<const int64_t, 2>();
  const int64_t pixels = sizes().pixels;
  std::vector<AttentionLevel> levels;
  double total = 0;  // exact wherever it can equal `pixels`, and cannot overflow
  for (int64_t level = 0; level < shapes.size(0); ++level) {
    const int64_t height = rows[level][0], width = rows[level][1];
    TORCH_CHECK_VALUE(height > 0 && width > 0, kOp, ": spatial_shapes must be positive, got (", height, ", ", width,
                      ") for level ", level);
    const double first_pixel = total;
    total += static_cast<double>(height) * static_cast<double>(width);
    if (total > pixels) continue;
    levels.push_back({static_cast<int32_t>(height), static_cast<int32_t>(width), static_cast<int32_t>(first_pixel)});
  }
  TORCH_CHECK_VALUE(total == pixels, kOp, ": spatial_shapes must add up to the ", pixels, " pixels of value, got ",
                    std::fixed, std::setprecision(0), total);
  return levels;
}

at::Tensor Attention::like_value(const at::Tensor& tensor) const {
  const at::Tensor wide = compute_type() == at::kDouble ? tensor.to(at::kDouble) : tensor;
  return wide.stride(-1) == 1 ? wide : wide.contiguous();
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> Attention::in_argument_types(const at::Tensor& grad_value,
                                                                            const at::Tensor& grad_locations,
                                                                            const at::Tensor& grad_weights) const {
  return {grad_value.to(value_.scalar_type()), grad_locations.to(locations_.scalar_type()),
          grad_weights.to(weights_.scalar_type())};
}

}  // namespace mylib::checks
