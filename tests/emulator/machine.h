// What a kernel built for the host asks of the emulated GPU. machine.cpp answers.
#pragma once

struct dim3 {
  unsigned x, y, z;
};

namespace emulator {

enum class Place { kThread, kBlock, kBlockSize, kGridSize };

// Constant for the life of a thread, which lets g++ drop repeated calls.
[[gnu::const]] dim3 place(Place which);
[[gnu::const]] char* shared_memory();
[[gnu::const]] unsigned shared_address(const void* pointer);

[[gnu::const]] float from_half(unsigned short bits);
[[gnu::const]] unsigned short to_half(float x);
[[gnu::const]] unsigned short to_bfloat16(float x);

void sync_block();
void sync_warp(unsigned lanes);
unsigned long long shuffle(unsigned lanes, unsigned long long bits, int source);
unsigned ballot(unsigned lanes, bool vote);

// Checks the address, and returns it for the caller to update unobserved.
void* atomic(void* address, int size);
void copy_async(void* shared, const void* global, bool wanted);
void wait_for_copies();

// Passed by value, so that the kernel's own arrays stay private to it and need no checks.
using Registers = unsigned __attribute__((vector_size(16)));
using Accumulators = float __attribute__((vector_size(16)));
Registers load_matrices(const void* row, bool transposed);
Accumulators mma(Accumulators c, Registers a, unsigned b0, unsigned b1, bool bfloat16);

// A lane's operands of an mma.m16n8k8. Floats travel as doubles, which hold them exactly.
using Doubles = double __attribute__((vector_size(16)));
struct FourDoubles {
  Doubles first, second;
};
FourDoubles mma_k8(Doubles c01, Doubles c23, Doubles a01, Doubles a23, Doubles b, bool tf32);

void init_barrier(void* barrier, int arrivals);
void arrive_expecting(void* barrier, int bytes);
void await_phase(void* barrier, unsigned parity);
void fence_async_proxy();
void copy_box(void* shared, const void* map, const int* corner, void* barrier);
void set_registers(int count, bool grows);

// One thread's operands of a wgmma.
struct Product {
  int columns;
  float* sums;
  const unsigned* a_registers;  // null if A is in shared memory
  unsigned long long a, b;
  bool adds, transposes_b, bfloat16;
};

void wgmma(const Product& product);
void wgmma_fence();
void wgmma_commit();
void wgmma_wait(int pending);

// One `__global__` function of a built library.
struct Entry {
  void (*call)(void** arguments);
  const char *image_begin, *image_end;  // the library's constants and `__device__` variables
  int argument_count;
  int argument_sizes[32];
};

}  // namespace emulator
