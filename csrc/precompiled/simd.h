// Parsed once for each instruction set. Each source in a simd/ folder still includes what it uses.
#include <ATen/cpu/vec/vec.h>
#include <c10/core/ScalarType.h>
