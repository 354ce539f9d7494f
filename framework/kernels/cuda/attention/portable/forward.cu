// out = softmax(Q K^T) V for a tile of queries, one tile of keys at a time.
#include "products.cuh"
#include "running_softmax.cuh"

RECORD(ForwardParams);

struct Shared {
  Tile<Element, kRows, kKeyWidth> queries;
  Tile<Element, kColumns, kKeyWidth> keys;
  Tile<Element, kColumns, kValueWidth> values;
};

INLINE void store_results(const ForwardParams& f, const RunningSoftmax& softmax,
                          Output<kValueSlab>& out) {
  const QueryBlock block(f.problem, f.schedule);
  const Work& work = block.work;
  if (f.schedule.splits > 1) {
    GroupRows rows = block.rows;
    rows.span.entry = work.split * f.problem.layout.batch + work.b, rows.span.first = 0;
    UNROLL for (int r = 0; r < kThreadRows; ++r) {
      const Query query = block.query(r);
      if (leads_row(work) && block.has(query)) {
        *f.partials.state.at<Softmax>(rows.span.entry, query.index, query.head) = softmax.rows[r];
      }
    }
    store<Real, kValueSlab>(out, f.partials.out, rows, work.slab);
    return;
  }
  softmax.normalise(out, f.results, block);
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

  RunningSoftmax softmax(block);
  RunningSoftmax::Reserve reserve;
  Output<kValueSlab> out;

  while (step) {
    await_loads();
    values.fetch(block.key_rows(step));
    Scores scores = dot_rows(queries, keys);
    const Step next = walk.next();
    await_loads();
    if (next) keys.fetch(block.key_rows(next));

    softmax.weigh(scores, out.at, block, step);
    add_weighted_rows<kValueSlab>(out, scores, values, work.slab);
    softmax.secure(out, reserve, p);
    step = next;
  }

  softmax.close(out, reserve, p);
  store_results(f, softmax, out);
}
