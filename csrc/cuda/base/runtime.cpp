#include "cuda/base/runtime.h"

#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAStream.h>

namespace mylib::cuda::detail {

Stream current_stream() {
  const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
  int multiprocessors = 0;
  C10_CUDA_CHECK(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, stream.device_index()));
  return {stream.stream(), multiprocessors};
}

void copy_to_host(void* target, const void* on_device, size_t bytes) {
  // torch's own copy, so that torch.cuda.set_sync_debug_mode sees it.
  c10::cuda::memcpy_and_sync(target, on_device, static_cast<int64_t>(bytes), cudaMemcpyDeviceToHost,
                             c10::cuda::getCurrentCUDAStream());
}

}  // namespace mylib::cuda::detail
