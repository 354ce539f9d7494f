// The two tile products on tensor cores, for half types.
#pragma once
#include "tiles.cuh"

namespace tensor_cores {

// scores += A B^T
template <class T, int kWidth>
INLINE void dot_rows(Scores& scores, const Tile<T, kRows, kWidth>& a,
                     const Tile<T, kColumns, kWidth>& b) {
  const int lane = lane_index(), a_row = warp_index() * kWarpRows + lane % 16;
  UNROLL for (int k = 0; k < kWidth; k += 16) {
    unsigned left[kBands][4];
    UNROLL for (int band = 0; band < kBands; ++band) {
      load_matrices<false>(left[band], &a.at[a_row + 16 * band][k + lane / 16 * 8]);
    }
    UNROLL for (int n = 0; n < kColumns; n += 16) {
      unsigned right[4];
      load_matrices<false>(right, &b.at[n + lane / 16 * 8 + lane % 8][k + lane / 8 % 2 * 8]);
      UNROLL for (int band = 0; band < kBands; ++band) {
        Real *upper = &scores.at[2 * band][n / 4], *lower = &scores.at[2 * band + 1][n / 4];
        mma(upper, lower, left[band], right[0], right[1], T{});
        mma(upper + 2, lower + 2, left[band], right[2], right[3], T{});
      }
    }
  }
}

// out += weights B[:, first_column:]. A product's result is laid out as the next one's left
// operand must be, so the weights never leave their registers.
template <int kSlab, class T, int kWidth>
INLINE void weigh_rows(Output<kSlab>& out, const Scores& weights,
                       const Tile<T, kColumns, kWidth>& b, int first_column) {
  const int lane = lane_index();
  UNROLL for (int k = 0; k < kColumns; k += 16) {
    unsigned left[kBands][4];
    UNROLL for (int band = 0; band < kBands; ++band) {
      UNROLL for (int n = 0; n < 4; ++n) {
        const Real* pair = &weights.at[2 * band + n % 2][k / 4 + n / 2 * 2];
        left[band][n] = pack_pair(pair[0], pair[1], T{});
      }
    }
    UNROLL for (int n = 0; n < kSlab; n += 16) {
      unsigned right[4];
      load_matrices<true>(right, &b.at[k + lane % 16][first_column + n + lane / 16 * 8]);
      UNROLL for (int band = 0; band < kBands; ++band) {
        Real *upper = &out.at[2 * band][n / 4], *lower = &out.at[2 * band + 1][n / 4];
        mma(upper, lower, left[band], right[0], right[1], T{});
        mma(upper + 2, lower + 2, left[band], right[2], right[3], T{});
      }
    }
  }
}

}  // namespace tensor_cores
