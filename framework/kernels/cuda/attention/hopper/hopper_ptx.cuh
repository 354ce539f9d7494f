// The instructions that only sm_90a has. Besides ptx.cuh, no other file holds inline PTX.
#pragma once
#include "ptx.cuh"

// Counts arrivals and copied bytes. When both are complete its phase ends, and the next begins.
struct alignas(8) Barrier {
  unsigned long long opaque;
};

// How the copy engine finds a tensor's boxes. tensor_maps.py makes them.
RECORD(TensorMap);

__device__ __forceinline__ void init_barrier(Barrier* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;"
               :
               : "r"(shared_address(barrier)), "r"(arrivals)
               : "memory");
}

__device__ __forceinline__ void arrive(Barrier* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];"
               :
               : "r"(shared_address(barrier))
               : "memory");
}

// An arrival that also makes the phase wait for `bytes` from the copy engine.
__device__ __forceinline__ void arrive_expecting(Barrier* barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               :
               : "r"(shared_address(barrier)), "r"(bytes)
               : "memory");
}

// Waits while the current phase has this parity. A new barrier is in phase 0.
__device__ __forceinline__ void await_phase(Barrier* barrier, unsigned parity) {
  asm volatile(
      "{\n.reg .pred over;\nAGAIN:\n"
      "mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;\n"
      "@!over bra AGAIN;\n}"
      :
      : "r"(shared_address(barrier)), "r"(parity)
      : "memory");
}

// Makes this thread's writes to shared memory visible to the copy engine and to wgmma.
__device__ __forceinline__ void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Starts a copy of the box with this corner, innermost axis first. Outside the tensor are zeros.
__device__ __forceinline__ void copy_box(void* shared, const TensorMap* map, int x, int y, int z,
                                         int w, Barrier* barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.tile.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3, %4, %5}], [%6];"
      :
      : "r"(shared_address(shared)), "l"(map), "r"(x), "r"(y), "r"(z), "r"(w),
        "r"(shared_address(barrier))
      : "memory");
}

// A warpgroup gives registers back to its block, or waits to be given more.
template <int kCount>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// Must come between any other access to a register and a wgmma that uses it.
__device__ __forceinline__ void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

// Makes a group of the wgmmas that are in none yet.
__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all but the latest kPending groups.
template <int kPending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The compiler takes a wgmma to be over once issued. This keeps it from moving the other uses of
// these registers across a neighbouring fence or wait.
template <int kRows, int kColumns>
__device__ __forceinline__ void pin(float (&x)[kRows][kColumns]) {
#pragma unroll
  for (int n = 0; n < kRows * kColumns; ++n) {
    asm volatile("" : "+f"(x[n / kColumns][n % kColumns])::"memory");
  }
}

template <int kRows, int kColumns>
__device__ __forceinline__ void pin(unsigned (&x)[kRows][kColumns]) {
#pragma unroll
  for (int n = 0; n < kRows * kColumns; ++n) {
    asm volatile("" : "+r"(x[n / kColumns][n % kColumns])::"memory");
  }
}

// Products of A (64 x 16) and B (16 x N) across a warpgroup. Each warp has 16 rows of the result,
// and of an A in registers, laid out as for `mma`. Other operands are descriptors of shared memory.
//
//   wgmma_dots<kAdds>(d, a, b, type)   d = A B, or d += A B; both are contiguous along the 16
//   wgmma_sums(d, a, b, type)          d += A B; A is in registers, and B is contiguous along N
//
// An asm statement names each register, so the preprocessor spells out every N.
#define SLOTS_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define SLOTS_32 SLOTS_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define SLOTS_48 SLOTS_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define SLOTS_64 SLOTS_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define SLOTS_80 SLOTS_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define SLOTS_96 SLOTS_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define SLOTS_112 SLOTS_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define SLOTS_128 SLOTS_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define SLOTS_144 SLOTS_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define SLOTS_160 SLOTS_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define SLOTS_176 SLOTS_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define SLOTS_192 SLOTS_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define SLOTS_208 SLOTS_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define SLOTS_224 SLOTS_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define SLOTS_240 SLOTS_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define SLOTS_256 SLOTS_240 ", %120, %121, %122, %123, %124, %125, %126, %127"

#define SUMS_8(as, c) as(d[0][c]), as(d[0][c + 1]), as(d[1][c]), as(d[1][c + 1])
#define SUMS_16(as, c) SUMS_8(as, c), SUMS_8(as, c + 2)
#define SUMS_32(as, c) SUMS_16(as, c), SUMS_16(as, c + 4)
#define SUMS_48(as, c) SUMS_32(as, c), SUMS_16(as, c + 8)
#define SUMS_64(as, c) SUMS_32(as, c), SUMS_32(as, c + 8)
#define SUMS_80(as, c) SUMS_64(as, c), SUMS_16(as, c + 16)
#define SUMS_96(as, c) SUMS_64(as, c), SUMS_32(as, c + 16)
#define SUMS_128(as, c) SUMS_64(as, c), SUMS_64(as, c + 16)
#define SUMS_256(as, c) SUMS_128(as, c), SUMS_128(as, c + 32)

#define WGMMA(N, type) \
  "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." type "." type " {" SLOTS_##N "}, "

// After the operands come: whether to add to d, the signs of A and B, and which are transposed.
#define PRODUCTS(Type, type, N, p, q, r, s, t)                                                    \
  template <bool kAdds>                                                                           \
  __device__ __forceinline__ void wgmma_dots(float (&d)[2][N / 4], unsigned long long a,          \
                                             unsigned long long b, Type) {                        \
    if constexpr (kAdds) {                                                                        \
      asm volatile(WGMMA(N, type) "%" #p ", %" #q ", 1, 1, 1, 0, 0;"                              \
                   : SUMS_##N("+f", 0) : "l"(a), "l"(b));                                         \
    } else {                                                                                      \
      asm volatile(WGMMA(N, type) "%" #p ", %" #q ", 0, 1, 1, 0, 0;"                              \
                   : SUMS_##N("=f", 0) : "l"(a), "l"(b));                                         \
    }                                                                                             \
  }                                                                                               \
  __device__ __forceinline__ void wgmma_sums(float (&d)[2][N / 4], const unsigned (&a)[4],        \
                                             unsigned long long b, Type) {                        \
    asm volatile(WGMMA(N, type) "{%" #p ", %" #q ", %" #r ", %" #s "}, %" #t ", 1, 1, 1, 1;"      \
                 : SUMS_##N("+f", 0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));       \
  }

// N, and the numbers of the five operands that follow its N / 2 sums.
#define SHAPE(...) PRODUCTS(Half, "f16", __VA_ARGS__) PRODUCTS(BFloat16, "bf16", __VA_ARGS__)
SHAPE(32, 16, 17, 18, 19, 20)
SHAPE(48, 24, 25, 26, 27, 28)
SHAPE(64, 32, 33, 34, 35, 36)
SHAPE(80, 40, 41, 42, 43, 44)
SHAPE(96, 48, 49, 50, 51, 52)
SHAPE(128, 64, 65, 66, 67, 68)
SHAPE(256, 128, 129, 130, 131, 132)
