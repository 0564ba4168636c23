// What a kernel on the stand-in may touch.
#pragma once

#include <cstddef>

#include "machine.h"

namespace stand_in::memory {

constexpr size_t kDynamicSharedBytes = 48 * 1024;

void begin_launch(const Launch& launch);
void enter_thread(const void* stack, size_t bytes);
void leave_thread();

// Device memory.
extern "C" void stand_in_add_allocation(const void* start, size_t bytes);
extern "C" void stand_in_remove_allocation(const void* start);
extern "C" void stand_in_clear_allocations();

}  // namespace stand_in::memory
