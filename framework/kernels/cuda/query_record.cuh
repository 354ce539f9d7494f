// What backward needs to know of a query, ready to be fetched as two chunks.
#pragma once
#include "dropout.cuh"

struct alignas(16) QueryRecord {
  Real shift, inverse_sum;  // weight = exp(score - shift) * inverse_sum
  Real delta;  // what each weight's gradient is measured from
  DropoutKey dropout;
};
static_assert(sizeof(QueryRecord) == 32);
