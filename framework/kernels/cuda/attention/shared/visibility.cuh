// Which keys a query sees: pair by pair, and for whole tiles.
#pragma once
#include "mask.cuh"
#include "problem.cuh"
#include "sequence.cuh"

// Half-open.
struct Range {
  int begin, end;
};

struct Visibility {
  const Problem& p;
  Sequence sequence;
  i64 offset;
  int first_step, last_step;  // query i sees no key outside [i + first_step, i + last_step]

  INLINE Visibility(const Problem& p, int b) : p(p), sequence(p.layout, b) {
    const Window& window = p.window;
    const int queries = sequence.queries.length, keys = sequence.keys.length;
    offset = window.aligns_ends ? keys - queries : window.offset;
    if (window.offsets.given()) offset = clamp(window.offsets(sequence.b), -(1ll << 60), 1ll << 60);
    first_step = clamp<i64>(offset - window.left, -queries, keys);
    last_step = clamp<i64>(offset + window.right, -queries, keys);
  }

  INLINE i64 position(Query query) const { return query.index + offset; }

  INLINE Range keys_seen_by(int first_query, int last_query) const {
    const int end = lesser(last_query + last_step + 1, sequence.keys.length);
    return {greater(first_query + first_step, 0), end};
  }

  INLINE Range queries_seeing(int first_key, int last_key) const {
    const int end = lesser(last_key - first_step + 1, sequence.queries.length);
    return {greater(first_key - last_step, 0), end};
  }

  INLINE bool exists(Query query, int key) const {
    return query.index < sequence.queries.length && key < sequence.keys.length;
  }

  INLINE Real bias(Query query, int key) const {
    return bias_of(*p.mask.values.at<Mask>(sequence.b, query.head, query.index, key));
  }

  // The page in an entry of the sequence's block table, or -1 if the pool has no such page.
  // One that lies behind every query's window may have been freed, so it is -1 as well.
  INLINE i64 page(int entry) const {
    const i64 number = *p.paging.table.at<Page>(sequence.b, entry);
    const bool is_live = (entry + 1ll) * p.paging.page_size.value > first_step;
    return is_live && u64(number) < u64(p.paging.pages) ? number : -1;
  }

  // A score with the mask added, or -inf if the mask or the hook hides the pair.
  INLINE Real masked(Real score, Query query, int key) const {
    bool visible = true;
    // Clamped rather than guarded, so that the loads of a whole tile can overlap.
    query.index = lesser(query.index, sequence.queries.length - 1);
    key = lesser(key, sequence.keys.length - 1);
    if constexpr (kMasked) {
      const Real added = bias(query, key);
      visible &= added != -infinite();
      if constexpr (!kSame<Mask, bool>) score = rounded_sum(score, added);
    }
    if constexpr (hook::kHides) {
      visible &= hook::keeps(p.hook, sequence.b, query.head, position(query), query.index, key);
    }
    if constexpr (kPaged) {
      if (page(p.paging.page_size.quotient(key)) < 0) score = not_a_number();
    }
    return visible ? score : -infinite();
  }

  INLINE unsigned mask_flags(const Box& box) const {
    const Strided<4>& cells = p.mask.cells;
    const int last_head = cells.strides[1] ? box.h_hi : box.h_lo;
    const int last_row = (cells.strides[2] ? box.i_hi : box.i_lo) / kCellSize;
    unsigned flags = 0;
    NO_UNROLL for (int head = box.h_lo; head <= last_head; ++head) {
      NO_UNROLL for (int row = box.i_lo / kCellSize; row <= last_row; ++row) {
        NO_UNROLL for (int n = box.j_lo / kCellSize; n <= box.j_hi / kCellSize; ++n) {
          flags |= *cells.at<unsigned char>(sequence.b, head, row, n);
        }
      }
    }
    return flags;
  }

  INLINE Cover kept(const Box& box) const {
    return hook::bounds(p.hook, sequence.b, box.h_lo, box.h_hi, box.i_lo + offset,
                        box.i_hi + offset, box.i_lo, box.i_hi, box.j_lo, box.j_hi);
  }

  // For a box that meets the window and lies within the lengths.
  INLINE Cover cover(const Box& box) const {
    Cover cover = {true, box.j_lo >= box.i_hi + first_step && box.j_hi <= box.i_lo + last_step};
    if constexpr (kMasked) {
      const unsigned flags = mask_flags(box);
      cover.some &= (flags & kCellShows) != 0, cover.all &= (flags & kCellAlters) == 0;
    }
    if constexpr (hook::kHides) {
      const Cover by_hook = kept(box);
      cover.some &= by_hook.some, cover.all &= by_hook.all;
    }
    if constexpr (kPaged) {
      const Divisor& size = p.paging.page_size;
      for (int entry = size.quotient(box.j_lo); entry <= size.quotient(box.j_hi); ++entry) {
        cover.all &= page(entry) >= 0;
      }
    }
    return cover;
  }
};

struct Step {
  int tile;  // negative after the last one
  bool is_full;

  INLINE explicit operator bool() const { return tile >= 0; }
};

// Goes through a range of tiles, leaving out the empty ones. `tiles.cover(n)` judges tile n.
// Where that takes loads, each lane judges one of the next 32 tiles. `tiles.may_keep(m, n)` asks
// the hook alone about all of tiles m to n.
template <class Tiles>
struct Walk {
  const Tiles& tiles;
  int unjudged, end;
  unsigned waiting = 0, full = 0;  // a bit for each of the 32 tiles before `unjudged`

  INLINE Walk(const Tiles& tiles, Range range)
      : tiles(tiles), unjudged(range.begin), end(range.end) {}

  // Passes over a stretch that the hook hides, in rounds that grow with the log of its length.
  INLINE int first_kept(int first) const {
    NO_UNROLL for (int run = 4; run > 1 && first < end;) {
      const int tile = first + lane_index() * run;
      const bool may_keep = tile < end && tiles.may_keep(tile, lesser(tile + run, end) - 1);
      const unsigned some = __ballot_sync(kAllLanes, may_keep);
      first += (some ? __ffs(some) - 1 : 32) * run;
      run = some ? run / 32 : run * 4;
    }
    return first;
  }

  INLINE Step next() {
    if constexpr (kMasked || kPaged || hook::kHides) {
      for (; !waiting && unjudged < end; unjudged += 32) {
        const int tile = unjudged + lane_index();
        const Cover cover = tile < end ? tiles.cover(tile) : Cover{false, false};
        waiting = __ballot_sync(kAllLanes, cover.some);
        full = __ballot_sync(kAllLanes, cover.all);
        if constexpr (hook::kHides) {
          if (!waiting && end - unjudged > 4 * 32) unjudged = first_kept(unjudged + 32) - 32;
        }
      }
      if (!waiting) return {-1, false};
      const int bit = __ffs(waiting) - 1;
      waiting &= waiting - 1;
      return {unjudged - 32 + bit, bool(full >> bit & 1)};
    } else {
      const int tile = unjudged++;
      return {tile < end ? tile : -1, tiles.cover(tile).all};
    }
  }
};
