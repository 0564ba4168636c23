#pragma once

#include <algorithm>

#include "cpu/base/scratch.h"
#include "cpu/nms/cells.h"
#include "cpu/nms/simd/buckets.h"

namespace mylib::cpu {
inline namespace CPU_CAPABILITY {

// Kept boxes, filed under each cell that their core touches. Cells are hashed to buckets, so the grid has no edges for
// an outlier to stretch, and a box too large for the cells goes to a level with coarser ones.
template <typename T, bool kIsPlain>
class KeptGrid {
 public:
  KeptGrid(const Candidate<T>* candidates, int64_t count, const Suppression& rule)
      : candidates_(candidates),
        count_(count),
        reach_(rule.reach<T>()),
        cell_size_(choose_cell_size(candidates, count, greater(T(0.7), 3 * reach_.core_fraction()))),
        bucket_mask_(bucket_count(lesser(cell_size_.sparse ? 2 * count : count, 8 * rule.most_filed(count))) - 1),
        row_step_((static_cast<uint32_t>(0.618034 * bucket_mask_) & ~3u) + 1),
        buckets_(bucket_mask_ + 1, rule),
        homes_(count + kLookAhead) {
    T per_x = cell_size_.per_x, per_y = cell_size_.per_y;
    for (int level = 0; level + 1 < kLevels; ++level, per_x /= kLevelRatio, per_y /= kLevelRatio) {
      levels_[level].per_x = per_x, levels_[level].per_y = per_y;
    }
    const T half_x = levels_[0].per_x / 2, half_y = levels_[0].per_y / 2;
    for (int64_t i = 0; i < count; ++i) {
      const Box<T>& box = candidates[i].box;
      homes_[i] = bucket_of(0, cell_at((box.x1 + box.x2) * half_x), cell_at((box.y1 + box.y2) * half_y));
    }
    std::fill_n(homes_.data() + count, kLookAhead, 0);
  }

  // The boxes do not suit a grid, and it has cost more than a tree would have.
  bool overloaded(int64_t done, int64_t /*kept*/) const { return buckets_.work() > 96 * done + 4 * count_; }

  C10_ALWAYS_INLINE bool suppresses(int64_t i) {
    const Candidate<T>& candidate = candidates_[i];
    buckets_.prefetch(homes_[i + kLookAhead]);
    if (buckets_.suppress(homes_[i], candidate)) return true;  // most suppressors are in the cell of the centre

    const Box<T> core = reach_.core(candidate.box, candidate.area);
    for (int level = 0; level < used_levels_; ++level) {
      const Level& kept = levels_[level];
      if (kept.largest_area < reach_.area_ratio() * candidate.area) continue;
      if (candidate.area < reach_.area_ratio() * kept.smallest_area) continue;
      const Box<int32_t> cells = cells_of(core, kept);
      if (int64_t{cells.width() + 1} * (cells.height() + 1) > bucket_mask_) return buckets_.any_suppresses(candidate);
      for (CellWalk cell(cells); !cell.done(); cell.advance()) {
        const uint32_t bucket = bucket_of(level, cell.x, cell.y);
        if (bucket != homes_[i] && buckets_.suppress(bucket, candidate)) return true;
      }
    }
    return false;
  }

  C10_ALWAYS_INLINE void add(int64_t i) {
    const Candidate<T>& candidate = candidates_[i];
    const Box<T> core = reach_.core(candidate.box, candidate.area);
    int level = 0;
    while (greater(core.width() * levels_[level].per_x, core.height() * levels_[level].per_y) > kWidestSpan) ++level;
    const Box<int32_t> cells = cells_of(core, levels_[level]);
    used_levels_ = greater(used_levels_, level + 1);
    levels_[level].smallest_area = lesser(levels_[level].smallest_area, candidate.area);
    levels_[level].largest_area = greater(levels_[level].largest_area, candidate.area);
    for (CellWalk cell(cells); !cell.done(); cell.advance()) buckets_.add(bucket_of(level, cell.x, cell.y), candidate);
  }

 private:
  static constexpr int kLevels = 8, kLevelRatio = 8, kWidestSpan = 3, kLookAhead = 8;

  struct Level {
    T per_x = 0, per_y = 0;  // cells per unit; 0 in the last level, which is one cell
    T smallest_area = INFINITY, largest_area = -1;
  };

  // One loop over a rectangle of cells mispredicts less often than two.
  struct CellWalk {
    explicit CellWalk(const Box<int32_t>& cells) : cells(cells), x(cells.x1), y(cells.y1) {}
    bool done() const { return y > cells.y2; }
    void advance() {
      const int32_t wraps = x == cells.x2;
      y += wraps;
      x += 1 - (-wraps & (cells.width() + 1));
    }

    const Box<int32_t> cells;
    int32_t x, y;
  };

  static uint32_t bucket_count(int64_t boxes) {
    uint32_t count = 32;
    while (count * kLanes<T> * 3 / 2 < boxes) count *= 2;
    return count;
  }

  static Box<int32_t> cells_of(const Box<T>& core, const Level& level) {
    return {cell_at(core.x1 * level.per_x), cell_at(core.y1 * level.per_y), cell_at(core.x2 * level.per_x),
            cell_at(core.y2 * level.per_y)};
  }

  uint32_t bucket_of(uint32_t level, uint32_t x, uint32_t y) const {
    return (x + y * row_step_ + level * 0x9E3779B1u) & bucket_mask_;
  }

  const Candidate<T>* candidates_;
  int64_t count_;
  Reach<T> reach_;
  CellSize<T> cell_size_;
  uint32_t bucket_mask_, row_step_;
  Buckets<T, kIsPlain> buckets_;
  Scratch<uint32_t> homes_;  // for each candidate, the bucket of the finest cell under its centre
  Level levels_[kLevels];
  int used_levels_ = 0;
};

}  // namespace CPU_CAPABILITY
}  // namespace mylib::cpu
