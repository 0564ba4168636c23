// Adds the gradients of bilinear samples to a map with few atomics.
//
// Samples that lie close together fall in the same cells of 2 × 2 pixels. A block sorts about a thousand of them by
// cell, in shared memory. Teams of threads then walk along the sorted samples, each thread with four channels, and sum
// in registers for as long as the cell stays the same. The next cell to the right takes over two of the four sums. So
// a cell costs about two atomics, where each of its samples would cost four.
#pragma once

#include "common/bilinear.h"
#include "cuda/base/exchange.cuh"
#include "cuda/base/launch.cuh"
#include "cuda/base/packs.cuh"

namespace mylib::cuda {

constexpr int kMergeThreads = 256;
constexpr int kMergePack = 4;
constexpr int kMergeChannels = kWarpSize * kMergePack;  // the most that a block takes

template <typename G>
constexpr int kMergeSamples = 4096 / sizeof(G);

template <typename G>
struct alignas(16) MergedSample {
  int32_t top, left;  // the cell, which may lie outside the map
  int32_t row, tap;   // tell the caller where the sample's gradient is
  bilinear::Corners<G> weights;
};

// Some adjacent channels of a map's gradient.
template <typename G>
struct MergeTarget {
  G* origin;
  int64_t pixel_stride;
  int32_t height, width;
  int channels;
  bool packed;  // here and in the samples' gradients, the channels are whole and aligned packs of kMergePack
};

// One thread's sums for the cell that it is in. Its channels are adjacent if kPacked. Otherwise adjacent threads have
// adjacent channels, which suits atomics of one element.
template <typename G, bool kPacked>
class CellSums {
 public:
  using Values = Pack<G, kMergePack>;

  __device__ CellSums(const MergeTarget<G>& target, int member, int team)
      : target_(target), first_(kPacked ? member * kMergePack : member), step_(kPacked ? 1 : team) {}

  __device__ bool has_channels() const { return first_ < target_.channels; }

  template <typename Read>
  __device__ Values gradient_of(const MergedSample<G>& sample, Read& read) const {
    if constexpr (kPacked) {
      return read(sample.row, sample.tap, first_, std::integral_constant<int, kMergePack>{});
    } else {
      Values values;
#pragma unroll
      for (int i = 0; i < kMergePack; ++i) {
        const int channel = min(first_ + i * step_, target_.channels - 1);
        values[i] = read(sample.row, sample.tap, channel, std::integral_constant<int, 1>{})[0];
      }
      return values;
    }
  }

  __device__ void add(const MergedSample<G>& sample, const Values& gradient) {
    if (sample.top != top_ || sample.left != left_) {
      const bool slides = sample.top == top_ && sample.left == left_ + 1;
      flush_column(0);
      if (!slides) flush_column(1);
#pragma unroll
      for (int i = 0; i < kMergePack; ++i) {
        sums_[0][i] = slides ? sums_[1][i] : 0;
        sums_[2][i] = slides ? sums_[3][i] : 0;
        sums_[1][i] = sums_[3][i] = 0;
      }
      top_ = sample.top, left_ = sample.left;
    }
#pragma unroll
    for (int corner = 0; corner < 4; ++corner) add_scaled(sums_[corner], sample.weights.at[corner], gradient);
  }

  __device__ void flush_column(int column) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (!bilinear::has_pixel(top_ + row, left_ + column, target_.height, target_.width)) continue;
      G* first =
          target_.origin + (int64_t{top_ + row} * target_.width + left_ + column) * target_.pixel_stride + first_;
      if constexpr (kPacked) {
        atomic_add(first, sums_[2 * row + column]);
      } else {
#pragma unroll
        for (int i = 0; i < kMergePack; ++i) {
          if (first_ + i * step_ < target_.channels) atomic_add(first + i * step_, sums_[2 * row + column][i]);
        }
      }
    }
  }

 private:
  const MergeTarget<G> target_;
  const int first_, step_;
  int32_t top_ = bilinear::kOutside, left_ = bilinear::kOutside;
  Values sums_[4] = {};
};

// To be kept in shared memory. The whole block, of kMergeThreads, calls `sort` and then `spread`.
template <typename G>
class CellMerger {
 public:
  // locate(i) gives the MergedSample for each i below kMergeSamples. Returns how many of them touch the map.
  template <typename Locate>
  __device__ int sort(const MergeTarget<G>& target, Locate&& locate) {
    constexpr int kEach = kMergeSamples<G> / kMergeThreads;
    MergedSample<G> own[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) own[i] = locate(i * kMergeThreads + int(threadIdx.x));
    for (int bin : thread_stride(kBins)) starts_[bin] = 0;
    __syncthreads();
    int place_in_bin[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const bool touches = bilinear::has_pixel(own[i].top + 1, own[i].left + 1, target.height + 1, target.width + 1);
      place_in_bin[i] = touches ? atomicAdd(&starts_[bin_of(own[i])], 1) : -1;
    }
    const int count = counts_to_starts<kMergeThreads, kBins / kMergeThreads>(starts_);
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (place_in_bin[i] >= 0) sorted_[starts_[bin_of(own[i])] + place_in_bin[i]] = own[i];
    }
    __syncthreads();
    return count;
  }

  // read(row, tap, channel, constant n) gives a Pack<G, n> of a sample's gradient. Channels count as the target's do.
  template <typename Read>
  __device__ void spread(const MergeTarget<G>& target, int count, Read&& read) const {
    if constexpr (std::is_same_v<G, float>) {
      if (adds_at_once<G, kMergePack>() && target.packed) {
        walk<true>(target, count, read);
        return;
      }
    }
    walk<false>(target, count, read);
  }

 private:
  // Cells are binned modulo 32 along each axis. Two that share a bin only cost more atomics, so samples may lie
  // anywhere.
  static constexpr int kBins = 32 * 32;
  __device__ static int bin_of(const MergedSample<G>& sample) { return (sample.top & 31) * 32 + (sample.left & 31); }

  template <bool kPacked, typename Read>
  __device__ void walk(const MergeTarget<G>& target, int count, Read& read) const {
    constexpr int kAhead = sizeof(G) == 4 ? 4 : 2;             // gradients that are loaded before the first is used
    const int fewest = kPacked ? 1 : min(target.channels, 8);  // threads whose atomics fill a sector
    int bits = 0;
    while ((kMergePack << bits) < target.channels || (1 << bits) < fewest) ++bits;
    CellSums<G, kPacked> sums(target, threadIdx.x & ((1 << bits) - 1), 1 << bits);
    if (!sums.has_channels()) return;
    // The share is odd, so that the teams of a warp read different banks.
    const int share = ceil_div(count << bits, kMergeThreads) | 1;
    const int begin = int(threadIdx.x >> bits) * share, end = min(begin + share, count);
#pragma unroll 1
    for (int first = begin; first < end; first += kAhead) {
      Pack<G, kMergePack> gradients[kAhead];
#pragma unroll
      for (int i = 0; i < kAhead; ++i) gradients[i] = sums.gradient_of(sorted_[min(first + i, end - 1)], read);
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        if (first + i < end) sums.add(MergedSample<G>(sorted_[first + i]), gradients[i]);
      }
    }
    sums.flush_column(0);
    sums.flush_column(1);
  }

  MergedSample<G> sorted_[kMergeSamples<G>];
  int starts_[kBins];
};

}  // namespace mylib::cuda
