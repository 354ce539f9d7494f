// dQ as a sum over blocks of keys, which the dK and dV kernel adds to in a fixed order.
//
// A tile of dQ is two pieces of 64 x 64, one for each consumer group, and is kept in the order of
// their registers. Its counter says how many blocks of keys have added to it. The first one stores.
#pragma once
#include "hopper_products.cuh"
#include "key_side.cuh"

using Piece = Output<kPanelWidth>;

struct alignas(128) SumTile {
  Vector<float, 4> at[2][Piece::kThreadColumns / 2][128];

  template <class Visit>
  INLINE void pair_with(Piece& piece, Visit visit) {
    const unsigned thread = afresh(threadIdx.x);
    UNROLL for (int c = 0; c < Piece::kThreadColumns; c += 2) {
      visit(at[thread / 128][c / 2][thread % 128], &piece.at[0][c], &piece.at[1][c]);
    }
  }

  INLINE void store(Piece& piece) {
    pair_with(piece, [](Vector<float, 4>& four, float* upper, float* lower) VISIT {
      four = {upper[0], upper[1], lower[0], lower[1]};
    });
  }

  INLINE void load(Piece& piece) {
    pair_with(piece, [](Vector<float, 4> four, float* upper, float* lower) VISIT {
      upper[0] = four.at[0], upper[1] = four.at[1], lower[0] = four.at[2], lower[1] = four.at[3];
    });
  }
};

// Which 64 queries and which 64 features of a tile are a group's piece.
INLINE int query_panel(int group) { return kColumns > kPanelWidth ? group : 0; }
INLINE int feature_panel(int group) { return kColumns > kPanelWidth ? 0 : group; }

struct QuerySums {
  SumTile* tiles;
  unsigned* counters;  // zero before a launch

  // Each sequence starts a tile of its own, wherever its rows start.
  static INLINE i64 place(const Layout& layout, int b, const HeadRows& rows) {
    const u64 start = rows.span.entry * layout.queries.stored + rows.span.first;
    const i64 tile = start / kColumns + b + unsigned(rows.first) / kColumns;
    return tile * (layout.key_heads * layout.group.value) + rows.head;
  }
};

struct KeySideParams : BackwardParams {
  QuerySums query_sums;
};

// Passes tiles of sums from the consumers to global memory. Sending one takes longer than computing
// it, so two warps take turns, and two pairs of barriers guard the one buffer.
struct SumRelay {
  SumTile tile;
  Gates<2> gates;

  INLINE void init() { gates.init(1, kWarps); }

  INLINE void put(unsigned n, Piece& piece) {
    gates.reserve(n + 1);
    tile.store(piece);
    fence_async_proxy();
    gates.publish(n);
  }

  INLINE void send(unsigned n, const KeySideParams& g, const KeyBlock& block, Step step) {
    const HeadRows rows = block.query_rows(step.tile);
    const i64 place = QuerySums::place(g.problem.layout, block.work.b, rows);
    unsigned* counter = g.query_sums.counters + place;
    const int first_key = block.visibility.keys_seen_by(rows.first, rows.first).begin;
    const int earlier_blocks = block.work.rank - first_key / kRows;
    if (lane_index() == 0) {
      if (earlier_blocks) await_count(counter, earlier_blocks);
      gates.await(n);
      send_floats(g.query_sums.tiles[place].at[0][0][0].at, &tile, sizeof tile, earlier_blocks);
      await_departure();
    }
    gates.release(n);
    if (lane_index() == 0) count_arrival(counter);
  }
};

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

  INLINE void start(unsigned n, Piece& piece, const SwizzledTile<kRows, kKeyWidth>& keys,
                    int group) {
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

struct RoundingParams {
  Layout layout;
  Matrix query_grad;
  QuerySums query_sums;
  alignas(8) float scale;
  alignas(8) unsigned tiles;  // in a head of the longest sequence
};

// Scales and rounds the finished sums, a block to a tile.
extern "C" __global__ void round_query_sums(const __grid_constant__ RoundingParams p) {
  const Layout& layout = p.layout;
  const unsigned heads = layout.key_heads * layout.group.value, n = blockIdx.x / heads;
  const Sequence sequence(layout, n / p.tiles);
  HeadRows rows = {sequence.queries, int(blockIdx.x % heads), int(n % p.tiles) * kColumns};
  if (sequence.is_bad()) {
    if (rows.first > 0) return;
    return spoil<Element>(p.query_grad.array, p.query_grad.width, layout.queries, sequence.b,
                          layout.batch, rows.head, 1);
  }
  if (rows.first >= rows.span.length) return;
  const i64 place = QuerySums::place(layout, sequence.b, rows);
  Piece piece;
  if (p.query_sums.counters[place]) p.query_sums.tiles[place].load(piece);
  piece.scale(p.scale);
  const int group = threadIdx.x / 128;
  rows.first -= 64 * feature_panel(group);  // as a fragment counts rows through both groups
  store_from_registers<kPanelWidth>(piece, p.query_grad, rows, feature_panel(group));
}
