// From a tile of dot products to its scores: scale, hook, bias, then hiding.
//
// `pairs.query(r, c)` and `pairs.key(r, c)` say what a fragment's element stands for.
#pragma once
#include "fragment.cuh"
#include "visibility.cuh"

INLINE void apply_scale(Scores& scores, Real scale) {
  Scores::for_each([&](int r, int c) VISIT {
    scores.at[r][c] = rounded_product(scores.at[r][c], scale);
  });
}

template <class Pairs>
INLINE void apply_hook_and_mask(Scores& scores, const Visibility& visibility, const Pairs& pairs,
                                bool is_full) {
  if constexpr (hook::kRescores) {
    Scores::for_each([&](int r, int c) VISIT {
      const Query query = pairs.query(r, c);
      scores.at[r][c] = hook::rescore(visibility.p.hook, visibility.sequence.b, query.head,
                                      visibility.position(query), pairs.key(r, c), scores.at[r][c]);
    });
  }
  if (is_full) return;
  Scores::for_each([&](int r, int c) VISIT {
    scores.at[r][c] = visibility.masked(scores.at[r][c], pairs.query(r, c), pairs.key(r, c));
  });
}
