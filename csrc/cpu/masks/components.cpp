// connected_components works on runs of set pixels along the rows, never on single pixels.
//
// Threads share out bands of rows. A band's bits give its runs in order. Each is joined to the runs that it touches in
// the row above, in a forest whose roots are always the earliest of their tree. One pass in order then numbers the
// roots, which is the order of their first pixels. That gives the band's pieces. The pieces of a mask are joined in the
// same way where its bands meet. Last, each band of the results is painted from its runs, and so written once.
#include <torch/library.h>

#include <algorithm>
#include <vector>

#include "common/host_device.h"
#include "cpu/base/parallel.h"
#include "cpu/base/tensors.h"
#include "cpu/masks/bits.h"
#include "ops/masks/binary_checks.h"

namespace mylib::cpu {
namespace {

constexpr int64_t kPixelsPerBand = 1 << 17;
constexpr int64_t kFewestBandRows = 16;  // one thread joins a mask's bands, so seams must be rare
constexpr int64_t kFewestPixelsForThreads = 1 << 15;

// Items numbered from 0, each of which keeps the number of its parent in `Link`. No parent is later than its child.
template <typename Item, int32_t Item::* Link>
struct Forest {
  Item* items;

  int32_t root_of(int32_t item) const {
    while (items[item].*Link != item) item = items[item].*Link = items[items[item].*Link].*Link;
    return item;
  }

  void join(int32_t a, int32_t b) const {
    a = root_of(a), b = root_of(b);
    items[std::max(a, b)].*Link = std::min(a, b);
  }

  // Replaces each link by the number of its tree, from 0 in the order of the roots, and returns how many they are.
  int32_t number_trees(int32_t count) const {
    int32_t trees = 0;
    for (int32_t item = 0; item < count; ++item) {
      int32_t& link = items[item].*Link;
      link = link == item ? trees++ : items[link].*Link;
    }
    return trees;
  }
};

struct Band {
  std::vector<PixelRun> runs;
  std::vector<Component> pieces;
};

// Appends the runs of a row whose first pixel has the number `origin`, each as a tree of its own.
void append_runs(const uint64_t* row, const PixelBox& box, int64_t origin, std::vector<PixelRun>& runs) {
  uint64_t inside = 0;  // whether the pixel before the word is set
  for (int64_t word = box.first_word(); word < box.end_word(); ++word) {
    const uint64_t bits = row[word], before = bits << 1 | inside;
    if (bits == before) continue;
    const auto lowest = [&](uint64_t marks) {
      return static_cast<int32_t>(origin + word * kWordPixels + __builtin_ctzll(marks));
    };
    size_t open = runs.size() - inside;
    for (uint64_t starts = bits & ~before; starts; starts &= starts - 1) {
      runs.push_back({lowest(starts), 0, static_cast<int32_t>(runs.size())});
    }
    for (uint64_t ends = before & ~bits; ends; ends &= ends - 1) runs[open++].end = lowest(ends);
    inside = bits >> (kWordPixels - 1);
  }
  if (inside) runs.back().end = static_cast<int32_t>(origin + box.right);
}

struct RowOfRuns {
  const PixelRun *begin, *end;
  int64_t origin;  // the number of its first pixel
};

// Calls `visit(upper, lower)` for the runs of two adjacent rows that touch. `reach` is 1 if a corner is enough.
template <typename Visit>
void for_each_contact(RowOfRuns above, RowOfRuns below, int64_t reach, Visit&& visit) {
  const int64_t shift = below.origin - above.origin;
  for (const PixelRun* run = below.begin; run != below.end; ++run) {
    const int64_t left = run->start - shift - reach, right = run->end - shift + reach;
    while (above.begin != above.end && above.begin->end <= left) ++above.begin;
    for (const PixelRun* other = above.begin; other != above.end && other->start < right; ++other) visit(other, run);
  }
}

Band find_pieces(const BitPlane& plane, const PixelBox& box, int64_t width, int64_t reach) {
  using RunForest = Forest<PixelRun, &PixelRun::piece>;
  std::vector<PixelRun> runs;
  runs.reserve(2 * box.height());
  size_t above = 0;
  for (int64_t y = box.top; y < box.bottom; ++y) {
    const size_t first = runs.size();
    append_runs(plane.row(y), box, y * width, runs);
    PixelRun* all = runs.data();
    for_each_contact({all + above, all + first, (y - 1) * width}, {all + first, all + runs.size(), y * width}, reach,
                     [&](auto* upper, auto* lower) { RunForest{all}.join(upper - all, lower - all); });
    above = first;
  }
  std::vector<Component> pieces(RunForest{runs.data()}.number_trees(runs.size()));
  for (const PixelRun& run : runs) pieces[run.piece].area += run.end - run.start;
  return {std::move(runs), std::move(pieces)};
}

RowOfRuns row_of(const Band& band, int64_t y, int64_t width) {
  const auto first_from = [&](int64_t pixel) {
    const PixelRun* all = band.runs.data();
    return std::partition_point(all, all + band.runs.size(), [&](const PixelRun& run) { return run.start < pixel; });
  };
  return {first_from(y * width), first_from((y + 1) * width), y * width};
}

// Gives each piece of a mask's bands the label and the area of its whole component.
void join_bands(Band* bands, size_t count, int64_t band_rows, int64_t width, int64_t reach) {
  std::vector<int32_t> starts(count + 1);
  for (size_t i = 0; i < count; ++i) starts[i + 1] = starts[i] + bands[i].pieces.size();
  std::vector<Component> all(starts.back());
  for (int32_t piece = 0; piece < starts.back(); ++piece) all[piece].label = piece;
  const Forest<Component, &Component::label> forest{all.data()};
  for (size_t i = 1; i < count; ++i) {
    for_each_contact(
        row_of(bands[i - 1], band_rows - 1, width), row_of(bands[i], 0, width), reach,
        [&](auto* upper, auto* lower) { forest.join(starts[i - 1] + upper->piece, starts[i] + lower->piece); });
  }

  std::vector<int32_t> areas(forest.number_trees(starts.back()));
  const auto for_each_piece = [&](auto visit) {
    const Component* joined = all.data();
    for (size_t i = 0; i < count; ++i) {
      for (Component& piece : bands[i].pieces) visit(piece, joined++->label);
    }
  };
  for_each_piece([&](Component& piece, int32_t tree) { areas[tree] += piece.area; });
  for_each_piece([&](Component& piece, int32_t tree) { piece = {tree + 1, areas[tree]}; });
}

std::tuple<at::Tensor, at::Tensor> connected_components(const at::Tensor& masks, int64_t connectivity) {
  checks::check_connected_components(masks, connectivity);
  at::Tensor labels = empty_output(masks.sizes(), at::kInt), areas = empty_output(masks.sizes(), at::kInt);
  if (masks.numel() == 0) return {labels, areas};

  const MaskStack stack(masks);
  const int64_t height = stack.height(), width = stack.width(), reach = connectivity == 8;
  const int64_t band_rows = std::min(height, std::max(kFewestBandRows, kPixelsPerBand / width));
  const int64_t per_mask = ceil_div(height, band_rows);
  const bool threaded = masks.numel() >= kFewestPixelsForThreads;
  const auto top_of = [&](int64_t band) { return band % per_mask * band_rows; };
  const auto bottom_of = [&](int64_t band) { return std::min(top_of(band) + band_rows, height); };
  std::vector<Band> bands(stack.count() * per_mask);

  const auto find = [&](TaskQueue& tasks) {
    BitPlane plane(band_rows, width);
    for (int64_t band; tasks.next(band);) {
      const PixelBox box = plane.pack(stack.rows(band / per_mask, top_of(band), bottom_of(band)));
      bands[band] = find_pieces(plane, box, width, reach);
    }
  };
  parallel_workers(bands.size(), find, threaded);

  const auto join = [&](int64_t mask) { join_bands(&bands[mask * per_mask], per_mask, band_rows, width, reach); };
  parallel_tasks(stack.count(), join, threaded);

  int32_t *all_labels = labels.mutable_data_ptr<int32_t>(), *all_areas = areas.mutable_data_ptr<int32_t>();
  const auto paint = [&](int64_t band) {
    const Band found = std::move(bands[band]);
    const int64_t start = (band / per_mask * height + top_of(band)) * width;
    with_isa([&](auto isa) {
      BitKernels<isa()>::paint(found.runs.data(), found.runs.size(), found.pieces.data(),
                               (bottom_of(band) - top_of(band)) * width, all_labels + start, all_areas + start);
    });
  };
  parallel_tasks(bands.size(), paint, threaded);
  return {labels, areas};
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, CPU, m) {
  m.impl("connected_components", TORCH_FN(connected_components));
}

}  // namespace mylib::cpu
