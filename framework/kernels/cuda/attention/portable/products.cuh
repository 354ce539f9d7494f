// Products of rows from global memory, on whichever cores the kernel is built for.
//
// Usually a tile holds whole rows, and is fetched one product ahead of its use. Rows that are too
// wide for that are streamed: each product loads them itself, a tile's width at a time.
#pragma once
#include "float_tensor_cores.cuh"
#include "plain_cores.cuh"
#include "tensor_cores.cuh"

template <class Shared>
INLINE Shared& tiles_as() {
  constexpr int kExchangeBytes = kTensorCores ? 0 : sizeof(plain_cores::Exchange);
  static_assert(sizeof(Shared) + kExchangeBytes <= kSharedBytes);
  return shared_as<Shared>();
}

template <class A, class B>
INLINE void add_dots(Scores& scores, const A& a, const B& b) {
  if constexpr (kFloatTensorCores) {
    float_tensor_cores::dot_rows<kSame<decltype(a.rows), KeyRows>>(scores, a.tile, b.tile);
  } else if constexpr (kTensorCores) {
    tensor_cores::dot_rows(scores, a.tile, b.tile);
  } else {
    plain_cores::dot_rows(scores, a.tile, b.tile);
  }
}

template <class TileType, class Rows>
struct Operand {
  TileType& tile;
  const Matrix& matrix;
  Rows rows;

  INLINE Operand(TileType& tile, const Matrix& matrix, Rows rows)
      : tile(tile), matrix(matrix), rows(rows) {}

  INLINE void start_load(int first_column) const { tile.start_load(matrix, rows, first_column); }

  // Every warp must be done with the tile, and `await` must come once before its next use. For rows
  // that are stored as `Element`, any `await_loads` will do.
  INLINE void fetch(Rows next, int first_column = 0) {
    rows = next;
    if constexpr (!kStreamed) start_load(first_column);
  }

  INLINE void await() const { kStreamed ? await_loads() : await_loads(*this); }
};

// A B^T
template <class A, class B>
INLINE Scores dot_rows(const A& a, const B& b) {
  Scores scores;
  if constexpr (kStreamed) {
    NO_UNROLL for (int column = 0; column < a.matrix.width; column += a.tile.kWidth) {
      __syncthreads();
      a.start_load(column), b.start_load(column);
      await_loads(a, b);
      add_dots(scores, a, b);
    }
  } else {
    add_dots(scores, a, b);
  }
  return scores;
}

// out += weights B, for one slab of B's columns.
template <int kSlab, class B>
INLINE void add_weighted_rows(Output<kSlab>& out, const Scores& weights, const B& b, int slab) {
  if constexpr (kStreamed) {
    __syncthreads();
    b.start_load(slab * kSlab);
    await_loads(b);
  }
  const int first_column = kSlab == b.tile.kWidth ? 0 : slab * kSlab;
  [[maybe_unused]] const int width = b.matrix.width - slab * kSlab;
  if constexpr (kFloatTensorCores) {
    float_tensor_cores::weigh_rows<kSlab>(out, weights, b.tile, first_column, width);
  } else if constexpr (kTensorCores && kValueScales && kSame<Element, Half>) {
    tensor_cores::weigh_rows_by_any<kSlab>(out, weights, b.tile, first_column, width);
  } else if constexpr (kTensorCores) {
    tensor_cores::weigh_rows<kSlab>(out, weights, b.tile, first_column);
  } else {
    plain_cores::weigh_rows<kSlab>(out, weights, b.tile, first_column);
  }
}
