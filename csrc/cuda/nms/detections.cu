// Turns the survivors of multiclass_nms into its padded results, a thread for each place.
#include "cuda/base/launch.cuh"
#include "cuda/nms/nms.h"

namespace mylib::cuda {
namespace {

__device__ void copy_or_clear(char* target, const char* source, int64_t row, int64_t bytes) {
  for (int64_t i = 0; i < bytes; ++i) target[i] = row < 0 ? 0 : source[row * bytes + i];
}

__global__ void gather_detections(NmsLists s, DetectionGather g) {
  for (int64_t i : grid_stride(s.lists * g.max_output)) {
    const int64_t list = i / g.max_output, place = i % g.max_output;
    const int64_t pair = place < s.counts[list] ? s.kept[list * s.max_output + place] : -1;
    const int64_t row = list * s.length + pair;
    g.indices[i] = pair < 0 ? -1 : pair / s.classes;
    g.labels[i] = pair < 0 ? -1 : pair % s.classes;
    copy_or_clear(g.kept_boxes + i * g.box_bytes, g.boxes, pair < 0 ? -1 : row / s.candidates_per_shape, g.box_bytes);
    copy_or_clear(g.kept_scores + i * g.score_bytes, g.scores, pair < 0 ? -1 : row, g.score_bytes);
  }
}

}  // namespace

void launch_gather_detections(Stream stream, const NmsLists& lists, const DetectionGather& gather) {
  launch(gather_detections, stream, grid_for_threads(stream, lists.lists * gather.max_output), lists, gather);
}

}  // namespace mylib::cuda
