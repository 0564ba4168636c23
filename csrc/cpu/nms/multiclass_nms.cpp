// A candidate is a (box, class) pair, numbered box * classes + class. One pass over the scores finds those above the
// threshold; after that, only as many of the best are looked at as it takes to fill the output.
#include "cpu/nms/simd/multiclass_nms.h"

#include <torch/library.h>

#include <algorithm>
#include <cstring>

#include "cpu/base/parallel.h"
#include "cpu/base/tensors.h"
#include "cpu/nms/engine.h"
#include "ops/nms/arguments.h"
#include "ops/nms/checks.h"

namespace mylib::cpu {
namespace {

// Boxes or scores, addressed by image, box, class and coordinate. A dimension that a tensor lacks has stride 0.
class PairValues {
 public:
  PairValues(const at::Tensor& tensor, bool has_classes)
      : data_(static_cast<const char*>(tensor.const_data_ptr())),
        item_size_(tensor.element_size()),
        strides_{tensor.stride(0), tensor.stride(1), has_classes ? tensor.stride(2) : 0, tensor.stride(-1)} {}

  const void* at(int64_t image, int64_t box, int64_t label, int64_t coordinate = 0) const {
    return data_ +
           (image * strides_[0] + box * strides_[1] + label * strides_[2] + coordinate * strides_[3]) * item_size_;
  }

 private:
  const char* data_;
  int64_t item_size_, strides_[4];
};

class Selector {
 public:
  Selector(const at::Tensor& boxes, const at::Tensor& scores, double iou_threshold, double score_threshold,
           int64_t max_output)
      : boxes_(boxes.scalar_type() == at::kDouble ? boxes : boxes.to(at::kFloat)),
        scores_(scores.stride(1) == 1 || scores.stride(2) == 1 ? scores : scores.contiguous()),
        count_(scores.size(1)),
        classes_(scores.size(2)),
        iou_threshold_(iou_threshold),
        score_threshold_(score_threshold_as(scores.scalar_type(), score_threshold)),
        max_output_(max_output) {}

  // Writes the kept pairs of an image, best first, and returns how many there are.
  int64_t select(int64_t image, int64_t* indices, int64_t* labels) const {
    if (count_ * classes_ == 0) return 0;
    const Scratch<uint32_t> pairs(count_ * classes_ + 1);
    const int64_t size = find_pairs(image, pairs.data());
    const Scratch<Scored> scored(size);
    key_pairs(image, pairs.data(), size, scored.data());
    const int64_t kept = select_from_the_top(scored.data(), size, max_output_, [&](Scored* best, int64_t count) {
      return boxes_.scalar_type() == at::kDouble ? suppress<double>(image, pairs.data(), best, count)
                                                 : suppress<float>(image, pairs.data(), best, count);
    });
    for (int64_t i = 0; i < kept; ++i) {
      indices[i] = pairs[scored[i].index] / classes_;
      labels[i] = pairs[scored[i].index] % classes_;
    }
    return kept;
  }

 private:
  // The pairs above the score threshold, in increasing order.
  int64_t find_pairs(int64_t image, uint32_t* pairs) const {
    const void* data = PairValues(scores_, true).at(image, 0, 0);
    const at::ScalarType dtype = scores_.scalar_type();
    const bool by_class = scores_.stride(1) == 1 && (scores_.stride(2) != 1 || classes_ == 1);
    ScoreRows rows{data, dtype, count_, classes_, scores_.stride(1), classes_, 1};
    if (by_class) {
      rows = {data, dtype, classes_, count_, scores_.stride(2), 1, classes_};
    } else if (rows.stride == classes_) {
      rows.count = 1, rows.length = count_ * classes_;
    }
    const int64_t size = with_compute_type(dtype, [&](auto zero) {
      using T = decltype(zero);
      const T threshold = static_cast<T>(score_threshold_);
      return with_isa([&](auto isa) { return ScoreFilterKernels<isa(), T>::find_above(rows, threshold, pairs); });
    });
    if (by_class && classes_ > 1) {
      const Scratch<Keyed<uint32_t>> items(size);
      for (int64_t i = 0; i < size; ++i) items[i] = {pairs[i], 0};
      sort_by_key(items.data(), size);
      for (int64_t i = 0; i < size; ++i) pairs[i] = items[i].key;
    }
    return size;
  }

  void key_pairs(int64_t image, const uint32_t* pairs, int64_t size, Scored* scored) const {
    const PairValues scores(scores_, true);
    const auto classes = static_cast<uint32_t>(classes_);
    const auto key_as = [&](auto stored, auto computed) {
      const Scratch<decltype(computed)> values(size);
      for (int64_t i = 0; i < size; ++i) {
        values[i] = *static_cast<const decltype(stored)*>(scores.at(image, pairs[i] / classes, pairs[i] % classes));
      }
      key_scores(values.data(), size, scored);
    };
    if (scores_.scalar_type() == at::kHalf) return key_as(c10::Half{}, float{});
    if (scores_.scalar_type() == at::kBFloat16) return key_as(c10::BFloat16{}, float{});
    with_compute_type(scores_.scalar_type(), [&](auto zero) { key_as(zero, zero); });
  }

  // `select_among` for a few of the pairs, which are numbered afresh so that only their boxes need gathering.
  template <typename T>
  int64_t suppress(int64_t image, const uint32_t* pairs, Scored* best, int64_t count) const {
    const PairValues all_boxes(boxes_, boxes_.dim() == 4);
    const Scratch<Box<T>> boxes(count);
    const Scratch<int64_t> labels(count);
    const Scratch<uint32_t> old_indices(count);
    const auto classes = static_cast<uint32_t>(classes_);
    for (int64_t i = 0; i < count; ++i) {
      const uint32_t box = pairs[best[i].index] / classes, label = pairs[best[i].index] % classes;
      const auto coordinate = [&](int which) { return *static_cast<const T*>(all_boxes.at(image, box, label, which)); };
      boxes[i] = {coordinate(0), coordinate(1), coordinate(2), coordinate(3)};
      labels[i] = label;
      old_indices[i] = std::exchange(best[i].index, static_cast<uint32_t>(i));
    }
    const int64_t kept = select_among<T>(best, count, {boxes.data(), labels.data()}, iou_threshold_, max_output_);
    for (int64_t i = 0; i < kept; ++i) best[i].index = old_indices[best[i].index];
    return kept;
  }

  at::Tensor boxes_, scores_;
  int64_t count_, classes_;
  double iou_threshold_, score_threshold_;
  int64_t max_output_;
};

// Fills an image's rows of `output`, `width` values each, from the kept pairs and then with zeros.
void gather(const PairValues& source, int64_t image, const int64_t* indices, const int64_t* labels, int64_t kept,
            int64_t width, const at::Tensor& output) {
  const int64_t item_size = output.element_size(), max_output = output.size(1);
  char* target = static_cast<char*>(output.mutable_data_ptr()) + image * max_output * width * item_size;
  for (int64_t i = 0; i < kept; ++i) {
    for (int64_t coordinate = 0; coordinate < width; ++coordinate, target += item_size) {
      std::memcpy(target, source.at(image, indices[i], labels[i], coordinate), item_size);
    }
  }
  std::fill_n(target, (max_output - kept) * width * item_size, 0);
}

auto multiclass_nms(const at::Tensor& boxes, const at::Tensor& scores, double iou_threshold, double score_threshold,
                    int64_t max_output) {
  checks::check_multiclass_nms(boxes, scores, max_output);
  const Detections detections(boxes, scores, max_output);
  const Selector selector(boxes, scores, iou_threshold, score_threshold, max_output);
  const auto detect = [&](int64_t image) {
    int64_t* indices = detections.indices.mutable_data_ptr<int64_t>() + image * max_output;
    int64_t* labels = detections.labels.mutable_data_ptr<int64_t>() + image * max_output;
    const int64_t kept = selector.select(image, indices, labels);
    std::fill(indices + kept, indices + max_output, -1);
    std::fill(labels + kept, labels + max_output, -1);
    gather(PairValues(boxes, boxes.dim() == 4), image, indices, labels, kept, 4, detections.boxes);
    gather(PairValues(scores, true), image, indices, labels, kept, 1, detections.scores);
    detections.counts.mutable_data_ptr<int64_t>()[image] = kept;
  };
  parallel_tasks(scores.size(0), detect, scores.numel() >= 4096);
  return detections.as_tuple();
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, CPU, m) {
  m.impl("multiclass_nms", TORCH_FN(multiclass_nms));
}

}  // namespace mylib::cpu
