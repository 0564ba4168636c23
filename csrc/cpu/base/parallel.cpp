#include "cpu/base/parallel.h"

#include <ATen/Parallel.h>

#include <algorithm>

namespace mylib::cpu {

int64_t thread_count() {
  return at::in_parallel_region() ? 1 : at::get_num_threads();
}

void parallel_workers(int64_t task_count, c10::function_ref<void(TaskQueue&)> worker, bool threaded) {
  if (task_count <= 0) return;
  TaskQueue tasks(task_count);
  if (!threaded || task_count == 1) return worker(tasks);
  at::parallel_for(0, std::min(task_count, thread_count()), 1, [&](int64_t, int64_t) { worker(tasks); });
}

void parallel_tasks(int64_t task_count, c10::function_ref<void(int64_t)> run_task, bool threaded) {
  const auto drain = [&](TaskQueue& tasks) {
    for (int64_t task; tasks.next(task);) run_task(task);
  };
  parallel_workers(task_count, drain, threaded);
}

}  // namespace mylib::cpu
