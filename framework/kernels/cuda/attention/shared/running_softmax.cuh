// What the forward kernels do between their two products, and after the last.
#pragma once
#include "query_block.cuh"
#include "scores.cuh"
#include "softmax.cuh"

// Weights of up to e^4 are far from overflowing a half type.
constexpr Real kSlack = 4;

INLINE bool leads_row(const Work& work) {
  return work.slab == 0 && lane_index() % kLanesPerRow == 0;
}

// The softmax of a thread's rows, over the key tiles so far.
struct RunningSoftmax {
  Softmax rows[kThreadRows];
  DropoutKey dropout_keys[kThreadRows];
  unsigned steps = 0;

  using Reserve = SoftmaxReserve<kThreadRows, kValueSlab / kLanesPerRow, kReservePeriod>;

  // When nothing is added to the scores, the scale rides along with the exponent's own factor.
  static INLINE Real unit(const Problem& p) { return kDefersScale ? p.scale : 1; }

  INLINE explicit RunningSoftmax(const QueryBlock& block) {
    const Dropout& dropout = block.visibility.p.dropout;
    UNROLL for (int r = 0; r < kThreadRows; ++r) {
      rows[r] = Softmax::empty();
      const Query query = block.query(r);
      if constexpr (kDropout) dropout_keys[r] = dropout.key(block.work.b, query.head, query.index);
    }
  }

  // Turns a tile's dot products into weights, and rescales `out` to match.
  template <int kOutputs>
  INLINE void weigh(Scores& scores, Real (&out)[kThreadRows][kOutputs], const QueryBlock& block,
                    Step step) {
    const Problem& p = block.visibility.p;
    const auto pairs = block.pairs(step);
    if constexpr (!kDefersScale) apply_scale(scores, p.scale);
    apply_hook_and_mask(scores, block.visibility, pairs, step.is_full);
    update<kLanesPerRow>(rows, scores.at, out, unit(p), kSlack);
    if constexpr (kDropout) {
      Scores::for_each([&](int r, int c) VISIT {
        if (!p.dropout.keeps(dropout_keys[r], pairs.key(r, c))) scores.at[r][c] = 0;
      });
    }
  }

  // Once for each tile, when `out` is at rest and has been rescaled.
  INLINE void secure(Output<kValueSlab>& out, Reserve& reserve, const Problem& p) {
    reserve.take(rows, out.at, ++steps, unit(p));
  }

  // After the last tile: each lane gets its rows' whole state, in true units.
  INLINE void close(Output<kValueSlab>& out, Reserve& reserve, const Problem& p) {
    reserve.give(rows, out.at, steps, unit(p));
    if constexpr (kDropout) out.scale(p.dropout_gain);
    UNROLL for (int r = 0; r < kThreadRows; ++r) {
      rows[r].maximum = rounded_product(rows[r].maximum, unit(p));
      rows[r].sum = sum_over_lanes<kLanesPerRow>(rows[r].sum);
    }
  }

  // Also writes each query's state and log-sum-exp.
  INLINE void normalise(Output<kValueSlab>& out, const Results& results,
                        const QueryBlock& block) const {
    UNROLL for (int r = 0; r < kThreadRows; ++r) {
      const Query query = block.query(r);
      const bool writes = leads_row(block.work) && block.has(query);
      out.scale_row(r, finish(rows[r], results, block.visibility.sequence, query, writes));
    }
  }
};

INLINE void spoil_results(const Results& results, const Layout& layout, const Work& work) {
  spoil_results(results, layout, work.b, work.key_head * layout.group.value, layout.group.value);
}
