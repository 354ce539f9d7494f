// Sums that many blocks add to, and whose bits do not depend on the order.
//
// One pass finds the largest amount. That fixes a grid on which a second pass adds the amounts as
// integers. An element is one word, or two for more precision; bit 0 of its first word means NaN.
#pragma once
#include "numbers.cuh"

struct ExactSum {
  MEMBERS(ExactSum);

  static INLINE double power_of_two(int n) { return __longlong_as_double(i64(1023 + n) << 52); }
  INLINE int peak_exponent() const { return greater(int(*peak >> 52) - 1022, -900); }

  INLINE void raise_peak(double magnitude) const {
    atomicMax(peak, u64(__double_as_longlong(magnitude)));
  }

  INLINE void add(i64 element, double amount) const {
    u64* word = words + element * words_per_element;
    if (!(fabs(amount) < infinite())) {
      atomicOr(word, 1ull);
      return;
    }
    const double scaled = amount * power_of_two(bits - peak_exponent());
    const double bounded = clamp(scaled, -power_of_two(61), power_of_two(61));
    const double whole = rint(bounded);
    atomicAdd(word, u64(i64(whole)) << 1);
    if (words_per_element == 2) {
      atomicAdd(word + 1, u64(i64(rint((bounded - whole) * power_of_two(bits)))));
    }
  }

  INLINE double total(i64 element) const {
    const u64* word = words + element * words_per_element;
    if (word[0] & 1) return not_a_number();
    const double fraction = words_per_element == 2 ? i64(word[1]) * power_of_two(-bits) : 0;
    return (double(i64(word[0]) >> 1) + fraction) * power_of_two(peak_exponent() - bits);
  }
};

// A thread's part in the first pass.
template <class Real>
struct PeakFinder {
  Real largest = 0;

  INLINE void add(const ExactSum&, i64, Real amount) {
    if (fabs(amount) < infinite()) largest = fmax(largest, fabs(amount));
  }

  INLINE void finish(const ExactSum& sum) {
    largest = max_over_lanes(largest);
    if (lane_index() == 0) sum.raise_peak(largest);
  }
};

// A thread's part in the second. Neighbouring amounts mostly go to one element, so it adds those
// up itself, in an order that is fixed, to save on atomics.
template <class Real>
struct Adder {
  i64 element = -1;
  Real pending = 0;

  INLINE void add(const ExactSum& sum, i64 target, Real amount) {
    if (target != element) {
      if (pending != 0) sum.add(element, pending);
      element = target, pending = 0;
    }
    pending += amount;
  }

  INLINE void finish(const ExactSum& sum) {
    const i64 leading = __shfl_sync(kAllLanes, element, 0);
    if (__all_sync(kAllLanes, element == leading || pending == 0)) {
      pending = sum_over_lanes(pending);
      if (lane_index() != 0) return;
    }
    if (pending != 0) sum.add(element, pending);
  }
};
