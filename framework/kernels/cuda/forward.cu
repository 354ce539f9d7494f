// out = softmax(Q K^T) V for a tile of queries, one tile of keys at a time.
#include "products.cuh"
#include "query_block.cuh"
#include "scores.cuh"
#include "softmax.cuh"

struct ForwardParams {
  Problem problem;
  Schedule schedule;
  Results results;
  Partials partials;
};

struct Shared {
  Tile<Element, kRows, kKeyWidth> queries;
  Tile<Element, kColumns, kKeyWidth> keys;
  Tile<Element, kColumns, kValueWidth> values;
};

// Weights of up to e^4 are far from overflowing a half type.
constexpr Real kSlack = 4;

INLINE void spoil_results(const Results& results, const Layout& layout, const Work& work) {
  const int heads = layout.group.value, first = work.key_head * heads;
  const Matrix& out = results.out;
  spoil<Element>(out.array, out.width, layout.queries, work.b, layout.batch, first, heads);
  spoil<Real>(results.state, 2, layout.queries, work.b, layout.batch, first, heads);
  spoil<Real>(results.lse, 1, layout.queries, work.b, layout.batch, first, heads);
}

INLINE void store_results(const ForwardParams& f, const Softmax (&softmax)[kThreadRows],
                          Output<kValueSlab>& out) {
  const QueryBlock block(f.problem, f.schedule);
  const Work& work = block.work;
  const bool leads = work.slab == 0 && lane_index() % kLanesPerRow == 0;
  if (f.schedule.splits > 1) {
    GroupRows rows = block.rows;
    rows.span.entry = work.split * f.problem.layout.batch + work.b, rows.span.first = 0;
    UNROLL for (int r = 0; r < kThreadRows; ++r) {
      const Query query = block.query(r);
      if (leads && block.has(query)) {
        *f.partials.state.at<Softmax>(rows.span.entry, query.index, query.head) = softmax[r];
      }
    }
    store<Real, kValueSlab>(out, f.partials.out, rows, work.slab);
    return;
  }
  UNROLL for (int r = 0; r < kThreadRows; ++r) {
    const Query query = block.query(r);
    const bool writes = leads && block.has(query);
    out.scale_row(r, finish(softmax[r], f.results, block.visibility.sequence, query, writes));
  }
  store<Element, kValueSlab>(out, f.results.out, block.rows, work.slab);
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
forward(const __grid_constant__ ForwardParams f) {
  const Problem& p = f.problem;
  const QueryBlock block(p, f.schedule);
  const Work& work = block.work;
  const Visibility& visibility = block.visibility;
  if (visibility.sequence.is_bad()) {
    if (work.is_first()) spoil_results(f.results, p.layout, work);
    return;
  }
  if (block.is_past_the_end()) return;

  Shared& shared = tiles_as<Shared>();
  Operand queries(shared.queries, p.query, block.rows);
  Operand keys(shared.keys, p.key, block.key_rows({}));
  Operand values(shared.values, p.value, block.key_rows({}));
  queries.fetch(block.rows);
  Walk walk(block, block.key_tiles(f.schedule.splits));
  Step step = walk.next();
  if (step) keys.fetch(block.key_rows(step));

  // When nothing is added to the scores, the scale rides along with the exponent's own factor.
  const Real unit = kDefersScale ? p.scale : 1;
  Softmax softmax[kThreadRows];
  DropoutKey dropout_keys[kThreadRows];
  UNROLL for (int r = 0; r < kThreadRows; ++r) {
    softmax[r] = Softmax::empty();
    const Query query = block.query(r);
    if constexpr (kDropout) dropout_keys[r] = p.dropout.key(work.b, query.head, query.index);
  }
  Output<kValueSlab> out;

  while (step) {
    await_loads();
    values.fetch(block.key_rows(step));
    Scores scores = dot_rows(queries, keys);
    const Step next = walk.next();
    await_loads();
    if (next) keys.fetch(block.key_rows(next));

    const auto pairs = block.pairs(step);
    if constexpr (!kDefersScale) apply_scale(scores, p.scale);
    apply_hook_and_mask(scores, visibility, pairs, step.is_full);
    update<kLanesPerRow>(softmax, scores.at, out.at, unit, kSlack);
    if constexpr (kDropout) {
      Scores::for_each([&](int r, int c) VISIT {
        if (!p.dropout.keeps(dropout_keys[r], pairs.key(r, c))) scores.at[r][c] = 0;
      });
    }
    add_weighted_rows<kValueSlab>(out, scores, values, work.slab);
    step = next;
  }

  if constexpr (kDropout) out.scale(p.dropout_gain);
  UNROLL for (int r = 0; r < kThreadRows; ++r) {
    softmax[r].maximum = rounded_product(softmax[r].maximum, unit);
    softmax[r].sum = sum_over_lanes<kLanesPerRow>(softmax[r].sum);
  }
  store_results(f, softmax, out);
}
