// The two tile products on wgmma. Each is started, and runs until `await_products` covers it.
#pragma once
#include "hopper_tiles.cuh"

// Scores rounded to the element type, as the left operand of a product.
struct Weights {
  unsigned at[kColumns / 16][4];

  INLINE void round_from(const Scores& scores) {
    UNROLL for (int k = 0; k < kColumns / 16; ++k) {
      UNROLL for (int n = 0; n < 4; ++n) {
        const Real* pair = &scores.at[n % 2][4 * k + n / 2 * 2];
        at[k][n] = pack_pair(pair[0], pair[1], Element{});
      }
    }
  }
};

// Only the start address changes, and it never carries into the next field.
INLINE u64 advanced(u64 descriptor, unsigned step) {
  return descriptor >> 32 << 32 | (unsigned(descriptor) + step);
}

// scores = A B^T, for the 64 rows of A that are this group's.
template <int kWidth>
INLINE void start_dot_rows(Scores& scores, const SwizzledTile<kRows, kWidth>& a, int group,
                           const SwizzledTile<kColumns, kWidth>& b) {
  // Afresh, or a descriptor for each step would be kept in registers from tile to tile.
  const u64 left = advanced(a.descriptor(), a.step_to(64 * afresh(group), 0));
  const u64 right = b.descriptor();
  wgmma_fence();
  wgmma_dots<false>(scores.at, left, right, Element{});
  UNROLL for (int k = 16; k < kWidth; k += 16) {
    wgmma_dots<true>(scores.at, advanced(left, a.step_to(0, k)), advanced(right, b.step_to(0, k)),
                     Element{});
  }
  wgmma_commit();
}

// out += weights B, for one slab of B's columns.
template <int kSlab, int kWidth>
INLINE void start_weighted_rows(Output<kSlab>& out, Weights& weights,
                                const SwizzledTile<kColumns, kWidth>& b, int slab) {
  const u64 right = advanced(b.descriptor(), kSlab == kWidth ? 0 : slab * b.step_to(0, kSlab));
  pin(out.at), pin(weights.at);
  wgmma_fence();
  UNROLL for (int k = 0; k < kColumns; k += 16) {
    wgmma_sums(out.at, weights.at[k / 16], advanced(right, b.step_to(k, 0)), Element{});
  }
  wgmma_commit();
}

// Waits for all but the latest kPending products. `results` are what the others wrote.
template <int kPending, class... Fragments>
INLINE void await_products(Fragments&... results) {
  wgmma_wait<kPending>();
  (pin(results.at), ...);
}
