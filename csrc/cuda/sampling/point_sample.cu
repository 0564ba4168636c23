// Bilinear samples at points. A thread takes one sample or, for the points' gradient, one point in all the channels.
#include "cuda/sampling/point_sample.h"

#include "common/bilinear.h"
#include "cuda/base/launch.cuh"
#include "cuda/base/maps.cuh"

namespace mylib::cuda {
namespace {

template <typename T>
__host__ __device__ int64_t map_count(const PointSamples<T>& p) {
  return p.images * p.input.count;
}

template <typename T>
__device__ bilinear::Cell<T> cell_of(const PointSamples<T>& p, int64_t image, int64_t point) {
  const T* xy = p.points + 2 * (image * p.point_count + point);
  return bilinear::Cell<T>::at_normalized(xy[1], xy[0], p.input.height, p.input.width);
}

template <typename T>
__device__ bilinear::Corners<T> corners_of(const Maps& input, int64_t image, int64_t channel,
                                           const bilinear::Cell<T>& cell) {
  bilinear::Corners<T> corners;
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    const int64_t offset = image * input.image_stride + offset_of(input, channel, cell.top + k / 2, cell.left + k % 2);
    corners.at[k] = cell.has_corner(k, input.height, input.width) ? load<T>(input, offset) : 0;
  }
  return corners;
}

template <typename T>
__global__ void sample_points(PointSamples<T> p) {
  for (int64_t i : grid_stride(map_count(p) * p.point_count)) {
    const int64_t map = i / p.point_count, image = map / p.input.count;
    const bilinear::Cell<T> cell = cell_of(p, image, i % p.point_count);
    const bilinear::Corners<T> corners = corners_of(p.input, image, map % p.input.count, cell);
    T sum = 0;
#pragma unroll
    for (int k = 0; k < 4; ++k) sum = fma(cell.weight(k, 1), corners.at[k], sum);
    store(p.samples, i, sum);
  }
}

// Calls `add(pixel, share)` for each pixel that a sample reads.
template <typename T, typename Add>
__device__ void spread(const PointSamples<T>& p, int64_t map, int64_t point, T* result, Add add) {
  const bilinear::Cell<T> cell = cell_of(p, map / p.input.count, point);
  const T upstream = load<T>(p.samples, map * p.point_count + point);
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    if (!cell.has_corner(k, p.input.height, p.input.width)) continue;
    add(result + (map * p.input.height + cell.top + k / 2) * p.input.width + cell.left + k % 2,
        cell.weight(k, upstream));
  }
}

template <typename T>
__global__ void spread_by_atomics(PointSamples<T> p, T* result) {
  for (int64_t i : grid_stride(map_count(p) * p.point_count)) {
    spread(p, i / p.point_count, i % p.point_count, result, [](T* pixel, T share) { atomic_add(pixel, share); });
  }
}

template <typename T>
__global__ void spread_in_order(PointSamples<T> p, T* result) {
  for (int64_t map : grid_stride(map_count(p))) {
    for (int64_t point = 0; point < p.point_count; ++point) {
      spread(p, map, point, result, [](T* pixel, T share) { *pixel += share; });
    }
  }
}

template <typename T>
__global__ void sum_slopes(PointSamples<T> p, T* result) {
  for (int64_t i : grid_stride(p.images * p.point_count)) {
    const int64_t image = i / p.point_count, point = i % p.point_count;
    const bilinear::Cell<T> cell = cell_of(p, image, point);
    T along_x = 0, along_y = 0;
    for (int64_t c = 0; c < p.input.count; ++c) {
      const T upstream = load<T>(p.samples, (image * p.input.count + c) * p.point_count + point);
      const auto sample = bilinear::interpolate_by_steps(corners_of(p.input, image, c, cell), cell.down, cell.right);
      along_x = fma(upstream, sample.slope_x, along_x), along_y = fma(upstream, sample.slope_y, along_y);
    }
    result[2 * i] = along_x * p.input.width, result[2 * i + 1] = along_y * p.input.height;
  }
}

}  // namespace

template <typename T>
void PointLaunchers<T>::forward(Stream stream, const PointSamples<T>& problem) {
  launch(sample_points<T>, stream, grid_for_threads(stream, map_count(problem) * problem.point_count), problem);
}

template <typename T>
void PointLaunchers<T>::input_gradient(Stream stream, const PointSamples<T>& problem, bool ordered, T* result) {
  const int64_t maps = map_count(problem);
  if (ordered) return launch(spread_in_order<T>, stream, grid_for_threads(stream, maps, kWarpSize), problem, result);
  launch(spread_by_atomics<T>, stream, grid_for_threads(stream, maps * problem.point_count), problem, result);
}

template <typename T>
void PointLaunchers<T>::points_gradient(Stream stream, const PointSamples<T>& problem, T* result) {
  launch(sum_slopes<T>, stream, grid_for_threads(stream, problem.images * problem.point_count), problem, result);
}

template struct PointLaunchers<float>;
template struct PointLaunchers<double>;

}  // namespace mylib::cuda
