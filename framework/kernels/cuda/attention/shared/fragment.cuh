// A block's kRows x kWidth matrix in registers. Each warp has kWarpRows whole rows of it.
#pragma once
#include "reserve.cuh"

constexpr bool kFloatTensorCores = kTensorCores && sizeof(Element) > 2;
constexpr int kThreads = 32 * kWarps;
constexpr int kRows = kWarps * kWarpRows;
constexpr int kLanesPerRow = kTensorCores ? 4 : 8;
constexpr int kRowStep = 32 / kLanesPerRow;
constexpr int kThreadRows = kWarpRows / kRowStep;
constexpr int kBands = ceil_div(kWarpRows, 16);  // of 16 rows, the height of one mma

// How many floats or doubles a lane reads from shared memory at once.
constexpr int kVector = 16 / sizeof(Real);

INLINE int fragment_row(int r) {
  return warp_index() * kWarpRows + lane_index() / kLanesPerRow + r * kRowStep;
}

// The lanes of a row take turns, each holding kRun adjacent columns.
template <int kWidth, int kRunLength>
struct Fragment {
  static constexpr int kRun = kRunLength, kThreadColumns = kWidth / kLanesPerRow;

  Real at[kThreadRows][kThreadColumns] = {};

  static INLINE int column(int c) {
    return (c / kRun * kLanesPerRow + lane_index() % kLanesPerRow) * kRun + c % kRun;
  }

  // A bit for each of this lane's columns that lies before `end`.
  static INLINE unsigned columns_before(int end) {
    static_assert(kThreadColumns <= 32);
    const unsigned past = clamp(end - column(0), 0, kWidth), round = kLanesPerRow * kRun;
    return (1ull << (past / round * kRun + lesser<unsigned>(past % round, kRun))) - 1;
  }

  template <class Visit>
  static INLINE void for_each(Visit visit) {
    UNROLL for (int r = 0; r < kThreadRows; ++r) {
      UNROLL for (int c = 0; c < kThreadColumns; ++c) visit(r, c);
    }
  }

  INLINE void scale_row(int r, Real factor) {
    UNROLL for (int c = 0; c < kThreadColumns; ++c) at[r][c] *= factor;
  }

  INLINE void scale(Real factor) {
    UNROLL for (int r = 0; r < kThreadRows; ++r) scale_row(r, factor);
  }
};

using Scores = Fragment<kColumns, kTensorCores ? 2 : 1>;

template <int kWidth>
using Output = Fragment<kWidth, kFloatTensorCores ? 2 * kVector : kTensorCores ? 2 : kVector>;

// Plain cores round an output's sum once for each column, and tensor cores once for each product.
constexpr int kRoundingsPerStep = kTensorCores ? ceil_div(kColumns, 16) : kColumns;
constexpr unsigned kReservePeriod = kMostRoundings / power_of_two_from(kRoundingsPerStep);

template <int kWidth>
using OutputReserve = Reserve<kThreadRows, kWidth / kLanesPerRow, kReservePeriod>;
