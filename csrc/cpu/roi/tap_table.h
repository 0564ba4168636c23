// The taps of a call's boxes, worked out on all threads.
#pragma once

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "common/host_device.h"
#include "cpu/base/parallel.h"
#include "cpu/roi/job.h"
#include "cpu/roi/schedule.h"
#include "cpu/roi/taps.h"

namespace mylib::cpu {

template <typename T>
class TapTable {
 public:
  TapTable(const RoiJob& job, const std::vector<BoxInBand>& boxes, bool threaded)
      : job_(job),
        boxes_(boxes),
        boxes_per_store_(std::clamp<int64_t>(boxes.size() / (4 * thread_count()), 1, kMostBoxesPerStore)),
        stores_(ceil_div<int64_t>(boxes.size(), boxes_per_store_)),
        rois_(boxes.size()) {
    threaded = threaded && (job.is_rotated() || int64_t(boxes.size()) * (job.rows + job.columns) > kListsWorthThreads);
    parallel_tasks(stores_.size(), [this](int64_t store) { fill_store(store); }, threaded);
  }

  Items<RoiTaps<T>> of(roi::Span boxes) const { return {rois_.data() + boxes.begin, rois_.data() + boxes.end}; }

  // The cells that the tile of `boxes` holds. A band is tiled whole, but for rotated boxes the tile holds only tapped
  // cells, and their taps are renumbered to point into it.
  std::vector<uint32_t> move_to_tile(roi::Span boxes, int64_t pixels) {
    if (job_.is_rotated()) return renumber_by_tapped_cells(boxes);
    std::vector<uint32_t> cells(ceil_div(pixels, job_.lanes));
    std::iota(cells.begin(), cells.end(), 0);
    return cells;
  }

 private:
  static constexpr int64_t kMostBoxesPerStore = 32;
  static constexpr int64_t kListsWorthThreads = 1000;

  void fill_store(int64_t store) {
    const int64_t first = store * boxes_per_store_, end = std::min<int64_t>(first + boxes_per_store_, boxes_.size());
    job_.with_coordinates([&](auto coordinates_of) {
      for (int64_t i = first; i < end; ++i) {
        const auto& [box, band] = boxes_[i];
        const int64_t run_width = job_.map_of(box.image).layout == RoiLayout::kPlanes ? job_.lanes : 0;
        stores_[store].add(coordinates_of(box), job_.frame_of(box.image), band, run_width);
      }
    });
    for (int64_t i = first; i < end; ++i) rois_[i] = stores_[store].taps_of(i - first, boxes_[i].box.row);
  }

  std::vector<uint32_t> renumber_by_tapped_cells(roi::Span boxes) {
    const auto for_each_tap = [&](auto visit) {
      for (const RoiTaps<T>& roi : of(boxes)) {
        std::for_each(roi.taps + roi.list_starts[0], roi.taps + roi.list_starts[job_.bins()], visit);
      }
    };
    int shift = 0;
    while (int64_t(1) << shift < job_.lanes) ++shift;
    uint32_t lowest = roi::kNoPixel, highest = 0;
    for_each_tap([&](Tap<T> tap) { lowest = std::min(lowest, tap.index), highest = std::max(highest, tap.index); });
    if (lowest > highest) return {};
    const uint32_t first = lowest >> shift, in_cell = job_.lanes - 1;
    std::vector<uint32_t> slots((highest >> shift) - first + 1), cells;
    for_each_tap([&](Tap<T> tap) { slots[(tap.index >> shift) - first] = 1; });
    for (uint32_t i = 0; i < slots.size(); ++i) {
      if (std::exchange(slots[i], cells.size())) cells.push_back(first + i);
    }
    for_each_tap(
        [&](Tap<T>& tap) { tap.index = slots[(tap.index >> shift) - first] << shift | (tap.index & in_cell); });
    return cells;
  }

  const RoiJob& job_;
  const std::vector<BoxInBand>& boxes_;
  const int64_t boxes_per_store_;
  std::vector<TapStore<T>> stores_;
  std::vector<RoiTaps<T>> rois_;
};

}  // namespace mylib::cpu
