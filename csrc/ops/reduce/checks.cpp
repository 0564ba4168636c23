#include "ops/reduce/checks.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>

#include <algorithm>

#include "ops/base/arguments.h"

namespace mylib::checks {
namespace {

bool is_supported(at::ScalarType type) {
  return type == at::kFloat || type == at::kDouble || type == at::kHalf || type == at::kBFloat16 || type == at::kBool ||
         type == at::kByte || type == at::kChar || type == at::kShort || type == at::kInt || type == at::kLong;
}

bool surely(const c10::SymBool& condition) {
  return condition.guard_or_false(__FILE__, __LINE__);
}

// Dense strides that order the dimensions as those of `tensor` do. Expanded and size-1 dimensions keep their place.
c10::SymDimVector dense_strides_like(const at::Tensor& tensor) {
  const auto sizes = tensor.sym_sizes(), strides = tensor.sym_strides();
  c10::DimVector order, movable;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    order.push_back(dim);
    if (!surely(sizes[dim].sym_le(1)) && !surely(strides[dim].sym_eq(0))) movable.push_back(dim);
  }
  for (size_t sorted = 1; sorted < movable.size(); ++sorted) {
    for (size_t i = sorted; i > 0; --i) {
      int64_t &outer = order[movable[i - 1]], &inner = order[movable[i]];
      // Not `<`: of strides that grow with a data-dependent size, tracing can only prove `<=`.
      if (!surely(strides[outer].sym_le(strides[inner])) || surely(strides[outer].sym_eq(strides[inner]))) break;
      std::swap(outer, inner);
    }
  }
  c10::SymDimVector dense(order.size());
  c10::SymInt step = 1;
  for (auto dim = order.rbegin(); dim != order.rend(); ++dim) {
    dense[*dim] = step;
    step *= sizes[*dim].max(1);
  }
  return dense;
}

bool continues(const ReduceAxis& inner, const ReduceAxis& outer) {
  const ReduceOffsets end = inner.stride * inner.size, &step = outer.stride;
  return end.input == step.input && end.result == step.result && end.grad == step.grad &&
         end.grad_input == step.grad_input;
}

ReduceAxes sorted_and_merged(ReduceAxes axes) {
  // An expanded axis goes last: it has nothing to vectorise over.
  const auto rank = [](const ReduceAxis& axis) {
    return std::pair(static_cast<uint64_t>(axis.stride.input - 1), axis.stride.grad_input + axis.stride.result);
  };
  std::sort(axes.begin(), axes.end(), [&](const ReduceAxis& a, const ReduceAxis& b) { return rank(a) < rank(b); });
  ReduceAxes merged;
  for (const ReduceAxis& axis : axes) {
    if (!merged.empty() && continues(merged.back(), axis)) {
      merged.back().size *= axis.size;
    } else {
      merged.push_back(axis);
    }
  }
  if (merged.empty()) merged.emplace_back();
  return merged;
}

}  // namespace

int64_t position_count(const ReduceAxes& axes) {
  int64_t count = 1;
  for (const ReduceAxis& axis : axes) count *= axis.size;
  return count;
}

Reduction::Reduction(const at::Tensor& input, at::OptionalIntArrayRef dim, bool keepdim, bool largest)
    : input_(input), op_(largest ? "reduce_max" : "reduce_min"), keepdim_(keepdim), largest_(largest) {
  TORCH_CHECK_TYPE(
      is_supported(input.scalar_type()), op_,
      ": input must be float64, float32, float16, bfloat16, int64, int32, int16, int8, uint8 or bool, got ",
      input.scalar_type());
  const int64_t rank = std::max<int64_t>(input.dim(), 1);  // as in torch, a scalar takes dim 0 and -1
  is_reduced_.assign(rank, !dim.has_value());
  if (dim.has_value()) {
    TORCH_CHECK_VALUE(!dim->empty(), op_, ": dim must name a dimension, got (); dim=None reduces over all of them");
    for (const int64_t named : *dim) {
      TORCH_CHECK_INDEX(-rank <= named && named < rank, op_, ": dim must be from ", -rank, " to ", rank - 1,
                        " for an input of shape ", input.sym_sizes(), ", got ", named);
      bool& reduced = is_reduced_[named < 0 ? named + rank : named];
      TORCH_CHECK_VALUE(!reduced, op_, ": dim must name each dimension once, got ", *dim);
      reduced = true;
    }
  }
  for (int64_t i = 0; i < input.dim(); ++i) {
    if (!reduces(i)) continue;
    MYLIB_CHECK_SIZES(input.sym_size(i).sym_gt(0), op_, ": input must have elements along the reduced dimension ", i,
                      ", got shape ", input.sym_sizes());
  }
}

int Reduction::mantissa_bits() const {
  const auto dtype = input_.scalar_type();
  return dtype == at::kDouble ? 52 : dtype == at::kFloat ? 23 : dtype == at::kHalf ? 10 : 7;
}

c10::SymDimVector Reduction::result_sizes() const {
  c10::SymDimVector sizes;
  for (int64_t dim = 0; dim < input_.dim(); ++dim) {
    if (keepdim_ || !reduces(dim)) sizes.push_back(reduces(dim) ? c10::SymInt(1) : input_.sym_size(dim));
  }
  return sizes;
}

at::Tensor Reduction::empty_result() const {
  return at::empty_symint(result_sizes(), input_.options());
}

at::Tensor Reduction::empty_grad_input(const at::Tensor& grad, const at::Tensor& result) const {
  check_floating(op_, "input", input_);
  const c10::SymDimVector sizes = result_sizes();
  for (const auto& [name, tensor] : {std::pair("grad", &grad), std::pair("result", &result)}) {
    check_shape(op_, name, *tensor, sizes);
    check_same_device(op_, name, *tensor, "input", input_);
    TORCH_CHECK_TYPE(tensor->scalar_type() == input_.scalar_type(), op_, ": ", name, " must be ", input_.scalar_type(),
                     ", as input is, got ", tensor->scalar_type());
  }
  return at::empty_strided_symint(input_.sym_sizes(), dense_strides_like(input_), input_.options());
}

ReduceLayout Reduction::layout(const at::Tensor& result, const at::Tensor& grad, const at::Tensor& grad_input) const {
  const bool backward = grad.defined();
  ReduceAxes kept, reduced;
  for (int64_t dim = 0, result_dim = 0; dim < input_.dim(); ++dim) {
    ReduceAxis axis{input_.size(dim), {input_.stride(dim), 0, 0, backward ? grad_input.stride(dim) : 0}};
    if (!reduces(dim)) {
      axis.stride.result = result.stride(result_dim);
      axis.stride.grad = backward ? grad.stride(result_dim) : 0;
    }
    result_dim += keepdim_ || !reduces(dim);
    const bool only_repeats = reduces(dim) && !backward && axis.stride.input == 0;
    if (axis.size > 1 && !only_repeats) (reduces(dim) ? reduced : kept).push_back(axis);
  }
  return {sorted_and_merged(std::move(kept)), sorted_and_merged(std::move(reduced))};
}

}  // namespace mylib::checks
