#pragma once

#include <cstdint>

namespace mylib::cpu {

template <typename Key>
struct Keyed {
  Key key;
  uint32_t index;
};

// A stable sort by increasing key, in linear time. Key is uint32_t or uint64_t.
template <typename Key>
void sort_by_key(Keyed<Key>* items, int64_t count);

}  // namespace mylib::cpu
