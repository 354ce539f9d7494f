// Checks every access: its bounds, its alignment and, in shared memory, its order.
#pragma once
#include <array>
#include <cstdint>
#include <map>
#include <vector>

#include "threads.h"

namespace emulator {

constexpr size_t kMostSharedBytes = 232448;

// The address of dynamic shared memory, which is no more aligned than a kernel asked for.
constexpr unsigned kSharedBase = 128;
constexpr int kMostBarriers = 64;

// A thread's number, or one of these. A warp stands for several of its lanes, and an mbarrier for
// the bulk copies that complete on it.
constexpr int kFirstWarp = kMostThreads, kSeveralWarps = 2 * kMostThreads;
constexpr int kFirstBarrier = kFirstWarp + kMostWarps;

struct History {
  unsigned written_at, read_at;
  short writer, reader;
  bool in_flight;
  unsigned fenced_at;  // when the write became visible to the copy engine and to wgmma, or 0
};

// Who has read 16 bytes. Kept only in blocks with mbarriers, where warps synchronise in pairs.
struct Chunk {
  unsigned read_at[kMostWarps];
  int products;  // wgmmas in flight
};

// One word of a thread's stack, which is where its registers are.
struct RegisterUse {
  unsigned after_fence;  // the number of the wgmma fence before its last use
  int products;
};

// For each warp and then each mbarrier: what it did before this time is over.
using Knowledge = std::array<unsigned, kMostWarps + kMostBarriers>;

alignas(128) inline char shared[kMostSharedBytes];
inline History histories[kMostSharedBytes];
inline size_t shared_bytes;
inline std::map<uintptr_t, uintptr_t> allocations;  // from each one's start to its end
inline Chunk chunks[kMostSharedBytes / 16];
inline Knowledge known[kMostThreads];
inline int barrier_count;
inline std::vector<unsigned> unfenced_bytes[kMostThreads];
inline unsigned fence_numbers[kMostThreads];  // of each thread's latest wgmma fence, or 0

inline RegisterUse* register_uses(const void* address) {
  static RegisterUse* const uses = static_cast<RegisterUse*>(
      mmap(nullptr, kMostThreads * kStackBytes / 4 * sizeof(RegisterUse), PROT_READ | PROT_WRITE,
           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  return uses + (static_cast<const char*>(address) - stacks) / 4;
}

inline void learn(Knowledge& knowledge, const Knowledge& more) {
  for (size_t n = 0; n < more.size(); ++n) knowledge[n] = std::max(knowledge[n], more[n]);
}

inline int warp_of(int who) { return who < kFirstWarp ? who / 32 : who - kFirstWarp; }

// Whether what `earlier` did at `time` is sure to be over for `who` now.
inline bool is_ordered(int earlier, unsigned time, int who) {
  if (time < clock.block_sync || (earlier == who && who < kFirstWarp)) return true;
  if (earlier != kSeveralWarps && time < known[current][warp_of(earlier)]) return true;
  return warp_of(earlier) == warp_of(who) && time < clock.warp_sync[warp_of(who)];
}

inline void check_alignment(const void* address, size_t alignment) {
  if (uintptr_t(address) % alignment) fail("misaligned %zu-byte access at %p", alignment, address);
}

inline size_t check_shared_bounds(const void* address, size_t size) {
  const size_t offset = static_cast<const char*>(address) - shared;
  if (offset > shared_bytes || size > shared_bytes - offset) {
    fail("out of bounds: shared byte %td of %zu", std::ptrdiff_t(offset), shared_bytes);
  }
  return offset;
}

inline void check_crosses_proxies(const void* address, size_t size) {
  const size_t offset = static_cast<const char*>(address) - shared;
  for (size_t byte = offset; byte < offset + size; ++byte) {
    const History& history = histories[byte];
    if (history.written_at < clock.block_start || history.writer >= kFirstBarrier) continue;
    if (!history.fenced_at || !is_ordered(history.writer, history.fenced_at, current)) {
      fail("missing proxy fence after thread %d wrote shared byte %zu", history.writer, byte);
    }
  }
}

inline void check_chunk(size_t number, bool writes, int who) {
  Chunk& chunk = chunks[number];
  if (!writes) return void(chunk.read_at[warp_of(who)] = clock.now);
  if (chunk.products) fail("missing wgmma wait: shared byte %zu is still an operand", 16 * number);
  for (int warp = 0; warp < thread_count / 32; ++warp) {
    if (warp != warp_of(who) && !is_ordered(kFirstWarp + warp, chunk.read_at[warp], who)) {
      fail("missing barrier: warp %d may still be reading shared byte %zu", warp, 16 * number);
    }
  }
}

inline void check_shared(const void* address, size_t size, bool writes, int who) {
  const size_t offset = check_shared_bounds(address, size);
  if (barrier_count) {
    for (size_t n = offset / 16; 16 * n < offset + size; ++n) check_chunk(n, writes, who);
  }
  for (size_t byte = offset; byte < offset + size; ++byte) {
    History& history = histories[byte];
    const bool is_written = history.written_at >= clock.block_start;
    if (is_written && history.in_flight) fail("missing wait for the copy to shared byte %zu", byte);
    if (!is_ordered(history.writer, history.written_at, who)) {
      if (history.writer >= kFirstBarrier) fail("missing mbarrier wait for shared byte %zu", byte);
      fail("missing barrier after thread %d wrote shared byte %zu", history.writer, byte);
    }
    if (writes) {
      const bool is_judged = barrier_count && history.reader == kSeveralWarps;
      if (!is_judged && !is_ordered(history.reader, history.read_at, who)) {
        fail("missing barrier: shared byte %zu is written while others may be reading it", byte);
      }
      history = {clock.now, 0, short(who), 0, false};
      if (barrier_count) unfenced_bytes[current].push_back(byte);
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

inline void check_registers(const void* address, size_t size) {
  RegisterUse* uses = register_uses(address);
  for (size_t n = 0; 4 * n < size; ++n) {
    if (uses[n].products) fail("missing wgmma wait: a register is used while its product runs");
    uses[n].after_fence = fence_numbers[current];
  }
}

inline void check(const void* address, size_t size, size_t alignment, bool writes) {
  if (uintptr_t(address) - uintptr_t(stacks) < kMostThreads * kStackBytes) {
    if (fence_numbers[current]) check_registers(address, size);
    return;
  }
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
