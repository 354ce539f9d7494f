// Stands in for framework/kernels/cuda/hopper_ptx.cuh, which says what each function does.
#pragma once
#include "ptx.cuh"

struct alignas(8) Barrier {
  unsigned long long opaque;
};
RECORD(TensorMap);

using emulator::arrive_expecting;
using emulator::await_phase;
using emulator::fence_async_proxy;
using emulator::init_barrier;
using emulator::wgmma_commit;
using emulator::wgmma_fence;

inline void arrive(Barrier* barrier) { arrive_expecting(barrier, 0); }

inline void copy_box(void* shared, const TensorMap* map, int x, int y, int z, int w,
                     Barrier* barrier) {
  const int corner[4] = {x, y, z, w};
  emulator::copy_box(shared, map, corner, barrier);
}

template <int kCount>
void shrink_registers() { emulator::set_registers(kCount, false); }

template <int kCount>
void grow_registers() { emulator::set_registers(kCount, true); }

template <int kPending>
void wgmma_wait() { emulator::wgmma_wait(kPending); }

template <class Registers>
void pin(Registers&) {}

template <bool kAdds, int kCount, class Element>
void wgmma_dots(float (&d)[2][kCount], unsigned long long a, unsigned long long b, Element type) {
  emulator::wgmma({4 * kCount, d[0], nullptr, a, b, kAdds, false, is_bfloat16(type)});
}

template <int kCount, class Element>
void wgmma_sums(float (&d)[2][kCount], const unsigned (&a)[4], unsigned long long b, Element type) {
  emulator::wgmma({4 * kCount, d[0], a, 0, b, true, true, is_bfloat16(type)});
}
