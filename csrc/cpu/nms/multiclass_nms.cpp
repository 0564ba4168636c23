// A candidate is a (box, class) pair, numbered box * classes + class. One pass over the scores finds those above the
// threshold; after that, only as many of the best are looked at as it takes to fill the output.
//
// A thread takes a whole image. When images are too few for that, they go through each step together, and the threads
// share pieces of their scores, and then their classes.
//
// _offset_nms takes the same steps by the conventions of YOLO's heads: boxes are (cx, cy, w, h), a NaN score rules out
// its box in every class, and classes are not labelled but moved apart, each by `class_step` more than the last.
#include "cpu/nms/simd/multiclass_nms.h"

#include <torch/library.h>

#include <algorithm>
#include <cstring>
#include <optional>
#include <vector>

#include "common/host_device.h"
#include "cpu/base/parallel.h"
#include "cpu/base/tensors.h"
#include "cpu/nms/engine.h"
#include "ops/nms/arguments.h"
#include "ops/nms/checks.h"

namespace mylib::cpu {
namespace {

constexpr int64_t kScoresWorthThreads = 4096;
constexpr int64_t kLeastScoresInPiece = 1 << 15;
constexpr int64_t kTasksPerThread = 4;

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

// The scores of a call, and the pairs in them that lie above the threshold.
class ScoreFilter {
 public:
  ScoreFilter(const at::Tensor& scores, double threshold, bool nan_rules_out_box)
      : scores_(scores.stride(1) == 1 || scores.stride(2) == 1 ? scores : scores.contiguous()),
        count_(scores.size(1)),
        classes_(scores.size(2)),
        by_class_(scores_.stride(1) == 1 && (scores_.stride(2) != 1 || classes_ == 1)),
        threshold_(score_threshold_as(scores.scalar_type(), threshold)),
        nan_rules_out_box_(nan_rules_out_box && !std::isnan(threshold)) {}

  int64_t boxes() const { return count_; }
  int64_t classes() const { return classes_; }

  // Writes the pairs among `count` boxes from `first` on, in increasing order. `pairs` has room for all and one more.
  int64_t find_pairs(int64_t image, int64_t first, int64_t count, uint32_t* pairs) const {
    if (count * classes_ == 0) return 0;
    const void* data = PairValues(scores_, true).at(image, first, 0);
    const at::ScalarType dtype = scores_.scalar_type();
    ScoreRows rows{data, dtype, count, classes_, scores_.stride(1), classes_, 1};
    if (by_class_) {
      rows = {data, dtype, classes_, count, scores_.stride(2), 1, classes_};
    } else if (rows.stride == classes_) {
      rows.count = 1, rows.length = count * classes_;
    }
    const int64_t size = with_compute_type(dtype, [&](auto zero) {
      using T = decltype(zero);
      const T threshold = static_cast<T>(threshold_);
      return with_isa([&](auto isa) {
        return ScoreFilterKernels<isa(), T>::find_above(rows, threshold, nan_rules_out_box_, pairs);
      });
    });
    if (by_class_ && classes_ > 1) {
      const Scratch<Keyed<uint32_t>> items(size);
      for (int64_t i = 0; i < size; ++i) items[i] = {pairs[i], 0};
      sort_by_key(items.data(), size);
      for (int64_t i = 0; i < size; ++i) pairs[i] = items[i].key;
    }
    for (int64_t i = 0; first > 0 && i < size; ++i) pairs[i] += first * classes_;
    return size;
  }

  // Returns how many of the pairs take part.
  int64_t key_pairs(int64_t image, uint32_t* pairs, int64_t size, Scored* scored) const {
    const PairValues scores(scores_, true);
    const auto classes = static_cast<uint32_t>(classes_);
    const auto key_as = [&](auto stored, auto computed) {
      const Scratch<decltype(computed)> values(size);
      for (int64_t i = 0; i < size; ++i) {
        values[i] = *static_cast<const decltype(stored)*>(scores.at(image, pairs[i] / classes, pairs[i] % classes));
      }
      if (nan_rules_out_box_) size = drop_boxes_with_nan(pairs, values.data(), size);
      key_scores(values.data(), size, scored);
      return size;
    };
    if (scores_.scalar_type() == at::kHalf) return key_as(c10::Half{}, float{});
    if (scores_.scalar_type() == at::kBFloat16) return key_as(c10::BFloat16{}, float{});
    return with_compute_type(scores_.scalar_type(), [&](auto zero) { return key_as(zero, zero); });
  }

 private:
  // Returns how many pairs are left.
  template <typename T>
  int64_t drop_boxes_with_nan(uint32_t* pairs, T* scores, int64_t size) const {
    const auto is_nan = [](T score) { return std::isnan(score); };
    if (std::none_of(scores, scores + size, is_nan)) return size;
    int64_t left = 0;
    for (int64_t first = 0, end = 0; first < size; first = end) {
      while (end < size && pairs[end] / classes_ == pairs[first] / classes_) ++end;
      if (std::any_of(scores + first, scores + end, is_nan)) continue;
      for (int64_t i = first; i < end; ++i, ++left) pairs[left] = pairs[i], scores[left] = scores[i];
    }
    return left;
  }

  at::Tensor scores_;
  int64_t count_, classes_;
  bool by_class_;
  double threshold_;
  bool nan_rules_out_box_;
};

struct Rules {
  ScoreFilter filter;
  at::Tensor boxes;  // float32 or float64
  double iou_threshold;
  int64_t max_output;
  std::optional<double> class_step;
};

template <typename T>
Box<T> moved_corners(const Box<T>& centred, T shift) {
  const auto [x, y, width, height] = centred;
  return {x - width / 2 + shift, y - height / 2 + shift, x + width / 2 + shift, y + height / 2 + shift};
}

// The steps of one image, in their order.
template <typename T>
class ImageSelector {
 public:
  ImageSelector(const Rules& rules, int64_t image, int64_t pieces)
      : rules_(rules),
        image_(image),
        classes_(rules.filter.classes()),
        pairs_(rules.filter.boxes() * classes_ + pieces),
        found_(pieces) {}

  void filter_piece(int64_t piece) {
    found_[piece] =
        rules_.filter.find_pairs(image_, first_box(piece), first_box(piece + 1) - first_box(piece), pairs_of(piece));
  }

  void join_pieces() {
    int64_t size = found_[0];
    for (size_t piece = 1; piece < found_.size(); size += found_[piece++])
      std::copy_n(pairs_of(piece), found_[piece], &pairs_[size]);
    scored_ = Scratch<Scored>(size);
    candidates_ = rules_.filter.key_pairs(image_, pairs_.data(), size, scored_.data());
    best_.emplace(scored_.data(), candidates_, rules_.max_output);
    begin_round();
  }

  int64_t candidates() const { return candidates_; }

  // A round selects among a few of the pairs. Null once no further one is needed.
  const Selection<T>* round() const { return best_->is_done() ? nullptr : &*selection_; }

  void end_round() {
    if (!round()) return;
    const int64_t kept = selection_->move_survivors_to_front();
    for (int64_t i = 0; i < kept; ++i) set_[i].index = old_indices_[set_[i].index];
    best_->accept(kept);
    begin_round();
  }

  // Writes the kept pairs, best first, and returns how many there are.
  int64_t write(int64_t* indices, int64_t* labels) const {
    for (int64_t i = 0; i < best_->kept(); ++i) {
      indices[i] = pairs_[scored_[i].index] / classes_;
      labels[i] = pairs_[scored_[i].index] % classes_;
    }
    return best_->kept();
  }

 private:
  int64_t first_box(int64_t piece) const { return rules_.filter.boxes() * piece / found_.size(); }
  uint32_t* pairs_of(int64_t piece) const { return &pairs_[first_box(piece) * classes_ + piece]; }

  // The round's pairs are numbered afresh, so that only their boxes need gathering.
  void begin_round() {
    if (best_->is_done()) return;
    const auto [set, count] = best_->next_set();
    const PairValues all_boxes(rules_.boxes, rules_.boxes.dim() == 4);
    set_ = set, boxes_ = Scratch<Box<T>>(count), labels_ = Scratch<int64_t>(count),
    old_indices_ = Scratch<uint32_t>(count);
    for (int64_t i = 0; i < count; ++i) {
      const uint32_t box = pairs_[set[i].index] / classes_, label = pairs_[set[i].index] % classes_;
      const auto coordinate = [&](int which) {
        return *static_cast<const T*>(all_boxes.at(image_, box, label, which));
      };
      boxes_[i] = {coordinate(0), coordinate(1), coordinate(2), coordinate(3)};
      if (rules_.class_step) boxes_[i] = moved_corners(boxes_[i], label * static_cast<T>(*rules_.class_step));
      labels_[i] = label;
      old_indices_[i] = std::exchange(set[i].index, static_cast<uint32_t>(i));
    }
    const NmsInput<T> input{boxes_.data(), rules_.class_step ? nullptr : labels_.data()};
    selection_.emplace(set, count, input, rules_.iou_threshold, rules_.max_output);
  }

  const Rules& rules_;
  int64_t image_;
  uint32_t classes_;
  Scratch<uint32_t> pairs_;
  std::vector<int64_t> found_;  // in each piece
  int64_t candidates_ = 0;
  Scratch<Scored> scored_;
  std::optional<BestCandidates> best_;

  Scored* set_ = nullptr;
  Scratch<Box<T>> boxes_;
  Scratch<int64_t> labels_;
  Scratch<uint32_t> old_indices_;
  std::optional<Selection<T>> selection_;
};

// Takes `count` images from `first` on through all steps, and calls `finish(image, selector)` for each.
template <typename T, typename Finish>
void select_together(const Rules& rules, int64_t first, int64_t count, const Finish& finish) {
  const int64_t scores = rules.filter.boxes() * rules.filter.classes();
  const bool threaded = thread_count() > 1 && count * scores >= kScoresWorthThreads;
  const int64_t tasks_per_image = threaded ? ceil_div(kTasksPerThread * thread_count(), count) : 1;
  const int64_t pieces = std::clamp<int64_t>(scores / kLeastScoresInPiece, 1, tasks_per_image);
  std::vector<ImageSelector<T>> images;
  for (int64_t i = 0; i < count; ++i) images.emplace_back(rules, first + i, pieces);
  parallel_stretches(
      count * pieces, [&](int64_t task) { images[task / pieces].filter_piece(task % pieces); }, threaded);
  parallel_tasks(count, [&](int64_t i) { images[i].join_pieces(); }, threaded);
  while (std::any_of(images.begin(), images.end(), [](const auto& image) { return image.round(); })) {
    const auto has_work = [](const auto& image) { return image.round() && image.round()->is_worth_threads(); };
    const int64_t shares = std::any_of(images.begin(), images.end(), has_work) ? tasks_per_image : 1;
    const auto select_share = [&](int64_t task) {
      const Selection<T>* round = images[task % count].round();
      int64_t next = task / count;
      if (round)
        round->select_classes(
            [&](int64_t& group) { return (group = std::exchange(next, next + shares)) < round->classes(); });
    };
    parallel_tasks(count * shares, select_share, threaded);
    parallel_tasks(count, [&](int64_t i) { images[i].end_round(); }, threaded);
  }
  parallel_tasks(count, [&](int64_t i) { finish(first + i, images[i]); }, threaded);
}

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

// `candidates` gets the number of pairs that took part in each image, unless it is null.
Detections detect_all(const at::Tensor& boxes, const at::Tensor& scores, double iou_threshold, double score_threshold,
                      int64_t max_output, std::optional<double> class_step, int64_t* candidates) {
  const Detections detections(boxes, scores, max_output);
  const Rules rules{{scores, score_threshold, class_step.has_value()},
                    boxes.scalar_type() == at::kDouble ? boxes : boxes.to(at::kFloat),
                    iou_threshold,
                    max_output,
                    class_step};
  const auto finish = [&](int64_t image, const auto& selector) {
    int64_t* indices = detections.indices.mutable_data_ptr<int64_t>() + image * max_output;
    int64_t* labels = detections.labels.mutable_data_ptr<int64_t>() + image * max_output;
    const int64_t kept = selector.write(indices, labels);
    std::fill(indices + kept, indices + max_output, -1);
    std::fill(labels + kept, labels + max_output, -1);
    gather(PairValues(boxes, boxes.dim() == 4), image, indices, labels, kept, 4, detections.boxes);
    gather(PairValues(scores, true), image, indices, labels, kept, 1, detections.scores);
    detections.counts.mutable_data_ptr<int64_t>()[image] = kept;
    if (candidates) candidates[image] = selector.candidates();
  };
  const int64_t images = scores.size(0), together = images < thread_count() ? std::max<int64_t>(images, 1) : 1;
  with_compute_type(rules.boxes.scalar_type(), [&](auto zero) {
    const auto detect = [&](int64_t task) {
      select_together<decltype(zero)>(rules, task * together, together, finish);
    };
    parallel_stretches(images / together, detect, scores.numel() >= kScoresWorthThreads);
  });
  return detections;
}

auto multiclass_nms(const at::Tensor& boxes, const at::Tensor& scores, double iou_threshold, double score_threshold,
                    int64_t max_output) {
  checks::check_multiclass_nms(boxes, scores, max_output);
  return detect_all(boxes, scores, iou_threshold, score_threshold, max_output, std::nullopt, nullptr).as_tuple();
}

auto offset_nms(const at::Tensor& boxes, const at::Tensor& scores, double iou_threshold, double score_threshold,
                int64_t max_output, double class_step) {
  checks::check_multiclass_nms(boxes, scores, max_output);
  const at::Tensor candidates = empty_output({scores.size(0)}, at::kLong);
  const Detections detections = detect_all(boxes, scores, iou_threshold, score_threshold, max_output, class_step,
                                           candidates.mutable_data_ptr<int64_t>());
  return std::tuple_cat(detections.as_tuple(), std::make_tuple(candidates));
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, CPU, m) {
  m.impl("multiclass_nms", TORCH_FN(multiclass_nms));
  m.impl("_offset_nms", TORCH_FN(offset_nms));
}

}  // namespace mylib::cpu
