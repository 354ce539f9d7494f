// A block's threads, as fibres that run one at a time and switch only where they must wait.
#pragma once
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <cstdarg>
#include <cstdio>

#include "machine.h"

namespace emulator {

constexpr int kMostThreads = 1024, kMostWarps = kMostThreads / 32;
constexpr size_t kStackBytes = 128 << 10;

enum class Status { kReady, kAtWarpStep, kAtBarrier, kAtPhase, kExited };

struct Fibre {
  jmp_buf start, resume;
  Status status;
  bool has_stack, has_begun;
};

// Counts synchronisations. An access comes before a synchronisation if its time is lower.
struct Clock {
  unsigned now, block_start, block_sync, warp_sync[kMostThreads / 32];
};

inline Fibre fibres[kMostThreads];
inline Clock clock;
inline int current, thread_count;
inline dim3 block_index, block_size, grid_size;
inline const Entry* entry;
inline void** arguments;
inline jmp_buf host;
inline char fault[512];
inline char* const stacks = static_cast<char*>(mmap(nullptr, kMostThreads * kStackBytes,
    PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));

// Abandons the launch.
[[noreturn, gnu::format(printf, 1, 2)]] inline void fail(const char* format, ...) {
  const int used = snprintf(fault, sizeof fault, "block %u, thread %d: ", block_index.x, current);
  va_list values;
  va_start(values, format);
  vsnprintf(fault + used, sizeof fault - used, format, values);
  va_end(values);
  _longjmp(host, 1);
}

// `_longjmp` makes no system call, unlike `swapcontext`.
[[noreturn]] inline void enter(int thread) {
  Fibre& fibre = fibres[current = thread];
  const bool has_begun = fibre.has_begun;
  fibre.has_begun = true;
  _longjmp(has_begun ? fibre.resume : fibre.start, 1);
}

// Stays in one warp for as long as it can, so that warps drift as far apart as barriers allow.
[[noreturn]] inline void run_next() {
  const int first_lane = current / 32 * 32;
  for (int step = 1; step <= 32; ++step) {
    const int thread = first_lane + (current + step) % 32;
    if (thread < thread_count && fibres[thread].status == Status::kReady) enter(thread);
  }
  for (int thread = 0; thread < thread_count; ++thread) {
    if (fibres[thread].status == Status::kReady) enter(thread);
  }
  for (int thread = 0; thread < thread_count; ++thread) {
    if (fibres[thread].status != Status::kAtPhase) continue;
    current = thread;
    fail("deadlock: an mbarrier's phase never ends, or setmaxnreg never finds its registers");
  }
  int released = -1;
  for (int thread = thread_count - 1; thread >= 0; --thread) {
    Status& status = fibres[thread].status;
    if (status == Status::kAtWarpStep) {
      current = thread;
      fail("divergence: the rest of the warp never reaches this warp-wide instruction");
    }
    if (status == Status::kAtBarrier) status = Status::kReady, released = thread;
  }
  if (released < 0) _longjmp(host, 1);
  clock.block_sync = ++clock.now;
  enter(released);
}

inline void wait(Status status) {
  fibres[current].status = status;
  if (!_setjmp(fibres[current].resume)) run_next();
}

inline void fibre_main() {
  if (!_setjmp(fibres[current].start)) _longjmp(host, 1);
  entry->call(arguments);
  fibres[current].status = Status::kExited;
  run_next();
}

inline void give_stack(int thread) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stacks + thread * kStackBytes;
  // Staggered, or the tops of all the stacks would fight over a few cache sets.
  context.uc_stack.ss_size = kStackBytes - thread % 64 * 320;
  context.uc_link = nullptr;
  makecontext(&context, fibre_main, 0);
  current = thread;
  if (!_setjmp(host)) setcontext(&context);
  fibres[thread].has_stack = true;
}

inline void run_block() {
  for (int thread = 0; thread < thread_count; ++thread) {
    if (!fibres[thread].has_stack) give_stack(thread);
    fibres[thread].status = Status::kReady;
    fibres[thread].has_begun = false;
  }
  clock.block_start = clock.block_sync = ++clock.now;
  if (!_setjmp(host)) enter(0);
}

}  // namespace emulator
