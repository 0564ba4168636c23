// The tensor side of the operators on pairs of boxes (common/box_pairs.h). A device supplies two functions.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/library.h>

#include <array>

#include "common/box_pairs.h"
#include "ops/boxes/options.h"

namespace mylib {

struct PairOperator {
  const char* name;
  Formula formula;
  const char* options;  // the schema's arguments after the boxes
};

inline constexpr std::array<PairOperator, 9> kPairOperators{{
    {"box_iou", Formula::kIou, "str fmt='xyxy', bool paired=False, str mode='iou'"},
    {"generalized_box_iou", Formula::kGeneralizedIou, "bool paired=False"},
    {"distance_box_iou", Formula::kDistanceIou, "float eps=1e-07, bool paired=False"},
    {"complete_box_iou", Formula::kCompleteIou, "float eps=1e-07, bool paired=False"},
    {"box_probiou", Formula::kProbIou, "bool paired=False, float eps=0.0, float variance_floor=0.0"},
    {"generalized_box_iou_loss", Formula::kGeneralizedLoss, "str reduction='none', float eps=1e-07"},
    {"distance_box_iou_loss", Formula::kDistanceLoss, "str reduction='none', float eps=1e-07"},
    {"complete_box_iou_loss", Formula::kCompleteLoss, "str reduction='none', float eps=1e-07"},
    {"box_iou_rotated_loss", Formula::kRotatedLoss, "str reduction='none'"},
}};

inline std::string backward_name(const PairOperator& op) {
  return std::string("_") + op.name + "_backward";
}

// `like` has the device and the dtype of the boxes: float32 or float64.
struct PairDevice {
  // Returns the values as a tensor of `sizes` and `dtype` or, with `summed`, their sum as a float64 scalar.
  at::Tensor (*values)(const Pairs& pairs, const at::Tensor& like, at::IntArrayRef sizes, at::ScalarType dtype,
                       bool summed);
  void (*gradient)(const Pairs& pairs, const at::Tensor& like, const PairGradient& wanted);
};

// Registers every operator, and its backward.
void register_pair_kernels(torch::Library& library, PairDevice device);

}  // namespace mylib
