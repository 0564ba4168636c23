// The cross-entropy of assembled masks, and the gradients of their product.
//
// A task copies a band of the prototypes into tiles, each one vector wide and with all the channels, which fit the
// first-level cache. It then runs every box that meets a tile over it, so the prototypes are read from memory once
// however many boxes there are. The backward computes the logits again. A task owns its band of the prototypes'
// gradient, and reports its share of each mask's sums apart, so no sum depends on the threads.
#include "cpu/masks/simd/mask_loss.h"

#include "cpu/base/simd/prefetch.h"
#include "cpu/base/simd/transpose.h"
#include "cpu/masks/simd/route_rows.h"

namespace mylib::cpu {
namespace {

constexpr int R = kLossBandRows;

// log(1 + x) for x from 0 to 1. In float it is 2 atanh(s) with s = x / (2 + x), whose series is short since s <= 1/3.
template <typename T>
C10_ALWAYS_INLINE Vec<T> log1p_of_fraction(const Vec<T>& x) {
  if constexpr (std::is_same_v<T, double>) return x.log1p();
  const Vec<T> s = x / (x + Vec<T>(2)), square = s * s;
  Vec<T> series(T(2) / 13);
  for (int power = 11; power > 0; power -= 2) series = fmadd(series, square, Vec<T>(T(2) / power));
  return s * series;
}

template <typename T>
C10_ALWAYS_INLINE Vec<T> cross_entropy(const Vec<T>& logit, const Vec<T>& target) {
  const Vec<T> linear = (Vec<T>(1) - target) * logit - at::vec::clamp_max(logit, Vec<T>(0));
  return linear + log1p_of_fraction<T>((Vec<T>(0) - logit.abs()).exp());
}

template <typename T>
C10_ALWAYS_INLINE Vec<T> sigmoid(const Vec<T>& logit) {
  return Vec<T>(1) / (Vec<T>(1) + (Vec<T>(0) - logit).exp());
}

// One band of the prototypes as [tile][channel][row][lane], with zeros beyond the map.
template <typename T>
class Tiles {
  static constexpr int64_t L = kLanes<T>;

 public:
  explicit Tiles(const MaskLossProblem<T>& problem)
      : problem_(problem),
        depth_(problem.prototypes.count),
        values_(size()),
        buffer_(problem.prototypes.width + kRowSlack<T>) {}

  int64_t tile_size() const { return depth_ * R * L; }
  int64_t size() const { return vectors_for<T>(problem_.prototypes.width) * tile_size(); }
  const T* tile(int64_t x) const { return values_.data() + x / L * tile_size(); }

  // Loads the band, then calls `visit(member, mask, x)` for each tile, from column x on, and each box that meets it.
  template <typename Visit>
  C10_ALWAYS_INLINE void visit_band(int64_t band, Visit visit) {
    const int64_t first = problem_.first_member[band], end = problem_.first_member[band + 1];
    int64_t left = problem_.prototypes.width, right = 0;
    for (int64_t member = first; member < end; ++member) {
      const PixelSpan columns = problem_.windows[problem_.members[member]].columns;
      left = std::min(left, columns.first / L * L), right = std::max<int64_t>(right, columns.end);
    }
    if (left >= right) return;
    top_ = band * R;
    load(left, right);
    for (int64_t x = left; x < right; x += L) {
      for (int64_t member = first; member < end; ++member) {
        const int64_t mask = problem_.members[member];
        const PixelSpan columns = problem_.windows[mask].columns;
        if (columns.first < x + 2 * L && columns.end > x + L) prefetch_targets(mask, x + L);
        if (columns.first < x + L && columns.end > x) visit(member, mask, x);
      }
    }
  }

  C10_ALWAYS_INLINE void logits(int64_t mask, int64_t x, Vec<T> (&sums)[R]) const {
    const T *values = tile(x), *coefficients = problem_.coefficients + mask * depth_;
    for (Vec<T>& sum : sums) sum = T(0);
    for (int64_t c = 0; c < depth_; ++c, values += R * L) {
      for (int r = 0; r < R; ++r) sums[r] = fmadd(Vec<T>(coefficients[c]), Vec<T>::loadu(values + r * L), sums[r]);
    }
  }

  // values[r] = function(values[r], targets) inside the box, and 0 outside.
  template <typename Function>
  C10_ALWAYS_INLINE void apply_inside(int64_t mask, int64_t x, Vec<T> (&values)[R], Function function) const {
    const Window window = problem_.windows[mask];
    const Vec<T> lanes = Vec<T>::arange(T(0), T(1));
    const Vec<T> inside = (lanes >= Vec<T>(window.columns.first - x)) & (lanes < Vec<T>(window.columns.end - x));
    for (int r = 0; r < R; ++r) {
      const bool has_row = top_ + r >= window.rows.first && top_ + r < window.rows.end;
      values[r] = has_row ? function(values[r], targets(mask, top_ + r, x)) & inside : Vec<T>(0);
    }
  }

 private:
  void load(int64_t left, int64_t right) {
    const StoredMaps& maps = problem_.prototypes;
    for (int64_t c = 0; c < depth_; ++c) {
      for (int r = 0; r < R; ++r) {
        const bool has_row = top_ + r < maps.height;
        const T* row = has_row ? read_row(maps, maps.offset(c, top_ + r, left), right - left, buffer_.data()) : nullptr;
        T* target = values_.data() + left / L * tile_size() + (c * R + r) * L;
        for (int64_t x = left; x < right; x += L, target += tile_size()) {
          (has_row ? load_as<T>(row + (x - left), right - x) : Vec<T>(0)).store(target);
        }
      }
    }
  }

  C10_ALWAYS_INLINE Vec<T> targets(int64_t mask, int64_t y, int64_t x) const {
    const StoredMaps& maps = problem_.targets;
    const int64_t offset = maps.offset(mask, y, x), count = std::min(L, maps.width - x);
    T lanes[L] = {};
    if (maps.dtype != c10::ScalarType::Byte) return Vec<T>::loadu(read_row(maps, offset, count, lanes));
    const uint8_t* bytes = static_cast<const uint8_t*>(maps.data) + offset;
    if (count == L && maps.column_stride == 1) {
#pragma omp simd
      for (int64_t i = 0; i < L; ++i) lanes[i] = std::min<int32_t>(bytes[i], 1);
    } else {
      for (int64_t i = 0; i < count; ++i) lanes[i] = bytes[i * maps.column_stride] != 0;
    }
    return Vec<T>::loadu(lanes);
  }

  C10_ALWAYS_INLINE void prefetch_targets(int64_t mask, int64_t x) const {
    const StoredMaps& maps = problem_.targets;
    for (int r = 0; r < R; ++r) {
      prefetch(static_cast<const char*>(maps.data), maps.offset(mask, top_ + r, x) * target_size_, 1);
    }
  }

  const MaskLossProblem<T>& problem_;
  const int64_t depth_, target_size_ = c10::elementSize(problem_.targets.dtype);
  const Scratch<T> values_, buffer_;
  int64_t top_ = 0;
};

// sums[c] += the tile's channel c times `slopes`, over all its pixels.
template <typename T>
C10_ALWAYS_INLINE void add_channel_sums(T* sums, const T* tile, int64_t depth, const Vec<T> (&slopes)[R]) {
  constexpr int64_t L = kLanes<T>;
  for (int64_t first = 0; first < depth; first += L) {
    Vec<T> products[L];
    for (int64_t i = 0; i < L; ++i) {
      const T* values = tile + std::min(first + i, depth - 1) * R * L;
      products[i] = slopes[0] * Vec<T>::loadu(values);
      for (int r = 1; r < R; ++r) products[i] = fmadd(slopes[r], Vec<T>::loadu(values + r * L), products[i]);
    }
    store_as(sums + first, load_as<T>(sums + first, depth - first) + sum_each<T>(products), depth - first);
  }
}

}  // namespace

template <Isa kSet, typename T>
void MaskLossKernels<kSet, T>::forward(const MaskLossProblem<T>& problem, T* member_losses, TaskQueue& tasks) {
  Tiles<T> tiles(problem);
  for (int64_t band; tasks.next(band);) {
    tiles.visit_band(band, [&](int64_t member, int64_t mask, int64_t x) {
      Vec<T> values[R];
      tiles.logits(mask, x, values);
      tiles.apply_inside(mask, x, values, [](auto logit, auto target) { return cross_entropy<T>(logit, target); });
      for (int r = 1; r < R; ++r) values[0] = values[0] + values[r];
      member_losses[member] += at::vec::vec_reduce_all<T>([](auto a, auto b) { return a + b; }, values[0]);
    });
  }
}

template <Isa kSet, typename T>
void MaskLossKernels<kSet, T>::backward(const MaskLossProblem<T>& problem, const MaskLossGradients<T>& gradients,
                                        TaskQueue& tasks) {
  constexpr int64_t L = kLanes<T>;
  const int64_t depth = problem.prototypes.count, height = problem.prototypes.height, width = problem.prototypes.width;
  Tiles<T> tiles(problem);
  const int64_t tile_size = tiles.tile_size(), gradient_size = gradients.prototypes ? tiles.size() : 0;
  const Scratch<T> gradient(gradient_size);

  for (int64_t band; tasks.next(band);) {
    std::fill_n(gradient.data(), gradient_size, T(0));
    tiles.visit_band(band, [&](int64_t member, int64_t mask, int64_t x) {
      Vec<T> slopes[R];
      if (gradients.upstream) {
        const Vec<T> upstream(gradients.upstream[mask]);
        tiles.logits(mask, x, slopes);
        tiles.apply_inside(mask, x, slopes,
                           [&](auto logit, auto target) { return upstream * (sigmoid<T>(logit) - target); });
      } else {
        for (Vec<T>& slope : slopes) slope = T(0);
        tiles.apply_inside(mask, x, slopes, [](auto, auto given) { return given; });
      }
      if (gradients.member_coefficients) {
        add_channel_sums(gradients.member_coefficients + member * depth, tiles.tile(x), depth, slopes);
      }
      if (!gradients.prototypes) return;
      T* sums = gradient.data() + x / L * tile_size;
      const T* coefficients = problem.coefficients + mask * depth;
      for (int64_t c = 0; c < depth; ++c, sums += R * L) {
        const Vec<T> coefficient(coefficients[c]);
        for (int r = 0; r < R; ++r) fmadd(coefficient, slopes[r], Vec<T>::loadu(sums + r * L)).store(sums + r * L);
      }
    });

    for (int64_t c = 0; gradients.prototypes && c < depth; ++c) {
      for (int64_t r = 0; r < R && band * R + r < height; ++r) {
        T* row = gradients.prototypes + (c * height + band * R + r) * width;
        const T* sums = gradient.data() + (c * R + r) * L;
        for (int64_t x = 0; x < width; x += L, sums += tile_size) store_as(row + x, load_as<T>(sums), width - x);
      }
    }
  }
}

template struct MaskLossKernels<kIsa, float>;
template struct MaskLossKernels<kIsa, double>;

}  // namespace mylib::cpu
