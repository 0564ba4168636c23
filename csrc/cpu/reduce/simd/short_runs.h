// The largest key of each of many runs that are too short to repay a maximum across a vector.
//
// Each run is folded into a piece of 16 bytes. As many pieces as one has lanes are then interleaved pairwise, halving
// their number at each step, until one holds a maximum for each run. A wider vector does this for two pieces at once.
// Interleaving within 16 bytes is one instruction on every target, which at::vec does not offer, so this uses the
// vector types of GCC and Clang.
#pragma once

#include <cstring>
#include <utility>

#include "cpu/base/simd/prefetch.h"
#include "cpu/base/simd/vec.h"
#include "cpu/reduce/simd/reduce.h"

namespace mylib::cpu {
inline namespace CPU_CAPABILITY {

template <typename Key>
class ShortRuns {
 public:
  // Enough runs to fill a vector, each of at most 128 bytes.
  static bool suit(const ReduceBlock& block) {
    return block.run.stride.input == 1 && block.run.size <= 8 * kPiece && block.lanes.size >= kWidth &&
           block.lanes.stride.input > 0;
  }

  // Raises the keys in `target` or, if `writes_values`, overwrites it with the runs' extremes.
  template <bool kFloating>
  C10_NOINLINE static void reduce(Ranking<Key> ranking, ReduceBlock block, const Key* input, Key* target,
                                  bool writes_values) {
    const int64_t count = block.lanes.size, length = block.run.size, stride = block.lanes.stride.input;
    const auto unfold = [&](Vector bits) {
      return kFloating ? bits ^ ((bits >> (8 * sizeof(Key) - 1)) & ranking.magnitude) : bits;
    };
    const Unsigned bias = Unsigned{} + static_cast<std::make_unsigned_t<Key>>(kFloating ? ranking.nan_count : 0);
    const auto keys_at = [&](const Key* run) {
      const Vector bits = load_pieces(run, kPiece * stride);
      const Vector flip = Vector{} + ranking.flip, flip_negative = flip ^ ranking.magnitude;
      return Vector(Unsigned(bits ^ (kFloating ? (bits < 0 ? flip_negative : flip) : flip)) - bias);
    };

    // A run shorter than a piece is loaded with what follows it, so the last few are left to the scalar loop.
    const int64_t last = length - kPiece, loadable = last < 0 ? count - ceil_div(-last, stride) : count;
    int64_t run = 0;
    const auto for_whole_vectors = [&](auto piece_of) {
      for (; run + kWidth <= loadable; run += kWidth) {
        const Key* group = input + run * stride;
        Vector top = merge_runs<1>(0,
                                   [&](int i) {
                                     prefetch(group + i * kWidth / kPiece * stride, 2048 / sizeof(Key), 1);
                                     return piece_of(group + i * stride);
                                   }),
               before;
        if (writes_values) {
          top = unfold(Vector(Unsigned(top) + bias) ^ ranking.flip);
        } else {
          std::memcpy(&before, target + run, sizeof(before));
          top = larger(top, before);
        }
        std::memcpy(target + run, &top, sizeof(top));
      }
    };
    if (last <= 0) {
      Vector ceiling;  // hides the lanes past the end of a run
      for (int i = 0; i < kWidth; ++i) ceiling[i] = i % kPiece < length ? ranking.kHighest : ranking.kLowest;
      for_whole_vectors([&](const Key* start) { return smaller(keys_at(start), ceiling); });
    } else {
      for_whole_vectors([&](const Key* start) {
        Vector top = larger(keys_at(start), keys_at(start + last));
        for (int64_t i = kPiece; i < last; i += kPiece) top = larger(top, keys_at(start + i));
        return top;
      });
    }
    for (; run < count; ++run) {
      Key top = writes_values ? ranking.kLowest : target[run];
      for (int64_t i = 0; i < length; ++i) top = larger(top, ranking.key(input[run * stride + i]));
      target[run] = writes_values ? ranking.bits(top) : top;
    }
  }

 private:
  static constexpr int kPiece = 16 / sizeof(Key), kWidth = kIsa == Isa::kBaseline ? kPiece : 2 * kPiece;
  typedef Key Vector __attribute__((vector_size(kWidth * sizeof(Key))));
  typedef std::make_unsigned_t<Key> Unsigned __attribute__((vector_size(kWidth * sizeof(Key))));

  static Vector load_pieces(const Key* first, [[maybe_unused]] int64_t distance) {
#if defined(CPU_CAPABILITY_AVX2) || defined(CPU_CAPABILITY_AVX512)
    const auto load = [](const Key* piece) { return _mm_loadu_si128(reinterpret_cast<const __m128i*>(piece)); };
    return Vector(_mm256_inserti128_si256(_mm256_castsi128_si256(load(first)), load(first + distance), 1));
#else
    Vector piece;
    std::memcpy(&piece, first, sizeof(piece));
    return piece;
#endif
  }

  template <typename T>
  static T larger(T a, T b) {
    return a > b ? a : b;
  }
  static Vector smaller(Vector a, Vector b) { return a < b ? a : b; }

  template <int kHalf, size_t... kLane>
  static Vector interleave(Vector a, Vector b, std::index_sequence<kLane...>) {
    return Vector{(kLane % 2 ? b : a)[kLane / kPiece * kPiece + (kHalf * kPiece + kLane % kPiece) / 2]...};
  }

  // Merges `of_run(first)`, `of_run(first + kStep)` and so on; from 0 in steps of 1, lane i ends up with run i.
  template <int kStep, typename OfRun>
  C10_ALWAYS_INLINE static Vector merge_runs(int first, const OfRun& of_run) {
    if constexpr (kStep == kPiece) {
      return of_run(first);
    } else {
      const Vector a = merge_runs<2 * kStep>(first, of_run), b = merge_runs<2 * kStep>(first + kStep, of_run);
      constexpr auto kAll = std::make_index_sequence<kWidth>();
      return larger(interleave<0>(a, b, kAll), interleave<1>(a, b, kAll));
    }
  }
};

}  // namespace CPU_CAPABILITY
}  // namespace mylib::cpu
