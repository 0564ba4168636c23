// Runs tasks on torch's threads, handing each to whichever thread is free.
//
// For the same bits on any number of threads, no sum may depend on how many there are or on which takes a task.
#pragma once

#include <c10/util/FunctionRef.h>

#include <atomic>
#include <cstdint>

namespace mylib::cpu {

class TaskQueue {
 public:
  // `between_tasks` is called before each task and after the last, so that a benchmark can time them.
  explicit TaskQueue(int64_t count, void (*between_tasks)() = nullptr) : count_(count), between_tasks_(between_tasks) {}

  // Takes a task; false when none is left.
  bool next(int64_t& task) {
    if (between_tasks_) between_tasks_();
    task = taken_.fetch_add(1, std::memory_order_relaxed);
    return task < count_;
  }

 private:
  const int64_t count_;
  void (*const between_tasks_)();
  std::atomic<int64_t> taken_{0};
};

// How many threads a parallel region started here would have.
int64_t thread_count();

// Calls `worker` once on each thread, so that it can set up scratch before it drains the queue. With `threaded`
// false, for work that is not worth waking a thread (a few microseconds), the caller does it all.
void parallel_workers(int64_t task_count, c10::function_ref<void(TaskQueue&)> worker, bool threaded = true);

void parallel_tasks(int64_t task_count, c10::function_ref<void(int64_t)> run_task, bool threaded = true);

// For tasks that go through memory in order. Each thread starts on the stretch that torch's own kernels would give it,
// which may still be in its cache, and then helps the others with theirs.
void parallel_stretches(int64_t task_count, c10::function_ref<void(int64_t)> run_task, bool threaded = true);

}  // namespace mylib::cpu
