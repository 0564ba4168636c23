#include "cpu/sampling/simd/point_sample.h"

#include <torch/library.h>

#include <algorithm>
#include <array>
#include <limits>

#include "common/host_device.h"
#include "cpu/base/tensors.h"
#include "ops/sampling/point_checks.h"

namespace mylib::cpu {
namespace {

constexpr int64_t kLeastThreadedWork = 1 << 12;  // in samples
constexpr int64_t kPixelsPerSample = 32;         // that can be cleared in the time of one
constexpr int64_t kTasksPerThread = 4;

// A task's maps should stay in the second-level cache, but be enough to pay for locating the points.
constexpr int64_t kTaskMapBytes = 512 << 10, kLeastTaskChannels = 4, kCacheLine = 64, kWidestVector = 16;

// Which dimension a task must hold whole, since it sums over it.
enum class Whole { kNeither, kPoints, kChannels };

bool suits_channels_in_lanes(const at::Tensor& maps, int64_t points) {
  constexpr int64_t kFewestChannels = 6, kFewestPointsForLanes = 32;
  const bool slow_by_points = points < kFewestPointsForLanes || is_mostly_edge(maps.size(2), maps.size(3));
  return maps.size(1) >= kFewestChannels && (maps.stride(1) == 1 || slow_by_points);
}

struct Call {
  at::Tensor input, points;
  bool by_channels;

  Call(const at::Tensor& maps, const at::Tensor& where, bool by_channels = false) : by_channels(by_channels) {
    const bool wide = maps.scalar_type() == at::kDouble || where.scalar_type() == at::kDouble;
    input = wide ? maps.to(at::kDouble) : maps;
    const int64_t reach = (input.size(2) - 1) * input.stride(2) + (input.size(3) - 1) * input.stride(3);
    if (reach > std::numeric_limits<int32_t>::max()) input = input.contiguous();
    points = where.to(wide ? at::kDouble : at::kFloat).contiguous();
  }

  int64_t samples() const { return input.size(0) * input.size(1) * points.size(1); }

  // Runs `worker(kernels, problem, tasks)` on each thread.
  template <typename Worker>
  void run(Whole whole, Worker worker) const {
    const int64_t images = input.size(0), channels = input.size(1), count = points.size(1);
    const int64_t cleared = whole == Whole::kPoints ? input.numel() : 0;
    const bool threaded = samples() + cleared / kPixelsPerSample >= kLeastThreadedWork;
    const int64_t wanted_parts = ceil_div(threaded ? kTasksPerThread * thread_count() : 1, images);

    const int64_t size = input.element_size(), cached = kTaskMapBytes / (input.size(2) * input.size(3) * size);
    const int64_t sharing_a_line = input.stride(1) == 1 && whole != Whole::kPoints ? kCacheLine / size : 1;
    int64_t task_channels = std::max({cached, kLeastTaskChannels, sharing_a_line});
    // Vectors want to be full, and adjacent channels are read best all at once.
    if (by_channels) task_channels = round_up(input.stride(1) == 1 ? channels : task_channels, kWidestVector);
    if (whole == Whole::kChannels) task_channels = channels;
    if (whole == Whole::kPoints) task_channels = std::min(task_channels, ceil_div(channels, wanted_parts));
    const int64_t point_parts = whole == Whole::kPoints ? 1 : ceil_div(wanted_parts, ceil_div(channels, task_channels));

    with_compute_type(points.scalar_type(), [&](auto element) {
      using T = decltype(element);
      const auto narrow = [](int64_t value) { return static_cast<int32_t>(value); };
      const PointProblem<T> problem{input.const_data_ptr(),
                                    input.scalar_type(),
                                    channels,
                                    input.stride(0),
                                    input.stride(1),
                                    narrow(input.size(2)),
                                    narrow(input.size(3)),
                                    narrow(input.stride(2)),
                                    narrow(input.stride(3)),
                                    points.const_data_ptr<T>(),
                                    count,
                                    task_channels,
                                    round_up(ceil_div(count, point_parts), kPointChunk)};
      const auto work = [&](TaskQueue& tasks) {
        with_isa([&](auto isa) { worker(PointKernels<isa(), T>{}, problem, tasks); });
      };
      parallel_workers(images * problem.channel_parts() * problem.point_parts(), work, threaded);
    });
  }
};

at::Tensor forward(const at::Tensor& input, const at::Tensor& points) {
  const c10::SymDimVector shape = checks::point_sample(input, points);
  const Call call(input, points, suits_channels_in_lanes(input, points.size(1)));
  const at::Tensor output = empty_output(C10_AS_INTARRAYREF_SLOW(shape), call.input.scalar_type());
  if (call.samples() == 0) return output.to(input.scalar_type());
  void* const data = output.mutable_data_ptr();
  call.run(Whole::kNeither, [&](auto kernels, auto& problem, auto& tasks) {
    (call.by_channels ? kernels.forward_by_channels : kernels.forward)(problem, data, tasks);
  });
  return output.to(input.scalar_type());
}

std::vector<at::Tensor> backward(const at::Tensor& grad, const at::Tensor& input, const at::Tensor& points,
                                 std::array<bool, 2> needed) {
  checks::point_sample_backward(grad, input, points);
  const Call call(input, points);
  const at::Tensor upstream = grad.to(call.input.scalar_type()).contiguous();
  const auto gradient_of = [&](const at::Tensor& argument, Whole whole) -> at::Tensor {
    const at::ScalarType dtype = call.points.scalar_type();
    const at::Tensor result = empty_output(argument.sizes(), dtype);
    if (call.samples() == 0) return result.zero_().to(argument.scalar_type());
    void* const data = result.mutable_data_ptr();
    call.run(whole, [&](auto kernels, auto& problem, auto& tasks) {
      using T = std::decay_t<decltype(*problem.points)>;
      const auto kernel = whole == Whole::kPoints ? kernels.input_gradient : kernels.points_gradient;
      kernel(problem, upstream.const_data_ptr(), static_cast<T*>(data), tasks);
    });
    return result.to(argument.scalar_type());
  };
  std::vector<at::Tensor> gradients;
  if (needed[0]) gradients.push_back(gradient_of(input, Whole::kPoints));
  if (needed[1]) gradients.push_back(gradient_of(points, Whole::kChannels));
  return gradients;
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, CPU, m) {
  m.impl("point_sample", TORCH_FN(forward));
  m.impl("_point_sample_backward", TORCH_FN(backward));
}

}  // namespace mylib::cpu
