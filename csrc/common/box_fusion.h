// Weighted boxes fusion: which boxes take part, and the box that several are fused into. All of it is in double.
#pragma once

#include <cstdint>

#include "common/box_iou.h"

namespace mylib {

// The score of a row that holds no fused box. It ranks below every real one.
constexpr double kNoFusedBox = -1;

struct ScoredBox {
  Box<double> box;
  double score;

  // An inverted box is turned the right way round.
  static MYLIB_HOST_DEVICE ScoredBox from(const Box<double>& box, double score) {
    const bool swap_x = box.x2 < box.x1, swap_y = box.y2 < box.y1;
    return {{swap_x ? box.x2 : box.x1, swap_y ? box.y2 : box.y1, swap_x ? box.x1 : box.x2, swap_y ? box.y1 : box.y2},
            score};
  }

  MYLIB_HOST_DEVICE bool is_left_out() const { return score < 0 || area_of(box) == 0; }

  // A box with a value that is not finite would spoil any mean, so it stays alone.
  MYLIB_HOST_DEVICE bool can_fuse() const { return is_proper(box) && score >= 0 && score < double(INFINITY); }
};

struct FusedBox {
  Box<double> box;
  double total_score;
  int64_t members;

  static MYLIB_HOST_DEVICE FusedBox from(const ScoredBox& first) { return {first.box, first.score, 1}; }

  // A running mean, which leaves the box exactly as it is when the new member is the same box or has no weight.
  MYLIB_HOST_DEVICE void add(const ScoredBox& member) {
    total_score += member.score;
    ++members;
    const double share = ratio(member.score, total_score);
    const auto moved = [share](double from, double to) { return from + (to - from) * share; };
    box = {moved(box.x1, member.box.x1), moved(box.y1, member.box.y1), moved(box.x2, member.box.x2),
           moved(box.y2, member.box.y2)};
  }

  MYLIB_HOST_DEVICE double score(int64_t models) const {
    return total_score / double(members) * double(lesser(members, models)) / double(models);
  }
};

// The fused box that a box would join, of those offered so far: the one it overlaps most, and the oldest among equals.
struct BestMatch {
  static constexpr int64_t kNone = -1;

  double iou;         // starts at the threshold
  int64_t seniority;  // smaller for an older fused box; starts at kNone

  MYLIB_HOST_DEVICE bool loses_to(const BestMatch& other) const {
    return other.iou > iou || (other.iou == iou && other.seniority < seniority);
  }
};

}  // namespace mylib
