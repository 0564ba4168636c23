// Pooling and its backward take the same steps, for all six operators:
//   boxes.h      checks the boxes, and sorts them by map, image and row
//   layout.h     picks a kernel for each map
//   schedule.h   cuts the work into tasks
//   tap_table.h  turns each box into lists of pixels and weights, for each axis apart unless it is rotated
//   simd/        runs the tasks
//
// Taps serve all channels, and take memory, so boxes go through the last three steps in waves. Boxes that would not
// repay their taps are sampled directly: see small_boxes.h and rotated_direct.h.
#include "cpu/roi/plan.h"

#include <algorithm>

#include "cpu/base/pages.h"
#include "cpu/base/parallel.h"
#include "cpu/base/tensors.h"
#include "cpu/roi/layout.h"
#include "cpu/roi/rotated_direct.h"
#include "cpu/roi/schedule.h"
#include "cpu/roi/simd/kernels.h"
#include "cpu/roi/small_boxes.h"
#include "cpu/roi/tap_table.h"

namespace mylib::cpu {
namespace {

constexpr double kValuesWorthThreads = 5e4;  // read or written
constexpr double kWaveBytesPerThread = 4 << 20;
constexpr double kBytesPerBox = 128;          // beside its taps
constexpr double kBytesOfKeptResults = 1024;  // of a box, in a task that takes position-sensitive tiles

// One call's kernels, all of one vector width.
template <typename T>
struct Kernels {
  using Kernel = void (*)(const RoiTask<T>&, Workspace<T>&);
  int64_t lanes;
  Kernel planes, pixels, tiles;

  Kernel for_layout(RoiLayout layout) const {
    return layout == RoiLayout::kPlanes ? planes : layout == RoiLayout::kTiled ? tiles : pixels;
  }

  static Kernels choose(bool with_planes, bool position_sensitive, bool backward) {
    const auto of = [&](auto kernels) -> Kernel { return backward ? kernels.spread : kernels.pool; };
    return with_isa([&](auto isa) {
      constexpr Isa kNarrow = kPlaneIsa<isa()>;
      const Kernel planes =
          position_sensitive ? of(RoiSensitivePlaneKernels<kNarrow, T>()) : of(RoiPlaneKernels<kNarrow, T>());
      const auto beside = [&](auto pixels) {
        return Kernels{pixels.lanes(), planes, of(pixels),
                       position_sensitive ? of(RoiSensitiveTileKernels<kNarrow, T>()) : of(pixels)};
      };
      return with_planes ? beside(RoiPixelKernels<kNarrow, T>()) : beside(RoiPixelKernels<isa(), T>());
    });
  }
};

// Rotated boxes that are all at angle 0 can be pooled one axis at a time.
roi::Options options_for(const roi::Call& call, const PlacedBoxes& boxes) {
  roi::Options options = call.options();
  if (options.method != roi::Method::kRotated) return options;
  with_compute_type(boxes.coordinates.scalar_type(), [&](auto zero) {
    const auto* coordinates = boxes.coordinates.const_data_ptr<decltype(zero)>();
    const auto is_upright = [&](const PlacedBox& box) { return coordinates[box.row * int64_t{6} + 5] == 0; };
    if (std::all_of(boxes.placed.begin(), boxes.placed.end(), is_upright)) options.method = roi::Method::kBilinear;
  });
  return options;
}

RoiJob job_for(const roi::Call& call, const PlacedBoxes& boxes, at::TensorList maps, const at::Tensor& pooled,
               bool backward) {
  RoiJob job{call,           boxes.coordinates, options_for(call, boxes), backward, maps[0].size(0), pooled.size(1),
             pooled.size(2), pooled.size(3)};
  for (size_t i = 0; i < maps.size(); ++i) {
    job.frames.push_back({job.options, job.rows, job.columns, maps[i].size(2), maps[i].size(3), call.scales[i],
                          call.op == roi::Operator::kRoiAlignRotated});
  }
  return job;
}

// The part of a task that says where its tensors are. They are read through const pointers, which leave a copy-on-write
// tensor shared: only those that the call made are written.
template <typename T>
RoiTask<T> task_on(const RoiJob& job, const RoiGroup& group, const at::Tensor& pooled, const at::Tensor& argmax) {
  const auto& [map, layout] = job.map_of(group.image);
  const int64_t offset = group.image % job.batch * map.stride(0) + group.band.begin * map.stride(2);
  RoiTask<T> task;
  task.options = job.options;
  task.rows = job.rows;
  task.columns = job.columns;
  task.rows_in_lanes = job.has_rows_in_lanes();
  task.image = const_cast<char*>(static_cast<const char*>(map.const_data_ptr())) + offset * map.itemsize();
  task.height = group.band.end - group.band.begin;
  task.width = map.size(3);
  task.channel_stride = map.stride(1);
  task.row_stride = map.stride(2);
  task.pixel_stride = task.width > 1 ? map.stride(3) : map.stride(2);
  task.adds = job.adds;
  task.tiled = layout == RoiLayout::kTiled;
  task.dtype = pooled.scalar_type();
  task.pooled = const_cast<void*>(pooled.const_data_ptr());
  task.argmax = argmax.defined() ? static_cast<uint32_t*>(argmax.data_ptr()) : nullptr;
  task.pooled_channels = job.channels;
  return task;
}

struct Wave {
  BoxList boxes;
  double reads;  // in one channel
};

// No sum depends on where a wave ends. Each may tile its maps again, so its taps may be as large as an image.
template <typename T>
std::vector<Wave> cut_into_waves(const RoiJob& job, BoxList boxes) {
  const at::Tensor& map = job.maps[0].tensor;
  const double most_bytes = std::max(kWaveBytesPerThread * thread_count(), double(map.nbytes() / job.batch));
  const double taps_per_read = !job.frames[0].has_fixed_samples() ? 1.25 : job.is_rotated() ? 4 : 2;
  const double lists = job.is_rotated() ? job.bins() : job.rows + job.columns;
  const bool keeps_results = job.options.position_sensitive && job.maps[0].layout == RoiLayout::kTiled;
  const double box_bytes = kBytesPerBox + (keeps_results ? kBytesOfKeptResults : 0);
  std::vector<Wave> waves;
  job.with_coordinates([&](auto coordinates_of) {
    for (const PlacedBox *first = boxes.begin(), *end = first; first < boxes.end(); first = end) {
      double bytes = 0, total = 0;
      for (; end < boxes.end() && bytes < most_bytes; ++end) {
        const RoiFrame::Reads reads = job.frame_of(end->image).reads_of(coordinates_of(*end));
        const double taps = taps_per_read * (job.is_rotated() ? reads.total() : reads.down + reads.across);
        bytes += box_bytes + lists * sizeof(int64_t) + taps * sizeof(Tap<T>);
        total += reads.total();
      }
      waves.push_back({{first, end}, total * taps_per_read});
    }
  });
  return waves;
}

template <typename T>
void run_wave(const RoiJob& job, const Wave& wave, const Kernels<T>& kernels, const at::Tensor& pooled,
              const at::Tensor& argmax) {
  const double cleared = job.backward && !job.adds ? job.maps[0].tensor.numel() : 0;
  const bool threaded =
      (wave.reads + wave.boxes.size() * job.bins()) * std::max(job.channels, job.lanes) + cleared > kValuesWorthThreads;
  const RoiSchedule schedule(job, wave.boxes, threaded);
  TapTable<T> taps(job, schedule.boxes(), threaded);

  std::vector<std::vector<uint32_t>> tile_cells(schedule.groups().size());
  const auto find_cells = [&](int64_t index) {
    const RoiGroup& group = schedule.groups()[index];
    const RoiMap& map = job.map_of(group.image);
    if (map.layout != RoiLayout::kTiled || group.boxes.begin == group.boxes.end) return;
    tile_cells[index] = taps.move_to_tile(group.boxes, (group.band.end - group.band.begin) * map.tensor.size(3));
  };
  parallel_tasks(tile_cells.size(), find_cells, threaded && job.is_rotated());

  const auto work = [&](TaskQueue& tasks) {
    Workspace<T> workspace;
    for (int64_t number; tasks.next(number);) {
      const RoiSchedule::Task part = schedule.task(number);
      const RoiGroup& group = schedule.groups()[part.group];
      const std::vector<uint32_t>& cells = tile_cells[part.group];
      RoiTask<T> task = task_on<T>(job, group, pooled, argmax);
      task.rois = taps.of(group.boxes);
      task.channels = part.channels;
      task.bins = part.bins;
      task.cells = {cells.data(), cells.data() + cells.size()};
      kernels.for_layout(job.map_of(group.image).layout)(task, workspace);
    }
  };
  parallel_workers(schedule.task_count(), work, threaded);
}

template <typename T>
void run_through_taps(RoiJob& job, BoxList boxes, at::TensorList maps, const at::Tensor& pooled,
                      const at::Tensor& argmax) {
  job.with_planes = may_use_planes(job, boxes, maps);
  const auto kernels = Kernels<T>::choose(job.with_planes, job.options.position_sensitive, job.backward);
  job.lanes = kernels.lanes;
  choose_layouts(job, boxes, maps);
  const std::vector<Wave> waves = cut_into_waves<T>(job, boxes);
  job.adds = job.backward && waves.size() > 1;
  for (const RoiMap& map : job.maps) {
    if (job.adds || (job.backward && map.layout == RoiLayout::kPixels)) clear(map.tensor);
  }
  // Each slice of the channels writes all over the output, so all threads would meet at each fresh page.
  if (!job.backward) map_fresh_pages(pooled);
  for (const Wave& wave : waves) run_wave(job, wave, kernels, pooled, argmax);
  for (size_t i = 0; i < maps.size(); ++i) {
    if (job.backward && !job.maps[i].tensor.is_same(maps[i])) maps[i].copy_(job.maps[i].tensor);
  }
}

void run(RoiJob job, std::vector<PlacedBox>& boxes, at::TensorList maps, const at::Tensor& pooled,
         const at::Tensor& argmax) {
  const int64_t large = move_small_boxes_last(job, maps[0], boxes), small = boxes.size() - large;
  sort_by_image_and_top(boxes.data(), large);
  if (large > 0 && suits_direct_sampling(job)) {
    sample_rotated_directly(job, {boxes.data(), size_t(large)}, maps[0], pooled);
  } else if (large > 0) {
    with_compute_type(pooled.scalar_type(), [&](auto zero) {
      run_through_taps<decltype(zero)>(job, {boxes.data(), size_t(large)}, maps, pooled, argmax);
    });
  } else if (job.backward) {
    std::for_each(maps.begin(), maps.end(), clear);
  }
  if (job.backward) sort_by_image(boxes.data() + large, small);
  if (small > 0) sample_small_boxes(job, BoxList(boxes).slice(large), maps, pooled, argmax);
}

}  // namespace

void pool_boxes(const roi::Call& call, PlacedBoxes& boxes, at::TensorList maps, const at::Tensor& output,
                const at::Tensor& argmax) {
  if (output.numel() > 0)
    run(job_for(call, boxes, maps, output, /*backward=*/false), boxes.placed, maps, output, argmax);
}

void spread_boxes(const roi::Call& call, PlacedBoxes& boxes, const at::Tensor& grad, at::TensorList map_grads) {
  if (grad.numel() == 0) return void(std::for_each(map_grads.begin(), map_grads.end(), clear));
  run(job_for(call, boxes, map_grads, grad, /*backward=*/true), boxes.placed, map_grads, grad, {});
}

}  // namespace mylib::cpu
