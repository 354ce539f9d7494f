// From a tile's row to its place in memory. Paging and head grouping live here.
#pragma once
#include "visibility.cuh"

// A row that does not exist is loaded as zeros, and never stored.
struct Row {
  char* address;
  bool exists;
};

// The queries of all the heads that share a key head, with the head varying fastest.
struct GroupRows {
  const Divisor* group;
  Span span;
  int first_head, first;

  INLINE Query query(int row) const {
    return {first_head + group->remainder(first + row), group->quotient(first + row)};
  }

  INLINE Row operator()(const Strided<4>& array, int row) const {
    const Query q = query(row);
    return {array.at<char>(span.entry, span.first + q.index, q.head), q.index < span.length};
  }
};

// Consecutive rows of one head.
struct HeadRows {
  Span span;
  int head, first;

  template <int kRank>
  INLINE Row operator()(const Strided<kRank>& array, int row) const {
    char* top = array.template at<char>(span.entry, span.first + first, head);
    return {top + widen_index(row) * array.strides[1], first + row < span.length};
  }
};

// Keys or values to be read. Those that may hold anything, NaN included, do not exist.
struct KeyRows {
  const Visibility* visibility;
  int head, first;
  bool is_full;

  INLINE Row operator()(const Strided<4>& array, int row) const {
    const Problem& p = visibility->p;
    const int key = first + row;
    Row found = HeadRows{visibility->sequence.keys, head, first}(array, row);
    if constexpr (kMasked) {
      if (!is_full && p.mask.pads_keys && found.exists) {
        found.exists = visibility->bias({0, 0}, key) != -infinite();
      }
    }
    if constexpr (kPaged) {
      const Divisor& size = p.paging.page_size;
      const i64 page = found.exists ? visibility->page(size.quotient(key)) : -1;
      found = {array.at<char>(greater(page, 0ll), size.remainder(key), head), page >= 0};
    }
    return found;
  }
};
