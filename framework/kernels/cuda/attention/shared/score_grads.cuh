// The step that both backward kernels share: weights again, and the gradient of each score.
#pragma once
#include "exact_sum.cuh"
#include "query_record.cuh"
#include "scores.cuh"

RECORD(BackwardParams);

// Takes the amounts that go to the mask's gradient and to the hook's tensors'.
template <class Part>
struct Collector {
  const BackwardParams& g;
  bool is_active;
  Part parts[1 + hook::kScatters];

  INLINE void add(int number, i64 element, Real amount) {
    if (is_active && g.sums[number].peak) parts[number].add(g.sums[number], element, amount);
  }

  INLINE void add_to_mask(int b, Query query, int key, Real amount) {
    const i64 offset = g.mask_grad.offset(b, query.head, query.index, key);
    add(0, offset, amount);
    if constexpr (kSame<Part, Adder<Real>>) {
      if (is_active && g.mask_grad.data) {
        *reinterpret_cast<Mask*>(g.mask_grad.data + offset) = narrow<Mask>(amount);
      }
    }
  }

  INLINE void finish() {
    UNROLL for (int n = kMaskGrad ? 0 : 1; n <= (kHookGrads ? hook::kScatters : 0); ++n) {
      if (is_active && g.sums[n].peak) parts[n].finish(g.sums[n]);
    }
  }
};

// On entry `scores` holds Q K^T and `grads` holds dO V^T, or their transposes. On return they hold
// the weights after dropout, and the gradients of the scaled dot products.
template <class Pairs, class RecordOf, class Part>
INLINE void differentiate(Scores& scores, Scores& grads, const Visibility& visibility,
                          const Pairs& pairs, bool is_full, const RecordOf& record_of,
                          Collector<Part>& collector) {
  const Problem& p = visibility.p;
  const int b = visibility.sequence.b;
  apply_scale(scores, p.scale);
  const Scores before_hook = scores;
  apply_hook_and_mask(scores, visibility, pairs, is_full);
  Scores::for_each([&](int r, int c) VISIT {
    const QueryRecord& record = record_of(r, c);
    const Query query = pairs.query(r, c);
    const int key = pairs.key(r, c);
    const Real weight = exponential(scores.at[r][c] - record.shift) * record.inverse_sum;
    const Real gain = !kDropout ? 1 : p.dropout.keeps(record.dropout, key) ? p.dropout_gain : 0;
    Real grad = weight * (grads.at[r][c] * gain - record.delta);
    // A hidden score has no gradient, even where the hook's slope is not finite.
    const bool counts = grad != 0 && visibility.exists(query, key);
    if constexpr (kMaskGrad) {
      if (counts) collector.add_to_mask(b, query, key, grad);
    }
    if constexpr (hook::kRescores) {
      auto scatter = [&](int number, i64 element, Real amount) VISIT {
        if (kHookGrads && counts) collector.add(1 + number, element, amount);
      };
      const Real earlier = hook::score_grad(p.hook, b, query.head, visibility.position(query),
                                            query.index, key, before_hook.at[r][c], grad, scatter);
      grad = grad != 0 ? earlier : 0;
    }
    scores.at[r][c] = weight * gain, grads.at[r][c] = grad;
  });
}
