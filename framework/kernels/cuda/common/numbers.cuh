// Scalar types, conversions and warp reductions, with no toolkit header.
#pragma once
#include "ptx.cuh"

#define INLINE __device__ __forceinline__
#define VISIT __attribute__((always_inline))  // for a lambda that touches registers
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

using i64 = long long;
using u64 = unsigned long long;

constexpr unsigned kAllLanes = 0xffffffffu;

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

template <bool kFirst, class First, class Second>
struct Choice {
  using Type = First;
};
template <class First, class Second>
struct Choice<false, First, Second> {
  using Type = Second;
};
template <bool kFirst, class First, class Second>
using Either = typename Choice<kFirst, First, Second>::Type;

template <class To, class From>
INLINE To bit_cast(From x) {
  static_assert(sizeof(To) == sizeof(From));
  To same;
  memcpy(&same, &x, sizeof(To));
  return same;
}

// N elements that move as one access.
template <class T, int N>
struct alignas(sizeof(T) * N) Vector {
  T at[N];
};

template <class T>
INLINE constexpr T lesser(T a, T b) { return b < a ? b : a; }
template <class T>
INLINE constexpr T greater(T a, T b) { return a < b ? b : a; }
template <class T>
INLINE constexpr T clamp(T x, T low, T high) { return lesser(greater(x, low), high); }
INLINE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
INLINE constexpr int power_of_two_from(int n) {
  return n > 1 ? 2 * power_of_two_from(ceil_div(n, 2)) : 1;
}

INLINE float infinite() { return __uint_as_float(0x7f800000u); }
INLINE float not_a_number() { return __uint_as_float(0x7fc00000u); }

// An element in its accumulator type.
INLINE float widen(Half x) { return half_to_float(x); }
INLINE float widen(BFloat16 x) { return __uint_as_float(unsigned(x.bits) << 16); }
INLINE float widen(float x) { return x; }
INLINE double widen(double x) { return x; }

template <class T, class Wide>
INLINE T narrow(Wide x) {
  if constexpr (sizeof(T) == 2) {
    return T{static_cast<unsigned short>(pack_pair(float(x), 0.0f, T{}))};
  } else {
    return T(x);
  }
}

// Never fused with a neighbouring operation, so that two kernels round alike.
INLINE float rounded_product(float a, float b) { return __fmul_rn(a, b); }
INLINE double rounded_product(double a, double b) { return __dmul_rn(a, b); }
INLINE float rounded_sum(float a, float b) { return __fadd_rn(a, b); }
INLINE double rounded_sum(double a, double b) { return __dadd_rn(a, b); }

// Correctly rounded, which `/` on floats is not in these kernels.
INLINE float rounded_quotient(float a, float b) { return __fdiv_rn(a, b); }
INLINE double rounded_quotient(double a, double b) { return a / b; }

// e^(x unit), for a positive unit.
INLINE float exponential(float x, float unit = 1) { return fast_exp2(x * (unit * 1.44269504f)); }
INLINE double exponential(double x, double unit = 1) { return exp(x * unit); }

INLINE int lane_index() { return threadIdx.x % 32; }
INLINE int warp_index() { return threadIdx.x / 32; }

// Reductions over each aligned run of kLanes lanes, all of which get the same bits.
template <int kLanes = 32, class T>
INLINE T sum_over_lanes(T x) {
  UNROLL for (int step = 1; step < kLanes; step *= 2) x += __shfl_xor_sync(kAllLanes, x, step);
  return x;
}

template <int kLanes = 32, class T>
INLINE T max_over_lanes(T x) {
  UNROLL for (int step = 1; step < kLanes; step *= 2) {
    x = fmax(x, __shfl_xor_sync(kAllLanes, x, step));
  }
  return x;
}

INLINE unsigned or_over_lanes(unsigned x) {
  UNROLL for (int step = 1; step < 32; step *= 2) x |= __shfl_xor_sync(kAllLanes, x, step);
  return x;
}
