// Resizes a stack of maps at once, with one map in each lane of a vector.
//
// The kernels of route.cpp pay a fixed price for each row of each map, and copy whole rows of channels-last maps. That
// is a waste when results are small. Here only the pixels that are needed are read, and a row's price is shared by the
// stack. The sums are those of route.cpp, in the same order, so a mask does not depend on which kernel made it.
#include "cpu/base/simd/transpose.h"
#include "cpu/masks/simd/route.h"
#include "cpu/masks/simd/route_rows.h"

namespace mylib::cpu {
namespace {

constexpr int64_t kPixelsPerRound = 256;

template <typename T>
class StackResizer {
  static constexpr int64_t L = kLanes<T>;

 public:
  StackResizer(const RouteProblem<T>& problem, bool tames)
      : problem_(problem),
        tames_(tames),
        round_rows_(ceil_div<int64_t>(kPixelsPerRound, problem.width)),
        slots_(kMaxTaps * problem.width * L),
        values_(round_rows_ * problem.width * L),
        line_(round_rows_ * problem.width * L) {
    list_columns();
    source_ = Scratch<T>(pixels_.size() * L);
  }

  // Calls `take(vectors, first pixel, pixels)` on the `rows` of the results of `lanes` maps, a few rows at a time.
  template <typename Take>
  void resize(int64_t offset, int64_t lanes, PixelSpan rows, Take take) {
    const int64_t width = problem_.width;
    RecentRows<T> recent(slots_.data(), width * L);
    for (int64_t top = rows.first; top < rows.end; top += round_rows_) {
      const int64_t count = std::min(round_rows_, rows.end - top);
      for (int64_t i = 0; i < count; ++i) {
        const Taps<T> taps = problem_.rows[top + i].padded(2);
        const T* wide[kMaxTaps];
        recent.fetch(taps, wide,
                     [&](int32_t y, T* target) { widen(offset + problem_.maps.offset(0, y, 0), lanes, target); });
        for (int64_t x = 0; x < width; ++x) {
          blend(taps, [&](int k) { return wide[k] + x * L; }).store(&values_[(i * width + x) * L]);
        }
      }
      take(values_.data(), top * width, count * width);
    }
  }

  // Calls `take(lane, values, first pixel, pixels)` likewise, for one map at a time.
  template <typename Take>
  void resize_each(int64_t offset, int64_t lanes, PixelSpan rows, Take take) {
    resize(offset, lanes, rows, [&](const T* vectors, int64_t first, int64_t count) {
      lanes_to_rows(vectors, count, line_.data(), count, lanes);
      for (int64_t lane = 0; lane < lanes; ++lane) take(lane, &line_[lane * count], first, count);
    });
  }

 private:
  // Lists the map's columns that are read, and points the taps into that list.
  void list_columns() {
    int32_t most_taps = 2;
    for (int32_t x = 0; x < problem_.width; ++x) most_taps = std::max(most_taps, problem_.columns[x].count);
    columns_.reserve(problem_.width);
    for (int32_t x = 0; x < problem_.width; ++x) {
      Taps<T>& taps = columns_.emplace_back(problem_.columns[x].padded(most_taps));
      for (int k = 0; k < most_taps; ++k) {
        int64_t place = pixels_.size() - 1;
        while (place >= 0 && pixels_[place] > taps.pixel[k]) --place;
        if (place < 0 || pixels_[place] != taps.pixel[k]) place = pixels_.size(), pixels_.push_back(taps.pixel[k]);
        taps.pixel[k] = place;
      }
    }
  }

  template <typename Place>
  static C10_ALWAYS_INLINE Vec<T> blend(const Taps<T>& taps, Place place) {
    const auto term = [&](int k) { return Vec<T>(taps.weight[k]) * Vec<T>::loadu(place(k)); };
    Vec<T> sum = term(0) + term(1);
    for (int k = 2; k < taps.count; ++k) sum = sum + term(k);
    return sum;
  }

  // Lanes beyond the last map are 0 or repeat it.
  template <typename Stored>
  void read(const Stored* row, int64_t lanes) {
    const int64_t column_stride = problem_.maps.column_stride, map_stride = problem_.maps.map_stride;
    int64_t starts[L];
    for (int64_t lane = 0; lane < L; ++lane) starts[lane] = std::min(lane, lanes - 1) * map_stride;
    T* target = source_.data();
    for (const int32_t pixel : pixels_) {
      const Stored* values = row + pixel * column_stride;
      if (map_stride == 1) {
        load_as<T>(values, lanes).store(target);
      } else {
        for (int64_t lane = 0; lane < L; ++lane) target[lane] = static_cast<T>(values[starts[lane]]);
      }
      target += L;
    }
  }

  C10_NOINLINE void widen(int64_t offset, int64_t lanes, T* target) {
    with_stored_type<T>(problem_.maps.dtype, [&](auto stored) {
      read(static_cast<const decltype(stored)*>(problem_.maps.data) + offset, lanes);
    });
    const T* source = tames_ ? tamed_row(source_.data(), pixels_.size() * L, source_.data()) : source_.data();
    for (const Taps<T>& taps : columns_) {
      blend(taps, [&](int k) { return source + taps.pixel[k] * L; }).store(target);
      target += L;
    }
  }

  const RouteProblem<T>& problem_;
  const bool tames_;
  const int64_t round_rows_;
  std::vector<int32_t> pixels_;
  std::vector<Taps<T>> columns_;
  Scratch<T> slots_, values_, line_, source_;
};

template <typename T>
int32_t count_above(const T* values, int64_t count, T threshold) {
  int32_t above = 0;
#pragma omp simd reduction(+ : above)
  for (int64_t i = 0; i < count; ++i) above += values[i] > threshold;
  return above;
}

template <typename T>
void mark_above(const T* values, int64_t count, T threshold, uint8_t* __restrict mask) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) mask[i] = values[i] > threshold;
}

// As in torch.argmax, the first of equal values wins, and NaN beats all.
template <typename T>
void challenge(const T* values, int64_t count, int64_t label, T* __restrict best, int64_t* __restrict labels) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    const bool wins = (label == 0) | (values[i] > best[i]) | ((values[i] != values[i]) & (best[i] == best[i]));
    best[i] = wins ? values[i] : best[i];
    labels[i] = wins ? label : labels[i];
  }
}

}  // namespace

template <Isa kSet, typename T>
int64_t RouteStackKernels<kSet, T>::stack_size() {
  return kLanes<T>;
}

template <Isa kSet, typename T>
void RouteStackKernels<kSet, T>::forward(const RouteProblem<T>& problem, const RouteOutput<T>& output,
                                         TaskQueue& tasks) {
  using Output = RouteOutput<T>;
  const int64_t area = int64_t{problem.height} * problem.width;
  StackResizer<T> resizer(problem, output.kind != Output::kValues);
  for (int64_t task; tasks.next(task);) {
    const Band band = problem.bands[task];
    const int64_t map = band.index * kLanes<T>, lanes = std::min(kLanes<T>, problem.maps.count - map);
    const int64_t offset = problem.maps.offset(map, 0, 0);
    if (output.kind == Output::kValues) {
      resizer.resize(offset, lanes, band.rows, [&](const T* vectors, int64_t first, int64_t count) {
        with_stored_type<T>(output.dtype, [&](auto stored) {
          lanes_to_rows(vectors, count, static_cast<decltype(stored)*>(output.data) + map * area + first, area, lanes);
        });
      });
      continue;
    }
    resizer.resize_each(offset, lanes, band.rows, [&](int64_t lane, const T* values, int64_t first, int64_t count) {
      if (output.kind == Output::kAbove) {
        return mark_above(values, count, output.threshold,
                          static_cast<uint8_t*>(output.data) + (map + lane) * area + first);
      }
      int64_t* counts = static_cast<int64_t*>(output.data) + 2 * (task * kLanes<T> + lane);
      counts[0] += count_above(values, count, output.threshold);
      counts[1] += count_above(values, count, output.second_threshold);
    });
  }
}

template <Isa kSet, typename T>
void RouteStackKernels<kSet, T>::label(const RouteProblem<T>& problem, int64_t* labels, TaskQueue& tasks) {
  const StoredMaps& maps = problem.maps;
  StackResizer<T> resizer(problem, /*tames=*/true);
  std::vector<T> best;
  for (int64_t task; tasks.next(task);) {
    const Band band = problem.bands[task];
    const int64_t origin = int64_t{band.rows.first} * problem.width;
    int64_t* const image = labels + band.index * problem.height * problem.width;
    best.resize(int64_t{band.rows.end} * problem.width - origin);
    for (int64_t map = 0; map < maps.count; map += kLanes<T>) {
      const auto take = [&](int64_t lane, const T* values, int64_t first, int64_t count) {
        challenge(values, count, map + lane, &best[first - origin], image + first);
      };
      resizer.resize_each(band.index * maps.image_stride + maps.offset(map, 0, 0),
                          std::min(kLanes<T>, maps.count - map), band.rows, take);
    }
  }
}

template struct RouteStackKernels<kIsa, float>;
template struct RouteStackKernels<kIsa, double>;

}  // namespace mylib::cpu
