#include "mylib/polygons.h"

#include <torch/library.h>

#include "ops/base/arguments.h"
#include "ops/base/dispatch.h"
#include "ops/masks/binary_checks.h"
#include "ops/masks/polygon_checks.h"

namespace mylib::checks {

void check_decode_polygons(const at::Tensor& points, const at::Tensor& polygons, const at::Tensor& spans,
                           c10::SymIntArrayRef size) {
  constexpr const char* op = "decode_rle";
  check_rank(op, "points", points, 2, "[P, 2]");
  check_shape(op, "points", points, {points.sym_size(0), 2});
  check_coordinates(op, "points", points);
  check_spans("polygons", polygons, "points", points);
  check_spans("spans", spans, "points", points);
  check_decoded_size(spans.sym_size(0), size);
  for (const c10::SymInt& side : size) {
    TORCH_CHECK_VALUE(side.maybe_as_int().value_or(0) <= kLongestSideForPolygons, op,
                      ": size must have sides of at most ", kLongestSideForPolygons, " for polygons, got ", size);
  }
}

void check_masks_to_polygons(const at::Tensor& masks, double tolerance) {
  constexpr const char* op = "masks_to_polygons";
  check_binary_masks(op, "masks", masks);
  TORCH_CHECK_VALUE(tolerance >= 0, op, ": tolerance must be 0 or more, got ", tolerance);
}

}  // namespace mylib::checks

namespace mylib::ops {

at::Tensor decode_polygons(const at::Tensor& points, const at::Tensor& polygons, const at::Tensor& spans,
                           c10::SymIntArrayRef size) {
  static const auto op = find_operator<decltype(decode_polygons)>("mylib::_decode_polygons");
  return op.call(points, polygons, spans, size);
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> masks_to_polygons(const at::Tensor& masks, double tolerance) {
  static const auto op = find_operator<decltype(masks_to_polygons)>("mylib::_masks_to_polygons");
  return op.call(masks, tolerance);
}

namespace {

at::Tensor decode_polygons_meta(const at::Tensor& points, const at::Tensor& polygons, const at::Tensor& spans,
                                c10::SymIntArrayRef size) {
  checks::check_decode_polygons(points, polygons, spans, size);
  return spans.new_empty_symint({spans.sym_size(0), size[0], size[1]}, at::kBool);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mylib, m) {
  m.def("_decode_polygons(Tensor points, Tensor polygons, Tensor spans, SymInt[2] size) -> Tensor",
        {at::Tag::pt2_compliant_tag});
  m.def("_masks_to_polygons(Tensor masks, float tolerance=0.0) -> (Tensor points, Tensor polygons, Tensor spans)",
        {at::Tag::dynamic_output_shape, at::Tag::pt2_compliant_tag});
  // A size that depends on data can only be made in Python, so the shape rule is there and calls this for the checks.
  m.def("_check_masks_to_polygons(Tensor masks, float tolerance) -> ()", checks::check_masks_to_polygons);
}

TORCH_LIBRARY_IMPL(mylib, Meta, m) {
  m.impl("_decode_polygons", TORCH_FN(decode_polygons_meta));
}

}  // namespace mylib::ops
