#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace mylib {

// The dispatcher's entry for an operator such as "mylib::nms". Keep it in a static: the look-up takes a lock.
template <typename Signature>
c10::TypedOperatorHandle<Signature> find_operator(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Signature>();
}

}  // namespace mylib
