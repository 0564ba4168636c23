// The best class of each pixel of a resized map.
//
// A task's band of rows is cut into strips, so narrow that a few resized rows of every class fit the second-level
// cache. Result rows that blend the same rows of the map form a group.
//
// Most classes are ruled out without blending. A blended value lies between the least and the greatest of the values
// that it blends, which bounds each class in a block of the group's columns. A class whose upper bound is under
// another's lower bound cannot win there. A NaN has no bounds, so a block with one tries all classes. Once a worker
// meets a value that is not finite, it starts the group again, and from then on reads infinities as huge numbers.
#include <limits>

#include "cpu/masks/simd/route.h"
#include "cpu/masks/simd/route_rows.h"

namespace mylib::cpu {
namespace {

constexpr int64_t kStripRowBytes = 160 << 10;  // one widened row of all classes
constexpr int64_t kClassesAhead = 4;           // each class is a stream of its own, too many for the CPU to foresee

// One block of columns in one group: for each tap, a vector for each class.
template <typename T, int kTaps>
class Contest {
  static constexpr int64_t L = kLanes<T>;

 public:
  Contest(const T* const* rows, int64_t offset, int32_t classes, int32_t* entrants) : entrants_(entrants) {
    for (int k = 0; k < kTaps; ++k) rows_[k] = rows[k] + offset;
    Vec<T> bar(-std::numeric_limits<T>::infinity()), total(0);
    for (int32_t c = 0; c < classes; ++c) {
      Vec<T> least = tap(0, c), sum = least;
      for (int k = 1; k < kTaps; ++k) least = at::vec::clamp_max(least, tap(k, c)), sum = sum + tap(k, c);
      bar = at::vec::clamp_min(bar, least);
      total = total + sum;
    }
    finite_ = (total - total).zero_mask() == (1 << L) - 1;
    ordered_ = finite_ || !any_lane<T>(total.isnan());
    int32_t count = 0;
    for (int32_t c = 0; c < classes; ++c) {
      Vec<T> greatest = tap(0, c);
      for (int k = 1; k < kTaps; ++k) greatest = at::vec::clamp_min(greatest, tap(k, c));
      entrants[count] = c;
      count += !ordered_ | any_lane<T>(greatest >= bar);
    }
    count_ = count;
  }

  bool is_finite() const { return finite_; }

  // As in torch.argmax, the first of equal values wins, and NaN beats all.
  C10_ALWAYS_INLINE Vec<T> winners(const T* weights) const {
    Vec<T> best = blend(weights, entrants_[0]), labels(static_cast<T>(entrants_[0]));
    for (int32_t i = 1; i < count_; ++i) {
      const Vec<T> value = blend(weights, entrants_[i]), label(static_cast<T>(entrants_[i]));
      if (ordered_) {
        labels = Vec<T>::blendv(labels, label, value > best);
        best = at::vec::clamp_min(best, value);
      } else {
        const Vec<T> better = (value > best) | (value.isnan() & (best == best));
        labels = Vec<T>::blendv(labels, label, better);
        best = Vec<T>::blendv(best, value, better);
      }
    }
    return labels;
  }

 private:
  C10_ALWAYS_INLINE Vec<T> tap(int k, int64_t c) const { return Vec<T>::loadu(rows_[k] + c * L); }

  C10_ALWAYS_INLINE Vec<T> blend(const T* weights, int64_t c) const {
    Vec<T> sum = Vec<T>(weights[0]) * tap(0, c);
    for (int k = 1; k < kTaps; ++k) sum = sum + Vec<T>(weights[k]) * tap(k, c);
    return sum;
  }

  const T* rows_[kTaps];
  const int32_t* entrants_;
  int32_t count_;
  bool finite_, ordered_;
};

template <typename T>
C10_ALWAYS_INLINE void store_labels(int64_t* target, const Vec<T>& labels, int64_t count) {
  T lanes[kLanes<T>];
  labels.store(lanes);
  if (count >= kLanes<T>) {
#pragma omp simd
    for (int64_t i = 0; i < kLanes<T>; ++i) target[i] = static_cast<int32_t>(lanes[i]);
  } else {
    for (int64_t i = 0; i < count; ++i) target[i] = static_cast<int32_t>(lanes[i]);
  }
}

template <typename T>
bool read_same_rows(const Taps<T>& a, const Taps<T>& b) {
  return a.count == b.count && std::equal(a.pixel, a.pixel + a.count, b.pixel);
}

}  // namespace

template <Isa kSet, typename T>
void RouteArgmaxKernels<kSet, T>::forward(const RouteProblem<T>& problem, int64_t* labels, TaskQueue& tasks) {
  constexpr int64_t L = kLanes<T>;
  const StoredMaps& maps = problem.maps;
  const int64_t block_size = maps.count * L, block_count = vectors_for<T>(problem.width);
  const int64_t strips = std::min<int64_t>(block_count * block_size * sizeof(T) / kStripRowBytes + 1, block_count);
  const int64_t strip = (block_count + strips - 1) / strips;

  ColumnBlocks<T> blocks;
  blocks.assign(problem.columns, problem.width);
  const Scratch<T> slots(kMaxTaps * strip * block_size), buffer = zeroed_scratch<T>(maps.width + kRowSlack<T>);
  const Scratch<int32_t> entrants(maps.count);
  bool taming = false;

  for (int64_t task; tasks.next(task);) {
    const Band band = problem.bands[task];
    for (int64_t first = 0; first < block_count; first += strip) {
      const int64_t end = std::min(first + strip, block_count);
      const PixelSpan source = blocks.source(first, end);
      const auto widen = [&](int32_t y, T* target) {
        const int64_t count = source.end - source.first;
        for (int64_t c = 0; c < maps.count; ++c) {
          const int64_t offset = band.index * maps.image_stride + maps.offset(c, y, source.first);
          prefetch_row(maps, offset + kClassesAhead * maps.map_stride, count);
          const T* row = read_row(maps, offset, count, buffer.data());
          if (taming) row = tamed_row(row, count, buffer.data());
          blocks.widen(row, first, end, target + c * L, block_size);
        }
      };

      RecentRows<T> recent(slots.data(), strip * block_size);
      for (int32_t top = band.rows.first, bottom = top; top < band.rows.end; top = bottom) {
        while (bottom < band.rows.end && read_same_rows(problem.rows[top], problem.rows[bottom])) ++bottom;
        const Taps<T> shared = problem.rows[top].padded(2);
        const T* rows[kMaxTaps];
        recent.fetch(shared, rows, widen);
        with_tap_count(shared.count, [&](auto taps) {
          for (int64_t block = first; block < end; ++block) {
            const Contest<T, taps()> contest(rows, (block - first) * block_size, maps.count, entrants.data());
            if (C10_UNLIKELY(!contest.is_finite() && !taming)) {
              taming = true, bottom = top, recent = {slots.data(), strip * block_size};
              return;
            }
            for (int32_t y = top; y < bottom; ++y) {
              store_labels<T>(labels + (band.index * problem.height + y) * problem.width + block * L,
                              contest.winners(problem.rows[y].padded(2).weight), problem.width - block * L);
            }
          }
        });
      }
    }
  }
}

template struct RouteArgmaxKernels<kIsa, float>;
template struct RouteArgmaxKernels<kIsa, double>;

}  // namespace mylib::cpu
