// A forked child inherits GNU OpenMP's pool without its threads, and would wait for them forever. So the pool is ended
// just before each fork, and parent and child each start a new one when they need it, for torch's kernels as well.
// A child that loads this library only after the fork is too late for that, and keeps clear of the pool instead.
#include "cpu/base/parallel.h"

#include <ATen/Parallel.h>
#ifndef _OPENMP
#include <ATen/EmptyTensor.h>
#include <ATen/TensorIterator.h>
#endif

#include <algorithm>
#include <exception>
#include <vector>

#include "cpu/base/task_clock.h"

#ifdef __linux__
#include <pthread.h>
#include <unistd.h>

#include <fstream>
#include <sstream>
#include <string>

// From the OpenMP runtime that torch brings. They are weak because a compiler without OpenMP links none.
extern "C" __attribute__((weak)) int pause_openmp(int kind) __asm__("omp_pause_resource_all");
extern "C" __attribute__((weak)) void run_openmp_region(void (*body)(void*), void* data, unsigned threads,
                                                        unsigned flags) __asm__("GOMP_parallel");
#endif

namespace mylib::cpu {
namespace {

#ifdef __linux__
// Fields of /proc/<pid>/stat as `man proc` numbers them, and the kernel's PF_FORKNOEXEC.
constexpr int kFlagsField = 9, kThreadsField = 20;
constexpr int64_t kForkedWithoutExec = 0x40;
constexpr int kSoftPause = 1;  // omp_pause_soft

int64_t process_status(pid_t process, int field) {
  std::string line, skipped;
  std::getline(std::ifstream("/proc/" + std::to_string(process) + "/stat"), line);
  std::istringstream fields(line.substr(line.rfind(')') + 1));  // field 2, the name, may hold spaces
  for (int i = 3; i < field; ++i) fields >> skipped;
  int64_t value = 0;
  fields >> value;
  return value;
}

const bool loaded_after_fork = process_status(getpid(), kFlagsField) & kForkedWithoutExec;
bool pool_may_be_dead = loaded_after_fork && process_status(getppid(), kThreadsField) > 1;

void before_fork() {
  if (!loaded_after_fork && pause_openmp) pause_openmp(kSoftPause);  // it would wait for a dead pool too
}

void in_forked_child() {
  pool_may_be_dead = loaded_after_fork;
}

[[maybe_unused]] const int fork_handlers = pthread_atfork(before_fork, nullptr, in_forked_child);

// A nested region starts threads of its own, and leaves the pool alone.
void avoiding_a_dead_pool(c10::function_ref<void()> run_region) {
  if (!pool_may_be_dead || !run_openmp_region) return run_region();
  std::exception_ptr error;
  auto body = [&] {
    try {
      run_region();
    } catch (...) {
      error = std::current_exception();
    }
  };
  run_openmp_region([](void* erased) { (*static_cast<decltype(body)*>(erased))(); }, &body, /*threads=*/1, /*flags=*/0);
  if (error) std::rethrow_exception(error);
}
#else
void avoiding_a_dead_pool(c10::function_ref<void()> run_region) {
  run_region();  // LLVM's OpenMP looks after its own pool
}
#endif

void on_threads(int64_t threads, c10::function_ref<void()> body) {
#ifdef _OPENMP
  at::parallel_for(0, threads, 1, [&](int64_t, int64_t) { body(); });
#else
  // at::parallel_for is inline, and so would be serial here. This loop is compiled inside torch.
  const at::Tensor one_for_each = at::detail::empty_cpu({threads}, at::kByte);
  at::TensorIterator loop =
      at::TensorIteratorConfig().check_all_same_dtype(false).resize_outputs(false).add_output(one_for_each).build();
  loop.for_each([&](char**, const int64_t*, int64_t, int64_t) { body(); }, /*grain_size=*/1);
#endif
}

}  // namespace

int64_t thread_count() {
  if (const int64_t pretended = task_clock::pretended_threads()) return pretended;
  return at::in_parallel_region() ? 1 : at::get_num_threads();
}

void parallel_workers(int64_t task_count, c10::function_ref<void(TaskQueue&)> worker, bool threaded) {
  if (task_count <= 0) return;
  TaskQueue tasks(task_count);
  if (!threaded || task_count == 1 || task_clock::pretended_threads() == 1) return worker(tasks);
  if (task_clock::pretended_threads()) return task_clock::run_region(task_count, worker);
  avoiding_a_dead_pool([&] { on_threads(std::min(task_count, thread_count()), [&] { worker(tasks); }); });
}

void parallel_tasks(int64_t task_count, c10::function_ref<void(int64_t)> run_task, bool threaded) {
  const auto drain = [&](TaskQueue& tasks) {
    for (int64_t task; tasks.next(task);) run_task(task);
  };
  parallel_workers(task_count, drain, threaded);
}

void parallel_stretches(int64_t task_count, c10::function_ref<void(int64_t)> run_task, bool threaded) {
  const int64_t threads = threaded ? std::min(task_count, thread_count()) : 1;
  if (threads <= 1 || task_clock::pretended_threads()) return parallel_tasks(task_count, run_task, threaded);
  struct alignas(64) Stretch {
    std::atomic<int64_t> taken{0};
  };
  std::vector<Stretch> stretches(threads);
  const auto work = [&] {
    for (int64_t step = 0, own = at::get_thread_num(); step < threads; ++step) {
      const int64_t stretch = (own + step) % threads;
      const int64_t first = task_count * stretch / threads, count = task_count * (stretch + 1) / threads - first;
      std::atomic<int64_t>& taken = stretches[stretch].taken;
      for (int64_t task; taken.load() < count && (task = taken++) < count;) run_task(first + task);
    }
  };
  avoiding_a_dead_pool([&] { on_threads(threads, work); });
}

}  // namespace mylib::cpu
