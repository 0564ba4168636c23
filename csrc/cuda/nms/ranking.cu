// One pass over the scores appends those above the threshold to their list, in any order. A merge sort follows, whose
// work depends on the number appended: a block sorts a run by counting, and each later launch merges pairs of runs, a
// thread finding its candidate's place by bisection. No two candidates compare equal, so the result is always the same.
#include "cuda/nms/ranking.h"

#include "common/box_iou.h"
#include "cuda/base/collective.cuh"
#include "cuda/base/launch.cuh"

namespace mylib::cuda {
namespace {

constexpr int kThreads = 512;  // and the length of the first runs
constexpr int kBlocksPerMultiprocessor = 4;

template <typename Key>
struct alignas(2 * sizeof(Key)) Candidate {
  Key key;
  uint32_t index;

  __device__ bool precedes(const Candidate& other) const {
    return key < other.key || (key == other.key && index < other.index);
  }
};

// Calls visit(list, first) for this block's stretches of kThreads items, of the `size(list)` in each list.
template <typename Size, typename Visit>
__device__ void for_each_stretch(int64_t lists, int blocks_per_list, Size size, Visit visit) {
  for (int64_t task : block_stride(lists * blocks_per_list)) {
    const int64_t list = task / blocks_per_list, end = size(list);
    for (int64_t first = task % blocks_per_list * kThreads; first < end; first += blocks_per_list * kThreads) {
      visit(list, first);
    }
  }
}

template <typename T, typename Key>
__global__ void __launch_bounds__(kThreads) append_kernel(Ranking r, int blocks_per_list, Candidate<Key>* candidates) {
  const T threshold = T(r.threshold);
  const auto append = [&](int64_t list, int64_t first) {
    const int64_t index = first + threadIdx.x;
    const T score = index < r.length ? static_cast<const T*>(r.scores)[list * r.length + index] : threshold;
    const uint32_t passing = __ballot_sync(kFullWarp, score > threshold);
    if (!passing) return;
    uint32_t start = 0;
    if (lane_index() == 0) start = atomicAdd(&r.counts[list], uint32_t(__popc(passing)));
    const uint32_t place = __shfl_sync(kFullWarp, start, 0) + __popc(passing & ((1u << lane_index()) - 1));
    if (score > threshold) candidates[list * r.length + place] = {score_key(score), uint32_t(index)};
  };
  for_each_stretch(r.lists, blocks_per_list, [&](int64_t) { return r.length; }, append);
}

// A sorting step writes candidates for the next, or the order if `target` is null.
template <typename Key>
__device__ void put(const Ranking& r, Candidate<Key>* target, int64_t place, const Candidate<Key>& candidate) {
  if (target) {
    target[place] = candidate;
  } else {
    r.order[place] = candidate.index;
  }
}

template <typename Key>
__global__ void __launch_bounds__(kThreads)
    sort_runs_kernel(Ranking r, int blocks_per_list, const Candidate<Key>* source, Candidate<Key>* target) {
  __shared__ Candidate<Key> run[kThreads];
  const auto sort_run = [&](int64_t list, int64_t first) {
    const int size = int(lesser<int64_t>(kThreads, r.counts[list] - first));
    if (int(threadIdx.x) < size) run[threadIdx.x] = source[list * r.length + first + threadIdx.x];
    __syncthreads();
    if (int(threadIdx.x) < size) {
      const Candidate<Key> own = run[threadIdx.x];
      int rank = 0;
      for (int i = 0; i < size; ++i) rank += run[i].precedes(own);
      put(r, target, list * r.length + first + rank, own);
    }
    __syncthreads();
  };
  for_each_stretch(r.lists, blocks_per_list, [&](int64_t list) { return r.counts[list]; }, sort_run);
}

// `run` is a power of two.
template <typename Key>
__global__ void __launch_bounds__(kThreads)
    merge_kernel(Ranking r, int blocks_per_list, int64_t run, const Candidate<Key>* source, Candidate<Key>* target) {
  const auto merge = [&](int64_t list, int64_t first) {
    const int64_t index = first + threadIdx.x, count = r.counts[list];
    if (index >= count) return;
    const Candidate<Key>* candidates = source + list * r.length;
    const Candidate<Key> own = candidates[index];
    const int64_t other_run = (index ^ run) & -run;
    int64_t before = 0;  // of the other run, which may be short or absent
    for (int64_t end = lesser(run, count - other_run); before < end;) {
      const int64_t middle = (before + end) / 2;
      if (candidates[other_run + middle].precedes(own)) {
        before = middle + 1;
      } else {
        end = middle;
      }
    }
    put(r, target, list * r.length + (index & ~run) + before, own);
  };
  for_each_stretch(r.lists, blocks_per_list, [&](int64_t list) { return r.counts[list]; }, merge);
}

template <typename T>
void rank(Stream stream, const Ranking& r, void* workspace) {
  using Key = decltype(score_key(T()));
  const int blocks_per_list =
      int(std::min(ceil_div<int64_t>(r.length, kThreads),
                   ceil_div<int64_t>(stream.multiprocessors * kBlocksPerMultiprocessor, r.lists)));
  const Grid grid = grid_for_blocks(stream, r.lists * blocks_per_list, kThreads);
  auto* source = static_cast<Candidate<Key>*>(workspace);
  auto* spare = source + r.lists * r.length;
  const auto target_for = [&](int64_t sorted_run) { return sorted_run < r.length ? spare : nullptr; };

  launch(append_kernel<T, Key>, stream, grid, r, blocks_per_list, source);
  launch(sort_runs_kernel<Key>, stream, grid, r, blocks_per_list, source, target_for(kThreads));
  for (int64_t run = kThreads; run < r.length; run *= 2) {
    std::swap(source, spare);
    launch(merge_kernel<Key>, stream, grid, r, blocks_per_list, run, source, target_for(2 * run));
  }
}

}  // namespace

int64_t ranking_workspace_bytes(const Ranking& ranking) {
  const int64_t bytes = ranking.are_double ? sizeof(Candidate<uint64_t>) : sizeof(Candidate<uint32_t>);
  return 2 * ranking.lists * ranking.length * bytes;
}

void launch_ranking(Stream stream, const Ranking& ranking, void* workspace) {
  ranking.are_double ? rank<double>(stream, ranking, workspace) : rank<float>(stream, ranking, workspace);
}

}  // namespace mylib::cuda
