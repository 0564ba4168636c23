#include "cpu/roi/rotated_direct.h"

#include <ATen/OpMathType.h>

#include "cpu/base/parallel.h"
#include "cpu/base/tensors.h"
#include "cpu/roi/taps.h"

namespace mylib::cpu {
namespace {

// The four pixels around a sample, as offsets in a plane.
template <typename T>
struct Corners {
  int64_t offsets[4];
  std::array<T, 4> weights;
};

template <typename T, typename Visit, typename EndBin>
void for_each_sample(const roi::Call& call, const PlacedBoxes& boxes, const PlacedBox& box, const at::Tensor& map,
                     const at::Tensor& pooled, Visit visit, EndBin end_bin) {
  const RoiFrame frame{call.options(), pooled.size(2), pooled.size(3), map.size(2), map.size(3)};
  const int64_t row_stride = map.stride(2), column_stride = map.stride(3);
  const auto visit_corners = [&](auto y, auto x, T share) {
    const int64_t top = y.low * row_stride, bottom = y.high * row_stride;
    const int64_t left = x.low * column_stride, right = x.high * column_stride;
    visit(Corners<T>{{top + left, top + right, bottom + left, bottom + right}, corner_weights(y, x, share)});
  };
  with_compute_type(boxes.coordinates.scalar_type(), [&](auto zero) {
    using G = decltype(zero);
    const G* coordinates = boxes.coordinates.const_data_ptr<G>() + box.row * 6 + 1;
    const auto grid = roi::RotatedGrid<G>::of(coordinates, call.scales[0], frame.rows, frame.columns, frame.options);
    for_each_rotated_sample<T>(grid, frame, visit_corners, end_bin);
  });
}

}  // namespace

void pool_rotated_directly(const roi::Call& call, const PlacedBoxes& boxes, const at::Tensor& map,
                           const at::Tensor& output) {
  const at::Tensor wide = map.to(at::toOpMathType(map.scalar_type()));
  const at::Tensor sums = wide.is_same(map) ? output : empty_output(output.sizes(), wide.scalar_type());
  const int64_t channels = wide.size(1), channel_stride = wide.stride(1), bins = sums.size(2) * sums.size(3);
  with_compute_type(wide.scalar_type(), [&](auto zero) {
    using T = decltype(zero);
    const auto pool_box = [&](int64_t index) {
      const PlacedBox& box = boxes.placed[index];
      const T* image = wide.const_data_ptr<T>() + box.image * wide.stride(0);
      T *target = sums.mutable_data_ptr<T>() + box.row * channels * bins, totals[kMostDirectChannels] = {};
      const auto add = [&](const Corners<T>& corners) {
        const auto& [at, weight] = corners;
        for (int64_t channel = 0; channel < channels; ++channel) {
          const T* plane = image + channel * channel_stride;
          totals[channel] += (plane[at[0]] * weight[0] + plane[at[1]] * weight[1]) +
                             (plane[at[2]] * weight[2] + plane[at[3]] * weight[3]);
        }
      };
      for_each_sample<T>(call, boxes, box, wide, sums, add, [&] {
        for (int64_t channel = 0; channel < channels; ++channel)
          target[channel * bins] = std::exchange(totals[channel], 0);
        ++target;
      });
    };
    parallel_tasks(boxes.placed.size(), pool_box, sums.numel() > 1000);
  });
  if (!sums.is_same(output)) output.copy_(sums);
}

void spread_rotated_directly(const roi::Call& call, const PlacedBoxes& boxes, const at::Tensor& grad,
                             const at::Tensor& map_grad) {
  const at::Tensor wide = grad.to(map_grad.scalar_type());
  const int64_t channels = grad.size(1), channel_stride = map_grad.stride(1), bins = grad.size(2) * grad.size(3);
  map_grad.zero_();
  with_compute_type(wide.scalar_type(), [&](auto zero) {
    using T = decltype(zero);
    parallel_tasks(map_grad.size(0), [&](int64_t image) {
      T* planes = map_grad.mutable_data_ptr<T>() + image * map_grad.stride(0);
      for (const PlacedBox& box : boxes.of_image(image)) {
        const T* source = wide.const_data_ptr<T>() + box.row * channels * bins;
        const auto add = [&](const Corners<T>& corners) {
          for (int64_t channel = 0; channel < channels; ++channel) {
            const T value = source[channel * bins];
            for (int i = 0; i < 4; ++i)
              planes[channel * channel_stride + corners.offsets[i]] += corners.weights[i] * value;
          }
        };
        for_each_sample<T>(call, boxes, box, map_grad, grad, add, [&] { ++source; });
      }
    });
  });
}

}  // namespace mylib::cpu
