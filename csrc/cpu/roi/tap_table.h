// The taps of a call's boxes, worked out on all threads.
#pragma once

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "common/host_device.h"
#include "cpu/base/parallel.h"
#include "cpu/base/tensors.h"
#include "cpu/roi/job.h"
#include "cpu/roi/taps.h"

namespace mylib::cpu {

template <typename T>
class TapTable {
 public:
  explicit TapTable(const RoiJob& job)
      : job_(job), stores_(ceil_div<int64_t>(job.boxes.placed.size(), kBoxesPerStore)), rois_(job.boxes.placed.size()) {
    for (const auto& [map, layout] : job.maps) {
      frames_.push_back({job.options, job.rows, job.columns, map.size(2), map.size(3), job.call.scales[frames_.size()],
                         layout == RoiLayout::kPlanes ? job.lanes : 0, job.call.op == roi::Operator::kRoiAlignRotated});
    }
    const bool threaded = int64_t(rois_.size()) * lists_per_box() > kListsWorthThreads;
    parallel_tasks(stores_.size(), [this](int64_t store) { fill_store(store); }, threaded);
  }

  Items<RoiTaps<T>> of(roi::Span boxes) const { return {rois_.data() + boxes.begin, rois_.data() + boxes.end}; }

  // How many pixels the bins of one channel read.
  double reads() const {
    const int64_t rows = job_.rows, lists = lists_per_box();
    double total = 0;
    for (const RoiTaps<T>& roi : rois_) {
      const int64_t* starts = roi.list_starts;
      total += job_.is_rotated() ? starts[lists] - starts[0]
                                 : double(starts[rows] - starts[0]) * (starts[lists] - starts[rows]);
    }
    return total;
  }

  // The cells that the tile of `boxes` holds. A map is tiled whole, but for rotated boxes the tile holds only tapped
  // cells, and their taps are renumbered to point into it.
  std::vector<uint32_t> move_to_tile(roi::Span boxes, const at::Tensor& map) {
    if (job_.is_rotated()) return renumber_by_tapped_cells(boxes);
    std::vector<uint32_t> cells(ceil_div(map.size(2) * map.size(3), job_.lanes));
    std::iota(cells.begin(), cells.end(), 0);
    return cells;
  }

 private:
  static constexpr int64_t kBoxesPerStore = 32;
  static constexpr int64_t kListsWorthThreads = 1000;

  int64_t lists_per_box() const { return job_.is_rotated() ? job_.bins() : job_.rows + job_.columns; }

  void fill_store(int64_t store) {
    const std::vector<PlacedBox>& placed = job_.boxes.placed;
    const int64_t first = store * kBoxesPerStore, end = std::min<int64_t>(first + kBoxesPerStore, placed.size());
    with_compute_type(job_.boxes.coordinates.scalar_type(), [&](auto zero) {
      const auto* coordinates = job_.boxes.coordinates.template const_data_ptr<decltype(zero)>();
      for (int64_t i = first; i < end; ++i) {
        const PlacedBox& box = placed[i];
        stores_[store].add(coordinates + box.row * job_.call.box_columns() + 1, frames_[box.image / job_.batch]);
      }
    });
    for (int64_t i = first; i < end; ++i) rois_[i] = stores_[store].taps_of(i - first, placed[i].row);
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
  c10::SmallVector<RoiFrame, 5> frames_;
  std::vector<TapStore<T>> stores_;
  std::vector<RoiTaps<T>> rois_;
};

}  // namespace mylib::cpu
