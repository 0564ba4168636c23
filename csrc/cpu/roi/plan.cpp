#include "cpu/roi/plan.h"

#include <algorithm>
#include <numeric>

#include "common/host_device.h"
#include "cpu/base/parallel.h"
#include "cpu/base/tensors.h"
#include "cpu/roi/rotated_direct.h"
#include "cpu/roi/simd/kernels.h"
#include "cpu/roi/taps.h"

namespace mylib::cpu {
namespace {

constexpr int64_t kBoxesPerStore = 32;
constexpr int64_t kTasksPerThread = 4;
constexpr int64_t kMostPaddedPixels = 1 << 13;  // a tile pads its channels, which in a larger one could outweigh a copy
constexpr double kTapsWorthThreads = 5e4;

enum class Layout { kPlanes, kPixels, kTiled };

struct Map {
  at::Tensor tensor;
  Layout layout;
};

bool has_adjacent_channels(const at::Tensor& map) {
  const bool even_pixels = map.size(2) == 1 || map.size(3) == 1 || map.stride(2) == map.size(3) * map.stride(3);
  return even_pixels && (map.stride(1) == 1 || map.size(1) == 1);
}

bool may_use_planes(at::TensorList maps, const roi::Options& options) {
  const auto is_planar = [](const at::Tensor& map) { return map.stride(3) == 1 || !has_adjacent_channels(map); };
  return options.method != roi::Method::kRotated && std::any_of(maps.begin(), maps.end(), is_planar);
}

// One call's kernels, all of one vector width.
template <typename T>
struct Kernels {
  using Kernel = void (*)(const RoiTask<T>&, Workspace<T>&);
  int64_t lanes;
  Kernel planes, pixels;

  static Kernels choose(bool with_planes, bool backward) {
    return with_isa([&](auto isa) {
      using Planes = RoiPlaneKernels<kPlaneIsa<isa()>, T>;
      const Kernel planes = backward ? Planes::spread : Planes::pool;
      const auto beside = [&](auto pixels) {
        return Kernels{pixels.lanes(), planes, backward ? pixels.spread : pixels.pool};
      };
      return with_planes ? beside(RoiPixelKernels<kPlaneIsa<isa()>, T>()) : beside(RoiPixelKernels<isa(), T>());
    });
  }
};

Map choose_layout(const at::Tensor& map, const roi::Options& options, int64_t lanes) {
  const int64_t height = map.size(2), width = map.size(3);
  const bool has_plane_kernel = options.method != roi::Method::kRotated && width >= lanes;
  if (has_plane_kernel && map.stride(3) == 1) return {map, Layout::kPlanes};
  if (has_adjacent_channels(map)) return {map, Layout::kPixels};
  const bool narrow = options.method != roi::Method::kRotated && width < lanes && !options.position_sensitive;
  if (narrow && map.size(1) % lanes != 0 && height * width > kMostPaddedPixels) {
    return {map.contiguous(at::MemoryFormat::ChannelsLast), Layout::kPixels};
  }
  const Layout planar = options.position_sensitive ? Layout::kPixels : Layout::kTiled;
  return {map.contiguous(), has_plane_kernel ? Layout::kPlanes : planar};
}

// Rotated boxes that are all at angle 0 can be pooled one axis at a time.
roi::Options options_for(const roi::Call& call, const PlacedBoxes& boxes) {
  roi::Options options = call.options();
  if (options.method != roi::Method::kRotated) return options;
  with_compute_type(boxes.coordinates.scalar_type(), [&](auto zero) {
    const auto* coordinates = boxes.coordinates.const_data_ptr<decltype(zero)>();
    const auto is_upright = [&](const PlacedBox& box) { return coordinates[box.row * 6 + 5] == 0; };
    if (std::all_of(boxes.placed.begin(), boxes.placed.end(), is_upright)) options.method = roi::Method::kBilinear;
  });
  return options;
}

bool is_sampled_directly(const roi::Call& call, const PlacedBoxes& boxes, const at::Tensor& pooled) {
  return pooled.size(1) <= kMostDirectChannels && options_for(call, boxes).method == roi::Method::kRotated;
}

// A task's gradient belongs to it alone, and its boxes come in a fixed order, so threads cannot change a sum.
template <typename T>
class Plan {
 public:
  Plan(const roi::Call& call, const PlacedBoxes& boxes, at::TensorList maps, const at::Tensor& pooled, bool backward)
      : options_(options_for(call, boxes)),
        kernels_(Kernels<T>::choose(may_use_planes(maps, options_), backward)),
        backward_(backward),
        given_maps_(maps),
        pooled_(pooled),
        batch_(maps[0].size(0)),
        channels_(pooled.size(1)),
        rows_(pooled.size(2)),
        columns_(pooled.size(3)),
        lanes_(kernels_.lanes),
        // Not a choice by thread count: the two ways round differently.
        rows_in_lanes_(!options_.position_sensitive && 2 * channels_ <= lanes_ && rows_ > channels_) {
    for (const at::Tensor& map : maps) maps_.push_back(choose_layout(map, options_, lanes_));
    if (call.op != roi::Operator::kRoiAlignRotated) tile_sparsely_sampled_maps(call, boxes);
    find_taps(call, boxes);
    form_groups(boxes.placed);
    parallel_tasks(groups_.size(), [&](int64_t i) { find_cells(groups_[i]); }, threaded_ && is_rotated());
  }

  void run(const at::Tensor& argmax) {
    for (const Map& map : maps_) {
      if (backward_ && map.layout == Layout::kPixels) map.tensor.zero_();
    }
    const auto work = [&](TaskQueue& tasks) {
      Workspace<T> workspace;
      for (int64_t index; tasks.next(index);) {
        const auto begins_later = [](int64_t index, const Group& group) { return index < group.first_task; };
        const Group& group = *(std::upper_bound(groups_.begin(), groups_.end(), index, begins_later) - 1);
        const RoiTask<T> task = make_task(group, index - group.first_task, argmax);
        (map_of(group).layout == Layout::kPlanes ? kernels_.planes : kernels_.pixels)(task, workspace);
      }
    };
    parallel_workers(task_count_, work, threaded_);
    for (size_t i = 0; i < maps_.size(); ++i) {
      if (backward_ && !maps_[i].tensor.is_same(given_maps_[i])) given_maps_[i].copy_(maps_[i].tensor);
    }
  }

 private:
  // Boxes of one image. Its tasks are slices of the channels.
  struct Group {
    int64_t image, first_box, end_box;
    int64_t slice = 0, first_task = 0;
    std::vector<uint32_t> cells = {};
  };

  bool is_rotated() const { return options_.method == roi::Method::kRotated; }
  const Map& map_of(const Group& group) const { return maps_[group.image / batch_]; }

  // The planes kernels read whole runs of a row, which wide boxes with few samples waste. Enough of them pay for
  // transposing the map. Costs are instructions for a vector of channels.
  void tile_sparsely_sampled_maps(const roi::Call& call, const PlacedBoxes& boxes) {
    const double ratio = options_.sampling_ratio;
    if (ratio <= 0 || options_.position_sensitive || channels_ % lanes_ != 0) return;
    c10::SmallVector<double, 5> savings(maps_.size());
    with_compute_type(boxes.coordinates.scalar_type(), [&](auto zero) {
      const auto* coordinates = boxes.coordinates.const_data_ptr<decltype(zero)>();
      for (const PlacedBox& box : boxes.placed) {
        const int64_t map = box.image / batch_;
        const double width = (double(coordinates[box.row * 5 + 3]) - coordinates[box.row * 5 + 1]) * call.scales[map];
        const double runs = roi::clamped<double>(width / lanes_ + 1, 1, columns_ * ratio);
        savings[map] += rows_ * (runs * lanes_ * (5 * ratio + 8) - columns_ * 12 * ratio * ratio);
      }
    });
    for (size_t i = 0; i < maps_.size(); ++i) {
      auto& [map, layout] = maps_[i];
      if (layout == Layout::kPlanes && map.is_contiguous() && savings[i] > 30.0 * map.numel() / channels_)
        layout = Layout::kTiled;
    }
  }

  void find_taps(const roi::Call& call, const PlacedBoxes& boxes) {
    const int64_t count = boxes.placed.size(), lists = is_rotated() ? rows_ * columns_ : rows_ + columns_;
    stores_.resize(ceil_div(count, kBoxesPerStore));
    rois_.resize(count);
    c10::SmallVector<RoiFrame, 5> frames;
    for (const auto& [map, layout] : maps_) {
      frames.push_back({options_, rows_, columns_, map.size(2), map.size(3), call.scales[frames.size()],
                        layout == Layout::kPlanes ? lanes_ : 0, call.op == roi::Operator::kRoiAlignRotated});
    }
    const auto fill_store = [&](int64_t store) {
      const int64_t first = store * kBoxesPerStore, end = std::min(first + kBoxesPerStore, count);
      with_compute_type(boxes.coordinates.scalar_type(), [&](auto zero) {
        const auto* coordinates = boxes.coordinates.const_data_ptr<decltype(zero)>();
        for (int64_t i = first; i < end; ++i) {
          const PlacedBox& box = boxes.placed[i];
          stores_[store].add(coordinates + box.row * call.box_columns() + 1, frames[box.image / batch_]);
        }
      });
      for (int64_t i = first; i < end; ++i) rois_[i] = stores_[store].taps_of(i - first, boxes.placed[i].row);
    };
    parallel_tasks(stores_.size(), fill_store, count * lists > 1000);

    double taps = 0;
    for (const RoiTaps<T>& roi : rois_) {
      const int64_t* starts = roi.list_starts;
      taps += is_rotated() ? starts[lists] - starts[0]
                           : double(starts[rows_] - starts[0]) * (starts[lists] - starts[rows_]);
    }
    const double cleared = backward_ ? maps_[0].tensor.numel() : 0;
    threaded_ = taps * channels_ + pooled_.numel() + cleared > kTapsWorthThreads;
  }

  // The backward needs every image, to clear it. The forward may split an image's boxes when channels are few.
  void form_groups(const std::vector<PlacedBox>& placed) {
    const int64_t count = placed.size(), wanted = threaded_ ? kTasksPerThread * thread_count() : 1;
    for (int64_t first = 0, image = 0; backward_ ? image < batch_ * int64_t(maps_.size()) : first < count; ++image) {
      if (!backward_) image = placed[first].image;
      const Map& map = maps_[image / batch_];
      const int64_t slices = ceil_div(channels_, widest_slice(map)) * bin_ranges(map);
      const bool tiled_whole = map.layout == Layout::kTiled && !is_rotated();  // each part would need its own tile
      const int64_t most = backward_ || tiled_whole ? count : ceil_div(count, ceil_div(wanted, slices));
      int64_t end = first;
      while (end < count && end - first < most && placed[end].image == image) ++end;
      groups_.push_back({image, first, end});
      first = end;
    }
    for (Group& group : groups_) {
      const Map& map = map_of(group);
      group.slice = widest_slice(map);
      if (map.layout != Layout::kPlanes) {
        const int64_t slices = ceil_div<int64_t>(ceil_div<int64_t>(wanted, 2), groups_.size());
        const int64_t cache_line = 16, unit = options_.position_sensitive    ? 1
                                              : map.layout == Layout::kTiled ? lanes_
                                                                             : cache_line;
        group.slice = std::min(group.slice, round_up(ceil_div(channels_, slices), unit));
      }
      group.first_task = task_count_;
      task_count_ += ceil_div(channels_, group.slice) * bin_ranges(map);
    }
  }

  int64_t widest_slice(const Map& map) const {
    if (map.layout == Layout::kPlanes) return rows_in_lanes_ ? 1 : lanes_;
    return map.layout == Layout::kTiled ? 4 * lanes_ : channels_;
  }

  int64_t bin_ranges(const Map& map) const {
    return options_.position_sensitive && map.layout == Layout::kPlanes ? ceil_div(rows_ * columns_, lanes_) : 1;
  }

  // A map is tiled whole, but for rotated boxes the tile holds only tapped cells, and the taps are renumbered.
  void find_cells(Group& group) {
    const auto& [map, layout] = map_of(group);
    if (layout != Layout::kTiled || group.first_box == group.end_box) return;
    if (!is_rotated()) {
      group.cells.resize(ceil_div(map.size(2) * map.size(3), lanes_));
      return std::iota(group.cells.begin(), group.cells.end(), 0);
    }
    const auto for_each_tap = [&](auto visit) {
      for (int64_t i = group.first_box; i < group.end_box; ++i) {
        const RoiTaps<T>& roi = rois_[i];
        std::for_each(roi.taps + roi.list_starts[0], roi.taps + roi.list_starts[rows_ * columns_], visit);
      }
    };
    int shift = 0;
    while (int64_t(1) << shift < lanes_) ++shift;
    uint32_t lowest = roi::kNoPixel, highest = 0;
    for_each_tap([&](Tap<T> tap) { lowest = std::min(lowest, tap.index), highest = std::max(highest, tap.index); });
    if (lowest > highest) return;
    const uint32_t first = lowest >> shift;
    std::vector<uint32_t> slots((highest >> shift) - first + 1);
    for_each_tap([&](Tap<T> tap) { slots[(tap.index >> shift) - first] = 1; });
    for (uint32_t i = 0; i < slots.size(); ++i) {
      if (std::exchange(slots[i], group.cells.size())) group.cells.push_back(first + i);
    }
    for_each_tap(
        [&](Tap<T>& tap) { tap.index = slots[(tap.index >> shift) - first] << shift | (tap.index & (lanes_ - 1)); });
  }

  RoiTask<T> make_task(const Group& group, int64_t index, const at::Tensor& argmax) const {
    const auto& [map, layout] = map_of(group);
    const int64_t slices = ceil_div(channels_, group.slice), bins = rows_ * columns_;
    const int64_t channel = index % slices * group.slice, bin = index / slices * lanes_;
    // Read through const pointers, which leave a copy-on-write tensor shared. Only the tensors made here are written.
    auto* image =
        static_cast<const char*>(map.const_data_ptr()) + group.image % batch_ * map.stride(0) * map.itemsize();
    RoiTask<T> task;
    task.rois = {rois_.data() + group.first_box, rois_.data() + group.end_box};
    task.options = options_;
    task.rows = rows_;
    task.columns = columns_;
    task.channels = {channel, std::min(channel + group.slice, channels_)};
    task.bins = {bin, bin_ranges(map_of(group)) > 1 ? std::min(bin + lanes_, bins) : bins};
    task.rows_in_lanes = rows_in_lanes_;
    task.image = const_cast<char*>(image);
    task.height = map.size(2);
    task.width = map.size(3);
    task.channel_stride = map.stride(1);
    task.row_stride = map.stride(2);
    task.pixel_stride = task.width > 1 ? map.stride(3) : map.stride(2);
    task.tiled = layout == Layout::kTiled;
    task.cells = {group.cells.data(), group.cells.data() + group.cells.size()};
    task.dtype = pooled_.scalar_type();
    task.pooled = const_cast<void*>(pooled_.const_data_ptr());
    task.argmax = argmax.defined() ? static_cast<uint32_t*>(argmax.data_ptr()) : nullptr;
    task.pooled_channels = channels_;
    return task;
  }

  const roi::Options options_;
  const Kernels<T> kernels_;
  const bool backward_;
  const at::TensorList given_maps_;
  const at::Tensor& pooled_;
  const int64_t batch_, channels_, rows_, columns_, lanes_;
  const bool rows_in_lanes_;
  c10::SmallVector<Map, 5> maps_;
  std::vector<TapStore<T>> stores_;
  std::vector<RoiTaps<T>> rois_;
  std::vector<Group> groups_;
  int64_t task_count_ = 0;
  bool threaded_ = false;
};

}  // namespace

void pool_boxes(const roi::Call& call, const PlacedBoxes& boxes, at::TensorList maps, const at::Tensor& output,
                const at::Tensor& argmax) {
  if (output.numel() == 0) return;
  if (is_sampled_directly(call, boxes, output)) return pool_rotated_directly(call, boxes, maps[0], output);
  with_compute_type(output.scalar_type(),
                    [&](auto zero) { Plan<decltype(zero)>(call, boxes, maps, output, false).run(argmax); });
}

void spread_boxes(const roi::Call& call, const PlacedBoxes& boxes, const at::Tensor& grad, at::TensorList map_grads) {
  if (grad.numel() == 0) {
    for (const at::Tensor& map_grad : map_grads) map_grad.zero_();
    return;
  }
  if (is_sampled_directly(call, boxes, grad)) return spread_rotated_directly(call, boxes, grad, map_grads[0]);
  with_compute_type(grad.scalar_type(),
                    [&](auto zero) { Plan<decltype(zero)>(call, boxes, map_grads, grad, true).run({}); });
}

}  // namespace mylib::cpu
