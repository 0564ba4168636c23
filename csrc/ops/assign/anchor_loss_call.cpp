#include "ops/assign/anchor_loss_call.h"

#include <ATen/core/grad_mode.h>

#include <cfloat>

#include "ops/base/arguments.h"

namespace mylib {
namespace {

using at::Tensor;
using namespace checks;

// Kernels hold classes, bins, pixels and the numbers of instances in floats, which are exact up to here.
constexpr int64_t kMostExact = 1 << 24;

// Checks each further argument against the predictions, and gives it back.
class Checker {
 public:
  Checker(AnchorLossCall& call, const char* name, int64_t rank, const char* layout) : call_(call), name_(name) {
    check_rank(call.op, name, call.predictions, rank, layout);
    check_floating(call.op, name, call.predictions);
    images = call.predictions.sym_size(0), anchors = call.predictions.sym_size(1);
    real(name, call.predictions, call.predictions.sym_sizes());
    integers("matches", call.matches, {images, anchors});
  }

  const Tensor& placed(const char* name, const Tensor& tensor, c10::SymIntArrayRef shape) const {
    check_shape(call_.op, name, tensor, shape);
    check_same_device(call_.op, name, tensor, name_, call_.predictions);
    return tensor;
  }

  const Tensor& real(const char* name, const Tensor& tensor, c10::SymIntArrayRef shape) const {
    check_coordinates(call_.op, name, tensor);
    if (tensor.scalar_type() == at::kDouble) call_.dtype = at::kDouble;
    return placed(name, tensor, shape);
  }

  const Tensor& integers(const char* name, const Tensor& tensor, c10::SymIntArrayRef shape) const {
    TORCH_CHECK_TYPE(c10::isIntegralType(tensor.scalar_type(), /*includeBool=*/false), call_.op, ": ", name,
                     " must be of an integer type, got ", tensor.scalar_type());
    return placed(name, tensor, shape);
  }

  const Tensor& truth(const Tensor& truth, const c10::SymInt& columns) const {
    check_rank(call_.op, "truth", truth, 3, "[B, G, columns]");
    return real("truth", truth, {images, truth.sym_size(1), columns});
  }

  c10::SymInt columns_of(const char* name, const Tensor& boxes) const {
    check_rank(call_.op, name, boxes, 3, "[B, N, 4] or [B, N, 5]");
    const c10::SymInt columns = boxes.sym_size(2);
    TORCH_CHECK_VALUE(columns == 4 || columns == 5, call_.op, ": ", name, " must have 4 or 5 columns, got ", columns);
    return columns;
  }

  void count(const char* name, const char* things, const c10::SymInt& size, int64_t least) const {
    MYLIB_CHECK_SIZES(size.sym_ge(least), call_.op, ": ", name, " must have at least ", least, " ", things, ", got ",
                      size);
    // Asking this of a symbolic size would narrow the range that a program is exported for.
    TORCH_CHECK_VALUE(size.maybe_as_int().value_or(0) <= kMostExact, call_.op, ": ", name, " must have at most 2^24 ",
                      things, ", got ", size);
  }

  c10::SymInt images, anchors;

 private:
  AnchorLossCall& call_;
  const char* name_;
};

template <typename Element>
const Element* made_readable(Tensor& tensor) {
  if (!tensor.defined()) return nullptr;
  tensor = tensor.to(c10::CppTypeToScalarType<Element>::value).contiguous();
  return tensor.const_data_ptr<Element>();
}

}  // namespace

AnchorLossCall AnchorLossCall::of_classes(const Tensor& logits, const Tensor& labels, const Tensor& matches,
                                          const Tensor& weights, const Optional& class_weights) {
  AnchorLossCall call{kClasses, "anchor_class_loss", logits, matches};
  const Checker check(call, "logits", 3, "[B, A, C]");
  check.count("logits", "classes", logits.sym_size(2), 1);
  check_rank(call.op, "labels", labels, 2, "[B, G]");
  call.labels = check.integers("labels", labels, {check.images, labels.sym_size(1)});
  call.weights = check.real("weights", weights, {check.images, check.anchors});
  if (class_weights) {
    call.class_weights = check.real("class_weights", *class_weights, {logits.sym_size(2)});
    TORCH_CHECK_VALUE(!(class_weights->requires_grad() && at::GradMode::is_enabled()), call.op,
                      ": class_weights must not require a gradient, since they get none");
  }
  return call;
}

AnchorLossCall AnchorLossCall::of_boxes(const Tensor& boxes, const Tensor& truth, const Tensor& matches,
                                        const Tensor& weights, const Optional& strides, double variance_floor) {
  AnchorLossCall call{kBoxes, "anchor_box_loss", boxes, matches};
  const Checker check(call, "boxes", 3, "[B, A, 4] or [B, A, 5]");
  call.truth = check.truth(truth, check.columns_of("boxes", boxes));
  call.weights = check.real("weights", weights, {check.images, check.anchors});
  if (strides) call.strides = check.real("strides", *strides, {check.anchors});
  TORCH_CHECK_VALUE(variance_floor >= 0 && variance_floor <= FLT_MAX, call.op,
                    ": variance_floor must be finite and not negative, got ", variance_floor);
  call.variance_floor = variance_floor;
  return call;
}

AnchorLossCall AnchorLossCall::of_distributions(const Tensor& logits, const Tensor& points, const Tensor& truth,
                                                const Tensor& matches, const Tensor& weights, const Optional& strides) {
  AnchorLossCall call{kDistributions, "anchor_distribution_loss", logits, matches};
  const Checker check(call, "logits", 4, "[B, A, 4, R]");
  check.placed("logits", logits, {check.images, check.anchors, kSides, logits.sym_size(3)});
  check.count("logits", "bins", logits.sym_size(3), 2);
  call.points = check.real("points", points, {check.anchors, 2});
  call.truth = check.truth(truth, check.columns_of("truth", truth));
  call.weights = check.real("weights", weights, {check.images, check.anchors});
  if (strides) call.strides = check.real("strides", *strides, {check.anchors});
  return call;
}

AnchorLossCall AnchorLossCall::of_masks(const Tensor& prototypes, const Tensor& coefficients, const Tensor& truth,
                                        const Tensor& matches, const Tensor& masks, const Tensor& instances,
                                        bool overlap) {
  AnchorLossCall call{kMasks, "anchor_mask_loss", coefficients, matches};
  const Checker check(call, "coefficients", 3, "[B, A, C]");
  check_rank(call.op, "prototypes", prototypes, 4, "[B, C, h, w]");
  check_floating(call.op, "prototypes", prototypes);
  const c10::SymInt height = prototypes.sym_size(2), width = prototypes.sym_size(3);
  call.prototypes = check.real("prototypes", prototypes, {check.images, coefficients.sym_size(2), height, width});
  check.count("prototypes", "channels", prototypes.sym_size(1), 1);
  check.count("prototypes", "rows", height, 1);
  check.count("prototypes", "columns", width, 1);
  call.truth = check.truth(truth, 4);
  check_rank(call.op, "masks", masks, 3, overlap ? "[B, h, w]" : "[N, h, w]");
  if (masks.scalar_type() != at::kBool) check_coordinates(call.op, "masks", masks);
  call.masks = check.placed("masks", masks, {overlap ? check.images : masks.sym_size(0), height, width});
  call.labels = check.integers("instances", instances, {check.images, truth.sym_size(1)});
  call.overlap = overlap;
  return call;
}

void AnchorLossCall::check_grad(const Tensor& grad) const {
  check_shape(op, "grad", grad, matches.sym_sizes());
  TORCH_CHECK_TYPE(grad.scalar_type() == dtype, op, ": grad must be ", dtype, ", got ", grad.scalar_type());
  check_same_device(op, "grad", grad, "matches", matches);
}

template <typename T>
void AnchorLossCall::check_values(const AnchorTargets<T>& targets) const {
  for (int64_t at = 0; at < targets.count(); ++at) {
    if (!targets.is_positive(at)) continue;
    TORCH_CHECK_INDEX(targets.has_known_match(at), op, ": matches must be from -1 to ", targets.objects - 1, ", got ",
                      targets.matches[at], " at [", at / targets.anchors, ", ", at % targets.anchors, "]");
    TORCH_CHECK_INDEX(targets.has_known_label(at), op, kind == kMasks ? ": instances" : ": labels",
                      " must be from 0 to ", targets.label_count - 1, ", got ", targets.label_of(at), " at [",
                      at / targets.anchors, ", ", targets.matches[at], "]");
  }
}

template <typename T>
AnchorTargets<T> AnchorLossCall::for_kernels() {
  AnchorTargets<T> targets{};
  targets.images = matches.size(0), targets.anchors = matches.size(1);
  targets.objects = (truth.defined() ? truth : labels).size(1);
  targets.columns = truth.defined() ? truth.size(2) : 0;
  targets.label_count = kind != kMasks ? predictions.size(2) : overlap ? kMostExact : masks.size(0);
  targets.matches = made_readable<int64_t>(matches), targets.labels = made_readable<int64_t>(labels);
  targets.weights = made_readable<T>(weights), targets.class_weights = made_readable<T>(class_weights);
  targets.truth = made_readable<T>(truth), targets.points = made_readable<T>(points);
  targets.strides = made_readable<T>(strides);
  targets.variance_floor = variance_floor;
  return targets;
}

template void AnchorLossCall::check_values(const AnchorTargets<float>&) const;
template void AnchorLossCall::check_values(const AnchorTargets<double>&) const;
template AnchorTargets<float> AnchorLossCall::for_kernels();
template AnchorTargets<double> AnchorLossCall::for_kernels();

}  // namespace mylib
