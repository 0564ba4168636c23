// A task is a run of one image's queries in one layer. Its length depends on the shapes alone, so that sums have the
// same bits on any number of threads. Few queries have an object, so the box losses are scalar code.
#include "cpu/assign/simd/detr.h"

#include <torch/library.h>

#include <array>
#include <vector>

#include "cpu/base/parallel.h"
#include "cpu/base/tensors.h"
#include "ops/assign/detr_call.h"

namespace mylib::cpu {
namespace {

class Tasks {
 public:
  // `width` is how many values a query has.
  template <typename T>
  Tasks(const DetrBatch<T>& batch, int64_t width)
      : queries_(batch.queries),
        length_(ceil_div(kValuesInTask, width)),
        in_image_(ceil_div(queries_, length_)),
        in_layer_(batch.images * in_image_),
        count_(batch.layers * in_layer_),
        threaded_(batch.all_queries() * width > 2 * kValuesInTask) {}

  int64_t count() const { return count_; }
  int64_t layer_of(int64_t task) const { return task / in_layer_; }

  // Calls `body(task, first query, end)`.
  template <typename Body>
  void run(Body body) const {
    const auto run_one = [&](int64_t task) {
      const int64_t image_start = task / in_image_ * queries_, first = task % in_image_ * length_;
      body(task, image_start + first, image_start + lesser(first + length_, queries_));
    };
    parallel_stretches(count_, run_one, threaded_);
  }

 private:
  static constexpr int64_t kValuesInTask = 4096;
  const int64_t queries_, length_, in_image_, in_layer_, count_;
  const bool threaded_;
};

void check_value(const DetrCall& call, const char* name, int64_t value, int64_t least, int64_t most) {
  TORCH_CHECK_VALUE(value >= least && value <= most, call.op, ": ", name, " must be from ", least, " to ", most,
                    ", got ", value);
}

at::Tensor matching_cost(const at::Tensor& logits, const at::Tensor& boxes, const at::Tensor& truth,
                         const at::Tensor& labels, const std::optional<at::Tensor>& counts, std::string_view class_cost,
                         double class_weight, double l1_weight, double giou_weight, double alpha, double gamma,
                         double eps) {
  DetrCostCall call(logits, boxes, truth, labels, counts, class_cost, class_weight, l1_weight, giou_weight, alpha,
                    gamma, eps);
  const at::Tensor costs =
      empty_output({logits.size(0), logits.size(1), logits.size(2), truth.size(1)}, call.compute_type);
  if (costs.numel() == 0) return costs;
  with_compute_type(call.compute_type, [&](auto zero) {
    using T = decltype(zero);
    const DetrBatch<T> batch = call.for_kernels<T>();
    std::vector<int64_t> used(batch.images, batch.objects);
    if (counts) std::copy_n(counts->to(at::kLong).contiguous().const_data_ptr<int64_t>(), batch.images, used.begin());
    for (int64_t image = 0; image < batch.images; ++image) {
      check_value(call, "counts", used[image], 0, batch.objects);
      for (int64_t i = 0; i < used[image]; ++i) {
        check_value(call, "labels", batch.labels[image * batch.objects + i], 0, batch.classes - 1);
      }
    }
    const DetrCosts<T> problem{batch, call.logits.scalar_type(), call.options, used.data(),
                               costs.mutable_data_ptr<T>()};
    // Every task lays out its image's objects anew, so it takes several queries however many objects there are.
    Tasks(batch, lesser<int64_t>(batch.objects + 16, 256)).run([&](int64_t, int64_t begin, int64_t end) {
      with_isa([&](auto isa) { DetrKernels<isa(), T>::fill_costs(problem, begin, end); });
    });
  });
  return costs;
}

// Each query's object, as a row of the whole batch's truth, or -1.
template <typename T>
std::vector<int64_t> owners_of(const DetrCall& call, const DetrBatch<T>& batch, const at::Tensor& matches) {
  std::vector<int64_t> owners(batch.all_queries(), -1);
  const at::Tensor dense = matches.to(at::kLong).contiguous();
  const int64_t* queries = dense.const_data_ptr<int64_t>();
  for (int64_t pair = dense.numel() - 1; pair >= 0; --pair) {  // backwards, so that the first object wins a query
    if (queries[pair] == -1) continue;
    const int64_t object = pair % (batch.images * batch.objects);
    check_value(call, "matches", queries[pair], -1, batch.queries - 1);
    check_value(call, "labels", batch.labels[object], 0, batch.classes - 1);
    owners[pair / batch.objects * batch.queries + queries[pair]] = object;
  }
  return owners;
}

at::Tensor losses(const at::Tensor& logits, const at::Tensor& boxes, const at::Tensor& truth, const at::Tensor& labels,
                  const at::Tensor& matches, std::string_view class_loss, double alpha, double gamma, bool detach_focus,
                  double background_weight, double eps) {
  DetrLossCall call(logits, boxes, truth, labels, matches, class_loss, alpha, gamma, detach_focus, background_weight,
                    eps);
  const at::Tensor totals = logits.new_zeros({logits.size(0), kDetrTerms}, at::kDouble);
  with_compute_type(call.compute_type, [&](auto zero) {
    using T = decltype(zero);
    const DetrBatch<T> batch = call.for_kernels<T>();
    const std::vector<int64_t> owners = owners_of(call, batch, matches);
    const DetrClassLoss<T> problem{batch, call.logits.scalar_type(), call.options, owners.data()};
    const Tasks tasks(batch, batch.classes);
    std::vector<std::array<double, kDetrTerms>> sums(tasks.count());
    tasks.run([&](int64_t task, int64_t begin, int64_t end) {
      std::array<double, kDetrTerms> sum{};
      sum[kClassTerm] = with_isa([&](auto isa) { return DetrKernels<isa(), T>::class_loss(problem, begin, end); });
      for (int64_t query = begin; query < end; ++query) {
        if (owners[query] < 0) continue;
        const T *box = batch.boxes + 4 * query, *object = batch.truth + 4 * owners[query];
        sum[kL1Term] += l1_loss_of(box, object);
        sum[kGiouTerm] += giou_loss_of(box, object, eps);
      }
      sums[task] = sum;
    });
    double* total = totals.mutable_data_ptr<double>();
    for (int64_t task = 0; task < tasks.count(); ++task) {
      for (int term = 0; term < kDetrTerms; ++term) total[tasks.layer_of(task) * kDetrTerms + term] += sums[task][term];
    }
  });
  return totals.to(call.compute_type);
}

std::vector<at::Tensor> backward(const at::Tensor& grad, const at::Tensor& logits, const at::Tensor& boxes,
                                 const at::Tensor& truth, const at::Tensor& labels, const at::Tensor& matches,
                                 std::string_view class_loss, double alpha, double gamma, bool detach_focus,
                                 double background_weight, double eps, std::array<bool, 2> needed) {
  DetrLossCall call(logits, boxes, truth, labels, matches, class_loss, alpha, gamma, detach_focus, background_weight,
                    eps);
  call.check_upstream(grad);
  const at::Tensor upstream = grad.to(call.compute_type).contiguous();
  at::Tensor of_logits, of_boxes;
  with_compute_type(call.compute_type, [&](auto zero) {
    using T = decltype(zero);
    const DetrBatch<T> batch = call.for_kernels<T>();
    const std::vector<int64_t> owners = owners_of(call, batch, matches);
    const DetrClassLoss<T> problem{batch, call.logits.scalar_type(), call.options, owners.data()};
    if (needed[0]) of_logits = empty_output(logits.sizes(), problem.logit_type);
    if (needed[1]) of_boxes = empty_output(boxes.sizes(), call.compute_type);
    void* logit_gradient = needed[0] ? of_logits.mutable_data_ptr() : nullptr;
    T* box_gradient = needed[1] ? of_boxes.mutable_data_ptr<T>() : nullptr;
    const T* upstreams = upstream.const_data_ptr<T>();
    const Tasks tasks(batch, batch.classes);
    tasks.run([&](int64_t task, int64_t begin, int64_t end) {
      const T* of_layer = upstreams + tasks.layer_of(task) * kDetrTerms;
      if (logit_gradient) {
        with_isa([&](auto isa) {
          DetrKernels<isa(), T>::fill_class_gradient(problem, begin, end, of_layer[kClassTerm], logit_gradient);
        });
      }
      for (int64_t query = begin; box_gradient && query < end; ++query) {
        for (int column = 0; column < 4; ++column) {
          box_gradient[4 * query + column] =
              owners[query] < 0
                  ? T(0)
                  : box_gradient_of(batch.boxes + 4 * query, batch.truth + 4 * owners[query], column, of_layer, eps);
        }
      }
    });
  });
  std::vector<at::Tensor> found;
  if (needed[0]) found.push_back(of_logits.to(logits.scalar_type()));
  if (needed[1]) found.push_back(of_boxes.to(boxes.scalar_type()));
  return found;
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, CPU, m) {
  m.impl("detr_matching_cost", TORCH_FN(matching_cost));
  m.impl("detr_losses", TORCH_FN(losses));
  m.impl("_detr_losses_backward", TORCH_FN(backward));
}

}  // namespace mylib::cpu
