// Every RoI operator is linear in its maps (roi_pool given its argmax), so that pooling and its backward are each
// other's derivative, to any order. Boxes get no gradient.
#include <torch/library.h>

#include <algorithm>

#include "autograd/linear.h"
#include "mylib/multiscale_roi_align.h"
#include "mylib/ps_roi_align.h"
#include "mylib/ps_roi_pool.h"
#include "mylib/roi_align.h"
#include "mylib/roi_align_rotated.h"
#include "mylib/roi_pool.h"
#include "ops/roi/call.h"
#include "ops/roi/kernels.h"

namespace mylib::autograd {
namespace {

using namespace mylib::ops;
using namespace mylib::ops::detail;
using at::Tensor;
using roi::Operator;
using Sizes = c10::SymIntArrayRef;

// A call without its features: what it takes to call the operator, or its backward, again.
struct Pooler {
  roi::Call call;
  Tensor boxes;
  Tensor argmax = {};  // roi_pool's, once it is known

  auto fields() { return std::tie(call, boxes, argmax); }

  Tensor pool(at::TensorList maps, Sizes size) const {
    const auto& [op, scales, ratio, aligned, canonical_scale, canonical_level] = call;
    switch (op) {
      case Operator::kRoiAlign:
        return roi_align(maps[0], boxes, size, scales[0], ratio, aligned);
      case Operator::kRoiAlignRotated:
        return roi_align_rotated(maps[0], boxes, size, scales[0], ratio, aligned);
      case Operator::kMultiscaleRoiAlign:
        return multiscale_roi_align(maps, boxes, size, scales, ratio, aligned, canonical_scale, canonical_level);
      case Operator::kPsRoiAlign:
        return ps_roi_align(maps[0], boxes, size, scales[0], ratio);
      case Operator::kPsRoiPool:
        return ps_roi_pool(maps[0], boxes, size, scales[0]);
      case Operator::kRoiPool:
        return argmax.defined() ? _roi_pool_gather(maps[0], boxes, argmax) : roi_pool(maps[0], boxes, size, scales[0]);
    }
    roi::refuse_unknown(op);
  }

  Tensors spread(const Tensor& grad, const roi::MapLayouts& layouts) const {
    const auto& [op, scales, ratio, aligned, canonical_scale, canonical_level] = call;
    const auto& [sizes, channels_last] = layouts;
    switch (op) {
      case Operator::kRoiAlign:
        return {_roi_align_backward(grad, boxes, sizes, channels_last[0], scales[0], ratio, aligned)};
      case Operator::kRoiAlignRotated:
        return {_roi_align_rotated_backward(grad, boxes, sizes, channels_last[0], scales[0], ratio, aligned)};
      case Operator::kMultiscaleRoiAlign:
        return _multiscale_roi_align_backward(grad, boxes, sizes, channels_last, scales, ratio, aligned,
                                              canonical_scale, canonical_level);
      case Operator::kPsRoiAlign:
        return {_ps_roi_align_backward(grad, boxes, sizes, channels_last[0], scales[0], ratio)};
      case Operator::kPsRoiPool:
        return {_ps_roi_pool_backward(grad, boxes, sizes, channels_last[0], scales[0])};
      case Operator::kRoiPool:
        return {_roi_pool_backward(grad, boxes, sizes, channels_last[0], argmax)};
    }
    roi::refuse_unknown(op);
  }
};

// The linear map from features to pooled values.
struct Pooling {
  Pooler pooler;
  SymInts output_size;
  SymInts map_sizes = {};  // these two as in roi::MapLayouts
  std::vector<int64_t> channels_last = {};

  auto fields() { return std::tie(pooler, output_size, map_sizes, channels_last); }
  roi::MapLayouts layouts() const { return {map_sizes, channels_last}; }

  Tensors apply(Tensors maps) const {
    const Tensor given = *std::find_if(maps.begin(), maps.end(), [](const Tensor& map) { return map.defined(); });
    for (size_t i = 0; i < maps.size(); ++i) {
      if (!maps[i].defined()) maps[i] = given.new_zeros_symint(layouts().sizes_of(i));
    }
    // A box that is not finite pools to NaN, and its derivative is 0.
    const Tensor not_finite = pooler.boxes.isfinite().all(1).logical_not().view({-1, 1, 1, 1});
    return {pooler.pool(maps, output_size).masked_fill(not_finite, 0)};
  }

  Tensors transpose(const Tensors& grads, const std::vector<bool>&) const { return pooler.spread(grads[0], layouts()); }
};

Tensor constant(const Tensor& boxes) {
  return boxes.requires_grad() || tangent_of(boxes).defined() ? boxes.detach() : boxes;
}

// Boxes count as an input of the graph, as in torchvision: a result stays differentiable if only they require grad.
Tensor with_derivatives(const Tensor& output, const Pooler& pooler, at::TensorList maps, const Tensor& boxes) {
  const auto describe = [&] {
    Pooling pooling{pooler, output.sym_sizes().slice(2).vec()};
    for (const Tensor& map : maps) {
      pooling.map_sizes.insert(pooling.map_sizes.end(), map.sym_sizes().begin(), map.sym_sizes().end());
      pooling.channels_last.push_back(map.suggest_memory_format() == at::MemoryFormat::ChannelsLast);
    }
    return pooling;
  };
  derive_linear("RoiPoolingBackward", maps, output, describe, boxes);
  return output;
}

std::tuple<Tensor, Tensor> pool_with_argmax(const Tensor& input, const Tensor& boxes, Sizes output_size, double scale) {
  const Tensor fixed = constant(boxes);
  const auto [output, argmax] = below_autograd(_roi_pool_with_argmax, input, fixed, output_size, scale);
  return {with_derivatives(output, {{Operator::kRoiPool, {scale}}, fixed, argmax}, input, boxes), argmax};
}

Tensor pool(const Pooler& pooler, at::TensorList maps, const Tensor& boxes, Sizes output_size) {
  return with_derivatives(below_autograd([&] { return pooler.pool(maps, output_size); }), pooler, maps, boxes);
}

Tensors spread(const Pooler& pooler, const Tensor& grad, const roi::MapLayouts& layouts) {
  Tensors outputs = below_autograd([&] { return pooler.spread(grad, layouts); });
  derive_transposed("RoiPoolingBackwardBackward", grad, outputs, [&] {
    return Pooling{pooler, grad.sym_sizes().slice(2).vec(), layouts.sizes.vec(), layouts.channels_last.vec()};
  });
  return outputs;
}

Tensor forward(const roi::Call& call, at::TensorList maps, const Tensor& boxes, Sizes output_size) {
  if (call.op == Operator::kRoiPool && (needs_graph(maps) || any_tangent(maps))) {
    return std::get<0>(pool_with_argmax(maps[0], boxes, output_size, call.scales[0]));
  }
  return pool({call, constant(boxes)}, maps, boxes, output_size);
}

Tensors backward(const roi::Call& call, const Tensor& grad, const Tensor& boxes, const roi::MapLayouts& layouts) {
  return spread({call, constant(boxes)}, grad, layouts);
}

Tensor scatter(const Tensor& grad, const Tensor& boxes, Sizes input_size, bool channels_last, const Tensor& argmax) {
  const int64_t flag = channels_last;
  return spread({{Operator::kRoiPool, {1}}, constant(boxes), argmax}, grad, {input_size, flag})[0];
}

Tensor gather(const Tensor& input, const Tensor& boxes, const Tensor& argmax) {
  return pool({{Operator::kRoiPool, {1}}, constant(boxes), argmax}, input, boxes, {});
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, Autograd, m) {
  roi::Kernels<forward, backward>::register_in(m);
  m.impl("_roi_pool_with_argmax", TORCH_FN(pool_with_argmax));
  m.impl("_roi_pool_backward", TORCH_FN(scatter));
  m.impl("_roi_pool_gather", TORCH_FN(gather));
}

}  // namespace mylib::autograd
