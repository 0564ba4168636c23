// Only the leading bits in which keys differ are sorted by counting: about twice as many as it takes to number the
// items. That leaves few ties, which are then sorted by their remaining bits.
#include "cpu/base/radix_sort.h"

#include <c10/util/llvmMathExtras.h>

#include <algorithm>
#include <utility>

#include "cpu/base/scratch.h"

namespace mylib::cpu {
namespace {

constexpr int64_t kLongestInsertionSort = 24;
constexpr int kWidestDigit = 11;

int bit_width(uint64_t value) {
  return 64 - static_cast<int>(c10::llvm::countLeadingZeros(value));
}

template <typename Key>
void insertion_sort(Keyed<Key>* items, int64_t count) {
  for (int64_t i = 1; i < count; ++i) {
    const Keyed<Key> item = items[i];
    int64_t place = i;
    for (; place > 0 && item.key < items[place - 1].key; --place) items[place] = items[place - 1];
    items[place] = item;
  }
}

// Sorts by kDigits digits of (key - lowest) >> shift, each `width` bits wide.
template <int kDigits, typename Key>
void sort_by_digits(Keyed<Key>* items, Keyed<Key>* spare, int64_t count, Key lowest, int shift, int width) {
  const uint32_t mask = (1u << width) - 1;
  uint32_t starts[kDigits][1 << kWidestDigit];
  for (auto& row : starts) std::fill_n(row, mask + 1, 0);
  for (int64_t i = 0; i < count; ++i) {
    Key digits = (items[i].key - lowest) >> shift;
    for (int digit = 0; digit < kDigits; ++digit, digits >>= width) ++starts[digit][digits & mask];
  }
  Keyed<Key>*from = items, *to = spare;
  for (auto& row : starts) {
    for (uint32_t value = 0, total = 0; value <= mask; ++value) total += std::exchange(row[value], total);
    for (int64_t i = 0; i < count; ++i) to[row[((from[i].key - lowest) >> shift) & mask]++] = from[i];
    std::swap(from, to);
    shift += width;
  }
  if (from != items) std::copy_n(from, count, items);
}

template <typename Key>
void radix_sort(Keyed<Key>* items, Keyed<Key>* spare, int64_t count) {
  if (count <= kLongestInsertionSort) return insertion_sort(items, count);
  Key lowest = items[0].key, highest = lowest;
  for (int64_t i = 1; i < count; ++i) {
    lowest = std::min(lowest, items[i].key);
    highest = std::max(highest, items[i].key);
  }
  const int bits = bit_width(highest - lowest), width = std::clamp(bit_width(count), 7, kWidestDigit);
  if (bits == 0) return;
  if (bits <= width) return sort_by_digits<1>(items, spare, count, lowest, 0, bits);
  if (bits <= 2 * width) return sort_by_digits<2>(items, spare, count, lowest, 0, (bits + 1) / 2);

  const bool many = count > 1 << 17;
  const int shift = std::max(0, bits - (many ? 3 : 2) * width);
  if (many) {
    sort_by_digits<3>(items, spare, count, lowest, shift, (bits - shift + 2) / 3);
  } else {
    sort_by_digits<2>(items, spare, count, lowest, shift, width);
  }
  if (shift == 0) return;
  const auto leading = [&](int64_t i) { return (items[i].key - lowest) >> shift; };
  for (int64_t i = 1; i < count; ++i) {
    if (items[i - 1].key <= items[i].key) continue;
    int64_t begin = i - 1, end = i + 1;
    while (begin > 0 && leading(begin - 1) == leading(i)) --begin;
    while (end < count && leading(end) == leading(i)) ++end;
    radix_sort(items + begin, spare, end - begin);
    i = end;
  }
}

}  // namespace

template <typename Key>
void sort_by_key(Keyed<Key>* items, int64_t count) {
  if (count <= kLongestInsertionSort) return insertion_sort(items, count);
  const Scratch<Keyed<Key>> spare(count);
  radix_sort(items, spare.data(), count);
}

template void sort_by_key(Keyed<uint32_t>*, int64_t);
template void sort_by_key(Keyed<uint64_t>*, int64_t);

}  // namespace mylib::cpu
