// Numbers that belong to the columns of a tile of scores, such as the scales of its keys.
#pragma once
#include "addressing.cuh"
#include "fragment.cuh"

// Each lane loads a few, and the warp's other lanes get them by shuffles.
template <class T>
struct PerColumn {
  static constexpr int kHeld = ceil_div(kColumns, 32);

  T held[kHeld];

  template <class Read>
  INLINE void load(Read read) {
    UNROLL for (int n = 0; n < kHeld; ++n) {
      held[n] = read(lesser(32 * n + lane_index(), kColumns - 1));
    }
  }

  // That of a fragment's column `c`. All lanes ask together.
  INLINE T operator[](int c) const {
    return __shfl_sync(kAllLanes, held[c * kLanesPerRow / 32], Scores::column(c) % 32);
  }
};

// What a stored row is multiplied by. One that does not exist may have any scale, so it gets 0.
INLINE float scale_of(const Strided<3>& scales, const KeyRows& rows, int row) {
  const Row found = rows(scales, row);
  return found.exists ? *reinterpret_cast<const float*>(found.address) : 0;
}

// Scales multiply scores and weights, which are wide enough for them, and never the rows.
template <bool kGiven>
struct ColumnScales {
  PerColumn<float> scales;

  INLINE ColumnScales(const Strided<3>& array, const KeyRows& rows) {
    if constexpr (kGiven) scales.load([&](int row) VISIT { return scale_of(array, rows, row); });
  }

  INLINE void apply(Scores& scores) const {
    if constexpr (kGiven) {
      UNROLL for (int c = 0; c < Scores::kThreadColumns; ++c) {
        const Real scale = scales[c];
        UNROLL for (int r = 0; r < kThreadRows; ++r) scores.at[r][c] *= scale;
      }
    }
  }
};
