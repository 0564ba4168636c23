#include "cpu/roi/small_boxes.h"

#include <ATen/OpMathType.h>

#include <algorithm>

#include "cpu/base/parallel.h"

namespace mylib::cpu {
namespace {

// Rough costs in nanoseconds. The first row is for reading a box's values one by one. The second is what the vector
// kernels pay on top, to list the box's pixels and weights (its taps).
constexpr double kCostOfSample = 4, kCostOfPixel = 1.2, kCostOfValue = 3;
constexpr double kCostOfTaps = 120, kCostOfTapList = 10, kCostOfLine = 25, kCostOfSensitiveBin = 25;
constexpr int64_t kChannelsPerLine = 8;
constexpr int64_t kValuesPerTask = 512;
constexpr int64_t kMostUnlistedSamples = 4;

// The most samples or pixels that a small box reads in one channel.
double most_reads(const RoiJob& job) {
  const bool sensitive = job.options.position_sensitive;
  const double lines =
      sensitive ? job.bins() * kCostOfSensitiveBin : ceil_div(job.rows * job.channels, kChannelsPerLine) * kCostOfLine;
  const double by_taps = kCostOfTaps + (job.rows + job.columns) * kCostOfTapList +
                         lines * (sensitive ? ceil_div(job.channels, kChannelsPerLine) : 1);
  return (by_taps / job.channels - job.bins() * kCostOfValue) /
         (job.frames[0].is_sampled() ? kCostOfSample : kCostOfPixel);
}

bool has_few_samples(const RoiJob& job) {
  const int64_t ratio = job.options.sampling_ratio;
  return job.frames[0].has_fixed_samples() && !job.frames[0].centred && job.coordinates.scalar_type() == at::kFloat &&
         job.channels * job.bins() * ratio * ratio <= kMostUnlistedSamples;
}

// The bilinear samples of a box that lie on its map.
template <typename T>
class Samples {
 public:
  explicit Samples(const RoiJob& job) : rows_(job.rows), starts_(job.rows + job.columns + 1) {}

  template <typename G>
  C10_ALWAYS_INLINE void locate(const G* box, const RoiFrame& frame, int64_t row_stride, int64_t column_stride) {
    int64_t count = 0, list = 0;
    G per_bin = 1;
    frame.for_each_sample_axis(
        box, [&](const auto& axis, G origin, int64_t bins, int64_t extent) C10_ALWAYS_INLINE_ATTRIBUTE {
          const int64_t stride = list == 0 ? row_stride : column_stride;
          per_bin *= axis.grid;
          for (int64_t bin = 0; bin < bins; ++bin) {
            const auto [begin, end] = axis.samples_near(bin, 0.5 * (extent - 1) - origin, 0.5 * (extent + 1));
            if (C10_UNLIKELY(count + end - begin > int64_t(pairs_.size()))) pairs_.resize(2 * (count + end - begin));
            for (int64_t i = begin; i < end; ++i) {
              roi::Neighbours<G> pair;
              if (!pair.locate(axis.position(bin, i) + origin, extent)) continue;
              pairs_[count++] = {pair.low * stride, pair.high * stride, T(1 - pair.high_weight), T(pair.high_weight)};
            }
            starts_[++list] = count;
          }
        });
    share_ = per_bin > 0 ? T(1 / per_bin) : T(0);
  }

  template <typename Stored>
  C10_ALWAYS_INLINE T pool(const Stored* plane, int64_t row, int64_t column, uint32_t*) const {
    T sum = 0;
    for_each_sample(row, column, [&](const Pair& y, const Pair& x) {
      const auto across = [&](const Stored* line) {
        return x.low_weight * T(line[x.low]) + x.high_weight * T(line[x.high]);
      };
      sum += y.low_weight * share_ * across(plane + y.low) + y.high_weight * share_ * across(plane + y.high);
    });
    return sum;
  }

  void spread(T grad, T* plane, int64_t row, int64_t column) const {
    for_each_sample(row, column, [&](const Pair& y, const Pair& x) {
      const auto across = [&](T* line, T value) {
        line[x.low] += x.low_weight * value, line[x.high] += x.high_weight * value;
      };
      across(plane + y.low, y.low_weight * share_ * grad);
      across(plane + y.high, y.high_weight * share_ * grad);
    });
  }

 private:
  struct Pair {
    int64_t low, high;  // offsets in a plane
    T low_weight, high_weight;
  };

  template <typename Visit>
  C10_ALWAYS_INLINE void for_each_sample(int64_t row, int64_t column, Visit visit) const {
    for (int64_t y = starts_[row]; y < starts_[row + 1]; ++y) {
      for (int64_t x = starts_[rows_ + column]; x < starts_[rows_ + column + 1]; ++x) visit(pairs_[y], pairs_[x]);
    }
  }

  int64_t rows_;
  std::vector<int64_t> starts_;  // of each row of bins, and then of each column
  std::vector<Pair> pairs_;
  T share_ = 0;
};

// The same sums for a box of so few samples that listing them would cost more than it saves.
template <typename T>
class UnlistedSamples {
 public:
  explicit UnlistedSamples(const RoiJob&) {}

  template <typename G>
  C10_ALWAYS_INLINE void locate(const G* box, const RoiFrame& frame, int64_t row_stride, int64_t column_stride) {
    y_ = {roi::SampleAxis<T>::between(box[1], box[3], T(frame.scale), frame.rows, frame.options), frame.height,
          row_stride};
    x_ = {roi::SampleAxis<T>::between(box[0], box[2], T(frame.scale), frame.columns, frame.options), frame.width,
          column_stride};
    ratio_ = frame.options.sampling_ratio;
  }

  C10_ALWAYS_INLINE T pool(const T* plane, int64_t row, int64_t column, uint32_t*) const {
    const T share = 1 / T(ratio_ * ratio_);
    T sum = 0;
    for (int64_t i = 0; i < ratio_; ++i) {
      for (int64_t j = 0; j < ratio_; ++j) {
        roi::Neighbours<T> y, x;
        if (!y.locate(y_.samples.position(row, i), y_.extent) || !x.locate(x_.samples.position(column, j), x_.extent))
          continue;
        const auto across = [&](const T* line) {
          return (1 - x.high_weight) * line[x.low * x_.stride] + x.high_weight * line[x.high * x_.stride];
        };
        sum += (1 - y.high_weight) * share * across(plane + y.low * y_.stride) +
               y.high_weight * share * across(plane + y.high * y_.stride);
      }
    }
    return sum;
  }

 private:
  struct Axis {
    roi::SampleAxis<T> samples;
    int64_t extent, stride;
  };
  Axis y_{}, x_{};
  int64_t ratio_ = 0;
};

// The whole pixels in each bin of a box.
template <typename T>
class WholePixels {
 public:
  explicit WholePixels(const RoiJob& job)
      : rows_(job.rows), averages_(job.options.method == roi::Method::kAverage), spans_(job.rows + job.columns) {}

  template <typename G>
  C10_ALWAYS_INLINE void locate(const G* box, const RoiFrame& frame, int64_t row_stride, int64_t column_stride) {
    roi::Span* next = spans_.data();
    frame.for_each_pixel_axis(box, [&](const auto& axis, int64_t bins, int64_t extent) C10_ALWAYS_INLINE_ATTRIBUTE {
      for (int64_t bin = 0; bin < bins; ++bin) *next++ = axis.pixels(bin, extent);
    });
    row_stride_ = row_stride, column_stride_ = column_stride, width_ = frame.width;
  }

  template <typename Stored>
  C10_ALWAYS_INLINE T pool(const Stored* plane, int64_t row, int64_t column, uint32_t* argmax) const {
    if (averages_) {
      T sum = 0;
      const T share = share_of(row, column);
      for_each_pixel(row, column, [&](int64_t offset, int64_t) { sum += share * T(plane[offset]); });
      return sum;
    }
    T best = area_of(row, column) > 0 ? T(roi::kLowestMaximum) : T(0);
    if (!argmax) {
      for_each_pixel(row, column, [&](int64_t offset, int64_t) { best = std::max(best, T(plane[offset])); });
      return best;
    }
    uint32_t first = roi::kNoPixel;
    for_each_pixel(row, column, [&](int64_t offset, int64_t pixel) {
      const T value = plane[offset];
      first ^= (first ^ uint32_t(pixel)) & -uint32_t(value > best);  // a branch would often be mispredicted
      best = std::max(best, value);
    });
    *argmax = first;
    return best;
  }

  // Of the average; the maximum's gradient follows its argmax.
  void spread(T grad, T* plane, int64_t row, int64_t column) const {
    const T share = grad * share_of(row, column);
    for_each_pixel(row, column, [&](int64_t offset, int64_t) { plane[offset] += share; });
  }

 private:
  int64_t area_of(int64_t row, int64_t column) const {
    const roi::Span ys = spans_[row], xs = spans_[rows_ + column];
    return (ys.end - ys.begin) * (xs.end - xs.begin);
  }

  T share_of(int64_t row, int64_t column) const { return T(1) / T(std::max<int64_t>(area_of(row, column), 1)); }

  template <typename Visit>
  C10_ALWAYS_INLINE void for_each_pixel(int64_t row, int64_t column, Visit visit) const {
    const roi::Span ys = spans_[row], xs = spans_[rows_ + column];
    for (int64_t y = ys.begin; y < ys.end; ++y) {
      for (int64_t x = xs.begin; x < xs.end; ++x) visit(y * row_stride_ + x * column_stride_, y * width_ + x);
    }
  }

  int64_t rows_, row_stride_ = 0, column_stride_ = 0, width_ = 0;
  bool averages_;
  std::vector<roi::Span> spans_;  // of each row of bins, and then of each column
};

// Calls `visit(plane, row, column, offset in the pooled tensor)` for each of the boxes' values in `channels`, with
// `bins` located on the value's box.
template <typename Element, typename Bins, typename Visit>
void for_each_value(const RoiJob& job, BoxList boxes, roi::Span channels, at::TensorList maps, Bins& bins,
                    Visit visit) {
  const int64_t rows = job.rows, columns = job.columns, values_per_box = job.channels * job.bins();
  job.with_coordinates([&](auto coordinates_of) {
    for (const PlacedBox* box = boxes.begin(); box < boxes.end();) {
      const int64_t level = job.level_of(box->image), first_image = level * job.batch,
                    end_image = first_image + job.batch;
      const RoiFrame frame = job.frames[level];
      const at::IntArrayRef strides = maps[level].strides();
      auto* data = static_cast<Element*>(const_cast<void*>(maps[level].const_data_ptr()));
      const int64_t bin_stride = job.options.position_sensitive ? strides[1] : 0;
      const int64_t channel_stride = strides[1] * (job.options.position_sensitive ? job.bins() : 1);
      for (; box < boxes.end() && box->image >= first_image && box->image < end_image; ++box) {
        bins.locate(coordinates_of(*box), frame, strides[2], strides[3]);
        int64_t value = box->row * values_per_box + channels.begin * rows * columns;
        for (int64_t channel = channels.begin; channel < channels.end; ++channel) {
          int64_t plane = (box->image - first_image) * strides[0] + channel * channel_stride;
          for (int64_t row = 0; row < rows; ++row) {
            for (int64_t column = 0; column < columns; ++column, plane += bin_stride)
              visit(data + plane, row, column, value++);
          }
        }
      }
    }
  });
}

template <typename Bins, typename Stored>
void pool(const RoiJob& job, BoxList boxes, at::TensorList maps, Stored* output, uint32_t* argmax) {
  const int64_t count = boxes.size(), per_task = ceil_div(kValuesPerTask, job.channels * job.bins());
  const auto work = [&](TaskQueue& tasks) {
    Bins bins(job);
    for (int64_t task; tasks.next(task);) {
      const BoxList mine = boxes.slice(task * per_task, std::min(per_task, count - task * per_task));
      for_each_value<const Stored>(
          job, mine, {0, job.channels}, maps, bins,
          [&](const Stored* plane, int64_t row, int64_t column, int64_t value) C10_ALWAYS_INLINE_ATTRIBUTE {
            output[value] = Stored(bins.pool(plane, row, column, argmax ? argmax + value : nullptr));
          });
    }
  };
  parallel_workers(ceil_div(count, per_task), work);
}

// A task owns some channels of one image.
template <typename Bins, typename T>
void spread(const RoiJob& job, BoxList boxes, at::TensorList map_grads, const T* grad) {
  const int64_t first_image = boxes.front().image, images = boxes.back().image + 1 - first_image;
  const bool threaded = int64_t(boxes.size()) * job.channels * job.bins() > 2 * kValuesPerTask;
  const bool has_own_lines = threaded && map_grads[0].is_contiguous();
  const int64_t slice = has_own_lines ? ceil_div(job.channels, ceil_div(thread_count(), images)) : job.channels;
  const int64_t slices = ceil_div(job.channels, slice);
  const auto work = [&](TaskQueue& tasks) {
    Bins bins(job);
    for (int64_t task; tasks.next(task);) {
      const roi::Span channels{task % slices * slice, std::min((task % slices + 1) * slice, job.channels)};
      for_each_value<T>(
          job, boxes_of_image(boxes, first_image + task / slices), channels, map_grads, bins,
          [&](T* plane, int64_t row, int64_t column, int64_t value) { bins.spread(grad[value], plane, row, column); });
    }
  };
  parallel_workers(images * slices, work, threaded);
}

template <typename Stored>
void sample(const RoiJob& job, BoxList boxes, at::TensorList maps, const at::Tensor& pooled, const at::Tensor& argmax) {
  using T = at::opmath_type<Stored>;
  const bool sampled = job.frames[0].is_sampled();
  if (job.backward) {
    const at::Tensor grad = pooled.to(maps[0].scalar_type());
    return (sampled ? spread<Samples<T>, T> : spread<WholePixels<T>, T>)(job, boxes, maps, grad.const_data_ptr<T>());
  }
  auto* pixels = argmax.defined() ? static_cast<uint32_t*>(argmax.mutable_data_ptr()) : nullptr;
  if constexpr (std::is_same_v<Stored, float>) {
    if (has_few_samples(job)) return pool<UnlistedSamples<T>>(job, boxes, maps, pooled.mutable_data_ptr<T>(), nullptr);
  }
  (sampled ? pool<Samples<T>, Stored> : pool<WholePixels<T>, Stored>)(job, boxes, maps,
                                                                      pooled.mutable_data_ptr<Stored>(), pixels);
}

}  // namespace

int64_t move_small_boxes_last(const RoiJob& job, std::vector<PlacedBox>& boxes) {
  const double most = most_reads(job);
  int64_t large = boxes.size();
  if (job.is_rotated() || most < job.bins() || boxes.empty()) return large;
  job.with_coordinates([&](auto coordinates_of) {
    const auto is_large = [&](const PlacedBox& box) {
      return job.frame_of(box.image).reads_of(coordinates_of(box)).total() > most;
    };
    if (job.frames[0].has_fixed_samples()) {
      large = is_large(boxes[0]) ? large : 0;
    } else {
      large = std::partition(boxes.begin(), boxes.end(), is_large) - boxes.begin();
    }
  });
  return large;
}

void sample_small_boxes(const RoiJob& job, BoxList boxes, at::TensorList maps, const at::Tensor& pooled,
                        const at::Tensor& argmax) {
  if (pooled.scalar_type() == at::kHalf) return sample<c10::Half>(job, boxes, maps, pooled, argmax);
  if (pooled.scalar_type() == at::kBFloat16) return sample<c10::BFloat16>(job, boxes, maps, pooled, argmax);
  with_compute_type(pooled.scalar_type(), [&](auto zero) { sample<decltype(zero)>(job, boxes, maps, pooled, argmax); });
}

}  // namespace mylib::cpu
