// The types that a cache may be stored in, besides the floats: int8, float8_e4m3fn, and Paddle's
// uint8, which holds 128 more than its value.
#pragma once
#include "numbers.cuh"

// By way of a float's low bits, as the converting instruction is slow.
INLINE float widen(signed char x) {
  return __uint_as_float(0x4b000080u ^ static_cast<unsigned char>(x)) - (0x1p23f + 128);
}
INLINE float widen(unsigned char x) { return __uint_as_float(0x4b000000u | x) - (0x1p23f + 128); }

INLINE float widen(Float8 x) {
  const unsigned sign = x.bits & 0x80u, magnitude = x.bits & 0x7fu;
  const float value = __uint_as_float(sign << 24 | magnitude << 20) * 0x1p120f;
  return magnitude == 0x7f ? not_a_number() : value;
}

// Two neighbouring elements as a type that holds them exactly.
template <class T, class Stored>
INLINE Vector<T, 2> converted(Vector<Stored, 2> pair) {
  float low = widen(pair.at[0]), high = widen(pair.at[1]);
#if __CUDA_ARCH__ >= 890
  if constexpr (kSame<Stored, Float8>) {
    const unsigned both = float8_pair_to_halves(bit_cast<unsigned short>(pair));
    const auto halves = bit_cast<Vector<Half, 2>>(both);
    low = widen(halves.at[0]), high = widen(halves.at[1]);
  }
#endif
  if constexpr (sizeof(T) == 2) {
    return bit_cast<Vector<T, 2>>(pack_pair(low, high, T{}));
  } else {
    return {low, high};
  }
}

// What overflows becomes NaN, as the type has no infinity.
INLINE Float8 to_float8(float x) {
  const unsigned sign = __float_as_uint(x) >> 24 & 0x80, bits = __float_as_uint(fabs(x));
  const unsigned normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);
  const unsigned magnitude = fabs(x) < 0x1p-6f ? unsigned(rint(fabs(x) * 512)) : normal;
  return {static_cast<unsigned char>(sign | lesser(magnitude, 0x7fu))};
}

// Rounding this again, to fewer bits, gives what one rounding of `x` would.
INLINE float rounded_to_odd(double x) {
  const float near = float(x);
  if (near == x || x != x) return near;
  return __uint_as_float((__float_as_uint(near) - (fabs(near) > fabs(x))) | 1);
}
INLINE float rounded_to_odd(float x) { return x; }

// To nearest even. An integer must have room for `x`, and takes NaN as 0.
template <class Stored, class Wide>
INLINE Stored rounded_once(Wide x) {
  if constexpr (kSame<Stored, signed char>) {
    return x == x ? int(rint(x)) : 0;
  } else if constexpr (kSame<Stored, Float8>) {
    return to_float8(rounded_to_odd(x));
  } else if constexpr (sizeof(Stored) == 2) {
    return narrow<Stored>(rounded_to_odd(x));
  } else {
    return x;
  }
}
