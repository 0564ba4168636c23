#include "cpu/reduce/plan.h"

#include <algorithm>
#include <numeric>

#include "cpu/base/parallel.h"

namespace mylib::cpu {
namespace {

constexpr int64_t kCacheLine = 64;
constexpr int64_t kTileBytes = 16 << 10;    // of adjacent input; the backward finds it in cache on its second pass
constexpr int64_t kTaskBytes = 64 << 10;    // the least that is worth handing to a thread
constexpr int64_t kBatchesPerThread = 128;  // short, as one that is taken over comes from another core's cache
constexpr int64_t kSmallBlock = 64;         // elements; below this, calling the kernel costs more than running it

void move_longest_to_front(checks::ReduceAxes& axes) {
  const auto longest = std::max_element(axes.begin(), axes.end(), [](auto& a, auto& b) { return a.size < b.size; });
  std::rotate(axes.begin(), longest, longest + 1);
}

bool steps_follow_without_gap(const ReduceAxis& lanes, const ReduceAxis& run) {
  return lanes.stride.input == 1 && run.stride.input == lanes.size &&
         run.stride.grad_input == lanes.size * lanes.stride.grad_input;
}

}  // namespace

ReducePlan::ReducePlan(checks::ReduceLayout layout, int64_t element_size, bool backward)
    : kept_(std::move(layout.kept)), reduced_(std::move(layout.reduced)) {
  const ReduceAxis &lanes = kept_.front(), &run = reduced_.front();
  if (lanes.size * run.size < kSmallBlock) move_longest_to_front(reduced_);
  if (lanes.size * run.size < kSmallBlock) move_longest_to_front(kept_);

  const int64_t per_line = kCacheLine / element_size, kept_count = checks::position_count(kept_);
  const bool lanes_inside = run.size == 1 || lanes.stride.input < run.stride.input;
  const int64_t lane_bytes = element_size * (lanes_inside ? std::max<int64_t>(lanes.stride.input, 1) : run.size);
  const int64_t tile_bytes = backward || lanes_inside ? kTileBytes : kTaskBytes;
  const int64_t most = std::clamp<int64_t>(tile_bytes / lane_bytes, lanes_inside ? per_line : 1, kMaxLanes);
  tile_size_ = ceil_div(lanes.size, ceil_div(lanes.size, most));
  if (most >= per_line) tile_size_ = std::min(round_up(tile_size_, per_line), lanes.size);
  tiles_per_line_ = ceil_div(lanes.size, tile_size_);
  tile_count_ = kept_count / lanes.size * tiles_per_line_;
  reduced_count_ = checks::position_count(reduced_);

  const int64_t whole_lines = per_line / std::gcd(lanes.size, per_line);
  const int64_t copies = whole_lines * ceil_div(4 * per_line, whole_lines * lanes.size);
  if (steps_follow_without_gap(lanes, run) && copies * lanes.size <= most && run.size >= 8 * copies) copies_ = copies;

  const int64_t task_size = kTaskBytes / element_size, threads = thread_count();
  threaded_ = kept_count * reduced_count_ >= 2 * task_size;
  if (threaded_) batches_ = std::min(kept_count * reduced_count_ / task_size, kBatchesPerThread * threads);
  if (threaded_ && tile_count_ < 4 * threads) {
    const int64_t worthwhile = std::min(reduced_count_ / 16, tile_size_ * reduced_count_ / task_size);
    parts_ = std::clamp<int64_t>(worthwhile, 1, threads / std::gcd(tile_count_, threads));
  }
}

void ReducePlan::for_each_task(int64_t parts, c10::function_ref<void(const Tile&, int64_t)> run) const {
  const int64_t count = tile_count_ * parts, batch = ceil_div(count, batches_);
  const auto run_batch = [&](int64_t number) {
    for (int64_t index = number * batch; index < std::min(count, (number + 1) * batch); ++index) {
      const int64_t tile = index / parts, first = tile % tiles_per_line_ * tile_size_;
      const ReduceAxis& lanes = kept_.front();
      const ReduceOffsets line = locate(kept_.data() + 1, kept_.size() - 1, tile / tiles_per_line_);
      run({line + lanes.stride * first, {std::min(tile_size_, lanes.size - first), lanes.stride}}, index);
    }
  };
  parallel_stretches(ceil_div(count, batch), run_batch, threaded_);
}

void ReducePlan::for_each_block(const Tile& tile, int64_t index,
                                c10::function_ref<void(const ReduceBlock&, const ReduceOffsets&)> visit) const {
  const ReduceAxis& run = reduced_.front();
  const int64_t part_size = ceil_div(reduced_count_, parts_), begin = index % parts_ * part_size;
  const int64_t end = std::min(begin + part_size, reduced_count_);
  for (int64_t position = begin, steps; position < end; position += steps) {
    steps = std::min(run.size - position % run.size, end - position);
    const ReduceOffsets start = tile.start + locate(reduced_.data(), reduced_.size(), position);
    const int64_t whole = steps / copies_, left = steps % copies_;
    if (whole > 0) visit({{tile.lanes.size * copies_, tile.lanes.stride}, {whole, run.stride * copies_}}, start);
    if (left > 0) visit({{tile.lanes.size * left, tile.lanes.stride}, {}}, start + run.stride * (steps - left));
  }
}

}  // namespace mylib::cpu
