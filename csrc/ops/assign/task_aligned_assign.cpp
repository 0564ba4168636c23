#include "mylib/task_aligned_assign.h"

#include <torch/library.h>

#include <cfloat>

#include "ops/assign/task_aligned_call.h"
#include "ops/base/arguments.h"
#include "ops/base/dispatch.h"

namespace mylib {

at::ScalarType TaskAlignedCall::check() const {
  using namespace checks;
  constexpr const char* op = "task_aligned_assign";
  check_rank(op, "scores", scores, 3, "[B, A, C]");
  check_rank(op, "boxes", boxes, 3, "[B, A, 4] or [B, A, 5]");
  check_rank(op, "truth", truth, 3, "[B, G, 4] or [B, G, 5]");
  const c10::SymInt images = scores.sym_size(0), anchors = scores.sym_size(1), objects = truth.sym_size(1);
  const c10::SymInt columns = boxes.sym_size(2);
  MYLIB_CHECK_SIZES(scores.sym_size(2).sym_ge(1), op, ": scores must have a class, got shape ", scores.sym_sizes());
  TORCH_CHECK_VALUE(columns == 4 || columns == 5, op, ": boxes must have 4 or 5 columns, got ", columns);
  check_shape(op, "boxes", boxes, {images, anchors, columns});
  check_shape(op, "points", points, {anchors, 2});
  check_shape(op, "truth", truth, {images, objects, columns});
  check_shape(op, "labels", labels, {images, objects});

  check_floating(op, "scores", scores);
  bool wide = scores.scalar_type() == at::kDouble;
  for (const auto& [name, tensor] : {std::pair{"boxes", &boxes}, {"points", &points}, {"truth", &truth}}) {
    check_coordinates(op, name, *tensor);
    check_same_device(op, name, *tensor, "scores", scores);
    wide |= tensor->scalar_type() == at::kDouble;
  }
  TORCH_CHECK_TYPE(c10::isIntegralType(labels.scalar_type(), /*includeBool=*/false), op,
                   ": labels must be of an integer type, got ", labels.scalar_type());
  check_same_device(op, "labels", labels, "scores", scores);
  if (valid) {
    check_shape(op, "valid", *valid, {images, objects});
    TORCH_CHECK_TYPE(valid->scalar_type() == at::kBool, op, ": valid must be bool, got ", valid->scalar_type());
    check_same_device(op, "valid", *valid, "scores", scores);
  }

  for (const auto& [name, count] : {std::pair{"topk", topk}, {"final_topk", final_topk.value_or(1)}}) {
    TORCH_CHECK_VALUE(count >= 1, op, ": ", name, " must be at least 1, got ", count);
  }
  for (const auto& [name, value] : {std::pair{"alpha", alpha},
                                    {"beta", beta},
                                    {"min_side", min_side},
                                    {"eps", eps},
                                    {"small_side", small_side.value_or(0)}}) {
    TORCH_CHECK_VALUE(value >= 0 && value <= FLT_MAX, op, ": ", name, " must be finite and not negative, got ", value);
  }
  return wide ? at::kDouble : at::kFloat;
}

namespace ops {

std::tuple<at::Tensor, at::Tensor> task_aligned_assign(const at::Tensor& scores, const at::Tensor& boxes,
                                                       const at::Tensor& points, const at::Tensor& truth,
                                                       const at::Tensor& labels, const std::optional<at::Tensor>& valid,
                                                       int64_t topk, double alpha, double beta, double min_side,
                                                       std::optional<int64_t> final_topk, double eps,
                                                       std::optional<double> small_side, bool ties_as_topk) {
  static const auto op = find_operator<decltype(task_aligned_assign)>("mylib::task_aligned_assign");
  return op.call(scores, boxes, points, truth, labels, valid, topk, alpha, beta, min_side, final_topk, eps, small_side,
                 ties_as_topk);
}

namespace {

std::tuple<at::Tensor, at::Tensor> task_aligned_assign_meta(const at::Tensor& scores, const at::Tensor& boxes,
                                                            const at::Tensor& points, const at::Tensor& truth,
                                                            const at::Tensor& labels,
                                                            const std::optional<at::Tensor>& valid, int64_t topk,
                                                            double alpha, double beta, double min_side,
                                                            std::optional<int64_t> final_topk, double eps,
                                                            std::optional<double> small_side, bool ties_as_topk) {
  const TaskAlignedCall call{scores, boxes, points,   truth,      labels, valid,      topk,
                             alpha,  beta,  min_side, final_topk, eps,    small_side, ties_as_topk};
  const at::ScalarType dtype = call.check();
  const c10::SymIntArrayRef sizes = scores.sym_sizes().slice(0, 2);
  return {scores.new_empty_symint(sizes, at::kLong), scores.new_empty_symint(sizes, dtype)};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mylib, m) {
  m.def(
      "task_aligned_assign(Tensor scores, Tensor boxes, Tensor points, Tensor truth, Tensor labels, "
      "Tensor? valid=None, int topk=13, float alpha=1.0, float beta=6.0, float min_side=0.0, int? final_topk=None, "
      "float eps=1e-9, float? small_side=None, bool ties_as_topk=False) -> (Tensor, Tensor)",
      {at::Tag::pt2_compliant_tag});
}

TORCH_LIBRARY_IMPL(mylib, Meta, m) {
  m.impl("task_aligned_assign", TORCH_FN(task_aligned_assign_meta));
}

}  // namespace ops
}  // namespace mylib
