#include <torch/library.h>

#include <algorithm>

#include "cpu/base/pages.h"
#include "cpu/base/tensors.h"
#include "cpu/masks/route_plan.h"
#include "ops/masks/route_checks.h"

namespace mylib::cpu {
namespace {

using at::Tensor;
using Sizes = c10::SymIntArrayRef;
using OptionalSizes = at::OptionalSymIntArrayRef;
using Threshold = std::optional<double>;

// The rows of a map's gradient that one task sums at the result's width.
constexpr int32_t kGradientBandRows = 16;

constexpr double kStackedPixelCost = 8;  // see cut_into_bands

template <typename T>
std::vector<Taps<T>> all_taps(const RouteAxis& axis) {
  std::vector<Taps<T>> taps(axis.size);
  const bool resized_once = axis.via == axis.source && axis.length == axis.source;
  for (int32_t pixel = 0; pixel < axis.size; ++pixel) {
    taps[pixel] = resized_once ? resize_taps<T>(pixel, axis.source, axis.size) : axis.taps<T>(pixel);
  }
  return taps;
}

// Where each result comes from, and which part of it has to be computed.
template <typename T>
class Plan {
 public:
  // `count` results on one route, whole unless there are boxes.
  Plan(const Tensor& maps, int64_t count, const checks::RouteArguments& route, const Tensor& boxes = {})
      : Plan(maps, route.size) {
    windows_ = boxes.defined() ? windows_inside(boxes, height_, width_)
                               : std::vector<Window>(count, {{0, height_}, {0, width_}});
    if (count == 0) return;
    const RouteAxis down = route.axis(maps, 0), across = route.axis(maps, 1);
    rows_ = all_taps<T>(down), columns_ = all_taps<T>(across);
    const auto density = [](const RouteAxis& axis) { return 1.0 * axis.source / axis.via * axis.length / axis.size; };
    reads_per_pixel_ = std::min<double>(density(down), kMaxTaps) * density(across);
  }

  // Masks to be pasted.
  Plan(const Tensor& masks, const Tensor& boxes, Sizes size, bool aligned) : Plan(masks, size) {
    pasted_ = pasted_boxes(boxes, masks, aligned);
    for (const PastedBox& box : pasted_) windows_.push_back({box.rows.span(height_), box.columns.span(width_)});
  }

  Bands cut(int64_t maps_per_result = 1) const {
    return cut_into_bands(windows_, 1 + maps_per_result * reads_per_pixel_);
  }

  // For whole results, one of each map.
  Bands cut_alone_or_stacked() const {
    if (windows_.empty() || !repays_stacking(stored_maps(maps_), height_, width_, /*for_labels=*/false)) return cut();
    const int64_t size = with_isa([](auto isa) { return RouteStackKernels<isa(), T>::stack_size(); });
    Bands bands =
        cut_into_bands({windows_.begin(), windows_.begin() + ceil_div(maps_.size(0), size)}, kStackedPixelCost * size);
    bands.stack_size = size;
    return bands;
  }

  void paint(const Bands& bands, const RouteOutput<T>& output, const T* coefficients = nullptr) const {
    run(bands, coefficients, [&](auto isa, auto& problem, auto& tasks) {
      (bands.stack_size > 1 ? RouteStackKernels<isa(), T>::forward : RouteKernels<isa(), T>::forward)(problem, output,
                                                                                                      tasks);
    });
  }

  void label(const Tensor& labels) const {
    const bool stacks = repays_stacking(stored_maps(maps_), height_, width_, /*for_labels=*/true);
    const Bands bands = cut_into_bands(windows_, maps_.size(-3) * (stacks ? kStackedPixelCost : 1 + reads_per_pixel_));
    run(bands, nullptr, [&](auto isa, auto& problem, auto& tasks) {
      const auto kernel = stacks ? RouteStackKernels<isa(), T>::label : RouteArgmaxKernels<isa(), T>::forward;
      kernel(problem, labels.mutable_data_ptr<int64_t>(), tasks);
    });
  }

  // The part of each map that its result reads. For a pasted mask it is all or nothing.
  std::vector<Window> source_windows() const {
    const Window whole{{0, static_cast<int32_t>(maps_.size(1))}, {0, static_cast<int32_t>(maps_.size(2))}};
    std::vector<Window> sources(windows_.size(), Window{});
    for (size_t i = 0; i < windows_.size(); ++i) {
      if (windows_[i].empty()) continue;
      sources[i] = pasted_.empty() ? Window{source_of(rows_.data(), windows_[i].rows),
                                            source_of(columns_.data(), windows_[i].columns)}
                                   : whole;
    }
    return sources;
  }

  // The gradient of each result's own map.
  Tensor pull_back(const Tensor& grad) const {
    const Tensor result =
        empty_output({grad.size(0), maps_.size(1), maps_.size(2)}, c10::CppTypeToScalarType<T>::value);
    fill_bytes(result, 0);
    Bands bands{{}, cut().threaded};
    int64_t index = 0;
    for (const Window& source : source_windows()) {
      for (int32_t top = source.rows.first; top < source.rows.end; top += kGradientBandRows) {
        bands.list.push_back({index, {top, std::min(top + kGradientBandRows, source.rows.end)}});
      }
      ++index;
    }
    const StoredMaps upstream = stored_maps(grad);
    run(bands, nullptr, [&](auto isa, auto& problem, auto& tasks) {
      RouteKernels<isa(), T>::backward(problem, upstream, result.mutable_data_ptr<T>(), tasks);
    });
    return result;
  }

 private:
  Plan(const Tensor& maps, Sizes size) : maps_(maps), height_(size[0].expect_int()), width_(size[1].expect_int()) {}

  template <typename Worker>
  void run(const Bands& bands, const T* coefficients, Worker worker) const {
    const RouteProblem<T> problem{
        stored_maps(maps_), height_,      width_,          windows_.data(),
        bands.list.data(),  rows_.data(), columns_.data(), pasted_.empty() ? nullptr : pasted_.data(),
        coefficients};
    const auto work = [&](TaskQueue& tasks) { with_isa([&](auto isa) { worker(isa, problem, tasks); }); };
    parallel_workers(bands.list.size(), work, bands.threaded);
  }

  Tensor maps_;
  int32_t height_, width_;
  std::vector<Window> windows_;
  std::vector<Taps<T>> rows_, columns_;
  std::vector<PastedBox> pasted_;
  double reads_per_pixel_ = 0;
};

// Each row has a fixed cost, which a few pixels do not repay. So a tall, thin result is computed on its side.
bool is_tall_and_thin(Sizes size) {
  constexpr int64_t kWidestThinRow = 12, kLeastAspect = 4;
  return size[1] > 0 && size[1] <= kWidestThinRow && size[0] >= size[1] * kLeastAspect;
}

// Exchanges the rows and columns of a size or a crop.
class OnItsSide {
 public:
  explicit OnItsSide(OptionalSizes values) {
    for (size_t i = 0; values && i < values->size(); ++i) values_.push_back((*values)[i ^ 1]);
  }

  Sizes operator*() const { return values_; }
  OptionalSizes or_none() const { return values_.empty() ? OptionalSizes() : OptionalSizes(values_); }

 private:
  c10::SymDimVector values_;
};

Tensor allocate(const checks::RouteResult& result) {
  return empty_output(C10_AS_INTARRAYREF_SLOW(result.shape), result.dtype);
}

template <typename T>
RouteOutput<T> into(const Tensor& output, Threshold threshold,
                    typename RouteOutput<T>::Kind comparison = RouteOutput<T>::kAbove) {
  return {threshold ? comparison : RouteOutput<T>::kValues, output.mutable_data_ptr(), output.scalar_type(),
          static_cast<T>(threshold.value_or(0)), 0};
}

Tensor resize(const Tensor& logits, Sizes size, Threshold threshold, OptionalSizes via, OptionalSizes crop) {
  const Tensor output = allocate(checks::resize_masks(logits, {size, via, crop}, threshold));
  if (is_tall_and_thin(size)) {
    return output.copy_(
        resize(logits.mT(), *OnItsSide(size), threshold, OnItsSide(via).or_none(), OnItsSide(crop).or_none()).mT());
  }
  map_huge_pages(output);
  with_compute_type(logits.scalar_type(), [&](auto element) {
    using T = decltype(element);
    const Plan<T> plan(logits, logits.size(0), {size, via, crop});
    plan.paint(plan.cut_alone_or_stacked(), into<T>(output, threshold));
  });
  return output;
}

std::vector<Tensor> resize_backward(const Tensor& grad, const Tensor& logits, Sizes size, Threshold threshold,
                                    OptionalSizes via, OptionalSizes crop, std::array<bool, 1> needed) {
  checks::resize_masks(logits, {size, via, crop}, threshold).check_grad(grad);
  if (!needed[0]) return {};
  return {with_compute_type(logits.scalar_type(), [&](auto element) {
    return Plan<decltype(element)>(logits, logits.size(0), {size, via, crop}).pull_back(grad).to(logits.scalar_type());
  })};
}

Tensor assemble(const Tensor& prototypes, const Tensor& coefficients, const Tensor& boxes, Sizes size,
                Threshold threshold, OptionalSizes via, OptionalSizes crop) {
  const Tensor output = allocate(checks::assemble_masks(prototypes, coefficients, boxes, {size, via, crop}, threshold));
  fill_bytes(output, 0);
  with_compute_type(c10::promoteTypes(prototypes.scalar_type(), coefficients.scalar_type()), [&](auto element) {
    using T = decltype(element);
    constexpr at::ScalarType kType = c10::CppTypeToScalarType<T>::value;
    const Tensor maps = with_dense_rows(prototypes, kType);
    // With no prototypes nothing is read of the coefficients, but their pointer still says that maps are mixed.
    const Tensor mix = maps.size(0) ? coefficients.to(kType).contiguous() : empty_output({1}, kType);
    const Plan<T> plan(maps, boxes.size(0), {size, via, crop}, boxes);
    plan.paint(plan.cut(maps.size(0)), into<T>(output, threshold), mix.const_data_ptr<T>());
  });
  return output;
}

std::vector<Tensor> assemble_backward(const Tensor& grad, const Tensor& prototypes, const Tensor& coefficients,
                                      const Tensor& boxes, Sizes size, Threshold threshold, OptionalSizes via,
                                      OptionalSizes crop, std::array<bool, 2> needed) {
  checks::assemble_masks(prototypes, coefficients, boxes, {size, via, crop}, threshold).check_grad(grad);
  return with_compute_type(grad.scalar_type(), [&](auto element) {
    const Plan<decltype(element)> plan(prototypes, boxes.size(0), {size, via, crop}, boxes);
    return product_gradients(plan.pull_back(grad), prototypes, coefficients, plan.source_windows(), needed);
  });
}

Tensor stability(const Tensor& logits, Sizes size, double threshold, double offset, OptionalSizes via,
                 OptionalSizes crop) {
  const Tensor output = allocate(checks::mask_stability(logits, {size, via, crop}));
  if (is_tall_and_thin(size)) {
    return stability(logits.mT(), *OnItsSide(size), threshold, offset, OnItsSide(via).or_none(),
                     OnItsSide(crop).or_none());
  }
  std::vector<int64_t> totals(2 * logits.size(0));
  with_compute_type(logits.scalar_type(), [&](auto element) {
    using T = decltype(element);
    const Plan<T> plan(logits, logits.size(0), {size, via, crop});
    const Bands bands = plan.cut_alone_or_stacked();
    const size_t per_band = 2 * bands.stack_size;
    std::vector<int64_t> counts(per_band * bands.list.size());
    plan.paint(bands, {RouteOutput<T>::kCounts, counts.data(), at::kLong, static_cast<T>(threshold + offset),
                       static_cast<T>(threshold - offset)});
    for (size_t band = 0; band < bands.list.size(); ++band) {
      const size_t first = per_band * bands.list[band].index;
      for (size_t i = 0; i < std::min(per_band, totals.size() - first); ++i)
        totals[first + i] += counts[band * per_band + i];
    }
  });
  float* ratios = output.mutable_data_ptr<float>();
  for (size_t i = 0; i < totals.size(); i += 2) {
    ratios[i / 2] = totals[i + 1] ? static_cast<float>(totals[i]) / static_cast<float>(totals[i + 1]) : 0;
  }
  return output;
}

Tensor argmax(const Tensor& scores, Sizes size, OptionalSizes via, OptionalSizes crop) {
  const Tensor output = allocate(checks::resize_argmax(scores, {size, via, crop}));
  if (scores.size(-3) == 1) {  // the only class wins everywhere
    fill_bytes(output, 0);
    return output;
  }
  map_huge_pages(output);
  with_compute_type(scores.scalar_type(), [&](auto element) {
    Plan<decltype(element)>(scores, scores.dim() == 4 ? scores.size(0) : 1, {size, via, crop}).label(output);
  });
  return output;
}

Tensor paste(const Tensor& masks, const Tensor& boxes, Sizes size, Threshold threshold, bool aligned) {
  const Tensor output = allocate(checks::paste_masks(masks, boxes, size, threshold));
  with_compute_type(masks.scalar_type(), [&](auto element) {
    using T = decltype(element);
    const RouteOutput<T> target = into<T>(output, threshold, RouteOutput<T>::kAtLeast);
    fill_bytes(output, threshold && T(0) >= target.threshold);
    const Plan<T> plan(masks, boxes, size, aligned);
    plan.paint(plan.cut(), target);
  });
  return output;
}

std::vector<Tensor> paste_backward(const Tensor& grad, const Tensor& masks, const Tensor& boxes, Sizes size,
                                   Threshold threshold, bool aligned, std::array<bool, 1> needed) {
  checks::paste_masks(masks, boxes, size, threshold).check_grad(grad);
  if (!needed[0]) return {};
  return {with_compute_type(masks.scalar_type(), [&](auto element) {
    return Plan<decltype(element)>(masks, boxes, size, aligned).pull_back(grad).to(masks.scalar_type());
  })};
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, CPU, m) {
  m.impl("resize_masks", TORCH_FN(resize));
  m.impl("_resize_masks_backward", TORCH_FN(resize_backward));
  m.impl("assemble_masks", TORCH_FN(assemble));
  m.impl("_assemble_masks_backward", TORCH_FN(assemble_backward));
  m.impl("mask_stability", TORCH_FN(stability));
  m.impl("resize_argmax", TORCH_FN(argmax));
  m.impl("paste_masks", TORCH_FN(paste));
  m.impl("_paste_masks_backward", TORCH_FN(paste_backward));
}

}  // namespace mylib::cpu
