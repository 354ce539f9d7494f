// Stands in for framework/kernels/cuda/ptx.cuh, which says what each function does.
#pragma once

struct Half {
  unsigned short bits;
};
struct BFloat16 {
  unsigned short bits;
};
struct Float8 {
  unsigned char bits;
};

using emulator::copy_async;
using emulator::shared_address;
using emulator::shared_memory;
using emulator::wait_for_copies;

inline float half_to_float(Half x) { return emulator::from_half(x.bits); }

inline unsigned pack_pair(float low, float high, Half) {
  return emulator::to_half(low) | unsigned(emulator::to_half(high)) << 16;
}

inline unsigned pack_pair(float low, float high, BFloat16) {
  return emulator::to_bfloat16(low) | unsigned(emulator::to_bfloat16(high)) << 16;
}

inline int afresh(int x) { return x; }

inline float fast_exp2(float x) { return x < -126 ? 0 : __builtin_exp2f(x); }

template <bool kTransposed>
__forceinline__ void load_matrices(unsigned (&m)[4], const void* row) {
  const emulator::Registers loaded = emulator::load_matrices(row, kTransposed);
  m[0] = loaded[0], m[1] = loaded[1], m[2] = loaded[2], m[3] = loaded[3];
}

__forceinline__ bool is_bfloat16(Half) { return false; }
__forceinline__ bool is_bfloat16(BFloat16) { return true; }

template <class Element>
__forceinline__ void mma(float* upper, float* lower, const unsigned (&a)[4], unsigned b0,
                         unsigned b1, Element type) {
  const emulator::Accumulators c = {upper[0], upper[1], lower[0], lower[1]};
  const emulator::Registers left = {a[0], a[1], a[2], a[3]};
  const emulator::Accumulators d = emulator::mma(c, left, b0, b1, is_bfloat16(type));
  upper[0] = d[0], upper[1] = d[1], lower[0] = d[2], lower[1] = d[3];
}

inline float cut_to_tf32(float x) {
  return x != x ? __builtin_nanf("") : __uint_as_float(__float_as_uint(x) >> 13 << 13);
}

// The tensor cores drop the low bits before anything else, even those of a NaN.
inline double as_operand(float x) { return __uint_as_float(__float_as_uint(x) >> 13 << 13); }
inline double as_operand(double x) { return x; }

template <class T>
__forceinline__ void mma(T (&c)[4], const T (&a)[4], const T (&b)[2]) {
  using emulator::Doubles;
  auto pair = [](T x, T y) { return Doubles{as_operand(x), as_operand(y)}; };
  const auto [upper, lower] =
      emulator::mma_k8(Doubles{c[0], c[1]}, Doubles{c[2], c[3]}, pair(a[0], a[1]), pair(a[2], a[3]),
                       pair(b[0], b[1]), sizeof(T) == 4);
  c[0] = upper[0], c[1] = upper[1], c[2] = lower[0], c[3] = lower[1];
}
