// Arrays as arguments.py passes them.
#pragma once
#include "numbers.cuh"

// An index is never negative, and an unsigned one takes fewer instructions to multiply.
template <class Index>
INLINE i64 widen_index(Index index) { return sizeof(Index) == 4 ? i64(unsigned(index)) : index; }

template <int kRank>
struct Strided {
  MEMBERS(Strided);

  // Any indices that are left out are 0.
  template <class... Index>
  INLINE i64 offset(Index... indices) const {
    static_assert(sizeof...(Index) <= kRank);
    i64 total = 0;
    int axis = 0;
    ((total += widen_index(indices) * strides[axis++]), ...);
    return total;
  }

  template <class T, class... Index>
  INLINE T* at(Index... indices) const {
    return reinterpret_cast<T*>(data + offset(indices...));
  }
};

// An array of any integer dtype, for values that are read too seldom to specialise on.
template <int kRank>
struct Indices {
  MEMBERS(Indices);

  INLINE bool given() const { return array.data != nullptr; }

  template <class... Index>
  INLINE i64 operator()(Index... indices) const {
    const void* address = array.template at<char>(indices...);
    if (width == -4) return *static_cast<const int*>(address);
    if (width == 4) return *static_cast<const unsigned*>(address);
    if (width == -2) return *static_cast<const short*>(address);
    if (width == 2) return *static_cast<const unsigned short*>(address);
    if (width == -1) return *static_cast<const signed char*>(address);
    if (width == 1) return *static_cast<const unsigned char*>(address);
    return *static_cast<const i64*>(address);
  }
};

// The last of `count` ascending values that is at most `x`, or else the first.
INLINE i64 last_at_most(const Indices<1>& values, i64 count, i64 x) {
  i64 low = 0, high = count;
  while (high - low > 1) {
    const i64 middle = (low + high) / 2;
    (values(middle) <= x ? low : high) = middle;
  }
  return low;
}

// An array of any float dtype, likewise.
template <int kRank>
struct Floats {
  MEMBERS(Floats);

  INLINE bool given() const { return array.data != nullptr; }

  template <class Real, class... Index>
  INLINE Real read(Index... indices) const {
    const void* address = array.template at<char>(indices...);
    if (fraction_bits == 7) return widen(*static_cast<const BFloat16*>(address));
    if (fraction_bits == 10) return widen(*static_cast<const Half*>(address));
    if (fraction_bits == 23) return *static_cast<const float*>(address);
    return Real(*static_cast<const double*>(address));
  }

  template <class Real, class... Index>
  INLINE void write(Real x, Index... indices) const {
    void* address = array.template at<char>(indices...);
    if (fraction_bits == 7) *static_cast<BFloat16*>(address) = narrow<BFloat16>(x);
    if (fraction_bits == 10) *static_cast<Half*>(address) = narrow<Half>(x);
    if (fraction_bits == 23) *static_cast<float*>(address) = float(x);
    if (fraction_bits == 52) *static_cast<double*>(address) = x;
  }
};

// Divides a non-negative int by a multiplication and a shift.
struct Divisor {
  MEMBERS(Divisor);

  INLINE int quotient(int x) const { return int(u64(unsigned(x)) * multiplier >> shift); }
  INLINE int remainder(int x) const { return x - quotient(x) * value; }
};
