#include "ops/base/arguments.h"

namespace mylib::checks {
namespace {

bool is_supported_float(at::ScalarType type) {
  return type == at::kFloat || type == at::kDouble || type == at::kHalf || type == at::kBFloat16;
}

}  // namespace

void check_rank(const char* op, const char* name, const at::Tensor& tensor, int64_t rank, const char* layout) {
  TORCH_CHECK_VALUE(tensor.dim() == rank, op, ": ", name, " must have shape ", layout, ", got ", tensor.sym_sizes());
}

void check_shape(const char* op, const char* name, const at::Tensor& tensor, c10::SymIntArrayRef expected) {
  const auto sizes = tensor.sym_sizes();
  bool same = sizes.size() == expected.size();
  for (size_t i = 0; same && i < sizes.size(); ++i) same = sizes[i].sym_eq(expected[i]).expect_true(__FILE__, __LINE__);
  TORCH_CHECK_VALUE(same, op, ": ", name, " must have shape ", expected, ", got ", sizes);
}

void check_floating(const char* op, const char* name, const at::Tensor& tensor) {
  TORCH_CHECK_TYPE(is_supported_float(tensor.scalar_type()), op, ": ", name,
                   " must be float64, float32, float16 or bfloat16, got ", tensor.scalar_type());
}

void check_coordinates(const char* op, const char* name, const at::Tensor& tensor) {
  const auto type = tensor.scalar_type();
  TORCH_CHECK_TYPE(is_supported_float(type) || c10::isIntegralType(type, /*includeBool=*/false), op, ": ", name,
                   " must be float64, float32, float16, bfloat16 or of an integer type, got ", type);
}

void check_same_device(const char* op, const char* name, const at::Tensor& tensor, const char* other_name,
                       const at::Tensor& other) {
  TORCH_CHECK_VALUE(tensor.device() == other.device(), op, ": ", name, " must be on ", other.device(), ", as ",
                    other_name, " is, got ", tensor.device());
}

}  // namespace mylib::checks
