// Cuts a reduction of any rank and strides into two-dimensional blocks, and those into tasks.
//
// One kept axis gives the lanes and one reduced axis the runs. A tile is a stretch of lanes: the results that a task
// holds in cache. When tiles are too few for the threads, each is also cut into parts along the reduced positions.
// Maxima of keys and counts of ties are exact, so the cut never shows in a result.
#pragma once

#include <c10/util/FunctionRef.h>

#include "cpu/reduce/simd/reduce.h"
#include "ops/reduce/checks.h"

namespace mylib::cpu {

class ReducePlan {
 public:
  // The most lanes in a block.
  static constexpr int64_t kMaxLanes = 4096;

  struct Tile {
    ReduceOffsets start;
    ReduceAxis lanes;
  };

  ReducePlan(checks::ReduceLayout layout, int64_t element_size, bool backward);

  int64_t tile_count() const { return tile_count_; }
  int64_t tile_size() const { return tile_size_; }
  int64_t parts() const { return parts_; }

  // Few lanes with no gap between their steps fill vectors badly, so a block takes this many steps side by side:
  // its lane `i` then belongs to the tile's lane `i % tile.lanes.size`.
  int64_t copies() const { return copies_; }

  // The run, if it covers all reduced positions and tiles have one part. Otherwise null.
  const ReduceAxis* only_run() const { return reduced_.size() == 1 && parts_ == 1 ? &reduced_.front() : nullptr; }

  // Calls `run(tile, index)` on torch's threads, where `index` is the tile's number × `parts` + the part's.
  void for_each_task(int64_t parts, c10::function_ref<void(const Tile&, int64_t)> run) const;

  // Calls `visit(block, start)` for the blocks that make up the part of the task `index`.
  void for_each_block(const Tile& tile, int64_t index,
                      c10::function_ref<void(const ReduceBlock&, const ReduceOffsets&)> visit) const;

 private:
  checks::ReduceAxes kept_, reduced_;  // the lanes and the runs come first
  int64_t reduced_count_, tile_size_, tiles_per_line_, tile_count_, batches_ = 1, parts_ = 1, copies_ = 1;
  bool threaded_;
};

}  // namespace mylib::cpu
