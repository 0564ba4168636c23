// Masks to polygons. Positions are the corners of pixels: (x, y) is the top left corner of the pixel (x, y).
//
// A ring is a closed walk along the pixels' edges, with the set pixels on its right. Where two set pixels meet at a
// corner it passes between the clear ones, so a component is 8-connected and has one outer ring, and a ring for each
// hole. Comparing each row's bits with those of the row above marks all horizontal edges. The first mark that no walk
// has removed starts a new ring, which is an outer one if the pixel below the mark is set.
//
// A cut goes straight up from the start of a hole to the first corner on another ring. That ring starts earlier and
// bounds the same component, so the cuts join all of a component's rings in a tree. A second walk lists the corners of
// each ring, and the polygon goes down each cut, around its hole and back. The ends of cuts are never dropped, so
// cuts have no width at any tolerance. Threads share out the masks.
#include <torch/library.h>

#include <algorithm>
#include <array>
#include <vector>

#include "cpu/base/parallel.h"
#include "cpu/base/tensors.h"
#include "cpu/masks/bits.h"
#include "cpu/masks/simplify.h"
#include "ops/masks/polygon_checks.h"

namespace mylib::cpu {
namespace {

using polygon::Corner;

struct Position {
  int64_t x, y;

  bool operator==(const Position& other) const { return x == other.x && y == other.y; }
  bool operator<(const Position& other) const { return y != other.y ? y < other.y : x < other.x; }
};

struct Outlines {
  std::vector<Position> points;
  std::vector<int64_t> ends;  // of each polygon's points
};

class Tracer {
 public:
  Tracer(int64_t height, int64_t width, double tolerance) : plane_(height, width), tolerance_(tolerance) {}

  Outlines outlines_of(const MaskRows& rows) {
    box_ = plane_.pack(rows);
    if (box_.empty()) return {};
    rings_.clear(), cuts_.clear(), corners_.clear(), branches_.clear();
    find_rings();
    find_cuts();
    for (size_t ring = 0; ring < rings_.size(); ++ring) list_corners(ring);
    Outlines outlines;
    for (const Ring& ring : rings_) {
      if (!ring.is_hole) append_polygon(ring, outlines);
    }
    return outlines;
  }

 private:
  struct Ring {
    Position start;
    bool is_hole;
    size_t first_corner = 0, end_corner = 0, first_branch = 0, end_branch = 0;
  };

  struct Cut {
    Position top;
    size_t hole;
  };

  // A corner at which a cut leaves its ring.
  struct Branch {
    size_t corner, hole;
  };

  bool is_set(int64_t x, int64_t y) const {
    const bool in_box = x >= box_.left && x < box_.right && y >= box_.top && y < box_.bottom;
    return in_box && plane_.row(y)[x / kWordPixels] >> x % kWordPixels & 1;
  }

  // `marks_` has a bit for each corner within the box and on its border.
  int64_t words_of_marks() const { return box_.right / kWordPixels + 1 - box_.first_word(); }
  uint64_t& marks_at(int64_t word, int64_t y) {
    return marks_[(y - box_.top) * words_of_marks() + word - box_.first_word()];
  }
  void flip_mark(int64_t x, int64_t y) { marks_at(x / kWordPixels, y) ^= uint64_t{1} << x % kWordPixels; }
  bool is_marked(Position at) { return marks_at(at.x / kWordPixels, at.y) >> at.x % kWordPixels & 1; }

  // Calls `visit(at, dx, turned)` for each step: where it starts, how far it goes to the right, and whether the step
  // before it went another way.
  template <typename Visit>
  void walk(const Ring& ring, Visit&& visit) const {
    // For the headings east, south, west and north: the step, and the pixel ahead on the right.
    constexpr std::array<Position, 4> kSteps{{{1, 0}, {0, 1}, {-1, 0}, {0, -1}}};
    constexpr std::array<Position, 4> kAheadRight{{{0, 0}, {-1, 0}, {-1, -1}, {0, -1}}};
    Position at = ring.start;
    int heading = ring.is_hole ? 1 : 0;
    bool turned = true;
    const auto has_pixel = [&](int way) { return is_set(at.x + kAheadRight[way].x, at.y + kAheadRight[way].y); };
    do {
      visit(at, kSteps[heading].x, turned);
      at = {at.x + kSteps[heading].x, at.y + kSteps[heading].y};
      const int left = (heading + 3) % 4, right = (heading + 1) % 4;
      const int next = has_pixel(left) ? left : has_pixel(heading) ? heading : right;
      turned = next != heading;
      heading = next;
    } while (!(at == ring.start));
  }

  // It leaves no marks.
  void find_rings() {
    marks_.assign((box_.height() + 1) * words_of_marks(), 0);
    for (int64_t y = box_.top; y < box_.bottom; ++y) {
      for (int64_t word = box_.first_word(); word < box_.end_word(); ++word) {
        marks_at(word, y) ^= plane_.row(y)[word];
        marks_at(word, y + 1) = plane_.row(y)[word];
      }
    }
    for (int64_t y = box_.top; y < box_.bottom; ++y) {
      for (int64_t word = box_.first_word(); word < box_.end_word(); ++word) {
        while (const uint64_t edges = marks_at(word, y)) {
          const int64_t x = word * kWordPixels + __builtin_ctzll(edges);
          rings_.push_back({{x, y}, !is_set(x, y)});
          walk(rings_.back(), [&](Position at, int64_t dx, bool) {
            if (dx) flip_mark(at.x - (dx < 0), at.y);
          });
        }
      }
    }
  }

  // Marks their tops, no two of which are at one corner.
  void find_cuts() {
    for (size_t ring = 0; ring < rings_.size(); ++ring) {
      if (!rings_[ring].is_hole) continue;
      Position top = rings_[ring].start;
      while (is_set(top.x - 1, top.y - 1) && is_set(top.x, top.y - 1)) --top.y;
      cuts_.push_back({top, ring});
      flip_mark(top.x, top.y);
    }
    std::sort(cuts_.begin(), cuts_.end(), [](const Cut& a, const Cut& b) { return a.top < b.top; });
  }

  void list_corners(size_t index) {
    Ring& ring = rings_[index];
    ring.first_corner = corners_.size(), ring.first_branch = branches_.size();
    walk(ring, [&](Position at, int64_t, bool turned) {
      const bool is_top_of_cut = is_marked(at);
      if (is_top_of_cut) {
        const auto cut = std::partition_point(cuts_.begin(), cuts_.end(), [&](const Cut& c) { return c.top < at; });
        // A hole that touches another ring at its start has a cut of no length.
        if (cut->hole != index) branches_.push_back({corners_.size(), cut->hole});
      }
      if (turned || is_top_of_cut) corners_.push_back({at.x, at.y, is_top_of_cut || tolerance_ == 0});
    });
    ring.end_corner = corners_.size(), ring.end_branch = branches_.size();
    if (tolerance_ == 0) return;
    polygon::Simplifier(&corners_[ring.first_corner], ring.end_corner - ring.first_corner, tolerance_).choose_corners();
  }

  // Holes can hang from one another a million deep, so `path_` holds what is left of the rings above.
  void append_polygon(const Ring& outer, Outlines& outlines) {
    std::vector<Position>& points = outlines.points;
    const size_t first = points.size();
    const auto append = [&](Position at) {
      if (points.size() == first || !(points.back() == at)) points.push_back(at);
    };
    path_.assign(1, outer);
    while (!path_.empty()) {
      Ring& rest = path_.back();
      if (rest.first_corner == rest.end_corner) {
        if (rest.is_hole) append(rest.start);
        path_.pop_back();
        continue;
      }
      const Corner& corner = corners_[rest.first_corner];
      if (corner.kept) append({corner.x, corner.y});
      if (rest.first_branch < rest.end_branch && branches_[rest.first_branch].corner == rest.first_corner) {
        path_.push_back(rings_[branches_[rest.first_branch++].hole]);  // afterwards, this corner is appended again
      } else {
        ++rest.first_corner;
      }
    }
    outlines.ends.push_back(points.size());
  }

  BitPlane plane_;
  double tolerance_;
  PixelBox box_;
  std::vector<uint64_t> marks_;
  std::vector<Ring> rings_, path_;
  std::vector<Cut> cuts_;
  std::vector<Corner> corners_;
  std::vector<Branch> branches_;
};

std::tuple<at::Tensor, at::Tensor, at::Tensor> masks_to_polygons(const at::Tensor& masks, double tolerance) {
  checks::check_masks_to_polygons(masks, tolerance);
  const MaskStack stack(masks);
  std::vector<Outlines> parts(stack.count());
  const auto trace = [&](TaskQueue& tasks) {
    Tracer tracer(stack.height(), stack.width(), tolerance);
    for (int64_t mask; tasks.next(mask);) parts[mask] = tracer.outlines_of(stack[mask]);
  };
  if (masks.numel()) parallel_workers(stack.count(), trace, stack.is_worth_threads());

  int64_t point_count = 0, polygon_count = 0;
  for (const Outlines& part : parts) point_count += part.points.size(), polygon_count += part.ends.size();
  at::Tensor points = empty_output({point_count, 2}, at::kLong), polygons = empty_output({polygon_count, 2}, at::kLong);
  at::Tensor spans = empty_output({stack.count(), 2}, at::kLong);
  auto* next_point = static_cast<Position*>(points.mutable_data_ptr());
  int64_t *polygon_bound = polygons.mutable_data_ptr<int64_t>(), *mask_bound = spans.mutable_data_ptr<int64_t>();
  int64_t points_before = 0, polygons_before = 0;
  for (const Outlines& part : parts) {
    next_point = std::copy(part.points.begin(), part.points.end(), next_point);
    for (size_t k = 0; k < part.ends.size(); ++k) {
      *polygon_bound++ = points_before + (k ? part.ends[k - 1] : 0);
      *polygon_bound++ = points_before + part.ends[k];
    }
    points_before += part.points.size();
    *mask_bound++ = polygons_before;
    *mask_bound++ = polygons_before += part.ends.size();
  }
  return {points, polygons, spans};
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, CPU, m) {
  m.impl("_masks_to_polygons", TORCH_FN(masks_to_polygons));
}

}  // namespace mylib::cpu
