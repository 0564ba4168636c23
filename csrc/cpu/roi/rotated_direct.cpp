#include "cpu/roi/rotated_direct.h"

#include <algorithm>

#include "cpu/base/pages.h"
#include "cpu/base/parallel.h"
#include "cpu/roi/schedule.h"
#include "cpu/roi/simd/rotated.h"

namespace mylib::cpu {
namespace {

constexpr int64_t kMostDirectChannels = 16;
constexpr int64_t kValuesWorthThreads = 1000;

template <typename T, typename G>
void run(const RoiJob& job, BoxList boxes, const at::Tensor& map, const at::Tensor& pooled) {
  const RoiFrame& frame = job.frames[0];
  const auto kernel = with_isa([&](auto isa) {
    using Kernels = RotatedRoiKernels<isa(), T, G>;
    return job.backward ? Kernels::spread : Kernels::pool;
  });
  const G* coordinates = job.coordinates.const_data_ptr<G>();
  const auto coordinates_of = [&](const PlacedBox& box) { return coordinates + box.row * job.call.box_columns() + 1; };
  const auto address = [](const at::Tensor& tensor, int64_t index) {
    return static_cast<char*>(const_cast<void*>(tensor.const_data_ptr())) +
           index * tensor.stride(0) * tensor.itemsize();
  };
  const auto run_box = [&](const PlacedBox& box, roi::Span bin_rows, roi::Span band, RotatedScratch<T, G>& scratch) {
    const auto grid = roi::RotatedGrid<G>::of(coordinates_of(box), frame.scale, job.rows, job.columns, job.options);
    kernel({grid, frame, bin_rows, band, address(map, box.image), job.channels, map.stride(1), map.stride(2),
            map.stride(3), pooled.scalar_type(), address(pooled, box.row)},
           scratch);
  };
  const bool threaded = pooled.numel() > kValuesWorthThreads || !frame.has_fixed_samples();

  // A forward task is some rows of bins of one box.
  const int64_t count = boxes.size(), parts = threaded ? std::min(ceil_div(4 * thread_count(), count), job.rows) : 1;
  const auto pool = [&](TaskQueue& tasks) {
    RotatedScratch<T, G> scratch;
    for (int64_t task; tasks.next(task);) {
      run_box(boxes[task / parts], band_of(job.rows, parts, task % parts), {0, frame.height}, scratch);
    }
  };
  if (!job.backward) return parallel_workers(count * parts, pool, threaded);

  // A backward task owns a band of one image.
  const int64_t first_image = boxes.front().image, images = boxes.back().image + 1 - first_image;
  const int64_t bands = bands_for(images, frame.height, threaded);
  const auto spread = [&](TaskQueue& tasks) {
    RotatedScratch<T, G> scratch;
    for (int64_t task; tasks.next(task);) {
      const roi::Span band = band_of(frame.height, bands, task % bands);
      for (const PlacedBox& box : boxes_of_image(boxes, first_image + task / bands)) {
        if (overlap(frame.rows_near(coordinates_of(box)), band)) run_box(box, {0, job.rows}, band, scratch);
      }
    }
  };
  parallel_workers(images * bands, spread, threaded);
}

}  // namespace

bool suits_direct_sampling(const RoiJob& job) {
  return job.is_rotated() && job.channels <= kMostDirectChannels;
}

void sample_rotated_directly(const RoiJob& job, BoxList boxes, const at::Tensor& map, const at::Tensor& pooled) {
  if (job.backward) clear(map);
  if (pooled.scalar_type() == at::kDouble) return run<double, double>(job, boxes, map, pooled);
  with_compute_type(job.coordinates.scalar_type(),
                    [&](auto zero) { run<float, decltype(zero)>(job, boxes, map, pooled); });
}

}  // namespace mylib::cpu
