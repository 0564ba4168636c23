// The cross-entropy of assembled masks, and the gradients of their product.
//
// A task copies a band of the prototypes into tiles, each one vector wide and with all the channels, which fit the
// first-level cache. It then runs every box that meets a tile over it, so the prototypes are read from memory once
// however many boxes there are. The backward computes the logits again. A task owns its band of the prototypes'
// gradient, and reports its share of each mask's sums apart, so no sum depends on the threads.
#include "cpu/masks/simd/mask_loss.h"

#include <c10/util/ArrayRef.h>

#include "common/logit_entropy.h"
#include "cpu/base/simd/logistic.h"
#include "cpu/base/simd/prefetch.h"
#include "cpu/base/simd/transpose.h"
#include "cpu/masks/simd/route_rows.h"

namespace mylib::cpu {
namespace {

constexpr int R = kLossBandRows;
static_assert(R == 4);

// Each row of one channel of a tile, or of one mask over it.
template <typename T>
struct Patch {
  Vec<T> rows[R];

  static C10_ALWAYS_INLINE Patch zeros() { return {{T(0), T(0), T(0), T(0)}}; }

  C10_ALWAYS_INLINE void add(const T* values, T factor) {
    for (int r = 0; r < R; ++r) rows[r] = fmadd(Vec<T>(factor), Vec<T>::loadu(values + r * kLanes<T>), rows[r]);
  }

  C10_ALWAYS_INLINE void store(T* target) const {
    for (int r = 0; r < R; ++r) rows[r].store(target + r * kLanes<T>);
  }
};

template <typename T>
constexpr int64_t kPatchSize = R * kLanes<T>;

template <typename V>
C10_ALWAYS_INLINE V sigmoid(V logit) {
  const V odds = Logistic<V>::exp_of_minus(abs_of(logit));
  return select(logit < V(0), odds, V(1)) / (V(1) + odds);
}

template <typename T>
struct Member {
  int64_t number, mask;
  const T* coefficients;
  Window window;
};

// One band of the prototypes as [tile][channel][row][lane], and the masks that meet it.
template <typename T>
class Tiles {
  static constexpr int64_t L = kLanes<T>;

 public:
  explicit Tiles(const MaskLossProblem<T>& problem)
      : problem_(problem),
        depth_(problem.prototypes.count),
        values_(size()),
        buffer_(problem.prototypes.width + kRowSlack<T>) {}

  int64_t tile_size() const { return depth_ * kPatchSize<T>; }
  int64_t size() const { return vectors_for<T>(problem_.prototypes.width) * tile_size(); }
  const T* tile(int64_t x) const { return values_.data() + x / L * tile_size(); }

  // Loads the tiles that the band's masks meet.
  void move_to(int64_t band) {
    top_ = band * R;
    members_.clear();
    int64_t left = problem_.prototypes.width, right = 0;
    for (int64_t number = problem_.first_member[band]; number < problem_.first_member[band + 1]; ++number) {
      const int64_t mask = problem_.members[number];
      const Window window = problem_.windows[mask];
      members_.push_back({number, mask, problem_.coefficients + mask * depth_, window});
      left = std::min(left, window.columns.first / L * L), right = std::max<int64_t>(right, window.columns.end);
      prefetch_rows(problem_.targets, problem_.shared.map_of(mask), window.columns.first, window.columns.end);
    }
    meeting_.resize(members_.size());
    if (left < right) load(left, right);
  }

  // The masks that meet the tile which starts at column x.
  c10::ArrayRef<const Member<T>*> meeting(int64_t x) {
    size_t count = 0;
    for (const Member<T>& member : members_) {
      meeting_[count] = &member;
      count += (member.window.columns.first < x + L) & (member.window.columns.end > x);
    }
    return {meeting_.data(), count};
  }

  // Even and odd channels are summed apart, for more steps in flight.
  C10_ALWAYS_INLINE Patch<T> logits(const Member<T>& member, int64_t x) const {
    const T* values = tile(x);
    Patch<T> even = Patch<T>::zeros(), odd = even;
    int64_t c = 0;
    for (; c + 1 < depth_; c += 2) {
      even.add(values + c * kPatchSize<T>, member.coefficients[c]);
      odd.add(values + (c + 1) * kPatchSize<T>, member.coefficients[c + 1]);
    }
    if (c < depth_) even.add(values + c * kPatchSize<T>, member.coefficients[c]);
    for (int r = 0; r < R; ++r) even.rows[r] = even.rows[r] + odd.rows[r];
    return even;
  }

  // function(values, targets) inside the box, and 0 outside.
  template <typename Function>
  C10_ALWAYS_INLINE Patch<T> inside(const Member<T>& member, int64_t x, Patch<T> values, Function function) const {
    const Window window = member.window;
    const Vec<T> lanes = Vec<T>::arange(T(0), T(1));
    const Vec<T> held = (lanes >= Vec<T>(window.columns.first - x)) & (lanes < Vec<T>(window.columns.end - x));
#pragma GCC unroll 4
    for (int r = 0; r < R; ++r) {
      const bool has_row = window.rows.holds(top_ + r);
      values.rows[r] = has_row ? function(values.rows[r], targets(member.mask, top_ + r, x)) & held : Vec<T>(0);
    }
    return values;
  }

 private:
  void load(int64_t left, int64_t right) {
    const StoredMaps& maps = problem_.prototypes;
    const int64_t step = tile_size(), last = (right - 1) / L * L;
    const Vec<T> held = Vec<T>::arange(T(0), T(1)) < Vec<T>(right - last);
    for (int64_t c = 0; c < depth_; ++c) {
      prefetch_rows(maps, c + 1, left, right);
      for (int r = 0; r < R; ++r) {
        T* target = values_.data() + left / L * step + (c * R + r) * L;
        if (top_ + r >= maps.height) {
          for (int64_t x = left; x < right; x += L, target += step) Vec<T>(0).store(target);
          continue;
        }
        const int64_t offset = maps.offset(c, top_ + r, left);
        if (left == last && maps.column_stride != 1) {  // A vector load would wait for the buffer's scalar stores.
          Vec<T>(0).store(target);
          copy_row(maps, offset, right - left, target);
          continue;
        }
        const T* row = read_row(maps, offset, right - left, buffer_.data());
        for (int64_t x = left; x < last; x += L, row += L, target += step) Vec<T>::loadu(row).store(target);
        (Vec<T>::loadu(row) & held).store(target);
      }
    }
  }

  C10_ALWAYS_INLINE Vec<T> targets(int64_t mask, int64_t y, int64_t x) const {
    const Vec<T> values = read_targets(problem_.shared.map_of(mask), y, x);
    if (!problem_.shared.overlap) return values;
    return (values == Vec<T>(static_cast<T>(problem_.shared.instances[mask]))) & Vec<T>(1);
  }

  C10_ALWAYS_INLINE Vec<T> read_targets(int64_t map, int64_t y, int64_t x) const {
    const StoredMaps& maps = problem_.targets;
    const int64_t offset = maps.offset(map, y, x);
    if (is_readable_in_place<T>(maps, offset, L)) return Vec<T>::loadu(static_cast<const T*>(maps.data) + offset);
    convert_targets(offset, std::min(L, maps.width - x));
    return Vec<T>::loadu(buffer_.data());
  }

  C10_NOINLINE void convert_targets(int64_t offset, int64_t count) const {
    const StoredMaps& maps = problem_.targets;
    T* __restrict lanes = buffer_.data();
    const uint8_t* bytes = static_cast<const uint8_t*>(maps.data) + offset;
    if (count < L) Vec<T>(0).store(lanes);
    if (maps.dtype != c10::ScalarType::Byte) return copy_row(maps, offset, count, lanes);
    if (count == L && maps.column_stride == 1) {
#pragma omp simd
      for (int64_t i = 0; i < L; ++i) lanes[i] = std::min<int32_t>(bytes[i], 1);
    } else {
      for (int64_t i = 0; i < count; ++i) lanes[i] = bytes[i * maps.column_stride] != 0;
    }
  }

  // Rows are too short for the CPU to foresee.
  void prefetch_rows(const StoredMaps& maps, int64_t map, int64_t left, int64_t right) const {
    for (int r = 0; r < R; ++r) prefetch_row(maps, maps.offset(map, top_ + r, left), right - left);
  }

  const MaskLossProblem<T>& problem_;
  const int64_t depth_;
  const Scratch<T> values_, buffer_;
  int32_t top_ = 0;
  std::vector<Member<T>> members_;
  std::vector<const Member<T>*> meeting_;
};

// sums[c] += the tile's channel c times `slopes`, over all its pixels.
template <typename T>
C10_ALWAYS_INLINE void add_channel_sums(T* sums, const T* tile, int64_t depth, const Patch<T>& slopes) {
  constexpr int64_t L = kLanes<T>;
  for (int64_t first = 0; first < depth; first += L) {
    Vec<T> products[L];
    for (int64_t i = 0; i < L; ++i) {
      const T* values = tile + std::min(first + i, depth - 1) * kPatchSize<T>;
      products[i] = slopes.rows[0] * Vec<T>::loadu(values);
      for (int r = 1; r < R; ++r) products[i] = fmadd(slopes.rows[r], Vec<T>::loadu(values + r * L), products[i]);
    }
    store_as(sums + first, load_as<T>(sums + first, depth - first) + sum_each<T>(products), depth - first);
  }
}

// One tile of the prototypes' gradient, from a patch of slopes for each member. It goes two channels at a time.
template <typename T>
void mix_slopes(T* tile, int64_t depth, c10::ArrayRef<const Member<T>*> members, const T* slopes) {
  for (int64_t c = 0; c < depth; c += 2) {
    const int64_t next = std::min(c + 1, depth - 1);
    Patch<T> first = Patch<T>::zeros(), second = first;
    for (size_t i = 0; i < members.size(); ++i) {
      first.add(slopes + i * kPatchSize<T>, members[i]->coefficients[c]);
      second.add(slopes + i * kPatchSize<T>, members[i]->coefficients[next]);
    }
    first.store(tile + c * kPatchSize<T>);
    second.store(tile + next * kPatchSize<T>);
  }
}

}  // namespace

template <Isa kSet, typename T>
void MaskLossKernels<kSet, T>::forward(const MaskLossProblem<T>& problem, T* member_losses, TaskQueue& tasks) {
  Tiles<T> tiles(problem);
  for (int64_t band; tasks.next(band);) {
    tiles.move_to(band);
    for (int64_t x = 0; x < problem.prototypes.width; x += kLanes<T>) {
      for (const Member<T>* member : tiles.meeting(x)) {
        const Patch<T> losses = tiles.inside(*member, x, tiles.logits(*member, x),
                                             [](auto logit, auto target) { return logit_entropy(logit, target); });
        const Vec<T> sum = (losses.rows[0] + losses.rows[1]) + (losses.rows[2] + losses.rows[3]);
        member_losses[member->number] += at::vec::vec_reduce_all<T>([](auto a, auto b) { return a + b; }, sum);
      }
    }
  }
}

template <Isa kSet, typename T>
void MaskLossKernels<kSet, T>::backward(const MaskLossProblem<T>& problem, const MaskLossGradients<T>& gradients,
                                        TaskQueue& tasks) {
  constexpr int64_t L = kLanes<T>;
  const int64_t depth = problem.prototypes.count, height = problem.prototypes.height, width = problem.prototypes.width;
  Tiles<T> tiles(problem);
  const int64_t tile_size = tiles.tile_size();
  const Scratch<T> gradient(gradients.prototypes ? tiles.size() : 0), all_slopes(problem.most_members * kPatchSize<T>);

  for (int64_t band; tasks.next(band);) {
    tiles.move_to(band);
    for (int64_t x = 0; x < width; x += L) {
      const auto members = tiles.meeting(x);
      for (size_t i = 0; i < members.size(); ++i) {
        const Member<T>& member = *members[i];
        const auto slope = [&](auto logit, auto target) {
          return gradients.upstream ? Vec<T>(gradients.upstream[member.mask]) * (sigmoid(logit) - target) : target;
        };
        const Patch<T> slopes =
            tiles.inside(member, x, gradients.upstream ? tiles.logits(member, x) : Patch<T>::zeros(), slope);
        slopes.store(all_slopes.data() + i * kPatchSize<T>);
        if (!gradients.member_coefficients) continue;
        add_channel_sums(gradients.member_coefficients + member.number * depth, tiles.tile(x), depth, slopes);
      }
      if (gradients.prototypes) mix_slopes(gradient.data() + x / L * tile_size, depth, members, all_slopes.data());
    }

    for (int64_t c = 0; gradients.prototypes && c < depth; ++c) {
      for (int64_t r = 0; r < R && band * R + r < height; ++r) {
        T* row = gradients.prototypes + (c * height + band * R + r) * width;
        const T* sums = gradient.data() + (c * R + r) * L;
        prefetch(row, height * width, width);
        for (int64_t x = 0; x < width; x += L, sums += tile_size) store_as(row + x, load_as<T>(sums), width - x);
      }
    }
  }
}

template struct MaskLossKernels<kIsa, float>;
template struct MaskLossKernels<kIsa, double>;

}  // namespace mylib::cpu
