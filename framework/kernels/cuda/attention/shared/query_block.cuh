// A block that owns a tile of queries and walks over tiles of keys.
#pragma once
#include "addressing.cuh"
#include "fragment.cuh"
#include "schedule.cuh"

struct QueryBlock {
  Work work;
  Visibility visibility;
  GroupRows rows;
  int first_query, last_query;

  INLINE QueryBlock(const Problem& p, const Schedule& schedule, unsigned item = blockIdx.x)
      : work(p.layout, schedule, item),
        visibility(p, work.b),
        rows(work.query_rows(p.layout, schedule, visibility.sequence.queries, kRows)) {
    const Divisor& group = *rows.group;
    const int count = rows.span.length * group.value;
    first_query = group.quotient(rows.first);
    last_query = group.quotient(lesser(rows.first + kRows, count) - 1);
  }

  INLINE bool is_past_the_end() const { return rows.first < 0; }
  INLINE Query query(int r) const { return rows.query(fragment_row(r)); }
  INLINE bool has(Query query) const { return query.index < rows.span.length; }

  // This block's share of the key tiles in the window.
  INLINE Range key_tiles(int splits) const {
    const Range keys = visibility.keys_seen_by(first_query, last_query);
    if (keys.begin >= keys.end) return {0, 0};
    const int begin = keys.begin / kColumns, end = ceil_div(keys.end, kColumns);
    const int share = ceil_div(end - begin, splits);
    return {begin + work.split * share, lesser(begin + (work.split + 1) * share, end)};
  }

  INLINE Cover cover(int tile) const {
    const int first = tile * kColumns, keys = visibility.sequence.keys.length;
    const int last_head = rows.first_head + rows.group->value - 1;
    const Cover cover = visibility.cover({rows.first_head, last_head, first_query, last_query,
                                          first, lesser(first + kColumns, keys) - 1});
    return {cover.some, cover.all && first + kColumns <= keys};
  }

  INLINE bool may_keep(int first_tile, int last_tile) const {
    const int last_head = rows.first_head + rows.group->value - 1;
    const int end = lesser((last_tile + 1) * kColumns, visibility.sequence.keys.length);
    const int first = first_tile * kColumns;
    const Box box = {rows.first_head, last_head, first_query, last_query, first, end - 1};
    return visibility.kept(box).some;
  }

  INLINE KeyRows key_rows(Step step) const {
    return {&visibility, work.key_head, step.tile * kColumns, step.is_full};
  }

  struct Pairs {
    GroupRows rows;
    int first_key;

    INLINE Query query(int r, int) const { return rows.query(fragment_row(r)); }
    INLINE int key(int, int c) const { return first_key + Scores::column(c); }

    INLINE Range window(const Visibility& visibility, int r) const {
      const int index = query(r, 0).index;
      const Range keys = visibility.keys_seen_by(index, index);
      return {keys.begin - first_key, index < rows.span.length ? keys.end - first_key : 0};
    }
  };

  INLINE Pairs pairs(Step step) const {
    return {{rows.group, rows.span, rows.first_head, afresh(rows.first)}, step.tile * kColumns};
  }
};
