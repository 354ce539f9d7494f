// How the warps of a Hopper block work together.
//
// The first kWarps warps are consumers, which compute. One more warpgroup is the producer, each of
// whose warps loads one tensor. A block stays on its multiprocessor and takes item after item.
#pragma once
#include "fragment.cuh"
#include "hopper_ptx.cuh"
#include "schedule.cuh"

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

// Guards a ring of kDepth buffers, through which warps pass deliveries 0, 1, 2... to others.
//
// With kEveryLane, each lane arrives for itself. That is for buffers which ordinary loads read:
// racecheck watches those, and may not follow one lane that arrives for its warp.
template <int kDepth, bool kEveryLane = false>
struct Gates {
  Barrier filled[kDepth], freed[kDepth];

  static INLINE int slot(unsigned n) { return n % kDepth; }

  INLINE void init(int reading_warps, int writing_warps = 1) {
    constexpr int kPerWarp = kEveryLane ? 32 : 1;
    UNROLL for (int n = 0; n < kDepth; ++n) {
      init_barrier(&filled[n], kPerWarp * writing_warps);
      init_barrier(&freed[n], kPerWarp * reading_warps);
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

// Items are numbered as `Work` numbers blocks, so the longest are drawn first. Only a running block
// draws, so an item may wait for an earlier one.
struct Queue {
  unsigned* drawn;  // zero before and after a launch
  alignas(8) unsigned items;

  // `items` or more once they have run out.
  INLINE unsigned draw() const {
    const unsigned number = atomicAdd(drawn, 1u);
    if (number == items + gridDim.x - 1) *drawn = 0;
    return number;
  }
};

struct Feeds {
  TensorMap query, key, value, out_grad;
  Queue queue;
};

// hopper.py puts the feeds ahead of a kernel's own parameters.
template <class Own>
struct Fed {
  Feeds feeds;
  Own own;
};

// Tells all the warps of a block what their work is.
struct Agenda {
  Gates<2, true> gates;
  struct alignas(16) Entry {
    Item item;
    unsigned number;
  } entries[2];

  INLINE void init() { gates.init(kAllWarps); }

  // Every warp goes through the same items, and `visit` gets each one's block and round. The warp
  // that `draws` them should be one that ends an item late: an item that is drawn early is kept
  // from idle blocks.
  template <class Block, class Own, class Visit>
  INLINE void produce(const Fed<Own>& params, bool draws, Visit visit) {
    for_each<Block, false>(params, draws, visit);
  }

  // For a sequence with a bad index, the kernel's `spoil_outputs` runs in place of `visit`.
  template <class Block, class Own, class Visit>
  INLINE void consume(const Fed<Own>& params, Visit visit) {
    for_each<Block, true>(params, false, visit);
  }

  // Reading it again spares the registers that would hold it meanwhile.
  INLINE const Item& item(unsigned round) const { return entries[gates.slot(afresh(round))].item; }

 private:
  template <class Block, bool kSpoils, class Own, class Visit>
  INLINE void for_each(const Fed<Own>& params, bool draws, Visit visit) {
    const Problem& p = params.own.problem;
    const Queue& queue = params.feeds.queue;
    NO_UNROLL for (unsigned round = 0;; ++round) {
      if (draws) {
        Entry& next = entries[gates.reserve(round)];
        if (lane_index() == 0 && (next.number = queue.draw()) < queue.items) {
          next.item = Item(p, params.own.schedule, next.number);
        }
        gates.publish(round);
      }
      if (entries[gates.await(round)].number >= queue.items) return;
      const Block block(p, item(round));
      if (!block.visibility.sequence.is_bad()) {
        if (!block.is_past_the_end()) visit(block, round);
      } else if (kSpoils && block.work.is_first()) {
        spoil_outputs(params.own, block);
      }
      gates.release(round);
    }
  }
};

template <class Shared, class Produce, class Consume>
INLINE void divide_roles(Produce produce, Consume consume) {
  static_assert(sizeof(Shared) + alignof(Shared) <= kSharedBytes, "see hopper_tiling.py");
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
