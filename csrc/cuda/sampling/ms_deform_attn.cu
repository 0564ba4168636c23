// A team of four or eight adjacent lanes takes one query and head, and each lane a pack of its channels, so that a
// corner is one coalesced read. Locating a sample costs more than reading it. So in each round every lane locates a
// different sample, and leaves it in shared memory for its team. A block has neighbouring queries of one head, whose
// corners mostly come from the L1 cache.
//
// The gradients of a sample's location and weight follow from four dot products: of the result's gradient with each
// corner. The team sums those, and each lane then finishes the sample that it located, so that the stores are adjacent.
#include "cuda/base/exchange.cuh"
#include "cuda/sampling/attention.cuh"

namespace mylib::cuda {
namespace {

constexpr int kThreads = 256;

// With the widest packs, a team spans a head of 32 channels.
template <int N>
constexpr int kTeamLanes = N == 8 ? 4 : 8;

using CornerPixels = Pack<int32_t, 4>;  // -1 outside the level

// A team's query and head. Teams past the last item repeat it without writing, because whole warps must meet.
template <int kLanes>
struct Team {
  int64_t image, head, query, slab;
  bool is_real;

  MYLIB_HOST_DEVICE static int64_t rounds(int64_t items) { return ceil_div<int64_t>(items, kThreads / kLanes); }
  __device__ static int index() { return threadIdx.x / kLanes; }
  __device__ static int member() { return threadIdx.x % kLanes; }

  // Items are [image, head, slab of channels, rank of the query].
  __device__ Team(const AttentionSizes& sizes, const AttentionLevel* levels, int64_t items, int64_t slabs,
                  int64_t round) {
    const int64_t own = round * (kThreads / kLanes) + index(), item = min(own, items - 1);
    const int64_t line = item / sizes.queries, plane = slabs == 1 ? line : line / slabs;
    is_real = own < items;
    query = query_of_rank<8>(sizes, levels, item - line * sizes.queries);
    slab = line - plane * slabs;
    image = plane / sizes.heads;
    head = plane - image * sizes.heads;
  }

  // Calls visit(point, level, the sample's index or -1) for each round. The next round's point is loaded meanwhile.
  template <typename Real, typename Visit>
  __device__ void for_each_round(const AttentionProblem& problem, const AttentionLevel* levels, Divisor points,
                                 Visit&& visit) const {
    const int count = int(problem.sizes.samples());
    const int64_t first = first_sample(problem.sizes, image, query, head);
    AttentionPoint<Real> next(problem, first + member(), member() < count);
#pragma unroll 1
    for (int own = member(); own - member() < count; own += kLanes) {
      const AttentionPoint<Real> point = next;
      next = AttentionPoint<Real>(problem, first + own + kLanes, own + kLanes < count);
      visit(point, levels[points.divide(min(own, count - 1)).quotient], own < count ? first + own : -1);
    }
  }
};

template <typename Real>
__device__ CornerPixels pixels_of(const bilinear::Cell<Real>& cell, const AttentionLevel& level) {
  // Unsigned, since that of a far cell may wrap around.
  const uint32_t first = level.first_pixel + uint32_t(cell.top) * level.width + cell.left;
  CornerPixels pixels;
#pragma unroll
  for (int corner = 0; corner < 4; ++corner) {
    const auto pixel = int32_t(first + corner / 2 * level.width + corner % 2);
    pixels[corner] = cell.has_corner(corner, level.height, level.width) ? pixel : -1;
  }
  return pixels;
}

// The corners of two samples, in one lane's channels: eight loads in flight.
template <typename T, int N>
struct CornerPair {
  Stored<T, N> at[2][4];

  __device__ CornerPair(const HeadRows& value, const T* first_pixel, const CornerPixels* samples, bool has_channels) {
    const auto pixel_bytes = uint32_t(value.row_stride * sizeof(T));
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const CornerPixels pixels = samples[i];
#pragma unroll
      for (int corner = 0; corner < 4; ++corner) {
        const T* source = plus_bytes(first_pixel, uint64_t{uint32_t(pixels[corner])} * pixel_bytes);
        at[i][corner] = Stored<T, N>::read_only(source, has_channels && pixels[corner] >= 0);
      }
    }
  }
};

__global__ void levels_kernel(const __grid_constant__ AttentionProblem problem, AttentionLevel* listed) {
  list_levels(problem, listed);
}

template <typename T, int N>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 8 ? 2 : 3)
    forward_kernel(const __grid_constant__ AttentionProblem problem, Divisor points, int64_t items, int64_t slabs,
                   HeadRows output) {
  using Real = Acc<T>;
  constexpr int kLanes = kTeamLanes<N>;
  // A spare entry moves the next team to other banks.
  __shared__ CornerPixels all_pixels[kThreads / kLanes][kLanes + 1];
  __shared__ Pack<Real, 4> all_weights[kThreads / kLanes][kLanes + 1];
  const AttentionLevel* levels = read_levels(problem);
  for (int64_t round : block_stride(Team<kLanes>::rounds(items))) {
    const Team<kLanes> team(problem.sizes, levels, items, slabs, round);
    CornerPixels* pixels = all_pixels[team.index()];
    Pack<Real, 4>* weights = all_weights[team.index()];
    const int64_t channel = (team.slab * kLanes + team.member()) * N;
    const bool has_channels = team.is_real && channel < problem.sizes.depth;
    const T* first_pixel = problem.value.row<const T>(team.image, 0, team.head) + channel;
    Pack<Real, N> sums{};
    team.template for_each_round<Real>(problem, levels, points, [&](const auto& point, AttentionLevel level, int64_t) {
      const bilinear::Cell<Real> cell = point.cell(level);
      Pack<Real, 4> own;
#pragma unroll
      for (int corner = 0; corner < 4; ++corner) own[corner] = cell.weight(corner, point.attention);
      __syncwarp();
      pixels[team.member()] = pixels_of(cell, level);
      weights[team.member()] = own;
      __syncwarp();
#pragma unroll 1
      for (int first = 0; first < kLanes; first += 2) {
        const CornerPair<T, N> corners(problem.value, first_pixel, pixels + first, has_channels);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const Pack<Real, 4> factors = weights[first + i];
#pragma unroll
          for (int corner = 0; corner < 4; ++corner) add_scaled(sums, factors[corner], corners.at[i][corner].widened());
        }
      }
    });
    if (has_channels) store_pack<N>(output.row<T>(team.image, team.query, team.head) + channel, sums);
  }
}

// Sums the dot products of two samples over the team, and leaves them in `totals`. The whole warp must call it.
template <int kLanes, typename Real>
__device__ void fold_dots(const Real (&dots)[2][4], Pack<Real, 4>* totals) {
  Real own[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const Real upper = fold(dots[i][0], dots[i][1], 1), lower = fold(dots[i][2], dots[i][3], 1);
    own[i] = fold(upper, lower, 2);
  }
  const int member = Team<kLanes>::member();
  if constexpr (kLanes == 8) {
    totals[member / 4][member % 4] = fold(own[0], own[1], 4);
  } else {
    totals[0][member] = own[0], totals[1][member] = own[1];
  }
}

template <typename T, int N>
__global__ void __launch_bounds__(kThreads, 2)
    slopes_kernel(const __grid_constant__ AttentionProblem problem, Divisor points, int64_t items, HeadRows grad,
                  Acc<T>* grad_locations, Acc<T>* grad_weights) {
  using Real = Acc<T>;
  constexpr int kLanes = kTeamLanes<N>;
  __shared__ CornerPixels all_pixels[kThreads / kLanes][kLanes + 1];
  __shared__ Pack<Real, 4> all_totals[kThreads / kLanes][kLanes + 1];
  const AttentionLevel* levels = read_levels(problem);
  for (int64_t round : block_stride(Team<kLanes>::rounds(items))) {
    const Team<kLanes> team(problem.sizes, levels, items, /*slabs=*/1, round);
    CornerPixels* pixels = all_pixels[team.index()];
    Pack<Real, 4>* totals = all_totals[team.index()];
    const T* first_pixel = problem.value.row<const T>(team.image, 0, team.head);
    const T* upstream = grad.row<const T>(team.image, team.query, team.head);
    const int depth = team.is_real ? int(problem.sizes.depth) : 0;
    team.template for_each_round<Real>(
        problem, levels, points, [&](const auto& point, AttentionLevel level, int64_t index) {
          const bilinear::Cell<Real> cell = point.cell(level);
          pixels[team.member()] = pixels_of(cell, level);
          __syncwarp();
#pragma unroll 1
          for (int first = 0; first < kLanes; first += 2) {
            Real dots[2][4] = {};
#pragma unroll 1
            for (int channel = team.member() * N; channel < depth; channel += kLanes * N) {
              const auto factors = Stored<T, N>::read_only(upstream + channel);
              const CornerPair<T, N> corners(problem.value, first_pixel + channel, pixels + first, true);
#pragma unroll
              for (int i = 0; i < 8; ++i)
                add_dot(dots[i / 4][i % 4], factors.widened(), corners.at[i / 4][i % 4].widened());
            }
            fold_dots<kLanes>(dots, totals + first);
          }
          __syncwarp();
          if (!team.is_real || index < 0) return;
          const Pack<Real, 4> own = totals[team.member()];
          const auto at =
              bilinear::interpolate_by_steps<Real>({{own[0], own[1], own[2], own[3]}}, cell.down, cell.right);
          grad_weights[index] = at.value;
          grad_locations[2 * index] = at.slope_x * point.attention * level.width;
          grad_locations[2 * index + 1] = at.slope_y * point.attention * level.height;
        });
  }
}

}  // namespace

void launch_attention_levels(Stream stream, const AttentionProblem& problem, AttentionLevel* listed) {
  launch(levels_kernel, stream, grid_for_blocks(stream, 1, 1), problem, listed);
}

void launch_attention(Stream stream, const AttentionProblem& problem, HeadRows output) {
  const AttentionSizes& sizes = problem.sizes;
  with_element_and_pack(problem, problem.value, output, [&](auto element, auto pack) {
    constexpr int kPack = decltype(pack)::value, kLanes = kTeamLanes<kPack>;
    const int64_t slabs = ceil_div<int64_t>(sizes.depth, kLanes * kPack);
    const int64_t items = sizes.batch * sizes.heads * slabs * sizes.queries;
    launch(forward_kernel<decltype(element), kPack>, stream,
           grid_for_blocks(stream, Team<kLanes>::rounds(items), kThreads), problem, Divisor::of(sizes.points), items,
           slabs, output);
  });
}

void launch_attention_slopes(Stream stream, const AttentionProblem& problem, HeadRows grad, void* grad_locations,
                             void* grad_weights) {
  const AttentionSizes& sizes = problem.sizes;
  const int64_t items = sizes.batch * sizes.heads * sizes.queries;
  with_element_and_pack(problem, problem.value, grad, [&](auto element, auto pack) {
    using T = decltype(element);
    constexpr int kPack = decltype(pack)::value;
    launch(slopes_kernel<T, kPack>, stream, grid_for_blocks(stream, Team<kTeamLanes<kPack>>::rounds(items), kThreads),
           problem, Divisor::of(sizes.points), items, grad, static_cast<Acc<T>*>(grad_locations),
           static_cast<Acc<T>*>(grad_weights));
  });
}

}  // namespace mylib::cuda
