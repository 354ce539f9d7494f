// dK = scale dS^T Q and dV = P^T dO for a tile of keys, summed over the heads that share it.
// It is also the second pass of the exact sums.
#include "products.cuh"
#include "key_side.cuh"

struct Shared {
  Tile<Element, kRows, kKeyWidth> keys;
  Tile<Element, kRows, kValueWidth> values;
  Tile<Element, kColumns, kKeyWidth> queries;
  Tile<Element, kColumns, kValueWidth> out_grads;
  QueryRecord records[kColumns];
};

extern "C" __global__ void __launch_bounds__(kThreads, 1)
key_value_grad(const __grid_constant__ BackwardParams g) {
  const Problem& p = g.problem;
  const KeyBlock block(p, g.schedule);
  const Work& work = block.work;
  const Visibility& visibility = block.visibility;
  if (visibility.sequence.is_bad()) {
    if (work.is_first()) spoil_outputs(g, block);
    return;
  }
  if (block.is_past_the_end()) return;

  Shared& shared = tiles_as<Shared>();
  Operand keys(shared.keys, p.key, block.rows_to_read());
  Operand values(shared.values, p.value, block.rows_to_read());
  Operand queries(shared.queries, p.query, block.query_rows(0));
  Operand out_grads(shared.out_grads, g.out_grad, block.query_rows(0));
  keys.fetch(block.rows_to_read()), values.fetch(block.rows_to_read());
  Walk walk(block, block.query_tiles());
  Step step = walk.next();
  if (step) queries.fetch(block.query_rows(step.tile));

  auto record_of = [&](int, int c) VISIT -> const QueryRecord& {
    return shared.records[Scores::column(c)];
  };
  Output<kKeySlab> key_total;
  Output<kValueSlab> value_total;
  OutputReserve<kKeySlab> key_reserve;
  OutputReserve<kValueSlab> value_reserve;
  unsigned steps = 0;

  while (step) {
    await_loads();
    out_grads.fetch(block.query_rows(step.tile));
    fetch_records<kThreads>(shared.records, g.records, block.query_rows(step.tile));
    Scores scores = dot_rows(keys, queries);
    await_loads();
    Scores grads = dot_rows(values, out_grads);
    Collector<Adder<Real>> adders{g, work.slab == 0};
    differentiate(scores, grads, visibility, block.pairs(step), step.is_full, record_of, adders);
    adders.finish();
    add_weighted_rows<kKeySlab>(key_total, grads, queries, work.slab);
    step = walk.next();
    __syncthreads();
    if (step) queries.fetch(block.query_rows(step.tile));
    add_weighted_rows<kValueSlab>(value_total, scores, out_grads, work.slab);
    ++steps;
    key_reserve.take(key_total.at, steps), value_reserve.take(value_total.at, steps);
  }

  key_reserve.give(key_total.at, steps), value_reserve.give(value_total.at, steps);
  key_total.scale(p.scale);
  const KeyBlock again(p, g.schedule);
  const HeadRows rows = again.rows_to_write();
  store<Element, kKeySlab>(key_total, g.key_grad, rows, again.work.slab);
  store<Element, kValueSlab>(value_total, g.value_grad, rows, again.work.slab);
}
