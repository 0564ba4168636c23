// The gradient of deformable attention's value. All three ways sort the samples by the cell that they fall in.
//
// tiles    For few queries, as in a decoder, which leave most pixels untouched. A block owns 32 × 32 pixels of a level
//          for one head. It sorts the samples that touch them in shared memory, and writes each pixel once. So nothing
//          is zeroed, added atomically in global memory, or converted afterwards.
// merge    For many queries, as in an encoder. A block takes the samples of neighbouring queries on one level, and
//          merges their corners before the atomics: see cuda/base/merge.cuh.
// gather   For sums in a fixed order. ATen sorts all samples, and each pixel then looks up its own.
#include "cuda/base/merge.cuh"
#include "cuda/sampling/attention.cuh"

namespace mylib::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kSide = 32;
constexpr int kCellsAcross = kSide + 1;
constexpr int kCountsEach = ceil_div(kCellsAcross * kCellsAcross + 1, kThreads);
constexpr int kMostTileBytes = 40 * 1024;  // of samples, beside the counts

template <typename Real>
struct alignas(16) TileSample {
  Real upper, lower, right;  // the first two are times the attention
  int32_t query;
};

struct Tile {
  int64_t image, head;
  int number;  // of the level
  AttentionLevel level;
  int32_t top, left;
};

// Afterwards, the samples of cell c go from starts[c] to starts[c + 1]. Cell 0 lies above and left of the first pixel.
template <typename Real>
__device__ void sort_samples(const AttentionProblem& problem, Divisor points, const Tile& tile, int* starts,
                             TileSample<Real>* sorted) {
  const AttentionSizes& sizes = problem.sizes;
  const auto for_each_touching = [&](auto visit) {
#pragma unroll 2
    for (int i = threadIdx.x; i < sizes.queries * sizes.points; i += kThreads) {
      const Divisor::Result at = points.divide(i);
      const int64_t first = first_sample(sizes, tile.image, at.quotient, tile.head) + tile.number * sizes.points;
      const AttentionPoint<Real> point(problem, first + at.remainder);
      const bilinear::Cell<Real> cell = point.cell(tile.level);
      const uint32_t row = uint32_t(cell.top) - tile.top + 1, column = uint32_t(cell.left) - tile.left + 1;
      if (row >= kCellsAcross || column >= kCellsAcross) continue;
      visit(starts + row * kCellsAcross + column + 1,
            TileSample<Real>{(1 - cell.down) * point.attention, cell.down * point.attention, cell.right,
                             int32_t(at.quotient)});
    }
  };
  for (int i : thread_stride(kThreads * kCountsEach)) starts[i] = 0;
  __syncthreads();
  for_each_touching([](int* count, const TileSample<Real>&) { atomicAdd(count, 1); });
  counts_to_starts<kThreads, kCountsEach>(starts);
  for_each_touching([&](int* next, const TileSample<Real>& sample) { sorted[atomicAdd(next, 1)] = sample; });
  __syncthreads();
}

// A team of 2^team_bits threads takes a pixel. The four cells around it are two stretches of the sorted samples.
template <typename T, int N>
__device__ void write_tile(const AttentionSizes& sizes, const Tile& tile, const int* starts,
                           const TileSample<Acc<T>>* sorted, int team_bits, const HeadRows& grad,
                           const HeadRows& grad_value) {
  const int rows = min(kSide, tile.level.height - tile.top), columns = min(kSide, tile.level.width - tile.left);
#pragma unroll 1
  for (int channel = (threadIdx.x & ((1 << team_bits) - 1)) * N; channel < sizes.depth; channel += N << team_bits) {
    const T* first_query = grad.row<const T>(tile.image, 0, tile.head) + channel;
#pragma unroll 1
    for (int pixel = threadIdx.x >> team_bits; pixel < rows * kSide; pixel += kThreads >> team_bits) {
      const int y = pixel / kSide, x = pixel % kSide;
      if (x >= columns) continue;
      Pack<Acc<T>, N> sums{};
#pragma unroll
      for (int below = 0; below < 2; ++below) {
        const int* around = starts + (y + below) * kCellsAcross + x;
        const int middle = around[1], end = around[2];
#pragma unroll 4
        for (int i = around[0]; i < end; ++i) {
          const TileSample<Acc<T>> sample = sorted[i];
          const Acc<T> weight = (below ? sample.upper : sample.lower) * (i < middle ? sample.right : 1 - sample.right);
          add_scaled(sums, weight, Stored<T, N>::read_only(first_query + sample.query * grad.row_stride).widened());
        }
      }
      const int32_t place = tile.level.first_pixel + (tile.top + y) * tile.level.width + tile.left + x;
      store_pack<N>(grad_value.row<T>(tile.image, place, tile.head) + channel, sums);
    }
  }
}

// The host may not know the shapes, and so the number of tiles. Those of one head are dealt out to `shares` tasks.
template <typename T, int N>
__global__ void __launch_bounds__(kThreads, kTightBlocks<T>)
    tiles_kernel(const __grid_constant__ AttentionProblem problem, Divisor points, int shares, int team_bits,
                 HeadRows grad, HeadRows grad_value) {
  __shared__ int starts[kThreads * kCountsEach];
  __shared__ Tile tile;  // here, to save registers; the sort's first barrier comes before it is read
  auto* sorted = dynamic_shared<TileSample<Acc<T>>>();
  const AttentionSizes& sizes = problem.sizes;
  const AttentionLevel* levels = read_levels(problem);
  for (int64_t task : block_stride(sizes.batch * shares * sizes.heads)) {
    const int64_t line = task / sizes.heads, image = line / shares, head = task - line * sizes.heads;
    int index = int(line - image * shares);
    // Coarse levels come first, as their tiles have the most samples.
    for (int number = int(sizes.levels) - 1; number >= 0; --number) {
      const AttentionLevel level = levels[number];
      const int across = ceil_div(level.width, kSide), tiles = across * ceil_div(level.height, kSide);
      for (; index < tiles; index += shares) {
        __syncthreads();  // the last tile is still being read
        if (threadIdx.x == 0) tile = {image, head, number, level, index / across * kSide, index % across * kSide};
        sort_samples(problem, points, tile, starts, sorted);
        write_tile<T, N>(sizes, tile, starts, sorted, team_bits, grad, grad_value);
      }
      index -= tiles;
    }
  }
}

// Tasks are [image, stretch of a level's samples, head, level, slab of channels].
template <typename T>
__global__ void __launch_bounds__(kMergeThreads, 2)
    merge_kernel(const __grid_constant__ AttentionProblem problem, Divisor points, int64_t stretches, int64_t slabs,
                 bool packed, HeadRows grad, HeadRows sums) {
  using Real = Acc<T>;
  __shared__ CellMerger<Real> merger;
  const AttentionSizes& sizes = problem.sizes;
  const AttentionLevel* levels = read_levels(problem);
  for (int64_t task : block_stride(sizes.batch * stretches * sizes.heads * sizes.levels * slabs)) {
    const int64_t first_channel = take_digit(task, slabs) * kMergeChannels, number = take_digit(task, sizes.levels);
    const int64_t head = take_digit(task, sizes.heads);
    int64_t first_rank = take_digit(task, stretches) * kMergeSamples<Real>;
    const int64_t image = task, first_point = take_digit(first_rank, sizes.points);
    const AttentionLevel level = levels[number];
    const MergeTarget<Real> target{
        sums.row<Real>(image, level.first_pixel, head) + first_channel, sums.row_stride, level.height, level.width,
        int(min(sizes.depth - first_channel, int64_t{kMergeChannels})), packed};
    const int count = merger.sort(target, [&](int i) {
      const Divisor::Result at = points.divide(uint32_t(first_point + i));
      const int64_t rank = first_rank + at.quotient;
      const int64_t query = query_of_rank<16>(sizes, levels, min(rank, sizes.queries - 1));
      const int64_t index = first_sample(sizes, image, query, head) + number * sizes.points + at.remainder;
      const AttentionPoint<Real> point(problem, index, rank < sizes.queries);
      const bilinear::Cell<Real> cell = point.cell(level);
      return MergedSample<Real>{cell.top, cell.left, int32_t(query - first_rank), 0,
                                bilinear::weights(cell.down, cell.right, point.attention)};
    });
    const T* upstream = grad.row<const T>(image, first_rank, head) + first_channel;
    merger.spread(target, count, [&](int32_t row, int32_t, int channel, auto pack) {
      return Stored<T, decltype(pack)::value>::read_only(upstream + row * grad.row_stride + channel).widened();
    });
  }
}

// Numbers the cells that touch a level, row by row. There are (h + 1) × (w + 1), which is at most 4 for each pixel.
__device__ int64_t cell_key(const AttentionSizes& sizes, int64_t image, int64_t head, const AttentionLevel& level,
                            int32_t top, int32_t left) {
  const int64_t first = (image * sizes.heads + head) * sizes.pixels + level.first_pixel;
  return 4 * first + int64_t{top + 1} * (level.width + 1) + left + 1;
}

template <typename Real>
__global__ void cells_kernel(const __grid_constant__ AttentionProblem problem, int64_t* cells) {
  const AttentionSizes& sizes = problem.sizes;
  const AttentionLevel* levels = read_levels(problem);
  for (int64_t index : grid_stride(sizes.batch * sizes.queries * sizes.heads * sizes.samples())) {
    int64_t rest = index / sizes.points;
    const AttentionLevel level = levels[take_digit(rest, sizes.levels)];
    const int64_t head = take_digit(rest, sizes.heads), image = rest / sizes.queries;
    const bilinear::Cell<Real> cell = AttentionPoint<Real>(problem, index).cell(level);
    const bool touches = bilinear::has_pixel(cell.top + 1, cell.left + 1, level.height + 1, level.width + 1);
    cells[index] = touches ? cell_key(sizes, image, head, level, cell.top, cell.left) : -1;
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
__global__ void __launch_bounds__(kThreads, 2)
    gather_kernel(const __grid_constant__ AttentionProblem problem, HeadRows grad, const int64_t* cells,
                  const int64_t* samples, T* grad_value) {
  const AttentionSizes& sizes = problem.sizes;
  const AttentionLevel* levels = read_levels(problem);
  const int64_t packs = sizes.depth / N, count = sizes.batch * sizes.queries * sizes.heads * sizes.samples();
  for (int64_t item : grid_stride(sizes.batch * sizes.pixels * sizes.heads * packs)) {
    int64_t image = item;
    const int64_t channel = take_digit(image, packs) * N, head = take_digit(image, sizes.heads);
    const auto pixel = int32_t(take_digit(image, sizes.pixels));
    const AttentionLevel level = level_of_pixel(levels, pixel);
    const int32_t y = (pixel - level.first_pixel) / level.width, x = (pixel - level.first_pixel) % level.width;
    Pack<Acc<T>, N> sums{};
#pragma unroll 1
    for (int32_t top = y - 1; top <= y; ++top) {
      const int64_t key = cell_key(sizes, image, head, level, top, x - 1);
#pragma unroll 1
      for (int64_t i = first_at_least(cells, count, key); i < count && cells[i] <= key + 1; ++i) {
        const AttentionPoint<Acc<T>> point(problem, samples[i]);
        const auto cell = point.cell(level);
        const int64_t query = samples[i] / (sizes.heads * sizes.samples()) - image * sizes.queries;
        add_scaled(sums, cell.weight(2 * (y - top) + x - cell.left, point.attention),
                   Stored<T, N>::read_only(grad.row<const T>(image, query, head) + channel).widened());
      }
    }
    store_pack<N>(grad_value + item * N, sums);
  }
}

HeadRows dense_rows(const AttentionSizes& sizes, void* data) {
  return {data, sizes.pixels * sizes.heads * sizes.depth, sizes.heads * sizes.depth, sizes.depth};
}

int64_t tile_bytes(const AttentionProblem& problem) {
  const int64_t each = problem.dtype == Dtype::Float64 ? sizeof(TileSample<double>) : sizeof(TileSample<float>);
  return problem.sizes.queries * problem.sizes.points * each;
}

}  // namespace

bool attention_fits_tiles(const AttentionProblem& problem) {
  return tile_bytes(problem) <= kMostTileBytes;
}

void launch_attention_tiles(Stream stream, const AttentionProblem& problem, HeadRows grad, void* grad_value) {
  const AttentionSizes& sizes = problem.sizes;
  const HeadRows target = dense_rows(sizes, grad_value);
  // Enough for a task to have one tile, unless the levels are very narrow or very many.
  const int shares = int(sizes.pixels / (kSide * kSide / 2) + std::min<int64_t>(sizes.levels, LevelShapes::kFew));
  const Grid grid = grid_for_blocks(stream, sizes.batch * shares * sizes.heads, kThreads, tile_bytes(problem));
  with_element_and_pack(problem, grad, target, [&](auto element, auto pack) {
    constexpr int kPack = decltype(pack)::value;
    int team_bits = 0;
    while ((1 << team_bits) < kWarpSize && (kPack << team_bits) < sizes.depth) ++team_bits;
    launch(tiles_kernel<decltype(element), kPack>, stream, grid, problem, Divisor::of(sizes.points), shares, team_bits,
           grad, target);
  });
}

void launch_attention_merge(Stream stream, const AttentionProblem& problem, HeadRows grad, void* sums) {
  const AttentionSizes& sizes = problem.sizes;
  dispatch_floating(problem.dtype, [&](auto element) {
    using T = decltype(element);
    const int64_t stretches = ceil_div<int64_t>(sizes.queries * sizes.points, kMergeSamples<Acc<T>>);
    const int64_t slabs = ceil_div<int64_t>(sizes.depth, kMergeChannels);
    const Grid grid =
        grid_for_blocks(stream, sizes.batch * stretches * sizes.heads * sizes.levels * slabs, kMergeThreads);
    launch(merge_kernel<T>, stream, grid, problem, Divisor::of(sizes.points), stretches, slabs,
           has_whole_packs(problem, grad, kMergePack, sizeof(T)), grad, dense_rows(sizes, sums));
  });
}

void launch_attention_cells(Stream stream, const AttentionProblem& problem, int64_t* cells) {
  const AttentionSizes& sizes = problem.sizes;
  const Grid grid = grid_for_threads(stream, sizes.batch * sizes.queries * sizes.heads * sizes.samples());
  launch(problem.dtype == Dtype::Float64 ? cells_kernel<double> : cells_kernel<float>, stream, grid, problem, cells);
}

void launch_attention_gather(Stream stream, const AttentionProblem& problem, HeadRows grad, const int64_t* sorted_cells,
                             const int64_t* samples, void* grad_value) {
  const AttentionSizes& sizes = problem.sizes;
  with_element_and_pack(problem, grad, dense_rows(sizes, grad_value), [&](auto element, auto pack) {
    using T = decltype(element);
    const Grid grid = grid_for_threads(stream, sizes.batch * sizes.pixels * sizes.heads * sizes.depth / pack, kThreads);
    launch(gather_kernel<T, decltype(pack)::value>, stream, grid, problem, grad, sorted_cells, samples,
           static_cast<T*>(grad_value));
  });
}

}  // namespace mylib::cuda
