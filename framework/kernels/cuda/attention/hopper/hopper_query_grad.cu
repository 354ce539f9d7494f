// query_grad.cu on Hopper. A tile's dS is computed while the last tile's keys are summed.
#include "hopper_products.cuh"
#include "query_side.cuh"

// A tile of keys serves two steps, so they get one more buffer.
struct Shared {
  SwizzledTile<kRows, kKeyWidth> queries[1];
  SwizzledTile<kRows, kValueWidth> out_grads[1];
  SwizzledTile<kColumns, kKeyWidth> keys[kStages + 1];
  SwizzledTile<kColumns, kValueWidth> values[kStages];
  Gates<1> query_gates, out_grad_gates;
  Gates<kStages + 1> key_gates;
  Gates<kStages> value_gates;
  Turns turns;
  Agenda agenda;

  INLINE void init() {
    query_gates.init(kWarps), out_grad_gates.init(kWarps);
    key_gates.init(kWarps), value_gates.init(kWarps);
    turns.init(), agenda.init();
  }
};

INLINE void produce(const Fed<BackwardParams>& h, Shared& shared) {
  const Problem& p = h.own.problem;
  const Feeds& feeds = h.feeds;
  const int role = producer_index();
  unsigned n = 0;
  shared.agenda.for_each<QueryBlock>(h, role == 0, [&](const QueryBlock& block, unsigned) VISIT {
    if (role == 0) {
      deliver(shared.queries, shared.query_gates, n++, p, p.query, feeds.query, block.rows);
    } else if (role == 1) {
      deliver(shared.out_grads, shared.out_grad_gates, n++, p, h.own.out_grad, feeds.out_grad,
              block.rows);
    } else {
      Walk walk(block, block.key_tiles(1));
      while (const Step step = walk.next()) {
        const KeyRows rows = block.key_rows(step);
        if (role == 2) deliver(shared.keys, shared.key_gates, n++, p, p.key, feeds.key, rows);
        else deliver(shared.values, shared.value_gates, n++, p, p.value, feeds.value, rows);
      }
    }
  });
}

INLINE void consume(const Fed<BackwardParams>& h, Shared& shared) {
  const BackwardParams& g = h.own;
  Turn turn{shared.turns};
  unsigned blocks = 0, n = 0;  // how many tiles of queries, and of keys, are done
  shared.agenda.for_each<QueryBlock>(h, false, [&](const QueryBlock& block, unsigned item) VISIT {
    const RowRecords record_of(g, block);
    Collector<PeakFinder<Real>> peaks{g, true};
    Output<kKeyWidth> total;
    OutputReserve<kKeyWidth> reserve;
    unsigned steps = 0;
    Scores scores, grads;
    Weights score_grads;
    auto start_scores = [&](unsigned tile) VISIT {
      const auto& keys = shared.keys[shared.key_gates.slot(tile)];
      const auto& values = shared.values[shared.value_gates.slot(tile)];
      turn.take();
      start_dot_rows(scores, shared.queries[0], turn.group, keys);
      start_dot_rows(grads, shared.out_grads[0], turn.group, values);
    };
    auto find_score_grads = [&](Step step) VISIT {
      const auto pairs = block.pairs(step);
      differentiate(scores, grads, block.visibility, pairs, step.is_full, record_of, peaks);
    };
    auto start_total = [&]() VISIT {
      start_weighted_rows<kKeyWidth>(total, score_grads, shared.keys[shared.key_gates.slot(n)], 0);
    };

    Walk walk(block, block.key_tiles(1));
    auto await_step = [&](unsigned tile) VISIT {
      const Step step = walk.next();
      if (step) shared.key_gates.await(tile), shared.value_gates.await(tile);
      return step;
    };

    shared.query_gates.await(blocks), shared.out_grad_gates.await(blocks);
    const Step first = await_step(n);
    if (first) {
      start_scores(n);
      turn.pass();
      await_products<0>(scores, grads);
      shared.value_gates.release(n);
      find_score_grads(first);
      score_grads.round_from(grads);

      for (Step step = await_step(n + 1); step;) {
        start_scores(n + 1), start_total();
        turn.pass();
        await_products<1>(scores, grads);
        shared.value_gates.release(n + 1);
        find_score_grads(step);
        // As in forward, these two keep dS ahead of the wait for `total`.
        pin(grads.at);
        step = await_step(n + 2);
        await_products<0>(total);
        shared.key_gates.release(n++);
        score_grads.round_from(grads);
        reserve.take(total.at, ++steps);
      }
    }
    shared.query_gates.release(blocks), shared.out_grad_gates.release(blocks++);
    if (first) {
      start_total();
      await_products<0>(total);
      shared.key_gates.release(n++);
    }

    peaks.finish();
    reserve.give(total.at, steps);
    total.scale(g.problem.scale);
    const QueryBlock again(g.problem, g.schedule, item);
    store_from_registers<kKeyWidth>(total, g.query_grad, again.rows, 0);
  });
}

extern "C" __global__ void __launch_bounds__(kAllThreads, 1)
hopper_query_grad(const __grid_constant__ Fed<BackwardParams> h) {
  divide_roles<Shared>([&](Shared& shared) VISIT { produce(h, shared); },
                       [&](Shared& shared) VISIT { consume(h, shared); });
}
