// A few queries at a time are handled in two steps. The first is vectorised over their samples, and turns each into the
// addresses and weights of four corners; a corner outside its level points at a row of zeros, so nothing branches. The
// second is vectorised over channels, and runs through those corners.
//
// In the value tensor, one head's pixels lie a multiple of 512 bytes or so apart, and so share few cache sets. A task
// that will read each pixel several times therefore first packs its head.
#include "cpu/sampling/simd/ms_deform_attn.h"

#include <ATen/cpu/vec/functional.h>

#include <algorithm>
#include <cstring>

#include "common/bilinear.h"
#include "cpu/base/scratch.h"
#include "cpu/base/simd/prefetch.h"
#include "cpu/base/simd/vec.h"

#if defined(__GNUC__) && !defined(__clang__)
#define MYLIB_INDEPENDENT_ITERATIONS _Pragma("GCC ivdep")
#else
#define MYLIB_INDEPENDENT_ITERATIONS _Pragma("omp simd")
#endif

namespace mylib::cpu {
namespace {

constexpr int64_t kQueriesAhead = 4;
constexpr int64_t kSamplesPerBlock = 64;
// Reads of each pixel by one task. Those of less than a vector are slow, and a packed pixel is padded.
constexpr int64_t kReadsWorthPacking = 8, kPartialReadsWorthPacking = 2;

struct Task {
  int64_t image, head, begin, end;

  // `count` is that of the queries or levels to cut.
  Task(const AttentionSizes& sizes, int64_t parts, int64_t count, int64_t number)
      : image(number / parts / sizes.heads),
        head(number / parts % sizes.heads),
        begin(number % parts * count / parts),
        end((number % parts + 1) * count / parts) {}

  template <typename Stored>
  Stored* row(const HeadRows& rows, int64_t index) const {
    return rows.row<Stored>(image, index, head);
  }

  int64_t first_sample(const AttentionSizes& sizes, int64_t query) const {
    return ((image * sizes.queries + query) * sizes.heads + head) * sizes.samples();
  }
};

template <typename T>
Scratch<T> zeros(int64_t count) {
  Scratch<T> scratch(count);
  std::memset(scratch.data(), 0, count * sizeof(T));
  return scratch;
}

template <typename T, typename Target, typename Source>
C10_ALWAYS_INLINE void copy_row(Target* target, const Source* source, int64_t depth) {
  // Up to this many values are copied faster one by one than as part of a vector.
  constexpr int64_t kMostScalarChannels = std::is_same_v<Target, T> ? 3 : 7;
  if (depth > kMostScalarChannels) return convert_row<T>(target, source, depth);
  for (int64_t i = 0; i < kMostScalarChannels; ++i) {
    if (i < depth) target[i] = static_cast<T>(source[i]);
  }
}

// Copies `count` rows of a head, from `first` on, to rows of T that are `pitch` apart.
template <typename T>
C10_NOINLINE void read_rows(const AttentionProblem<T>& problem, const Task& task, const HeadRows& rows, int64_t first,
                            int64_t count, T* target, int64_t pitch) {
  const int64_t depth = problem.sizes.depth, stride = rows.row_stride;
  with_stored_type<T>(problem.dtype, [&](auto stored) {
    const auto* source = task.row<decltype(stored)>(rows, first);
    for (int64_t i = 0; i < count; ++i) {
      prefetch(source + i * stride, 2 * kQueriesAhead * stride, depth);
      copy_row<T>(target + i * pitch, source + i * stride, depth);
    }
  });
}

template <typename T>
C10_NOINLINE void write_rows(const AttentionProblem<T>& problem, const Task& task, const HeadRows& rows, int64_t first,
                             int64_t count, const T* source, int64_t pitch) {
  const int64_t depth = problem.sizes.depth, stride = rows.row_stride;
  with_stored_type<T>(problem.dtype, [&](auto stored) {
    auto* target = task.row<decltype(stored)>(rows, first);
    for (int64_t i = 0; i < count; ++i) {
      prefetch(target + i * stride, 2 * kQueriesAhead * stride, depth);
      copy_row<T>(target + i * stride, source + i * pitch, depth);
    }
  });
}

// The pixels of one head in memory. Addresses are integers here, so that the compiler can select among them in vectors.
struct PixelMap {
  uintptr_t first, pitch, outside;  // pixel 0; bytes to the next; a row of zeros
};

// The corners of some samples of a block of queries, in one head.
template <typename T>
class Taps {
 public:
  // Each query has its samples from `begin` to `end`.
  Taps(const AttentionProblem<T>& problem, int64_t begin, int64_t end)
      : problem_(problem),
        begin_(begin),
        samples_(end - begin),
        queries_(std::min(ceil_div(kSamplesPerBlock, samples_), problem.sizes.queries)),
        addresses_(4 * capacity()),
        shares_(9 * capacity()),
        levels_(3 * capacity()) {
    for (int64_t i = 0; i < capacity(); ++i) {
      const AttentionLevel& level = problem.levels[(begin + i % samples_) / problem.sizes.points];
      levels_[i] = level.width;
      levels_[capacity() + i] = level.height;
      levels_[2 * capacity() + i] = level.first_pixel;
    }
  }

  int64_t block_size() const { return queries_; }

  // Finds the samples of `queries` queries. The first one's start at `first` in the tensors.
  C10_NOINLINE void locate(PixelMap map, int64_t first, int64_t queries) {
    const int64_t n = capacity(), count = queries * samples_;
    T *const locations = shares_.data() + 6 * n, *const weights = shares_.data() + 8 * n;
    collect(first + begin_, queries, locations, weights);
    uintptr_t* addresses = addresses_.data();
    T* shares = shares_.data();
    const int32_t* levels = levels_.data();
    MYLIB_INDEPENDENT_ITERATIONS
    for (int64_t i = 0; i < count; ++i) {
      const int32_t width = levels[i], height = levels[n + i];
      const auto cell = bilinear::Cell<T>::at_normalized(locations[2 * i + 1], locations[2 * i], height, width);
      // Counted from the bottom right corner, whose number is never negative if any corner is inside.
      const uint32_t last = levels[2 * n + i] + static_cast<uint32_t>(cell.top + 1) * width + (cell.left + 1);
      const uintptr_t bottom = map.first + last * map.pitch, top = bottom - static_cast<uint32_t>(width) * map.pitch;
      const uintptr_t corners[4] = {top - map.pitch, top, bottom - map.pitch, bottom};
      const T attention = weights[i];
      for (int corner = 0; corner < 4; ++corner) {
        const uintptr_t inside = -static_cast<uintptr_t>(cell.has_corner(corner, height, width));
        addresses[corner * n + i] = (corners[corner] & inside) | (map.outside & ~inside);
        shares[corner * n + i] = cell.weight(corner, attention);
      }
      shares[4 * n + i] = cell.right;
      shares[5 * n + i] = cell.down;
    }
  }

  // A copy in registers, which stores through vectors cannot be thought to change.
  struct View {
    const uintptr_t* addresses;
    const T* shares;
    int64_t count, pitch;

    template <typename Stored>
    Stored* pixel(int64_t sample, int corner) const {
      return reinterpret_cast<Stored*>(addresses[corner * pitch + sample]);
    }
    Vec<T> weight(int64_t sample, int corner) const { return Vec<T>(shares[corner * pitch + sample]); }
    Vec<T> right(int64_t sample) const { return weight(sample, 4); }
    Vec<T> down(int64_t sample) const { return weight(sample, 5); }
  };

  // Of one query of the block.
  View view(int64_t query) const {
    return {addresses_.data() + query * samples_, shares_.data() + query * samples_, samples_, capacity()};
  }
  T width(int64_t sample) const { return levels_[sample]; }
  T height(int64_t sample) const { return levels_[capacity() + sample]; }

 private:
  int64_t capacity() const { return queries_ * samples_; }

  // In the tensors, the other heads lie between a head's queries.
  C10_ALWAYS_INLINE void collect(int64_t first, int64_t queries, T* __restrict locations, T* __restrict weights) const {
    const int64_t samples = samples_, stride = problem_.sizes.heads * problem_.sizes.samples();
    for (int64_t query = 0; query < queries; ++query, first += stride, locations += 2 * samples, weights += samples) {
      const T *where = problem_.locations + 2 * first, *attention = problem_.weights + first;
      prefetch(where, 2 * queries * stride, 2 * samples);
      prefetch(attention, queries * stride, samples);
      copy_row<T>(locations, where, 2 * samples);
      copy_row<T>(weights, attention, samples);
    }
  }

  const AttentionProblem<T>& problem_;
  const int64_t begin_, samples_, queries_;
  Scratch<uintptr_t> addresses_;
  Scratch<T> shares_;
  Scratch<int32_t> levels_;
};

// Calls `body(vectors, channel, lanes)` for blocks of 4, 2 or 1 vectors that cover `depth` and read nothing beyond it.
template <typename T, typename Body>
C10_ALWAYS_INLINE void for_channel_blocks(int64_t depth, Body body) {
  constexpr std::integral_constant<int64_t, kLanes<T>> kWhole;
  if (depth < kWhole) return body(std::integral_constant<int, 1>{}, 0, depth);
  int64_t channel = 0;
  for (; channel + 4 * kWhole <= depth; channel += 4 * kWhole) body(std::integral_constant<int, 4>{}, channel, kWhole);
  if (channel + 2 * kWhole <= depth) {
    body(std::integral_constant<int, 2>{}, channel, kWhole);
    channel += 2 * kWhole;
  }
  // The last vector may overlap the one before.
  for (; channel < depth; channel += kWhole)
    body(std::integral_constant<int, 1>{}, std::min(channel, depth - kWhole), kWhole);
}

// `output` has room for whole vectors.
template <typename T, typename Stored>
void sum_samples(typename Taps<T>::View taps, int64_t depth, T* output) {
  for_channel_blocks<T>(depth, [&](auto vectors, int64_t channel, auto lanes) {
    Vec<T> sums[2][vectors()];  // upper and lower corners apart, for shorter chains
    for (int v = 0; v < vectors(); ++v) sums[0][v] = sums[1][v] = Vec<T>(0);
    for (int64_t sample = 0; sample < taps.count; ++sample) {
      for (int corner = 0; corner < 4; ++corner) {
        const Stored* pixel = taps.template pixel<Stored>(sample, corner) + channel;
        const Vec<T> weight = taps.weight(sample, corner);
        for (int v = 0; v < vectors(); ++v) {
          sums[corner / 2][v] = fmadd(weight, load_as<T>(pixel + v * kLanes<T>, lanes), sums[corner / 2][v]);
        }
      }
    }
    for (int v = 0; v < vectors(); ++v) (sums[0][v] + sums[1][v]).store(output + channel + v * kLanes<T>);
  });
}

template <typename T>
T sum_of_lanes(const Vec<T>& vector) {
  return at::vec::vec_reduce_all<T>([](const Vec<T>& a, const Vec<T>& b) { return a + b; }, vector);
}

// A packed pixel is `depth` values and then their gradients. Adds to the latter, and returns the sample's dot product
// with `grad`, still spread over the lanes.
template <typename T>
C10_ALWAYS_INLINE bilinear::Interpolated<Vec<T>> backpropagate(typename Taps<T>::View taps, int64_t sample,
                                                               const T* grad, int64_t depth) {
  T* pixels[4];
  Vec<T> weights[4];
  bilinear::Corners<Vec<T>> dots;
  for (int corner = 0; corner < 4; ++corner) {
    pixels[corner] = taps.template pixel<T>(sample, corner);
    weights[corner] = taps.weight(sample, corner);
    dots.at[corner] = Vec<T>(0);
  }
  for (int64_t channel = 0; channel < depth; channel += kLanes<T>) {
    const Vec<T> upstream = Vec<T>::loadu(grad + channel);
    for (int corner = 0; corner < 4; ++corner) {
      T* value = pixels[corner] + channel;
      dots.at[corner] = fmadd(upstream, Vec<T>::loadu(value), dots.at[corner]);
      fmadd(upstream, weights[corner], Vec<T>::loadu(value + depth)).store(value + depth);
    }
  }
  return bilinear::interpolate_by_steps(dots, taps.down(sample), taps.right(sample));
}

uintptr_t address_of(const void* pointer) {
  return reinterpret_cast<uintptr_t>(pointer);
}

}  // namespace

template <Isa isa, typename T>
void AttentionKernels<isa, T>::forward(const AttentionProblem<T>& problem, HeadRows output, TaskQueue& tasks) {
  const AttentionSizes& sizes = problem.sizes;
  const int64_t depth = round_up(sizes.depth, kLanes<T>);
  const int64_t reads = 4 * sizes.queries * sizes.samples() / problem.parts;
  const bool packs = reads >= (sizes.depth < kLanes<T> ? kPartialReadsWorthPacking : kReadsWorthPacking) * sizes.pixels;
  Taps<T> taps(problem, 0, sizes.samples());
  const Scratch<T> outside = zeros<T>(depth), sums(taps.block_size() * depth);
  const Scratch<T> packed = !packs                 ? Scratch<T>()
                            : depth == sizes.depth ? Scratch<T>(sizes.pixels * depth)
                                                   : zeros<T>(sizes.pixels * depth);
  for (int64_t number; tasks.next(number);) {
    const Task task(sizes, problem.parts, sizes.queries, number);
    const auto attend = [&](const auto* pixels, int64_t stride, int64_t readable) {
      using Stored = std::decay_t<decltype(*pixels)>;
      const PixelMap map{address_of(pixels), stride * sizeof(Stored), address_of(outside.data())};
      for (int64_t query = task.begin; query < task.end; query += taps.block_size()) {
        const int64_t count = std::min(taps.block_size(), task.end - query);
        taps.locate(map, task.first_sample(sizes, query), count);
        for (int64_t i = 0; i < count; ++i) sum_samples<T, Stored>(taps.view(i), readable, &sums[i * depth]);
        write_rows(problem, task, output, query, count, sums.data(), depth);
      }
    };
    if (packs) {
      read_rows(problem, task, problem.value, 0, sizes.pixels, packed.data(), depth);
      attend(packed.data(), depth, depth);
    } else {
      with_stored_type<T>(problem.dtype, [&](auto stored) {
        attend(task.row<decltype(stored)>(problem.value, 0), problem.value.row_stride, sizes.depth);
      });
    }
  }
}

template <Isa isa, typename T>
void AttentionKernels<isa, T>::backward(const AttentionProblem<T>& problem, HeadRows grad, HeadRows grad_value,
                                        T* grad_locations, T* grad_weights, TaskQueue& tasks) {
  const AttentionSizes& sizes = problem.sizes;
  const int64_t depth = round_up(sizes.depth, kLanes<T>), pitch = 2 * depth;
  const Scratch<T> outside = zeros<T>(pitch), packed(sizes.pixels * pitch);
  const PixelMap map{address_of(packed.data()), pitch * sizeof(T), address_of(outside.data())};
  for (int64_t number; tasks.next(number);) {
    const Task task(sizes, problem.parts, sizes.levels, number);
    const int64_t first_pixel = problem.levels[task.begin].first_pixel;
    const int64_t pixels =
        (task.end < sizes.levels ? problem.levels[task.end].first_pixel : sizes.pixels) - first_pixel;
    const int64_t begin = task.begin * sizes.points, end = task.end * sizes.points;
    T* rows = packed.data() + first_pixel * pitch;
    std::memset(rows, 0, pixels * pitch * sizeof(T));
    read_rows(problem, task, problem.value, first_pixel, pixels, rows, pitch);
    Taps<T> taps(problem, begin, end);
    const Scratch<T> upstream = zeros<T>(taps.block_size() * depth);
    for (int64_t query = 0; query < sizes.queries; query += taps.block_size()) {
      const int64_t count = std::min(taps.block_size(), sizes.queries - query);
      read_rows(problem, task, grad, query, count, upstream.data(), depth);
      taps.locate(map, task.first_sample(sizes, query), count);
      for (int64_t i = 0; i < count; ++i) {
        const auto view = taps.view(i);
        const int64_t first = task.first_sample(sizes, query + i) + begin,
                      ahead = kQueriesAhead * sizes.heads * sizes.samples();
        prefetch(grad_locations + 2 * first, 2 * ahead, 2 * view.count);
        prefetch(grad_weights + first, ahead, view.count);
        for (int64_t sample = 0; sample < view.count; ++sample) {
          const auto dot = backpropagate<T>(view, sample, &upstream[i * depth], depth);
          const T attention = problem.weights[first + sample];
          grad_weights[first + sample] = sum_of_lanes(dot.value);
          grad_locations[2 * (first + sample)] = sum_of_lanes(dot.slope_x) * attention * taps.width(sample);
          grad_locations[2 * (first + sample) + 1] = sum_of_lanes(dot.slope_y) * attention * taps.height(sample);
        }
      }
    }
    write_rows(problem, task, grad_value, first_pixel, pixels, rows + depth, pitch);
  }
}

template struct AttentionKernels<kIsa, float>;
template struct AttentionKernels<kIsa, double>;

}  // namespace mylib::cpu
