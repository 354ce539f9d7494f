// Checks every access: its bounds, its alignment and, in shared memory, its order.
#pragma once
#include <cstdint>
#include <map>

#include "threads.h"

namespace emulator {

constexpr size_t kMostSharedBytes = 232448;

// A thread's number, or one of these. A warp stands for several of its lanes.
constexpr int kFirstWarp = kMostThreads, kSeveralWarps = 2 * kMostThreads;

struct History {
  unsigned written_at, read_at;
  short writer, reader;
  bool in_flight;
};

alignas(128) inline char shared[kMostSharedBytes];
inline History histories[kMostSharedBytes];
inline size_t shared_bytes;
inline std::map<uintptr_t, uintptr_t> allocations;  // from each one's start to its end

inline int warp_of(int who) { return who < kFirstWarp ? who / 32 : who - kFirstWarp; }

// Whether what `earlier` did at `time` is sure to be over for `who` now.
inline bool is_ordered(int earlier, unsigned time, int who) {
  if (time < clock.block_sync || (earlier == who && who < kFirstWarp)) return true;
  return warp_of(earlier) == warp_of(who) && time < clock.warp_sync[warp_of(who)];
}

inline void check_alignment(const void* address, size_t alignment) {
  if (uintptr_t(address) % alignment) fail("misaligned %zu-byte access at %p", alignment, address);
}

inline void check_shared(const void* address, size_t size, bool writes, int who) {
  const size_t offset = static_cast<const char*>(address) - shared;
  if (offset > shared_bytes || size > shared_bytes - offset) {
    fail("out of bounds: shared byte %td of %zu", std::ptrdiff_t(offset), shared_bytes);
  }
  for (size_t byte = offset; byte < offset + size; ++byte) {
    History& history = histories[byte];
    const bool is_written = history.written_at >= clock.block_start;
    if (is_written && history.in_flight) fail("missing wait for the copy to shared byte %zu", byte);
    if (!is_ordered(history.writer, history.written_at, who)) {
      fail("missing barrier after thread %d wrote shared byte %zu", history.writer, byte);
    }
    if (writes) {
      if (!is_ordered(history.reader, history.read_at, who)) {
        fail("missing barrier: shared byte %zu is written while others may be reading it", byte);
      }
      history = {clock.now, 0, short(who), 0, false};
      continue;
    }
    if (!is_written) fail("shared byte %zu is read before it is written: missing barrier?", byte);
    if (is_ordered(history.reader, history.read_at, who)) {
      history.reader = who;
    } else {
      const bool same_warp = warp_of(history.reader) == warp_of(who);
      history.reader = same_warp ? kFirstWarp + warp_of(who) : kSeveralWarps;
    }
    history.read_at = clock.now;
  }
}

inline void check_global(const void* address, size_t size, bool writes) {
  const uintptr_t begin = uintptr_t(address);
  auto after = allocations.upper_bound(begin);
  if (after != allocations.begin()) {
    const uintptr_t end = std::prev(after)->second;
    if (begin < end && size <= end - begin) return;
  }
  if (address >= entry->image_begin && address < entry->image_end) return;
  fail("out of bounds: %zu-byte %s at %p", size, writes ? "write" : "read", address);
}

inline void check(const void* address, size_t size, size_t alignment, bool writes) {
  if (uintptr_t(address) - uintptr_t(stacks) < kMostThreads * kStackBytes) return;
  check_alignment(address, alignment);
  if (uintptr_t(address) - uintptr_t(shared) < kMostSharedBytes) {
    check_shared(address, size, writes, current);
  } else {
    check_global(address, size, writes);
  }
}

}  // namespace emulator

// Kernels are built with -fsanitize=thread, which makes g++ call these before each access.
// The sanitizer's own library is never linked.
extern "C" {
#define ACCESSES(size)                                                                  \
  void __tsan_read##size(void* address) { emulator::check(address, size, size, false); } \
  void __tsan_write##size(void* address) { emulator::check(address, size, size, true); }
ACCESSES(1) ACCESSES(2) ACCESSES(4) ACCESSES(8) ACCESSES(16)
#undef ACCESSES
void __tsan_read_range(void* address, size_t size) { emulator::check(address, size, 1, false); }
void __tsan_write_range(void* address, size_t size) { emulator::check(address, size, 1, true); }
void __tsan_init() {}
void __ubsan_handle_divrem_overflow(void*, void*, void*) { emulator::fail("division by zero"); }
}
