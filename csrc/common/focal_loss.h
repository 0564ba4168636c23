// The sigmoid focal loss of one logit, and its slopes.
//
// Everything is written in terms of the margin |logit|, so no probability is found as 1 less another, and a huge or
// infinite logit gives the limit.
#pragma once

#include "common/logistic.h"

namespace mylib {

struct FocalOptions {
  double positive_weight, negative_weight, gamma;
};

// `kSquare` promises that gamma is 2.
template <typename V, bool kSquare>
class FocalLoss {
 public:
  MYLIB_HOST_DEVICE FocalLoss(V logit, V target, const FocalOptions& options)
      : FocalLoss(logit, target, odds_of(logit), Logistic<V>::log1p_of_fraction(odds_of(logit)), options) {}

  // Against the class that the logit speaks for.
  static MYLIB_HOST_DEVICE V odds_of(V logit) { return Logistic<V>::exp_of_minus(abs_of(logit)); }

  // `softplus` is log(1 + odds).
  MYLIB_HOST_DEVICE FocalLoss(V logit, V target, V odds, V softplus, const FocalOptions& options)
      : gamma_(options.gamma),
        weight_slope_(options.positive_weight - options.negative_weight),
        weight_(weight_slope_ == 0
                    ? V(options.positive_weight)
                    : V(options.positive_weight) * target + V(options.negative_weight) * (V(1) - target)),
        logit_(logit),
        margin_(abs_of(logit)),
        wrong_(select(logit < V(0), target, V(1) - target)),
        softplus_(softplus) {
    likely_ = V(1) / (V(1) + odds), unlikely_ = odds * likely_;
    error_ = likely_ * wrong_ + unlikely_ * (V(1) - wrong_);
    if constexpr (kSquare) {
      focus_ = error_ * error_;
    } else {
      focus_ = gamma_ == 0     ? V(1)
               : gamma_ == 1   ? error_
               : gamma_ == 1.5 ? error_ * sqrt_of(error_)
                               : pow_of(error_, V(gamma_));
    }
  }

  MYLIB_HOST_DEVICE V value() const { return focus_ * (weight_ * softplus_ + margin_times(weight_ * wrong_)); }

  MYLIB_HOST_DEVICE V logit_slope() const {
    const V entropy = softplus_ + lesser(margin_, V(kCertainMargin)) * wrong_;
    const V error_slope = likely_ * unlikely_ * (wrong_ + wrong_ - V(1));
    return along_logit(weight_ * (focus_ * (wrong_ - unlikely_) + times_focus_slope(entropy) * error_slope));
  }

  MYLIB_HOST_DEVICE V target_slope() const {
    const V entropy = softplus_ + margin_times(wrong_);
    const V wrong_slope = weight_ * (margin_times(focus_) + times_focus_slope(entropy) * (likely_ - unlikely_));
    return (weight_slope_ == 0 ? V(0) : V(weight_slope_) * entropy * focus_) - along_logit(wrong_slope);
  }

 private:
  static constexpr double kCertainMargin = 1000;  // `unlikely_` is 0 from here on, and must not meet an infinity

  MYLIB_HOST_DEVICE V margin_times(V factor) const { return select(factor == V(0), V(0), margin_ * factor); }
  MYLIB_HOST_DEVICE V along_logit(V slope) const { return select(logit_ < V(0), V(0) - slope, slope); }

  MYLIB_HOST_DEVICE V times_focus_slope(V entropy) const {
    return kSquare ? (error_ + error_) * entropy : gamma_ == 0 ? V(0) : V(gamma_) * focus_ * ratio(entropy, error_);
  }

  double gamma_, weight_slope_;
  V weight_, logit_, margin_;
  V wrong_;  // the target's share in the class that the logit speaks against
  V softplus_, likely_, unlikely_;
  V error_, focus_;  // 1 - p_t, and its power
};

}  // namespace mylib
