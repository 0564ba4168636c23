// reduce_min and reduce_max rank a value's bits as an integer key (common/reduce.h), so one kernel for each width
// serves every dtype and both directions. plan.h cuts the tensor into blocks, and simd/ runs them. The backward counts
// the ties of each result, and then gives each an equal share of its gradient.
#include "ops/reduce/checks.h"

#include <ATen/OpMathType.h>
#include <c10/util/bit_cast.h>
#include <torch/library.h>

#include <algorithm>
#include <functional>

#include "cpu/base/scratch.h"
#include "cpu/base/tensors.h"
#include "cpu/reduce/plan.h"
#include "cpu/reduce/simd/reduce.h"

namespace mylib::cpu {
namespace {

using Tile = ReducePlan::Tile;
constexpr int64_t kMaxLanes = ReducePlan::kMaxLanes;
constexpr int64_t kLongRunBytes = 2048, kFewestRunsToCombine = 4;

// Combines `count` rows, `stride` apart, into `total`, which may be the first of them.
template <typename T, typename Combine>
void combine_rows(const T* rows, int64_t count, int64_t stride, int64_t lanes, T* total, Combine combine) {
  if (total != rows) std::copy_n(rows, lanes, total);
  for (int64_t row = 1; row < count; ++row) std::transform(total, total + lanes, rows + row * stride, total, combine);
}

template <typename T>
void repeat_row(T* row, int64_t lanes, int64_t copies) {
  for (int64_t copy = 1; copy < copies; ++copy) std::copy_n(row, lanes, row + copy * lanes);
}

// A total for each lane of a tile, over all reduced positions. `scan(tile, task, totals)` gives that of one part.
template <typename T, typename Combine>
class LaneTotals {
 public:
  using Scan = c10::function_ref<void(const Tile&, int64_t, T*)>;

  LaneTotals(const ReducePlan& plan, Scan scan) : plan_(plan), scan_(scan) {
    if (plan.parts() == 1) return;
    partial_ = Scratch<T>(plan.tile_count() * plan.parts() * plan.tile_size());
    plan.for_each_task(plan.parts(), [&](const Tile& tile, int64_t task) {
      alignas(64) T totals[kMaxLanes];
      scan_part(tile, task, totals);
      std::copy_n(totals, tile.lanes.size, &partial_[task * plan.tile_size()]);
    });
  }

  // A tile of one part is scanned only now, so that it is still in cache for what follows.
  void get(const Tile& tile, int64_t tile_number, T* totals) const {
    if (plan_.parts() == 1) return scan_part(tile, tile_number, totals);
    const T* rows = &partial_[tile_number * plan_.parts() * plan_.tile_size()];
    combine_rows(rows, plan_.parts(), plan_.tile_size(), tile.lanes.size, totals, Combine());
  }

 private:
  void scan_part(const Tile& tile, int64_t task, T* totals) const {
    scan_(tile, task, totals);
    combine_rows(totals, plan_.copies(), tile.lanes.size, tile.lanes.size, totals, Combine());
  }

  const ReducePlan& plan_;
  Scan scan_;
  Scratch<T> partial_;
};

struct Larger {
  template <typename Key>
  Key operator()(Key a, Key b) const {
    return std::max(a, b);
  }
};

template <typename Key>
void find_extremes(const ReducePlan& plan, Ranking<Key> ranking, const Key* input, Key* result) {
  const auto try_one_pass = with_isa([](auto isa) { return &ReduceKernels<isa(), Key>::try_one_pass; });
  const auto fold = with_isa([](auto isa) { return &ReduceKernels<isa(), Key>::fold; });
  const auto store = with_isa([](auto isa) { return &ReduceKernels<isa(), Key>::store; });
  const auto scan = [&](const Tile& tile, int64_t task, Key* best) {
    // Whole vectors of a known length are what the compiler vectorises here.
    for (int64_t lane = 0; lane < tile.lanes.size * plan.copies(); lane += 16) {
      std::fill_n(best + lane, 16, Ranking<Key>::kLowest);
    }
    plan.for_each_block(tile, task, [&](const ReduceBlock& block, const ReduceOffsets& start) {
      fold(ranking, block, input + start.input, best);
    });
  };
  const LaneTotals<Key, Larger> extremes(plan, scan);
  plan.for_each_task(1, [&](const Tile& tile, int64_t tile_number) {
    const ReduceAxis* run = plan.only_run();
    if (run && try_one_pass(ranking, {tile.lanes, *run}, input + tile.start.input, result + tile.start.result)) return;
    alignas(64) Key best[kMaxLanes];
    extremes.get(tile, tile_number, best);
    store(ranking, tile.lanes, best, result + tile.start.result);
  });
}

template <typename T, typename Key>
struct GradientData {
  const T* grad;
  const Key *input, *result;
  Key* grad_input;
};

template <typename T, typename Key>
void split_among_ties(const ReducePlan& plan, Ranking<Key> ranking, GradientData<T, Key> data) {
  const auto count = with_isa([](auto isa) { return &ReduceGradientKernels<isa(), Key>::count; });
  const auto spread = with_isa([](auto isa) { return &ReduceGradientKernels<isa(), Key>::spread; });
  const auto find_cutoffs = [&](const Tile& tile, Key* cutoff) {
    for (int64_t lane = 0; lane < tile.lanes.size; ++lane) {
      cutoff[lane] = ranking.cutoff(data.result[tile.start.result + lane * tile.lanes.stride.result]);
    }
    repeat_row(cutoff, tile.lanes.size, plan.copies());
  };
  const auto scan = [&](const Tile& tile, int64_t task, int64_t* ties) {
    alignas(64) Key cutoff[kMaxLanes];
    find_cutoffs(tile, cutoff);
    std::fill_n(ties, tile.lanes.size * plan.copies(), 0);
    plan.for_each_block(tile, task, [&](const ReduceBlock& block, const ReduceOffsets& start) {
      count(ranking, block, data.input + start.input, cutoff, ties);
    });
  };
  const LaneTotals<int64_t, std::plus<>> tie_counts(plan, scan);
  plan.for_each_task(plan.parts(), [&](const Tile& tile, int64_t task) {
    alignas(64) int64_t ties[kMaxLanes];
    alignas(64) Key cutoff[kMaxLanes], share[kMaxLanes];
    tie_counts.get(tile, task / plan.parts(), ties);
    find_cutoffs(tile, cutoff);
    for (int64_t lane = 0; lane < tile.lanes.size; ++lane) {
      const at::opmath_type<T> grad = data.grad[tile.start.grad + lane * tile.lanes.stride.grad];
      share[lane] = c10::bit_cast<Key>(static_cast<T>(grad / std::max<int64_t>(ties[lane], 1)));
    }
    repeat_row(share, tile.lanes.size, plan.copies());
    plan.for_each_block(tile, task, [&](const ReduceBlock& block, const ReduceOffsets& start) {
      spread(ranking, block, data.input + start.input, cutoff, share, data.grad_input + start.grad_input);
    });
  });
}

// Each run along the innermost axis ends in a slow step across a vector. If the runs of a result are short and many, it
// pays to combine them lane by lane first. This gives the dimensions to reduce in that step, or none.
c10::DimVector dimensions_between_runs(const checks::Reduction& reduction, const at::Tensor& input) {
  int64_t least_kept_stride = INT64_MAX, run = 1, runs = 1;
  for (int64_t dim = 0; dim < input.dim(); ++dim) {
    if (!reduction.reduces(dim) && input.size(dim) > 1)
      least_kept_stride = std::min(least_kept_stride, input.stride(dim));
  }
  c10::DimVector outer;
  for (int64_t dim = 0; dim < input.dim(); ++dim) {
    if (!reduction.reduces(dim) || input.stride(dim) == 0) continue;
    const bool is_outer = input.stride(dim) > least_kept_stride;
    if (is_outer) outer.push_back(dim);
    (is_outer ? runs : run) *= input.size(dim);
  }
  const bool pays = run > 1 && run * input.element_size() < kLongRunBytes && runs >= kFewestRunsToCombine;
  return pays && input.is_contiguous() ? outer : c10::DimVector();
}

template <bool kLargest>
at::Tensor reduce(const at::Tensor& input, at::OptionalIntArrayRef dim, bool keepdim) {
  const checks::Reduction reduction(input, dim, keepdim, kLargest);
  if (const c10::DimVector outer = dimensions_between_runs(reduction, input); !outer.empty()) {
    return reduce<kLargest>(reduce<kLargest>(input, at::IntArrayRef(outer), /*keepdim=*/true), dim, keepdim);
  }
  const c10::SymDimVector sizes = reduction.result_sizes();
  at::Tensor result = empty_output(C10_AS_INTARRAYREF_SLOW(sizes), input.scalar_type());
  if (result.numel() == 0) return result;
  const ReducePlan plan(reduction.layout(result), input.element_size(), /*backward=*/false);
  reduction.with_ranking([&](auto ranking) {
    using Key = decltype(ranking.flip);
    find_extremes(plan, ranking, static_cast<const Key*>(input.const_data_ptr()),
                  static_cast<Key*>(result.mutable_data_ptr()));
  });
  return result;
}

at::Tensor reduce_backward(const at::Tensor& grad, const at::Tensor& input, const at::Tensor& result,
                           at::OptionalIntArrayRef dim, bool keepdim, bool largest) {
  const checks::Reduction reduction(input, dim, keepdim, largest);
  at::Tensor grad_input = reduction.empty_grad_input(grad, result);
  if (grad_input.numel() == 0) return grad_input;
  advise_huge_pages(grad_input.mutable_data_ptr(), grad_input.nbytes());
  const ReducePlan plan(reduction.layout(result, grad, grad_input), input.element_size(), /*backward=*/true);
  reduction.with_floating_ranking([&](auto ranking, auto element) {
    using T = decltype(element);
    using Key = decltype(ranking.flip);
    split_among_ties<T, Key>(
        plan, ranking,
        {grad.const_data_ptr<T>(), static_cast<const Key*>(input.const_data_ptr()),
         static_cast<const Key*>(result.const_data_ptr()), static_cast<Key*>(grad_input.mutable_data_ptr())});
  });
  return grad_input;
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, CPU, m) {
  m.impl("reduce_min", TORCH_FN(reduce<false>));
  m.impl("reduce_max", TORCH_FN(reduce<true>));
  m.impl("_reduce_backward", TORCH_FN(reduce_backward));
}

}  // namespace mylib::cpu
