// Drops corners of a closed outline while it moves by no more than a tolerance, by Douglas and Peucker's method: a
// stretch becomes a straight line if all its corners are near that line, and is otherwise split at the farthest.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

namespace mylib::cpu::polygon {

struct Corner {
  int64_t x, y;
  bool kept;
};

class Simplifier {
 public:
  // The last of the `count` corners is followed by the first. They do not all lie on one line.
  Simplifier(Corner* corners, int64_t count, double tolerance)
      : corners_(corners), count_(count), squared_tolerance_(tolerance * tolerance) {}

  // Sets `kept` on the corners that must stay, beside those that have it already.
  void choose_corners() {
    keep_a_triangle();
    for (int64_t first = 0, last = 1; last <= count_; ++last) {
      if (!at(last).kept) continue;
      split(first, last, 0);
      first = last;
    }
  }

 private:
  // A spiral or a comb can lose one corner at each split. From this depth on, stretches are halved.
  static constexpr int kMostUnevenSplits = 32;

  Corner& at(int64_t index) const { return corners_[index == count_ ? 0 : index]; }

  // Twice the area of the triangle.
  static double cross(const Corner& from, const Corner& to, const Corner& point) {
    return double(to.x - from.x) * double(point.y - from.y) - double(to.y - from.y) * double(point.x - from.x);
  }

  static double squared_distance(const Corner& a, const Corner& b) {
    return double(a.x - b.x) * double(a.x - b.x) + double(a.y - b.y) * double(a.y - b.y);
  }

  static double squared_distance_to_segment(const Corner& from, const Corner& to, const Corner& point) {
    const double along =
        double(to.x - from.x) * double(point.x - from.x) + double(to.y - from.y) * double(point.y - from.y);
    const double squared_length = squared_distance(from, to), area = cross(from, to, point);
    if (along <= 0) return squared_distance(from, point);
    return along >= squared_length ? squared_distance(to, point) : area * area / squared_length;
  }

  template <typename Measure>
  int64_t farthest_between(int64_t first, int64_t last, Measure measure) const {
    int64_t farthest = first + 1;
    double most = -1;
    for (int64_t i = first + 1; i < last; ++i) {
      const double distance = measure(corners_[i]);
      if (distance > most) most = distance, farthest = i;
    }
    return farthest;
  }

  // COCO's readers refuse a polygon of two points.
  void keep_a_triangle() {
    Corner& first = corners_[0];
    Corner& second = at(farthest_between(0, count_, [&](const Corner& c) { return squared_distance(first, c); }));
    Corner& third = at(farthest_between(0, count_, [&](const Corner& c) { return std::abs(cross(first, second, c)); }));
    first.kept = second.kept = third.kept = true;
  }

  void split(int64_t first, int64_t last, int depth) {
    if (last - first < 2) return;
    const auto distance = [&](const Corner& corner) {
      return squared_distance_to_segment(at(first), at(last), corner);
    };
    const int64_t farthest = farthest_between(first, last, distance);
    if (distance(at(farthest)) <= squared_tolerance_) return;
    const int64_t middle = depth < kMostUnevenSplits ? farthest : first + (last - first) / 2;
    at(middle).kept = true;
    split(first, middle, depth + 1);
    split(middle, last, depth + 1);
  }

  Corner* corners_;
  int64_t count_;
  double squared_tolerance_;
};

}  // namespace mylib::cpu::polygon
