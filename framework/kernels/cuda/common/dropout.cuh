// The random bits that kernels/dropout.py defines.
#pragma once
#include "numbers.cuh"

// What a row of the [batch, head, row, column] grid draws its bits from.
struct DropoutKey {
  u64 bits;

  INLINE DropoutKey absorb(u64 word) const {
    u64 x = (bits ^ word) + 0x9e3779b97f4a7c15ull;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ull;
    x = (x ^ x >> 27) * 0x94d049bb133111ebull;
    return {x ^ x >> 31};
  }
};

struct Dropout {
  MEMBERS(Dropout);

  INLINE DropoutKey key(i64 batch, i64 head, i64 row, u64 flip = 0) const {
    const u64 seed = seed_offset[0] ^ flip, offset = seed_offset[1] ^ flip;
    const DropoutKey call = DropoutKey{0}.absorb(seed).absorb(offset);
    return call.absorb(batch).absorb(head).absorb(row);
  }

  INLINE bool keeps(DropoutKey row, unsigned column) const {
    unsigned x = (column + unsigned(row.bits)) * 0x9e3779b1u;
    x = (x ^ x >> 16 ^ unsigned(row.bits >> 32)) * 0x21f0aaadu;
    x = (x ^ x >> 15) * 0x735a2d97u;
    return x >= threshold;
  }
};
