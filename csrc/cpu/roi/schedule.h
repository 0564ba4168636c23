// Cuts a RoI call into tasks: the boxes into groups, and each group into slices of the channels.
//
// In the backward a group is a whole image, so a task owns its channels of the gradient and needs no atomics. Its boxes
// come in a fixed order, so threads cannot change a sum.
#pragma once

#include <vector>

#include "cpu/roi/job.h"

namespace mylib::cpu {

// Boxes of one image.
struct RoiGroup {
  int64_t image;
  roi::Span boxes;
  int64_t slice = 0, first_task = 0;
};

class RoiSchedule {
 public:
  struct Task {
    size_t group;
    roi::Span channels, bins;
  };

  RoiSchedule(const RoiJob& job, bool threaded);

  const std::vector<RoiGroup>& groups() const { return groups_; }
  int64_t task_count() const { return task_count_; }
  Task task(int64_t number) const;

 private:
  void form_groups(int64_t wanted_tasks);
  void slice_channels(int64_t wanted_tasks);
  int64_t widest_slice(RoiLayout layout) const;
  int64_t bin_ranges(RoiLayout layout) const;

  const RoiJob& job_;
  std::vector<RoiGroup> groups_;
  int64_t task_count_ = 0;
};

}  // namespace mylib::cpu
