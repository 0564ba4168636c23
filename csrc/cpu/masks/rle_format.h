// COCO's two forms of a mask's run lengths.
//
// Runs go down each column in turn, and alternate between clear and set pixels, starting with clear ones. The plain
// form lists their lengths. The compressed form is text. From the fourth run on it stores how much longer a run is than
// the one two before. Each number is written in two's complement, five bits to a character, lowest first; a sixth bit
// says that more follow, and the character's code is 48 plus those six bits.
#pragma once

#include <c10/util/Exception.h>

#include <algorithm>
#include <cstdint>
#include <vector>

namespace mylib::cpu::rle {

constexpr int kFirstCode = 48, kBitsPerCharacter = 5;
constexpr int kValueBits = 0x1f, kSignBit = 0x10, kMoreFollow = 0x20;
constexpr int kRunsStoredWhole = 3;
// More than any run needs, and few enough that no sum overflows.
constexpr int kMostCharactersPerRun = 12;

// Appends a mask's lengths in the plain form, or in the compressed one.
inline void append(const std::vector<int64_t>& lengths, std::vector<int64_t>& counts) {
  counts.insert(counts.end(), lengths.begin(), lengths.end());
}

inline void append(const std::vector<int64_t>& lengths, std::vector<uint8_t>& text) {
  constexpr size_t kRunsAtOnce = 256;
  uint8_t characters[kRunsAtOnce * (kMostCharactersPerRun + 1)];
  const int64_t* const runs = lengths.data();
  for (size_t run = 0; run < lengths.size();) {
    uint8_t* next = characters;
    for (const size_t end = std::min(run + kRunsAtOnce, lengths.size()); run < end; ++run) {
      int64_t number = runs[run] - (run < kRunsStoredWhole ? 0 : runs[run - 2]);
      for (; number < -kSignBit || number >= kSignBit; number >>= kBitsPerCharacter) {
        *next++ = kFirstCode + kMoreFollow + (number & kValueBits);
      }
      *next++ = kFirstCode + (number & kValueBits);
    }
    text.insert(text.end(), characters, next);
  }
}

// Calls `visit(length)` for each run of the mask with the index `mask`. It must throw on a length that is out of range.
template <typename Visit>
void for_each_run(const int64_t* lengths, const int64_t* end, int64_t /*mask*/, Visit&& visit) {
  while (lengths != end) visit(*lengths++);
}

template <typename Visit>
void for_each_run(const uint8_t* text, const uint8_t* end, int64_t mask, Visit&& visit) {
  int64_t last_of_kind[2] = {};
  for (int64_t run = 0; text != end; ++run) {
    int64_t number = 0;
    int shift = 0, bits;
    do {
      TORCH_CHECK_VALUE(text != end, "decode_rle: the counts of mask ", mask, " end in the middle of a number");
      TORCH_CHECK_VALUE(shift < kMostCharactersPerRun * kBitsPerCharacter, "decode_rle: the counts of mask ", mask,
                        " hold a number of more than ", kMostCharactersPerRun, " characters");
      bits = *text++ - kFirstCode;
      TORCH_CHECK_VALUE(bits >= 0 && bits <= (kMoreFollow | kValueBits), "decode_rle: the counts of mask ", mask,
                        " must be characters from '0' to 'o' (codes 48 to 111), got code ", bits + kFirstCode);
      number |= int64_t{bits & kValueBits} << shift;
      shift += kBitsPerCharacter;
    } while (bits & kMoreFollow);
    if (bits & kSignBit) number -= int64_t{1} << shift;
    if (run >= kRunsStoredWhole) number += last_of_kind[run % 2];
    visit(last_of_kind[run % 2] = number);
  }
}

}  // namespace mylib::cpu::rle
