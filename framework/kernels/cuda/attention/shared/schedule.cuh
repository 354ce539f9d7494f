// Which piece of the problem a block takes.
#pragma once
#include "params.cuh"

// Blocks start roughly in order. Within a section of key heads that fit in the L2 cache, all tiles
// of rank 0 come first, and a kernel gives that rank to its longest tile.
struct Work {
  int b, key_head, rank, slab, split;

  INLINE Work(const Layout& layout, const Schedule& schedule, unsigned item) {
    // A kernel finds its work again after its loop, so that what only the stores need takes no
    // registers during it.
    unsigned n = afresh(item);
    slab = n % schedule.slabs, n /= schedule.slabs;
    split = n % schedule.splits, n /= schedule.splits;
    const unsigned per_section = schedule.section * schedule.tiles;
    const unsigned first = n / per_section * schedule.section, within = n % per_section;
    const unsigned members = lesser(schedule.section, layout.batch * layout.key_heads - first);
    const unsigned member = first + within % members;
    rank = within / members;
    b = member / layout.key_heads, key_head = member % layout.key_heads;
  }

  // True in exactly one block for each sequence and key head.
  INLINE bool is_first() const { return rank == 0 && slab == 0 && split == 0; }
};
