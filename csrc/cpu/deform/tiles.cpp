#include "cpu/deform/tiles.h"

#include <limits>

#include "cpu/base/parallel.h"

namespace mylib::cpu {
namespace {

constexpr int64_t kChannelsPerLine = 16;
constexpr int64_t kChunkRows = 320;          // long enough to hide the start and end of a product
constexpr int64_t kColumnBytes = 160 << 10;  // with a tile of the output, well within a second-level cache
constexpr int64_t kCopyPixels = 512;
constexpr double kThreadedWork = 2e5;  // in multiply-adds; a sample costs about 32

// The instructions take the weights in pairs, and a small product does not repay rounding its operands.
bool suits_bfloat16(const deform::Shape& shape) {
  constexpr int64_t kFewestFilters = 32, kLeastDepth = 32;
  const int64_t channels = std::min(shape.group_channels(), shape.offset_group_channels());
  const bool in_pairs = shape.group_channels() % 2 == 0 && shape.offset_group_channels() % 2 == 0;
  return in_pairs && shape.group_filters() >= kFewestFilters && channels * shape.taps() >= kLeastDepth;
}

}  // namespace

template <typename T>
DeformKernels<T>::DeformKernels() {
  with_isa([this](auto isa) {
    using M = MatrixKernels<isa(), T>;
    using S = DeformSamplingKernels<isa(), T>;
    lanes = M::lanes();
    panel_width = M::panel_width();
    fill = M::fill;
    read = M::read;
    write = M::write;
    multiply = M::multiply;
    add_row_products = M::add_row_products;
    sample = S::sample;
    convolve_depthwise = S::convolve_depthwise;
    backpropagate = S::backpropagate;
  });
}

template <typename T>
DeformPlan<T> DeformPlan<T>::for_columns(const deform::Arguments& arguments, int64_t most_chunk_channels) {
  const deform::Shape shape = deform::shape_of(arguments);
  const int64_t lines = std::max<int64_t>(1, kChunkRows / shape.taps() / kChannelsPerLine);
  const int64_t channels = std::min({lines * kChannelsPerLine, most_chunk_channels, shape.offset_group_channels()});
  const int64_t panel = DeformKernels<T>().panel_width, fitting = kColumnBytes / (channels * shape.taps() * sizeof(T));
  const int64_t panels = std::min(fitting, panel < 32 ? 96 : kMaxTilePixels) / panel;
  DeformPlan plan(shape, channels, std::max<int64_t>(1, panels) * panel);
  plan.multiplies_bfloat16 =
      arguments.input.scalar_type() == at::kBFloat16 && suits_bfloat16(shape) && BFloat16Product::is_available();
  return plan;
}

template <typename T>
DeformPlan<T>::DeformPlan(const deform::Shape& shape, int64_t most_chunk_channels, int64_t most_tile_pixels)
    : shape(shape) {
  chunk_channels = std::min(most_chunk_channels, shape.offset_group_channels());
  chunks_per_offset_group = ceil_div(shape.offset_group_channels(), chunk_channels);
  tile_pixels = std::min(most_tile_pixels, round_up(all_pixels().count, this->lanes));
#if defined(__x86_64__)
  // Half of each AVX-512 vector would be idle, and its transposes cost more.
  if (active_isa() == Isa::kAvx512 && chunk_channels > kNarrowChunk && 2 * chunk_channels <= this->lanes) {
    this->sample = DeformSamplingKernels<Isa::kAvx2, T>::sample;
    this->backpropagate = DeformSamplingKernels<Isa::kAvx2, T>::backpropagate;
  }
#endif
  const double samples = static_cast<double>(all_pixels().count) * shape.channels * shape.taps();
  threaded = samples * (shape.group_filters() + 32) > kThreadedWork;
}

template <typename T>
Span DeformPlan<T>::channels_of(int64_t chunk) const {
  const int64_t width = shape.offset_group_channels();
  return piece({offset_group_of(chunk) * width, width}, chunk_channels, chunk % chunks_per_offset_group);
}

template <typename T>
Span DeformPlan<T>::filters_of(Span channels) const {
  const int64_t first = channels.first / shape.group_channels(), end = ceil_div(channels.end(), shape.group_channels());
  return {first * shape.group_filters(), (end - first) * shape.group_filters()};
}

template <typename T>
int64_t DeformPlan<T>::most_chunk_filters() const {
  return std::min(shape.groups, ceil_div(chunk_channels, shape.group_channels()) + 1) * shape.group_filters();
}

template <typename T>
PixelTensor<T>::PixelTensor(const DeformKernels<T>& kernels, const at::Tensor& tensor) : kernels_(kernels) {
  if (!tensor.defined()) return;
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  data_ = static_cast<char*>(const_cast<void*>(tensor.const_data_ptr()));
  dtype_ = tensor.scalar_type();
  area_ = sizes[2] * sizes[3];
  run_length_ = sizes[3] == 1 || strides[2] == sizes[3] * strides[3] ? area_ : sizes[3];
  image_stride_ = strides[0];
  channel_stride_ = strides[1];
  run_stride_ = strides[2];
  pixel_stride_ = sizes[3] == 1 ? strides[2] : strides[3];
}

// Calls `body(data, run)` for each run of evenly spaced pixels; `run` counts from the first of `pixels`.
template <typename T>
template <typename Body>
void PixelTensor<T>::for_each_run(int64_t channel, Span pixels, const Body& body) const {
  for (int64_t pixel = pixels.first; pixel < pixels.end();) {
    const int64_t image = pixel / area_, run = pixel % area_ / run_length_, place = pixel % run_length_;
    const int64_t count = std::min(run_length_ - place, pixels.end() - pixel);
    const int64_t start = image * image_stride_ + channel * channel_stride_ + run * run_stride_ + place * pixel_stride_;
    body(data_ + start * c10::elementSize(dtype_), Span{pixel - pixels.first, count});
    pixel += count;
  }
}

template <typename T>
void PixelTensor<T>::read_planes(Rows<T> target, Span channels, Span pixels) const {
  for_each_run(channels.first, pixels, [&](void* data, Span run) {
    kernels_.read(target.from(0, run.first), {data, dtype_, channel_stride_, pixel_stride_}, channels.count, run.count);
  });
  const int64_t padded = round_up(pixels.count, kernels_.lanes);
  for (int64_t row = 0; padded > pixels.count && row < channels.count; ++row) {
    std::fill(target[row] + pixels.count, target[row] + padded, T(0));
  }
}

template <typename T>
void PixelTensor<T>::write_planes(Rows<const T> source, Span channels, Span pixels) const {
  for_each_run(channels.first, pixels, [&](void* data, Span run) {
    kernels_.write({data, dtype_, channel_stride_, pixel_stride_}, source.from(0, run.first), channels.count,
                   run.count);
  });
}

template <typename T>
Rows<const T> PixelTensor<T>::view_planes(Rows<T> spare, Span channels, Span pixels) const {
  const bool one_run = pixels.first % run_length_ + pixels.count <= run_length_;
  if (dtype_ != c10::CppTypeToScalarType<T>::value || pixel_stride_ != 1 || !one_run || pixels.count % kernels_.lanes) {
    read_planes(spare, channels, pixels);
    return spare;
  }
  Rows<const T> planes{nullptr, channel_stride_};
  for_each_run(channels.first, pixels, [&](void* data, Span) { planes.data = static_cast<const T*>(data); });
  return planes;
}

template <typename T>
Lookahead::Region PixelTensor<T>::region(Span channels, Span pixels) const {
  Lookahead::Region result{};
  if (!defined() || pixel_stride_ != 1) return result;
  const int64_t size = c10::elementSize(dtype_);
  for_each_run(channels.first, {pixels.first, 1}, [&](const char* data, Span) {
    result = {data, channels.count, pixels.count * size, channel_stride_ * size};
  });
  return result;
}

template <typename T>
void PixelTensor<T>::read_pixels(Rows<T> target, Span channels, Span pixels) const {
  for_each_run(channels.first, pixels, [&](void* data, Span run) {
    kernels_.read(target.from(run.first), {data, dtype_, pixel_stride_, channel_stride_}, run.count, channels.count);
  });
}

template <typename T>
void PixelTensor<T>::write_pixels(Rows<const T> source, Span channels, Span pixels) const {
  for_each_run(channels.first, pixels, [&](void* data, Span run) {
    kernels_.write({data, dtype_, pixel_stride_, channel_stride_}, source.from(run.first), run.count, channels.count);
  });
}

template <typename T>
ChunkedInput<T>::ChunkedInput(const DeformPlan<T>& plan, const at::Tensor& input)
    : pixels_(plan.shape.images * plan.shape.input_area()), channels_(plan.shape.channels) {
  const int64_t last_vector = plan.shape.offset_group_channels() % plan.lanes;
  const bool needs_slack = last_vector != 0 && plan.shape.offset_group_channels() > kNarrowChunk;
  if (input.dtype().Match<T>() && input.is_contiguous(at::MemoryFormat::ChannelsLast) && !needs_slack) {
    in_place_ = input.const_data_ptr<T>();
    return;
  }
  copy_ = Scratch<T>(pixels_ * channels_ + kMapSlack);
  std::fill_n(copy_.data() + pixels_ * channels_, kMapSlack, T(0));
  const PixelTensor<T> source(plan, input);
  const int64_t blocks = ceil_div(pixels_, kCopyPixels);
  // Threads take long stretches, or they would queue for the same fresh pages.
  const int64_t total = plan.chunk_count() * blocks, stretch = ceil_div(total, 2 * thread_count());
  const auto copy_stretch = [&](int64_t task) {
    const Span mine = piece({0, total}, stretch, task);
    for (int64_t i = mine.first; i < mine.end(); ++i) {
      const Span channels = plan.channels_of(i / blocks), pixels = piece({0, pixels_}, kCopyPixels, i % blocks);
      const Rows<T> map{copy_.data() + channels.first * pixels_, channels.count};
      source.read_pixels(map.from(pixels.first), channels, pixels);
    }
  };
  parallel_tasks(ceil_div(total, stretch), copy_stretch, plan.threaded);
}

template <typename T>
ChunkMap<const T> ChunkedInput<T>::map(Span channels) const {
  if (in_place_) return {in_place_ + channels.first, channels.count, channels_, 0};
  return {copy_.data() + channels.first * pixels_, channels.count, channels.count, 0};
}

template <typename T>
Lookahead::Region ChunkedInput<T>::region(const deform::Shape& shape, Span channels, Span pixels, int64_t part,
                                          int64_t parts) const {
  constexpr int64_t kUsualOffset = 4, kMostBytes = 128 << 10, kPieceBytes = 512;
  const auto input_row = [&](int64_t pixel, int64_t shift) {
    const int64_t row = shape.y.origin(pixel % shape.output_area() / shape.x.output) + shift;
    return pixel / shape.output_area() * shape.y.input + std::clamp<int64_t>(row, 0, shape.y.input);
  };
  const int64_t first = input_row(pixels.first, -kUsualOffset);
  const int64_t end = input_row(pixels.end() - 1, shape.y.kernel * shape.y.dilation + kUsualOffset);
  const int64_t row_bytes = shape.x.input * channels.count * sizeof(T), bytes = (end - first) * row_bytes;
  const int64_t pieces = ceil_div(bytes, parts * kPieceBytes), start = part * pieces * kPieceBytes;
  if (in_place_ || bytes > kMostBytes || start >= bytes) return {};
  return {reinterpret_cast<const char*>(map(channels).data) + first * row_bytes + start, pieces, kPieceBytes,
          kPieceBytes};
}

template <typename T>
TileLoader<T>::TileLoader(const DeformPlan<T>& plan, const deform::Arguments& arguments)
    : plan_(plan),
      offset_(plan, arguments.offset),
      mask_(plan, arguments.mask),
      offset_tile_(2 * plan.shape.taps(), plan.tile_pixels),
      mask_tile_(mask_.defined() ? plan.shape.taps() : 0, plan.tile_pixels) {}

template <typename T>
void TileLoader<T>::find_origins(Span pixels) {
  const deform::Shape shape = plan_.shape;  // a copy, which the stores below cannot alias
  int64_t image = pixels.first / shape.output_area();
  int64_t y = pixels.first % shape.output_area() / shape.x.output, x = pixels.first % shape.x.output;
  for (int64_t i = 0; i < pixels.count; ++i) {
    image_[i] = image;
    origin_y_[i] = static_cast<T>(shape.y.origin(y));
    origin_x_[i] = static_cast<T>(shape.x.origin(x));
    if (++x < shape.x.output) continue;
    x = 0;
    if (++y < shape.y.output) continue;
    y = 0;
    ++image;
  }
  for (int64_t i = pixels.count; i % plan_.lanes != 0; ++i) {
    image_[i] = image_[0];
    origin_y_[i] = origin_x_[i] = std::numeric_limits<T>::infinity();
  }
}

template <typename T>
TileSamples<T> TileLoader<T>::load(Span pixels, int64_t offset_group) {
  if (pixels.first != first_pixel_) find_origins(pixels);
  if (pixels.first != first_pixel_ || offset_group != offset_group_) {
    const int64_t taps = plan_.shape.taps();
    offset_rows_ = offset_.view_planes(offset_tile_.rows(), {offset_group * 2 * taps, 2 * taps}, pixels);
    if (mask_.defined()) mask_rows_ = mask_.view_planes(mask_tile_.rows(), {offset_group * taps, taps}, pixels);
  }
  first_pixel_ = pixels.first;
  offset_group_ = offset_group;
  return {round_up(pixels.count, plan_.lanes), origin_y_, origin_x_, image_, offset_rows_, mask_rows_};
}

template <typename T>
Lookahead TileLoader<T>::lookahead(Span pixels, int64_t offset_group) const {
  const int64_t taps = plan_.shape.taps();
  return {
      {offset_.region({offset_group * 2 * taps, 2 * taps}, pixels), mask_.region({offset_group * taps, taps}, pixels)}};
}

template struct DeformKernels<float>;
template struct DeformKernels<double>;
template struct DeformPlan<float>;
template struct DeformPlan<double>;
template class PixelTensor<float>;
template class PixelTensor<double>;
template class ChunkedInput<float>;
template class ChunkedInput<double>;
template class TileLoader<float>;
template class TileLoader<double>;

}  // namespace mylib::cpu
