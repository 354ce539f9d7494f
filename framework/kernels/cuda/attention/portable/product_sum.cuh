// A lane's part of a sum of 16 x 8 x 8 products, as accurate as its type.
//
// It `take`s four totals, `add`s products, and `give`s the totals back.
#pragma once
#include "numbers.cuh"

template <class T, int kCount>
struct Factor {
  T at[kCount];
};

template <class T>
struct ProductSum;

template <>
struct ProductSum<double> {
  double sums[4];

  INLINE void take(int i, double total) { sums[i] = total; }
  INLINE void give(int i, double& total) const { total = sums[i]; }

  INLINE void add(const Factor<double, 4>& a, const Factor<double, 2>& b, bool = false) {
    mma(sums, a.at, b.at);
  }
};

// x = high + low, where high is a TF32 number. Cutting toward zero cannot overflow.
template <int kCount>
struct Split {
  float high[kCount], low[kCount];

  INLINE explicit Split(const Factor<float, kCount>& x) {
    UNROLL for (int n = 0; n < kCount; ++n) {
      high[n] = cut_to_tf32(x.at[n]), low[n] = x.at[n] - high[n];
    }
  }
};

// a b = a.high b.high + (a.low b.high + a.high b.low), to about 2^-21.
//
// Tensor cores round each sum toward zero, which would bias a long one. So these sums start from
// zero, the small terms keep to themselves, and ordinary adds bring both to the total.
template <>
struct ProductSum<float> {
  float large[4], small[4];

  INLINE void take(int i, float) { large[i] = small[i] = 0; }

  // An infinite factor makes `small` NaN, which `fmax` drops: `large` then has the true result.
  INLINE void give(int i, float& total) const { total += large[i] + fmax(small[i], -3e38f); }

  // With the factors exchanged and `swapped` set, the same terms come in the same order. Backward
  // needs that to get forward's very scores from K Q^T.
  INLINE void add(const Factor<float, 4>& left, const Factor<float, 2>& right,
                  bool swapped = false) {
    const Split a(left);
    const Split b(right);
    if (!swapped) mma(small, a.low, b.high);
    mma(small, a.high, b.low);
    if (swapped) mma(small, a.low, b.high);
    mma(large, a.high, b.high);
  }
};
