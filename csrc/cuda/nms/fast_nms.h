#pragma once

#include "cuda/nms/nms.h"

namespace mylib::cuda {

// Both take one list, whose `order` holds all its candidates. `dropped` and `places` go by rank.

// Sets `dropped`, which must start at 0. For ProbIoU the shapes are rows of five floats or doubles.
void launch_drop_overlapped(Stream stream, const NmsLists& list, bool by_probiou, int32_t* dropped);

// Fills `kept` and `counts`. `places` is the running count of the candidates that are not dropped.
void launch_keep_undropped(Stream stream, const NmsLists& list, const int32_t* dropped, const int64_t* places);

}  // namespace mylib::cuda
