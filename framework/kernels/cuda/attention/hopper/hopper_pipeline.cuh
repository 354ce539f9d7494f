// How the warps of a Hopper block work together.
//
// The first kWarps warps are consumers, which compute. One more warpgroup is the producer, each of
// whose warps loads one tensor. A block stays on its multiprocessor and takes item after item.
#pragma once
#include "fragment.cuh"
#include "hopper_ptx.cuh"

constexpr int kConsumerGroups = kWarps / 4, kAllWarps = kWarps + 4, kAllThreads = 32 * kAllWarps;
constexpr int kEntryRegisters = 65536 / kAllThreads / 8 * 8;
constexpr int kConsumerRegisters =
    (kEntryRegisters + (kEntryRegisters - kProducerRegisters) / kConsumerGroups) / 8 * 8;

// The shuffle tells the compiler that the lanes agree, so that it can use uniform registers.
INLINE int uniform(int x) { return __shfl_sync(kAllLanes, x, 0); }
INLINE int warpgroup_index() { return uniform(threadIdx.x / 128); }
INLINE int producer_index() { return uniform(warp_index() - kWarps); }

INLINE void arrive_as_warp(Barrier* barrier) {
  __syncwarp();
  if (lane_index() == 0) arrive(barrier);
}

// Guards a ring of kDepth buffers, through which one warp passes deliveries 0, 1, 2... to others.
//
// With kEveryLane, each lane arrives for itself. That is for buffers which ordinary loads read:
// racecheck watches those, and may not follow one lane that arrives for its warp.
template <int kDepth, bool kEveryLane = false>
struct Gates {
  Barrier filled[kDepth], freed[kDepth];

  static INLINE int slot(unsigned n) { return n % kDepth; }

  INLINE void init(int reading_warps) {
    constexpr int kPerWarp = kEveryLane ? 32 : 1;
    UNROLL for (int n = 0; n < kDepth; ++n) {
      init_barrier(&filled[n], kPerWarp), init_barrier(&freed[n], kPerWarp * reading_warps);
    }
  }

  // Waits for the readers of the slot's last delivery, of which the first round has none.
  INLINE int reserve(unsigned n) {
    await_phase(&freed[slot(n)], ~(n / kDepth) & 1);
    return slot(n);
  }

  INLINE void publish(unsigned n) { signal(&filled[slot(n)]); }

  INLINE int await(unsigned n) {
    await_phase(&filled[slot(n)], n / kDepth & 1);
    return slot(n);
  }

  INLINE void release(unsigned n) { signal(&freed[slot(n)]); }

 private:
  static INLINE void signal(Barrier* barrier) {
    kEveryLane ? arrive(barrier) : arrive_as_warp(barrier);
  }
};

// Consumer groups start their products in turn, so that the tensor cores work for one while the
// others compute weights.
struct Turns {
  Barrier open[kConsumerGroups];

  INLINE void init() {
    UNROLL for (int n = 0; n < kConsumerGroups; ++n) init_barrier(&open[n], 4);
  }
};

struct Turn {
  Turns& turns;
  int group = warpgroup_index();
  unsigned parity = group == 0;

  INLINE void take() { await_phase(&turns.open[group], parity), parity ^= 1; }
  INLINE void pass() { arrive_as_warp(&turns.open[group + 1 < kConsumerGroups ? group + 1 : 0]); }
};

// Items are numbered as `Work` numbers blocks, so the longest are drawn first.
struct Queue {
  MEMBERS(Queue);

  // A block draws once for each item that it takes.
  INLINE unsigned draw() const {
    const unsigned ticket = atomicAdd(drawn, 1u);
    if (ticket == items - 1) *drawn = 0;
    return gridDim.x + ticket;
  }
};

RECORD(Feeds);

template <class Own>
struct Fed {
  MEMBERS(Fed);
};

// Tells all the warps of a block which item is next.
struct Agenda {
  Gates<1> gates;
  unsigned next;

  INLINE void init() { gates.init(kAllWarps); }

  // Every warp goes through the same tiles, and one of them `draws` the items. For a sequence
  // with a bad index, the kernel's `spoil_outputs` runs in place of `visit`.
  template <class Block, class Own, class Visit>
  INLINE void for_each(const Fed<Own>& params, bool draws, Visit visit) {
    params.check_layout();
    const Queue& queue = params.feeds.queue;
    NO_UNROLL for (unsigned round = 0, item = blockIdx.x; item < queue.items; ++round) {
      const Block block(params.own.problem, params.own.schedule, item);
      if (block.visibility.sequence.is_bad()) {
        if (block.work.is_first()) spoil_outputs(params.own, block);
      } else if (!block.is_past_the_end()) {
        visit(block, item);
      }
      if (draws) {
        gates.reserve(round);
        if (lane_index() == 0) next = queue.draw();
        gates.publish(round);
      }
      gates.await(round);
      item = uniform(next);
      gates.release(round);
    }
  }
};

template <class Shared, class Produce, class Consume>
INLINE void divide_roles(Produce produce, Consume consume) {
  static_assert(sizeof(Shared) + alignof(Shared) <= kSharedBytes, "see hopper/tiling.py");
  char* memory = shared_memory();
  Shared& shared = *reinterpret_cast<Shared*>(memory + -shared_address(memory) % alignof(Shared));
  if (threadIdx.x == 0) shared.init(), fence_async_proxy();
  __syncthreads();
  if (warpgroup_index() == kConsumerGroups) {
    shrink_registers<kProducerRegisters>();
    produce(shared);
  } else {
    grow_registers<kConsumerRegisters>();
    consume(shared);
  }
}
