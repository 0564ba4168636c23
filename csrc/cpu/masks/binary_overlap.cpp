// masks_to_boxes, mask_iou and mask_nms.
//
// Packing a mask into bits also finds the box around it, which is all that masks_to_boxes needs. The other two keep
// the words within that box, in upright strips one word wide. Two masks are compared only where their boxes meet: there
// each strip is one run of words in both, and the shared pixels are a count of bits. mask_iou compares tiny masks
// whole.
//
// mask_nms goes through each class from the best score down, and compares a mask with the kept ones only. It skips the
// count where the areas and the boxes already hold the overlap under the threshold.
#include <torch/library.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "common/mask_overlap.h"
#include "cpu/base/parallel.h"
#include "cpu/base/tensors.h"
#include "cpu/masks/bits.h"
#include "cpu/nms/engine.h"
#include "ops/masks/binary_checks.h"
#include "ops/nms/arguments.h"

namespace mylib::cpu {
namespace {

constexpr int64_t kPixelsPerBand = 1 << 20;
constexpr int64_t kShortestRow = 48;
constexpr int64_t kTileRows = 8, kTileColumns = 16;  // of the matrix of overlaps
constexpr int64_t kMostTinyPixels = 512, kTinyPairsPerTask = 2048;
constexpr int64_t kCandidatesPerRound = 32;
constexpr int64_t kFewestPairsForThreads = 1024;

PixelBox around(const PixelBox& a, const PixelBox& b) {
  if (a.empty() || b.empty()) return a.empty() ? b : a;
  return {std::min(a.left, b.left), std::min(a.top, b.top), std::max(a.right, b.right), std::max(a.bottom, b.bottom)};
}

PixelBox common_part(const PixelBox& a, const PixelBox& b) {
  return {std::max(a.left, b.left), std::max(a.top, b.top), std::min(a.right, b.right), std::min(a.bottom, b.bottom)};
}

at::Tensor masks_to_boxes(const at::Tensor& masks) {
  checks::check_masks_to_boxes(masks);
  at::Tensor boxes = empty_output({masks.size(0), 4}, at::kFloat);
  if (masks.numel() == 0) return boxes.zero_();

  const bool transposed = is_stored_by_columns(masks);
  const MaskStack stack(transposed ? masks.mT() : masks);
  const int64_t band_rows = std::min(stack.height(), ceil_div(kPixelsPerBand, stack.width()));
  const int64_t bands = ceil_div(stack.height(), band_rows);
  std::vector<PixelBox> found(stack.count() * bands);
  const auto find_boxes = [&](TaskQueue& tasks) {
    BitPlane plane(band_rows, stack.width());
    for (int64_t task; tasks.next(task);) {
      const int64_t top = task % bands * band_rows;
      const PixelBox box = plane.pack(stack.rows(task / bands, top, std::min(top + band_rows, stack.height())));
      found[task] = {box.left, top + box.top, box.right, top + box.bottom};
    }
  };
  parallel_workers(found.size(), find_boxes, stack.is_worth_threads());

  float* corner = boxes.mutable_data_ptr<float>();
  for (int64_t mask = 0; mask < stack.count(); ++mask) {
    PixelBox box;
    for (int64_t band = 0; band < bands; ++band) box = around(box, found[mask * bands + band]);
    if (transposed) box = {box.top, box.left, box.bottom, box.right};
    for (const int64_t value : {box.left, box.top, box.right - 1, box.bottom - 1}) *corner++ = box.empty() ? 0 : value;
  }
  return boxes;
}

struct PackedMask {
  PixelBox box;
  int64_t area = 0;
  std::vector<uint64_t> strips;

  // The word at the top left of a part of `box`.
  const uint64_t* start_of(const PixelBox& part) const {
    return strips.data() + (part.first_word() - box.first_word()) * box.height() + (part.top - box.top);
  }
};

// `part` lies within both boxes, and is not empty.
int64_t shared_pixels(const PackedMask& a, const PackedMask& b, const PixelBox& part) {
  int64_t length = part.height(), strips = part.end_word() - part.first_word();
  if (a.box.height() == length && b.box.height() == length) length *= std::exchange(strips, 1);  // they follow on
  return with_isa([&](auto isa) {
    return BitKernels<isa()>::count_shared(a.start_of(part), a.box.height(), b.start_of(part), b.box.height(), length,
                                           strips);
  });
}

std::vector<PackedMask> packed(const at::Tensor& masks, bool transposed) {
  // Overlaps do not depend on the pixels' places, so rows that would leave their words half empty are joined.
  const bool short_rows = masks.size(transposed ? 1 : 2) < kShortestRow;
  const MaskStack stack(short_rows ? in_one_row(masks, transposed) : transposed ? masks.mT() : masks);
  std::vector<PackedMask> all(stack.count());
  const auto pack = [&](TaskQueue& tasks) {
    BitPlane plane(stack.height(), stack.width());
    for (int64_t index; tasks.next(index);) {
      PackedMask& mask = all[index];
      const PixelBox box = mask.box = plane.pack(stack[index]);
      if (box.empty()) continue;
      mask.strips.resize((box.end_word() - box.first_word()) * box.height());
      uint64_t* target = mask.strips.data();
      for (int64_t word = box.first_word(); word < box.end_word(); ++word) {
        for (int64_t y = box.top; y < box.bottom; ++y) *target++ = plane.row(y)[word];
      }
      mask.area = shared_pixels(mask, mask, box);
    }
  };
  parallel_workers(stack.count(), pack, stack.is_worth_threads());
  return all;
}

// Masks of a few words each, for which a box would save less than it costs.
struct TinyMasks {
  int64_t words;
  std::vector<uint64_t> bits;
  std::vector<int32_t> areas;

  explicit TinyMasks(const at::Tensor& masks)
      : words(words_for(masks.size(1) * masks.size(2))), bits(masks.size(0) * words), areas(masks.size(0)) {
    const MaskStack stack(in_one_row(masks, /*by_columns=*/false));
    BitPlane plane(1, stack.width());
    for (int64_t mask = 0; mask < stack.count(); ++mask) {
      if (plane.pack(stack[mask]).empty()) continue;
      std::copy_n(plane.row(0), words, &bits[mask * words]);
      count_shared(&bits[mask * words], mask, 1, &areas[mask]);
    }
  }

  void count_shared(const uint64_t* mask, int64_t first, int64_t count, int32_t* shared) const {
    with_isa([&](auto isa) {
      BitKernels<isa()>::count_shared_with_each(mask, bits.data() + first * words, words, count, shared);
    });
  }
};

void compare_tiny_masks(const TinyMasks& first, const TinyMasks& second, OverlapMode mode, float* overlaps) {
  const int64_t rows = first.areas.size(), columns = second.areas.size(),
                per_task = ceil_div(kTinyPairsPerTask, columns);
  parallel_workers(ceil_div(rows, per_task), [&](TaskQueue& tasks) {
    const Scratch<int32_t> shared(columns);
    for (int64_t task; tasks.next(task);) {
      for (int64_t i = task * per_task; i < std::min((task + 1) * per_task, rows); ++i) {
        second.count_shared(first.bits.data() + i * first.words, 0, columns, shared.data());
        for (int64_t j = 0; j < columns; ++j) {
          overlaps[i * columns + j] = mask_overlap(shared[j], first.areas[i], second.areas[j], mode);
        }
      }
    }
  });
}

at::Tensor mask_iou(const at::Tensor& masks1, const at::Tensor& masks2, std::string_view mode_name) {
  const OverlapMode mode = checks::check_mask_iou(masks1, masks2, mode_name);
  const int64_t rows = masks1.size(0), columns = masks2.size(0);
  at::Tensor result = empty_output({rows, columns}, at::kFloat);
  if (result.numel() == 0) return result;
  if (masks1.size(1) * masks1.size(2) <= kMostTinyPixels) {
    compare_tiny_masks(TinyMasks(masks1), TinyMasks(masks2), mode, result.mutable_data_ptr<float>());
    return result;
  }

  const bool same = masks1.is_same(masks2), transposed = is_stored_by_columns(rows >= columns ? masks1 : masks2);
  const std::vector<PackedMask> first = packed(masks1, transposed),
                                other = same ? std::vector<PackedMask>() : packed(masks2, transposed);
  const std::vector<PackedMask>& second = same ? first : other;
  float* overlaps = result.mutable_data_ptr<float>();
  const int64_t tiles_across = ceil_div(columns, kTileColumns);
  const auto compare_tile = [&](int64_t tile) {
    const int64_t top = tile / tiles_across * kTileRows, left = tile % tiles_across * kTileColumns;
    for (int64_t j = left; j < std::min(left + kTileColumns, columns); ++j) {
      for (int64_t i = top; i < std::min(top + kTileRows, rows); ++i) {
        const PackedMask &a = first[i], &b = second[j];
        const PixelBox part = common_part(a.box, b.box);
        overlaps[i * columns + j] = part.empty() ? 0 : mask_overlap(shared_pixels(a, b, part), a.area, b.area, mode);
      }
    }
  };
  parallel_tasks(ceil_div(rows, kTileRows) * tiles_across, compare_tile);
  return result;
}

struct MaskSuppression {
  OverlapMode mode;
  double threshold;

  bool suppresses(const PackedMask& kept, const PackedMask& candidate) const {
    const PixelBox part = common_part(kept.box, candidate.box);
    if (part.empty()) return 0 > threshold;
    const int64_t most_shared = std::min({kept.area, candidate.area, (part.right - part.left) * part.height()});
    return mask_overlap(most_shared, kept.area, candidate.area, mode) > threshold &&
           mask_overlap(shared_pixels(kept, candidate, part), kept.area, candidate.area, mode) > threshold;
  }
};

// Sets `keep[rank]` for the `ranks` of one class. In each round, threads first compare a few candidates with the masks
// that were kept before it; those that are left are then compared with each other, in order.
void select_masks(const uint32_t* ranks, int64_t count, c10::function_ref<const PackedMask&(uint32_t)> mask_at,
                  const MaskSuppression& rule, bool* keep) {
  std::vector<const PackedMask*> kept;
  const auto survives = [&](uint32_t rank, int64_t first_kept) {
    const PackedMask& candidate = mask_at(rank);
    return std::none_of(kept.begin() + first_kept, kept.end(),
                        [&](const PackedMask* better) { return rule.suppresses(*better, candidate); });
  };
  for (int64_t start = 0; start < count; start += kCandidatesPerRound) {
    const int64_t size = std::min(kCandidatesPerRound, count - start), kept_before = kept.size();
    const uint32_t* round = ranks + start;
    parallel_tasks(
        size, [&](int64_t i) { keep[round[i]] = survives(round[i], 0); }, size * kept_before >= kFewestPairsForThreads);
    for (int64_t i = 0; i < size; ++i) {
      keep[round[i]] = keep[round[i]] && survives(round[i], kept_before);
      if (keep[round[i]]) kept.push_back(&mask_at(round[i]));
    }
  }
}

at::Tensor mask_nms(const at::Tensor& masks, const at::Tensor& scores, double iou_threshold,
                    const std::optional<at::Tensor>& idxs, std::string_view mode_name) {
  const MaskSuppression rule{checks::check_mask_nms(masks, scores, idxs, mode_name), iou_threshold};
  const int64_t count = masks.size(0);
  const at::Tensor labels = class_labels(idxs);
  const Scratch<Scored> ranked = keyed_scores(scores);
  sort_by_key(ranked.data(), count);
  const Groups classes = group_by_label(ranked.data(), count, labels_or_null(labels));

  const std::vector<PackedMask> all = packed(masks, is_stored_by_columns(masks));
  const auto mask_at = [&](uint32_t rank) -> const PackedMask& { return all[ranked[rank].index]; };
  const Scratch<bool> keep(count);
  const auto select_class = [&](int64_t index) {
    const int64_t start = classes.bounds[index];
    select_masks(classes.order.data() + start, classes.bounds[index + 1] - start, mask_at, rule, keep.data());
  };
  parallel_tasks(classes.size(), select_class, classes.size() >= thread_count());

  at::Tensor indices = empty_output({std::count(keep.data(), keep.data() + count, true)}, at::kLong);
  int64_t* next = indices.mutable_data_ptr<int64_t>();
  for (int64_t rank = 0; rank < count; ++rank) {
    if (keep[rank]) *next++ = ranked[rank].index;
  }
  return indices;
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, CPU, m) {
  m.impl("masks_to_boxes", TORCH_FN(masks_to_boxes));
  m.impl("mask_iou", TORCH_FN(mask_iou));
  m.impl("mask_nms", TORCH_FN(mask_nms));
}

}  // namespace mylib::cpu
