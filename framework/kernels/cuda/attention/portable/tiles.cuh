// Tiles in shared memory, and their way in from and out to global memory.
#pragma once
#include "addressing.cuh"
#include "fragment.cuh"
#include "storage.cuh"

// One chunk of padding puts the same column of eight successive rows in different banks.
template <class T, int kHeight, int kTileWidth>
struct alignas(16) Tile {
  static constexpr int kWidth = kTileWidth, kChunk = 16 / sizeof(T);

  T at[kHeight][kWidth + kChunk];

  // Shares out the tile in runs that are 16 bytes of `Stored`. Calls `visit(r, left, step)` for each
  // row in which this thread has the runs at columns `left`, `left + step` and so on.
  template <class Stored, class Visit>
  static INLINE void for_each_row(Visit visit) {
    constexpr int kRun = 16 / sizeof(Stored), kRuns = kWidth / kRun;
    constexpr int kSpanningBanks = greater(8 * kChunk / kRun, 2);
    constexpr int kAcross = lesser(kRuns % 8 == 0 ? 8 : kRuns % 4 == 0 ? 4 : 2, kSpanningBanks);
    constexpr int kDown = kThreads / kAcross;
    const unsigned thread = afresh(threadIdx.x);
    UNROLL for (int top = 0; top < kHeight; top += kDown) {
      const int r = top + thread / kAcross;
      if (kHeight % kDown != 0 && r >= kHeight) break;
      visit(r, thread % kAcross * kRun, kAcross * kRun);
    }
  }

  // Pairs each part of the tile with its place in `matrix`, from `first_column` on, and calls
  // `move_chunk` or `move_element` with (shared address, global address, whether that exists).
  template <class Stored = T, class Rows, class MoveChunk, class MoveElement>
  INLINE void pair_with(const Matrix& matrix, const Rows& rows, int first_column,
                        MoveChunk move_chunk, MoveElement move_element) {
    const int width = matrix.width - first_column;
    if (matrix.in_chunks) {
      for_each_row<Stored>([&](int r, int left, int step) VISIT {
        const Row row = rows(matrix.array, r);
        Stored* global = reinterpret_cast<Stored*>(row.address) + first_column + left;
        UNROLL for (int c = 0; c < kWidth; c += step) {
          move_chunk(&at[r][left + c], global + c, row.exists && left + c < width);
        }
      });
      return;
    }
    const unsigned thread = afresh(threadIdx.x);
    NO_UNROLL for (int r = thread / 32; r < kHeight; r += kWarps) {
      const Row row = rows(matrix.array, r);
      NO_UNROLL for (int c = thread % 32; c < kWidth; c += 32) {
        char* global = row.address + (first_column + c) * matrix.array.strides[3];
        move_element(&at[r][c], reinterpret_cast<Stored*>(global), row.exists && c < width);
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

  INLINE void unpack(const Matrix&) {}
};

// Keys or values whose type is narrower than `Element`, and ends here. Each chunk is copied to the
// start of the run that it will fill, and the thread that copied it then widens it in place.
template <class Stored, int kHeight, int kTileWidth>
struct WideningTile : Tile<Element, kHeight, kTileWidth> {
  template <class Rows>
  INLINE void start_load(const Matrix& matrix, const Rows& rows, int first_column) {
    this->template pair_with<Stored>(
        matrix, rows, first_column,
        [](Element* to, const Stored* from, bool exists) { copy_async(to, from, exists); },
        [](Element* to, const Stored* from, bool exists) {
          *to = narrow<Element>(exists ? widen(*from) : 0);
        });
  }

  INLINE void unpack(const Matrix& matrix) {
    if (!matrix.in_chunks) return;
    this->template for_each_row<Stored>([&](int r, int left, int step) VISIT {
      UNROLL for (int c = 0; c < kTileWidth; c += step) widen_run(&this->at[r][left + c]);
    });
  }

 private:
  template <class T>
  using Pairs = Vector<Vector<T, 2>, 8 / sizeof(T)>;  // a chunk

  static INLINE void widen_run(void* run) {
    constexpr int kPairs = 8 / sizeof(Element);
    const auto stored = bit_cast<Pairs<Stored>>(*static_cast<const uint4*>(run));
    UNROLL for (int chunk = 0; chunk < int(sizeof(Element) / sizeof(Stored)); ++chunk) {
      Pairs<Element> wide;
      UNROLL for (int n = 0; n < kPairs; ++n) {
        wide.at[n] = converted<Element>(stored.at[chunk * kPairs + n]);
      }
      static_cast<uint4*>(run)[chunk] = bit_cast<uint4>(wide);
    }
  }
};

// One half type does not hold the other, so such rows stay as they are, for plain cores.
template <class Stored, int kHeight, int kWidth>
using CacheTile = Either<sizeof(Stored) == sizeof(Element), Tile<Stored, kHeight, kWidth>,
                         WideningTile<Stored, kHeight, kWidth>>;

// Of the operands that are arriving, those that may have to be unpacked must be named.
template <class... Operands>
INLINE void await_loads(const Operands&... arriving) {
  wait_for_copies();
  (arriving.tile.unpack(arriving.matrix), ...);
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
