// key_value_grad.cu on Hopper. With kOnePass it also finds dQ, so that backward takes five products.
//
// Two totals leave no registers to overlap a group's own steps, so only the other group's products
// keep the tensor cores busy meanwhile.
#include "hopper_query_sums.cuh"

// dQ needs both groups' dS, so it is found a step late, when neither has to wait for the other.
template <bool kWanted, int kWidth = kColumns>
struct QueryPass {
  static_assert(kConsumerGroups == 2 && kWidth * kKeyWidth == 2 * kPanelWidth * kPanelWidth);

  SwizzledTile<kRows, kWidth> score_grads[2];
  SumRelay relay;
  Gates<2> gates;

  INLINE void init() { relay.init(), gates.init(kWarps, kWarps); }

  INLINE void offer(unsigned n, const Weights& grads) {
    grads.store_to(score_grads[gates.reserve(n)]);
    gates.publish(n);
  }

  INLINE void start(unsigned n, Piece& piece, const SwizzledTile<kRows, kKeyWidth>& keys, int group) {
    group = afresh(group);
    start_dot_columns(piece, score_grads[gates.await(n)], query_panel(group), keys,
                      feature_panel(group));
  }

  INLINE void finish(unsigned n, Piece& piece) { gates.release(n), relay.put(n, piece); }
};

template <int kWidth>
struct QueryPass<false, kWidth> {
  INLINE void init() {}
};

// dO is needed later than Q and is done with sooner.
constexpr int kOutGradStages = kOnePass ? 2 : kStages;

template <bool kWithQueries>
struct Tiles {
  SwizzledTile<kRows, kKeyWidth> keys[1];
  SwizzledTile<kRows, kValueWidth> values[1];
  SwizzledTile<kColumns, kKeyWidth> queries[kStages];
  SwizzledTile<kColumns, kValueWidth> out_grads[kOutGradStages];
  QueryPass<kWithQueries> query_pass;
  QueryRecord records[2][kColumns];
  Gates<1> key_gates, value_gates;
  Gates<kStages> query_gates;
  Gates<kOutGradStages> out_grad_gates;
  Gates<2, true> record_gates;
  Turns turns;
  Agenda agenda;

  INLINE void init() {
    key_gates.init(kWarps), value_gates.init(kWarps);
    query_gates.init(kWarps), out_grad_gates.init(kWarps), record_gates.init(kWarps);
    query_pass.init(), turns.init(), agenda.init();
  }
};

template <class Shared>
INLINE void produce(const Fed<KeySideParams>& h, Shared& shared) {
  const KeySideParams& g = h.own;
  const Problem& p = g.problem;
  const Feeds& feeds = h.feeds;
  const int role = producer_index();
  unsigned blocks = 0, n = 0;
  shared.agenda.template produce<KeyBlock>(h, role == 0, [&](const KeyBlock& whole, unsigned round) VISIT {
    Walk walk(whole, whole.query_tiles());
    auto block = [&]() VISIT { return KeyBlock(p, shared.agenda.item(round)); };
    // Keys and values come after the first queries, as they must wait for the last item to end.
    for (bool is_first = true; const Step step = walk.next(); is_first = false, ++n) {
      if (role == 0) {
        deliver(shared.queries, shared.query_gates, n, p, p.query, feeds.query,
                block().query_rows(step.tile));
        if (!is_first) continue;
        deliver(shared.keys, shared.key_gates, blocks++, p, p.key, feeds.key,
                block().rows_to_read());
      } else if (role == 1) {
        deliver(shared.out_grads, shared.out_grad_gates, n, p, g.out_grad, feeds.out_grad,
                block().query_rows(step.tile));
        const int slot = shared.record_gates.reserve(n);
        fetch_records<32>(shared.records[slot], g.records, block().query_rows(step.tile));
        arrive_after_copies(&shared.record_gates.filled[slot]);
        if (!is_first) continue;
        deliver(shared.values, shared.value_gates, blocks++, p, p.value, feeds.value,
                block().rows_to_read());
      } else if constexpr (kOnePass) {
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
  shared.agenda.template consume<KeyBlock>(h, [&](const KeyBlock& block, unsigned round) VISIT {
    const int slab = block.work.slab;
    Output<kKeySlab> key_total;
    Output<kValueSlab> value_total;
    OutputReserve<kKeySlab> key_reserve;
    OutputReserve<kValueSlab> value_reserve;
    unsigned steps = 0;
    Scores scores, grads;
    Weights weights, score_grads;
    Piece piece;

    auto start_totals = [&]() VISIT {
      const auto& queries = shared.queries[shared.query_gates.slot(n)];
      const auto& out_grads = shared.out_grads[shared.out_grad_gates.slot(n)];
      start_weighted_rows<kValueSlab>(value_total, weights, out_grads, slab);
      start_weighted_rows<kKeySlab>(key_total, score_grads, queries, slab);
    };

    Walk walk(block, block.query_tiles());
    Step step = walk.next();
    if (step) {
      shared.key_gates.await(blocks), shared.value_gates.await(blocks);
      // A turn spans one step's totals and the next step's dot products.
      turn.take();
      do {
        start_dot_rows(scores, shared.keys[0], turn.group, shared.queries[shared.query_gates.await(n)]);
        await_products<1>(key_total);
        if (steps) shared.query_gates.release(n - 1);
        start_dot_rows(grads, shared.values[0], turn.group,
                       shared.out_grads[shared.out_grad_gates.await(n)]);
        turn.pass();
        const ColumnRecords record_of(shared.records[shared.record_gates.await(n)]);
        const Step next = walk.next();
        await_products<0>(scores, grads);
        if (!next) shared.value_gates.release(blocks);

        Collector<Adder<Real>> adders{g, slab == 0};
        const auto pairs = block.pairs(step);
        differentiate(scores, grads, block.visibility, pairs, step.is_full, record_of, adders);
        adders.finish();
        shared.record_gates.release(n);
        weights.round_from(scores), score_grads.round_from(grads);

        if constexpr (kOnePass) {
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
        await_products<1>(value_total);
        shared.out_grad_gates.release(n++);
        if (key_reserve.is_due(++steps)) {
          await_products<0>(key_total);
          key_reserve.take(key_total.at, steps), value_reserve.take(value_total.at, steps);
          pin(key_total.at), pin(value_total.at);
        }
        step = next;
      } while (step);
      turn.pass();

      if constexpr (kOnePass) shared.query_pass.start(n - 1, piece, shared.keys[0], turn.group);
      await_products<0>(key_total);
      shared.query_gates.release(n - 1), shared.key_gates.release(blocks++);
      if constexpr (kOnePass) pin(piece.at), shared.query_pass.finish(n - 1, piece);
    }

    key_reserve.give(key_total.at, steps), value_reserve.give(value_total.at, steps);
    key_total.scale(g.problem.scale);
    const KeyBlock again(g.problem, shared.agenda.item(round));
    const HeadRows rows = again.rows_to_write();
    store_from_registers<kKeySlab>(key_total, g.key_grad, rows, again.work.slab);
    store_from_registers<kValueSlab>(value_total, g.value_grad, rows, again.work.slab);
  });
}

extern "C" __global__ void __launch_bounds__(kAllThreads, 1)
hopper_key_value_grad(const __grid_constant__ Fed<KeySideParams> h) {
  using Shared = Tiles<kOnePass>;
  divide_roles<Shared>([&](Shared& shared) VISIT { produce(h, shared); },
                       [&](Shared& shared) VISIT { consume(h, shared); });
}
