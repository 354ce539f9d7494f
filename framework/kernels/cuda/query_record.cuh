// What backward needs to know of a query.
#pragma once
#include "dropout.cuh"

// weight = power(unit (score - shift) - level), with the unit and the power of numbers.cuh.
//
// The level is the log-sum-exp, and the shift is 0, unless the row's maximum is so far from 0 that
// the sum would be lost in its rounding. Then the shift is the maximum, and the level the rest.
template <class T, bool kWhole = true>
struct alignas(16) Record {
  T level;
  T delta;  // what each weight's gradient is measured from
  T shift;
  DropoutKey dropout;
};

// The first 16 bytes of a record, which are all that is read without dropout. Records are copied
// in such chunks, so their gaps are members too, and get written.
template <>
struct alignas(16) Record<float, false> {
  float level, delta, shift, gap;
};

template <>
struct Record<float> : Record<float, false> {
  DropoutKey dropout;
  u64 end_gap;
};

static_assert(sizeof(Record<Real>) == 32);
