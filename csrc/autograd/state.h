// What a rule keeps for its backward, as a struct with names and types.
//
// A state lists its members: `auto fields() { return std::tie(boxes, sizes, scale); }`. A member is a tensor, a SymInt,
// a vector of either, another state, an enum, or anything else that an IValue holds.
#pragma once

#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "autograd/node.h"

namespace mylib::autograd {

using SymInts = std::vector<c10::SymInt>;

namespace detail {

template <typename T, typename = void>
constexpr bool kIsState = false;
template <typename T>
constexpr bool kIsState<T, std::void_t<decltype(std::declval<T&>().fields())>> = true;

struct StateWriter {
  Saved saved;

  void visit(at::Tensor& tensor) { saved.tensors.push_back(std::move(tensor)); }
  void visit(c10::SymInt& size) { saved.sizes.push_back(std::move(size)); }
  void visit(Tensors& tensors) { append(tensors, saved.tensors); }
  void visit(SymInts& sizes) { append(sizes, saved.sizes); }

  template <typename T>
  void visit(T& value) {
    if constexpr (kIsState<T>) {
      std::apply([this](auto&... field) { (this->visit(field), ...); }, value.fields());
    } else if constexpr (std::is_enum_v<T>) {
      saved.constants.emplace_back(static_cast<int64_t>(value));
    } else {
      saved.constants.emplace_back(std::move(value));
    }
  }

  template <typename List>
  void append(const List& items, List& all) {
    saved.constants.emplace_back(static_cast<int64_t>(items.size()));
    all.insert(all.end(), items.begin(), items.end());
  }
};

struct StateReader {
  const Saved& saved;
  size_t next_tensor = 0, next_size = 0, next_constant = 0;

  void visit(at::Tensor& tensor) { tensor = saved.tensors[next_tensor++]; }
  void visit(c10::SymInt& size) { size = saved.sizes[next_size++]; }
  void visit(Tensors& tensors) { take(tensors, saved.tensors, next_tensor); }
  void visit(SymInts& sizes) { take(sizes, saved.sizes, next_size); }

  template <typename T>
  void visit(T& value) {
    if constexpr (kIsState<T>) {
      std::apply([this](auto&... field) { (this->visit(field), ...); }, value.fields());
    } else if constexpr (std::is_enum_v<T>) {
      value = static_cast<T>(saved.constants[next_constant++].toInt());
    } else {
      value = saved.constants[next_constant++].to<T>();
    }
  }

  template <typename List>
  void take(List& items, const List& all, size_t& next) {
    const size_t first = std::exchange(next, next + saved.constants[next_constant++].toInt());
    items.assign(all.begin() + first, all.begin() + next);
  }
};

}  // namespace detail

template <typename State>
Saved save(State state) {
  detail::StateWriter writer;
  writer.visit(state);
  return std::move(writer.saved);
}

template <typename State>
State restore(const Saved& saved) {
  State state{};
  detail::StateReader{saved}.visit(state);
  return state;
}

}  // namespace mylib::autograd
