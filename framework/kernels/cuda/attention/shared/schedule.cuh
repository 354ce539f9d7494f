// Which piece of the problem a block takes.
#pragma once
#include "sequence.cuh"

// Blocks start roughly in order. Within a section of key heads that fit in the L2 cache, all tiles
// of rank 0 come first, and a kernel gives that rank to its longest tile. Where the tiles are
// listed, they come in the list's order.
struct Work {
  int b, key_head, rank, slab, split;

  INLINE Work(const Layout& layout, const Schedule& schedule, unsigned item) {
    // A kernel finds its work again after its loop, so that what only the stores need takes no
    // registers during it.
    unsigned n = afresh(item);
    slab = n % schedule.slabs, n /= schedule.slabs;
    split = n % schedule.splits, n /= schedule.splits;
    if (schedule.list) {
      const ListedTile tile = schedule.list[n / layout.key_heads];
      b = tile.b, rank = tile.rank, key_head = n % layout.key_heads;
      return;
    }
    const unsigned per_section = schedule.section * schedule.tiles;
    const unsigned first = n / per_section * schedule.section, within = n % per_section;
    const unsigned members = lesser(schedule.section, layout.batch * layout.key_heads - first);
    const unsigned member = first + within % members;
    rank = within / members;
    b = member / layout.key_heads, key_head = member % layout.key_heads;
  }

  // Under a causal mask the last tile sees the most keys, so it gets rank 0. `first` is negative
  // past the sequence's tiles, and if it has more than the schedule, as it is then another launch's.
  INLINE GroupRows query_rows(const Layout& layout, const Schedule& schedule, Span queries,
                              int height) const {
    const int tiles = ceil_div(queries.length * layout.group.value, height);
    const int first = tiles > int(schedule.tiles) ? -1 : (tiles - 1 - rank) * height;
    return {&layout.group, queries, key_head * layout.group.value, first};
  }

  // True in exactly one block for each sequence and key head.
  INLINE bool is_first() const { return rank == 0 && slab == 0 && split == 0; }
};
