// The part of CUDA C++ that NVRTC supplies to every kernel, for g++. It includes no standard
// header, since those would take longer to build than the kernels do.
#pragma once
#include "machine.h"

#define __global__
#define __device__
#define __host__
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ inline __attribute__((always_inline))
#define __noinline__ __attribute__((noinline))
#define __align__(bytes) __attribute__((aligned(bytes)))

#define threadIdx emulator::place(emulator::Place::kThread)
#define blockIdx emulator::place(emulator::Place::kBlock)
#define blockDim emulator::place(emulator::Place::kBlockSize)
#define gridDim emulator::place(emulator::Place::kGridSize)

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(16) float4 {
  float x, y, z, w;
};

#define UNARY(name)                                                 \
  inline float name(float x) { return __builtin_##name##f(x); }     \
  inline float name##f(float x) { return __builtin_##name##f(x); }  \
  inline double name(double x) { return __builtin_##name(x); }
#define BINARY(name)                                                               \
  inline float name(float x, float y) { return __builtin_##name##f(x, y); }        \
  inline float name##f(float x, float y) { return __builtin_##name##f(x, y); }     \
  inline double name(double x, double y) { return __builtin_##name(x, y); }
UNARY(exp) UNARY(log) UNARY(sqrt) UNARY(tanh) UNARY(erf) UNARY(floor) UNARY(rint) UNARY(fabs)
UNARY(log2) UNARY(sin) UNARY(cos)
BINARY(fmax) BINARY(fmin) BINARY(pow)
#undef UNARY
#undef BINARY

inline float rsqrt(float x) { return 1 / sqrt(x); }
inline float rsqrtf(float x) { return 1 / sqrt(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline double cospi(double x) { return __builtin_cos(x * 3.141592653589793); }
inline double sinpi(double x) { return __builtin_sin(x * 3.141592653589793); }
inline double ldexp(double x, int exponent) { return __builtin_ldexp(x, exponent); }
inline int ilogb(double x) { return __builtin_ilogb(x); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline double __dmul_rn(double a, double b) { return a * b; }
inline double __dadd_rn(double a, double b) { return a + b; }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
#define memcpy __builtin_memcpy
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }

inline void __syncthreads() { emulator::sync_block(); }
inline void __syncwarp(unsigned lanes = ~0u) { emulator::sync_warp(lanes); }
inline unsigned __ballot_sync(unsigned lanes, bool vote) { return emulator::ballot(lanes, vote); }
inline bool __any_sync(unsigned lanes, bool vote) { return emulator::ballot(lanes, vote) != 0; }
inline bool __all_sync(unsigned lanes, bool vote) { return emulator::ballot(lanes, !vote) == 0; }

template <class T>
T __shfl_sync(unsigned lanes, T x, int source) {
  if constexpr (sizeof(T) == 8) {
    const auto bits = __builtin_bit_cast(unsigned long long, x);
    return __builtin_bit_cast(T, emulator::shuffle(lanes, bits, source & 31));
  } else {
    const auto bits = __builtin_bit_cast(unsigned, x);
    return __builtin_bit_cast(T, unsigned(emulator::shuffle(lanes, bits, source & 31)));
  }
}

template <class T>
T __shfl_xor_sync(unsigned lanes, T x, int flipped) {
  return __shfl_sync(lanes, x, threadIdx.x ^ flipped);
}

// Integers only: a floating-point atomic would make results depend on timing.
#define ATOMIC(name, updated)                                           \
  template <class T>                                                    \
  [[gnu::no_sanitize_thread]] T name(T* address, T x) {                 \
    static_assert(T(0.5) == 0, "floating-point atomics are not allowed"); \
    T& word = *static_cast<T*>(emulator::atomic(address, sizeof(T)));   \
    const T old = word;                                                 \
    word = updated;                                                     \
    return old;                                                         \
  }
ATOMIC(atomicAdd, old + x) ATOMIC(atomicOr, old | x)
ATOMIC(atomicMax, old < x ? x : old) ATOMIC(atomicMin, x < old ? x : old)
#undef ATOMIC

extern "C" [[gnu::visibility("hidden")]] const char __ehdr_start[], _end[];

namespace emulator {

template <int...>
struct Positions {};

template <auto kKernel, class... Arguments, int... kPositions>
constexpr Entry entry_with(Positions<kPositions...>) {
  auto call = [](void** arguments) __attribute__((no_sanitize_thread)) {
    kKernel(*static_cast<Arguments*>(arguments[kPositions])...);
  };
  return {call, __ehdr_start, _end, sizeof...(Arguments), {sizeof(Arguments)...}};
}

template <auto kKernel, class... Arguments>
constexpr Entry entry_of(void (*)(Arguments...)) {
  constexpr int kCount = sizeof...(Arguments);
  return entry_with<kKernel, Arguments...>(Positions<__integer_pack(kCount)...>{});
}

}  // namespace emulator
