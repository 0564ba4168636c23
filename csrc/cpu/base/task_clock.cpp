#include "cpu/base/task_clock.h"

#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <ctime>
#include <utility>
#include <vector>

namespace mylib::cpu::task_clock {
namespace {

using Regions = std::vector<std::vector<double>>;

thread_local int64_t threads = 0;
thread_local Regions regions;
thread_local double last_lap = 0;

// This thread's own, which other programs do not add to.
double seconds_used() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

void lap() {
  const double now = seconds_used();
  regions.back().push_back(now - std::exchange(last_lap, now));
}

void start(int64_t planned_threads) {
  TORCH_CHECK_VALUE(planned_threads >= 1 && planned_threads <= 4096,
                    "_start_task_clock: threads must be from 1 to 4096, got ", planned_threads);
  threads = planned_threads;
  regions.clear();
}

// For each parallel region, the seconds that a worker took before its first task, in each task, and after its last.
Regions stop() {
  threads = 0;
  return std::exchange(regions, {});
}

}  // namespace

int64_t pretended_threads() {
  return threads;
}

void run_region(int64_t task_count, c10::function_ref<void(TaskQueue&)> worker) {
  // As in a real region, a task that starts another runs it alone.
  const auto restore = c10::make_scope_exit([outside = std::exchange(threads, 1)] { threads = outside; });
  regions.emplace_back().reserve(task_count + 2);
  TaskQueue tasks(task_count, lap);
  last_lap = seconds_used();
  worker(tasks);
  lap();
}

TORCH_LIBRARY_FRAGMENT(mylib, m) {
  m.def("_start_task_clock(int threads) -> ()", TORCH_FN(start));
  m.def("_stop_task_clock() -> float[][]", TORCH_FN(stop));
}

}  // namespace mylib::cpu::task_clock
