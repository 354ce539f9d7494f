// A warp's products with up to 32 rows picked from one head, where each lane names one row.
//
// Teams of 8 lanes read a row together, so the four teams go through the rows in turns.
#pragma once
#include "quads.cuh"
#include "reserve.cuh"

constexpr int kTeam = 8, kTeams = 32 / kTeam;
constexpr int kNoRow = -1;

// Which of a run of 32 entries this lane stands for. A short run then takes few turns.
INLINE int lane_entry() { return lane_index() % kTeam * kTeams + lane_index() / kTeam; }

struct Head {
  const Strided<4>& tensor;
  i64 batch, head;
  int size;

  INLINE StoredRow operator[](i64 row) const { return {tensor, size, batch, head, row}; }
};

struct Picked {
  int row;  // this lane's, or kNoRow
  int turns;

  INLINE Picked(int row, i64 entries_left)
      : row(row), turns(ceil_div(int(lesser<i64>(entries_left, 32)), kTeams)) {}

  // The `x` of the lane whose row this team reads in `turn`.
  template <class T>
  static INLINE T of_turn(int turn, T x) {
    return __shfl_sync(kAllLanes, x, lane_index() / kTeam * kTeam + turn);
  }

  // `fixed . head[row]` for this lane's row, or 0.
  INLINE Real dot(const StoredRow& fixed, const Head& head) const {
    Real own = 0;
    for (int turn = 0; turn < turns; ++turn) {
      const int current = of_turn(turn, row), size = current == kNoRow ? 0 : head.size;
      Real sum = 0;
      for (int first = lane_index() % kTeam * 4; first < size; first += 4 * kTeam) {
        const Quad a = fixed.load(first), b = head[current].load(first);
        UNROLL for (int n = 0; n < 4; ++n) sum += a.at[n] * b.at[n];
      }
      sum = sum_over_lanes<kTeam>(sum);
      if (lane_index() % kTeam == turn) own = sum;
    }
    return own;
  }
};

// A weighted sum of rows, over one panel of their features. Each team keeps its own part of it.
struct PanelSum {
  static constexpr int kQuads = 4, kFeatures = kQuads * 4 * kTeam;
  static constexpr unsigned kPeriod = kMostRoundings / 32;  // in runs of entries
  using Reserve = ::Reserve<1, 4 * kQuads, kPeriod>;
  int start;
  Real at[1][4 * kQuads] = {};

  INLINE explicit PanelSum(int panel) : start(panel * kFeatures) {}

  INLINE int feature(int quad) const { return start + (quad * kTeam + lane_index() % kTeam) * 4; }

  INLINE void scale(Real factor) {
    UNROLL for (Real& x : at[0]) x *= factor;
  }

  INLINE void add(Real weight, const Head& head, const Picked& picked) {
    for (int turn = 0; turn < picked.turns; ++turn) {
      const int current = Picked::of_turn(turn, picked.row);
      const Real factor = Picked::of_turn(turn, weight);
      UNROLL for (int quad = 0; quad < kQuads; ++quad) {
        if (current == kNoRow || feature(quad) >= head.size) continue;
        const Quad x = head[current].load(feature(quad));
        UNROLL for (int n = 0; n < 4; ++n) at[0][4 * quad + n] += factor * x.at[n];
      }
    }
  }

  INLINE void store(const StoredRow& row) {
    UNROLL for (int quad = 0; quad < kQuads; ++quad) {
      if (start + quad * kTeam * 4 >= row.size) continue;
      Quad sums;
      UNROLL for (int n = 0; n < 4; ++n) {
        Real& x = sums.at[n] = at[0][4 * quad + n];
        UNROLL for (int gap = kTeam; gap < 32; gap *= 2) x += __shfl_xor_sync(kAllLanes, x, gap);
      }
      if (lane_index() < kTeam) row.store(feature(quad), sums);
    }
  }
};
