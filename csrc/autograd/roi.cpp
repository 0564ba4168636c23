// Every RoI operator is linear in its maps (roi_pool given its argmax), so that pooling and its backward are each
// other's derivative, to any order. Boxes get no gradient.
#include <ATen/ops/zeros_like.h>
#include <torch/library.h>

#include <algorithm>

#include "autograd/node.h"
#include "mylib/multiscale_roi_align.h"
#include "mylib/ps_roi_align.h"
#include "mylib/ps_roi_pool.h"
#include "mylib/roi_align.h"
#include "mylib/roi_align_rotated.h"
#include "mylib/roi_pool.h"
#include "ops/roi/checks.h"
#include "ops/roi/kernels.h"

namespace mylib::autograd {
namespace {

using namespace mylib::ops;
using namespace mylib::ops::detail;
using at::Tensor;
using roi::Operator;
using Sizes = c10::SymIntArrayRef;

// The linear map from features to pooled values that a call stands for.
struct Pooling {
  roi::Call call;
  Tensor boxes;
  Tensor argmax = {};  // roi_pool's, once it is known

  Tensor apply(at::TensorList maps, Sizes size) const {
    const auto& [op, scales, ratio, aligned, canonical_scale, canonical_level] = call;
    switch (op) {
      case Operator::kRoiAlign:
        return roi_align(maps[0], boxes, size, scales[0], ratio, aligned);
      case Operator::kRoiAlignRotated:
        return roi_align_rotated(maps[0], boxes, size, scales[0], ratio, aligned);
      case Operator::kPsRoiAlign:
        return ps_roi_align(maps[0], boxes, size, scales[0], ratio);
      case Operator::kPsRoiPool:
        return ps_roi_pool(maps[0], boxes, size, scales[0]);
      case Operator::kRoiPool:
        return argmax.defined() ? _roi_pool_gather(maps[0], boxes, argmax) : roi_pool(maps[0], boxes, size, scales[0]);
      default:
        return multiscale_roi_align(maps, boxes, size, scales, ratio, aligned, canonical_scale, canonical_level);
    }
  }

  Tensors transpose(const Tensor& grad, const roi::MapLayouts& layouts) const {
    const auto& [op, scales, ratio, aligned, canonical_scale, canonical_level] = call;
    const auto& [sizes, channels_last] = layouts;
    switch (op) {
      case Operator::kRoiAlign:
        return {_roi_align_backward(grad, boxes, sizes, channels_last[0], scales[0], ratio, aligned)};
      case Operator::kRoiAlignRotated:
        return {_roi_align_rotated_backward(grad, boxes, sizes, channels_last[0], scales[0], ratio, aligned)};
      case Operator::kPsRoiAlign:
        return {_ps_roi_align_backward(grad, boxes, sizes, channels_last[0], scales[0], ratio)};
      case Operator::kPsRoiPool:
        return {_ps_roi_pool_backward(grad, boxes, sizes, channels_last[0], scales[0])};
      case Operator::kRoiPool:
        return {_roi_pool_backward(grad, boxes, sizes, channels_last[0], argmax)};
      default:
        return _multiscale_roi_align_backward(grad, boxes, sizes, channels_last, scales, ratio, aligned,
                                              canonical_scale, canonical_level);
    }
  }

  // A box that is not finite pools to NaN, and its derivative is 0.
  Tensor derivative(at::TensorList maps, Sizes size) const {
    return apply(maps, size).masked_fill(boxes.isfinite().all(1).logical_not().view({-1, 1, 1, 1}), 0);
  }

  // The first constant is left for the caller.
  Saved save(std::vector<c10::SymInt> sizes, c10::IValue first_constant) const {
    return {{boxes, argmax},
            std::move(sizes),
            {std::move(first_constant), int64_t(call.op), at::ArrayRef<double>(call.scales).vec(), call.sampling_ratio,
             call.aligned, call.canonical_scale, call.canonical_level}};
  }

  static Pooling restore(const Saved& saved) {
    const auto& values = saved.constants;
    const std::vector<double> scales = values[2].toDoubleVector();
    const roi::Call call{Operator(values[1].toInt()), {scales.begin(), scales.end()}, values[3].toInt(),
                         values[4].toBool(),          values[5].toDouble(),           values[6].toInt()};
    return {call, saved.tensors[0], saved.tensors[1]};
  }
};

Tensor constant(const Tensor& boxes) {
  return boxes.requires_grad() || tangent_of(boxes).defined() ? boxes.detach() : boxes;
}

bool any_tangent(at::TensorList tensors) {
  return std::any_of(tensors.begin(), tensors.end(), [](const Tensor& tensor) { return tangent_of(tensor).defined(); });
}

// Boxes count as an input of the graph, as in torchvision: a result stays differentiable if only they require grad.
Tensors followed_by(at::TensorList tensors, const Tensor& boxes) {
  Tensors all = tensors.vec();
  all.push_back(boxes);
  return all;
}

Tensors pooling_gradient(const Tensors& grads, const Saved& saved, const std::vector<bool>& needed) {
  Tensors result;
  if (std::find(needed.begin(), needed.end() - 1, true) != needed.end() - 1) {
    result = Pooling::restore(saved).transpose(grads[0], {saved.sizes, saved.constants[0].toIntVector()});
  }
  result.resize(needed.size());
  return result;
}

// Saved sizes: the output size, then each map's.
Tensors transpose_gradient(const Tensors& grads, const Saved& saved, const std::vector<bool>&) {
  const Sizes sizes = saved.sizes;
  const Tensor& given = *std::find_if(grads.begin(), grads.end(), [](const Tensor& grad) { return grad.defined(); });
  Tensors maps = grads;
  for (size_t i = 0; i < maps.size(); ++i) {
    if (!maps[i].defined()) maps[i] = given.new_zeros_symint(sizes.slice(2 + 4 * i, 4));
  }
  return {Pooling::restore(saved).derivative(maps, sizes.slice(0, 2))};
}

Tensor with_derivatives(const Tensor& output, const Pooling& pooling, at::TensorList maps, const Tensor& boxes) {
  if (needs_graph(maps) || needs_graph(boxes)) {
    std::vector<c10::SymInt> sizes;
    std::vector<int64_t> channels_last;
    for (const Tensor& map : maps) {
      sizes.insert(sizes.end(), map.sym_sizes().begin(), map.sym_sizes().end());
      channels_last.push_back(map.suggest_memory_format() == at::MemoryFormat::ChannelsLast);
    }
    record("RoiPoolingBackward", pooling_gradient, followed_by(maps, boxes), output,
           pooling.save(std::move(sizes), channels_last));
  }
  if (any_tangent(maps)) {
    Tensors tangents;
    for (const Tensor& map : maps)
      tangents.push_back(any_tangent(map) ? tangent_of(map) : at::zeros_like(primal_of(map)));
    set_tangent(output, pooling.derivative(tangents, output.sym_sizes().slice(2)));
  }
  return output;
}

std::tuple<Tensor, Tensor> pool_with_argmax(const Tensor& input, const Tensor& boxes, Sizes output_size, double scale) {
  const Tensor fixed = constant(boxes);
  const auto [output, argmax] = below_autograd(_roi_pool_with_argmax, input, fixed, output_size, scale);
  return {with_derivatives(output, {{Operator::kRoiPool, {scale}}, fixed, argmax}, input, boxes), argmax};
}

Tensor pool(const Pooling& pooling, at::TensorList maps, const Tensor& boxes, Sizes output_size) {
  return with_derivatives(below_autograd([&] { return pooling.apply(maps, output_size); }), pooling, maps, boxes);
}

Tensors spread(const Pooling& pooling, const Tensor& grad, const roi::MapLayouts& layouts) {
  Tensors outputs = below_autograd([&] { return pooling.transpose(grad, layouts); });
  if (needs_graph(grad)) {
    std::vector<c10::SymInt> sizes = grad.sym_sizes().slice(2).vec();
    sizes.insert(sizes.end(), layouts.sizes.begin(), layouts.sizes.end());
    record("RoiPoolingBackwardBackward", transpose_gradient, grad, outputs, pooling.save(std::move(sizes), {}));
  }
  if (any_tangent(grad)) {
    const Tensors tangents = pooling.transpose(tangent_of(grad), layouts);
    for (size_t i = 0; i < outputs.size(); ++i) set_tangent(outputs[i], tangents[i]);
  }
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
