#include "ops/boxes/pairs.h"

#include <ATen/ExpandUtils.h>

#include <cmath>

#include "ops/base/arguments.h"
#include "ops/base/upstream.h"

namespace mylib {
namespace {

using torch::jit::Stack;

// A call's arguments, checked, and the shapes that follow from them.
class PairCall {
 public:
  // `schema` and `values` start at boxes1.
  PairCall(const PairOperator& op, const c10::Argument* schema, c10::ArrayRef<c10::IValue> values)
      : op_(op.name), formula_(op.formula), boxes_{values[0].toTensor(), values[1].toTensor()} {
    for (size_t i = 2; i < values.size(); ++i) read_option(schema[i].name(), values[i]);
    check_boxes("boxes1", boxes_[0], /*may_be_bare=*/true);
    check_boxes("boxes2", boxes_[1], /*may_be_bare=*/paired_);
    checks::check_same_device(op_, "boxes2", boxes_[1], "boxes1", boxes_[0]);
    broadcast_batches();
  }

  at::Tensor empty_result() const { return boxes_[0].new_empty_symint(result_sizes(), result_type()); }

  at::Tensor result(const PairDevice& device) const {
    const Prepared prepared(*this);
    const c10::SymDimVector sizes = value_sizes();
    const bool summed = reduction_ != Reduction::kNone;
    const at::Tensor values = device.values(prepared.pairs, prepared.boxes[0], C10_AS_INTARRAYREF_SLOW(sizes),
                                            summed ? compute_type() : result_type(), summed);
    if (!summed) return values;
    return (reduction_ == Reduction::kMean ? values.mul(prepared.mean_scale()) : values).to(result_type());
  }

  void check_upstream(const at::Tensor& grad) const {
    checks::check_shape(op_, "grad", grad, result_sizes());
    checks::check_floating(op_, "grad", grad);
    checks::check_same_device(op_, "grad", grad, "boxes1", boxes_[0]);
  }

  at::Tensor empty_gradient(int side) const { return boxes_[side].new_empty_symint(boxes_[side].sym_sizes()); }

  std::vector<at::Tensor> gradients(const PairDevice& device, const at::Tensor& grad,
                                    const std::array<bool, 2>& needed) const {
    const Prepared prepared(*this);
    const Pairs& pairs = prepared.pairs;
    const at::Tensor upstream = without_repeats(grad).to(compute_type()).contiguous();
    const int64_t step = upstream.dim() == 0 ? 0 : 1, row_step = paired_ ? step : step * pairs.second.count;
    std::vector<at::Tensor> found;
    for (int side = 0; side < 2; ++side) {
      if (!needed[side]) continue;
      const at::Tensor gradient = prepared.boxes[side].new_empty_symint(expanded_sizes(side));
      device.gradient(pairs, gradient,
                      {side == 0, upstream.const_data_ptr(), row_step * pairs.first.count, side == 0 ? row_step : step,
                       side == 0 ? step : row_step, reduction_ == Reduction::kMean ? prepared.mean_scale() : 1,
                       gradient.mutable_data_ptr()});
      found.push_back(at::sum_to(gradient, boxes_[side].sym_sizes()).to(boxes_[side].scalar_type()));
    }
    return found;
  }

 private:
  // The boxes in the form that kernels read.
  struct Prepared {
    at::Tensor boxes[2];
    Pairs pairs;

    explicit Prepared(const PairCall& call) : pairs{call.formula_, call.options_, call.paired_} {
      const int64_t batch = c10::multiply_integers(C10_AS_INTARRAYREF_SLOW(call.batch_));
      pairs.batch = call.paired_ ? 1 : batch;
      for (int side = 0; side < 2; ++side) {
        const int64_t count = call.paired_ ? batch : call.count_of(side).expect_int();
        at::Tensor rows = call.boxes_[side].to(call.compute_type());
        const bool is_shared = rows.numel() == count * columns_of(call.formula_);
        if (!is_shared) rows = rows.expand_symint(call.expanded_sizes(side));
        boxes[side] = rows.contiguous();
        (side == 0 ? pairs.first : pairs.second) = {boxes[side].const_data_ptr(), count, is_shared};
      }
    }

    // As in torchvision, the mean of no losses is 0.
    double mean_scale() const { return 1.0 / std::max<int64_t>(1, pairs.first.count); }
  };

  void read_option(const std::string& name, const c10::IValue& value) {
    if (name == "paired") {
      paired_ = value.toBool();
    } else if (name == "reduction") {
      paired_ = true, reduction_ = parse_reduction(op_, value.toStringView());
    } else if (name == "fmt") {
      options_.format = parse_box_format(op_, value.toStringView());
    } else if (name == "mode") {
      options_.mode = parse_overlap_mode(op_, value.toStringView());
    } else {
      const double number = value.toDouble();
      TORCH_CHECK_VALUE(number >= 0 && std::isfinite(number), op_, ": ", name, " must be finite and at least 0, got ",
                        number);
      constexpr double kLargestProbIouOption = 1e12;  // products of variances must fit float32
      TORCH_CHECK_VALUE(formula_ != Formula::kProbIou || number <= kLargestProbIouOption, op_, ": ", name,
                        " must be at most ", kLargestProbIouOption, ", got ", number);
      (name == "eps" ? options_.eps : options_.variance_floor) = number;
    }
  }

  void check_boxes(const char* name, const at::Tensor& boxes, bool may_be_bare) const {
    const int columns = columns_of(formula_);
    const bool has_rank = boxes.dim() >= (may_be_bare ? 1 : 2);
    MYLIB_CHECK_SIZES(has_rank ? boxes.sym_size(-1).sym_eq(columns) : c10::SymBool(false), op_, ": ", name,
                      " must have shape [..., N, ", columns, "], got ", boxes.sym_sizes());
    checks::check_coordinates(op_, name, boxes);
  }

  c10::SymIntArrayRef batch_of(int side) const {
    const auto sizes = boxes_[side].sym_sizes();
    return sizes.slice(0, sizes.size() - std::min<size_t>(sizes.size(), paired_ ? 1 : 2));
  }

  void broadcast_batches() {
    const auto first = batch_of(0), second = batch_of(1);
    batch_.resize(std::max(first.size(), second.size()));
    for (size_t back = 1; back <= batch_.size(); ++back) {
      const c10::SymInt a = back <= first.size() ? first[first.size() - back] : 1;
      const c10::SymInt b = back <= second.size() ? second[second.size() - back] : 1;
      const bool first_repeats = TORCH_GUARD_OR_FALSE(a.sym_eq(1));
      if (!first_repeats && !TORCH_GUARD_OR_FALSE(b.sym_eq(1))) {
        MYLIB_CHECK_SIZES(a.sym_eq(b), op_, ": boxes1 and boxes2 must have ", paired_ ? "shapes" : "batch dimensions",
                          " that broadcast, got ", boxes_[0].sym_sizes(), " and ", boxes_[1].sym_sizes());
      }
      batch_[batch_.size() - back] = first_repeats ? b : a;
    }
  }

  c10::SymInt count_of(int side) const { return boxes_[side].dim() > 1 ? boxes_[side].sym_size(-2) : 1; }

  c10::SymDimVector expanded_sizes(int side) const {
    c10::SymDimVector sizes = batch_;
    if (!paired_) sizes.push_back(count_of(side));
    sizes.push_back(columns_of(formula_));
    return sizes;
  }

  c10::SymDimVector value_sizes() const {
    c10::SymDimVector sizes = batch_;
    if (!paired_) sizes.append({count_of(0), count_of(1)});
    return sizes;
  }

  c10::SymDimVector result_sizes() const {
    return reduction_ == Reduction::kNone ? value_sizes() : c10::SymDimVector();
  }

  bool has_boxes_of(at::ScalarType type) const {
    return boxes_[0].scalar_type() == type || boxes_[1].scalar_type() == type;
  }

  at::ScalarType result_type() const { return has_boxes_of(at::kDouble) ? at::kDouble : at::kFloat; }

  // float32 would round large integers. Beside floating boxes they are rounded all the same, as torch does.
  at::ScalarType compute_type() const {
    const bool integers = !boxes_[0].is_floating_point() && !boxes_[1].is_floating_point();
    return integers || formula_ == Formula::kRotatedLoss ? at::kDouble : result_type();
  }

  const char* op_;
  Formula formula_;
  at::Tensor boxes_[2];
  PairOptions options_;
  bool paired_ = false;
  Reduction reduction_ = Reduction::kNone;
  c10::SymDimVector batch_;
};

// Without a device it is the Meta kernel.
class PairKernel final : public c10::OperatorKernel {
 public:
  PairKernel(const PairOperator& op, std::optional<PairDevice> device, bool is_backward)
      : op_(op), device_(device), is_backward_(is_backward) {}

  void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet, Stack* stack) {
    const auto& schema = handle.schema().arguments();
    const c10::ArrayRef<c10::IValue> values = torch::jit::last(*stack, schema.size());
    c10::IValue result = is_backward_ ? c10::IValue(backward(schema.data(), values)) : forward(schema.data(), values);
    torch::jit::drop(*stack, schema.size());
    stack->push_back(std::move(result));
  }

 private:
  at::Tensor forward(const c10::Argument* schema, c10::ArrayRef<c10::IValue> values) const {
    const PairCall call(op_, schema, values);
    return device_ ? call.result(*device_) : call.empty_result();
  }

  std::vector<at::Tensor> backward(const c10::Argument* schema, c10::ArrayRef<c10::IValue> values) const {
    const PairCall call(op_, schema + 1, values.slice(1, values.size() - 2));
    const at::Tensor& grad = values.front().toTensor();
    const auto needed = values.back().to<std::array<bool, 2>>();
    call.check_upstream(grad);
    if (device_) return call.gradients(*device_, grad, needed);
    std::vector<at::Tensor> found;
    for (int side = 0; side < 2; ++side) {
      if (needed[side]) found.push_back(call.empty_gradient(side));
    }
    return found;
  }

  const PairOperator op_;
  const std::optional<PairDevice> device_;
  const bool is_backward_;
};

void register_kernels(torch::Library& library, std::optional<PairDevice> device) {
  for (const PairOperator& op : kPairOperators) {
    for (const bool is_backward : {false, true}) {
      library.impl(is_backward ? backward_name(op).c_str() : op.name,
                   torch::CppFunction::makeFromBoxedFunctor(std::make_unique<PairKernel>(op, device, is_backward)));
    }
  }
}

}  // namespace

void register_pair_kernels(torch::Library& library, PairDevice device) {
  register_kernels(library, device);
}

TORCH_LIBRARY_FRAGMENT(mylib, m) {
  for (const PairOperator& op : kPairOperators) {
    const std::string arguments = std::string("Tensor boxes1, Tensor boxes2, ") + op.options;
    m.def((op.name + ("(" + arguments + ") -> Tensor")).c_str(), {at::Tag::pt2_compliant_tag});
    m.def((backward_name(op) + "(Tensor grad, " + arguments + ", bool[2] needed=[True, True]) -> Tensor[]").c_str(),
          {at::Tag::pt2_compliant_tag});
  }
}

TORCH_LIBRARY_IMPL(mylib, Meta, m) {
  register_kernels(m, std::nullopt);
}

}  // namespace mylib
