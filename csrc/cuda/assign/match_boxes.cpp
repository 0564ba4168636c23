#include "cuda/assign/match_boxes.h"

#include <torch/library.h>

#include <algorithm>

#include "cuda/base/host.h"
#include "ops/assign/checks.h"

namespace mylib::cuda {
namespace {

constexpr int64_t kFewestAnchorsPerPart = 2048, kMostParts = 64;

std::tuple<at::Tensor, at::Tensor> match_boxes(const at::Tensor& truth, const at::Tensor& anchors,
                                               double high_threshold, double low_threshold, bool allow_low_quality) {
  const at::ScalarType dtype = checks::check_match_boxes(truth, anchors, high_threshold, low_threshold);
  const DeviceGuard guard(anchors);
  const int64_t truth_count = truth.size(0), anchor_count = anchors.size(0);
  const at::Tensor matches = anchors.new_empty({anchor_count}, at::kLong),
                   ious = anchors.new_empty({anchor_count}, dtype);
  if (truth_count == 0 || anchor_count == 0) return {matches.fill_(kBackground), ious.zero_()};

  const at::Tensor truth_rows = truth.to(dtype).contiguous(), anchor_rows = anchors.to(dtype).contiguous();
  const auto run = [&](auto zero) {
    using T = decltype(zero);
    const BoxSets<T> boxes{static_cast<const Box<T>*>(truth_rows.const_data_ptr()),
                           static_cast<const Box<T>*>(anchor_rows.const_data_ptr()), truth_count, anchor_count};
    at::Tensor peaks;
    if (allow_low_quality) {
      const int64_t parts = std::min(ceil_div(anchor_count, kFewestAnchorsPerPart), kMostParts);
      peaks = ious.new_empty({truth_count, parts});
      launch_peaks(guard.stream(), boxes, parts, peaks.mutable_data_ptr<T>());
      peaks = peaks.amax(1);
    }
    launch_matches(guard.stream(), boxes, allow_low_quality ? peaks.const_data_ptr<T>() : nullptr,
                   static_cast<T>(high_threshold), static_cast<T>(low_threshold), matches.mutable_data_ptr<int64_t>(),
                   ious.mutable_data_ptr<T>());
  };
  dtype == at::kDouble ? run(double{}) : run(float{});
  return {matches, ious};
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, CUDA, m) {
  m.impl("match_boxes", TORCH_FN(match_boxes));
}

}  // namespace mylib::cuda
