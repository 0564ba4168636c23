// One pass over blocks of anchors finds each anchor's best true box, and each true box's peak. Low-quality matches need
// a second pass, which looks for the anchors at a peak only in the blocks where the first saw it.
#include "cpu/assign/simd/match_boxes.h"

#include <torch/library.h>

#include <algorithm>
#include <mutex>
#include <vector>

#include "cpu/base/parallel.h"
#include "cpu/base/scratch.h"
#include "cpu/base/tensors.h"
#include "ops/assign/checks.h"

namespace mylib::cpu {
namespace {

constexpr int64_t kBlocksPerTask = 16;
constexpr int64_t kFewestPairsForThreads = 50'000;

template <typename T>
std::vector<T> reach_of(const Box<T>* truth, int64_t count) {
  constexpr Box<T> kEverywhere{-INFINITY, -INFINITY, INFINITY, INFINITY};
  const int64_t stride = round_up(count, Matching<T>::kReachPadding);
  std::vector<T> reach(4 * stride, NAN);
  for (int64_t i = 0; i < count; ++i) {
    const Box<T>& box = has_finite_area(truth[i]) ? truth[i] : kEverywhere;
    reach[i] = box.x1, reach[stride + i] = box.y1, reach[2 * stride + i] = box.x2, reach[3 * stride + i] = box.y2;
  }
  return reach;
}

template <typename Kernels, typename T>
void match(const Matching<T>& matching, bool allow_low_quality) {
  const int64_t blocks = ceil_div(matching.anchor_count, kAnchorsPerBlock), tasks = ceil_div(blocks, kBlocksPerTask);
  const bool threaded = matching.truth_count >= kFewestPairsForThreads / matching.anchor_count;
  const auto for_blocks = [&](int64_t task, auto visit) {
    for (int64_t block = task * kBlocksPerTask; block < std::min(blocks, (task + 1) * kBlocksPerTask); ++block) {
      visit(block);
    }
  };
  if (!allow_low_quality) {
    const auto both_steps = [&](int64_t block) {
      Kernels::find_best(matching, block, nullptr);
      Kernels::apply_thresholds(matching, block, nullptr);
    };
    return parallel_tasks(tasks, [&](int64_t task) { for_blocks(task, both_steps); }, threaded);
  }

  std::vector<Peak<T>> peaks(matching.truth_count);
  std::mutex merging;
  const auto find_peaks = [&](TaskQueue& queue) {
    std::vector<Peak<T>> own(matching.truth_count);
    for (int64_t task; queue.next(task);) {
      for_blocks(task, [&](int64_t block) { Kernels::find_best(matching, block, own.data()); });
    }
    const std::lock_guard lock(merging);
    for (size_t i = 0; i < own.size(); ++i) peaks[i].include(own[i]);
  };
  parallel_workers(tasks, find_peaks, threaded);
  const auto second_pass = [&](int64_t block) { Kernels::apply_thresholds(matching, block, peaks.data()); };
  parallel_tasks(tasks, [&](int64_t task) { for_blocks(task, second_pass); }, threaded);
}

std::tuple<at::Tensor, at::Tensor> match_boxes(const at::Tensor& truth, const at::Tensor& anchors,
                                               double high_threshold, double low_threshold, bool allow_low_quality) {
  const at::ScalarType dtype = checks::check_match_boxes(truth, anchors, high_threshold, low_threshold);
  const int64_t truth_count = truth.size(0), anchor_count = anchors.size(0);
  TORCH_CHECK_VALUE(truth_count <= INT32_MAX, "match_boxes: truth must have under 2^31 rows, got ", truth_count);
  const at::Tensor matches = empty_output({anchor_count}, at::kLong), ious = empty_output({anchor_count}, dtype);
  if (truth_count == 0 || anchor_count == 0) return {matches.fill_(kBackground), ious.zero_()};

  const at::Tensor truth_rows = truth.to(dtype).contiguous(), anchor_rows = anchors.to(dtype).contiguous();
  with_compute_type(dtype, [&](auto zero) {
    using T = decltype(zero);
    const auto boxes_in = [](const at::Tensor& rows) { return static_cast<const Box<T>*>(rows.const_data_ptr()); };
    const std::vector<T> reach = reach_of(boxes_in(truth_rows), truth_count);
    const Scratch<Box<T>> envelopes(ceil_div(anchor_count, kAnchorsPerBlock));
    Matching<T> matching{};
    matching.truth = boxes_in(truth_rows), matching.truth_count = truth_count, matching.reach = reach.data();
    matching.anchors = boxes_in(anchor_rows), matching.anchor_count = anchor_count;
    matching.envelopes = envelopes.data();
    matching.high_threshold = static_cast<T>(high_threshold), matching.low_threshold = static_cast<T>(low_threshold);
    matching.matches = matches.mutable_data_ptr<int64_t>(), matching.ious = ious.mutable_data_ptr<T>();
    with_isa([&](auto isa) { match<MatchKernels<isa(), T>>(matching, allow_low_quality); });
  });
  return {matches, ious};
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, CPU, m) {
  m.impl("match_boxes", TORCH_FN(match_boxes));
}

}  // namespace mylib::cpu
