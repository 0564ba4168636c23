// Polygons to masks. A pixel is inside a polygon if an odd number of its edges cross the pixel's column above it.
//
// A byte of the mask holds the pixel in its lowest bit, and a mark in the next. Each crossing flips a mark. One sweep
// down the box around the marks then turns them into pixels, and adds those to what earlier polygons have set. So a
// mask is written in its own order, and needs no list of crossings.
//
// A thin polygon can have a large box, and a mask can have thousands of such polygons. Their crossings are sorted into
// runs down the columns instead, and the runs of many polygons are merged and share one sweep.
#include <torch/library.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include "cpu/base/parallel.h"
#include "cpu/base/tensors.h"
#include "cpu/masks/polygon_edges.h"
#include "cpu/masks/simd/bits.h"
#include "ops/masks/polygon_checks.h"

namespace mylib::cpu {
namespace {

using polygon::Edge, polygon::Point;

constexpr int64_t kFewestPixelsForThreads = 1 << 17;
constexpr int64_t kPixelsSweptForACrossingSorted = 512;  // these take about as long
constexpr int64_t kFewestPoints = 3;

struct Span {
  int64_t begin, end;
};

struct Polygon {
  const Point *begin, *end;
  int64_t height, width;  // of the image

  template <typename Visit>
  void for_each_edge(Visit&& visit) const {
    if (end - begin < kFewestPoints) return;
    for (const Point *from = end - 1, *to = begin; to != end; from = to++) visit(Edge(*from, *to, height, width));
  }

  template <typename Visit>
  void for_each_crossing(Visit&& visit) const {
    for_each_edge([&](const Edge& edge) { edge.for_each_crossing(visit); });
  }

  int64_t crossings() const {
    int64_t count = 0;
    for_each_edge([&](const Edge& edge) { count += edge.crossed_columns(); });
    return count;
  }

  double area_of_box() const {
    Point least{double(width), double(height)}, most{0, 0};
    for (const Point* point = begin; point != end; ++point) {
      const double x = std::clamp<double>(point->x, 0, width), y = std::clamp<double>(point->y, 0, height);
      least = {std::min(least.x, x), std::min(least.y, y)};
      most = {std::max(most.x, x), std::max(most.y, y)};
    }
    return (most.x - least.x) * (most.y - least.y);
  }
};

// Draws one mask after another. The masks have pixels.
class Painter {
 public:
  Painter(int64_t height, int64_t width) : height_(height), width_(width) {}

  void start(uint8_t* mask) { std::fill_n(mask_ = mask, height_ * width_, 0); }

  void draw(const Polygon& polygon) {
    const int64_t crossings = polygon.crossings();
    if (crossings == 0) return;
    if (polygon.area_of_box() <= crossings * kPixelsSweptForACrossingSorted) {
      polygon.for_each_crossing([&](int64_t x, int64_t y) { mark(x, y); });
      return sweep();
    }
    crossings_.clear();
    polygon.for_each_crossing([&](int64_t x, int64_t y) { crossings_.push_back(x * (height_ + 1) + y); });
    std::sort(crossings_.begin(), crossings_.end());
    for (size_t i = 0; i + 1 < crossings_.size(); i += 2) runs_.push_back({crossings_[i], crossings_[i + 1]});
    if (int64_t(runs_.size()) * kPixelsSweptForACrossingSorted > height_ * width_) draw_runs();
  }

  void finish() { draw_runs(); }

 private:
  static constexpr uint8_t kPixel = 1, kMark = 2;

  void mark(int64_t x, int64_t y) {
    if (y < height_) mask_[y * width_ + x] ^= kMark;
    marked_ = {std::min(marked_.left, x), std::min(marked_.top, y), std::max(marked_.right, x + 1),
               std::max(marked_.bottom, y + 1)};
  }

  void sweep() {
    const PixelBox box = std::exchange(marked_, nothing_marked());
    if (box.empty()) return;
    const int64_t columns = box.right - box.left, bottom = std::min(box.bottom, height_);
    inside_.assign(columns, 0);
    for (int64_t y = box.top; y < bottom; ++y) sweep_row(mask_ + y * width_ + box.left, inside_.data(), columns);
  }

  static void sweep_row(uint8_t* row, uint8_t* inside, int64_t columns) {
    using Sixteen = uint8_t __attribute__((vector_size(16)));
    int64_t x = 0;
    for (; x + int64_t{sizeof(Sixteen)} <= columns; x += sizeof(Sixteen)) sweep_pixels<Sixteen>(row + x, inside + x);
    for (; x < columns; ++x) sweep_pixels<uint8_t>(row + x, inside + x);
  }

  template <typename Bytes>
  static void sweep_pixels(uint8_t* row, uint8_t* inside) {
    Bytes pixels, within;
    std::memcpy(&pixels, row, sizeof(Bytes));
    std::memcpy(&within, inside, sizeof(Bytes));
    within ^= pixels / kMark;
    pixels = (pixels & kPixel) | within;
    std::memcpy(row, &pixels, sizeof(Bytes));
    std::memcpy(inside, &within, sizeof(Bytes));
  }

  void draw_runs() {
    std::sort(runs_.begin(), runs_.end(), [](Span a, Span b) { return a.begin < b.begin; });
    for (size_t i = 0; i < runs_.size();) {
      Span merged = runs_[i];
      for (; i < runs_.size() && runs_[i].begin <= merged.end; ++i) merged.end = std::max(merged.end, runs_[i].end);
      for (int64_t place : {merged.begin, merged.end}) mark(place / (height_ + 1), place % (height_ + 1));
    }
    runs_.clear();
    sweep();
  }

  PixelBox nothing_marked() const { return {width_, height_, 0, 0}; }

  int64_t height_, width_;
  uint8_t* mask_ = nullptr;
  PixelBox marked_ = nothing_marked();
  std::vector<uint8_t> inside_;     // for each column of a sweep
  std::vector<int64_t> crossings_;  // counted down the columns, each of which has a place below its last row
  std::vector<Span> runs_;
};

const Span* checked_spans(const at::Tensor& tensor, const char* name, int64_t count, const char* things) {
  const auto* spans = static_cast<const Span*>(tensor.const_data_ptr());
  for (int64_t i = 0; i < tensor.size(0); ++i) {
    const auto [begin, end] = spans[i];
    TORCH_CHECK_VALUE(0 <= begin && begin <= end && end <= count, "decode_rle: ", name, " must be ranges within the ",
                      count, " ", things, ", got [", begin, ", ", end, "] in row ", i);
  }
  return spans;
}

at::Tensor decode_polygons(const at::Tensor& points, const at::Tensor& polygons, const at::Tensor& spans,
                           at::IntArrayRef size) {
  checks::check_decode_polygons(points, polygons, spans, std::vector<c10::SymInt>(size.begin(), size.end()));
  const int64_t count = spans.size(0), height = size[0], width = size[1];
  const at::Tensor dense_points = points.to(at::kDouble).contiguous();
  const at::Tensor dense_polygons = polygons.contiguous(), dense_spans = spans.contiguous();
  const auto* all_points = static_cast<const Point*>(dense_points.const_data_ptr());
  const Span* points_of = checked_spans(dense_polygons, "polygons", points.size(0), "points");
  const Span* polygons_of = checked_spans(dense_spans, "spans", polygons.size(0), "polygons");
  const auto polygon_at = [&](int64_t k) {
    return Polygon{all_points + points_of[k].begin, all_points + points_of[k].end, height, width};
  };

  int64_t crossings = 0;
  for (int64_t mask = 0; mask < count; ++mask) {
    for (int64_t k = polygons_of[mask].begin; k < polygons_of[mask].end; ++k) {
      const Polygon polygon = polygon_at(k);
      for (const Point* point = polygon.begin; point != polygon.end; ++point) {
        TORCH_CHECK_VALUE(std::isfinite(point->x) && std::isfinite(point->y),
                          "decode_rle: points must be finite, got (", point->x, ", ", point->y, ") in polygon ",
                          k - polygons_of[mask].begin, " of rles[", mask, "]");
      }
      crossings += polygon.crossings();
      TORCH_CHECK_VALUE(crossings <= checks::kMostCrossedColumns, "decode_rle: the edges of a call's polygons must ",
                        "cross at most ", checks::kMostCrossedColumns, " columns, got ", crossings, " up to rles[",
                        mask, "]");
    }
  }

  at::Tensor masks = empty_output({count, height, width}, at::kBool);
  if (masks.numel() == 0) return masks;
  auto* pixels = static_cast<uint8_t*>(masks.mutable_data_ptr());
  const auto draw = [&](TaskQueue& tasks) {
    Painter painter(height, width);
    for (int64_t mask; tasks.next(mask);) {
      painter.start(pixels + mask * height * width);
      for (int64_t k = polygons_of[mask].begin; k < polygons_of[mask].end; ++k) painter.draw(polygon_at(k));
      painter.finish();
    }
  };
  parallel_workers(count, draw, masks.numel() >= kFewestPixelsForThreads);
  return masks;
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, CPU, m) {
  m.impl("_decode_polygons", TORCH_FN(decode_polygons));
}

}  // namespace mylib::cpu
