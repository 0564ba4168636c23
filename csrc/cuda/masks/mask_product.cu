// Coefficients times prototypes inside each mask's window, its cross-entropy, and the gradients of both.
//
// A warp takes one row of one window, so its loads are adjacent and nothing outside the boxes is computed. Each sum
// belongs to one thread, warp or block, so there are no atomics and every result is deterministic.
#include "cuda/masks/mask_product.h"

#include "common/logit_entropy.h"
#include "cuda/base/collective.cuh"
#include "cuda/base/launch.cuh"
#include "cuda/base/maps.cuh"
#include "cuda/base/warp_tasks.cuh"

namespace mylib::cuda {
namespace {

constexpr int kWindowThreads = 128;

__global__ void find_windows(const double* boxes, int64_t count, int32_t height, int32_t width, Window* windows) {
  for (int64_t i : grid_stride(count)) windows[i] = window_inside(boxes + 4 * i, height, width);
}

// Row `number` of all the masks' rows, as the warp that takes it sees it.
template <typename T>
struct Row {
  int64_t mask, start;
  int32_t y;
  Stride<int> columns;  // this lane's, inside the window

  __device__ Row(const Product<T>& product, int64_t number)
      : mask(number / product.prototypes.height),
        start(number * product.prototypes.width),
        y(static_cast<int32_t>(number % product.prototypes.height)) {
    const Window window = product.windows[mask];
    columns = {window.columns.first + lane_index(), window.rows.holds(y) ? window.columns.end : 0, kWarpSize};
  }

  __device__ T logit(const Product<T>& product, int32_t x) const {
    const Maps& maps = product.prototypes;
    const T* coefficients = product.coefficients + mask * maps.count;
    T sum = 0;
    for (int64_t c = 0; c < maps.count; ++c) sum = fma(coefficients[c], load<T>(maps, offset_of(maps, c, y, x)), sum);
    return sum;
  }

  __device__ T target(const Maps& targets, int32_t x) const { return load<T>(targets, offset_of(targets, mask, y, x)); }
};

template <typename T>
__host__ __device__ int64_t row_count(const Product<T>& product) {
  return product.masks * product.prototypes.height;
}

template <typename T>
__global__ void multiply(Product<T> product, T* values) {
  for (int64_t number : warp_stride(row_count(product))) {
    const Row<T> row(product, number);
    for (int x : row.columns) values[row.start + x] = row.logit(product, x);
  }
}

template <typename T>
__global__ void sum_cross_entropy(Product<T> product, Maps targets, T* losses) {
  for (int64_t number : warp_stride(row_count(product))) {
    const Row<T> row(product, number);
    T sum = 0;
    for (int x : row.columns) sum += logit_entropy<T>(row.logit(product, x), row.target(targets, x));
    sum = warp_reduce(sum, Sum{});
    if (lane_index() == 0) losses[number] = sum;
  }
}

template <typename T>
__global__ void cross_entropy_slopes(Product<T> product, Maps targets, const T* upstream, T* grad) {
  for (int64_t number : warp_stride(row_count(product))) {
    const Row<T> row(product, number);
    for (int x : row.columns) {
      grad[row.start + x] = upstream[row.mask] * (1 / (1 + exp_of(-row.logit(product, x))) - row.target(targets, x));
    }
  }
}

// A thread for each pixel of each prototype.
template <typename T>
__global__ void sum_over_masks(Product<T> product, const T* grad, T* result) {
  const Maps& maps = product.prototypes;
  for (int64_t i : grid_stride(maps.count * maps.height * maps.width)) {
    const Pixel pixel(i, maps.height, maps.width);
    T sum = 0;
    for (int64_t mask = 0; mask < product.masks; ++mask) {
      if (!product.windows[mask].holds(pixel.y, pixel.x)) continue;
      const T slope = grad[(mask * maps.height + pixel.y) * maps.width + pixel.x];
      sum = fma(product.coefficients[mask * maps.count + pixel.map], slope, sum);
    }
    result[i] = sum;
  }
}

// A block for each coefficient, whose warps take the window's rows in turn.
template <typename T>
__global__ void sum_over_windows(Product<T> product, const T* grad, T* result) {
  const Maps& maps = product.prototypes;
  for (int64_t i : block_stride(product.masks * maps.count)) {
    const int64_t mask = i / maps.count, c = i % maps.count;
    const Window window = product.windows[mask];
    T sum = 0;
    for (int32_t y = window.rows.first + warp_index(); y < window.rows.end; y += kWindowThreads / kWarpSize) {
      const T* slopes = grad + (mask * maps.height + y) * maps.width;
      for (int32_t x = window.columns.first + lane_index(); x < window.columns.end; x += kWarpSize) {
        sum = fma(slopes[x], load<T>(maps, offset_of(maps, c, y, x)), sum);
      }
    }
    sum = block_reduce(sum, Sum{});
    if (threadIdx.x == 0) result[i] = sum;
  }
}

}  // namespace

void launch_windows_inside(Stream stream, const double* boxes, int64_t count, int32_t height, int32_t width,
                           Window* windows) {
  launch(find_windows, stream, grid_for_threads(stream, count), boxes, count, height, width, windows);
}

template <typename T>
void ProductLaunchers<T>::values(Stream stream, const Product<T>& product, T* values) {
  launch(multiply<T>, stream, grid_for_warps(stream, row_count(product)), product, values);
}

template <typename T>
void ProductLaunchers<T>::row_losses(Stream stream, const Product<T>& product, const Maps& targets, T* losses) {
  launch(sum_cross_entropy<T>, stream, grid_for_warps(stream, row_count(product)), product, targets, losses);
}

template <typename T>
void ProductLaunchers<T>::loss_gradient(Stream stream, const Product<T>& product, const Maps& targets,
                                        const T* upstream, T* grad) {
  launch(cross_entropy_slopes<T>, stream, grid_for_warps(stream, row_count(product)), product, targets, upstream, grad);
}

template <typename T>
void ProductLaunchers<T>::prototypes_gradient(Stream stream, const Product<T>& product, const T* grad, T* result) {
  const Maps& maps = product.prototypes;
  launch(sum_over_masks<T>, stream, grid_for_threads(stream, maps.count * maps.height * maps.width), product, grad,
         result);
}

template <typename T>
void ProductLaunchers<T>::coefficients_gradient(Stream stream, const Product<T>& product, const T* grad, T* result) {
  launch(sum_over_windows<T>, stream, grid_for_blocks(stream, product.masks * product.prototypes.count, kWindowThreads),
         product, grad, result);
}

template struct ProductLaunchers<float>;
template struct ProductLaunchers<double>;

}  // namespace mylib::cuda
