// Attention over a CSR pattern. A warp takes one row, and one panel of the features it writes.
#include "gather.cuh"
#include "softmax.cuh"

// Bool or float. 0 hides, and a negative value is a mistake.
struct KeepMask {
  MEMBERS(KeepMask);

  INLINE double operator()(i64 row, i64 column) const {
    if (numbers.given()) return numbers.read<double>(row, column);
    return !flags.given() || flags(row, column);
  }
};

RECORD(SparseTensors);

struct SparseParams {
  MEMBERS(SparseParams);

  INLINE i64 flat(i64 b, i64 h, i64 row) const { return (b * heads + h) * rows + row; }
  INLINE bool has_key(i64 column) const { return 0 <= column && column < keys; }
};

struct Task {
  int panel;
  i64 row, h, b;

  INLINE Task(int features, i64 rows, i64 heads) {
    const int panels = greater(ceil_div(features, PanelSum::kFeatures), 1);
    const i64 flat = warp_task() / panels;
    panel = warp_task() % panels, row = flat % rows;
    h = flat / rows % heads, b = flat / rows / heads;
  }
};

// A row's entries. A malformed row has none.
struct Entries {
  i64 start, end;
  bool malformed;

  INLINE Entries(const SparseParams& p, const Task& t)
      : start(p.offsets(t.b, t.h, t.row)), end(p.offsets(t.b, t.h, t.row + 1)) {
    malformed = start < 0 || end < start || end > p.entries || (t.row == 0 && start != 0);
    if (malformed) start = end = 0;
  }
};

enum class Sight { kHidden, kVisible, kBad };

INLINE Sight sight(const SparseParams& p, i64 b, i64 row, i64 column) {
  if (!p.has_key(column)) return Sight::kBad;
  const double by_key = p.key_mask(b, column), by_pair = p.pair_mask(row, column);
  if (by_key < 0 || by_pair < 0) return Sight::kBad;
  return by_key == 0 || by_pair == 0 ? Sight::kHidden : Sight::kVisible;
}

// Calls `visit(picked keys, score)` on a row's entries, 32 at a time.
template <class Visit>
INLINE void each_score(const SparseParams& p, const Task& t, const Entries& entries, Visit visit) {
  const Head keys = {p.key, t.b, t.h / p.group, p.size};
  const StoredRow query(p.query, p.size, t.b, t.h, t.row);
  for (i64 first = entries.start; first < entries.end; first += 32) {
    const bool stored = first + lane_entry() < entries.end;
    const i64 column = stored ? p.columns(t.b, t.h, first + lane_entry()) : 0;
    const Sight seen = stored ? sight(p, t.b, t.row, column) : Sight::kHidden;
    const Picked picked(seen == Sight::kVisible ? int(column) : kNoRow, entries.end - first);
    const Real score = picked.dot(query, keys) * p.scale;
    const Real unseen = seen == Sight::kBad ? not_a_number() : -infinite();
    visit(picked, seen == Sight::kVisible ? score : unseen);
  }
}

extern "C" __global__ void sparse_forward(const SparseParams p) {
  const Task t(p.value_size, p.rows, p.heads);
  if (t.b >= p.batch) return;
  const Entries entries(p, t);
  const Head values = {p.value, t.b, t.h / p.group, p.value_size};
  Softmax rows[1] = {Softmax::empty()}, &softmax = rows[0];
  if (entries.malformed) softmax.sum = not_a_number();
  PanelSum out(t.panel);
  SoftmaxReserve<1, 4 * PanelSum::kQuads, PanelSum::kPeriod> reserve;
  unsigned steps = 0;
  each_score(p, t, entries, [&](const Picked& picked, Real score) {
    out.scale(softmax.raise(max_over_lanes(score)));
    const Real weight = softmax.weight(score);
    softmax.sum += sum_over_lanes(weight);
    out.add(weight, values, picked);
    reserve.take(rows, out.at, ++steps);
  });
  reserve.give(rows, out.at, steps);
  out.scale(softmax.inverse_sum());
  out.store(StoredRow(p.out, p.value_size, t.b, t.h, t.row));
  if (p.states && t.panel == 0 && lane_index() == 0) p.states[p.flat(t.b, t.h, t.row)] = softmax;
}

struct SparseGradParams {
  MEMBERS(SparseGradParams);

  INLINE i64 pattern(i64 b, i64 h) const {
    return b % pattern_batch * pattern_heads + h % pattern_heads;
  }

  INLINE i64 cell(i64 b, i64 h, i64 column, i64 row) const {
    return (pattern(b, h) * problem.keys + column) * problem.rows + row;
  }

  INLINE i64 cells_below(i64 cell) const {
    i64 low = 0, high = pattern_batch * pattern_heads * problem.entries;
    while (low < high) {
      const i64 middle = (low + high) / 2;
      if (cells[middle] < cell) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }
};

// `cells` arrives full of the largest value, which unused entries keep.
extern "C" __global__ void sparse_list_cells(const SparseGradParams g) {
  const SparseParams& p = g.problem;
  const Task t(1, p.rows, g.pattern_heads);
  if (t.b >= g.pattern_batch) return;
  const Entries entries(p, t);
  for (i64 entry = entries.start + lane_index(); entry < entries.end; entry += 32) {
    const i64 column = p.columns(t.b, t.h, entry);
    // Atomic only because offsets that are out of order can make two rows share an entry.
    i64* cell = g.cells + g.pattern(t.b, t.h) * p.entries + entry;
    if (p.has_key(column)) atomicMin(cell, g.cell(t.b, t.h, column, t.row));
  }
}

extern "C" __global__ void sparse_query_grad(const SparseGradParams g) {
  const SparseParams& p = g.problem;
  const Task t(p.size, p.rows, p.heads);
  if (t.b >= p.batch) return;
  const Head keys = {p.key, t.b, t.h / p.group, p.size};
  const Head values = {p.value, t.b, t.h / p.group, p.value_size};
  const StoredRow out_grad(g.grads.out, p.value_size, t.b, t.h, t.row);
  const i64 flat = p.flat(t.b, t.h, t.row);
  const Real delta = Picked(t.row, 1).dot(out_grad, {p.out, t.b, t.h, p.value_size});
  if (t.panel == 0 && lane_index() == 0) g.deltas[flat] = delta;

  const Real row_delta = __shfl_sync(kAllLanes, delta, 0);
  const Softmax softmax = p.states[flat];
  PanelSum query_grad(t.panel);
  PanelSum::Reserve reserve;
  unsigned steps = 0;
  each_score(p, t, Entries(p, t), [&](const Picked& picked, Real score) {
    const Real weight_grad = picked.dot(out_grad, values);
    query_grad.add(softmax.weight(score) * (weight_grad - row_delta), keys, picked);
    reserve.take(query_grad.at, ++steps);
  });
  reserve.give(query_grad.at, steps);
  query_grad.scale(softmax.inverse_sum() * p.scale);
  query_grad.store(StoredRow(g.grads.query, p.size, t.b, t.h, t.row));
}

// Here a task's row is a key, and its head a key head.
extern "C" __global__ void sparse_key_grad(const SparseGradParams g) {
  const SparseParams& p = g.problem;
  const Task t(greater(p.size, p.value_size), p.keys, p.heads / p.group);
  if (t.b >= p.batch) return;
  const StoredRow key(p.key, p.size, t.b, t.h, t.row);
  const StoredRow value(p.value, p.value_size, t.b, t.h, t.row);
  PanelSum key_grad(t.panel), value_grad(t.panel);
  PanelSum::Reserve key_reserve, value_reserve;
  unsigned steps = 0;
  for (i64 h = t.h * p.group; h < (t.h + 1) * p.group; ++h) {
    const Head queries = {p.query, t.b, h, p.size}, out_grads = {g.grads.out, t.b, h, p.value_size};
    const i64 base = g.cell(t.b, h, t.row, 0), end = g.cells_below(base + p.rows);
    for (i64 first = g.cells_below(base); first < end; first += 32) {
      const bool stored = first + lane_entry() < end;
      const int row = stored ? g.cells[first + lane_entry()] - base : 0;
      const bool visible = stored && sight(p, t.b, row, t.row) == Sight::kVisible;
      const Picked picked(visible ? row : kNoRow, end - first);
      const i64 flat = p.flat(t.b, h, row);
      const Real score = picked.dot(key, queries) * p.scale;
      const Real weight = p.states[flat].weight(score) * p.states[flat].inverse_sum();
      key_grad.add(weight * (picked.dot(value, out_grads) - g.deltas[flat]), queries, picked);
      value_grad.add(weight, out_grads, picked);
      ++steps;
      key_reserve.take(key_grad.at, steps), value_reserve.take(value_grad.at, steps);
    }
  }
  key_reserve.give(key_grad.at, steps), value_reserve.give(value_grad.at, steps);
  key_grad.scale(p.scale);
  key_grad.store(StoredRow(g.grads.key, p.size, t.b, t.h, t.row));
  value_grad.store(StoredRow(g.grads.value, p.value_size, t.b, t.h, t.row));
}
