// Pooling and its backward take the same steps, for all six operators:
//   boxes.h      checks the boxes, and sorts them by map, image and row
//   layout.h     picks a kernel for each map
//   tap_table.h  turns each box into lists of pixels and weights, for each axis apart unless it is rotated
//   schedule.h   cuts the work into tasks
//   simd/        runs them
#include "cpu/roi/plan.h"

#include <algorithm>

#include "cpu/base/parallel.h"
#include "cpu/base/tensors.h"
#include "cpu/roi/layout.h"
#include "cpu/roi/rotated_direct.h"
#include "cpu/roi/schedule.h"
#include "cpu/roi/simd/kernels.h"
#include "cpu/roi/tap_table.h"

namespace mylib::cpu {
namespace {

constexpr double kValuesWorthThreads = 5e4;  // read or written

// One call's kernels, all of one vector width.
template <typename T>
struct Kernels {
  using Kernel = void (*)(const RoiTask<T>&, Workspace<T>&);
  int64_t lanes;
  Kernel planes, pixels;

  static Kernels choose(bool with_planes, bool position_sensitive, bool backward) {
    const auto of = [&](auto kernels) -> Kernel { return backward ? kernels.spread : kernels.pool; };
    return with_isa([&](auto isa) {
      constexpr Isa kNarrow = kPlaneIsa<isa()>;
      const Kernel planes =
          position_sensitive ? of(RoiSensitivePlaneKernels<kNarrow, T>()) : of(RoiPlaneKernels<kNarrow, T>());
      const auto beside = [&](auto pixels) { return Kernels{pixels.lanes(), planes, of(pixels)}; };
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
    const auto is_upright = [&](const PlacedBox& box) { return coordinates[box.row * 6 + 5] == 0; };
    if (std::all_of(boxes.placed.begin(), boxes.placed.end(), is_upright)) options.method = roi::Method::kBilinear;
  });
  return options;
}

bool is_sampled_directly(const roi::Call& call, const PlacedBoxes& boxes, const at::Tensor& pooled) {
  return pooled.size(1) <= kMostDirectChannels && options_for(call, boxes).method == roi::Method::kRotated;
}

// The part of a task that says where its tensors are. They are read through const pointers, which leave a copy-on-write
// tensor shared: only those that the call made are written.
template <typename T>
RoiTask<T> task_on(const RoiJob& job, int64_t image, const at::Tensor& pooled, const at::Tensor& argmax) {
  const auto& [map, layout] = job.map_of(image);
  const int64_t image_offset = image % job.batch * map.stride(0) * map.itemsize();
  RoiTask<T> task;
  task.options = job.options;
  task.rows = job.rows;
  task.columns = job.columns;
  task.rows_in_lanes = job.has_rows_in_lanes();
  task.image = const_cast<char*>(static_cast<const char*>(map.const_data_ptr())) + image_offset;
  task.height = map.size(2);
  task.width = map.size(3);
  task.channel_stride = map.stride(1);
  task.row_stride = map.stride(2);
  task.pixel_stride = task.width > 1 ? map.stride(3) : map.stride(2);
  task.tiled = layout == RoiLayout::kTiled;
  task.dtype = pooled.scalar_type();
  task.pooled = const_cast<void*>(pooled.const_data_ptr());
  task.argmax = argmax.defined() ? static_cast<uint32_t*>(argmax.data_ptr()) : nullptr;
  task.pooled_channels = job.channels;
  return task;
}

template <typename T>
void run_tasks(const RoiJob& job, const Kernels<T>& kernels, const at::Tensor& pooled, const at::Tensor& argmax) {
  TapTable<T> taps(job);
  const double cleared = job.backward ? job.maps[0].tensor.numel() : 0;
  const bool threaded = taps.reads() * job.channels + pooled.numel() + cleared > kValuesWorthThreads;
  const RoiSchedule schedule(job, threaded);

  std::vector<std::vector<uint32_t>> tile_cells(schedule.groups().size());
  const auto find_cells = [&](int64_t index) {
    const RoiGroup& group = schedule.groups()[index];
    const RoiMap& map = job.map_of(group.image);
    if (map.layout != RoiLayout::kTiled || group.boxes.begin == group.boxes.end) return;
    tile_cells[index] = taps.move_to_tile(group.boxes, map.tensor);
  };
  parallel_tasks(tile_cells.size(), find_cells, threaded && job.is_rotated());

  const auto work = [&](TaskQueue& tasks) {
    Workspace<T> workspace;
    for (int64_t number; tasks.next(number);) {
      const RoiSchedule::Task part = schedule.task(number);
      const RoiGroup& group = schedule.groups()[part.group];
      const std::vector<uint32_t>& cells = tile_cells[part.group];
      RoiTask<T> task = task_on<T>(job, group.image, pooled, argmax);
      task.rois = taps.of(group.boxes);
      task.channels = part.channels;
      task.bins = part.bins;
      task.cells = {cells.data(), cells.data() + cells.size()};
      (job.map_of(group.image).layout == RoiLayout::kPlanes ? kernels.planes : kernels.pixels)(task, workspace);
    }
  };
  parallel_workers(schedule.task_count(), work, threaded);
}

template <typename T>
void run(const roi::Call& call, const PlacedBoxes& boxes, at::TensorList maps, const at::Tensor& pooled,
         const at::Tensor& argmax, bool backward) {
  const roi::Options options = options_for(call, boxes);
  const auto kernels = Kernels<T>::choose(may_use_planes(maps, options), options.position_sensitive, backward);
  RoiJob job{call,           boxes,          options,        backward,     maps[0].size(0),
             pooled.size(1), pooled.size(2), pooled.size(3), kernels.lanes};
  choose_layouts(job, maps);
  for (const RoiMap& map : job.maps) {
    if (backward && map.layout == RoiLayout::kPixels) map.tensor.zero_();
  }
  run_tasks(job, kernels, pooled, argmax);
  for (size_t i = 0; i < maps.size(); ++i) {
    if (backward && !job.maps[i].tensor.is_same(maps[i])) maps[i].copy_(job.maps[i].tensor);
  }
}

}  // namespace

void pool_boxes(const roi::Call& call, const PlacedBoxes& boxes, at::TensorList maps, const at::Tensor& output,
                const at::Tensor& argmax) {
  if (output.numel() == 0) return;
  if (is_sampled_directly(call, boxes, output)) return pool_rotated_directly(call, boxes, maps[0], output);
  with_compute_type(output.scalar_type(),
                    [&](auto zero) { run<decltype(zero)>(call, boxes, maps, output, argmax, /*backward=*/false); });
}

void spread_boxes(const roi::Call& call, const PlacedBoxes& boxes, const at::Tensor& grad, at::TensorList map_grads) {
  if (grad.numel() == 0) {
    for (const at::Tensor& map_grad : map_grads) map_grad.zero_();
    return;
  }
  if (is_sampled_directly(call, boxes, grad)) return spread_rotated_directly(call, boxes, grad, map_grads[0]);
  with_compute_type(grad.scalar_type(),
                    [&](auto zero) { run<decltype(zero)>(call, boxes, map_grads, grad, {}, /*backward=*/true); });
}

}  // namespace mylib::cpu
