#include "cuda/masks/routes.h"

#include <torch/library.h>

#include <optional>

#include "cuda/masks/product_tensors.h"
#include "ops/masks/route_checks.h"

namespace mylib::cuda {
namespace {

using at::Tensor;
using Sizes = c10::SymIntArrayRef;
using OptionalSizes = at::OptionalSymIntArrayRef;
using Threshold = std::optional<double>;

// Owns the tables of one call.
template <typename T>
class Plan {
  using Launchers = RouteLaunchers<T>;

 public:
  // `count` results on one route, whole unless there are boxes.
  Plan(const Tensor& maps, int64_t count, const checks::RouteArguments& route, const Tensor& boxes = {})
      : Plan(maps, count, route.size, /*table_for_each=*/false) {
    if (boxes.defined())
      tables_.windows = windows_.emplace(windows_inside(stream(), boxes, tables_.height, tables_.width)).data();
    Launchers::locate(stream(), tables_, route.axis(maps, 0), route.axis(maps, 1));
  }

  // Masks to be pasted.
  Plan(const Tensor& masks, const Tensor& boxes, Sizes size, bool aligned)
      : Plan(masks, masks.size(0), size, /*table_for_each=*/true) {
    const Tensor wide = boxes.to(at::kDouble).contiguous();
    tables_.windows = windows_.emplace(masks, masks.size(0)).data();
    Launchers::locate_pasted(stream(), tables_, checks::pasting(masks, boxes, aligned), wide.const_data_ptr<double>(),
                             windows_->data());
  }

  Stream stream() const { return guard_.stream(); }
  const RouteTables<T>& tables() const { return tables_; }

  // A pasted mask is set at the threshold too, and the zeros outside its box are compared like any value.
  Tensor paint(const Tensor& maps, Threshold threshold, at::ScalarType dtype) const {
    using Decision = RouteDecision<T>;
    const bool pasted = tables_.table_for_each;
    const auto level = static_cast<T>(threshold.value_or(0));
    const auto kind = !threshold ? Decision::kValues : pasted ? Decision::kAtLeast : Decision::kAbove;
    const Tensor output = maps.new_empty({tables_.results, tables_.height, tables_.width}, dtype);
    Launchers::paint(stream(), tables_, maps_of(maps), {kind, level, pasted && 0 >= level}, maps_of(output));
    return output;
  }

  DeviceArray<Window> source_windows() const {
    const DeviceArray<Window> sources(maps_, tables_.results);
    Launchers::find_sources(stream(), tables_, sources.data());
    return sources;
  }

  // The gradient of each result's own map.
  Tensor pull_back(const Tensor& grad, at::ScalarType dtype) const {
    const Tensor result = grad.new_empty({tables_.results, maps_.size(1), maps_.size(2)}, dtype);
    const DeviceArray<PixelSpan> readers(grad, table_count_ * (maps_.size(1) + maps_.size(2)));
    Launchers::pull_back(stream(), tables_, maps_of(grad), readers.data(), maps_of(result));
    return result;
  }

 private:
  Plan(const Tensor& maps, int64_t count, Sizes size, bool table_for_each)
      : guard_(maps),
        maps_(maps),
        table_count_(table_for_each ? count : 1),
        taps_(maps, table_count_ * (size[0] + size[1]).expect_int()),
        tables_{count,
                static_cast<int32_t>(size[0].expect_int()),
                static_cast<int32_t>(size[1].expect_int()),
                taps_.data(),
                table_for_each,
                nullptr} {}

  DeviceGuard guard_;
  Tensor maps_;
  int64_t table_count_;
  DeviceArray<Taps<T>> taps_;
  std::optional<DeviceArray<Window>> windows_;
  RouteTables<T> tables_;
};

Tensor resize(const Tensor& logits, Sizes size, Threshold threshold, OptionalSizes via, OptionalSizes crop) {
  const at::ScalarType dtype = checks::resize_masks(logits, {size, via, crop}, threshold).dtype;
  return with_accumulation_type(logits.scalar_type(), [&](auto element) {
    return Plan<decltype(element)>(logits, logits.size(0), {size, via, crop}).paint(logits, threshold, dtype);
  });
}

std::vector<Tensor> resize_backward(const Tensor& grad, const Tensor& logits, Sizes size, Threshold threshold,
                                    OptionalSizes via, OptionalSizes crop, std::array<bool, 1> needed) {
  checks::resize_masks(logits, {size, via, crop}, threshold).check_grad(grad);
  if (!needed[0]) return {};
  return {with_accumulation_type(logits.scalar_type(), [&](auto element) {
    return Plan<decltype(element)>(logits, logits.size(0), {size, via, crop}).pull_back(grad, logits.scalar_type());
  })};
}

Tensor assemble(const Tensor& prototypes, const Tensor& coefficients, const Tensor& boxes, Sizes size,
                Threshold threshold, OptionalSizes via, OptionalSizes crop) {
  const at::ScalarType dtype =
      checks::assemble_masks(prototypes, coefficients, boxes, {size, via, crop}, threshold).dtype;
  return with_accumulation_type(
      c10::promoteTypes(prototypes.scalar_type(), coefficients.scalar_type()), [&](auto element) {
        using T = decltype(element);
        const Plan<T> plan(prototypes, boxes.size(0), {size, via, crop}, boxes);
        const DeviceArray<Window> sources = plan.source_windows();
        const MaskProduct<T> product(plan.stream(), prototypes, coefficients, sources.data());
        const Tensor logits = product.new_maps();
        ProductLaunchers<T>::values(plan.stream(), product.for_kernels(), logits.mutable_data_ptr<T>());
        return plan.paint(logits, threshold, dtype);
      });
}

std::vector<Tensor> assemble_backward(const Tensor& grad, const Tensor& prototypes, const Tensor& coefficients,
                                      const Tensor& boxes, Sizes size, Threshold threshold, OptionalSizes via,
                                      OptionalSizes crop, std::array<bool, 2> needed) {
  checks::assemble_masks(prototypes, coefficients, boxes, {size, via, crop}, threshold).check_grad(grad);
  return with_accumulation_type(grad.scalar_type(), [&](auto element) {
    using T = decltype(element);
    const Plan<T> plan(prototypes, boxes.size(0), {size, via, crop}, boxes);
    const DeviceArray<Window> sources = plan.source_windows();
    const MaskProduct<T> product(plan.stream(), prototypes, coefficients, sources.data());
    return product.gradients(plan.pull_back(grad, accumulation_type(grad)), needed);
  });
}

Tensor stability(const Tensor& logits, Sizes size, double threshold, double offset, OptionalSizes via,
                 OptionalSizes crop) {
  checks::mask_stability(logits, {size, via, crop});
  const Tensor of_rows = logits.new_empty({logits.size(0), size[0].expect_int(), 2}, at::kInt);
  with_accumulation_type(logits.scalar_type(), [&](auto element) {
    using T = decltype(element);
    const Plan<T> plan(logits, logits.size(0), {size, via, crop});
    RouteLaunchers<T>::count(plan.stream(), plan.tables(), maps_of(logits), static_cast<T>(threshold + offset),
                             static_cast<T>(threshold - offset), of_rows.mutable_data_ptr<int32_t>());
  });
  const Tensor counts = of_rows.sum(1).to(at::kFloat), possible = counts.select(1, 1);
  return counts.select(1, 0).div(possible).masked_fill_(possible.eq(0), 0);
}

Tensor argmax(const Tensor& scores, Sizes size, OptionalSizes via, OptionalSizes crop) {
  const Tensor labels = scores.new_empty_symint(checks::resize_argmax(scores, {size, via, crop}).shape, at::kLong);
  with_accumulation_type(scores.scalar_type(), [&](auto element) {
    using T = decltype(element);
    const Plan<T> plan(scores, scores.dim() == 4 ? scores.size(0) : 1, {size, via, crop});
    RouteLaunchers<T>::label(plan.stream(), plan.tables(), maps_of(scores), labels.mutable_data_ptr<int64_t>());
  });
  return labels;
}

Tensor paste(const Tensor& masks, const Tensor& boxes, Sizes size, Threshold threshold, bool aligned) {
  const at::ScalarType dtype = checks::paste_masks(masks, boxes, size, threshold).dtype;
  return with_accumulation_type(masks.scalar_type(), [&](auto element) {
    return Plan<decltype(element)>(masks, boxes, size, aligned).paint(masks, threshold, dtype);
  });
}

std::vector<Tensor> paste_backward(const Tensor& grad, const Tensor& masks, const Tensor& boxes, Sizes size,
                                   Threshold threshold, bool aligned, std::array<bool, 1> needed) {
  checks::paste_masks(masks, boxes, size, threshold).check_grad(grad);
  if (!needed[0]) return {};
  return {with_accumulation_type(masks.scalar_type(), [&](auto element) {
    return Plan<decltype(element)>(masks, boxes, size, aligned).pull_back(grad, masks.scalar_type());
  })};
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, CUDA, m) {
  m.impl("resize_masks", TORCH_FN(resize));
  m.impl("_resize_masks_backward", TORCH_FN(resize_backward));
  m.impl("assemble_masks", TORCH_FN(assemble));
  m.impl("_assemble_masks_backward", TORCH_FN(assemble_backward));
  m.impl("mask_stability", TORCH_FN(stability));
  m.impl("resize_argmax", TORCH_FN(argmax));
  m.impl("paste_masks", TORCH_FN(paste));
  m.impl("_paste_masks_backward", TORCH_FN(paste_backward));
}

}  // namespace mylib::cuda
