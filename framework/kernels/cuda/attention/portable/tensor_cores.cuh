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

// The same for weights of any magnitude, which float16 cannot hold. Each row's are divided by their
// largest, and its products multiplied by that.
template <int kSlab, int kWidth>
INLINE void weigh_rows_by_any(Output<kSlab>& out, Scores weights,
                              const Tile<Half, kColumns, kWidth>& b, int first_column, int width) {
  Real peaks[kThreadRows];
  UNROLL for (int r = 0; r < kThreadRows; ++r) {
    Real peak = 0x1p-126f;
    UNROLL for (const Real weight : weights.at[r]) peak = fmax(peak, fabs(weight));
    peaks[r] = max_over_lanes<kLanesPerRow>(peak);
    weights.scale_row(r, 1 / peaks[r]);
  }
  constexpr int kStrip = 32;
  UNROLL for (int n = 0; n < kSlab; n += kStrip) {
    if (n >= width) continue;  // also keeps ptxas from starting all the strips at once
    Output<kStrip> strip;
    weigh_rows<kStrip>(strip, weights, b, first_column + n);
    strip.for_each([&](int r, int c) VISIT { out.at[r][n / 4 + c] += strip.at[r][c] * peaks[r]; });
  }
}

}  // namespace tensor_cores
