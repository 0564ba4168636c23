// The backward's pass through the samples, which gives the gradients of input, offset and mask.
//
// For each tile and chunk, a product gives the gradient of the columns, and simd/sampling.cpp hands it on to the pixels
// and positions that were sampled. Both ways to run the pass add the same terms in the same order.
#pragma once

#include <limits>
#include <vector>

#include "cpu/deform/ordered_sums.h"
#include "cpu/deform/tiles.h"

namespace mylib::cpu {

constexpr int64_t kLeastTaskPixels = 384;

template <typename T>
class SamplePass {
 public:
  SamplePass(const DeformPlan<T>& plan, const deform::Arguments& arguments, const ChunkedInput<T>& input,
             const PixelTensor<T>& grad, const deform::Gradients& results)
      : plan_(plan),
        shape_(plan.shape),
        arguments_(arguments),
        input_(input),
        grad_(grad),
        weight_(arguments.weight.contiguous()),
        offset_sums_(results[deform::kOffset], plan.chunks_per_offset_group),
        mask_sums_(results[deform::kMask], plan.chunks_per_offset_group),
        grad_input_(plan, results[deform::kInput]),
        grad_offset_(plan, offset_sums_.sums()),
        grad_mask_(plan, mask_sums_.sums()),
        part_images_(std::clamp<int64_t>(kLeastTaskPixels * 16 / (16 * shape_.output_area() + shape_.input_area()), 1,
                                         shape_.images)),
        teams_(ceil_div(shape_.images, part_images_) * shape_.offset_groups),
        parts_(teams_ * plan.chunks_per_offset_group),
        chunk_rows_(plan.chunk_channels * shape_.taps()),
        position_rows_(grad_offset_.defined() || grad_mask_.defined() ? 3 * shape_.taps() : 0) {}

  void run() const {
    parts_ < plan_.threads() ? run_in_stages() : run_by_parts();
    offset_sums_.finish();
    mask_sums_.finish();
  }

 private:
  static constexpr int64_t kFewestRowsInBand = 4;
  static constexpr int64_t kStageBytesPerThread = 2 << 20;

  // A chunk of an image, or of a few small ones. A team is the parts that share offsets, and they take turns to add to
  // the gradients of those. Parts are numbered turn × teams + team.
  struct Part {
    int64_t turn, offset_group;
    Span channels, images, outputs;
  };

  Part part_at(int64_t number) const {
    const int64_t turn = number / teams_, offset_group = number % teams_ % shape_.offset_groups;
    const Span images = piece({0, shape_.images}, part_images_, number % teams_ / shape_.offset_groups);
    return {turn,
            offset_group,
            plan_.channels_of(offset_group * plan_.chunks_per_offset_group + turn),
            images,
            {images.first * shape_.output_area(), images.count * shape_.output_area()}};
  }

  // Scratch for the input's gradient in one part, or in a band of the rows of its only image.
  class Band {
   public:
    Band(const SamplePass& pass, int64_t most_rows)
        : pass_(pass),
          sums_(pass.grad_input_.defined()
                    ? pass.part_images_ * most_rows * pass.shape_.x.input * pass.plan_.chunk_channels + kMapSlack
                    : 0) {}

    void start(const Part& part, Span rows) {
      if (!pass_.grad_input_.defined()) return;
      const int64_t width = pass_.shape_.x.input;
      channels_ = part.channels;
      pixels_ = {part.images.first * pass_.shape_.input_area() + rows.first * width,
                 part.images.count * rows.count * width};
      target_ = {{sums_.data(), channels_.count, channels_.count, part.images.first}, rows.first, rows.count};
      std::fill_n(sums_.data(), pixels_.count * channels_.count + kMapSlack, T(0));
    }

    const SampleGradients<T>& target() const { return target_; }

    void finish() const {
      if (target_.input.data) pass_.grad_input_.write_pixels({sums_.data(), channels_.count}, channels_, pixels_);
    }

   private:
    const SamplePass& pass_;
    Scratch<T> sums_;
    Span channels_{}, pixels_{};
    SampleGradients<T> target_{};
  };

  void read_weights(const Part& part, Rows<T> weights) const {
    plan_.for_each_group(part.channels, [&](Span rows, Span filters, int64_t weight_column) {
      plan_.read(weights.from(rows.first), transposed_block(weight_, filters.first, weight_column), rows.count,
                 filters.count);
    });
  }

  // A thread's scratch.
  struct Worker {
    explicit Worker(const SamplePass& pass)
        : loader(pass.plan_, pass.arguments_),
          multiply(pass.plan_),
          grad_tile(pass.plan_.most_chunk_filters(), pass.plan_.tile_pixels) {}

    TileLoader<T> loader;
    Multiplier<T> multiply;
    Tile<T> grad_tile;
  };

  // Fills a tile of the columns' gradient, adds its share to `target`, and fills `positions` with its terms for the
  // offsets and then the mask.
  TileSamples<T> backpropagate(Worker& worker, const Part& part, Span pixels, Rows<const T> weights,
                               Rows<T> column_grads, SampleGradients<T> target, Rows<T> positions) const {
    const Span chunk_filters = plan_.filters_of(part.channels);
    grad_.read_planes(worker.grad_tile.rows(), chunk_filters, pixels);
    Lookahead ahead = worker.loader.lookahead(pixels, part.offset_group);
    plan_.for_each_group(part.channels, [&](Span rows, Span filters, int64_t) {
      worker.multiply(column_grads.from(rows.first), weights.from(rows.first),
                      worker.grad_tile.rows(filters.first - chunk_filters.first),
                      {rows.count, pixels.count, filters.count}, /*accumulate=*/false, ahead);
    });
    std::fill(positions[0], positions[position_rows_], T(0));
    if (grad_offset_.defined()) target.offsets = positions;
    if (grad_mask_.defined()) target.mask = positions.from(2 * shape_.taps());
    const TileSamples<T> samples = worker.loader.load(pixels, part.offset_group);
    if (position_rows_ || target.input.data)
      plan_.backpropagate(shape_, samples, input_.map(part.channels), column_grads, target);
    return samples;
  }

  // Calls `body(gradient, its channels, their first row in a tile of positions)` for the offsets and the mask.
  template <typename Body>
  void for_each_position_gradient(const Part& part, const Body& body) const {
    const int64_t taps = shape_.taps();
    if (grad_offset_.defined()) body(grad_offset_, Span{part.offset_group * 2 * taps, 2 * taps}, 0);
    if (grad_mask_.defined()) body(grad_mask_, Span{part.offset_group * taps, taps}, 2 * taps);
  }

  // A task takes a part through all its tiles.
  void run_by_parts() const {
    Relay relay(parts_);
    const auto work = [&](TaskQueue& tasks) {
      Worker worker(*this);
      Band band(*this, shape_.y.input);
      const Tile<T> weights(chunk_rows_, shape_.group_filters()), column_grads(chunk_rows_, plan_.tile_pixels);
      const Tile<T> positions(position_rows_, plan_.tile_pixels), earlier(position_rows_, plan_.tile_pixels);
      for (int64_t task; tasks.next(task);) {
        const Part part = part_at(task);
        band.start(part, {0, shape_.y.input});
        read_weights(part, weights.rows());
        for (int64_t tile = 0; tile * plan_.tile_pixels < part.outputs.count; ++tile) {
          const Span pixels = piece(part.outputs, plan_.tile_pixels, tile);
          backpropagate(worker, part, pixels, weights.rows(), column_grads.rows(), band.target(), positions.rows());
          for_each_position_gradient(part, [&](const PixelTensor<T>& gradient, Span channels, int64_t row) {
            if (part.turn > 0) {
              relay.wait_for(task - teams_, tile);
              add_rows<T>(positions.rows(row), gradient.view_planes(earlier.rows(), channels, pixels), channels.count,
                          pixels.count);
            }
            gradient.write_planes(positions.rows(row), channels, pixels);
          });
          relay.finish_step(task);
        }
        band.finish();
      }
    };
    parallel_workers(parts_, work, plan_.threaded);
  }

  // Holds the input rows that a tile's samples read.
  Span rows_reached(const TileSamples<T>& samples, int64_t pixels) const {
    T least = std::numeric_limits<T>::infinity(), most = -least;
    for (int64_t tap = 0; tap < shape_.taps(); ++tap) {
      const T tap_y = tap / shape_.x.kernel * shape_.y.dilation, *offsets = samples.offsets[2 * tap];
#pragma omp simd reduction(min : least) reduction(max : most)
      for (int64_t i = 0; i < pixels; ++i) {
        const T y = samples.origin_y[i] + tap_y + offsets[i];
        least = y < least ? y : least;
        most = y > most ? y : most;
      }
    }
    const auto row_at = [&](T y) { return static_cast<int64_t>(std::clamp<double>(y, -1, shape_.y.input)); };
    return {row_at(least) - 1, row_at(most) - row_at(least) + 3};
  }

  // A stage has some tiles of every part. First each tile is a task, which leaves out the input's gradient and keeps
  // its columns. Then each band of each part takes in the tiles that reach it, and each team's terms are summed.
  void run_in_stages() const {
    const int64_t threads = plan_.threads(), tile_pixels = plan_.tile_pixels, height = shape_.y.input;
    const int64_t tiles = ceil_div(part_images_ * shape_.output_area(), tile_pixels),
                  rows = chunk_rows_ + position_rows_;
    const int64_t stage_tiles =
        std::clamp<int64_t>(threads * kStageBytesPerThread / (parts_ * rows * tile_pixels * sizeof(T)), 1, tiles);
    const int64_t band_rows =
        part_images_ > 1
            ? height
            : std::max(kFewestRowsInBand, ceil_div(height * stage_tiles, tiles * ceil_div(threads, parts_)));
    const int64_t part_bands = grad_input_.defined() ? ceil_div(height, band_rows) : 0;

    const Tile<T> weights(parts_ * chunk_rows_, shape_.group_filters()), kept(parts_ * stage_tiles * rows, tile_pixels);
    std::vector<Span> reached(parts_ * stage_tiles);
    std::vector<Band> bands;
    for (int64_t i = 0; i < parts_ * part_bands; ++i) bands.emplace_back(*this, std::min(band_rows, height));
    parallel_tasks(parts_, [&](int64_t part) { read_weights(part_at(part), weights.rows(part * chunk_rows_)); });

    for (int64_t first_tile = 0; first_tile < tiles; first_tile += stage_tiles) {
      // A slot is one tile of one part. The last team may lack some.
      const auto pixels_of = [&](const Part& part, int64_t slot) {
        return piece(part.outputs, tile_pixels, first_tile + slot % stage_tiles);
      };
      parallel_workers(parts_ * stage_tiles, [&](TaskQueue& tasks) {
        Worker worker(*this);
        for (int64_t slot; tasks.next(slot);) {
          const Part part = part_at(slot / stage_tiles);
          const Span pixels = pixels_of(part, slot);
          reached[slot] = {};
          if (pixels.count <= 0) continue;
          const TileSamples<T> samples =
              backpropagate(worker, part, pixels, weights.rows(slot / stage_tiles * chunk_rows_),
                            kept.rows(slot * rows), {}, kept.rows(slot * rows + chunk_rows_));
          reached[slot] = part_bands > 1 ? rows_reached(samples, pixels.count) : Span{0, height};
        }
      });

      const auto add_to_band = [&](TileLoader<T>& loader, int64_t number) {
        const int64_t first_slot = number / part_bands * stage_tiles;
        const Part part = part_at(number / part_bands);
        const Span own_rows = piece({0, height}, band_rows, number % part_bands);
        if (first_tile == 0) bands[number].start(part, own_rows);
        for (int64_t slot = first_slot; slot < first_slot + stage_tiles; ++slot) {
          if (shared_part(reached[slot], own_rows).count <= 0) continue;
          plan_.backpropagate(shape_, loader.load(pixels_of(part, slot), part.offset_group), input_.map(part.channels),
                              kept.rows(slot * rows), bands[number].target());
        }
        if (first_tile + stage_tiles >= tiles) bands[number].finish();
      };
      const auto sum_team = [&](int64_t slot) {
        const Part part = part_at(slot / stage_tiles);
        const Span pixels = pixels_of(part, slot);
        if (pixels.count <= 0) return;
        const Rows<T> sums = kept.rows(slot * rows + chunk_rows_);
        for (int64_t turn = 1; turn < plan_.chunks_per_offset_group; ++turn) {
          add_rows<T>(sums, sums.from(turn * teams_ * stage_tiles * rows), position_rows_, pixels.count);
        }
        for_each_position_gradient(part, [&](const PixelTensor<T>& gradient, Span channels, int64_t row) {
          gradient.write_planes(sums.from(row), channels, pixels);
        });
      };
      const int64_t band_count = bands.size();
      parallel_workers(band_count + teams_ * stage_tiles, [&](TaskQueue& tasks) {
        TileLoader<T> loader(plan_, arguments_);
        for (int64_t task; tasks.next(task);)
          task < band_count ? add_to_band(loader, task) : sum_team(task - band_count);
      });
    }
  }

  const DeformPlan<T>& plan_;
  const deform::Shape& shape_;
  const deform::Arguments& arguments_;
  const ChunkedInput<T>& input_;
  const PixelTensor<T>& grad_;
  const at::Tensor weight_;
  const SumTarget<T> offset_sums_, mask_sums_;
  const PixelTensor<T> grad_input_, grad_offset_, grad_mask_;
  const int64_t part_images_, teams_, parts_, chunk_rows_, position_rows_;
};

}  // namespace mylib::cpu
