#include <torch/library.h>

#include "mylib/binary_masks.h"
#include "ops/base/arguments.h"
#include "ops/base/dispatch.h"
#include "ops/boxes/options.h"
#include "ops/masks/binary_checks.h"
#include "ops/nms/checks.h"

namespace mylib::checks {
namespace {

// For a limit, a size that is still symbolic counts as 0: the kernel checks again.
int64_t known(const c10::SymInt& size) {
  return size.maybe_as_int().value_or(0);
}

bool product_is_at_most(int64_t a, int64_t b, int64_t limit) {
  return a == 0 || b <= limit / a;
}

}  // namespace

void check_binary_masks(const char* op, const char* name, const at::Tensor& masks) {
  check_rank(op, name, masks, 3, "[N, H, W]");
}

void check_masks_to_boxes(const at::Tensor& masks) {
  // `torch.tensor([])` is a common way to say "no masks", and torchvision takes it.
  if (masks.dim() != 3 && masks.dim() > 0 && TORCH_GUARD_OR_FALSE(masks.sym_size(0).sym_eq(0))) return;
  check_binary_masks("masks_to_boxes", "masks", masks);
}

OverlapMode check_mask_iou(const at::Tensor& masks1, const at::Tensor& masks2, std::string_view mode) {
  constexpr const char* op = "mask_iou";
  check_binary_masks(op, "masks1", masks1);
  check_binary_masks(op, "masks2", masks2);
  check_shape(op, "masks2", masks2, {masks2.sym_size(0), masks1.sym_size(1), masks1.sym_size(2)});
  check_same_device(op, "masks2", masks2, "masks1", masks1);
  return parse_overlap_mode(op, mode);
}

OverlapMode check_mask_nms(const at::Tensor& masks, const at::Tensor& scores, const std::optional<at::Tensor>& idxs,
                           std::string_view mode) {
  constexpr const char* op = "mask_nms";
  check_binary_masks(op, "masks", masks);
  const c10::SymInt count = masks.sym_size(0);
  TORCH_CHECK_VALUE(known(count) <= kMostNmsCandidates, op, ": masks must hold at most ", kMostNmsCandidates,
                    " masks, got ", count);
  check_shape(op, "scores", scores, {count});
  check_floating(op, "scores", scores);
  check_same_device(op, "scores", scores, "masks", masks);
  if (idxs && idxs->defined()) {
    check_shape(op, "idxs", *idxs, {count});
    if (idxs->scalar_type() != at::kBool) check_coordinates(op, "idxs", *idxs);
    check_same_device(op, "idxs", *idxs, "masks", masks);
  }
  return parse_overlap_mode(op, mode);
}

void check_connected_components(const at::Tensor& masks, int64_t connectivity) {
  constexpr const char* op = "connected_components";
  check_binary_masks(op, "masks", masks);
  TORCH_CHECK_VALUE(product_is_at_most(known(masks.sym_size(1)), known(masks.sym_size(2)), kMostLabelledPixels), op,
                    ": masks must have at most ", kMostLabelledPixels, " pixels each, got ", masks.sym_sizes());
  TORCH_CHECK_VALUE(connectivity == 4 || connectivity == 8, op, ": connectivity must be 4 or 8, got ", connectivity);
}

void check_spans(const char* name, const at::Tensor& spans, const char* other_name, const at::Tensor& other) {
  constexpr const char* op = "decode_rle";
  check_rank(op, name, spans, 2, "[N, 2]");
  check_shape(op, name, spans, {spans.sym_size(0), 2});
  TORCH_CHECK_TYPE(spans.scalar_type() == at::kLong, op, ": ", name, " must be int64, got ", spans.scalar_type());
  check_same_device(op, name, spans, other_name, other);
}

void check_decoded_size(const c10::SymInt& count, c10::SymIntArrayRef size) {
  constexpr const char* op = "decode_rle";
  TORCH_CHECK_VALUE(size.size() == 2, op, ": size must be (H, W), got ", size);
  for (const c10::SymInt& side : size) MYLIB_CHECK_SIZES(side.sym_ge(0), op, ": size must not be negative, got ", size);
  const int64_t height = known(size[0]), width = known(size[1]);
  TORCH_CHECK_VALUE(
      product_is_at_most(std::max<int64_t>(height, 1), std::max<int64_t>(width, 1), kMostPixelsOfDecodedMask), op,
      ": size must be at most ", kMostPixelsOfDecodedMask, " pixels, got ", size);
  TORCH_CHECK_VALUE(product_is_at_most(known(count), height * width, kMostDecodedPixels), op,
                    ": one call decodes at most ", kMostDecodedPixels, " pixels, so size must be smaller; got ", count,
                    " masks of size ", size);
}

void check_decode_rle(const at::Tensor& counts, const at::Tensor& spans, c10::SymIntArrayRef size) {
  constexpr const char* op = "decode_rle";
  check_rank(op, "counts", counts, 1, "[L]");
  TORCH_CHECK_TYPE(counts.scalar_type() == at::kByte || counts.scalar_type() == at::kLong, op,
                   ": counts must be uint8 (compressed) or int64, got ", counts.scalar_type());
  check_spans("spans", spans, "counts", counts);
  check_decoded_size(spans.sym_size(0), size);
}

}  // namespace mylib::checks

namespace mylib::ops {

at::Tensor masks_to_boxes(const at::Tensor& masks) {
  static const auto op = find_operator<decltype(masks_to_boxes)>("mylib::masks_to_boxes");
  return op.call(masks);
}

at::Tensor mask_iou(const at::Tensor& masks1, const at::Tensor& masks2, std::string_view mode) {
  static const auto op = find_operator<decltype(mask_iou)>("mylib::mask_iou");
  return op.call(masks1, masks2, mode);
}

at::Tensor mask_nms(const at::Tensor& masks, const at::Tensor& scores, double iou_threshold,
                    const std::optional<at::Tensor>& idxs, std::string_view mode) {
  static const auto op = find_operator<decltype(mask_nms)>("mylib::mask_nms");
  return op.call(masks, scores, iou_threshold, idxs, mode);
}

std::tuple<at::Tensor, at::Tensor> connected_components(const at::Tensor& masks, int64_t connectivity) {
  static const auto op = find_operator<decltype(connected_components)>("mylib::connected_components");
  return op.call(masks, connectivity);
}

std::tuple<at::Tensor, at::Tensor> encode_rle(const at::Tensor& masks, bool compressed) {
  static const auto op = find_operator<decltype(encode_rle)>("mylib::_encode_rle");
  return op.call(masks, compressed);
}

at::Tensor decode_rle(const at::Tensor& counts, const at::Tensor& spans, c10::SymIntArrayRef size) {
  static const auto op = find_operator<decltype(decode_rle)>("mylib::_decode_rle");
  return op.call(counts, spans, size);
}

namespace {

at::Tensor masks_to_boxes_meta(const at::Tensor& masks) {
  checks::check_masks_to_boxes(masks);
  return masks.new_empty_symint({masks.sym_size(0), 4}, at::kFloat);
}

at::Tensor mask_iou_meta(const at::Tensor& masks1, const at::Tensor& masks2, std::string_view mode) {
  checks::check_mask_iou(masks1, masks2, mode);
  return masks1.new_empty_symint({masks1.sym_size(0), masks2.sym_size(0)}, at::kFloat);
}

std::tuple<at::Tensor, at::Tensor> connected_components_meta(const at::Tensor& masks, int64_t connectivity) {
  checks::check_connected_components(masks, connectivity);
  return {masks.new_empty_symint(masks.sym_sizes(), at::kInt), masks.new_empty_symint(masks.sym_sizes(), at::kInt)};
}

at::Tensor decode_rle_meta(const at::Tensor& counts, const at::Tensor& spans, c10::SymIntArrayRef size) {
  checks::check_decode_rle(counts, spans, size);
  return spans.new_empty_symint({spans.sym_size(0), size[0], size[1]}, at::kBool);
}

// A size that depends on data can only be made in Python, so the shape rule is there and calls this for the checks.
void check_for_shape_rule(const at::Tensor& masks, const at::Tensor& scores, const std::optional<at::Tensor>& idxs,
                          std::string_view mode) {
  checks::check_mask_nms(masks, scores, idxs, mode);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mylib, m) {
  m.def("masks_to_boxes(Tensor masks) -> Tensor", {at::Tag::pt2_compliant_tag});
  m.def("mask_iou(Tensor masks1, Tensor masks2, str mode='iou') -> Tensor", {at::Tag::pt2_compliant_tag});
  m.def("mask_nms(Tensor masks, Tensor scores, float iou_threshold, Tensor? idxs=None, str mode='iou') -> Tensor",
        {at::Tag::dynamic_output_shape, at::Tag::pt2_compliant_tag});
  m.def("_check_mask_nms(Tensor masks, Tensor scores, Tensor? idxs, str mode) -> ()", check_for_shape_rule);
  m.def("connected_components(Tensor masks, int connectivity=8) -> (Tensor labels, Tensor areas)",
        {at::Tag::pt2_compliant_tag});
  m.def("_encode_rle(Tensor masks, bool compressed=True) -> (Tensor counts, Tensor spans)",
        {at::Tag::dynamic_output_shape, at::Tag::pt2_compliant_tag});
  m.def("_decode_rle(Tensor counts, Tensor spans, SymInt[2] size) -> Tensor", {at::Tag::pt2_compliant_tag});
}

TORCH_LIBRARY_IMPL(mylib, Meta, m) {
  m.impl("masks_to_boxes", TORCH_FN(masks_to_boxes_meta));
  m.impl("mask_iou", TORCH_FN(mask_iou_meta));
  m.impl("connected_components", TORCH_FN(connected_components_meta));
  m.impl("_decode_rle", TORCH_FN(decode_rle_meta));
}

}  // namespace mylib::ops
