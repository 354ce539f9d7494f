// Tiles in shared memory, and their way in from and out to global memory.
#pragma once
#include "addressing.cuh"
#include "fragment.cuh"

// One chunk of padding puts the same column of eight successive rows in different banks.
template <class T, int kHeight, int kTileWidth>
struct alignas(16) Tile {
  static constexpr int kWidth = kTileWidth, kChunk = 16 / sizeof(T);

  T at[kHeight][kWidth + kChunk];

  // Pairs each part of the tile with its place in `matrix`, from `first_column` on, and calls
  // `move_chunk` or `move_element` with (shared address, global address, whether that exists).
  template <class Rows, class MoveChunk, class MoveElement>
  INLINE void pair_with(const Matrix& matrix, const Rows& rows, int first_column,
                        MoveChunk move_chunk, MoveElement move_element) {
    const int width = matrix.width - first_column;
    const unsigned thread = afresh(threadIdx.x);
    if (matrix.in_chunks) {
      constexpr int kChunks = kWidth / kChunk;
      constexpr int kAcross = kChunks % 8 == 0 ? 8 : kChunks % 4 == 0 ? 4 : 2;
      constexpr int kDown = kThreads / kAcross;
      const int left = thread % kAcross * kChunk;
      UNROLL for (int top = 0; top < kHeight; top += kDown) {
        const int r = top + thread / kAcross;
        if (kHeight % kDown != 0 && r >= kHeight) break;
        const Row row = rows(matrix.array, r);
        T* global = reinterpret_cast<T*>(row.address) + first_column + left;
        UNROLL for (int c = 0; c < kWidth; c += kAcross * kChunk) {
          move_chunk(&at[r][left + c], global + c, row.exists && left + c < width);
        }
      }
      return;
    }
    NO_UNROLL for (int r = thread / 32; r < kHeight; r += kWarps) {
      const Row row = rows(matrix.array, r);
      NO_UNROLL for (int c = thread % 32; c < kWidth; c += 32) {
        char* global = row.address + (first_column + c) * matrix.array.strides[3];
        move_element(&at[r][c], reinterpret_cast<T*>(global), row.exists && c < width);
      }
    }
  }

  // The tile may be read after the next `await_loads`.
  template <class Rows>
  INLINE void start_load(const Matrix& matrix, const Rows& rows, int first_column) {
    pair_with(
        matrix, rows, first_column,
        [](T* to, const T* from, bool exists) { copy_async(to, from, exists); },
        [](T* to, const T* from, bool exists) { *to = exists ? *from : T{}; });
  }
};

INLINE void await_loads() {
  wait_for_copies();
  __syncthreads();
}

template <class Shared>
INLINE Shared& shared_as() {
  static_assert(sizeof(Shared) <= kSharedBytes, "tiling.py must ask for more shared memory");
  return *reinterpret_cast<Shared*>(shared_memory());
}

// Writes a fragment as whole rows, by way of shared memory, whose tiles are lost.
template <class T, int kWidth, class Rows>
INLINE void store(const Output<kWidth>& fragment, const Matrix& matrix, const Rows& rows,
                  int slab) {
  auto& tile = shared_as<Tile<T, kRows, kWidth>>();
  await_loads();
  UNROLL for (int r = 0; r < kThreadRows; ++r) {
    UNROLL for (int c = 0; c < fragment.kThreadColumns; c += 2) {
      void* pair = &tile.at[fragment_row(r)][fragment.column(c)];
      const Real low = fragment.at[r][c], high = fragment.at[r][c + 1];
      if constexpr (sizeof(T) == 2) {
        *static_cast<unsigned*>(pair) = pack_pair(low, high, T{});
      } else {
        *static_cast<Vector<T, 2>*>(pair) = {low, high};
      }
    }
  }
  __syncthreads();
  tile.pair_with(
      matrix, rows, slab * kWidth,
      [](const T* from, T* to, bool exists) {
        if (exists) *reinterpret_cast<uint4*>(to) = *reinterpret_cast<const uint4*>(from);
      },
      [](const T* from, T* to, bool exists) {
        if (exists) *to = *from;
      });
}
