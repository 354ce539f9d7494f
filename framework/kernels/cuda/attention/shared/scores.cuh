// From a tile of dot products to its scores: scale, hook, bias, then hiding.
//
// `pairs.query(r, c)` and `pairs.key(r, c)` say what a fragment's element stands for, and
// `pairs.window(visibility, r)` which columns of a row lie in the window and within the lengths.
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
                                      visibility.position(query), query.index, pairs.key(r, c),
                                      scores.at[r][c]);
    });
  }
  if (is_full) return;
  UNROLL for (int r = 0; r < kThreadRows; ++r) {
    const auto [begin, end] = pairs.window(visibility, r);
    const unsigned seen = Scores::columns_before(end) & ~Scores::columns_before(begin);
    UNROLL for (int c = 0; c < Scores::kThreadColumns; ++c) {
      const Real score = visibility.masked(scores.at[r][c], pairs.query(r, c), pairs.key(r, c));
      scores.at[r][c] = seen >> c & 1 ? score : -infinite();
    }
  }
}
