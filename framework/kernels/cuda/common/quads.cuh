// Four neighbouring elements of a row, moved as one access where the row's layout allows.
#pragma once
#include "arrays.cuh"

using Quad = Vector<Real, 4>;

template <class T>
struct RowOf {
  using Packed = Vector<T, 4>;

  char* data;
  i64 stride;  // in bytes
  int size;

  template <int kRank, class... Index>
  INLINE RowOf(const Strided<kRank>& array, int size, Index... indices)
      : data(array.template at<char>(indices...)), stride(array.strides[kRank - 1]), size(size) {}

  // Elements `first` to `first + 3`, with zeros past the end. `first` is a multiple of 4.
  INLINE Quad load(int first) const {
    Quad quad = {};
    if (is_one_access(first)) {
      const Packed packed = *reinterpret_cast<const Packed*>(at(first));
      UNROLL for (int n = 0; n < 4; ++n) quad.at[n] = widen(packed.at[n]);
    } else {
      UNROLL for (int n = 0; n < 4; ++n) {
        if (first + n < size) quad.at[n] = widen(*at(first + n));
      }
    }
    return quad;
  }

  INLINE void store(int first, const Quad& quad) const {
    Packed packed;
    UNROLL for (int n = 0; n < 4; ++n) packed.at[n] = narrow<T>(quad.at[n]);
    put(first, packed);
  }

  INLINE void put(int first, const Packed& packed) const {
    if (is_one_access(first)) {
      *reinterpret_cast<Packed*>(at(first)) = packed;
    } else {
      UNROLL for (int n = 0; n < 4; ++n) {
        if (first + n < size) *at(first + n) = packed.at[n];
      }
    }
  }

 private:
  INLINE T* at(int index) const { return reinterpret_cast<T*>(data + index * stride); }

  INLINE bool is_one_access(int first) const {
    const bool aligned = reinterpret_cast<u64>(data) % sizeof(Packed) == 0;
    return aligned && stride == sizeof(T) && first + 4 <= size;
  }
};

using StoredRow = RowOf<Element>;

// Kernels here give each task to one warp.
INLINE i64 warp_task() { return i64(blockIdx.x) * (blockDim.x / 32) + warp_index(); }
