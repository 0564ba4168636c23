// The box operators' string arguments. `op` goes into the message.
#pragma once

#include <c10/util/Exception.h>

#include <string_view>

#include "common/box_formulas.h"

namespace mylib {

enum class Reduction { kNone, kMean, kSum };

inline Reduction parse_reduction(const char* op, std::string_view reduction) {
  if (reduction == "none") return Reduction::kNone;
  if (reduction == "mean") return Reduction::kMean;
  TORCH_CHECK_VALUE(reduction == "sum", op, ": reduction must be 'none', 'mean' or 'sum', got '", reduction, "'");
  return Reduction::kSum;
}

inline OverlapMode parse_overlap_mode(const char* op, std::string_view mode) {
  if (mode == "iou") return OverlapMode::kUnion;
  if (mode == "iof") return OverlapMode::kFirst;
  TORCH_CHECK_VALUE(mode == "ios", op, ": mode must be 'iou', 'iof' or 'ios', got '", mode, "'");
  return OverlapMode::kSmaller;
}

inline BoxFormat parse_box_format(const char* op, std::string_view format) {
  if (format == "xyxy") return BoxFormat::kCorners;
  if (format == "xywh") return BoxFormat::kCornerAndSides;
  TORCH_CHECK_VALUE(format == "cxcywh", op, ": fmt must be 'xyxy', 'xywh' or 'cxcywh' (in Python also 'xywhr', ",
                    "'cxcywhr' or 'xyxyxyxy'), got '", format, "'");
  return BoxFormat::kCentreAndSides;
}

}  // namespace mylib
