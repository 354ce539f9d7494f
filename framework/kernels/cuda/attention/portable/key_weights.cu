// Each key's weights, summed over the queries of a head. A block owns a tile of keys, and `fold` of
// the heads that share them. Those take turns along a tile's columns, so few queries fill it, and
// each of a thread's sums stays with one head.
#include "columns.cuh"
#include "products.cuh"
#include "schedule.cuh"
#include "scores.cuh"
#include "softmax.cuh"

RECORD(KeyWeightsParams);

struct Shared {
  CacheTile<StoredKey, kRows, kKeyWidth> keys;
  Tile<Element, kColumns, kKeyWidth> queries;
};

using Sums = Real[kThreadRows][Scores::kRun];

// The last of a group's folds may have spare columns, which repeat its last head.
struct FoldRows {
  GroupRows rows;
  int last_head;

  INLINE Query query(int row) const {
    const Query q = rows.query(row);
    return {lesser(q.head, last_head), q.index};
  }

  INLINE Row operator()(const Strided<4>& array, int row) const { return rows(array, query(row)); }
};

struct FoldBlock {
  Work work;
  Visibility visibility;
  const Divisor& fold;
  int first_key, last_key, first_head, last_head;

  INLINE FoldBlock(const KeyWeightsParams& w)
      : work(w.problem.layout, w.schedule, blockIdx.x), visibility(w.problem, work.b), fold(w.fold) {
    const int group = w.problem.layout.group.value;
    first_key = work.rank * kRows;
    last_key = lesser(first_key + kRows, visibility.sequence.keys.length) - 1;
    first_head = work.key_head * group + work.slab * fold.value;
    last_head = lesser(first_head + fold.value, (work.key_head + 1) * group) - 1;
  }

  INLINE KeyRows key_rows() const { return {&visibility, work.key_head, first_key, false}; }
  INLINE int queries_in_tile() const { return fold.quotient(kColumns); }

  INLINE Range query_tiles() const {
    const Range queries = visibility.queries_seeing(first_key, last_key);
    if (queries.begin >= queries.end) return {0, 0};
    return {queries.begin / queries_in_tile(), ceil_div(queries.end, queries_in_tile())};
  }

  INLINE FoldRows query_rows(int tile) const {
    return {{&fold, visibility.sequence.queries, first_head, tile * kColumns}, last_head};
  }

  INLINE Box box(int first_tile, int last_tile) const {
    const int end = lesser((last_tile + 1) * queries_in_tile(), visibility.sequence.queries.length);
    return {first_head, last_head, first_tile * queries_in_tile(), end - 1, first_key, last_key};
  }

  INLINE Cover cover(int tile) const {
    const Cover cover = visibility.cover(box(tile, tile));
    const bool is_whole = (tile + 1) * queries_in_tile() <= visibility.sequence.queries.length;
    return {cover.some, cover.all && is_whole};
  }

  INLINE bool may_keep(int first_tile, int last_tile) const {
    return visibility.kept(box(first_tile, last_tile)).some;
  }

  struct Pairs {
    FoldRows columns;
    int first_key;

    INLINE Query query(int, int c) const { return columns.query(Scores::column(c)); }
    INLINE int key(int r, int) const { return first_key + fragment_row(r); }

    INLINE Range window(const Visibility& visibility, int r) const {
      const Range queries = visibility.queries_seeing(key(r, 0), key(r, 0));
      if (queries.begin >= queries.end || key(r, 0) >= visibility.sequence.keys.length) return {};
      const int fold = columns.rows.group->value, first = columns.rows.first;
      return {queries.begin * fold - first, queries.end * fold - first};
    }
  };
};

// A weight is exp(score - shift) * factor.
struct Normalisers {
  PerColumn<Real> shifts, factors;

  INLINE void load(const Results& results, const Sequence& sequence, const FoldRows& columns) {
    auto softmax = [&](int column) VISIT -> Softmax {
      const Query query = columns.query(column);
      if (query.index >= sequence.queries.length) return Softmax::empty();
      if (!results.lse.data) return saved_softmax(results, sequence, query);
      const Real lse = *sequence.row_of<Real>(results.lse, query);
      return {lse, Real(lse != -infinite())};
    };
    shifts.load([&](int column) VISIT { return softmax(column).shift(); });
    factors.load([&](int column) VISIT { return softmax(column).inverse_sum(); });
  }

  // A hidden key gets nothing, even from a row that is NaN.
  INLINE void add_weights(Sums& sums, const Scores& scores) const {
    Sums added = {};
    UNROLL for (int c = 0; c < Scores::kThreadColumns; ++c) {
      const Real shift = shifts[c], factor = factors[c];
      UNROLL for (int r = 0; r < kThreadRows; ++r) {
        const Real score = scores.at[r][c];
        if (score != -infinite()) added[r][c % Scores::kRun] += exponential(score - shift) * factor;
      }
    }
    UNROLL for (int r = 0; r < kThreadRows; ++r) {
      UNROLL for (int c = 0; c < Scores::kRun; ++c) sums[r][c] += added[r][c];
    }
  }
};

// Adds up the columns that are a multiple of `fold` apart, and writes them.
INLINE void store_sums(Sums& sums, const Strided<4>& array, const FoldBlock& block) {
  const int fold = block.fold.value;
  UNROLL for (int r = 0; r < kThreadRows; ++r) {
    if (fold < Scores::kRun) sums[r][0] += sums[r][Scores::kRun - 1];
    UNROLL for (int c = 0; c < Scores::kRun; ++c) {
      UNROLL for (int step = 1; step < kLanesPerRow; step *= 2) {
        if (step * Scores::kRun >= fold) sums[r][c] += __shfl_xor_sync(kAllLanes, sums[r][c], step);
      }
      const int head = block.first_head + Scores::column(c);
      const HeadRows rows = {block.visibility.sequence.keys, head, block.first_key};
      const Row row = rows(array, fragment_row(r));
      if (row.exists && head <= block.last_head) *reinterpret_cast<Real*>(row.address) = sums[r][c];
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
key_weights(const __grid_constant__ KeyWeightsParams w) {
  const Problem& p = w.problem;
  const FoldBlock block(w);
  const Work& work = block.work;
  const Sequence& sequence = block.visibility.sequence;
  if (sequence.is_bad()) {
    const int heads = p.layout.group.value, first = work.key_head * heads;
    if (work.is_first()) spoil<Real>(w.sums, 1, p.layout.keys, work.b, p.layout.batch, first, heads);
    return;
  }
  if (block.last_key < block.first_key) return;
  Walk walk(block, block.query_tiles());
  Step step = walk.next();
  if (!step) return;

  Shared& shared = shared_as<Shared>();
  Operand keys(shared.keys, p.key, block.key_rows());
  Operand queries(shared.queries, p.query, block.query_rows(0));
  keys.fetch(block.key_rows()), queries.fetch(block.query_rows(step.tile));
  Real key_scales[kThreadRows];
  UNROLL for (int r = 0; r < kThreadRows; ++r) {
    key_scales[r] = kKeyScales ? scale_of(p.key_scales, block.key_rows(), fragment_row(r)) : 1;
  }
  Normalisers normalisers;
  normalisers.load(w.results, sequence, block.query_rows(step.tile));
  keys.await();

  Sums sums = {};
  Reserve<kThreadRows, Scores::kRun, kMostRoundings> reserve;
  unsigned steps = 0;
  while (step) {
    Scores scores = dot_rows(keys, queries);
    const Step next = walk.next();
    __syncthreads();
    if (next) queries.fetch(block.query_rows(next.tile));

    UNROLL for (int r = 0; r < kThreadRows; ++r) scores.scale_row(r, key_scales[r]);
    apply_scale(scores, p.scale);
    const FoldBlock::Pairs pairs = {block.query_rows(step.tile), block.first_key};
    apply_hook_and_mask(scores, block.visibility, pairs, step.is_full);
    normalisers.add_weights(sums, scores);
    reserve.take(sums, ++steps);
    if (next) normalisers.load(w.results, sequence, block.query_rows(next.tile));
    step = next;
    queries.await();
  }
  reserve.give(sums, steps);
  store_sums(sums, w.sums, block);
}
