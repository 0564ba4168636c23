// The sigmoid focal loss of one logit, and its slopes.
//
// Everything is written in terms of the margin |logit|, so no probability is found as 1 less another, and a huge or
// infinite logit gives the limit.
#pragma once

#include <cstdint>
#include <type_traits>

#include "common/logistic.h"

namespace mylib {

// N is double, or a vector where each lane has options of its own.
template <typename N>
struct FocalOptionsOf {
  N positive_weight, negative_weight, gamma;
};

using FocalOptions = FocalOptionsOf<double>;

template <typename N>
MYLIB_HOST_DEVICE FocalOptionsOf<N> focal_options(N alpha, N gamma) {
  return {select(alpha < N(0), N(1), alpha), select(alpha < N(0), N(1), N(1) - alpha), gamma};
}

MYLIB_HOST_DEVICE bool is_focal_alpha(double alpha) {
  return (alpha >= 0 && alpha <= 1) || alpha == -1;
}

// An option that came as a tensor. Each value serves `run` adjacent logits, and the list repeats.
struct FocalOptionList {
  const double* values = nullptr;
  int64_t count = 1, run = 1;

  MYLIB_HOST_DEVICE double at(int64_t element) const { return values[count == 1 ? 0 : element / run % count]; }
};

enum class FocalPart { kLoss, kLogitGradient, kTargetGradient, kAlphaGradient, kGammaGradient };

// In the order of the arguments.
constexpr FocalPart kFocalGradients[] = {FocalPart::kLogitGradient, FocalPart::kTargetGradient,
                                         FocalPart::kAlphaGradient, FocalPart::kGammaGradient};

constexpr bool is_of_option(FocalPart part) {
  return part == FocalPart::kAlphaGradient || part == FocalPart::kGammaGradient;
}

// `kSquare` promises that gamma is 2.
template <typename V, bool kSquare, typename N = double>
class FocalLoss {
  using Options = FocalOptionsOf<N>;

 public:
  MYLIB_HOST_DEVICE FocalLoss(V logit, V target, const Options& options)
      : FocalLoss(logit, target, odds_of(logit), Logistic<V>::log1p_of_fraction(odds_of(logit)), options) {}

  // Against the class that the logit speaks for.
  static MYLIB_HOST_DEVICE V odds_of(V logit) { return Logistic<V>::exp_of_minus(abs_of(logit)); }

  // `softplus` is log(1 + odds).
  MYLIB_HOST_DEVICE FocalLoss(V logit, V target, V odds, V softplus, const Options& options)
      : gamma_(options.gamma),
        weight_slope_(options.positive_weight - options.negative_weight),
        weight_(choose(weight_slope_ == N(0), V(options.positive_weight),
                       V(options.positive_weight) * target + V(options.negative_weight) * (V(1) - target))),
        is_weighed_(options.positive_weight + options.negative_weight < N(1.5)),
        logit_(logit),
        margin_(abs_of(logit)),
        wrong_(select(logit < V(0), target, V(1) - target)),
        softplus_(softplus) {
    likely_ = V(1) / (V(1) + odds), unlikely_ = odds * likely_;
    error_ = likely_ * wrong_ + unlikely_ * (V(1) - wrong_);
    if constexpr (kSquare) {
      focus_ = error_ * error_;
    } else if constexpr (!std::is_arithmetic_v<N>) {
      focus_ = pow_of(error_, gamma_);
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
    return choose(weight_slope_ == N(0), V(0), V(weight_slope_) * entropy * focus_) - along_logit(wrong_slope);
  }

  MYLIB_HOST_DEVICE V alpha_slope() const {
    const V weight_change = along_logit(V(1) - wrong_ - wrong_);
    return choose(is_weighed_, focus_ * (weight_change * softplus_ + margin_times(weight_change * wrong_)), V(0));
  }

  MYLIB_HOST_DEVICE V gamma_slope() const {
    return select((error_ == V(0)) | (error_ == V(1)), V(0), value() * log_of(error_));
  }

  MYLIB_HOST_DEVICE V part(FocalPart which) const {
    if (which == FocalPart::kLoss) return value();
    if (which == FocalPart::kLogitGradient) return logit_slope();
    if (which == FocalPart::kTargetGradient) return target_slope();
    return which == FocalPart::kAlphaGradient ? alpha_slope() : gamma_slope();
  }

 private:
  static constexpr double kCertainMargin = 1000;  // `unlikely_` is 0 from here on, and must not meet an infinity

  // By a condition on the options.
  using Condition = decltype(N() < N());
  static MYLIB_HOST_DEVICE V choose(Condition condition, V yes, V no) {
    if constexpr (std::is_arithmetic_v<N>) {
      return condition ? yes : no;
    } else {
      return select(condition, yes, no);
    }
  }

  MYLIB_HOST_DEVICE V margin_times(V factor) const { return select(factor == V(0), V(0), margin_ * factor); }
  MYLIB_HOST_DEVICE V along_logit(V slope) const { return select(logit_ < V(0), V(0) - slope, slope); }

  MYLIB_HOST_DEVICE V times_focus_slope(V entropy) const {
    if constexpr (kSquare) {
      return (error_ + error_) * entropy;
    } else {
      return choose(gamma_ == N(0), V(0), V(gamma_) * focus_ * ratio(entropy, error_));
    }
  }

  N gamma_, weight_slope_;
  V weight_;
  Condition is_weighed_;  // the weights add up to 1, and to 2 for an alpha of -1
  V logit_, margin_;
  V wrong_;  // the target's share in the class that the logit speaks against
  V softplus_, likely_, unlikely_;
  V error_, focus_;  // 1 - p_t, and its power
};

}  // namespace mylib
