#include "cpu/roi/layout.h"

#include <algorithm>

namespace mylib::cpu {
namespace {

constexpr int64_t kMostPaddedPixels = 1 << 13;  // a tile pads its channels, which in a larger one could outweigh a copy

// Costs, in instructions for a vector of channels. The planes kernels pay the first two for each column of each run.
constexpr double kCostToReadSampleRow = 5;
constexpr double kCostToTransposeColumn = 8;
constexpr double kCostOfSampleInTile = 12;
constexpr double kCostToTilePixel = 30;

// Boxes that read a small map many times over repay a tile in any case, as it stays in cache and takes the widest
// vectors.
constexpr int64_t kMostCachedPixels = 1 << 14, kWidestLanes = 16;
constexpr double kLeastReadsOfPixel = 3;

bool has_adjacent_channels(const at::Tensor& map) {
  const bool even_pixels = map.size(2) == 1 || map.size(3) == 1 || map.stride(2) == map.size(3) * map.stride(3);
  return even_pixels && (map.stride(1) == 1 || map.size(1) == 1);
}

RoiMap layout_by_strides(const RoiJob& job, const at::Tensor& map) {
  const int64_t height = map.size(2), width = map.size(3);
  const bool sensitive = job.options.position_sensitive, has_plane_kernel = job.with_planes && width >= job.lanes;
  if (has_plane_kernel && map.stride(3) == 1) return {map, RoiLayout::kPlanes};
  if (has_adjacent_channels(map)) return {map, RoiLayout::kPixels};
  const bool narrow = !job.is_rotated() && width < job.lanes && !sensitive;
  if (narrow && map.size(1) % job.lanes != 0 && height * width > kMostPaddedPixels) {
    return {map.contiguous(at::MemoryFormat::ChannelsLast), RoiLayout::kPixels};
  }
  return {map.contiguous(), has_plane_kernel ? RoiLayout::kPlanes : sensitive ? RoiLayout::kPixels : RoiLayout::kTiled};
}

bool may_repay_a_tile(const RoiJob& job) {
  return job.call.op != roi::Operator::kRoiAlignRotated && job.options.sampling_ratio > 0 &&
         !job.options.position_sensitive && job.channels % job.lanes == 0;
}

// The planes kernels read whole runs of a row, which a wide box with few samples wastes.
double saving_by_tile(const RoiJob& job, double box_width) {
  const double ratio = job.options.sampling_ratio;
  const double runs = roi::clamped<double>(box_width / job.lanes + 1, 1, job.columns * ratio);
  const double in_planes = runs * job.lanes * (kCostToReadSampleRow * ratio + kCostToTransposeColumn);
  return job.rows * (in_planes - job.columns * kCostOfSampleInTile * ratio * ratio);
}

void tile_sparsely_sampled_maps(RoiJob& job, BoxList boxes) {
  c10::SmallVector<double, 5> savings(job.maps.size());
  job.with_coordinates([&](auto coordinates_of) {
    for (const PlacedBox& box : boxes) {
      const int64_t map = job.level_of(box.image);
      const double width = double(coordinates_of(box)[2]) - coordinates_of(box)[0];
      savings[map] += saving_by_tile(job, width * job.call.scales[map]);
    }
  });
  for (size_t i = 0; i < job.maps.size(); ++i) {
    auto& [map, layout] = job.maps[i];
    const double cost = kCostToTilePixel * map.numel() / job.channels;
    if (layout == RoiLayout::kPlanes && map.is_contiguous() && savings[i] > cost) layout = RoiLayout::kTiled;
  }
}

bool repays_sensitive_tiles(const RoiJob& job, BoxList boxes) {
  constexpr int64_t kMostPixelsPerBox = 32;
  const auto& [map, layout] = job.maps[0];
  const int64_t pixels = map.size(2) * map.size(3);
  return job.options.position_sensitive && layout == RoiLayout::kPlanes && map.is_contiguous() &&
         2 * job.channels >= job.lanes && pixels <= kMostCachedPixels &&
         job.batch * pixels <= kMostPixelsPerBox * int64_t(boxes.size());
}

bool is_read_densely(const RoiJob& job, BoxList boxes, const at::Tensor& map) {
  const int64_t pixels = map.size(2) * map.size(3);
  const bool fills_vectors = job.channels % kWidestLanes == 0 || job.channels > 4 * kWidestLanes;
  if (!fills_vectors || pixels > kMostCachedPixels || job.options.position_sensitive || !map.is_contiguous())
    return false;
  double reads = 0;
  job.with_coordinates([&](auto coordinates_of) {
    for (const PlacedBox& box : boxes) reads += job.frames[0].reads_of(coordinates_of(box)).total();
  });
  return reads > kLeastReadsOfPixel * pixels * job.batch;
}

}  // namespace

bool may_use_planes(const RoiJob& job, BoxList boxes, at::TensorList maps) {
  const auto is_planar = [](const at::Tensor& map) { return map.stride(3) == 1 || !has_adjacent_channels(map); };
  if (job.is_rotated() || std::none_of(maps.begin(), maps.end(), is_planar)) return false;
  return maps.size() > 1 || !is_read_densely(job, boxes, maps[0]);
}

void choose_layouts(RoiJob& job, BoxList boxes, at::TensorList maps) {
  for (const at::Tensor& map : maps) job.maps.push_back(layout_by_strides(job, map));
  if (may_repay_a_tile(job)) tile_sparsely_sampled_maps(job, boxes);
  if (repays_sensitive_tiles(job, boxes)) job.maps[0].layout = RoiLayout::kTiled;
}

}  // namespace mylib::cpu
