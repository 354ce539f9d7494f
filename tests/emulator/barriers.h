// mbarrier, the proxy fence and setmaxnreg.
#pragma once
#include <algorithm>

#include "warps.h"

namespace emulator {

struct Phases {
  const void* address;
  int arrivals, pending, bytes;
  unsigned parity;
  Knowledge gathered, released;  // from the arrivals so far, and from those of ended phases
};

inline Phases barriers[kMostBarriers];
inline const void* arriving_at[kMostThreads];
inline int spare_registers, registers[kMostThreads / 32];

inline void wake_waiting_threads() {
  for (int thread = 0; thread < thread_count; ++thread) {
    if (fibres[thread].status == Status::kAtPhase) fibres[thread].status = Status::kReady;
  }
}

inline Phases& barrier_at(const void* address) {
  for (int n = 0; n < barrier_count; ++n) {
    if (barriers[n].address != address) continue;
    const History& history = histories[static_cast<const char*>(address) - shared];
    if (!is_ordered(history.writer, history.written_at, current)) break;
    return barriers[n];
  }
  fail("an mbarrier is used that this thread has not seen initialised");
}

inline void end_phase_if_complete(Phases& barrier) {
  if (barrier.pending || barrier.bytes) return;
  barrier.gathered[kMostWarps + (&barrier - barriers)] = ++clock.now;
  barrier.released = barrier.gathered;
  barrier.pending = barrier.arrivals, barrier.parity ^= 1;
  wake_waiting_threads();
}

void init_barrier(void* address, int arrivals) {
  if (barrier_count == kMostBarriers) fail("only %d mbarriers are emulated", kMostBarriers);
  barriers[barrier_count++] = {address, arrivals, arrivals, 0, 0, {}, {}};
  check_alignment(address, 8);
  check_shared(address, 8, true, current);
}

// Releases what the warp did before it last synchronised, or all that it has done once each of its
// lanes stands at this arrival. That is a little less than a GPU does.
void arrive_expecting(void* address, int bytes) {
  Phases& barrier = barrier_at(address);
  if (--barrier.pending < 0) fail("more arrivals than an mbarrier's phase expects");
  barrier.bytes += bytes;
  learn(barrier.gathered, known[current]);
  const int warp = current / 32;
  arriving_at[current] = address;
  const bool is_whole_warp = std::count(&arriving_at[32 * warp], &arriving_at[32 * warp + 32],
                                        address) == 32;
  const unsigned until = is_whole_warp ? ++clock.now : clock.warp_sync[warp];
  barrier.gathered[warp] = std::max(barrier.gathered[warp], until);
  end_phase_if_complete(barrier);
  if (barrier.arrivals >= 32) wait(Status::kReady);  // lets the other lanes catch up
  arriving_at[current] = nullptr;
}

void await_phase(void* address, unsigned parity) {
  const Phases& barrier = barrier_at(address);
  while (barrier.parity == parity) wait(Status::kAtPhase);
  learn(known[current], barrier.released);
}

// The time is kept because a barrier that came before the fence does not pass it on.
void fence_async_proxy() {
  for (const unsigned byte : unfenced_bytes[current]) {
    History& history = histories[byte];
    if (history.writer == current && !history.in_flight) history.fenced_at = clock.now;
  }
  unfenced_bytes[current].clear();
}

// A block starts with all the registers that its threads can have.
inline void reset_registers() {
  spare_registers = 0;
  std::fill_n(registers, kMostWarps, std::min(65536 / thread_count / 8 * 8, 255));
}

void set_registers(int count, bool grows) {
  if (count < 24 || count > 256 || count % 8) fail("setmaxnreg cannot give %d registers", count);
  if (current % 32 == 0) {
    int& held = registers[current / 32];
    if (grows ? count < held : count > held) fail("setmaxnreg goes the wrong way from %d", held);
    while (count - held > spare_registers) wait(Status::kAtPhase);
    spare_registers -= count - held, held = count;
    wake_waiting_threads();
  }
  warp_step(~0u, [](Lane*) {});
}

}  // namespace emulator
