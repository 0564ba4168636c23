// What the forward and the backward of roi_align share.
//
// An upright box is separable. The weight that a bin gives to a pixel is the product of a weight for the pixel's row
// and one for its column, and each of those is a sum over the bin's samples along one axis. So the kernels work out a
// few weights for each axis, and no channel pays for each sample.
//
// A RoI's result is cut into pieces of at most 8 × 8 bins, so that the tables of weights have a fixed size. A 7 × 7
// result is one piece, and a 14 × 14 result is four.
#pragma once

#include "cuda/base/exchange.cuh"
#include "cuda/base/packs.cuh"
#include "cuda/roi/region.cuh"

namespace mylib::cuda {

constexpr int kPieceSide = 8;
constexpr int kPieceSlots = kPieceSide * kPieceSide;  // a slot is a bin's place in its piece, row by row

struct Piece {
  Window bins;
  int64_t roi;

  __device__ bool has(int slot) const {
    return bins.holds(bins.top + slot / kPieceSide, bins.left + slot % kPieceSide);
  }

  __device__ int64_t in_pooled(const Pooling& pooling, int64_t channel, int slot) const {
    const int bin = (bins.top + slot / kPieceSide) * pooling.bin_columns + bins.left + slot % kPieceSide;
    return (roi * pooling.channels + channel) * pooling.bins() + bin;
  }
};

// The pieces of all RoIs, in the order of the RoIs.
struct Pieces {
  int rows, columns;   // the bins of a whole piece
  int across, in_roi;  // the pieces side by side, and in all, of one RoI
  int64_t count;

  static Pieces of(const Pooling& pooling) {
    if (pooling.bins() == 0) return {};
    const int down = ceil_div(pooling.bin_rows, kPieceSide), across = ceil_div(pooling.bin_columns, kPieceSide);
    return {ceil_div(pooling.bin_rows, down), ceil_div(pooling.bin_columns, across), across, down * across,
            pooling.rois * down * across};
  }

  __device__ Piece at(const Pooling& pooling, int64_t index) const {
    if (in_roi == 1) return {{0, rows, 0, columns}, index};
    const int64_t roi = index / in_roi;
    const int place = int(index - roi * in_roi), top = place / across * rows, left = place % across * columns;
    return {{top, min(top + rows, pooling.bin_rows), left, min(left + columns, pooling.bin_columns)}, roi};
  }
};

// One row of a piece's bins, or one column.
template <typename G>
struct BinLine {
  roi::SampleAxis<G> axis;
  int bin;
  int32_t extent;  // of the map
  bool exists;

  __device__ static BinLine of(const Region<G>& region, const Map& map, const Piece& piece, bool is_column, int place) {
    const int bin = (is_column ? piece.bins.left : piece.bins.top) + place;
    return {is_column ? region.samples.columns : region.samples.rows, bin, is_column ? map.width : map.height,
            bin < (is_column ? piece.bins.right : piece.bins.bottom)};
  }

  // Holds the samples that read the pixels from `begin` up to `end`. Its size does not grow with the box.
  __device__ roi::Span samples_reading(int32_t begin, int32_t end) const {
    if (!exists) return {0, 0};
    return axis.samples_near(bin, 0.5 * double(begin + end - 1), 0.5 * double(end - begin + 1));
  }

  // Calls visit(pixel, weight) twice for each sample on the map. The weights of a whole bin add up to 1.
  template <typename Visit>
  __device__ void for_each_tap(roi::Span samples, Visit&& visit) const {
    const G share = 1 / max(axis.grid, G(1));
#pragma unroll 1
    for (int64_t sample = samples.begin; sample < samples.end; ++sample) {
      roi::Neighbours<G> pixels;
      if (!pixels.locate(axis.position(bin, sample), extent)) continue;
      visit(pixels.low, (1 - pixels.high_weight) * share);
      visit(pixels.high, pixels.high_weight * share);
    }
  }
};

}  // namespace mylib::cuda
