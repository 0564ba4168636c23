// Matrix products on the CPU's bfloat16 instructions, with float sums.
//
// They go through torch's brgemm, which compiles a kernel for each shape and uses AMX where the CPU has it. A
// hand-written AVX-512 product was no faster, and could not use AMX.
#pragma once

#include <c10/util/BFloat16.h>

#include "cpu/base/scratch.h"
#include "cpu/base/simd/matrix_tiles.h"

namespace mylib::cpu {

// One thread's products. They are those of `MatrixKernels::multiply`, but round float operands to bfloat16.
class BFloat16Product {
 public:
  // Whether the CPU has the instructions, and torch will use them.
  static bool is_available();

  BFloat16Product() = default;
  BFloat16Product(const BFloat16Product&) = delete;
  ~BFloat16Product();

  // k is even.
  void multiply(Rows<float> c, Rows<const c10::BFloat16> a, Rows<const float> b, ProductSize size, bool accumulate);
  void multiply(Rows<float> c, Rows<const float> a, Rows<const float> b, ProductSize size, bool accumulate);

 private:
  // A matrix that grows to the largest that was asked for.
  template <typename T>
  class Operand {
   public:
    Rows<T> with_room(int64_t rows, int64_t pitch) {
      if (rows * pitch > capacity_) values_ = Scratch<T>(capacity_ = rows * pitch);
      return {values_.data(), pitch};
    }

   private:
    Scratch<T> values_;
    int64_t capacity_ = 0;
  };

  // `b` has `b_rows` of the k rows, and the others count as zeros.
  void run(Rows<float> c, Rows<const c10::BFloat16> a, Rows<const float> b, int64_t b_rows, ProductSize size,
           bool accumulate);

  Operand<c10::BFloat16> left_;
  Operand<uint32_t> right_;
  bool has_run_ = false;
};

}  // namespace mylib::cpu
