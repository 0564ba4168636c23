#pragma once

#include "cuda/base/types.h"

namespace mylib::cuda {

// [count, rows, columns] to [count, columns, rows]. The source holds the target's dtype or, `from_sums`, that of sums.
struct Transposition {
  const void* source;
  void* target;
  Dtype dtype;
  bool from_sums;
  int64_t count, rows, columns;
};

void transpose(Stream stream, const Transposition& matrices);

}  // namespace mylib::cuda
