// Where the edge of a polygon crosses the columns of an image, by COCO's rules.
//
// COCO rounds each vertex to a grid five times as fine as the pixels, and walks each edge on that grid, a step at a
// time along its longer axis. Column c is crossed by the step between the fine positions 5c + 2 and 5c + 3, and the
// upper end of that step decides the first row that lies below the edge. Here that step is computed for each column of
// the image, with the same roundings, so an edge costs nothing outside the image.
//
// COCO's grid has 32 bits. An edge that leaves it has no pixels to agree with, and gets those that a walk tends to.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <utility>

namespace mylib::cpu::polygon {

constexpr int64_t kFine = 5;
constexpr int64_t kBeforeCentre = 2, kAfterCentre = 3;  // the fine positions on either side of a pixel's centre
constexpr int64_t kEndOfGrid = int64_t{1} << 31;
constexpr double kBeyondAnyImage = 1e12;

struct Point {
  double x, y;
};

// The conversion cuts towards zero, as COCO's does.
inline int64_t fine(double coordinate) {
  return static_cast<int64_t>(kFine * std::clamp(coordinate, -kBeyondAnyImage, kBeyondAnyImage) + 0.5);
}

// How many of `count` pixels have their centre before a fine position.
inline int64_t centres_before(int64_t position, int64_t count) {
  return std::clamp<int64_t>((position + kFine - kAfterCentre) / kFine, 0, count);
}

class Edge {
 public:
  Edge(Point from, Point to, int64_t height, int64_t width)
      : from_(from), to_(to), x0_(fine(from.x)), y0_(fine(from.y)), x1_(fine(to.x)), y1_(fine(to.y)), height_(height) {
    left_ = centres_before(std::min(x0_, x1_), width);
    right_ = centres_before(std::max(x0_, x1_), width);
  }

  int64_t crossed_columns() const { return right_ - left_; }

  // Calls `visit(x, y)` for each column x that is crossed, where y, from 0 to the height, is the first row below.
  template <typename Visit>
  void for_each_crossing(Visit&& visit) const {
    if (left_ == right_) return;
    if (std::max({std::abs(x0_), std::abs(y0_), std::abs(x1_), std::abs(y1_)}) >= kEndOfGrid) return cross_far(visit);
    if (std::abs(x1_ - x0_) >= std::abs(y1_ - y0_)) return cross_shallow(visit);
    cross_steep(visit);
  }

 private:
  // The walk goes to the right, so the step's place follows from the column.
  template <typename Visit>
  void cross_shallow(Visit& visit) const {
    const int64_t x = std::min(x0_, x1_);
    const double y = x0_ < x1_ ? y0_ : y1_, slope = double(y1_ - y0_) / double(x1_ - x0_);
    const int64_t upper_end = slope < 0 ? kAfterCentre : kBeforeCentre;
    for (int64_t column = left_; column < right_; ++column) {
      const double steps = column * kFine + upper_end - x;
      visit(column, centres_before(static_cast<int64_t>(y + slope * steps + 0.5), height_));
    }
  }

  // The walk goes down. The last step before the centre is estimated, and then moved to where the roundings put it.
  template <typename Visit>
  void cross_steep(Visit& visit) const {
    const int64_t y = std::min(y0_, y1_), length = std::abs(y1_ - y0_);
    const double x = y0_ < y1_ ? x0_ : x1_, slope = double(x1_ - x0_) / double(y1_ - y0_), inverse = 1 / slope;
    for (int64_t column = left_; column < right_; ++column) {
      const double border = column * kFine + kAfterCentre;
      const auto has_crossed = [&](int64_t steps) {
        return (x + slope * double(steps) + 0.5 >= border) == (slope > 0);
      };
      int64_t steps = std::clamp<int64_t>(static_cast<int64_t>((border - 0.5 - x) * inverse), 0, length - 1);
      while (steps > 0 && has_crossed(steps)) --steps;
      while (steps + 1 < length && !has_crossed(steps + 1)) ++steps;
      visit(column, centres_before(y + steps, height_));
    }
  }

  // Both ends may be 1e300 away while the edge passes through the image. So the line is taken from its determinant,
  // whose products cancel without error, on coordinates that are scaled by powers of two so that nothing overflows.
  template <typename Visit>
  void cross_far(Visit& visit) const {
    const auto rounded = [](double given, int64_t on_grid) {
      return std::abs(on_grid) < kEndOfGrid ? double(on_grid) / kFine : given;
    };
    constexpr double kRoom = 0x1p64;  // keeps a scaled pixel from being denormal, which torch can be told to take for 0
    double x0 = rounded(from_.x, x0_), x1 = rounded(to_.x, x1_);
    const double y0 = rounded(from_.y, y0_) / (2 * kRoom), y1 = rounded(to_.y, y1_) / (2 * kRoom);
    const double lift =
        std::min(std::abs(y1 - y0) * kRoom / std::abs(x1 / 2 - x0 / 2), 1.0) / (2 * kFine);  // half a step
    const double scale = std::ldexp(kRoom / 4, -std::ilogb(std::max(std::abs(x0), std::abs(x1))));
    x0 *= scale, x1 *= scale;
    const double product = y1 * x0, determinant = std::fma(y0, x1, -product) - std::fma(y1, x0, -product);
    for (int64_t column = left_; column < right_; ++column) {
      const double y = std::fma((column + 0.5) * scale, y1 - y0, determinant) / (x1 - x0) * (2 * kRoom);
      visit(column, static_cast<int64_t>(std::clamp(y - lift + 0.5, 0.0, double(height_))));
    }
  }

  Point from_, to_;
  int64_t x0_, y0_, x1_, y1_;  // on the fine grid
  int64_t height_;
  int64_t left_, right_;  // the crossed columns
};

}  // namespace mylib::cpu::polygon
