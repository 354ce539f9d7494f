// The two tile products by multiply-adds in the accumulator type, for any dtype.
#pragma once
#include "tiles.cuh"

namespace plain_cores {

using Reals = Vector<Real, kVector>;

// Where a warp's lanes exchange weights. It lies at the end of shared memory.
using Exchange = Real[kRows][kColumns + 2 * kVector];

template <class T>
INLINE Reals read(const T* address) {
  const Vector<T, kVector> stored = *reinterpret_cast<const Vector<T, kVector>*>(address);
  Reals wide;
  UNROLL for (int n = 0; n < kVector; ++n) wide.at[n] = widen(stored.at[n]);
  return wide;
}

// scores += A B^T
template <class A, class B, int kWidth>
INLINE void dot_rows(Scores& scores, const Tile<A, kRows, kWidth>& a,
                     const Tile<B, kColumns, kWidth>& b) {
  _Pragma("unroll 2") for (int k = 0; k < kWidth; k += kVector) {
    Reals left[kThreadRows];
    UNROLL for (int r = 0; r < kThreadRows; ++r) left[r] = read(&a.at[fragment_row(r)][k]);
    UNROLL for (int c = 0; c < Scores::kThreadColumns; ++c) {
      const Reals right = read(&b.at[Scores::column(c)][k]);
      UNROLL for (int n = 0; n < kVector; ++n) {
        UNROLL for (int r = 0; r < kThreadRows; ++r) scores.at[r][c] += left[r].at[n] * right.at[n];
      }
    }
  }
}

// out += weights B[:, first_column:]
template <int kSlab, class T, int kWidth>
INLINE void weigh_rows(Output<kSlab>& out, const Scores& weights,
                       const Tile<T, kColumns, kWidth>& b, int first_column) {
  auto& exchange = *reinterpret_cast<Exchange*>(shared_memory() + kSharedBytes - sizeof(Exchange));
  __syncwarp();
  Scores::for_each([&](int r, int c) VISIT {
    exchange[fragment_row(r)][Scores::column(c)] = weights.at[r][c];
  });
  __syncwarp();
  NO_UNROLL for (int k = 0; k < kColumns; k += kVector) {
    Reals left[kThreadRows];
    UNROLL for (int r = 0; r < kThreadRows; ++r) left[r] = read(&exchange[fragment_row(r)][k]);
    UNROLL for (int n = 0; n < kVector; ++n) {
      UNROLL for (int c = 0; c < out.kThreadColumns; c += kVector) {
        const Reals right = read(&b.at[k + n][first_column + out.column(c)]);
        UNROLL for (int r = 0; r < kThreadRows; ++r) {
          UNROLL for (int m = 0; m < kVector; ++m) out.at[r][c + m] += left[r].at[n] * right.at[m];
        }
      }
    }
  }
}

}  // namespace plain_cores
