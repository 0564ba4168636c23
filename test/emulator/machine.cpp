// The scheduler of the emulator.
#include "machine.h"

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <numeric>
#include <random>
#include <vector>

#include "access.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
namespace {

constexpr int kLanes = 32;
constexpr int kMaxThreads = 1024;
constexpr size_t kStackBytes = 128 * 1024;

enum class State { Fresh, Ready, AtBarrier, AtWarp, Done };
enum Order { kAscending, kDescending };  // any other number seeds a shuffle

struct Thread {
  jmp_buf start, resume;  // swapcontext would cost a system call at each switch
  State state;
  dim3 index;
  unsigned mask;
  int line;
  uint64_t brought, received[kLanes];
};

Thread threads[kMaxThreads];
alignas(64) char stacks[kMaxThreads][kStackBytes];
jmp_buf scheduler;
const Launch* active;
int current, block_size, at_barrier, barrier_line, votes, last_votes;
int order = kAscending;
bool vector_atomics = false;
std::minstd_rand generator;
char failure[512];

[[noreturn]] void thread_main() {
  if (_setjmp(threads[current].start)) {
    active->run_thread(active->closure);
    threads[current].state = State::Done;
  }
  _longjmp(scheduler, 1);
}

__attribute__((noinline)) void create_fiber(int id) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[id], 0, kStackBytes};
  makecontext(&context, thread_main, 0);
  current = id;
  if (!_setjmp(scheduler)) setcontext(&context);
}

// Runs a thread until it waits, yields, ends or fails.
__attribute__((noinline)) void step(int id) {
  Thread& thread = threads[id];
  current = id;
  threadIdx = thread.index;
  memory::enter_thread(stacks[id], kStackBytes);
  if (!_setjmp(scheduler)) {
    const bool fresh = thread.state == State::Fresh;
    thread.state = State::Ready;
    _longjmp(fresh ? thread.start : thread.resume, 1);
  }
  memory::leave_thread();
}

__attribute__((noinline)) void suspend() {
  if (!_setjmp(threads[current].resume)) _longjmp(scheduler, 1);
}

template <typename T>
std::vector<T> in_order(T count) {
  std::vector<T> ids(count);
  std::iota(ids.begin(), ids.end(), 0);
  if (order == kDescending) std::reverse(ids.begin(), ids.end());
  if (order > kDescending) std::shuffle(ids.begin(), ids.end(), generator);
  return ids;
}

dim3 unflatten(uint64_t id, dim3 shape) {
  return dim3(id % shape.x, id / shape.x % shape.y, id / shape.x / shape.y);
}

// Runs a warp until all of it waits for the block, so that shuffles do not hold it level with the other warps.
bool run_warp(int warp) {
  bool moved = false;
  const std::vector<int> lanes = in_order(std::min(kLanes, block_size - warp * kLanes));
  for (bool again = true; again;) {
    again = false;
    for (int lane : lanes) {
      const State state = threads[warp * kLanes + lane].state;
      if (failure[0] || (state != State::Fresh && state != State::Ready)) continue;
      step(warp * kLanes + lane);
      moved = again = true;
    }
    if (order > kDescending && generator() % 4 == 0) break;
  }
  return moved;
}

void run_block() {
  at_barrier = votes = 0;
  for (int id = 0; id < block_size; ++id) threads[id].state = State::Fresh;
  for (bool moved = true; moved;) {
    moved = false;
    for (int warp : in_order((block_size + kLanes - 1) / kLanes)) moved |= run_warp(warp);
    if (at_barrier == block_size) {
      for (int id = 0; id < block_size; ++id) threads[id].state = State::Ready;
      last_votes = votes;
      at_barrier = votes = 0;
      moved = true;
    }
  }
  for (int id = 0; id < block_size && !failure[0]; ++id) {
    if (threads[id].state == State::Done) continue;
    snprintf(failure, sizeof failure, "thread %d of block %u waits on line %d for threads that never come", id,
             blockIdx.x, threads[id].line);
  }
}

bool is_valid(const Launch& launch) {
  const dim3 blocks = launch.blocks, block = launch.threads;
  const uint64_t size = uint64_t{block.x} * block.y * block.z;
  return size >= 1 && size <= kMaxThreads && block.z <= 64 && blocks.x <= INT32_MAX && blocks.y <= 65535 &&
         blocks.z <= 65535 && launch.shared_bytes <= memory::kDynamicSharedBytes;
}

}  // namespace

const char* run(const Launch& launch) {
  if (!is_valid(launch)) return "invalid launch configuration";
  active = &launch;
  gridDim = launch.blocks;
  blockDim = launch.threads;
  block_size = blockDim.x * blockDim.y * blockDim.z;
  for (static int fibers = 0; fibers < block_size; ++fibers) create_fiber(fibers);
  for (int id = 0; id < block_size; ++id) threads[id].index = unflatten(id, blockDim);
  failure[0] = '\0';
  memory::begin_launch(launch);
  for (uint64_t block : in_order(uint64_t{gridDim.x} * gridDim.y * gridDim.z)) {
    blockIdx = unflatten(block, gridDim);
    run_block();
    if (failure[0]) return failure;
  }
  return nullptr;
}

void fail(const char* format, ...) {
  const int used = snprintf(failure, sizeof failure, "thread %d of block %u: ", current, blockIdx.x);
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(failure + used, sizeof failure - used, format, arguments);
  va_end(arguments);
  _longjmp(scheduler, 1);
}

int meet_block(bool predicate, int line) {
  if (at_barrier++ > 0 && line != barrier_line) fail("waits at line %d, and others at line %d", line, barrier_line);
  threads[current].line = barrier_line = line;
  threads[current].state = State::AtBarrier;
  votes += predicate;
  suspend();
  return last_votes;
}

const uint64_t* meet_warp(unsigned mask, uint64_t value, int line) {
  if (!(mask >> lane() & 1)) fail("is not in its own mask %#x on line %d", mask, line);
  Thread& self = threads[current];
  self.state = State::AtWarp;
  self.mask = mask;
  self.line = line;
  self.brought = value;

  const int first = current - lane();
  Thread* warp = threads + first;
  const auto named = [&](int lane) { return (mask >> lane & 1) && first + lane < block_size; };
  bool complete = true;
  for (int i = 1; i < kLanes && complete; ++i) {
    const int other = (lane() + (order == kDescending ? kLanes - i : i)) % kLanes;  // the likeliest to be missing first
    complete =
        !named(other) || (warp[other].state == State::AtWarp && warp[other].mask == mask && warp[other].line == line);
  }
  if (complete) {
    uint64_t values[kLanes];
    for (int i = 0; i < kLanes; ++i) values[i] = named(i) ? warp[i].brought : ~uint64_t{0};
    for (int i = 0; i < kLanes; ++i) {
      if (!named(i)) continue;
      std::copy_n(values, kLanes, warp[i].received);
      warp[i].state = State::Ready;
    }
  }
  suspend();
  return self.received;
}

int lane() {
  return current % kLanes;
}

bool has_vector_atomics() {
  return vector_atomics;
}

void maybe_yield() {
  if (order > kDescending && generator() % 8 == 0) suspend();
}

extern "C" void emulator_set_order(int new_order) {
  order = new_order;
  generator.seed(new_order);
}

extern "C" void emulator_set_vector_atomics(bool present) {
  vector_atomics = present;
}

// The linker sends a kernel's assert() here.
extern "C" void __wrap___assert_fail(const char* condition, const char*, unsigned, const char*) {
  fail("device-side assert triggered: %s", condition);
}

}  // namespace emulator
