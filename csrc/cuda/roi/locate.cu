#include <cstdio>

#include "cuda/roi/region.cuh"

namespace mylib::cuda {
namespace {

template <typename G>
__device__ int32_t choose_map(const Boxes& boxes, int64_t row, const G* box, int coordinates) {
  if (!roi::all_finite(box, coordinates)) return kNotFinite;
  if (!boxes.octaves) return 0;
  const roi::LevelRule& rule = boxes.level_rule;
  return int32_t(boxes.were_double ? rule.map_at(static_cast<const double*>(boxes.octaves)[row])
                                   : rule.map_at(static_cast<const float*>(boxes.octaves)[row]));
}

template <typename G>
__global__ void locate_kernel(const __grid_constant__ Pooling pooling, const __grid_constant__ Boxes boxes) {
  const roi::Options& options = pooling.options;
  const int coordinates = options.method == roi::Method::kRotated ? 5 : 4;
  const Window all_bins{0, pooling.bin_rows, 0, pooling.bin_columns};
  for (int64_t row : grid_stride(pooling.rois)) {
    const G* box = static_cast<const G*>(boxes.data) + row * (coordinates + 1) + 1;
    if (!roi::is_batch_index(box[-1], pooling.images)) {
      printf("mylib: row %lld of boxes has batch index %g, in a batch of %lld\n", static_cast<long long>(row),
             double(box[-1]), static_cast<long long>(pooling.images));
      assert(false && "a row of boxes has a batch index outside the batch");
    }
    Region<G>& region = region_of<G>(pooling, row);
    region.image = int64_t(box[-1]);
    region.map = choose_map(boxes, row, box, coordinates);
    region.window = {0, 0, 0, 0};
    if (region.map < 0 || pooling.bins() == 0) continue;

    const Map& map = pooling.maps[region.map];
    const G scale = G(boxes.scales[region.map]);
    if (options.method == roi::Method::kMaximum || options.method == roi::Method::kAverage) {
      region.pixels = {roi::PixelAxis<G>::between(box[1], box[3], scale, pooling.bin_rows, options),
                       roi::PixelAxis<G>::between(box[0], box[2], scale, pooling.bin_columns, options)};
      region.window = footprint(region.pixels, all_bins, map);
      continue;
    }
    if (options.method == roi::Method::kRotated) {
      region.samples = roi::RotatedGrid<G>::of(box, scale, pooling.bin_rows, pooling.bin_columns, options);
    } else {
      const auto rows = roi::SampleAxis<G>::between(box[1], box[3], scale, pooling.bin_rows, options);
      const auto columns = roi::SampleAxis<G>::between(box[0], box[2], scale, pooling.bin_columns, options);
      region.samples = {rows, columns, /*centre_y=*/0, /*centre_x=*/0, /*sine=*/0, /*cosine=*/1};
    }
    region.window = footprint(region.samples, all_bins, map);
  }
}

}  // namespace

void locate_boxes(Stream stream, const Pooling& pooling, const Boxes& boxes) {
  const auto kernel = pooling.dtype == Dtype::Float64 ? locate_kernel<double> : locate_kernel<float>;
  launch(kernel, stream, grid_for_threads(stream, pooling.rois, 64), pooling, boxes);
}

}  // namespace mylib::cuda
