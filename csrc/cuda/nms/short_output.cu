// Greedy suppression that stops after a few survivors, in one launch however long the lists are.
//
// A block takes a list, and goes through its ranked candidates a tile at a time until the output is full. It tests the
// tile against the boxes kept so far, and then settles it a warp at a time: a warp decides its 32 among themselves, and
// the later warps drop what those suppress.
#include "cuda/base/launch.cuh"
#include "cuda/nms/greedy.cuh"

namespace mylib::cuda {
namespace {

constexpr int kTile = 512, kTileWarps = kTile / kWarpSize;

// A bit for each of the `lanes` of `others` that would suppress `item`.
template <typename Shape>
__device__ uint32_t suppressors(const Candidates<Shape>& s, const Item<Shape>* others, uint32_t lanes,
                                const Item<Shape>& item) {
  uint32_t found = 0;
  for (; lanes; lanes &= lanes - 1) {
    const int lane = __ffs(lanes) - 1;
    found |= uint32_t{s.suppresses(others[lane], item)} << lane;
  }
  return found;
}

// `all_kept_items` is [lists, max_output].
template <typename Shape>
__global__ void __launch_bounds__(kTile, 2) select_short_output(Candidates<Shape> s, Item<Shape>* all_kept_items) {
  __shared__ Item<Shape> tile[kTile];
  __shared__ uint32_t kept_lanes[kTileWarps];
  for (int64_t list : block_stride(s.lists)) {
    Item<Shape>* kept_items = all_kept_items + list * s.max_output;
    const int64_t size = candidates_in(s, list);
    int64_t count = 0;
    for (int64_t first = 0; count < s.max_output && first < size; first += blockDim.x) {
      bool open = first + threadIdx.x < size;
      const int64_t index = index_at(s, list, open ? first + threadIdx.x : first);
      const Item<Shape> item = s.item(list, index);
      tile[threadIdx.x] = item;
      for (int64_t k = 0; open && k < count; ++k) open = !s.suppresses(kept_items[k], item);
      __syncthreads();
      const uint32_t earlier_lanes = lowest_bits(lane_index());
      const uint32_t in_own_warp = open ? suppressors(s, tile + warp_index() * kWarpSize, earlier_lanes, item) : 0;
      int64_t place = s.max_output;
      for (int warp = 0; warp < kTileWarps && first + warp * kWarpSize < size && count < s.max_output; ++warp) {
        if (warp == warp_index()) {
          uint32_t lanes = 0;
          settle_warp(open, /*blocked=*/false, in_own_warp, lanes);
          if (lane_index() == 0) kept_lanes[warp] = lanes;
          if (lanes >> lane_index() & 1) place = count + __popc(lanes & earlier_lanes);
        }
        __syncthreads();
        count += __popc(kept_lanes[warp]);
        open = open && !suppressors(s, tile + warp * kWarpSize, kept_lanes[warp], item);
      }
      if (place < s.max_output) {
        s.kept[list * s.max_output + place] = index;
        kept_items[place] = item;
      }
      __syncthreads();  // the next tile reads what was kept, and reuses shared memory
    }
    if (threadIdx.x == 0) s.counts[list] = lesser(count, s.max_output);
  }
}

template <typename Function>
auto with_upright_shape(ShapeKind kind, Function function) {
  return kind == ShapeKind::kDoubleBox ? function(Box<double>{}) : function(Box<float>{});
}

}  // namespace

int64_t short_output_workspace_bytes(const NmsLists& lists) {
  const int64_t item_bytes = with_upright_shape(lists.kind, [](auto shape) { return sizeof(Item<decltype(shape)>); });
  return lists.lists * lists.max_output * item_bytes;
}

void launch_short_output(Stream stream, const NmsLists& lists, void* workspace) {
  const auto threads = static_cast<unsigned>(std::min<int64_t>(kTile, round_up<int64_t>(lists.length, kWarpSize)));
  with_upright_shape(lists.kind, [&](auto shape) {
    using Shape = decltype(shape);
    launch(select_short_output<Shape>, stream, grid_for_blocks(stream, lists.lists, threads), Candidates<Shape>(lists),
           static_cast<Item<Shape>*>(workspace));
  });
}

}  // namespace mylib::cuda
