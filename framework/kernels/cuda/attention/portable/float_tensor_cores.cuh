// The two tile products on tensor cores, for float32 and float64 at their full accuracy.
//
// An mma may take its terms and its columns in any order, so each lane takes those that it can read
// 16 bytes at a time. With a tile's padding, the eight lanes that read together share no bank.
#pragma once
#include "product_sum.cuh"
#include "tiles.cuh"

namespace float_tensor_cores {

constexpr int kLine = 8 * kVector;  // the elements that span all the banks

template <class T>
INLINE Vector<T, kVector> read(const T& first) {
  return *reinterpret_cast<const Vector<T, kVector>*>(&first);
}

// Two neighbouring terms from each of a band's two rows.
template <class T>
INLINE Factor<T, 4> left_factor(const T* upper, const T* lower) {
  return {{upper[0], lower[0], upper[1], lower[1]}};
}

// The part of a fragment that kCount mmas side by side add to. The columns of the nth one start at
// `first + n * kStep` and lie kGap apart.
template <class T, int kCount, int kStep, int kGap, class Totals>
struct Strip {
  Totals& totals;
  int first;
  ProductSum<T> sums[kBands][kCount];

  INLINE Strip(Totals& totals, int first) : totals(totals), first(first) {
    for_each([](ProductSum<T>& sum, int i, T& total) VISIT { sum.take(i, total); });
  }

  INLINE void finish() {
    for_each([](ProductSum<T>& sum, int i, T& total) VISIT { sum.give(i, total); });
  }

  template <class Visit>
  INLINE void for_each(Visit visit) {
    UNROLL for (int r = 0; r < 2 * kBands; ++r) {
      UNROLL for (int c = 0; c < 2 * kCount; ++c) {
        T& total = totals.at[r][first + c / 2 * kStep + c % 2 * kGap];
        visit(sums[r / 2][c / 2], r % 2 * 2 + c % 2, total);
      }
    }
  }
};

// scores += A B^T. With kSwapped, it rounds as B A^T does without.
template <bool kSwapped, class T, int kWidth>
INLINE void dot_rows(Scores& scores, const Tile<T, kRows, kWidth>& a,
                     const Tile<T, kColumns, kWidth>& b) {
  const int group = lane_index() / 4, member = lane_index() % 4;
  Strip<T, kColumns / 8, 2, 1, Scores> strip(scores, 0);
  _Pragma("unroll 2") for (int chunk = 0; chunk < 2 * kWidth / kLine; ++chunk) {
    const int k = chunk / 2 * kLine + (2 * member + chunk % 2) * kVector;
    Vector<T, kVector> rows[2 * kBands];
    UNROLL for (int r = 0; r < 2 * kBands; ++r) rows[r] = read(a.at[fragment_row(r)][k]);
    UNROLL for (int n = 0; n < kColumns / 8; ++n) {
      const auto column = read(b.at[8 * n + group][k]);
      UNROLL for (int c = 0; c < kVector; c += 2) {
        const Factor<T, 2> right = {{column.at[c], column.at[c + 1]}};
        UNROLL for (int band = 0; band < kBands; ++band) {
          const auto left = left_factor(rows[2 * band].at + c, rows[2 * band + 1].at + c);
          strip.sums[band][n].add(left, right, kSwapped);
        }
      }
    }
  }
  strip.finish();
}

// out += weights B[:, first_column:], whose columns past `width` are padding.
//
// A lane's terms are the keys whose weights it already holds. Each element of a chunk of B goes to
// another mma, which leaves the lane with two neighbouring chunks of `out`.
template <int kSlab, class T, int kWidth>
INLINE void weigh_rows(Output<kSlab>& out, const Scores& weights,
                       const Tile<T, kColumns, kWidth>& b, int first_column, int width) {
  static_assert(kSlab % kLine == 0);
  const int group = lane_index() / 4, member = lane_index() % 4;
  UNROLL for (int line = 0; line < kSlab; line += kLine) {
    // The branch also keeps ptxas from starting all the strips at once, which spills.
    if (line >= width) continue;
    const int column = first_column + line + group * kVector;
    Strip<T, kVector, 1, kVector, Output<kSlab>> strip(out, line / 4);
    UNROLL for (int k = 0; k < kColumns; k += 8) {
      const auto even = read(b.at[k + 2 * member][column]);
      const auto odd = read(b.at[k + 2 * member + 1][column]);
      UNROLL for (int n = 0; n < kVector; ++n) {
        const Factor<T, 2> right = {{even.at[n], odd.at[n]}};
        UNROLL for (int band = 0; band < kBands; ++band) {
          const T *upper = weights.at[2 * band], *lower = weights.at[2 * band + 1];
          strip.sums[band][n].add(left_factor(upper + k / 4, lower + k / 4), right);
        }
      }
    }
    strip.finish();
  }
}

}  // namespace float_tensor_cores
