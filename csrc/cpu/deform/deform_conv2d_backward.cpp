// The backward, in up to three passes: through the samples (input, offset, mask), the weight, and the bias.
//
// A task owns a chunk of channels, so no two write the same part of the input's or the weight's gradient at once. What
// several tasks must add to, they add to in a fixed order, which makes every sum the same on any number of threads.
#include <torch/library.h>

#include <atomic>
#include <thread>
#include <vector>

#include "cpu/base/parallel.h"
#include "cpu/base/tensors.h"
#include "cpu/deform/tiles.h"

namespace mylib::cpu {
namespace {

using deform::Arguments;
using deform::Gradients;  // undefined where not wanted

constexpr int64_t kEnoughTasks = 16;
constexpr int64_t kLeastTaskPixels = 384;

// Lets a task wait for a step of an earlier one. Tasks are handed out in order, so that one is running or done; and
// workers allocate before they take a task, so it cannot fail.
class Relay {
 public:
  explicit Relay(int64_t tasks) : steps_done_(tasks) {}

  void finish_step(int64_t task) { steps_done_[task].fetch_add(1, std::memory_order_release); }

  void wait_for(int64_t task, int64_t step) const {
    while (steps_done_[task].load(std::memory_order_acquire) <= step) std::this_thread::yield();
  }

 private:
  std::vector<std::atomic<int64_t>> steps_done_;
};

// Where a gradient is summed: the result itself, unless it has several terms and a type narrower than T.
template <typename T>
class SumTarget {
 public:
  SumTarget(const at::Tensor& result, int64_t terms) : result_(result), sums_(result) {
    if (result.defined() && terms > 1 && !result.dtype().Match<T>()) {
      sums_ = empty_output(result.sizes(), c10::CppTypeToScalarType<T>::value);
    }
  }

  const at::Tensor& sums() const { return sums_; }

  void finish() const {
    if (!sums_.is_same(result_)) result_.copy_(sums_);
  }

 private:
  at::Tensor result_, sums_;
};

// A tile of the gradient of offset or mask, which the chunks of an offset group add to in turn.
template <typename T>
class RunningSum {
 public:
  RunningSum(const DeformPlan<T>& plan, const at::Tensor& sums, int64_t rows)
      : sums_(plan, sums), rows_(rows), tile_(sums.defined() ? rows : 0, plan.tile_pixels) {}

  Rows<T> open(int64_t offset_group, Span pixels, bool first_term) const {
    if (!sums_.defined()) return {};
    if (first_term) {
      std::fill(tile_.rows()[0], tile_.rows()[rows_], T(0));
    } else {
      sums_.read_planes(tile_.rows(), {offset_group * rows_, rows_}, pixels);
    }
    return tile_.rows();
  }

  void close(int64_t offset_group, Span pixels) const {
    if (sums_.defined()) sums_.write_planes(tile_.rows(), {offset_group * rows_, rows_}, pixels);
  }

 private:
  PixelTensor<T> sums_;
  int64_t rows_;
  Tile<T> tile_;
};

// A task takes a chunk through every tile of an image, or of a few small ones.
template <typename T>
void backward_samples(const DeformPlan<T>& plan, const Arguments& arguments, const ChunkedInput<T>& input,
                      const PixelTensor<T>& grad, const Gradients& results) {
  const deform::Shape& shape = plan.shape;
  const at::Tensor weight = arguments.weight.contiguous();
  const PixelTensor<T> grad_input(plan, results[deform::kInput]);
  const SumTarget<T> grad_offset(results[deform::kOffset], plan.chunks_per_offset_group);
  const SumTarget<T> grad_mask(results[deform::kMask], plan.chunks_per_offset_group);
  const bool takes_turns = grad_offset.sums().defined() || grad_mask.sums().defined();

  const int64_t task_images =
      std::clamp<int64_t>(kLeastTaskPixels * 16 / (16 * shape.output_area() + shape.input_area()), 1, shape.images);
  // A lane is the tasks that share offsets. Tasks that take turns are a whole round of lanes apart.
  const int64_t lanes = ceil_div(shape.images, task_images) * shape.offset_groups;
  const int64_t task_count = lanes * plan.chunks_per_offset_group, chunk_rows = plan.chunk_channels * shape.taps();
  Relay relay(task_count);

  const auto work = [&](TaskQueue& tasks) {
    TileLoader<T> loader(plan, arguments);
    const Tile<T> weights(chunk_rows, shape.group_filters()), column_grads(chunk_rows, plan.tile_pixels);
    const Tile<T> grad_tile(plan.most_chunk_filters(), plan.tile_pixels);
    const RunningSum<T> offset_sum(plan, grad_offset.sums(), 2 * shape.taps());
    const RunningSum<T> mask_sum(plan, grad_mask.sums(), shape.taps());
    const Scratch<T> map_sums(grad_input.defined() ? task_images * shape.input_area() * plan.chunk_channels + kMapSlack
                                                   : 0);

    for (int64_t task; tasks.next(task);) {
      const int64_t turn = task / lanes, offset_group = task % lanes % shape.offset_groups;
      const Span images = piece({0, shape.images}, task_images, task % lanes / shape.offset_groups);
      const Span channels = plan.channels_of(offset_group * plan.chunks_per_offset_group + turn);
      const Span chunk_filters = plan.filters_of(channels);
      const Span inputs{images.first * shape.input_area(), images.count * shape.input_area()};
      const Span outputs{images.first * shape.output_area(), images.count * shape.output_area()};
      const ChunkMap<T> map{grad_input.defined() ? map_sums.data() : nullptr, channels.count, channels.count,
                            images.first};

      if (map.data) std::fill_n(map.data, inputs.count * channels.count + kMapSlack, T(0));
      plan.for_each_group(channels, [&](Span rows, Span filters, int64_t weight_column) {
        plan.read(weights.rows(rows.first), transposed_block(weight, filters.first, weight_column), rows.count,
                  filters.count);
      });
      for (int64_t tile = 0; tile * plan.tile_pixels < outputs.count; ++tile) {
        const Span pixels = piece(outputs, plan.tile_pixels, tile);
        grad.read_planes(grad_tile.rows(), chunk_filters, pixels);
        Lookahead ahead = loader.lookahead(pixels, offset_group);
        plan.for_each_group(channels, [&](Span rows, Span filters, int64_t) {
          plan.multiply(column_grads.rows(rows.first), weights.rows(rows.first),
                        grad_tile.rows(filters.first - chunk_filters.first), {rows.count, pixels.count, filters.count},
                        /*accumulate=*/false, ahead);
        });
        const TileSamples<T> samples = loader.load(pixels, offset_group);
        if (takes_turns && turn > 0) relay.wait_for(task - lanes, tile);
        plan.backpropagate(
            shape, samples, input.map(channels), column_grads.rows(),
            {map, offset_sum.open(offset_group, pixels, turn == 0), mask_sum.open(offset_group, pixels, turn == 0)});
        offset_sum.close(offset_group, pixels);
        mask_sum.close(offset_group, pixels);
        relay.finish_step(task);
      }
      if (map.data) grad_input.write_pixels({map.data, channels.count}, channels, inputs);
    }
  };
  parallel_workers(task_count, work, plan.threaded);
  grad_offset.finish();
  grad_mask.finish();
}

// A task takes a chunk through a slice of the tiles; the slices of a chunk then add up in turn.
template <typename T>
void backward_weight(const DeformPlan<T>& plan, const Arguments& arguments, const ChunkedInput<T>& input,
                     const PixelTensor<T>& grad, const at::Tensor& result) {
  const deform::Shape& shape = plan.shape;
  const int64_t chunks = plan.chunk_count(), chunk_rows = plan.chunk_channels * shape.taps();
  const int64_t share = ceil_div(plan.all_pixels().count, ceil_div(2 * kEnoughTasks, chunks));
  const int64_t slice_pixels = round_up(std::max(share, kLeastTaskPixels), plan.tile_pixels);
  const int64_t slices = ceil_div(plan.all_pixels().count, slice_pixels);
  const SumTarget<T> grad_weight(result, slices);
  Relay relay(slices * chunks);

  // Vectors run along a group's filters, or along the pixels if it has too few.
  const bool few_filters = 2 * shape.group_filters() <= plan.lanes;
  const int64_t pitch = few_filters ? shape.group_filters() : round_up(shape.group_filters(), plan.lanes);

  const auto work = [&](TaskQueue& tasks) {
    TileLoader<T> loader(plan, arguments);
    const Tile<T> columns(chunk_rows, plan.tile_pixels), sums(chunk_rows, pitch),
        earlier(slices > 1 ? chunk_rows : 0, pitch);
    const int64_t grad_rows = few_filters ? plan.most_chunk_filters() : plan.tile_pixels;
    const Tile<T> grad_tile(grad_rows,
                            few_filters ? plan.tile_pixels : spread_pitch(plan.most_chunk_filters() + plan.lanes));
    std::fill(grad_tile.rows()[0], grad_tile.rows()[grad_rows], T(0));  // vectors run past the last filter

    for (int64_t task; tasks.next(task);) {
      const int64_t slice = task / chunks, chunk = task % chunks;
      const Span channels = plan.channels_of(chunk), chunk_filters = plan.filters_of(channels);
      const Span outputs = piece(plan.all_pixels(), slice_pixels, slice);
      std::fill(sums.rows()[0], sums.rows()[chunk_rows], T(0));

      for (int64_t tile = 0; tile * plan.tile_pixels < outputs.count; ++tile) {
        const Span pixels = piece(outputs, plan.tile_pixels, tile);
        plan.sample(shape, loader.load(pixels, plan.offset_group_of(chunk)), input.map(channels), columns.rows());
        const bool last = pixels.end() == outputs.end();
        Lookahead ahead =
            last ? Lookahead{}
                 : loader.lookahead(piece(outputs, plan.tile_pixels, tile + 1), plan.offset_group_of(chunk));
        few_filters ? grad.read_planes(grad_tile.rows(), chunk_filters, pixels)
                    : grad.read_pixels(grad_tile.rows(), chunk_filters, pixels);
        plan.for_each_group(channels, [&](Span rows, Span filters, int64_t) {
          const int64_t filter = filters.first - chunk_filters.first;
          const ProductSize size{rows.count, filters.count, pixels.count};
          if (few_filters) {
            plan.add_row_products(sums.rows(rows.first), columns.rows(rows.first), grad_tile.rows(filter), size);
          } else {
            plan.multiply(sums.rows(rows.first), columns.rows(rows.first), grad_tile.rows().from(0, filter), size,
                          /*accumulate=*/true, ahead);
          }
        });
      }

      if (slice > 0) relay.wait_for(task - chunks, 0);
      plan.for_each_group(channels, [&](Span rows, Span filters, int64_t weight_column) {
        const StoredMatrix block = transposed_block(grad_weight.sums(), filters.first, weight_column);
        if (slice > 0) {
          plan.read(earlier.rows(), block, rows.count, filters.count);
          for (int64_t row = 0; row < rows.count; ++row) {
            T* __restrict sum = sums.rows(rows.first)[row];
            const T* term = earlier.rows()[row];
#pragma omp simd
            for (int64_t i = 0; i < filters.count; ++i) sum[i] += term[i];
          }
        }
        plan.write(block, sums.rows(rows.first), rows.count, filters.count);
      });
      relay.finish_step(task);
    }
  };
  parallel_workers(slices * chunks, work, plan.threaded);
  grad_weight.finish();
}

// A task sums a few filters over every tile, as their product with a row of ones.
template <typename T>
void backward_bias(const DeformPlan<T>& plan, const PixelTensor<T>& grad, const at::Tensor& result) {
  constexpr int64_t kFilters = 16, kPixels = 256;
  const std::vector<T> ones(kPixels, T(1));
  const auto sum_filters = [&](int64_t task) {
    const Span filters = piece({0, plan.shape.filters}, kFilters, task);
    alignas(64) T values[kFilters * kPixels];
    double totals[kFilters] = {};
    for (int64_t tile = 0; tile * kPixels < plan.all_pixels().count; ++tile) {
      const Span pixels = piece(plan.all_pixels(), kPixels, tile);
      T sums[kFilters] = {};
      grad.read_planes({values, kPixels}, filters, pixels);
      plan.add_row_products({sums, 1}, {values, kPixels}, {ones.data(), 0}, {filters.count, 1, pixels.count});
      for (int64_t i = 0; i < filters.count; ++i) totals[i] += sums[i];
    }
    std::copy_n(totals, filters.count, values);
    char* target = static_cast<char*>(result.mutable_data_ptr()) + filters.first * result.element_size();
    plan.write({target, result.scalar_type(), 0, 1}, {values, 0}, 1, filters.count);
  };
  parallel_tasks(ceil_div(plan.shape.filters, kFilters), sum_filters, plan.threaded);
}

template <typename T>
void backward(const at::Tensor& grad_output, const Arguments& arguments, const Gradients& results) {
  const deform::Shape shape = deform::shape_of(arguments);
  // Chunks are the tasks here, so a small batch of few channels takes narrow ones.
  const int64_t share = shape.images * shape.channels / kEnoughTasks;
  const auto plan = DeformPlan<T>::for_columns(shape, std::clamp<int64_t>(share - share % 16, 16, kMaxChunkChannels));
  const PixelTensor<T> grad(plan, grad_output);

  const bool positions = results[deform::kOffset].defined() || results[deform::kMask].defined();
  const bool weight = results[deform::kWeight].defined();
  const auto input = positions || weight ? ChunkedInput<T>(plan, arguments.input) : ChunkedInput<T>();
  if (positions || results[deform::kInput].defined()) backward_samples(plan, arguments, input, grad, results);
  if (weight) backward_weight(plan, arguments, input, grad, results[deform::kWeight]);
  if (results[deform::kBias].defined()) backward_bias(plan, grad, results[deform::kBias]);
}

deform::GradientTuple deform_conv2d_backward(const at::Tensor& grad, const at::Tensor& input, const at::Tensor& offset,
                                             const at::Tensor& weight, c10::SymIntArrayRef stride,
                                             c10::SymIntArrayRef padding, c10::SymIntArrayRef dilation,
                                             const std::optional<at::Tensor>& mask, int64_t wanted) {
  const Arguments given{input, offset, weight, {}, mask.value_or(at::Tensor()), stride, padding, dilation};
  const auto specs = deform::check_backward(grad, given, wanted);
  const Arguments arguments = deform::promoted(given);
  const at::ScalarType dtype = arguments.input.scalar_type();

  Gradients results, computed;
  for (int i = 0; i < deform::kOperandCount; ++i) {
    results[i] = empty_output(C10_AS_INTARRAYREF_SLOW(specs[i].sizes), dtype == at::kDouble ? dtype : specs[i].dtype,
                              specs[i].format);
    if (deform::wants(wanted, i)) computed[i] = results[i];
    if (grad.numel() == 0) results[i].zero_();
  }
  if (grad.numel() > 0)
    with_compute_type(dtype, [&](auto t) { backward<decltype(t)>(grad.to(dtype), arguments, computed); });
  for (int i = 0; i < deform::kOperandCount; ++i) {
    if (results[i].scalar_type() != specs[i].dtype) results[i] = results[i].to(specs[i].dtype);
  }
  return std::tuple_cat(results);
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, CPU, m) {
  m.impl("_deform_conv2d_backward", TORCH_FN(deform_conv2d_backward));
}

}  // namespace mylib::cpu
