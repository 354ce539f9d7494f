// key_value_grad.cu on Hopper. Two totals leave no registers to overlap a group's own steps, so
// only the turns keep the tensor cores busy.
#include "hopper_products.cuh"
#include "key_side.cuh"

struct Shared {
  SwizzledTile<kRows, kKeyWidth> keys[1];
  SwizzledTile<kRows, kValueWidth> values[1];
  SwizzledTile<kColumns, kKeyWidth> queries[kStages];
  SwizzledTile<kColumns, kValueWidth> out_grads[kStages];
  QueryRecord records[kStages][kColumns];
  Gates<1> key_gates, value_gates;
  Gates<kStages> query_gates, out_grad_gates;
  Gates<kStages, true> record_gates;
  Turns turns;
  Agenda agenda;

  INLINE void init() {
    key_gates.init(kWarps), value_gates.init(kWarps);
    query_gates.init(kWarps), out_grad_gates.init(kWarps), record_gates.init(kWarps);
    turns.init(), agenda.init();
  }
};

INLINE void produce(const Fed<BackwardParams>& h, Shared& shared) {
  const BackwardParams& g = h.own;
  const Problem& p = g.problem;
  const Feeds& feeds = h.feeds;
  const int role = producer_index();
  unsigned n = 0;
  shared.agenda.for_each<KeyBlock>(h, role == 0, [&](const KeyBlock& block, unsigned) VISIT {
    if (role == 0) {
      const KeyRows rows = block.rows_to_read();
      deliver(shared.keys, shared.key_gates, n, p, p.key, feeds.key, rows);
      deliver(shared.values, shared.value_gates, n++, p, p.value, feeds.value, rows);
      return;
    }
    Walk walk(block, block.query_tiles());
    while (const Step step = walk.next()) {
      const HeadRows rows = block.query_rows(step.tile);
      if (role == 1) {
        deliver(shared.queries, shared.query_gates, n++, p, p.query, feeds.query, rows);
      } else if (role == 2) {
        deliver(shared.out_grads, shared.out_grad_gates, n++, p, g.out_grad, feeds.out_grad, rows);
      } else {
        fetch_records<32>(shared.records[shared.record_gates.reserve(n)], g.records, rows);
        wait_for_copies();
        shared.record_gates.publish(n++);
      }
    }
  });
}

INLINE void consume(const Fed<BackwardParams>& h, Shared& shared) {
  const BackwardParams& g = h.own;
  Turn turn{shared.turns};
  unsigned blocks = 0, n = 0;  // how many tiles of keys, and of queries, are done
  shared.agenda.for_each<KeyBlock>(h, false, [&](const KeyBlock& block, unsigned item) VISIT {
    const int slab = block.work.slab;
    Output<kKeySlab> key_total;
    Output<kValueSlab> value_total;
    OutputReserve<kKeySlab> key_reserve;
    OutputReserve<kValueSlab> value_reserve;
    unsigned steps = 0;

    Walk walk(block, block.query_tiles());
    shared.key_gates.await(blocks), shared.value_gates.await(blocks);
    // A turn spans one step's totals and the next step's dot products.
    turn.take();
    while (const Step step = walk.next()) {
      const auto& queries = shared.queries[shared.query_gates.await(n)];
      const auto& out_grads = shared.out_grads[shared.out_grad_gates.await(n)];
      Scores scores, grads;
      start_dot_rows(scores, shared.keys[0], turn.group, queries);
      start_dot_rows(grads, shared.values[0], turn.group, out_grads);
      turn.pass();
      const QueryRecord* records = shared.records[shared.record_gates.await(n)];
      await_products<0>(scores, grads);

      auto record_of = [&](int, int c) VISIT -> const QueryRecord& {
        return records[Scores::column(c)];
      };
      Collector<Adder<Real>> adders{g, slab == 0};
      const auto pairs = block.pairs(step);
      differentiate(scores, grads, block.visibility, pairs, step.is_full, record_of, adders);
      adders.finish();
      shared.record_gates.release(n);
      Weights weights, score_grads;
      weights.round_from(scores), score_grads.round_from(grads);

      turn.take();
      start_weighted_rows<kValueSlab>(value_total, weights, out_grads, slab);
      start_weighted_rows<kKeySlab>(key_total, score_grads, queries, slab);
      await_products<0>(value_total, key_total);
      shared.out_grad_gates.release(n), shared.query_gates.release(n++);
      ++steps;
      key_reserve.take(key_total.at, steps), value_reserve.take(value_total.at, steps);
    }
    turn.pass();
    shared.key_gates.release(blocks), shared.value_gates.release(blocks++);

    key_reserve.give(key_total.at, steps), value_reserve.give(value_total.at, steps);
    key_total.scale(g.problem.scale);
    const KeyBlock again(g.problem, g.schedule, item);
    const HeadRows rows = again.rows_to_write();
    store_from_registers<kKeySlab>(key_total, g.key_grad, rows, again.work.slab);
    store_from_registers<kValueSlab>(value_total, g.value_grad, rows, again.work.slab);
  });
}

extern "C" __global__ void __launch_bounds__(kAllThreads, 1)
hopper_key_value_grad(const __grid_constant__ Fed<BackwardParams> h) {
  divide_roles<Shared>([&](Shared& shared) VISIT { produce(h, shared); },
                       [&](Shared& shared) VISIT { consume(h, shared); });
}
