// How soft NMS lowers scores. They are held in double, since one may be lowered thousands of times.
#pragma once

#include <cmath>
#include <cstdint>

#include "common/box_iou.h"

namespace mylib {

template <typename T>
struct SoftDecay {
  SoftDecay(bool gaussian, double iou_threshold, double sigma, double score_threshold)
      : gaussian(gaussian),
        harmless_iou(gaussian ? 0 : greater(iou_threshold_as<T>(iou_threshold), T(0))),
        sigma(sigma),
        score_threshold(score_threshold) {}

  // For an IoU above `harmless_iou`.
  MYLIB_HOST_DEVICE double factor(double iou) const { return gaussian ? ::exp(-iou * iou / sigma) : 1 - iou; }

  MYLIB_HOST_DEVICE bool survives(double score) const { return score >= score_threshold; }

  bool gaussian;
  T harmless_iou;
  double sigma, score_threshold;
};

// A box in the running, or none.
struct Contender {
  static constexpr uint32_t kNone = UINT32_MAX;

  MYLIB_HOST_DEVICE static Contender none() { return {-INFINITY, kNone}; }
  MYLIB_HOST_DEVICE bool exists() const { return index != kNone; }
  MYLIB_HOST_DEVICE bool beats(const Contender& other) const {
    return (score > other.score) | ((score == other.score) & (index < other.index));
  }

  double score;
  uint32_t index;
};

}  // namespace mylib
