#include "ops/roi/checks.h"

#include <cfloat>
#include <cmath>

#include "ops/base/arguments.h"
#include "ops/roi/pyramid.h"

namespace mylib::roi {
namespace {

using namespace mylib::checks;

// Rotated samples share no row or column, so each one costs time.
constexpr double kMostRotatedSamples = int64_t{1} << 32;

const char* maps_name(const Call& call) {
  return call.op == Operator::kMultiscaleRoiAlign ? "features" : "input";
}

void check_numbers(const Call& call, size_t map_count) {
  const char* op = call.name();
  TORCH_CHECK_VALUE(call.sampling_ratio <= kMaxSamplingRatio, op, ": sampling_ratio must be at most ",
                    kMaxSamplingRatio, ", got ", call.sampling_ratio);
  TORCH_CHECK_VALUE(map_count >= 1 && map_count <= kMaxLevels, op, ": features must hold 1 to ", kMaxLevels,
                    " maps, got ", map_count);
  TORCH_CHECK_VALUE(call.scales.size() == map_count, op, ": scales must have one entry for each of the ", map_count,
                    " maps, got ", call.scales.size());
  if (call.op != Operator::kMultiscaleRoiAlign) {
    TORCH_CHECK_VALUE(std::fabs(call.scales[0]) <= FLT_MAX, op, ": spatial_scale must be finite in float32, got ",
                      call.scales[0]);
    return;
  }
  const at::ArrayRef<double> scales = call.scales;
  const auto is_positive = [](double value) { return value >= FLT_MIN && value <= FLT_MAX; };
  for (const double scale : scales) {
    TORCH_CHECK_VALUE(is_positive(scale), op, ": scales must be positive and finite, got ", scales);
  }
  TORCH_CHECK_VALUE(is_positive(call.canonical_scale), op, ": canonical_scale must be positive and finite, got ",
                    call.canonical_scale);
  const LevelRule rule = level_rule_of(call);
  TORCH_CHECK_VALUE(rule.lowest <= rule.highest, op, ": scales must go from the finest map to the coarsest, got ",
                    scales);
}

void check_map_sizes(const Call& call, c10::SymIntArrayRef sizes, c10::SymIntArrayRef first) {
  const char *op = call.name(), *name = maps_name(call);
  MYLIB_CHECK_SIZES(sizes[0].sym_ge(0) & sizes[1].sym_ge(0) & sizes[2].sym_gt(0) & sizes[3].sym_gt(0), op, ": ", name,
                    " must have a positive height and width, got shape ", sizes);
  MYLIB_CHECK_SIZES(sizes[0].sym_eq(first[0]) & sizes[1].sym_eq(first[1]), op, ": all ", name,
                    " must have the same batch size and channels, got shapes ", first, " and ", sizes);
  // Symbolic sizes are left to the kernel, or every exported program would have to state these bounds.
  const int64_t height = sizes[2].maybe_as_int().value_or(1), width = sizes[3].maybe_as_int().value_or(1);
  TORCH_CHECK_VALUE(height <= kMaxMapSide && width <= kMaxMapSide && height * width < kNoPixel, op, ": ", name,
                    " must have at most 2^24 rows and columns, and fewer than 2^32 - 1 pixels, got shape ", sizes);
}

void check_output_size(const Call& call, c10::SymIntArrayRef size) {
  const char* op = call.name();
  TORCH_CHECK_VALUE(size.size() == 2, op, ": output_size must be an int or (height, width), got ", size);
  const int64_t least = call.op == Operator::kRoiAlign || call.op == Operator::kRoiPool ? 0 : 1;
  for (const c10::SymInt& side : size) {
    MYLIB_CHECK_SIZES(side.sym_ge(least) & c10::SymBool(side.maybe_as_int().value_or(1) <= kMaxOutputSide), op,
                      ": output_size must be from ", least, " to ", kMaxOutputSide, ", got ", size);
  }
  if (call.op != Operator::kRoiAlignRotated || call.sampling_ratio <= 0) return;
  const double bins = size[0].maybe_as_int().value_or(1) * size[1].maybe_as_int().value_or(1);
  TORCH_CHECK_VALUE(bins * call.sampling_ratio * call.sampling_ratio <= kMostRotatedSamples, op,
                    ": sampling_ratio must give a box at most 2^32 samples, got ", call.sampling_ratio,
                    " for output_size ", size);
}

c10::SymDimVector output_shape(const Call& call, c10::SymIntArrayRef map_sizes, const at::Tensor& boxes,
                               c10::SymIntArrayRef output_size) {
  const char* op = call.name();
  check_output_size(call, output_size);
  check_coordinates(op, "boxes", boxes);
  const char* layout = call.box_columns() == 5 ? "[K, 5]" : "[K, 6]";
  check_rank(op, "boxes", boxes, 2, layout);
  MYLIB_CHECK_SIZES(boxes.sym_size(1).sym_eq(call.box_columns()), op, ": boxes must have shape ", layout, ", got ",
                    boxes.sym_sizes());
  c10::SymInt channels = map_sizes[1];
  if (call.options().position_sensitive) {
    const c10::SymInt bins = output_size[0] * output_size[1];
    MYLIB_CHECK_SIZES((channels % bins).sym_eq(0), op, ": input must have a multiple of ", bins,
                      " channels, one group for each bin of output_size ", output_size, ", got ", channels);
    channels = channels / bins;
  }
  return {boxes.sym_size(0), channels, output_size[0], output_size[1]};
}

void check_argmax(const at::Tensor& argmax, const at::Tensor& boxes, c10::SymIntArrayRef shape) {
  TORCH_CHECK_TYPE(argmax.scalar_type() == at::kInt, "roi_pool: argmax must be int32, got ", argmax.scalar_type());
  check_same_device("roi_pool", "argmax", argmax, "boxes", boxes);
  check_shape("roi_pool", "argmax", argmax, shape);
}

}  // namespace

c10::SymDimVector check_forward(const Call& call, at::TensorList maps, const at::Tensor& boxes,
                                c10::SymIntArrayRef output_size) {
  const char *op = call.name(), *name = maps_name(call);
  check_numbers(call, maps.size());
  for (const at::Tensor& map : maps) {
    check_rank(op, name, map, 4, "[N, C, H, W]");
    check_floating(op, name, map);
    TORCH_CHECK_TYPE(map.scalar_type() == maps[0].scalar_type(), op, ": all features must have one dtype, got ",
                     maps[0].scalar_type(), " and ", map.scalar_type());
    check_same_device(op, "boxes", boxes, name, map);
    check_map_sizes(call, map.sym_sizes(), maps[0].sym_sizes());
  }
  return output_shape(call, maps[0].sym_sizes(), boxes, output_size);
}

void check_backward(const Call& call, const at::Tensor& grad, const at::Tensor& boxes, const MapLayouts& layouts) {
  const char* op = call.name();
  const size_t count = layouts.channels_last.size();
  check_numbers(call, count);
  TORCH_CHECK_VALUE(layouts.sizes.size() == 4 * count, op, ": input_size must hold N, C, H and W for each of ", count,
                    " maps, got ", layouts.sizes);
  for (size_t map = 0; map < count; ++map) check_map_sizes(call, layouts.sizes_of(map), layouts.sizes_of(0));
  check_rank(op, "grad", grad, 4, "[K, C, height, width]");
  check_floating(op, "grad", grad);
  check_same_device(op, "boxes", boxes, "grad", grad);
  check_shape(op, "grad", grad, output_shape(call, layouts.sizes_of(0), boxes, grad.sym_sizes().slice(2)));
}

void check_scatter(const at::Tensor& grad, const at::Tensor& boxes, const at::Tensor& argmax,
                   const MapLayouts& layout) {
  check_backward({Operator::kRoiPool, {1}}, grad, boxes, layout);
  check_argmax(argmax, boxes, grad.sym_sizes());
}

void check_gather(const at::Tensor& input, const at::Tensor& boxes, const at::Tensor& argmax) {
  check_rank("roi_pool", "argmax", argmax, 4, "[K, C, height, width]");
  check_argmax(argmax, boxes, check_forward({Operator::kRoiPool, {1}}, input, boxes, argmax.sym_sizes().slice(2)));
}

}  // namespace mylib::roi
