// Adjacent threads take adjacent packs of channels of one query and head, so a corner is one coalesced read.
#include "common/bilinear.h"
#include "cuda/base/collective.cuh"
#include "cuda/base/launch.cuh"
#include "cuda/base/numeric.cuh"
#include "cuda/sampling/ms_deform_attn.h"

namespace mylib::cuda {
namespace {

constexpr int kThreads = 256;

// The level that follows `previous`. Each is checked before a pixel of it is read.
__device__ AttentionLevel next_level(const AttentionProblem& problem, int64_t index, const AttentionLevel& previous) {
  const LevelShapes& shapes = problem.shapes;
  const int32_t first = previous.first_pixel + previous.height * previous.width;
  if (!shapes.on_device) return {shapes.by_value[2 * index], shapes.by_value[2 * index + 1], first};
  const int64_t height = shapes.on_device[2 * index], width = shapes.on_device[2 * index + 1];
  const int64_t left = problem.sizes.pixels - first;
  const bool is_last = index + 1 == problem.sizes.levels;
  const bool fits = height > 0 && width > 0 && height <= left && width <= left &&
                    (is_last ? height * width == left : height * width < left);
  assert(fits && "ms_deform_attn: spatial_shapes must be positive and add up to the pixels of value");
  return {static_cast<int32_t>(height), static_cast<int32_t>(width), first};
}

// An entry of a tensor [B, rows, heads], where rows are queries or pixels.
struct Place {
  int64_t image, row, head;

  __device__ Place(int64_t index, int64_t rows, int64_t heads)
      : image(index / heads / rows), row(index / heads % rows), head(index % heads) {}

  template <typename T>
  __device__ T* in(const HeadRows& tensor, int64_t at_row) const {
    return tensor.row<T>(image, at_row, head);
  }
};

template <typename Real>
struct Sample {
  AttentionLevel level;
  bilinear::Cell<Real> cell;
  Real attention;

  __device__ Sample(const AttentionProblem& problem, const AttentionLevel& on, int64_t index)
      : level(on),
        cell(bilinear::Cell<Real>::at_normalized(static_cast<const Real*>(problem.locations)[2 * index + 1],
                                                 static_cast<const Real*>(problem.locations)[2 * index], on.height,
                                                 on.width)),
        attention(static_cast<const Real*>(problem.weights)[index]) {}

  __device__ bool has(int corner) const { return cell.has_corner(corner, level.height, level.width); }
  __device__ Real weight(int corner) const { return cell.weight(corner, attention); }

  // Only of a corner that it has.
  __device__ int32_t pixel(int corner) const {
    return level.first_pixel + (cell.top + corner / 2) * level.width + cell.left + corner % 2;
  }

  template <int N, typename T>
  __device__ Pack<Real, N> load(int corner, const T* first_pixel, int64_t stride) const {
    return has(corner) ? load_pack<N>(first_pixel + pixel(corner) * stride) : Pack<Real, N>{};
  }
};

// Calls `visit(sample, index)` for the samples of entry `query` of [B, Q, heads].
template <typename Real, typename Visit>
__device__ void for_each_sample(const AttentionProblem& problem, int64_t query, Visit visit) {
  AttentionLevel level{};
  int64_t index = query * problem.sizes.samples();
  for (int64_t number = 0; number < problem.sizes.levels; ++number) {
    level = next_level(problem, number, level);
#pragma unroll 1
    for (const int64_t end = index + problem.sizes.points; index < end; ++index)
      visit(Sample<Real>(problem, level, index), index);
  }
}

template <typename Real, int N>
__device__ void add_scaled(Pack<Real, N>& sums, Real weight, const Pack<Real, N>& values) {
#pragma unroll
  for (int i = 0; i < N; ++i) sums[i] = fma(weight, values[i], sums[i]);
}

// Adds some channels of a sample's gradient to its corners.
template <typename Real, int N>
__device__ void spread(const Sample<Real>& sample, const Pack<Real, N>& grad, Real* first_pixel, int64_t stride) {
#pragma unroll
  for (int corner = 0; corner < 4; ++corner) {
    if (!sample.has(corner)) continue;
    Pack<Real, N> terms{};
    add_scaled(terms, sample.weight(corner), grad);
    atomic_add(first_pixel + sample.pixel(corner) * stride, terms);
  }
}

// Numbers the cells that touch a level, row by row. There are (h + 1) × (w + 1), which is at most 4 for each pixel.
__device__ int64_t cell_key(const AttentionSizes& sizes, const Place& place, const AttentionLevel& level, int32_t left,
                            int32_t top) {
  const int64_t first = (place.image * sizes.heads + place.head) * sizes.pixels + level.first_pixel;
  return 4 * first + int64_t{top + 1} * (level.width + 1) + left + 1;
}

template <typename T, int N>
__global__ void forward_kernel(const __grid_constant__ AttentionProblem problem, HeadRows output) {
  const AttentionSizes& sizes = problem.sizes;
  const int64_t packs = sizes.depth / N;
  for (int64_t item : grid_stride(sizes.batch * sizes.queries * sizes.heads * packs)) {
    const Place place(item / packs, sizes.queries, sizes.heads);
    const int64_t channel = item % packs * N;
    const T* pixels = place.in<T>(problem.value, 0) + channel;
    Pack<Acc<T>, N> sums{};
    for_each_sample<Acc<T>>(problem, item / packs, [&](const Sample<Acc<T>>& sample, int64_t) {
#pragma unroll
      for (int corner = 0; corner < 4; ++corner) {
        add_scaled(sums, sample.weight(corner), sample.template load<N>(corner, pixels, problem.value.row_stride));
      }
    });
    store_pack<N>(place.in<T>(output, place.row) + channel, sums);
  }
}

// A `team` of adjacent lanes, a power of two, shares a query and head. Teams past the last one repeat it without
// writing, because the whole warp must take part in shuffles.
template <typename T, int N>
__global__ void backward_kernel(const __grid_constant__ AttentionProblem problem, HeadRows grad,
                                AttentionGradients gradients, int64_t* cells, int team) {
  using Real = Acc<T>;
  const AttentionSizes& sizes = problem.sizes;
  const int64_t count = sizes.batch * sizes.queries * sizes.heads, pixel_stride = sizes.heads * sizes.depth;
  for (int64_t thread : grid_stride(round_up<int64_t>(count * team, kWarpSize))) {
    const bool is_real = thread / team < count;
    const int64_t query = is_real ? thread / team : count - 1;
    const int member = threadIdx.x % team;
    const Place place(query, sizes.queries, sizes.heads);
    const T *pixels = place.in<T>(problem.value, 0), *upstream = place.in<T>(grad, place.row);
    Real* grad_pixels =
        static_cast<Real*>(gradients.value) + (place.image * sizes.pixels * sizes.heads + place.head) * sizes.depth;
    for_each_sample<Real>(problem, query, [&](const Sample<Real>& sample, int64_t index) {
      bilinear::Corners<Real> dots{};
#pragma unroll 1
      for (int64_t channel = member * N; is_real && channel < sizes.depth; channel += team * N) {
        const Pack<Real, N> factors = load_pack<N>(upstream + channel);
#pragma unroll
        for (int corner = 0; corner < 4; ++corner) {
          const Pack<Real, N> values = sample.template load<N>(corner, pixels + channel, problem.value.row_stride);
#pragma unroll
          for (int i = 0; i < N; ++i) dots.at[corner] = fma(factors[i], values[i], dots.at[corner]);
        }
        if (!cells && adds_at_once<Real, N>()) spread(sample, factors, grad_pixels + channel, pixel_stride);
      }
      if (is_real && !cells && !adds_at_once<Real, N>()) {
#pragma unroll 1
        for (int64_t channel = member; channel < sizes.depth; channel += team) {
          spread(sample, load_pack<1>(upstream + channel), grad_pixels + channel, pixel_stride);
        }
      }
      const auto dot = bilinear::interpolate_by_steps(dots, sample.cell.down, sample.cell.right);
      const Real value = warp_reduce(dot.value, Sum(), team);
      const Real slope_x = warp_reduce(dot.slope_x, Sum(), team), slope_y = warp_reduce(dot.slope_y, Sum(), team);
      if (!is_real || member != 0) return;
      static_cast<Real*>(gradients.weights)[index] = value;
      static_cast<Real*>(gradients.locations)[2 * index] = slope_x * sample.attention * sample.level.width;
      static_cast<Real*>(gradients.locations)[2 * index + 1] = slope_y * sample.attention * sample.level.height;
      if (!cells) return;
      const bool touches = sample.has(0) || sample.has(1) || sample.has(2) || sample.has(3);
      cells[index] = touches ? cell_key(sizes, place, sample.level, sample.cell.left, sample.cell.top) : -1;
    });
  }
}

__device__ int64_t first_at_least(const int64_t* sorted, int64_t count, int64_t key) {
  int64_t low = 0;
  while (low < count) {
    const int64_t middle = low + (count - low) / 2;
    if (sorted[middle] < key) {
      low = middle + 1;
    } else {
      count = middle;
    }
  }
  return low;
}

// Each pixel adds up the samples of the four cells around it, which are two stretches of the sorted keys.
template <typename T, int N>
__global__ void gather_kernel(const __grid_constant__ AttentionProblem problem, HeadRows grad, const int64_t* cells,
                              const int64_t* samples, Acc<T>* grad_value) {
  const AttentionSizes& sizes = problem.sizes;
  const int64_t packs = sizes.depth / N, count = sizes.batch * sizes.queries * sizes.heads * sizes.samples();
  for (int64_t item : grid_stride(sizes.batch * sizes.pixels * sizes.heads * packs)) {
    const Place place(item / packs, sizes.pixels, sizes.heads);
    AttentionLevel level{};
    for (int64_t number = 0; place.row >= level.first_pixel + level.height * level.width; ++number) {
      level = next_level(problem, number, level);
    }
    const int32_t pixel = place.row - level.first_pixel, x = pixel % level.width, y = pixel / level.width;
    Pack<Acc<T>, N> sums{};
#pragma unroll 1
    for (int32_t top = y - 1; top <= y; ++top) {
      const int64_t key = cell_key(sizes, place, level, x - 1, top);
#pragma unroll 1
      for (int64_t i = first_at_least(cells, count, key); i < count && cells[i] <= key + 1; ++i) {
        const Sample<Acc<T>> sample(problem, level, samples[i]);
        const int64_t query = samples[i] / (sizes.heads * sizes.samples()) - place.image * sizes.queries;
        add_scaled(sums, sample.weight(2 * (y - top) + x - sample.cell.left),
                   load_pack<N>(place.in<T>(grad, query) + item % packs * N));
      }
    }
    store_pack<N>(grad_value + item * N, sums);
  }
}

// Calls `body(T{}, pack)` with the widest pack that the value and `other` are aligned for.
template <typename Body>
void with_element_and_pack(const AttentionProblem& problem, const HeadRows& other, Body body) {
  dispatch_floating(problem.dtype, [&](auto element) {
    constexpr int kPack = kWidestPack<decltype(element)>;
    const auto is_packed = [](const HeadRows& rows) {
      return is_aligned(rows.data, 16) && (rows.batch_stride | rows.row_stride | rows.head_stride) % kPack == 0;
    };
    if (problem.sizes.depth % kPack == 0 && is_packed(problem.value) && is_packed(other)) {
      body(element, std::integral_constant<int, kPack>{});
    } else {
      body(element, std::integral_constant<int, 1>{});
    }
  });
}

}  // namespace

void launch_attention(Stream stream, const AttentionProblem& problem, HeadRows output) {
  const AttentionSizes& sizes = problem.sizes;
  with_element_and_pack(problem, output, [&](auto element, auto pack) {
    const Grid grid =
        grid_for_threads(stream, sizes.batch * sizes.queries * sizes.heads * sizes.depth / pack, kThreads);
    launch(forward_kernel<decltype(element), decltype(pack)::value>, stream, grid, problem, output);
  });
}

void launch_attention_backward(Stream stream, const AttentionProblem& problem, HeadRows grad,
                               AttentionGradients gradients, int64_t* cells) {
  const AttentionSizes& sizes = problem.sizes;
  with_element_and_pack(problem, grad, [&](auto element, auto widest) {
    // Packs of sums, so that a team's atomics fill whole sectors for 16-bit values too.
    constexpr int kPack = std::min(decltype(widest)::value, kWidestPack<Acc<decltype(element)>>);
    int team = 1;
    while (team < kWarpSize && team * kPack < sizes.depth) team *= 2;
    const Grid grid = grid_for_threads(stream, sizes.batch * sizes.queries * sizes.heads * team, kThreads);
    launch(backward_kernel<decltype(element), kPack>, stream, grid, problem, grad, gradients, cells, team);
  });
}

void launch_attention_gather(Stream stream, const AttentionProblem& problem, HeadRows grad, const int64_t* sorted_cells,
                             const int64_t* samples, void* grad_value) {
  const AttentionSizes& sizes = problem.sizes;
  with_element_and_pack(problem, grad, [&](auto element, auto pack) {
    using T = decltype(element);
    const Grid grid = grid_for_threads(stream, sizes.batch * sizes.pixels * sizes.heads * sizes.depth / pack, kThreads);
    launch(gather_kernel<T, decltype(pack)::value>, stream, grid, problem, grad, sorted_cells, samples,
           static_cast<Acc<T>*>(grad_value));
  });
}

}  // namespace mylib::cuda
