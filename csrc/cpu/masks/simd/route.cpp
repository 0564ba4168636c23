// Resizes, assembles and pastes masks, a band of rows at a time.
//
// Each row of the map that the band reads is widened to the result's columns once, and stays in the first-level cache
// while result rows use it. A result row is a blend of two to four such rows, and goes straight into its comparison,
// count or store. Rows of an assembled map are mixed from the prototypes on the way, over the columns under the box.
// Nothing but that mix uses a fused multiply-add, so a resized or pasted mask is the same on every instruction set.
//
// Most of a real mask is background. So before a strip of a resized mask is painted or counted, the map's rows under it
// are searched from both ends for a value that reaches the threshold, and the columns beyond those are only cleared.
//
// The backward runs the other way: a task owns some rows of a map's gradient, sums the result's rows into them at full
// width, and narrows each once.
#include "cpu/masks/simd/route.h"

#include <cmath>
#include <cstring>
#include <limits>
#include <utility>

#include "cpu/masks/simd/route_rows.h"

namespace mylib::cpu {
namespace {

// The compiler vectorises loops of this fixed length with no remainder: it makes one vector of bytes on AVX-512.
constexpr int64_t kChunk = 64;

// The rows of a result that share one search for the background.
constexpr int32_t kStripRows = 32;

template <typename T, int kTaps>
struct Blend {
  const T* rows[kTaps];
  T weights[kTaps];

  C10_ALWAYS_INLINE T operator()(int64_t x) const {
    T sum = weights[0] * rows[0][x];
    for (int k = 1; k < kTaps; ++k) sum += weights[k] * rows[k][x];
    return sum;
  }
};

// target[x] = value(x). It evaluates up to a chunk beyond `count`.
template <typename Target, typename Value>
C10_NOINLINE void write_row(Target* __restrict target, int64_t count, const Value value) {
  const auto write_chunk = [&](Target* __restrict chunk, int64_t first) {
#pragma omp simd
    for (int64_t i = 0; i < kChunk; ++i) chunk[i] = value(first + i);
  };
  if (count < kChunk) {
    Target chunk[kChunk];
    write_chunk(chunk, 0);
    std::memcpy(target, chunk, count * sizeof(Target));
    return;
  }
  for (int64_t x = 0; x < count; x += kChunk) {
    const int64_t first = std::min(x, count - kChunk);  // the last chunk overlaps the one before
    write_chunk(target + first, first);
  }
}

template <typename T, typename Value>
C10_NOINLINE void count_row(int64_t* counts, int64_t count, const Value value, T threshold, T second_threshold) {
  int32_t above = 0, above_second = 0;
#pragma omp simd reduction(+ : above, above_second)
  for (int64_t x = 0; x < count; ++x) {
    const T here = value(x);
    above += here > threshold;
    above_second += here > second_threshold;
  }
  counts[0] += above;
  counts[1] += above_second;
}

// `kVectors` vectors of the sum over all maps of their row at `offset` times their coefficient.
template <typename T, int kVectors>
void mix_vectors(const StoredMaps& maps, const T* coefficients, int64_t offset, T* target) {
  Vec<T> sums[kVectors];
  for (Vec<T>& sum : sums) sum = T(0);
  for (int64_t map = 0; map < maps.count; ++map, offset += maps.map_stride) {
    const T* row = static_cast<const T*>(maps.data) + offset;
    const Vec<T> coefficient(coefficients[map]);
    if (C10_LIKELY(offset + kVectors * kLanes<T> <= maps.reach)) {
      for (int i = 0; i < kVectors; ++i) sums[i] = fmadd(coefficient, load_as<T>(row + i * kLanes<T>), sums[i]);
    } else {
      for (int i = 0; i < kVectors; ++i) {
        sums[i] = fmadd(coefficient, load_as<T>(row + i * kLanes<T>, maps.reach - offset - i * kLanes<T>), sums[i]);
      }
    }
  }
  for (int i = 0; i < kVectors; ++i) sums[i].store(target + i * kLanes<T>);
}

template <typename T>
void mix_row(const StoredMaps& maps, const T* coefficients, int64_t offset, int64_t count, T* target) {
  for (int64_t x = 0; x < count; x += 4 * kLanes<T>) {
    const int64_t left = vectors_for<T>(count - x);
    const auto mix = left == 1   ? mix_vectors<T, 1>
                     : left == 2 ? mix_vectors<T, 2>
                     : left == 3 ? mix_vectors<T, 3>
                                 : mix_vectors<T, 4>;
    mix(maps, coefficients, offset + x, target + x);
  }
}

// No blend of values below this is above `threshold`, however it rounds.
template <typename T>
T safely_below(T threshold) {
  return threshold - std::abs(threshold) * (16 * std::numeric_limits<T>::epsilon()) - std::numeric_limits<T>::min();
}

// Widens `span`, by whole vectors, to hold each of a row's `count` values that reaches `level`.
template <typename T>
PixelSpan widened_to_hold(PixelSpan span, const T* row, int32_t count, T level) {
  constexpr int32_t L = kLanes<T>;
  const auto reaches = [&](int32_t x) { return any_lane<T>(Vec<T>::loadu(row + x) >= Vec<T>(level)); };
  if (count < L) return {0, count};
  int32_t first = 0, end = count;
  while (first < span.first && !reaches(std::min(first, count - L))) first += L;
  if (first >= count) return span;
  while (end > span.end && !reaches(std::max(end - L, 0))) end -= L;
  return {std::min(first, span.first), std::max(end, span.end)};
}

// The taps of one result at a time, whether it shares them or is pasted.
template <typename T>
class ResultTaps {
 public:
  explicit ResultTaps(const RouteProblem<T>& problem) : problem_(problem) {}

  // Returns whether the columns' taps have changed.
  bool move_to(int64_t result) {
    const bool changes = result_ < 0 || (problem_.pasted && result != result_);
    result_ = result;
    if (changes && problem_.pasted) {
      const PixelSpan span = problem_.windows[result].columns;
      pasted_.clear();
      for (int32_t x = span.first; x < span.end; ++x) {
        pasted_.push_back(problem_.pasted[result].columns.template taps<T>(x));
      }
    }
    return changes;
  }

  Taps<T> row(int32_t y) const {
    return problem_.pasted ? problem_.pasted[result_].rows.template taps<T>(y) : problem_.rows[y];
  }

  // The rows of the result that read any of the rows `source`. Taps move one way, which is upwards in a mirrored mask.
  PixelSpan rows_reading(PixelSpan source) const {
    const PixelSpan rows = problem_.windows[result_].rows;
    const auto side_of = [&](int32_t y) {
      const Taps<T> taps = row(y);
      return (taps.pixel[0] >= source.end) - (taps.pixel[taps.count - 1] < source.first);
    };
    const int direction = row(rows.first).pixel[0] <= row(rows.end - 1).pixel[0] ? 1 : -1;
    const auto first_on = [&](int side) {
      PixelSpan left = rows;
      while (left.first < left.end) {
        const int32_t middle = (left.first + left.end) / 2;
        left = direction * side_of(middle) < side ? PixelSpan{middle + 1, left.end} : PixelSpan{left.first, middle};
      }
      return left.first;
    };
    return {first_on(0), first_on(1)};
  }

  // The table of columns, and those of the result that it covers.
  const Taps<T>* columns() const { return problem_.pasted ? pasted_.data() : problem_.columns; }
  PixelSpan covered() const {
    return problem_.pasted ? problem_.windows[result_].columns : PixelSpan{0, problem_.width};
  }

 private:
  const RouteProblem<T>& problem_;
  int64_t result_ = -1;
  std::vector<Taps<T>> pasted_;
};

template <typename T>
class Painter {
  static constexpr int64_t L = kLanes<T>;
  using Output = RouteOutput<T>;

 public:
  Painter(const RouteProblem<T>& problem, const Output& output)
      : problem_(problem),
        output_(output),
        taps_(problem),
        slot_size_((vectors_for<T>(problem.width) * L + kChunk)),
        slots_(zeroed_scratch<T>((kMaxTaps + 1) * slot_size_)),
        source_(zeroed_scratch<T>(problem.maps.width + 2 + kRowSlack<T>)),
        tamed_(zeroed_scratch<T>(problem.maps.width + 2 + kRowSlack<T>)) {}

  void paint(int64_t task) {
    const Band band = problem_.bands[task];
    if (taps_.move_to(band.index)) blocks_.assign(taps_.columns(), taps_.covered().end - taps_.covered().first);
    int64_t counts[2] = {0, 0};
    held_columns_ = {0, 0};
    if (problem_.pasted || problem_.coefficients || output_.kind == Output::kValues) {
      paint_window(band.index, {band.rows, problem_.windows[band.index].columns}, counts);
    } else {
      for (int32_t top = band.rows.first; top < band.rows.end; top += kStripRows) {
        paint_foreground(band.index, {top, std::min(top + kStripRows, band.rows.end)}, counts);
      }
    }
    if (output_.kind == Output::kCounts) std::copy_n(counts, 2, static_cast<int64_t*>(output_.data) + 2 * task);
  }

 private:
  // Whole rows of a resized mask.
  void paint_foreground(int64_t result, PixelSpan rows, int64_t* counts) {
    const Window window{rows, foreground_columns(result, rows)};
    if (output_.kind != Output::kCounts && window.width() < problem_.width) {
      std::memset(static_cast<uint8_t*>(output_.data) + (result * problem_.height + rows.first) * problem_.width, 0,
                  int64_t{window.height()} * problem_.width);
    }
    if (!window.empty()) paint_window(result, window, counts);
  }

  // The columns of these rows that may be above a threshold.
  PixelSpan foreground_columns(int64_t result, PixelSpan rows) {
    const bool counts = output_.kind == Output::kCounts;
    const T level = safely_below(counts ? std::fmin(output_.threshold, output_.second_threshold) : output_.threshold);
    const PixelSpan source = blocks_.source(0, vectors_for<T>(problem_.width));
    const int32_t count = source.end - source.first;
    PixelSpan found{count, 0};
    int32_t searched = -1;
    for (int32_t y = rows.first; y < rows.end && found.end - found.first < count; ++y) {
      const Taps<T>& taps = problem_.rows[y];
      for (int k = 0; k < taps.count; ++k) {
        if (taps.pixel[k] <= searched) continue;
        searched = taps.pixel[k];
        found = widened_to_hold(found, source_row(result, searched, source), count, level);
      }
    }
    if (found.first >= found.end) return {0, 0};
    const PixelSpan blocks = blocks_.reading({source.first + found.first, source.first + found.end});
    return {blocks.first * int32_t{L}, std::min(blocks.end * int32_t{L}, problem_.width)};
  }

  void paint_window(int64_t result, Window window, int64_t* counts) {
    const PixelSpan columns = window.columns;
    const int32_t origin = taps_.covered().first;
    const int64_t first = (columns.first - origin) / L, end = vectors_for<T>(columns.end - origin);
    const int64_t skipped = (columns.first - origin) % L;
    const PixelSpan source = blocks_.source(first, end);
    if (columns.first != held_columns_.first || columns.end != held_columns_.end) recent_ = {slots_.data(), slot_size_};
    held_columns_ = columns;

    for (int32_t y = window.rows.first; y < window.rows.end; ++y) {
      const Taps<T> taps = taps_.row(y).padded(2);
      const T* rows[kMaxTaps];
      recent_.fetch(taps, rows, [&](int32_t source_y, T* target) {
        const T* row = source_row(result, source_y, source);
        if (output_.kind != Output::kValues) row = tamed_row(row, source.end - source.first, tamed_.data());
        blocks_.widen(row, first, end, target, L);
      });
      with_tap_count(taps.count, [&](auto count) {
        Blend<T, count()> blend;
        for (int k = 0; k < count(); ++k) blend.rows[k] = rows[k] + skipped, blend.weights[k] = taps.weight[k];
        emit(blend, (result * problem_.height + y) * problem_.width + columns.first, window.width(), counts);
      });
    }
  }

  const T* source_row(int64_t result, int32_t y, PixelSpan span) {
    const StoredMaps& maps = problem_.maps;
    T* buffer = source_.data();
    if (problem_.coefficients) {
      mix_row(maps, problem_.coefficients + result * maps.count, maps.offset(0, y, span.first), span.end - span.first,
              buffer);
      return buffer;
    }
    if (!problem_.pasted) return read_row(maps, maps.offset(result, y, span.first), span.end - span.first, buffer);
    // The buffer's two ends stay zero, and are the border.
    if (y == 0 || y > maps.height) {
      std::fill_n(buffer + 1, maps.width, T(0));
    } else {
      copy_row(maps, maps.offset(result, y - 1, 0), maps.width, buffer + 1);
    }
    return buffer + span.first;
  }

  template <typename Value>
  C10_ALWAYS_INLINE void emit(const Value& value, int64_t offset, int64_t count, int64_t* counts) {
    const T threshold = output_.threshold;
    if (output_.kind == Output::kCounts) return count_row(counts, count, value, threshold, output_.second_threshold);
    uint8_t* const mask = static_cast<uint8_t*>(output_.data) + offset;
    if (output_.kind == Output::kAbove) return write_row(mask, count, [=](int64_t x) { return value(x) > threshold; });
    if (output_.kind == Output::kAtLeast)
      return write_row(mask, count, [=](int64_t x) { return value(x) >= threshold; });
    with_stored_type<T>(output_.dtype, [&](auto stored) {
      auto* const target = static_cast<decltype(stored)*>(output_.data) + offset;
      if constexpr (std::is_same_v<decltype(stored), T>) {
        write_row(target, count, value);
      } else {
        T* const wide = slots_.data() + kMaxTaps * slot_size_;
        write_row(wide, count, value);
        convert_row<T>(target, wide, count);
      }
    });
  }

  const RouteProblem<T>& problem_;
  const Output output_;
  ResultTaps<T> taps_;
  ColumnBlocks<T> blocks_;
  const int64_t slot_size_;
  const Scratch<T> slots_, source_, tamed_;
  RecentRows<T> recent_{slots_.data(), slot_size_};
  PixelSpan held_columns_{};  // of the recent rows
};

template <typename T>
void add_scaled(T* __restrict target, const T* __restrict row, T weight, int64_t count) {
  for (int64_t x = 0; x < count; ++x) target[x] += weight * row[x];
}

}  // namespace

template <Isa kSet, typename T>
void RouteKernels<kSet, T>::forward(const RouteProblem<T>& problem, const RouteOutput<T>& output, TaskQueue& tasks) {
  Painter<T> painter(problem, output);
  for (int64_t task; tasks.next(task);) painter.paint(task);
}

template <Isa kSet, typename T>
void RouteKernels<kSet, T>::backward(const RouteProblem<T>& problem, const StoredMaps& grad, T* grad_maps,
                                     TaskQueue& tasks) {
  const int32_t border = problem.pasted ? 1 : 0, height = problem.maps.height, width = problem.maps.width;
  ResultTaps<T> taps(problem);
  const Scratch<T> buffer(problem.width);
  std::vector<T> wide, narrow;
  std::vector<char> is_read;
  for (int64_t task; tasks.next(task);) {
    const auto [result, owned] = problem.bands[task];
    const Window window = problem.windows[result];
    const int64_t count = window.width();
    taps.move_to(result);

    wide.resize((owned.end - owned.first) * count);
    is_read.assign(owned.end - owned.first, false);  // a result that shrinks its map skips most rows
    const PixelSpan readers = taps.rows_reading({owned.first + border, owned.end + border});
    for (int32_t y = readers.first; y < readers.end; ++y) {
      const Taps<T> row_taps = taps.row(y);
      const T* row = nullptr;
      for (int k = 0; k < row_taps.count; ++k) {
        const int32_t source_y = row_taps.pixel[k] - border;
        if (source_y < owned.first || source_y >= owned.end) continue;
        if (!row) row = read_row(grad, grad.offset(result, y, window.columns.first), count, buffer.data());
        T* const sums = wide.data() + (source_y - owned.first) * count;
        if (!std::exchange(is_read[source_y - owned.first], true)) std::fill_n(sums, count, T(0));
        add_scaled(sums, row, row_taps.weight[k], count);
      }
    }

    const Taps<T>* columns = taps.columns() + (window.columns.first - taps.covered().first);
    for (int32_t y = owned.first; y < owned.end; ++y) {
      if (!is_read[y - owned.first]) continue;
      const T* row = wide.data() + (y - owned.first) * count;
      narrow.assign(width + 2 * border, T(0));
      for (int64_t x = 0; x < count; ++x) {
        for (int k = 0; k < columns[x].count; ++k) narrow[columns[x].pixel[k]] += columns[x].weight[k] * row[x];
      }
      std::copy_n(narrow.data() + border, width, grad_maps + (result * height + y) * width);
    }
  }
}

template struct RouteKernels<kIsa, float>;
template struct RouteKernels<kIsa, double>;

}  // namespace mylib::cpu
