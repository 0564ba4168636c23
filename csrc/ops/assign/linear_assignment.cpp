#include "mylib/linear_assignment.h"

#include <torch/library.h>

#include <algorithm>

#include "ops/assign/linear_assignment_call.h"
#include "ops/base/arguments.h"
#include "ops/base/dispatch.h"

namespace mylib {
namespace {

constexpr const char* kOp = "linear_assignment";

at::Tensor linear_assignment_meta(const at::Tensor& costs, const std::optional<at::Tensor>& counts) {
  return LinearAssignmentCall(costs, counts).empty_result();
}

}  // namespace

LinearAssignmentCall::LinearAssignmentCall(const at::Tensor& costs, const std::optional<at::Tensor>& counts)
    : costs(costs), counts(counts) {
  TORCH_CHECK_VALUE(costs.dim() >= 2, kOp, ": costs must have shape [..., Q, T], got ", costs.sym_sizes());
  checks::check_floating(kOp, "costs", costs);
  if (!counts) return;
  TORCH_CHECK_TYPE(c10::isIntegralType(counts->scalar_type(), /*includeBool=*/false), kOp,
                   ": counts must be of an integer type, got ", counts->scalar_type());
  checks::check_same_device(kOp, "counts", *counts, "costs", costs);
  const c10::SymIntArrayRef batch = costs.sym_sizes().slice(0, costs.dim() - 2);
  bool fits = counts->dim() <= costs.dim() - 2;
  for (int64_t back = 1; fits && back <= counts->dim(); ++back) {
    const c10::SymInt size = counts->sym_size(-back);
    fits = (size.sym_eq(1) | size.sym_eq(batch[batch.size() - back])).expect_true(__FILE__, __LINE__);
  }
  TORCH_CHECK_VALUE(fits, kOp, ": counts must broadcast to shape ", batch, ", got ", counts->sym_sizes());
}

at::Tensor LinearAssignmentCall::empty_result() const {
  c10::SymDimVector sizes(costs.sym_sizes().begin(), costs.sym_sizes().end());
  sizes.erase(sizes.end() - 2);
  return costs.new_empty_symint(sizes, at::kLong);
}

void LinearAssignmentCall::check_limits() const {
  const double shorter = std::min(costs.size(-2), costs.size(-1)), longer = std::max(costs.size(-2), costs.size(-1));
  TORCH_CHECK_VALUE(longer <= 0x1p24 && shorter * shorter * longer <= 0x1p42, kOp,
                    ": costs must have a longer side of at most 2^24, and that side times the square of the shorter "
                    "must be at most 2^42, got shape ",
                    costs.sizes());
}

at::Tensor LinearAssignmentCall::dense_counts() const {
  return counts ? counts->to(at::kLong).expand(costs.sizes().slice(0, costs.dim() - 2)).contiguous() : at::Tensor();
}

at::Tensor ops::linear_assignment(const at::Tensor& costs, const std::optional<at::Tensor>& counts) {
  static const auto op = find_operator<decltype(linear_assignment)>("mylib::linear_assignment");
  return op.call(costs, counts);
}

TORCH_LIBRARY_FRAGMENT(mylib, m) {
  m.def("linear_assignment(Tensor costs, Tensor? counts=None) -> Tensor", {at::Tag::pt2_compliant_tag});
}

TORCH_LIBRARY_IMPL(mylib, Meta, m) {
  m.impl("linear_assignment", TORCH_FN(linear_assignment_meta));
}

}  // namespace mylib
