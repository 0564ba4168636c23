#include "cpu/roi/small_boxes.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/zeros_like.h>

#include <algorithm>

#include "cpu/base/parallel.h"
#include "cpu/roi/rotated_direct.h"
#include "cpu/roi/small_bins.h"

namespace mylib::cpu {
namespace {

// Rough costs in nanoseconds. The first row is for reading a box's values one by one. The others are what the vector
// kernels pay on top, to list the box's pixels and weights (its taps), and to take a vector of channels through them.
constexpr double kCostOfSample = 4, kCostOfPixel = 1.2, kCostOfValue = 3;
constexpr double kCostOfTaps = 120, kCostOfTapList = 20;
constexpr double kCostOfSampledPlanes = 70, kCostOfPooledPlanes = 140, kCostOfLine = 30, kCostOfSensitiveBin = 25;
constexpr int64_t kLineBytes = 32;
constexpr int64_t kValuesPerTask = 1024;
constexpr int64_t kValuesPerBox = 8;  // Locating a box costs as much as pooling this many values.
constexpr int64_t kMostUnlistedSamples = 4, kMostRotatedSamples = 16;
constexpr size_t kPlanesAtOnce = 4;

// The most samples or pixels that a small box reads in one channel.
double most_reads(const RoiJob& job, const at::Tensor& map) {
  if (job.is_rotated()) return suits_direct_sampling(job) ? kMostRotatedSamples : 0;
  const int64_t lanes = kLineBytes / std::max<int64_t>(map.element_size(), sizeof(float));
  const int64_t vectors = ceil_div(job.channels, lanes);
  const bool sampled = job.frames[0].is_sampled();
  const bool in_planes = map.stride(1) != 1 && map.size(3) >= lanes;  // A narrower map goes through a tile.
  const double planes = !in_planes ? 0 : sampled ? kCostOfSampledPlanes : kCostOfPooledPlanes;
  const double lines = job.options.position_sensitive
                           ? vectors * job.bins() * kCostOfSensitiveBin
                           : ceil_div(job.rows * job.channels, lanes) * kCostOfLine + vectors * planes;
  const double by_taps = kCostOfTaps + (job.rows + job.columns) * kCostOfTapList + lines;
  return (by_taps / job.channels - job.bins() * kCostOfValue) / (sampled ? kCostOfSample : kCostOfPixel);
}

bool has_few_samples(const RoiJob& job) {
  const int64_t ratio = job.options.sampling_ratio;
  return job.frames[0].has_fixed_samples() && !job.frames[0].centred && job.coordinates.scalar_type() == at::kFloat &&
         job.channels * job.bins() * ratio * ratio <= kMostUnlistedSamples;
}

// Calls `visit(planes, count, row, column, offset in the pooled tensor)` for each bin of the boxes, in `count` of the
// `channels` at a time, with `bins` located on the box. Planes beyond `count` repeat the last.
template <typename Element, size_t N, typename Bins, typename Visit>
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
        for (int64_t channel = channels.begin; channel < channels.end; channel += N) {
          const int64_t count = std::min<int64_t>(N, channels.end - channel);
          int64_t value = box->row * values_per_box + channel * rows * columns;
          int64_t first = (box->image - first_image) * strides[0] + channel * channel_stride;
          for (int64_t row = 0; row < rows; ++row) {
            for (int64_t column = 0; column < columns; ++column, first += bin_stride) {
              PlaneGroup<Element, N> planes;
              for (size_t i = 0; i < N; ++i)
                planes[i] = data + first + std::min<int64_t>(i, count - 1) * channel_stride;
              visit(planes, count, row, column, value++);
            }
          }
        }
      }
    }
  });
}

template <typename Bins, typename Stored>
void pool(const RoiJob& job, BoxList boxes, at::TensorList maps, Stored* output, uint32_t* argmax) {
  const int64_t count = boxes.size(), per_task = ceil_div(kValuesPerTask, job.channels * job.bins() + kValuesPerBox);
  const auto work = [&](TaskQueue& tasks) {
    Bins bins(job);
    const int64_t step = job.bins();
    const auto store = [&](auto planes, int64_t used, int64_t y, int64_t x, int64_t value) C10_ALWAYS_INLINE_ATTRIBUTE {
      const auto bin = bins.pool(planes, y, x, argmax != nullptr);
#pragma GCC unroll 4
      for (int64_t i = 0; i < int64_t(planes.size()); ++i) {
        if (i >= used) break;
        output[value + i * step] = Stored(bin.values[i]);
        if (argmax) argmax[value + i * step] = bin.argmax[i];
      }
    };
    for (int64_t task; tasks.next(task);) {
      const BoxList mine = boxes.slice(task * per_task, std::min(per_task, count - task * per_task));
      if (job.channels == 1) {
        for_each_value<const Stored, 1>(job, mine, {0, 1}, maps, bins, store);
      } else if (job.channels == 2) {
        for_each_value<const Stored, 2>(job, mine, {0, 2}, maps, bins, store);
      } else {
        for_each_value<const Stored, kPlanesAtOnce>(job, mine, {0, job.channels}, maps, bins, store);
      }
    }
  };
  parallel_workers(ceil_div(count, per_task), work);
}

template <typename Bins, typename T>
void spread_serially(const RoiJob& job, BoxList boxes, roi::Span channels, at::TensorList map_grads, const T* grad,
                     Bins& bins) {
  const auto add = [&](auto planes, int64_t, int64_t y, int64_t x, int64_t value) {
    bins.spread(grad[value], planes[0], y, x);
  };
  for_each_value<T, 1>(job, boxes, channels, map_grads, bins, add);
}

// With too few planes for the threads, shares of the boxes are summed in maps of their own, and then those in order.
// How many shares there are does not depend on the threads, so the sums do not either.
int64_t shares_of(const RoiJob& job, BoxList boxes, at::TensorList map_grads) {
  constexpr int64_t kMostPlanes = 4, kMostShares = 16, kFewestBoxes = 512, kMostPixelsPerBox = 64;
  if (map_grads.size() > 1 || job.batch * job.channels > kMostPlanes) return 1;
  const int64_t fewest = std::max(kFewestBoxes, map_grads[0].numel() / kMostPixelsPerBox);
  return std::min<int64_t>(kMostShares, boxes.size() / fewest);
}

template <typename Bins, typename T>
void spread_by_shares(const RoiJob& job, BoxList boxes, int64_t shares, const at::Tensor& map_grad, const T* grad) {
  std::vector<at::Tensor> sums{map_grad};
  while (int64_t(sums.size()) < shares) sums.push_back(at::zeros_like(map_grad));
  parallel_tasks(shares, [&](int64_t share) {
    Bins bins(job);
    const int64_t first = boxes.size() * share / shares, end = boxes.size() * (share + 1) / shares;
    spread_serially(job, boxes.slice(first, end - first), {0, job.channels}, sums[share], grad, bins);
  });
  for (int64_t share = 1; share < shares; ++share) map_grad.add_(sums[share]);
}

// A task owns some channels of one image.
template <typename Bins, typename T>
void spread(const RoiJob& job, BoxList boxes, at::TensorList map_grads, const T* grad) {
  if (const int64_t shares = shares_of(job, boxes, map_grads); shares > 1) {
    return spread_by_shares<Bins>(job, boxes, shares, map_grads[0], grad);
  }
  const int64_t first_image = boxes.front().image, images = boxes.back().image + 1 - first_image;
  const bool threaded = int64_t(boxes.size()) * job.channels * job.bins() > kValuesPerTask;
  const bool has_own_lines = threaded && map_grads[0].is_contiguous();
  const int64_t slice = has_own_lines ? ceil_div(job.channels, ceil_div(thread_count(), images)) : job.channels;
  const int64_t slices = ceil_div(job.channels, slice);
  const auto work = [&](TaskQueue& tasks) {
    Bins bins(job);
    for (int64_t task; tasks.next(task);) {
      const roi::Span channels{task % slices * slice, std::min((task % slices + 1) * slice, job.channels)};
      spread_serially(job, boxes_of_image(boxes, first_image + task / slices), channels, map_grads, grad, bins);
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
    const auto kernel = job.is_rotated() ? spread<RotatedSamples<T>, T>
                        : sampled        ? spread<Samples<T>, T>
                                         : spread<WholePixels<T>, T>;
    return kernel(job, boxes, maps, grad.const_data_ptr<T>());
  }
  auto* pixels = argmax.defined() ? static_cast<uint32_t*>(argmax.mutable_data_ptr()) : nullptr;
  if constexpr (std::is_same_v<Stored, float>) {
    if (has_few_samples(job)) return pool<UnlistedSamples<T>>(job, boxes, maps, pooled.mutable_data_ptr<T>(), nullptr);
  }
  const auto kernel = job.is_rotated() ? pool<RotatedSamples<T>, Stored>
                      : sampled        ? pool<Samples<T>, Stored>
                                       : pool<WholePixels<T>, Stored>;
  kernel(job, boxes, maps, pooled.mutable_data_ptr<Stored>(), pixels);
}

}  // namespace

int64_t move_small_boxes_last(const RoiJob& job, const at::Tensor& map, std::vector<PlacedBox>& boxes) {
  const double most = most_reads(job, map);
  int64_t large = boxes.size();
  if (most < job.bins() || boxes.empty()) return large;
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
  // This code converts float16 slowly, so a map that is read many times over is converted beforehand.
  const bool is_whole_call = maps.size() == 1 && int64_t(boxes.size()) == pooled.size(0) && !job.backward;
  if (pooled.scalar_type() == at::kHalf && is_whole_call && pooled.numel() >= maps[0].numel()) {
    const at::Tensor wide = empty_output(pooled.sizes(), at::kFloat);
    sample<float>(job, boxes, maps[0].to(at::kFloat), wide, argmax);
    return void(pooled.copy_(wide));
  }
  if (pooled.scalar_type() == at::kHalf) return sample<c10::Half>(job, boxes, maps, pooled, argmax);
  if (pooled.scalar_type() == at::kBFloat16) return sample<c10::BFloat16>(job, boxes, maps, pooled, argmax);
  with_compute_type(pooled.scalar_type(), [&](auto zero) { sample<decltype(zero)>(job, boxes, maps, pooled, argmax); });
}

}  // namespace mylib::cpu
