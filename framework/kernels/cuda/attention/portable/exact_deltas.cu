// How far dO . O, from the rounded output, is from the sum over the keys that it stands for.
#include "products.cuh"
#include "query_block.cuh"
#include "scores.cuh"
#include "softmax.cuh"

RECORD(ExactDeltasParams);

struct Shared {
  Tile<Element, kRows, kKeyWidth> queries;
  Tile<Element, kRows, kValueWidth> out_grads;
  Tile<Element, kColumns, kKeyWidth> keys;
  Tile<Element, kColumns, kValueWidth> values;
};

// This lane's part of a query's dO . O.
INLINE Real rounded_delta(const ExactDeltasParams& d, const Sequence& sequence, Query query) {
  const Strided<4>&out = d.results.out.array, &grad = d.out_grad.array;
  const char *x = sequence.row_of<char>(out, query), *y = sequence.row_of<char>(grad, query);
  Real total = 0;
  NO_UNROLL for (int n = lane_index() % kLanesPerRow; n < d.out_grad.width; n += kLanesPerRow) {
    total += widen(*reinterpret_cast<const Element*>(x + n * out.strides[3])) *
             widen(*reinterpret_cast<const Element*>(y + n * grad.strides[3]));
  }
  return total;
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
exact_deltas(const __grid_constant__ ExactDeltasParams d) {
  const Problem& p = d.problem;
  const QueryBlock block(p, d.schedule);
  const Sequence& sequence = block.visibility.sequence;
  if (sequence.is_bad() || block.is_past_the_end()) return;

  Shared& shared = tiles_as<Shared>();
  Operand queries(shared.queries, p.query, block.rows);
  Operand out_grads(shared.out_grads, d.out_grad, block.rows);
  Operand keys(shared.keys, p.key, block.key_rows({}));
  Operand values(shared.values, p.value, block.key_rows({}));
  queries.fetch(block.rows), out_grads.fetch(block.rows);
  Walk walk(block, block.key_tiles(1));
  Step step = walk.next();
  if (step) values.fetch(block.key_rows(step));

  Softmax softmax[kThreadRows];
  DropoutKey dropout_keys[kThreadRows];
  double sums[kThreadRows] = {};
  UNROLL for (int r = 0; r < kThreadRows; ++r) {
    const Query query = block.query(r);
    softmax[r] = block.has(query) ? saved_softmax(d.results, sequence, query) : Softmax::empty();
    if constexpr (kDropout) dropout_keys[r] = p.dropout.key(sequence.b, query.head, query.index);
  }

  while (step) {
    await_loads();
    keys.fetch(block.key_rows(step));
    const Scores grads = dot_rows(out_grads, values);
    const Step next = walk.next();
    await_loads();
    if (next) values.fetch(block.key_rows(next));
    Scores scores = dot_rows(queries, keys);
    const auto pairs = block.pairs(step);
    apply_scale(scores, p.scale);
    apply_hook_and_mask(scores, block.visibility, pairs, step.is_full);
    Real parts[kThreadRows] = {};
    Scores::for_each([&](int r, int c) VISIT {
      const bool is_kept = !kDropout || p.dropout.keeps(dropout_keys[r], pairs.key(r, c));
      parts[r] += is_kept ? softmax[r].weight(scores.at[r][c]) * grads.at[r][c] : 0;
    });
    UNROLL for (int r = 0; r < kThreadRows; ++r) sums[r] += parts[r];
    step = next;
  }

  UNROLL for (int r = 0; r < kThreadRows; ++r) {
    const Query query = block.query(r);
    const Real exact = Real(sums[r]) * softmax[r].inverse_sum() * (kDropout ? p.dropout_gain : 1);
    const Real part = block.has(query) ? rounded_delta(d, sequence, query) - exact : 0;
    const Real error = sum_over_lanes<kLanesPerRow>(part);
    if (!block.has(query) || lane_index() % kLanesPerRow != 0) continue;
    const Real given = d.lse_grad.data ? *sequence.row_of<Real>(d.lse_grad, query) : 0;
    *sequence.row_of<Real>(d.corrected, query) = given + error;
  }
}
