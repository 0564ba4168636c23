// Times each task of the kernels that this thread calls, for the benchmark that models many cores.
//
// While it runs, kernels plan for the number of threads that it was given, and their tasks run one after another.
#pragma once

#include <cstdint>

#include "cpu/base/parallel.h"

namespace mylib::cpu::task_clock {

// The threads to plan for, or 0 if the clock is not running on this thread.
int64_t pretended_threads();

void run_region(int64_t task_count, c10::function_ref<void(TaskQueue&)> worker);

}  // namespace mylib::cpu::task_clock
