// What an operator's .cpp (tensors, no CUDA headers) and its .cu (CUDA, no torch headers) both see.
#pragma once

#include <cstdint>

namespace mylib::cuda {

// Where kernels run. Only a DeviceGuard hands one out, so no launch can miss the guard or the current stream.
struct Stream {
  void* handle;
  int multiprocessors;
};

enum class Dtype { Float64, Float32, Float16, BFloat16, Int64, Int32, Int16, Int8, UInt8, Bool };

constexpr int kWarpSize = 32;
constexpr int kMaxSharedBytes = 48 * 1024;  // what every GPU gives a block without being asked

// A wide load from a misaligned address is a fault on a GPU, and a view can start at any element.
inline bool is_aligned(const void* pointer, int64_t bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

}  // namespace mylib::cuda
