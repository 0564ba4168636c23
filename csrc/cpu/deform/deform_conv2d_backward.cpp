// The backward, in up to three passes: through the samples (input, offset, mask), the weight, and the bias.
//
// A task owns a chunk of channels, so no two write the same part of the input's or the weight's gradient at once. What
// several tasks must add to, they add to in a fixed order, which makes every sum the same on any number of threads.
// When chunks are too few for the threads, each pass is cut finer in a way that leaves its sums as they are.
#include <torch/library.h>

#include <vector>

#include "cpu/base/parallel.h"
#include "cpu/base/tensors.h"
#include "cpu/deform/ordered_sums.h"
#include "cpu/deform/sample_pass.h"
#include "cpu/deform/tiles.h"

namespace mylib::cpu {
namespace {

using deform::Arguments;
using deform::Gradients;  // undefined where not wanted

constexpr int64_t kEnoughTasks = 16;
constexpr int64_t kLeastTaskFilters = 64;  // each part of the filters samples the columns again

// A task takes a chunk through a slice of the tiles, for all filters or a share of them. The slices then add up in
// turn.
template <typename T>
void backward_weight(const DeformPlan<T>& plan, const Arguments& arguments, const ChunkedInput<T>& input,
                     const PixelTensor<T>& grad, const at::Tensor& result) {
  const deform::Shape& shape = plan.shape;
  const int64_t chunks = plan.chunk_count(), chunk_rows = plan.chunk_channels * shape.taps();
  const int64_t share = ceil_div(plan.all_pixels().count, ceil_div(2 * kEnoughTasks, chunks));
  const int64_t slice_pixels = round_up(std::max(share, kLeastTaskPixels), plan.tile_pixels);
  const int64_t slices = ceil_div(plan.all_pixels().count, slice_pixels);
  const SumTarget<T> grad_weight(result, slices);
  const int64_t wanted_shares = shape.groups == 1 ? ceil_div(plan.threads(), slices * chunks) : 1;
  const int64_t task_filters = round_up(ceil_div(shape.filters, wanted_shares), kLeastTaskFilters);
  const int64_t blocks = chunks * ceil_div(shape.filters, task_filters);
  Relay relay(slices * blocks);

  // Vectors run along a group's filters, or along the pixels if it has too few.
  const bool few_filters = 2 * shape.group_filters() <= plan.lanes;
  const int64_t pitch = few_filters ? shape.group_filters() : round_up(shape.group_filters(), plan.lanes);

  const auto work = [&](TaskQueue& tasks) {
    TileLoader<T> loader(plan, arguments);
    Multiplier<T> multiply(plan);
    const Tile<T> columns(chunk_rows, plan.tile_pixels), sums(chunk_rows, pitch),
        earlier(slices > 1 ? chunk_rows : 0, pitch);
    const int64_t grad_rows = few_filters ? plan.most_chunk_filters() : plan.tile_pixels;
    const Tile<T> grad_tile(grad_rows,
                            few_filters ? plan.tile_pixels : spread_pitch(plan.most_chunk_filters() + plan.lanes));
    std::fill(grad_tile.rows()[0], grad_tile.rows()[grad_rows], T(0));  // vectors run past the last filter

    for (int64_t task; tasks.next(task);) {
      const int64_t slice = task / blocks, chunk = task % chunks;
      const Span channels = plan.channels_of(chunk),
                 own_filters = piece({0, shape.filters}, task_filters, task % blocks / chunks);
      const Span chunk_filters = shared_part(plan.filters_of(channels), own_filters);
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
        plan.for_each_group(channels, own_filters, [&](Span rows, Span filters, int64_t) {
          const int64_t filter = filters.first - chunk_filters.first;
          const ProductSize size{rows.count, filters.count, pixels.count};
          if (few_filters) {
            plan.add_row_products(sums.rows(rows.first), columns.rows(rows.first), grad_tile.rows(filter), size);
          } else {
            multiply(sums.rows(rows.first), Rows<const T>(columns.rows(rows.first)), grad_tile.rows().from(0, filter),
                     size,
                     /*accumulate=*/true, ahead);
          }
        });
      }

      if (slice > 0) relay.wait_for(task - blocks, 0);
      plan.for_each_group(channels, own_filters, [&](Span rows, Span filters, int64_t weight_column) {
        const StoredMatrix block = transposed_block(grad_weight.sums(), filters.first, weight_column);
        if (slice > 0) {
          plan.read(earlier.rows(), block, rows.count, filters.count);
          add_rows<T>(sums.rows(rows.first), earlier.rows(), rows.count, filters.count);
        }
        plan.write(block, sums.rows(rows.first), rows.count, filters.count);
      });
      relay.finish_step(task);
    }
  };
  parallel_workers(slices * blocks, work, plan.threaded);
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
  const auto plan =
      DeformPlan<T>::for_columns(arguments, std::clamp<int64_t>(share - share % 16, 16, kMaxChunkChannels));
  const PixelTensor<T> grad(plan, grad_output);

  const bool positions = results[deform::kOffset].defined() || results[deform::kMask].defined();
  const bool weight = results[deform::kWeight].defined();
  const auto input = positions || weight ? ChunkedInput<T>(plan, arguments.input) : ChunkedInput<T>();
  if (positions || results[deform::kInput].defined()) SamplePass<T>(plan, arguments, input, grad, results).run();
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
