#pragma once

#include <algorithm>
#include <numeric>

#include "cpu/base/pages.h"
#include "cpu/base/tensors.h"
#include "cpu/masks/route_plan.h"
#include "cpu/masks/simd/mask_loss.h"

namespace mylib::cpu {

// The arguments as kernels read them, and the masks that meet each band of the prototypes.
template <typename T>
class LossPlan {
  using Tensor = at::Tensor;
  static constexpr double kLeastThreadedProducts = 1 << 17;
  static constexpr at::ScalarType kType = c10::CppTypeToScalarType<T>::value;

 public:
  LossPlan(const Tensor& prototypes, const Tensor& coefficients, const Tensor& targets, std::vector<Window> windows,
           SharedTargets shared = {})
      : prototypes_(readable(prototypes)),
        coefficients_(coefficients.to(kType).contiguous()),
        targets_(readable_targets(targets)),
        shared_(shared),
        windows_(std::move(windows)),
        first_member_((prototypes.size(1) + kLossBandRows - 1) / kLossBandRows + 1) {
    for_each_member([&](int64_t, int64_t band) { ++first_member_[band + 1]; });
    most_members_ = *std::max_element(first_member_.begin(), first_member_.end());
    std::partial_sum(first_member_.begin(), first_member_.end(), first_member_.begin());
    members_.resize(first_member_.back());
    std::vector<int64_t> next = first_member_;
    for_each_member([&](int64_t mask, int64_t band) { members_[next[band]++] = mask; });
  }

  static Tensor readable_targets(const Tensor& targets) {
    if (targets.is_floating_point()) return readable(targets);
    return (targets.element_size() == 1 ? targets : targets.ne(0)).view(at::kByte);
  }

  Tensor losses() const {
    std::vector<T> shares(members_.size());
    run([&](auto kernels, auto& problem, auto& tasks) { kernels.forward(problem, shares.data(), tasks); });
    return totals(shares, 1).squeeze(1);
  }

  // `upstream` is null if the targets are the gradient of the product.
  std::vector<Tensor> gradients(const T* upstream, at::ScalarType prototypes_type, at::ScalarType coefficients_type,
                                std::array<bool, 2> needed) const {
    const Tensor of_prototypes = needed[0] ? empty_output(prototypes_.sizes(), kType) : Tensor();
    if (needed[0]) map_huge_pages(of_prototypes);
    std::vector<T> shares(needed[1] ? members_.size() * prototypes_.size(0) : 0);
    const MaskLossGradients<T> pointers{upstream, needed[0] ? of_prototypes.mutable_data_ptr<T>() : nullptr,
                                        needed[1] ? shares.data() : nullptr};
    run([&](auto kernels, auto& problem, auto& tasks) { kernels.backward(problem, pointers, tasks); });
    std::vector<Tensor> results;
    if (needed[0]) results.push_back(of_prototypes.to(prototypes_type));
    if (needed[1]) results.push_back(totals(shares, prototypes_.size(0)).to(coefficients_type));
    return results;
  }

 private:
  // Half precision is read in place beside float.
  static Tensor readable(const Tensor& tensor) {
    return kType == at::kDouble || tensor.scalar_type() == at::kDouble ? tensor.to(kType) : tensor;
  }

  template <typename Body>
  void for_each_member(Body body) const {
    for (size_t mask = 0; mask < windows_.size(); ++mask) {
      if (windows_[mask].empty()) continue;
      const PixelSpan rows = windows_[mask].rows;
      for (int64_t band = rows.first / kLossBandRows; band * kLossBandRows < rows.end; ++band) body(mask, band);
    }
  }

  // [N, length]: the sum of each mask's members' shares.
  Tensor totals(const std::vector<T>& shares, int64_t length) const {
    const Tensor result = empty_output({coefficients_.size(0), length}, kType);
    fill_bytes(result, 0);
    T* const sums = result.mutable_data_ptr<T>();
    for (size_t member = 0; member < members_.size(); ++member) {
      T* const sum = sums + members_[member] * length;
#pragma omp simd
      for (int64_t i = 0; i < length; ++i) sum[i] += shares[member * length + i];
    }
    return result;
  }

  template <typename Worker>
  void run(Worker worker) const {
    const MaskLossProblem<T> problem{stored_maps(prototypes_),
                                     coefficients_.const_data_ptr<T>(),
                                     windows_.data(),
                                     stored_maps(targets_),
                                     shared_,
                                     first_member_.data(),
                                     members_.data(),
                                     most_members_};
    double products = prototypes_.numel();
    for (const Window& window : windows_) products += 1.0 * window.height() * window.width() * prototypes_.size(0);
    const auto work = [&](TaskQueue& tasks) {
      with_isa([&](auto isa) { worker(MaskLossKernels<isa(), T>{}, problem, tasks); });
    };
    parallel_workers(first_member_.size() - 1, work, products >= kLeastThreadedProducts);
  }

  Tensor prototypes_, coefficients_, targets_;
  SharedTargets shared_;
  std::vector<Window> windows_;
  std::vector<int64_t> first_member_, members_;
  int64_t most_members_;
};

}  // namespace mylib::cpu
