// A score's rank is the number of better ones. For a list of up to 12,288 that number is simply counted, in one launch.
//
// Longer lists get a merge sort: a block sorts a run by counting, and each later launch merges pairs of runs, a thread
// finding its candidate's place by bisection. With a threshold, a pass over the scores first appends those above it to
// their list, in any order, and the sort's work depends on the number appended. No two candidates compare equal, so the
// result is always the same.
#include "cuda/nms/ranking.h"

#include "common/box_iou.h"
#include "cuda/base/collective.cuh"
#include "cuda/base/launch.cuh"

namespace mylib::cuda {
namespace {

constexpr int kThreads = 512;  // and the length of the first runs
constexpr int kBlocksPerMultiprocessor = 4;
constexpr int kStagedKeys = 4 * kThreads;
constexpr int64_t kLongestCounted = 6 * kStagedKeys;

bool is_counted(const Ranking& r) {
  return !r.counts && r.length <= kLongestCounted;
}

__device__ int64_t ranked_in(const Ranking& r, int64_t list) {
  return r.counts ? r.counts[list] : r.length;
}

// A block ranks 32 scores, one for each lane, and its warps share out the others.
template <typename T, typename Key>
__global__ void __launch_bounds__(kThreads) count_better_kernel(const T* scores, int length, int64_t* order) {
  struct alignas(16) Group {
    Key keys[kWarpSize];
  };
  __shared__ Group staged[kStagedKeys / kWarpSize];
  __shared__ int ranks[kWarpSize];
  for (int64_t task : block_stride(ceil_div(length, int{kWarpSize}))) {
    const int own_first = int(task) * kWarpSize, index = own_first + lane_index();
    const Key key = score_key(scores[lesser(index, length - 1)]);
    if (warp_index() == 0) ranks[lane_index()] = 0;
    int better = 0;
    for (int first = 0; first < length; first += kStagedKeys) {
#pragma unroll
      for (int step = 0; step < kStagedKeys; step += kThreads) {
        const int i = step + threadIdx.x;
        staged[i / kWarpSize].keys[lane_index()] = first + i < length ? score_key(scores[first + i]) : ~Key(0);
      }
      __syncthreads();
      for (int i = warp_index() * kWarpSize; i < lesser(int{kStagedKeys}, length - first); i += kThreads) {
        const Key* keys = staged[i / kWarpSize].keys;
        const Key bound = key + (first + i < own_first);  // a tie goes to the lower index
#pragma unroll
        for (int k = 0; k < kWarpSize; ++k) better += keys[k] < bound;
        for (int k = 0; first + i == own_first && k < lane_index(); ++k) better += keys[k] == key;
      }
      __syncthreads();
    }
    atomicAdd(&ranks[lane_index()], better);
    __syncthreads();
    if (warp_index() == 0 && index < length) order[ranks[lane_index()]] = index;
  }
}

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

// Without a threshold nothing was appended, and the candidates are the scores themselves.
template <typename T, typename Key>
__global__ void __launch_bounds__(kThreads)
    sort_runs_kernel(Ranking r, int blocks_per_list, const Candidate<Key>* source, Candidate<Key>* target) {
  __shared__ Candidate<Key> run[kThreads];
  const auto sort_run = [&](int64_t list, int64_t first) {
    const int size = int(lesser<int64_t>(kThreads, ranked_in(r, list) - first));
    if (const int64_t i = list * r.length + first + threadIdx.x; int(threadIdx.x) < size) {
      run[threadIdx.x] =
          r.counts ? source[i] : Candidate<Key>{score_key(static_cast<const T*>(r.scores)[i]), uint32_t(i)};
    }
    __syncthreads();
    if (int(threadIdx.x) < size) {
      const Candidate<Key> own = run[threadIdx.x];
      int rank = 0;
      for (int i = 0; i < size; ++i) rank += run[i].precedes(own);
      put(r, target, list * r.length + first + rank, own);
    }
    __syncthreads();
  };
  for_each_stretch(r.lists, blocks_per_list, [&](int64_t list) { return ranked_in(r, list); }, sort_run);
}

// `run` is a power of two.
template <typename Key>
__global__ void __launch_bounds__(kThreads)
    merge_kernel(Ranking r, int blocks_per_list, int64_t run, const Candidate<Key>* source, Candidate<Key>* target) {
  const auto merge = [&](int64_t list, int64_t first) {
    const int64_t index = first + threadIdx.x, count = ranked_in(r, list);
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
  for_each_stretch(r.lists, blocks_per_list, [&](int64_t list) { return ranked_in(r, list); }, merge);
}

template <typename T>
void rank(Stream stream, const Ranking& r, void* workspace) {
  using Key = decltype(score_key(T()));
  if (is_counted(r)) {
    const Grid grid = grid_for_blocks(stream, ceil_div<int64_t>(r.length, kWarpSize), kThreads);
    return launch(count_better_kernel<T, Key>, stream, grid, static_cast<const T*>(r.scores), int(r.length), r.order);
  }
  const int blocks_per_list =
      int(std::min(ceil_div<int64_t>(r.length, kThreads),
                   ceil_div<int64_t>(stream.multiprocessors * kBlocksPerMultiprocessor, r.lists)));
  const Grid grid = grid_for_blocks(stream, r.lists * blocks_per_list, kThreads);
  auto* source = static_cast<Candidate<Key>*>(workspace);
  auto* spare = source + r.lists * r.length;
  const auto target_for = [&](int64_t sorted_run) { return sorted_run < r.length ? spare : nullptr; };

  if (r.counts) launch(append_kernel<T, Key>, stream, grid, r, blocks_per_list, source);
  launch(sort_runs_kernel<T, Key>, stream, grid, r, blocks_per_list, source, target_for(kThreads));
  for (int64_t run = kThreads; run < r.length; run *= 2) {
    std::swap(source, spare);
    launch(merge_kernel<Key>, stream, grid, r, blocks_per_list, run, source, target_for(2 * run));
  }
}

}  // namespace

int64_t ranking_workspace_bytes(const Ranking& ranking) {
  if (is_counted(ranking)) return 0;
  const int64_t bytes = ranking.are_double ? sizeof(Candidate<uint64_t>) : sizeof(Candidate<uint32_t>);
  return 2 * ranking.lists * ranking.length * bytes;
}

void launch_ranking(Stream stream, const Ranking& ranking, void* workspace) {
  ranking.are_double ? rank<double>(stream, ranking, workspace) : rank<float>(stream, ranking, workspace);
}

}  // namespace mylib::cuda
