// Which rows belong to a sequence, with every index from the device checked.
#pragma once
#include "params.cuh"

struct Span {
  int entry;  // along the tensor's first axis
  i64 first;
  int length;
  bool is_bad;

  INLINE Span(const Side& side, int b) {
    const i64 rows = side.lengths.given() ? side.lengths(b) : side.longest;
    entry = side.starts.given() ? 0 : b;
    first = side.starts.given() ? side.starts(b) : 0;
    is_bad = rows < 0 || rows > side.longest || first < 0 || first > side.stored - rows;
    length = is_bad ? 0 : int(rows);
  }
};

struct Query {
  int head, index;
};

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

  INLINE Row operator()(const Strided<4>& array, Query q) const {
    return {array.at<char>(span.entry, span.first + q.index, q.head), q.index < span.length};
  }

  INLINE Row operator()(const Strided<4>& array, int row) const {
    return (*this)(array, query(row));
  }
};

struct Sequence {
  int b;
  Span queries, keys;

  INLINE Sequence(const Layout& layout, int b)
      : b(b), queries(layout.queries, b), keys(layout.keys, b) {}

  INLINE bool is_bad() const { return queries.is_bad || keys.is_bad; }

  template <class T, int kRank>
  INLINE T* row_of(const Strided<kRank>& array, Query query) const {
    return array.template at<T>(queries.entry, queries.first + query.index, query.head);
  }
};

// The whole block writes NaN to every row that bad sequence `b` could have had, in some heads.
template <class T>
INLINE void spoil(const Strided<4>& array, int width, const Side& side, int b, int batch,
                  int first_head, int heads) {
  if (!array.data) return;
  i64 entry = b, begin = 0, end = side.longest;
  if (side.starts.given()) {
    entry = 0;
    begin = clamp<i64>(side.starts(b), 0, side.stored);
    end = b + 1 < batch ? clamp<i64>(side.starts(b + 1), 0, side.stored) : side.stored;
  }
  NO_UNROLL for (i64 row = begin + threadIdx.x; row < end; row += blockDim.x) {
    NO_UNROLL for (int head = first_head; head < first_head + heads; ++head) {
      NO_UNROLL for (int feature = 0; feature < width; ++feature) {
        *array.at<T>(entry, row, head, feature) = narrow<T>(not_a_number());
      }
    }
  }
}
