// A block that owns a tile of keys and walks over tiles of queries, of each head in the group.
#pragma once
#include "addressing.cuh"
#include "fragment.cuh"
#include "schedule.cuh"

struct KeyBlock {
  Work work;
  Visibility visibility;
  int first_key, last_key;

  // Under a causal mask the first tile is seen by the most queries, so it gets rank 0.
  INLINE KeyBlock(const Problem& p, const Schedule& schedule, unsigned item = blockIdx.x)
      : work(p.layout, schedule, item), visibility(p, work.b), first_key(work.rank * kRows) {
    last_key = lesser(first_key + kRows, visibility.sequence.keys.length) - 1;
  }

  INLINE bool is_past_the_end() const { return last_key < first_key; }
  INLINE const Divisor& group() const { return visibility.p.layout.group; }
  INLINE KeyRows rows_to_read() const { return {&visibility, work.key_head, first_key, false}; }
  INLINE HeadRows rows_to_write() const {
    return {visibility.sequence.keys, work.key_head, first_key};
  }

  // Numbered with the head varying fastest.
  INLINE Range query_tiles() const {
    const Range queries = visibility.queries_seeing(first_key, last_key);
    if (queries.begin >= queries.end) return {0, 0};
    const int heads = group().value;
    return {queries.begin / kColumns * heads, ceil_div(queries.end, kColumns) * heads};
  }

  INLINE HeadRows query_rows(int tile) const {
    const int head = work.key_head * group().value + group().remainder(tile);
    return {visibility.sequence.queries, head, group().quotient(tile) * kColumns};
  }

  INLINE Cover cover(int tile) const {
    const HeadRows rows = query_rows(tile);
    const int end = rows.first + kColumns;
    const Cover cover = visibility.cover(
        {rows.head, rows.head, rows.first, lesser(end, rows.span.length) - 1, first_key, last_key});
    return {cover.some, cover.all && end <= rows.span.length};
  }

  INLINE bool may_keep(int first_tile, int last_tile) const {
    const int head = work.key_head * group().value, first = query_rows(first_tile).first;
    const HeadRows last = query_rows(last_tile);
    const int end = lesser(last.first + kColumns, last.span.length);
    const Box box = {head, head + group().value - 1, first, end - 1, first_key, last_key};
    return visibility.kept(box).some;
  }

  struct Pairs {
    int head, first_query, first_key;

    INLINE Query query(int, int c) const { return {head, first_query + Scores::column(c)}; }
    INLINE int key(int r, int) const { return first_key + fragment_row(r); }

    INLINE Range window(const Visibility& visibility, int r) const {
      const Range queries = visibility.queries_seeing(key(r, 0), key(r, 0));
      const bool exists = key(r, 0) < visibility.sequence.keys.length;
      return {queries.begin - first_query, exists ? queries.end - first_query : 0};
    }
  };

  INLINE Pairs pairs(Step step) const {
    const HeadRows rows = query_rows(step.tile);
    return {rows.head, afresh(rows.first), afresh(first_key)};
  }
};
