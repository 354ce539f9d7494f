// key_value_grad.cu on Hopper. Which gradients it finds is set as it compiles: with dQ as well,
// backward takes five products, while wide heads leave the registers for only dK or only dV.
//
// The totals leave no registers to overlap a group's own steps, so the other group's products keep
// the tensor cores busy meanwhile.
#include "hopper_query_sums.cuh"

struct Shared {
  SwizzledTile<kRows, kKeyWidth> keys[1];
  SwizzledTile<kFindsKeys ? kRows : 8, kValueWidth> values[1];
  SwizzledTile<kColumns, kKeyWidth> queries[kStages];
  SwizzledTile<kColumns, kValueWidth> out_grads[kSideStages];
  QueryPass<kFindsQueries> query_pass;
  QueryRecord records[2][kColumns];
  Gates<1> key_gates, value_gates;
  Gates<kStages> query_gates;
  Gates<kSideStages> out_grad_gates;
  Gates<2, true> record_gates;
  Turns turns;
  Agenda agenda;

  INLINE void init() {
    key_gates.init(kWarps), value_gates.init(kWarps);
    query_gates.init(kWarps), out_grad_gates.init(kWarps), record_gates.init(kWarps);
    query_pass.init(), turns.init(), agenda.init();
  }
};

template <bool kFirst, class A, class B>
INLINE auto& first_if(A& first, B& second) {
  if constexpr (kFirst) return first;
  else return second;
}

// A template, so that what `if constexpr` leaves out need not compile.
template <class Shared>
INLINE void produce(const Fed<KeySideParams>& h, Shared& shared) {
  const KeySideParams& g = h.own;
  const Problem& p = g.problem;
  const Feeds& feeds = h.feeds;
  const int role = producer_index();
  unsigned blocks = 0, n = 0;
  Agenda& agenda = shared.agenda;
  agenda.produce<KeyBlock>(h, role == 0, [&](const KeyBlock& whole, unsigned round) VISIT {
    Walk walk(whole, whole.query_tiles());
    auto block = [&]() VISIT { return KeyBlock(p, agenda.item(round)); };
    // Keys and values come after the first queries, as they must wait for the last item to end.
    for (bool is_first = true; const Step step = walk.next(); is_first = false, ++n) {
      auto rows = [&]() VISIT { return block().query_rows(step.tile); };
      if (role == 0) {
        deliver(shared.queries, shared.query_gates, n, p, p.query, feeds.query, rows());
        if (!is_first) continue;
        deliver(shared.keys, shared.key_gates, blocks++, p, p.key, feeds.key,
                block().rows_to_read());
      } else if (role == 1) {
        deliver(shared.out_grads, shared.out_grad_gates, n, p, g.out_grad, feeds.out_grad, rows());
        const int slot = shared.record_gates.reserve(n);
        fetch_records<32>(shared.records[slot], g.records, rows());
        arrive_after_copies(&shared.record_gates.filled[slot]);
        if (!is_first || !kFindsKeys) continue;
        deliver(shared.values, shared.value_gates, blocks++, p, p.value, feeds.value,
                block().rows_to_read());
      } else if constexpr (kFindsQueries) {
        if (n % 2 == role % 2) shared.query_pass.relay.send(n, g, block(), step);
      }
    }
  });
}

template <class Shared>
INLINE void consume(const Fed<KeySideParams>& h, Shared& shared) {
  const KeySideParams& g = h.own;
  Turn turn{shared.turns};
  unsigned blocks = 0, n = 0;  // how many tiles of keys, and of queries, are done
  Agenda& agenda = shared.agenda;
  agenda.consume<KeyBlock>(h, [&](const KeyBlock& block, unsigned round) VISIT {
    Output<kKeyWidth> key_total;
    Output<kValueWidth> value_total;
    OutputReserve<kKeyWidth> key_reserve;
    OutputReserve<kValueWidth> value_reserve;
    unsigned steps = 0;
    Scores scores, grads;
    Weights weights, score_grads;
    Piece piece;

    auto start_totals = [&]() VISIT {
      if constexpr (kFindsValues) {
        const int slot = kFindsKeys ? shared.out_grad_gates.slot(n) : shared.out_grad_gates.await(n);
        start_weighted_rows(value_total, weights, shared.out_grads[slot]);
      }
      if constexpr (kFindsKeys) {
        start_weighted_rows(key_total, score_grads, shared.queries[shared.query_gates.slot(n)]);
      }
    };
    // The last of a step's totals still runs as the next step starts.
    auto& last_total = first_if<kFindsKeys>(key_total, value_total);
    auto release_last_operand = [&]() VISIT {
      kFindsKeys ? shared.query_gates.release(n - 1) : shared.out_grad_gates.release(n - 1);
    };

    Walk walk(block, block.query_tiles());
    if (Step step = walk.next()) {
      shared.key_gates.await(blocks);
      if (kFindsKeys) shared.value_gates.await(blocks);
      // A turn spans one step's totals and the next step's dot products.
      turn.take();
      do {
        const auto& queries = shared.queries[shared.query_gates.await(n)];
        start_dot_rows(scores, shared.keys[0], turn.group, queries);
        await_products<1>(last_total);
        if (steps) release_last_operand();
        if constexpr (kFindsKeys) {
          const auto& out_grads = shared.out_grads[shared.out_grad_gates.await(n)];
          start_dot_rows(grads, shared.values[0], turn.group, out_grads);
        }
        turn.pass();
        const ColumnRecords record_of(shared.records[shared.record_gates.await(n)]);
        const Step next = walk.next();
        kFindsKeys ? await_products<0>(scores, grads) : await_products<0>(scores);
        if (kFindsKeys && !next) shared.value_gates.release(blocks);
        if (!kFindsKeys) shared.query_gates.release(n);
        if (!kFindsValues) shared.out_grad_gates.release(n);

        Collector<Adder<Real>> adders{g, kFindsKeys};
        const auto pairs = block.pairs(step);
        differentiate(scores, grads, block.visibility, pairs, step.is_full, record_of, adders);
        adders.finish();
        shared.record_gates.release(n);
        weights.round_from(scores), score_grads.round_from(grads);

        if constexpr (kFindsQueries) {
          shared.query_pass.offer(n, score_grads);
          turn.take();
          if (!steps) {
            start_totals();
          } else {
            shared.query_pass.start(n - 1, piece, shared.keys[0], turn.group);
            start_totals();
            await_products<2>(piece);
            shared.query_pass.finish(n - 1, piece);
          }
        } else {
          turn.take();
          start_totals();
        }
        if constexpr (kFindsKeys && kFindsValues) {
          await_products<1>(value_total);
          shared.out_grad_gates.release(n);
        }
        if (key_reserve.is_due(++steps)) {
          await_products<0>(last_total);
          if (kFindsKeys) key_reserve.take(key_total.at, steps), pin(key_total.at);
          if (kFindsValues) value_reserve.take(value_total.at, steps), pin(value_total.at);
        }
        step = next, ++n;
      } while (step);
      turn.pass();

      if constexpr (kFindsQueries) {
        shared.query_pass.start(n - 1, piece, shared.keys[0], turn.group);
      }
      await_products<0>(last_total);
      release_last_operand(), shared.key_gates.release(blocks++);
      if constexpr (kFindsQueries) pin(piece.at), shared.query_pass.finish(n - 1, piece);
    }

    const HeadRows rows = KeyBlock(g.problem, agenda.item(round)).rows_to_write();
    if constexpr (kFindsKeys) {
      key_reserve.give(key_total.at, steps);
      key_total.scale(g.problem.scale);
      store_from_registers<kKeyWidth>(key_total, g.key_grad, rows, 0);
    }
    if constexpr (kFindsValues) {
      value_reserve.give(value_total.at, steps);
      store_from_registers<kValueWidth>(value_total, g.value_grad, rows, 0);
    }
  });
}

extern "C" __global__ void __launch_bounds__(kAllThreads, 1)
hopper_key_value_grad(const __grid_constant__ Fed<KeySideParams> h) {
  divide_roles<Shared>([&](Shared& shared) VISIT { produce(h, shared); },
                       [&](Shared& shared) VISIT { consume(h, shared); });
}
