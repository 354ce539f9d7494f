// out = softmax(Q K^T) V for a tile of queries, one tile of keys at a time.
#include "columns.cuh"
#include "products.cuh"
#include "running_softmax.cuh"

RECORD(ForwardParams);

struct Shared {
  Tile<Element, kRows, kKeyWidth> queries;
  CacheTile<StoredKey, kColumns, kKeyWidth> keys;
  CacheTile<StoredValue, kColumns, kValueSlab> values;
};

INLINE void store_results(const ForwardParams& f, const RunningSoftmax& softmax,
                          Output<kValueSlab>& out) {
  const QueryBlock block(f.problem, f.schedule);
  const Work& work = block.work;
  if (f.schedule.splits > 1) {
    const unsigned part = blockIdx.x / f.schedule.slabs;
    UNROLL for (int r = 0; r < kThreadRows; ++r) {
      if (leads_row(work) && block.has(block.query(r))) {
        *f.partials.state.at<Softmax>(part, fragment_row(r)) = softmax.rows[r];
      }
    }
    auto rows = [&](const Strided<4>& array, int row) VISIT -> Row {
      return {array.at<char>(part, row), block.has(block.rows.query(row))};
    };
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
  const int first_feature = kValueSlab < kValueWidth ? work.slab * kValueSlab : 0;

  while (step) {
    const KeyRows rows = block.key_rows(step);
    keys.await();
    if constexpr (!kValueless) values.fetch(rows, first_feature);
    const ColumnScales<kKeyScales> key_scales(p.key_scales, rows);
    const ColumnScales<kValueScales> value_scales(p.value_scales, rows);
    Scores scores = dot_rows(queries, keys);
    const Step next = walk.next();
    values.await();
    if (next) keys.fetch(block.key_rows(next));

    key_scales.apply(scores);
    softmax.weigh(scores, out.at, block, step);
    value_scales.apply(scores);
    if constexpr (!kValueless) add_weighted_rows<kValueSlab>(out, scores, values, work.slab);
    softmax.secure(out, reserve, p);
    step = next;
  }

  softmax.close(out, reserve, p);
  store_results(f, softmax, out);
}
