// Resizes, pastes, measures and labels masks.
//
// A first kernel writes the taps of each row and column into a table. Then a warp takes one row of a result, and each
// lane blends its pixels straight from the map, in the order in which the CPU does.
//
// In the backward a thread owns one pixel of a map. The rows and columns that read it are adjacent, so it sums a
// rectangle of the upstream gradient, with no floating-point atomics.
#include "cuda/masks/routes.h"

#include "cuda/base/collective.cuh"
#include "cuda/base/launch.cuh"
#include "cuda/base/maps.cuh"
#include "cuda/base/warp_tasks.cuh"

namespace mylib::cuda {
namespace {

template <typename T>
__host__ __device__ int64_t table_count(const RouteTables<T>& tables) {
  return tables.table_for_each ? tables.results : 1;
}

template <typename T>
__host__ __device__ int64_t tap_count(const RouteTables<T>& tables) {
  return table_count(tables) * (tables.height + tables.width);
}

// One result's taps and window.
template <typename T>
struct Route {
  int64_t table;
  const Taps<T>*rows, *columns;
  Window window;

  __device__ Route(const RouteTables<T>& tables, int64_t result)
      : table(tables.table_for_each ? result : 0),
        rows(tables.taps + table * (tables.height + tables.width)),
        columns(rows + tables.height),
        window(tables.windows ? tables.windows[result] : Window{{0, tables.height}, {0, tables.width}}) {}
};

// The loops have fixed lengths so that the taps stay in registers. Values that decide something are tamed.
template <typename T>
__device__ T blend(const Maps& maps, int64_t map_offset, const Taps<T>& down, const Taps<T>& across, bool decides) {
  T sum = 0;
#pragma unroll
  for (int i = 0; i < kMaxTaps; ++i) {
    if (i >= down.count) continue;
    T of_row = 0;
#pragma unroll
    for (int j = 0; j < kMaxTaps; ++j) {
      if (j >= across.count) continue;
      const T value = load<T>(maps, map_offset + offset_of(maps, 0, down.pixel[i], across.pixel[j]));
      of_row += across.weight[j] * (decides ? tamed(value) : value);
    }
    sum += down.weight[i] * of_row;
  }
  return sum;
}

template <typename T>
__global__ void write_taps(RouteTables<T> tables, RouteAxis down, RouteAxis across) {
  for (int64_t i : grid_stride(tap_count(tables))) {
    const auto entry = static_cast<int32_t>(i);
    tables.taps[i] = entry < tables.height ? down.taps<T>(entry) : across.taps<T>(entry - tables.height);
  }
}

// The taps on the mask's border of zeros are left out.
template <typename T>
__global__ void write_pasted_taps(RouteTables<T> tables, Pasting pasting, const double* boxes, Window* windows) {
  for (int64_t i : grid_stride(tap_count(tables))) {
    const int64_t result = i / (tables.height + tables.width);
    const auto entry = static_cast<int32_t>(i % (tables.height + tables.width));
    const PastedBox box = pasting.into(boxes + 4 * result);
    const Window window{box.rows.span(tables.height), box.columns.span(tables.width)};
    if (entry == 0) windows[result] = window;

    const bool is_row = entry < tables.height;
    const int32_t pixel = is_row ? entry : entry - tables.height,
                  side = is_row ? pasting.mask_height : pasting.mask_width;
    Taps<T> taps;
    if ((is_row ? window.rows : window.columns).holds(pixel)) {
      const Taps<T> bordered = (is_row ? box.rows : box.columns).template taps<T>(pixel);
      for (int k = 0; k < bordered.count; ++k) {
        if (PixelSpan{1, side + 1}.holds(bordered.pixel[k])) taps.add(bordered.pixel[k] - 1, bordered.weight[k]);
      }
    }
    tables.taps[i] = taps;
  }
}

template <typename T>
__global__ void write_sources(RouteTables<T> tables, Window* sources) {
  for (int64_t i : grid_stride(tables.results)) {
    const Route<T> route(tables, i);
    sources[i] = route.window.empty()
                     ? Window{}
                     : Window{source_of(route.rows, route.window.rows), source_of(route.columns, route.window.columns)};
  }
}

template <typename T>
__global__ void paint_rows(RouteTables<T> tables, Maps maps, RouteDecision<T> decision, Maps output) {
  for (int64_t row : warp_stride(tables.results * tables.height)) {
    const int64_t result = row / tables.height, start = row * tables.width;
    const auto y = static_cast<int32_t>(row % tables.height);
    const Route<T> route(tables, result);
    const Taps<T> down = route.rows[y];
    for (int x : lane_stride(tables.width)) {
      const bool inside = route.window.holds(y, x), decides = decision.kind != RouteDecision<T>::kValues;
      const T value = inside ? blend(maps, result * maps.map_stride, down, route.columns[x], decides) : 0;
      if (!decides) {
        store(output, start + x, value);
      } else {
        const bool set =
            decision.kind == RouteDecision<T>::kAbove ? value > decision.threshold : value >= decision.threshold;
        static_cast<bool*>(output.data)[start + x] = inside ? set : decision.background;
      }
    }
  }
}

template <typename T>
__global__ void count_rows(RouteTables<T> tables, Maps maps, T upper, T lower, int32_t* counts) {
  const Route<T> route(tables, 0);
  for (int64_t row : warp_stride(tables.results * tables.height)) {
    const int64_t map_offset = row / tables.height * maps.map_stride;
    const Taps<T> down = route.rows[row % tables.height];
    int32_t above_upper = 0, above_lower = 0;
    for (int x : lane_stride(tables.width)) {
      const T value = blend(maps, map_offset, down, route.columns[x], true);
      above_upper += value > upper, above_lower += value > lower;
    }
    above_upper = warp_reduce(above_upper, Sum{}), above_lower = warp_reduce(above_lower, Sum{});
    if (lane_index() == 0) counts[2 * row] = above_upper, counts[2 * row + 1] = above_lower;
  }
}

// A thread for each pixel. As in torch.argmax, the first of equal values wins, and NaN beats all.
template <typename T>
__global__ void label_pixels(RouteTables<T> tables, Maps maps, int64_t* labels) {
  const Route<T> route(tables, 0);
  for (int64_t i : grid_stride(tables.results * tables.height * tables.width)) {
    const Pixel pixel(i, tables.height, tables.width);
    const Taps<T> down = route.rows[pixel.y], across = route.columns[pixel.x];
    T best = 0;
    int64_t label = 0;
    for (int64_t c = 0; c < maps.count && best == best; ++c) {
      const T value = blend(maps, pixel.map * maps.image_stride + c * maps.map_stride, down, across, true);
      if (c == 0 || !(value <= best)) best = value, label = c;
    }
    labels[i] = label;
  }
}

__global__ void clear_readers(PixelSpan* readers, int64_t count) {
  for (int64_t i : grid_stride(count)) readers[i] = {INT32_MAX, 0};
}

template <typename T>
__global__ void find_readers(RouteTables<T> tables, int32_t map_height, int32_t map_width, PixelSpan* readers) {
  for (int64_t i : grid_stride(tap_count(tables))) {
    const auto entry = static_cast<int32_t>(i % (tables.height + tables.width));
    const bool is_row = entry < tables.height;
    const int32_t pixel = is_row ? entry : entry - tables.height;
    PixelSpan* spans =
        readers + i / (tables.height + tables.width) * (map_height + map_width) + (is_row ? 0 : map_height);
    const Taps<T>& taps = tables.taps[i];
    for (int k = 0; k < taps.count; ++k) {
      atomicMin(&spans[taps.pixel[k]].first, pixel);
      atomicMax(&spans[taps.pixel[k]].end, pixel + 1);
    }
  }
}

template <typename T>
__device__ T weight_of(const Taps<T>& taps, int32_t pixel) {
  for (int k = 0; k < taps.count; ++k) {
    if (taps.pixel[k] == pixel) return taps.weight[k];
  }
  return 0;
}

__device__ PixelSpan overlap(PixelSpan a, PixelSpan b) {
  return {a.first > b.first ? a.first : b.first, a.end < b.end ? a.end : b.end};
}

template <typename T>
__global__ void sum_readers(RouteTables<T> tables, Maps grad, const PixelSpan* readers, Maps grad_maps) {
  for (int64_t i : grid_stride(tables.results * grad_maps.height * grad_maps.width)) {
    const Pixel pixel(i, grad_maps.height, grad_maps.width);
    const Route<T> route(tables, pixel.map);
    const PixelSpan* spans = readers + route.table * (grad_maps.height + grad_maps.width);
    const PixelSpan rows = overlap(spans[pixel.y], route.window.rows),
                    columns = overlap(spans[grad_maps.height + pixel.x], route.window.columns);
    T sum = 0;
    for (int32_t y = rows.first; y < rows.end; ++y) {
      T of_row = 0;
      for (int32_t x = columns.first; x < columns.end; ++x) {
        of_row = fma(weight_of(route.columns[x], pixel.x), load<T>(grad, offset_of(grad, pixel.map, y, x)), of_row);
      }
      sum = fma(weight_of(route.rows[y], pixel.y), of_row, sum);
    }
    store(grad_maps, i, sum);
  }
}

}  // namespace

template <typename T>
void RouteLaunchers<T>::locate(Stream stream, const RouteTables<T>& tables, RouteAxis down, RouteAxis across) {
  launch(write_taps<T>, stream, grid_for_threads(stream, tap_count(tables)), tables, down, across);
}

template <typename T>
void RouteLaunchers<T>::locate_pasted(Stream stream, const RouteTables<T>& tables, Pasting pasting, const double* boxes,
                                      Window* windows) {
  launch(write_pasted_taps<T>, stream, grid_for_threads(stream, tap_count(tables)), tables, pasting, boxes, windows);
}

template <typename T>
void RouteLaunchers<T>::find_sources(Stream stream, const RouteTables<T>& tables, Window* sources) {
  launch(write_sources<T>, stream, grid_for_threads(stream, tables.results), tables, sources);
}

template <typename T>
void RouteLaunchers<T>::paint(Stream stream, const RouteTables<T>& tables, const Maps& maps, RouteDecision<T> decision,
                              const Maps& output) {
  launch(paint_rows<T>, stream, grid_for_warps(stream, tables.results * tables.height), tables, maps, decision, output);
}

template <typename T>
void RouteLaunchers<T>::count(Stream stream, const RouteTables<T>& tables, const Maps& maps, T upper, T lower,
                              int32_t* counts) {
  launch(count_rows<T>, stream, grid_for_warps(stream, tables.results * tables.height), tables, maps, upper, lower,
         counts);
}

template <typename T>
void RouteLaunchers<T>::label(Stream stream, const RouteTables<T>& tables, const Maps& maps, int64_t* labels) {
  launch(label_pixels<T>, stream, grid_for_threads(stream, tables.results * tables.height * tables.width), tables, maps,
         labels);
}

template <typename T>
void RouteLaunchers<T>::pull_back(Stream stream, const RouteTables<T>& tables, const Maps& grad, PixelSpan* readers,
                                  const Maps& grad_maps) {
  const int32_t height = grad_maps.height, width = grad_maps.width;
  const int64_t spans = table_count(tables) * (height + width);
  launch(clear_readers, stream, grid_for_threads(stream, spans), readers, spans);
  launch(find_readers<T>, stream, grid_for_threads(stream, tap_count(tables)), tables, height, width, readers);
  launch(sum_readers<T>, stream, grid_for_threads(stream, tables.results * height * width), tables, grad, readers,
         grad_maps);
}

template struct RouteLaunchers<float>;
template struct RouteLaunchers<double>;

}  // namespace mylib::cuda
