// From a tile's row to its place in memory. Paging lives here.
#pragma once
#include "visibility.cuh"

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

  template <int kRank>
  INLINE Row operator()(const Strided<kRank>& array, int row) const {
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
      found = {array.template at<char>(greater(page, 0ll), size.remainder(key), head), page >= 0};
    }
    return found;
  }
};
