// Copies and products of matrices that fit in cache, on the calling thread.
#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>

#include "cpu/base/isa.h"

namespace mylib::cpu {

// A matrix with adjacent columns, whose rows start `pitch` values apart.
template <typename T>
struct Rows {
  T* data;
  int64_t pitch;

  C10_ALWAYS_INLINE T* operator[](int64_t row) const { return data + row * pitch; }
  C10_ALWAYS_INLINE Rows from(int64_t row, int64_t column = 0) const { return {data + row * pitch + column, pitch}; }
  C10_ALWAYS_INLINE operator Rows<const T>() const { return {data, pitch}; }
};

// A matrix inside a tensor. Its dtype is the compute type or, beside float, a half type.
struct StoredMatrix {
  void* data;
  c10::ScalarType dtype;
  int64_t row_stride, column_stride;
};

// The product of an m by k and a k by n matrix.
struct ProductSize {
  int64_t m, n, k;
};

// Memory to bring into cache during a product, which leaves the bus idle. Each block of the product fetches a row.
struct Lookahead {
  struct Region {
    const char* data;
    int64_t rows, row_bytes, pitch_bytes;
  };
  Region regions[3];
};

template <Isa, typename T>
struct MatrixKernels {
  static int64_t lanes();

  // `multiply` is fastest when n is a multiple of this.
  static int64_t panel_width();

  // `count` is a multiple of the vector width.
  static void fill(T* target, int64_t count, T value);

  static void read(Rows<T> target, StoredMatrix source, int64_t rows, int64_t columns);
  static void write(StoredMatrix target, Rows<const T> source, int64_t rows, int64_t columns);

  // Rounds to bfloat16, and puts each value of an even row in one word with the one below it, or with 0 in the last.
  static void pair_rows(Rows<uint32_t> target, Rows<const T> source, int64_t rows, int64_t columns);

  // c = a b, or c += a b. n is rounded up to whole vectors, for which b and c must have room. The value of an element
  // does not depend on m, n or its place in the matrix.
  static void multiply(Rows<T> c, Rows<const T> a, Rows<const T> b, ProductSize size, bool accumulate,
                       Lookahead& ahead);

  // c += a bᵀ, for an n that would not fill a vector. Here k is rounded up, and both operands are padded with zeros.
  static void add_row_products(Rows<T> c, Rows<const T> a, Rows<const T> b, ProductSize size);
};

}  // namespace mylib::cpu
