#include "ops/masks/route_checks.h"

#include "ops/base/arguments.h"

namespace mylib::checks {
namespace {

// About a minute's work for one core.
constexpr double kMostResizedPixels = int64_t{1} << 38;

// Upper limits on symbolic sizes are left to the kernel: a guard would narrow the range of an exported dimension.
bool is_known_above(const c10::SymInt& value, int64_t limit) {
  const auto known = value.maybe_as_int();
  return known && *known > limit;
}

bool are_valid_sides(c10::SymIntArrayRef sides) {
  for (const c10::SymInt& side : sides) {
    if (!side.sym_gt(0).expect_true(__FILE__, __LINE__) || is_known_above(side, kMaxRouteSide)) return false;
  }
  return true;
}

c10::SymIntArrayRef sides_of(const at::Tensor& maps) {
  return maps.sym_sizes().slice(maps.dim() - 2);
}

void check_maps(const char* op, const char* name, const at::Tensor& maps) {
  check_floating(op, name, maps);
  TORCH_CHECK_VALUE(are_valid_sides(sides_of(maps)), op, ": ", name, " must have a height and a width from 1 to ",
                    kMaxRouteSide, ", got shape ", maps.sym_sizes());
}

void check_size(const char* op, const char* name, c10::SymIntArrayRef size) {
  TORCH_CHECK_VALUE(size.size() == 2 && are_valid_sides(size), op, ": ", name,
                    " must be (height, width), each from 1 to ", kMaxRouteSide, ", got ", size);
}

// `maps` holds the number of maps that are resized to `size`, as factors.
void check_cost(const char* op, c10::SymIntArrayRef maps, c10::SymIntArrayRef size) {
  double pixels = 1;
  for (const c10::SymIntArrayRef factors : {maps, size}) {
    for (const c10::SymInt& factor : factors) pixels *= factor.maybe_as_int().value_or(1);
  }
  TORCH_CHECK_VALUE(pixels <= kMostResizedPixels, op, ": size must give at most 2^38 pixels over all maps, got ", size,
                    " for ", maps, " maps");
}

void check_route(const char* op, const at::Tensor& maps, const RouteArguments& route) {
  check_size(op, "size", route.size);
  if (route.via) check_size(op, "via", *route.via);
  if (!route.crop) return;
  const c10::SymIntArrayRef crop = *route.crop, whole = route.via ? *route.via : sides_of(maps);
  bool fits = crop.size() == 4 && are_valid_sides(crop.slice(2));
  for (int axis = 0; fits && axis < 2; ++axis) {
    const auto start = crop[axis].maybe_as_int(), side = whole[axis].maybe_as_int();
    fits =
        !start || (*start >= 0 && *start < kMaxRouteSide && !(side && is_known_above(crop[axis + 2], *side - *start)));
  }
  TORCH_CHECK_VALUE(fits, op, ": crop must be (top, left, height, width) of a part of the ", whole,
                    " map that is not empty, got ", crop);
}

void check_boxes(const char* op, const at::Tensor& boxes, const c10::SymInt& count, const char* maps_name,
                 const at::Tensor& maps) {
  check_shape(op, "boxes", boxes, {count, 4});
  check_coordinates(op, "boxes", boxes);
  check_same_device(op, "boxes", boxes, maps_name, maps);
}

// Returns the product's dtype.
at::ScalarType check_product(const char* op, const at::Tensor& prototypes, const at::Tensor& coefficients,
                             const at::Tensor& boxes) {
  check_rank(op, "prototypes", prototypes, 3, "[C, h, w]");
  check_maps(op, "prototypes", prototypes);
  check_rank(op, "coefficients", coefficients, 2, "[N, C]");
  check_shape(op, "coefficients", coefficients, {coefficients.sym_size(0), prototypes.sym_size(0)});
  check_floating(op, "coefficients", coefficients);
  check_same_device(op, "coefficients", coefficients, "prototypes", prototypes);
  check_boxes(op, boxes, coefficients.sym_size(0), "prototypes", prototypes);
  return c10::promoteTypes(prototypes.scalar_type(), coefficients.scalar_type());
}

void check_logits(const char* op, const at::Tensor& logits, const RouteArguments& route) {
  check_rank(op, "logits", logits, 3, "[N, h, w]");
  check_maps(op, "logits", logits);
  check_route(op, logits, route);
  check_cost(op, {logits.sym_size(0)}, route.size);
}

}  // namespace

RouteAxis RouteArguments::axis(const at::Tensor& maps, int axis) const {
  const auto known = [](const c10::SymInt& value) { return static_cast<int32_t>(value.expect_int()); };
  const int32_t source = known(sides_of(maps)[axis]), between = via ? known((*via)[axis]) : source;
  return {source, between, crop ? known((*crop)[axis]) : 0, crop ? known((*crop)[axis + 2]) : between,
          known(size[axis])};
}

void RouteResult::check_grad(const at::Tensor& grad) const {
  TORCH_CHECK_VALUE(dtype != at::kBool, op, ": threshold must be None for the result to have a gradient");
  check_shape(op, "grad", grad, shape);
  TORCH_CHECK_TYPE(grad.scalar_type() == dtype, op, ": grad must be ", dtype, ", got ", grad.scalar_type());
  TORCH_CHECK_VALUE(grad.device() == device, op, ": grad must be on ", device, ", got ", grad.device());
}

RouteResult resize_masks(const at::Tensor& logits, const RouteArguments& route, std::optional<double> threshold) {
  const char* op = "resize_masks";
  check_logits(op, logits, route);
  return {op,
          {logits.sym_size(0), route.size[0], route.size[1]},
          threshold ? at::kBool : logits.scalar_type(),
          logits.device()};
}

RouteResult assemble_masks(const at::Tensor& prototypes, const at::Tensor& coefficients, const at::Tensor& boxes,
                           const RouteArguments& route, std::optional<double> threshold) {
  const char* op = "assemble_masks";
  const at::ScalarType dtype = check_product(op, prototypes, coefficients, boxes);
  check_route(op, prototypes, route);
  check_cost(op, {coefficients.sym_size(0)}, route.size);
  return {op, {coefficients.sym_size(0), route.size[0], route.size[1]}, threshold ? at::kBool : dtype, boxes.device()};
}

RouteResult mask_stability(const at::Tensor& logits, const RouteArguments& route) {
  const char* op = "mask_stability";
  check_logits(op, logits, route);
  return {op, {logits.sym_size(0)}, at::kFloat, logits.device()};
}

RouteResult resize_argmax(const at::Tensor& scores, const RouteArguments& route) {
  const char* op = "resize_argmax";
  check_rank(op, "scores", scores, scores.dim() == 4 ? 4 : 3, "[C, h, w] or [B, C, h, w]");
  check_maps(op, "scores", scores);
  TORCH_CHECK_VALUE(are_valid_sides({scores.sym_size(-3)}), op, ": scores must have from 1 to ", kMaxRouteSide,
                    " classes, got shape ", scores.sym_sizes());
  check_route(op, scores, route);
  check_cost(op, scores.sym_sizes().slice(0, scores.dim() - 2), route.size);
  c10::SymDimVector shape{route.size[0], route.size[1]};
  if (scores.dim() == 4) shape.insert(shape.begin(), scores.sym_size(0));
  return {op, shape, at::kLong, scores.device()};
}

RouteResult paste_masks(const at::Tensor& masks, const at::Tensor& boxes, c10::SymIntArrayRef size,
                        std::optional<double> threshold) {
  const char* op = "paste_masks";
  check_rank(op, "masks", masks, 3, "[N, m, m]");
  check_maps(op, "masks", masks);
  check_boxes(op, boxes, masks.sym_size(0), "masks", masks);
  check_size(op, "size", size);
  check_cost(op, {masks.sym_size(0)}, size);
  return {op, {masks.sym_size(0), size[0], size[1]}, threshold ? at::kBool : masks.scalar_type(), masks.device()};
}

RouteResult assembled_mask_loss(const at::Tensor& prototypes, const at::Tensor& coefficients, const at::Tensor& boxes,
                                const at::Tensor& targets) {
  const char* op = "assembled_mask_loss";
  const at::ScalarType dtype = check_product(op, prototypes, coefficients, boxes);
  check_shape(op, "targets", targets, {coefficients.sym_size(0), prototypes.sym_size(1), prototypes.sym_size(2)});
  if (targets.scalar_type() != at::kBool) check_coordinates(op, "targets", targets);
  check_same_device(op, "targets", targets, "prototypes", prototypes);
  return {op, {coefficients.sym_size(0)}, dtype == at::kDouble ? at::kDouble : at::kFloat, prototypes.device()};
}

}  // namespace mylib::checks
