// forward.cu on Hopper. A tile's weights are computed while the last tile's values are summed.
#include "hopper_products.cuh"
#include "running_softmax.cuh"

RECORD(ForwardParams);

INLINE void spoil_outputs(const ForwardParams& f, const QueryBlock& block) {
  spoil_results(f.results, f.problem.layout, block.work);
}

struct Shared {
  SwizzledTile<kRows, kKeyWidth> queries[1];
  SwizzledTile<kColumns, kKeyWidth> keys[kStages];
  SwizzledTile<kColumns, kValueSlab> values[kStages];
  Gates<1> query_gates;
  Gates<kStages> key_gates, value_gates;
  Turns turns;
  Agenda agenda;

  INLINE void init() {
    query_gates.init(kWarps), key_gates.init(kWarps), value_gates.init(kWarps);
    turns.init(), agenda.init();
  }
};

// Values that are too wide for the registers are shared out, and each block finds all the scores.
INLINE int slab_of(const QueryBlock& block) {
  return kValueSlab == kValueWidth ? 0 : block.work.slab;
}

INLINE void produce(const Fed<ForwardParams>& h, Shared& shared) {
  const Problem& p = h.own.problem;
  const int role = producer_index();
  unsigned n = 0;
  shared.agenda.for_each<QueryBlock>(h, role == 0, [&](const QueryBlock& block, unsigned) VISIT {
    if (role == 0) {
      deliver(shared.queries, shared.query_gates, n++, p, p.query, h.feeds.query, block.rows);
    } else if (role < 3) {
      Walk walk(block, block.key_tiles(1));
      while (const Step step = walk.next()) {
        const KeyRows rows = block.key_rows(step);
        if (role == 1) deliver(shared.keys, shared.key_gates, n++, p, p.key, h.feeds.key, rows);
        else deliver(shared.values, shared.value_gates, n++, p, p.value, h.feeds.value, rows,
                     slab_of(block) * kValueSlab);
      }
    }
  });
}

INLINE void consume(const Fed<ForwardParams>& h, Shared& shared) {
  const ForwardParams& f = h.own;
  Turn turn{shared.turns};
  unsigned blocks = 0, n = 0;  // how many tiles of queries, and of keys, are done
  shared.agenda.for_each<QueryBlock>(h, false, [&](const QueryBlock& block, unsigned item) VISIT {
    RunningSoftmax softmax(block);
    RunningSoftmax::Reserve reserve;
    Output<kValueSlab> out;
    Scores scores;
    Weights weights;
    auto start_scores = [&](unsigned tile) VISIT {
      const auto& keys = shared.keys[shared.key_gates.slot(tile)];
      turn.take();
      start_dot_rows(scores, shared.queries[0], turn.group, keys);
    };
    auto start_out = [&]() VISIT {
      start_weighted_rows<kValueSlab>(out, weights, shared.values[shared.value_gates.await(n)], 0);
    };

    Walk walk(block, block.key_tiles(1));
    auto await_step = [&](unsigned tile) VISIT {
      const Step step = walk.next();
      if (step) shared.key_gates.await(tile);
      return step;
    };

    shared.query_gates.await(blocks);
    const Step first = await_step(n);
    if (first) {
      start_scores(n);
      turn.pass();
      await_products<0>(scores);
      shared.key_gates.release(n);
      Real unused[kThreadRows][1] = {};
      softmax.weigh(scores, unused, block, first);
      weights.round_from(scores);

      for (Step step = await_step(n + 1); step;) {
        start_scores(n + 1), start_out();
        turn.pass();
        await_products<1>(scores);
        shared.key_gates.release(n + 1);
        // `out` is still being written, so its rescaling is noted and done afterwards.
        Real factors[kThreadRows][1] = {{1}, {1}};
        softmax.weigh(scores, factors, block, step);
        // The pin and this wait's branch keep the compiler from putting the weights off until after
        // `out` is done, which would undo the overlap.
        pin(scores.at);
        step = await_step(n + 2);
        await_products<0>(out);
        shared.value_gates.release(n++);
        if (__any_sync(kAllLanes, factors[0][0] != 1 || factors[1][0] != 1)) {
          out.scale_row(0, factors[0][0]), out.scale_row(1, factors[1][0]);
        }
        weights.round_from(scores);
        softmax.secure(out, reserve, f.problem);
      }
    }
    shared.query_gates.release(blocks++);
    if (first) {
      start_out();
      await_products<0>(out);
      shared.value_gates.release(n++);
    }

    softmax.close(out, reserve, f.problem);
    const QueryBlock again(f.problem, f.schedule, item);
    softmax.normalise(out, f.results, again);
    store_from_registers<kValueSlab>(out, f.results.out, again.rows, slab_of(again));
  });
}

extern "C" __global__ void __launch_bounds__(kAllThreads, 1)
hopper_forward(const __grid_constant__ Fed<ForwardParams> h) {
  divide_roles<Shared>([&](Shared& shared) VISIT { produce(h, shared); },
                       [&](Shared& shared) VISIT { consume(h, shared); });
}
