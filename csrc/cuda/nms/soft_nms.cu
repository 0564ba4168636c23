// Each pick depends on the last, so one block makes them all. One pass over the scores applies a pick and finds the
// next. A thread reads and writes its own scores only, and marks a box that is out of the running with NaN.
#include "cuda/nms/soft_nms.h"

#include "cuda/base/collective.cuh"
#include "cuda/base/launch.cuh"

namespace mylib::cuda {
namespace {

constexpr int kThreads = 512;

struct Better {
  __device__ Contender operator()(const Contender& a, const Contender& b) const { return b.beats(a) ? b : a; }
};

template <typename T>
__global__ void __launch_bounds__(kThreads) pick_boxes(const Box<T>* boxes, SoftDecay<T> decay, SoftNmsBuffers b) {
  Contender pick = Contender::none();
  int64_t taken = 0;
  for (; taken < b.max_output; ++taken) {
    const Box<T> picked = pick.exists() ? boxes[pick.index] : Box<T>{};  // an empty box lowers nothing
    Contender best = Contender::none();
    for (int64_t i = threadIdx.x; i < b.count; i += blockDim.x) {
      double score = b.scores[i];
      if (!decay.survives(score)) continue;
      if (i == pick.index) {
        b.scores[i] = score = NAN;
      } else if (const T iou = box_iou(picked, boxes[i]); iou > decay.harmless_iou) {
        if (!b.labels || b.labels[i] == b.labels[pick.index]) b.scores[i] = score *= decay.factor(iou);
      }
      if (decay.survives(score)) best = Better{}(best, {score, static_cast<uint32_t>(i)});
    }
    pick = block_reduce(best, Better{});
    if (!pick.exists()) break;
    if (threadIdx.x == 0) b.indices[taken] = pick.index, b.lowered[taken] = pick.score;
  }
  if (threadIdx.x == 0) *b.taken = taken;
}

}  // namespace

template <typename T>
void launch_soft_nms(Stream stream, const Box<T>* boxes, const SoftDecay<T>& decay, const SoftNmsBuffers& buffers) {
  const auto threads = static_cast<unsigned>(std::min<int64_t>(kThreads, round_up<int64_t>(buffers.count, kWarpSize)));
  launch(pick_boxes<T>, stream, grid_for_blocks(stream, 1, threads), boxes, decay, buffers);
}

template void launch_soft_nms(Stream, const Box<float>*, const SoftDecay<float>&, const SoftNmsBuffers&);
template void launch_soft_nms(Stream, const Box<double>*, const SoftDecay<double>&, const SoftNmsBuffers&);

}  // namespace mylib::cuda
