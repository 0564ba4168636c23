// What a kernel on the emulator may touch.
#pragma once

#include <cstddef>

#include "machine.h"

namespace emulator::memory {

constexpr size_t kDynamicSharedBytes = 48 * 1024;

void begin_launch(const Launch& launch);
void enter_thread(const void* stack, size_t bytes);
void leave_thread();

// Device memory.
extern "C" void emulator_add_allocation(const void* start, size_t bytes);
extern "C" void emulator_remove_allocation(const void* start);
extern "C" void emulator_clear_allocations();

}  // namespace emulator::memory
