// A Problem as the attention kernels receive it. params.py writes these, member by member.
#pragma once
#include "arrays.cuh"

// A [batch or page, row, head, feature] tensor.
struct Matrix {
  Strided<4> array;
  alignas(8) int width;
  alignas(8) bool in_chunks;  // rows consist of aligned 16-byte chunks
};

// Where the queries, or the keys, of each sequence lie.
struct Side {
  Indices<1> lengths, starts;
  alignas(8) int longest;
  i64 stored;  // the rows that the tensor, or a row of the block table, has room for
};

struct Layout {
  Side queries, keys;
  alignas(8) int batch;
  alignas(8) int key_heads;
  Divisor group;  // query heads per key head
};

struct Window {
  Indices<1> offsets;
  i64 offset;  // when there are no `offsets`
  alignas(8) bool aligns_ends;  // the offset is the key length minus the query length
  i64 left, right;
};

struct MaskTensor {
  Strided<4> values;  // [batch, head, query, key]
  Strided<4> cells;  // see mask.cuh
  alignas(8) bool pads_keys;
};

struct Paging {
  Strided<2> table;
  Divisor page_size;
  i64 pages;
};

// What forward leaves for each query. `state` and `lse` have their axes in `out`'s order.
struct Results {
  Matrix out;
  Strided<4> state, lse;
  Floats<1> sinks;
};

// Unnormalised results over part of the keys, as [split * batch + sequence, row, head, ...].
struct Partials {
  Matrix out;
  Strided<3> state;
};

struct Schedule {
  alignas(8) unsigned tiles;  // per sequence and key head
  alignas(8) unsigned slabs;  // that the output's columns are cut into
  alignas(8) unsigned splits;  // that the keys are cut into
  alignas(8) unsigned section;  // how many key heads' data fit in the L2 cache
};
