// Cuts a RoI call into tasks: the boxes into groups, and each group into slices of the channels.
//
// In the backward a group is a whole image or, if that leaves threads idle, a band of its rows. A task thus owns its
// part of the gradient and needs no atomics. Its boxes come in a fixed order, so threads cannot change a sum.
#pragma once

#include <vector>

#include "cpu/roi/job.h"

namespace mylib::cpu {

struct BoxInBand {
  PlacedBox box;
  roi::Span band;  // of the map's rows
};

// Boxes of one image.
struct RoiGroup {
  int64_t image;
  roi::Span band, boxes;
  int64_t slice = 0, first_task = 0;
};

// How many bands to cut each of a backward's `tasks` into, on a map of `height` rows.
int64_t bands_for(int64_t tasks, int64_t height, bool threaded);

inline roi::Span band_of(int64_t height, int64_t bands, int64_t index) {
  return {height * index / bands, height * (index + 1) / bands};
}

class RoiSchedule {
 public:
  struct Task {
    size_t group;
    roi::Span channels, bins;
  };

  // `boxes` are sorted by image.
  RoiSchedule(const RoiJob& job, BoxList boxes, bool threaded);

  // A box comes once for each band that it reaches.
  const std::vector<BoxInBand>& boxes() const { return boxes_; }
  const std::vector<RoiGroup>& groups() const { return groups_; }
  int64_t task_count() const { return task_count_; }
  Task task(int64_t number) const;

 private:
  void group_by_count(BoxList boxes, int64_t wanted_tasks);
  void group_by_band(BoxList boxes, bool threaded);
  void add_group(int64_t image, roi::Span band, BoxList boxes);
  void slice_channels(int64_t wanted_tasks);
  int64_t widest_slice(RoiLayout layout) const;
  int64_t narrowest_slice(RoiLayout layout) const;
  int64_t bin_ranges(RoiLayout layout) const;

  const RoiJob& job_;
  std::vector<BoxInBand> boxes_;
  std::vector<RoiGroup> groups_;
  int64_t task_count_ = 0, bins_per_task_;  // the latter for position-sensitive planes and tiles
};

}  // namespace mylib::cpu
