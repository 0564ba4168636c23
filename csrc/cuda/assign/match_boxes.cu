// A thread takes an anchor through all true boxes. For low-quality matches, blocks first find each true box's highest
// IoU. Both compute every IoU, to the same bits, and store none.
#include "cuda/assign/match_boxes.h"

#include "cuda/base/collective.cuh"
#include "cuda/base/launch.cuh"

namespace mylib::cuda {
namespace {

constexpr int kThreads = 256;

struct Highest {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return outranks(b, a) ? b : a;
  }
};

template <typename T>
__global__ void find_peaks(BoxSets<T> boxes, int64_t parts, T* peaks) {
  for (int64_t task : block_stride(boxes.truth_count * parts)) {
    const Box<T> truth = boxes.truth[task / parts];
    T peak = 0;
    for (int64_t i = task % parts * kThreads + threadIdx.x; i < boxes.anchor_count; i += parts * kThreads) {
      peak = Highest{}(peak, matching_iou(truth, boxes.anchors[i]));
    }
    peak = block_reduce(peak, Highest{});
    if (threadIdx.x == 0) peaks[task] = peak;
  }
}

template <typename T>
__global__ void match_anchors(BoxSets<T> boxes, const T* peaks, T high, T low, int64_t* matches, T* ious) {
  for (int64_t i : grid_stride(boxes.anchor_count)) {
    const Box<T> anchor = boxes.anchors[i];
    T best_iou = 0;
    int64_t best = 0;
    bool at_a_peak = false;
    for (int64_t index = 0; index < boxes.truth_count; ++index) {
      const T iou = matching_iou(boxes.truth[index], anchor);
      if (outranks(iou, best_iou)) best_iou = iou, best = index;
      at_a_peak |= peaks && iou == peaks[index] && claims_anchors(iou);
    }
    matches[i] = at_a_peak ? best : match_by_thresholds(best, best_iou, high, low);
    ious[i] = best_iou;
  }
}

}  // namespace

template <typename T>
void launch_peaks(Stream stream, const BoxSets<T>& boxes, int64_t parts, T* peaks) {
  launch(find_peaks<T>, stream, grid_for_blocks(stream, boxes.truth_count * parts, kThreads), boxes, parts, peaks);
}

template <typename T>
void launch_matches(Stream stream, const BoxSets<T>& boxes, const T* peaks, T high_threshold, T low_threshold,
                    int64_t* matches, T* ious) {
  launch(match_anchors<T>, stream, grid_for_threads(stream, boxes.anchor_count), boxes, peaks, high_threshold,
         low_threshold, matches, ious);
}

template void launch_peaks(Stream, const BoxSets<float>&, int64_t, float*);
template void launch_peaks(Stream, const BoxSets<double>&, int64_t, double*);
template void launch_matches(Stream, const BoxSets<float>&, const float*, float, float, int64_t*, float*);
template void launch_matches(Stream, const BoxSets<double>&, const double*, double, double, int64_t*, double*);

}  // namespace mylib::cuda
