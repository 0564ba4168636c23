// In a scene most pairs are far apart. Vectors of upright envelopes find the others, and only those are clipped,
// a vector of pairs at a time, to the same bits as `rotated_iou` gives.
#include "cpu/boxes/simd/box_iou_rotated.h"

#include <algorithm>

#include "cpu/boxes/simd/box_lanes.h"

namespace mylib::cpu {
namespace {

constexpr int64_t kWidth = kLanes<double>;

// Collects the pairs that meet, and writes their IoUs in batches.
template <typename T>
class Clipper {
 public:
  explicit Clipper(OverlapMode mode) : mode_(mode) {}

  void add(const RotatedBox& first, const RotatedBox& second, T* iou) {
    // The baseline emulates vectors of doubles, more slowly than it runs scalar code.
    if (kIsa == Isa::kBaseline || !(first.area > 0 && second.area > 0)) {
      *iou = static_cast<T>(rotated_iou(first, second, mode_));
      return;
    }
    RotatedPair<double> p;
    const bool meet = pair_up(first, second, p);
    int field = 0;
    for (double value : {p.half_width, p.half_height, p.x, p.y, p.ux, p.uy, p.vx, p.vy})
      fields_[field++][size_] = value;
    waiting_[size_] = {first.area, second.area, iou};
    size_ += meet;
    if (size_ == kBatch) flush();
  }

  void flush() {
    double shared[kBatch];
    for (int64_t i = 0; i < size_; i += kWidth) {
      const auto load = [&](int field) { return Vec<double>::loadu(fields_[field] + i); };
      const RotatedPair<Vec<double>> pairs{load(0), load(1), load(2), load(3), load(4), load(5), load(6), load(7)};
      pairs.shared_area().store(shared + i);
    }
    for (int64_t i = 0; i < size_; ++i) {
      *waiting_[i].iou =
          static_cast<T>(iou_of_areas(shared[i], waiting_[i].first_area, waiting_[i].second_area, mode_));
    }
    size_ = 0;
  }

 private:
  static constexpr int64_t kBatch = 32;

  OverlapMode mode_;
  double fields_[8][kBatch] = {};
  struct {
    double first_area, second_area;
    T* iou;
  } waiting_[kBatch];
  int64_t size_ = 0;
};

}  // namespace

template <Isa isa, typename T>
void RotatedIouKernels<isa, T>::tile(const RotatedBox* rows, int64_t row_count, const RotatedBox* columns,
                                     int64_t column_count, OverlapMode mode, T* ious, int64_t stride) {
  // A box that is not finite has to reach every pair, to make its IoU NaN.
  constexpr Box<double> kEverywhere{-INFINITY, -INFINITY, INFINITY, INFINITY};
  BoxLanes<double> envelopes[kMostColumns / kWidth];
  for (int64_t j = 0; j < column_count; ++j) {
    envelopes[j / kWidth].set(j % kWidth, columns[j].area >= 0 ? envelope_of(columns[j]) : kEverywhere, 0);
  }
  Clipper<T> clipper(mode);
  for (int64_t i = 0; i < row_count; ++i, ious += stride) {
    const RotatedBox& box = rows[i];
    if (!(box.area > 0)) {
      for (int64_t j = 0; j < column_count; ++j) ious[j] = static_cast<T>(rotated_iou(box, columns[j], mode));
      continue;
    }
    std::fill_n(ious, column_count, T(0));
    const Box<double> envelope = envelope_of(box);
    for (int64_t first = 0; first < column_count; first += 32) {
      uint32_t near = 0;
      for (int64_t lane = 0; lane < 32; lane += kWidth) {
        near |= true_lanes(envelopes[(first + lane) / kWidth].shared_area(envelope) > Vec<double>(0)) << lane;
      }
      while (near) {
        const int64_t j = first + pop_lane(near);
        clipper.add(box, columns[j], ious + j);
      }
    }
  }
  clipper.flush();
}

template struct RotatedIouKernels<kIsa, float>;
template struct RotatedIouKernels<kIsa, double>;

}  // namespace mylib::cpu
