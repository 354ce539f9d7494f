// Keeps a thread's sums accurate at any length.
//
// A running sum loses more of each term as it grows. So every kPeriod steps the sums move to a
// reserve, and the registers keep only what that addition rounded off. A reserve is seldom used, so
// it lies in local memory. It must be a variable of its own, or its neighbours would go there too.
#pragma once
#include "numbers.cuh"

// How many roundings a sum can take in a row, well within the tolerance of its element type.
constexpr unsigned kMostRoundings = kSame<Element, float> ? 256 : 8192;

template <int kRowCount, int kCount, unsigned kPeriod>
class Reserve {
 public:
  using Sums = Real[kRowCount][kCount];

  static INLINE bool is_due(unsigned steps) { return steps % kPeriod == 0; }
  static INLINE bool is_used(unsigned steps) { return steps >= kPeriod; }

  // After each step, counted from 1.
  INLINE void take(Sums& sums, unsigned steps) {
    if (!is_due(steps)) return;
    for_each([&](volatile Real& kept, int r, int c) VISIT {
      const Real before = steps == kPeriod ? 0 : kept, after = before + sums[r][c];
      // Doubles can spare what is rounded off, and cannot spare the registers to find it.
      const bool keeps_rest = kSame<Real, float> && fabs(after) < infinite();
      sums[r][c] = keeps_rest ? sums[r][c] - (after - before) : 0;
      kept = after;
    });
  }

  // After the last step.
  INLINE void give(Sums& sums, unsigned steps) {
    if (!is_used(steps)) return;
    // Storing each sum keeps ptxas from starting all the loads at once, which spills doubles.
    for_each([&](volatile Real& kept, int r, int c) VISIT { kept = sums[r][c] += kept; });
  }

  INLINE void scale_row(int r, Real factor) {
    NO_UNROLL for (int c = 0; c < kCount; ++c) at[r][c] = at[r][c] * factor;
  }

 private:
  template <class Visit>
  INLINE void for_each(Visit visit) {
    const int zero = afresh(0);  // an index that is not known keeps the array out of registers
    UNROLL for (int r = 0; r < kRowCount; ++r) {
      UNROLL for (int c = 0; c < kCount; ++c) visit(at[zero + r][c], r, c);
    }
  }

  volatile Sums at;  // or its loads would be started together, each with a register
};
