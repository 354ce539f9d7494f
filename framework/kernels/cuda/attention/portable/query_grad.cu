// dQ = scale dS K for a tile of queries. It is also the first pass of the exact sums.
#include "products.cuh"
#include "query_side.cuh"

struct Shared {
  Tile<Element, kRows, kKeyWidth> queries;
  Tile<Element, kRows, kValueWidth> out_grads;
  Tile<Element, kColumns, kKeyWidth> keys;
  Tile<Element, kColumns, kValueWidth> values;
};

extern "C" __global__ void __launch_bounds__(kThreads, 1)
query_grad(const __grid_constant__ BackwardParams g) {
  const Problem& p = g.problem;
  const QueryBlock block(p, g.schedule);
  const Work& work = block.work;
  const Visibility& visibility = block.visibility;
  if (visibility.sequence.is_bad()) {
    if (work.is_first()) spoil_outputs(g, block);
    return;
  }
  if (block.is_past_the_end()) return;

  Shared& shared = tiles_as<Shared>();
  Operand queries(shared.queries, p.query, block.rows);
  Operand out_grads(shared.out_grads, g.out_grad, block.rows);
  Operand keys(shared.keys, p.key, block.key_rows({}));
  Operand values(shared.values, p.value, block.key_rows({}));
  queries.fetch(block.rows), out_grads.fetch(block.rows);
  Walk walk(block, block.key_tiles(1));
  Step step = walk.next();
  if (step) values.fetch(block.key_rows(step));

  const RowRecords record_of(g, block);
  Collector<PeakFinder<Real>> peaks{g, work.slab == 0};
  Output<kKeySlab> total;
  OutputReserve<kKeySlab> reserve;
  unsigned steps = 0;

  while (step) {
    await_loads();
    keys.fetch(block.key_rows(step));
    Scores grads = dot_rows(out_grads, values);
    const Step next = walk.next();
    await_loads();
    if (next) values.fetch(block.key_rows(next));
    Scores scores = dot_rows(queries, keys);
    differentiate(scores, grads, visibility, block.pairs(step), step.is_full, record_of, peaks);
    add_weighted_rows<kKeySlab>(total, grads, keys, work.slab);
    reserve.take(total.at, ++steps);
    step = next;
  }

  peaks.finish();
  reserve.give(total.at, steps);
  total.scale(p.scale);
  const QueryBlock again(p, g.schedule);
  store<Element, kKeySlab>(total, g.query_grad, again.rows, again.work.slab);
}
