#pragma once

#include "common/box_pairs.h"
#include "cuda/base/types.h"

namespace mylib::cuda {

// The boxes are doubles if `wide`, and otherwise floats. Only doubles can give `wide_values`.
void launch_pair_values(Stream stream, const Pairs& pairs, bool wide, void* values, bool wide_values);

void launch_pair_gradient(Stream stream, const Pairs& pairs, bool wide, const PairGradient& wanted);

}  // namespace mylib::cuda
