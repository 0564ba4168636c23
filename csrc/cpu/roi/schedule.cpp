#include "cpu/roi/schedule.h"

#include <algorithm>

#include "common/host_device.h"
#include "cpu/base/parallel.h"

namespace mylib::cpu {
namespace {

constexpr int64_t kTasksPerThread = 4;
constexpr int64_t kSlicedTasksPerThread = 2;  // slices of adjacent channels each walk all taps again
constexpr int64_t kVectorsPerTile = 4;
constexpr int64_t kChannelsPerCacheLine = 16;

}  // namespace

RoiSchedule::RoiSchedule(const RoiJob& job, bool threaded) : job_(job) {
  form_groups(threaded ? kTasksPerThread * thread_count() : 1);
  slice_channels(threaded ? kSlicedTasksPerThread * thread_count() : 1);
}

// The backward needs every image, to clear it. The forward may split an image's boxes when channels are few.
void RoiSchedule::form_groups(int64_t wanted_tasks) {
  const std::vector<PlacedBox>& placed = job_.boxes.placed;
  const int64_t count = placed.size(), images = job_.batch * job_.maps.size();
  for (int64_t first = 0, image = 0; job_.backward ? image < images : first < count; ++image) {
    if (!job_.backward) image = placed[first].image;
    const RoiLayout layout = job_.map_of(image).layout;
    const int64_t slices = ceil_div(job_.channels, widest_slice(layout)) * bin_ranges(layout);
    const bool tiled_whole = layout == RoiLayout::kTiled && !job_.is_rotated();  // each part would need its own tile
    const int64_t most = job_.backward || tiled_whole ? count : ceil_div(count, ceil_div(wanted_tasks, slices));
    int64_t end = first;
    while (end < count && end - first < most && placed[end].image == image) ++end;
    groups_.push_back({image, {first, end}});
    first = end;
  }
}

void RoiSchedule::slice_channels(int64_t wanted_tasks) {
  for (RoiGroup& group : groups_) {
    const RoiLayout layout = job_.map_of(group.image).layout;
    group.slice = widest_slice(layout);
    if (layout != RoiLayout::kPlanes) {
      const int64_t slices = ceil_div<int64_t>(wanted_tasks, groups_.size());
      const int64_t unit = job_.options.position_sensitive ? 1
                           : layout == RoiLayout::kTiled   ? job_.lanes
                                                           : kChannelsPerCacheLine;
      group.slice = std::min(group.slice, round_up(ceil_div(job_.channels, slices), unit));
    }
    group.first_task = task_count_;
    task_count_ += ceil_div(job_.channels, group.slice) * bin_ranges(layout);
  }
}

int64_t RoiSchedule::widest_slice(RoiLayout layout) const {
  if (layout == RoiLayout::kPlanes) return job_.has_rows_in_lanes() ? 1 : job_.lanes;
  return layout == RoiLayout::kTiled ? kVectorsPerTile * job_.lanes : job_.channels;
}

int64_t RoiSchedule::bin_ranges(RoiLayout layout) const {
  return job_.options.position_sensitive && layout == RoiLayout::kPlanes ? ceil_div(job_.bins(), job_.lanes) : 1;
}

RoiSchedule::Task RoiSchedule::task(int64_t number) const {
  const auto begins_later = [](int64_t number, const RoiGroup& group) { return number < group.first_task; };
  const auto group = std::upper_bound(groups_.begin(), groups_.end(), number, begins_later) - 1;
  const int64_t index = number - group->first_task, slices = ceil_div(job_.channels, group->slice);
  const int64_t channel = index % slices * group->slice, bin = index / slices * job_.lanes;
  const bool splits_bins = bin_ranges(job_.map_of(group->image).layout) > 1;
  return {size_t(group - groups_.begin()),
          {channel, std::min(channel + group->slice, job_.channels)},
          {bin, splits_bins ? std::min(bin + job_.lanes, job_.bins()) : job_.bins()}};
}

}  // namespace mylib::cpu
