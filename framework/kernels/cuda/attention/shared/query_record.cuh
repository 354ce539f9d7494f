// What backward needs to know of a query, ready to be fetched as two chunks.
#pragma once
#include "dropout.cuh"

// Records are copied whole, so floats' gaps are members too, and get written.
template <class T>
struct alignas(16) Record {
  T shift, inverse_sum;  // weight = exp(score - shift) * inverse_sum
  T delta;  // what each weight's gradient is measured from
  T gap;
  DropoutKey dropout;
  u64 end_gap;
};

template <>
struct alignas(16) Record<double> {
  double shift, inverse_sum, delta;
  DropoutKey dropout;
};

using QueryRecord = Record<Real>;
static_assert(sizeof(QueryRecord) == 32);
