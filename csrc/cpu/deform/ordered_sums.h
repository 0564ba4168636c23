// What lets several tasks add to one gradient in a fixed order.
#pragma once

#include <atomic>
#include <thread>
#include <vector>

#include "cpu/base/simd/matrix_tiles.h"
#include "cpu/base/tensors.h"

namespace mylib::cpu {

// Lets a task wait for a step of an earlier one. Tasks are handed out in order, so that one is running or done; and
// workers allocate before they take a task, so it cannot fail.
class Relay {
 public:
  explicit Relay(int64_t tasks) : steps_done_(tasks) {}

  void finish_step(int64_t task) { steps_done_[task].fetch_add(1, std::memory_order_release); }

  void wait_for(int64_t task, int64_t step) const {
    while (steps_done_[task].load(std::memory_order_acquire) <= step) std::this_thread::yield();
  }

 private:
  std::vector<std::atomic<int64_t>> steps_done_;
};

// Where a gradient is summed: the result itself, unless it has several terms and a type narrower than T.
template <typename T>
class SumTarget {
 public:
  SumTarget(const at::Tensor& result, int64_t terms) : result_(result), sums_(result) {
    if (result.defined() && terms > 1 && !result.dtype().Match<T>()) {
      sums_ = empty_output(result.sizes(), c10::CppTypeToScalarType<T>::value);
    }
  }

  const at::Tensor& sums() const { return sums_; }

  void finish() const {
    if (!sums_.is_same(result_)) result_.copy_(sums_);
  }

 private:
  at::Tensor result_, sums_;
};

template <typename T>
void add_rows(Rows<T> sums, Rows<const T> terms, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; ++row) {
    T* __restrict sum = sums[row];
    const T* term = terms[row];
#pragma omp simd
    for (int64_t i = 0; i < columns; ++i) sum[i] += term[i];
  }
}

}  // namespace mylib::cpu
