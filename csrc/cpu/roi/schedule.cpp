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
constexpr int64_t kFewestRowsInBand = 6;

}  // namespace

int64_t bands_for(int64_t tasks, int64_t height, bool threaded) {
  const int64_t threads = threaded ? thread_count() : 1;
  if (threads == 1 || tasks >= kSlicedTasksPerThread * threads) return 1;
  return std::max<int64_t>(1, std::min(ceil_div(kTasksPerThread * threads, tasks), height / kFewestRowsInBand));
}

RoiSchedule::RoiSchedule(const RoiJob& job, BoxList boxes, bool threaded) : job_(job), bins_per_task_(job.lanes) {
  const int64_t wanted_tasks = threaded ? kTasksPerThread * thread_count() : 1;
  boxes_.reserve(boxes.size());
  // Position-sensitive tasks take fewer bins each until there are enough tasks. A forward without tiles needs no
  // such cut, since it can share out the boxes at no cost.
  if (job.backward || job.maps[0].layout == RoiLayout::kTiled) {
    const int64_t slices = job.batch * ceil_div(job.channels, widest_slice(job.maps[0].layout));
    while (bins_per_task_ > 1 && slices * ceil_div(job.bins(), bins_per_task_) < wanted_tasks) bins_per_task_ /= 2;
  }
  if (job.backward) {
    group_by_band(boxes, threaded);
  } else {
    group_by_count(boxes, wanted_tasks);
  }
  slice_channels(threaded ? kSlicedTasksPerThread * thread_count() : 1);
}

// The forward splits an image's boxes when channels are few.
void RoiSchedule::group_by_count(BoxList boxes, int64_t wanted_tasks) {
  const int64_t count = boxes.size();
  for (int64_t first = 0, end = 0; first < count; first = end) {
    const int64_t image = boxes[first].image;
    const RoiLayout layout = job_.map_of(image).layout;
    const int64_t slices = ceil_div(job_.channels, widest_slice(layout)) * bin_ranges(layout);
    // Each part of a map that is tiled whole needs a tile of its own, so there are only as many as keep the threads
    // busy.
    const bool tiled_whole = layout == RoiLayout::kTiled && !job_.is_rotated();
    const int64_t parts =
        tiled_whole ? ceil_div(wanted_tasks, kTasksPerThread * ceil_div(job_.channels, job_.lanes) * bin_ranges(layout))
                    : ceil_div(wanted_tasks, slices);
    const int64_t most = ceil_div(count, parts);
    while (end < count && end - first < most && boxes[end].image == image) ++end;
    add_group(image, {0, job_.frame_of(image).height}, boxes.slice(first, end - first));
  }
}

// Unless it only adds, the backward needs every image, to clear it.
void RoiSchedule::group_by_band(BoxList boxes, bool threaded) {
  const int64_t first = job_.adds ? boxes.front().image : 0;
  const int64_t end = job_.adds ? boxes.back().image + 1 : job_.batch * job_.maps.size();
  for (int64_t image = first; image < end; ++image) {
    const BoxList mine = boxes_of_image(boxes, image);
    if (job_.adds && mine.empty()) continue;
    const RoiLayout layout = job_.map_of(image).layout;
    const int64_t slices = ceil_div(job_.channels, narrowest_slice(layout)) * bin_ranges(layout);
    const int64_t height = job_.frame_of(image).height;
    // An image with most of the boxes needs most of the threads.
    const int64_t bands = mine.empty() ? 1 : bands_for(slices * boxes.size() / mine.size(), height, threaded);
    for (int64_t band = 0; band < bands; ++band) add_group(image, band_of(height, bands, band), mine);
  }
}

void RoiSchedule::add_group(int64_t image, roi::Span band, BoxList boxes) {
  const RoiFrame& frame = job_.frame_of(image);
  const int64_t first = boxes_.size();
  const bool whole = band.end - band.begin == frame.height;
  job_.with_coordinates([&](auto coordinates_of) {
    for (const PlacedBox& box : boxes) {
      if (whole || overlap(frame.rows_near(coordinates_of(box)), band)) boxes_.push_back({box, band});
    }
  });
  groups_.push_back({image, band, {first, int64_t(boxes_.size())}});
}

void RoiSchedule::slice_channels(int64_t wanted_tasks) {
  for (RoiGroup& group : groups_) {
    const RoiLayout layout = job_.map_of(group.image).layout;
    const int64_t wanted = ceil_div(wanted_tasks, bin_ranges(layout)),
                  share = wanted * (group.boxes.end - group.boxes.begin);
    const int64_t slices = std::max(ceil_div<int64_t>(wanted, groups_.size()), share / int64_t(boxes_.size()));
    group.slice = std::min(widest_slice(layout), round_up(ceil_div(job_.channels, slices), narrowest_slice(layout)));
    group.first_task = task_count_;
    task_count_ += ceil_div(job_.channels, group.slice) * bin_ranges(layout);
  }
}

int64_t RoiSchedule::widest_slice(RoiLayout layout) const {
  if (layout == RoiLayout::kPlanes) return job_.has_rows_in_lanes() ? 1 : job_.lanes;
  return layout == RoiLayout::kTiled ? kVectorsPerTile * job_.lanes : job_.channels;
}

int64_t RoiSchedule::narrowest_slice(RoiLayout layout) const {
  if (layout == RoiLayout::kPlanes) return widest_slice(layout);
  return layout == RoiLayout::kTiled ? job_.lanes : job_.options.position_sensitive ? 1 : kChannelsPerCacheLine;
}

int64_t RoiSchedule::bin_ranges(RoiLayout layout) const {
  return job_.options.position_sensitive && layout != RoiLayout::kPixels ? ceil_div(job_.bins(), bins_per_task_) : 1;
}

RoiSchedule::Task RoiSchedule::task(int64_t number) const {
  const auto begins_later = [](int64_t number, const RoiGroup& group) { return number < group.first_task; };
  const auto group = std::upper_bound(groups_.begin(), groups_.end(), number, begins_later) - 1;
  const int64_t index = number - group->first_task, slices = ceil_div(job_.channels, group->slice);
  const int64_t channel = index % slices * group->slice, bin = index / slices * bins_per_task_;
  const bool splits_bins = bin_ranges(job_.map_of(group->image).layout) > 1;
  return {size_t(group - groups_.begin()),
          {channel, std::min(channel + group->slice, job_.channels)},
          {bin, splits_bins ? std::min(bin + bins_per_task_, job_.bins()) : job_.bins()}};
}

}  // namespace mylib::cpu
