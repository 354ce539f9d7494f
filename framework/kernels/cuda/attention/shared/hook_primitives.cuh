// The names that base/hooks.py promises to a hook's programs.
#pragma once
#include "numbers.cuh"

// Inclusive ranges of query heads, queries and keys.
struct Box {
  int h_lo, h_hi, i_lo, i_hi, j_lo, j_hi;
};

// Whether some pair in a box may be visible, and whether all surely are, with no bias.
struct Cover {
  bool some, all;
};

namespace hook {

template <class T, int kRank>
struct Tensor {
  MEMBERS(Tensor);
};

template <class T>
INLINE Real real(T x) { return Real(x); }
INLINE Real infinity() { return infinite(); }
INLINE Real exp(Real x) { return ::exp(x); }
INLINE Real log(Real x) { return ::log(x); }
INLINE Real log2(Real x) { return ::log2(x); }
INLINE Real sin(Real x) { return ::sin(x); }
INLINE Real cos(Real x) { return ::cos(x); }
INLINE Real sqrt(Real x) { return ::sqrt(x); }
INLINE Real tanh(Real x) { return ::tanh(x); }
INLINE Real floor(Real x) { return ::floor(x); }

INLINE i64 trunc(Real x) {
  constexpr Real kLimit = Real(1ll << 62);
  return x != x ? 0 : i64(clamp(x, -kLimit, kLimit));
}

INLINE i64 plus(i64 a, i64 b) { return i64(u64(a) + u64(b)); }
INLINE i64 minus(i64 a, i64 b) { return i64(u64(a) - u64(b)); }
INLINE i64 times(i64 a, i64 b) { return i64(u64(a) * u64(b)); }

INLINE Real absolute(Real x) { return fabs(x); }
template <class Integer>
INLINE i64 absolute(Integer x) { return x < 0 ? minus(0, x) : x; }

// What mixes an A and a B. Two literals would otherwise leave later arithmetic with 32 bits.
template <class A, class B>
using Common = decltype(A() + B() + i64());

// As in NumPy, a NaN on either side wins.
template <class A, class B>
INLINE Common<A, B> minimum(A a, B b) { return a < b || a != a ? a : b; }
template <class A, class B>
INLINE Common<A, B> maximum(A a, B b) { return a > b || a != a ? a : b; }

template <class A, class B>
INLINE Common<A, B> where(bool condition, A a, B b) { return condition ? a : b; }
INLINE bool both(bool a, bool b) { return a & b; }
INLINE bool either(bool a, bool b) { return a | b; }
INLINE bool negate(bool a) { return !a; }

// Bit by bit, as programs are unrolled over a tile and seldom need it. The compiler's own is a
// call, and a kernel that makes calls loses its `setmaxnreg`.
INLINE i64 wide_floordiv(i64 a, i64 b) {
  if (b == 0) return 0;
  const u64 divisor = b < 0 ? minus(0, b) : b;
  u64 quotient = a < 0 ? minus(0, a) : a, rest = 0;
  NO_UNROLL for (int bit = 0; bit < 64; ++bit) {
    rest = rest << 1 | quotient >> 63, quotient <<= 1;
    if (rest >= divisor) rest -= divisor, ++quotient;
  }
  return (a < 0) == (b < 0) ? quotient : minus(-(rest != 0), quotient);
}

INLINE i64 floordiv(i64 a, i64 b) {
  if (u64(a | b) >> 32 == 0 && b != 0) return unsigned(a) / unsigned(b);
  return wide_floordiv(a, b);
}

INLINE i64 mod(i64 a, i64 b) { return b == 0 ? 0 : minus(a, times(floordiv(a, b), b)); }

template <class T, int kRank, class... Index>
INLINE i64 flat_index(const Tensor<T, kRank>& tensor, Index... indices) {
  i64 flat = 0;
  int axis = 0;
  const i64* sizes = tensor.sizes;
  ((flat = flat * sizes[axis] + clamp<i64>(indices, 0, sizes[axis] - 1), ++axis), ...);
  return flat;
}

template <class T, int kRank, class... Index>
INLINE T at(const Tensor<T, kRank>& tensor, Index... indices) {
  return tensor.data[flat_index(tensor, indices...)];
}

template <class T, int kRank>
INLINE i64 extent(const Tensor<T, kRank>& tensor, int axis) { return tensor.sizes[axis]; }

constexpr int kRunBits = 5, kMostSearched = 128;  // as in kernels/summaries.py

// Over the box's axes from the one that `lo` and `hi` bound, in one `row` of the earlier axes.
template <bool kHighest, int kRank, class... Rest>
INLINE i64 extreme(const Tensor<i64, kRank>& tensor, i64 row, i64 lo, i64 hi, Rest... rest) {
  i64 size = tensor.sizes[kRank - 1 - sizeof...(rest) / 2];
  i64 best = kHighest ? i64(1ull << 63) : i64(~0ull >> 1);
  lo = clamp<i64>(lo, 0, size - 1), hi = clamp<i64>(hi, 0, size - 1);
  [[maybe_unused]] const i64* cells = tensor.data + row * size;
  if constexpr (sizeof...(rest) == 0) {
    i64 rows = 1;
    UNROLL for (int axis = 0; axis < kRank - 1; ++axis) rows *= tensor.sizes[axis];
    NO_UNROLL for (const i64* level = tensor.summary; level && hi - lo >= kMostSearched;) {
      size = ((size - 1) >> kRunBits) + 1, lo >>= kRunBits, hi >>= kRunBits;
      cells = level + (kHighest * rows + row) * size, level += 2 * rows * size;
    }
  }
  NO_UNROLL for (i64 n = lo; n <= hi; ++n) {
    i64 x;
    if constexpr (sizeof...(rest) == 0) {
      x = cells[n];
    } else {
      x = extreme<kHighest>(tensor, row * size + n, rest...);
    }
    best = kHighest ? greater(best, x) : lesser(best, x);
  }
  return best;
}

template <int kRank, class... Corner>
INLINE i64 lowest(const Tensor<i64, kRank>& tensor, Corner... corners) {
  return extreme<false>(tensor, 0, corners...);
}

template <int kRank, class... Corner>
INLINE i64 highest(const Tensor<i64, kRank>& tensor, Corner... corners) {
  return extreme<true>(tensor, 0, corners...);
}

// Over the box's axes from the one that `lo` and `hi` bound, in one `row` of the earlier axes. The
// last `lo` and `hi` are the values that are looked for.
template <bool kAll, int kRank, class... Rest>
INLINE bool holds(const Tensor<i64, kRank>& tensor, i64 row, i64 lo, i64 hi, Rest... rest) {
  const i64 size = tensor.sizes[kRank - 1 - sizeof...(rest) / 2];
  if constexpr (sizeof...(rest) > 0) {
    NO_UNROLL for (i64 n = clamp<i64>(lo, 0, size - 1); n <= clamp<i64>(hi, 0, size - 1); ++n) {
      if (holds<kAll>(tensor, row * size + n, rest...) != kAll) return !kAll;
    }
    return kAll;
  } else if constexpr (kAll) {
    NO_UNROLL for (; holds<false>(tensor, row, lo, lo); ++lo) {
      if (lo >= hi) return true;
    }
    return false;
  } else {
    const i64* cells = tensor.data + row * size;
    bool found = false;
    NO_UNROLL for (i64 n = 0; n < size; ++n) found |= lo <= cells[n] && cells[n] <= hi;
    return found;
  }
}

template <int kRank, class... Corner>
INLINE bool some_among(const Tensor<i64, kRank>& tensor, Corner... corners) {
  return holds<false>(tensor, 0, corners...);
}

template <int kRank, class... Corner>
INLINE bool all_among(const Tensor<i64, kRank>& tensor, Corner... corners) {
  return holds<true>(tensor, 0, corners...);
}

template <int kRank, class... Operand>
INLINE bool among(const Tensor<i64, kRank>& tensor, Operand... operands) {
  const i64 given[] = {operands...};  // the indices, and then the value
  i64 row = 0;
  UNROLL for (int axis = 0; axis < kRank - 1; ++axis) {
    row = row * tensor.sizes[axis] + clamp<i64>(given[axis], 0, tensor.sizes[axis] - 1);
  }
  return holds<false>(tensor, row, given[kRank - 1], given[kRank - 1]);
}

}  // namespace hook
