// The fused step of lowering/step.py: bias, activation, gate, dropout, residual and norm.
#include "dropout.cuh"
#include "quads.cuh"

constexpr int kRelu = 1, kGelu = 2, kSilu = 3;
constexpr int kStrip = 4 * 32;  // the columns that a warp covers at once

RECORD(StepTensors);

RECORD(StepParams);

INLINE Real parameter(const Floats<1>& array, int column, Real absent) {
  return array.given() ? array.read<Real>(column) : absent;
}

struct Activated {
  Real value, slope;
};

INLINE Activated activate(int activation, Real x) {
  if (activation == kRelu) return {x < 0 ? 0 : x, Real(x > 0)};
  if (activation == kSilu) return {x / (1 + exponential(-x)), 0};
  if (activation != kGelu) return {x, 1};
  const Real below = Real(0.5) + Real(0.5) * erf(x * Real(0.70710678118654752));
  return {x * below, below + x * exponential(Real(-0.5) * x * x) * Real(0.39894228040143268)};
}

struct Moments {
  Real mean = 0, inverse_deviation = 1;

  INLINE Real normalised(Real x) const { return (x - mean) * inverse_deviation; }
};

// A row as the norm receives it. Each pass computes it again, from the cache.
struct Row {
  const StepParams& p;
  i64 row;
  DropoutKey key = {};

  INLINE Row(const StepParams& p, i64 row) : p(p), row(row) {
    if (p.dropout.seed_offset) key = p.dropout.key(0, 0, row, p.flip);
  }

  INLINE StoredRow of(const Strided<2>& array) const { return {array, p.columns, row}; }

  INLINE Real drop(Real x, int column) const {
    return !p.dropout.seed_offset || p.dropout.keeps(key, column) ? x * p.gain : 0;
  }

  // Calls `visit(n, value, the activation's slope)` for each column `first + n` of a quad.
  template <class Visit>
  INLINE void each(int first, Visit visit) const {
    const Quad x = of(p.x).load(first);
    const Quad gated = p.gated.data ? of(p.gated).load(first) : Quad{};
    const Quad residual = p.residual.data ? of(p.residual).load(first) : Quad{};
    UNROLL for (int n = 0; n < 4; ++n) {
      if (first + n >= p.columns) continue;
      Activated a = activate(p.activation, x.at[n] + parameter(p.bias, first + n, 0));
      if (p.gated.data) a.value *= gated.at[n] + parameter(p.gated_bias, first + n, 0);
      visit(n, residual.at[n] * p.residual_gain + drop(a.value, first + n), a.slope);
    }
  }

  template <class Term>
  INLINE Real mean_of(Term term) const {
    Real sum = 0;
    for (int first = 4 * lane_index(); first < p.columns; first += kStrip) {
      each(first, [&](int, Real value, Real) { sum += term(value); });
    }
    return sum_over_lanes(sum) / p.columns;
  }

  INLINE Moments moments() const {
    const Real mean = p.centres ? mean_of([](Real x) { return x; }) : 0;
    const Real variance = mean_of([&](Real x) { return (x - mean) * (x - mean); });
    return {mean, rsqrt(variance + p.epsilon)};
  }
};

// A warp takes a whole row if there is a norm, and otherwise one strip of it.
extern "C" __global__ void step_forward(const StepParams p) {
  const int pieces = p.has_norm ? 1 : ceil_div(p.columns, kStrip);
  if (warp_task() >= p.rows * pieces) return;
  const Row row(p, warp_task() / pieces);
  const Moments moments = p.has_norm ? row.moments() : Moments{};
  const int start = warp_task() % pieces * kStrip, end = p.has_norm ? p.columns : start + kStrip;
  for (int first = start + 4 * lane_index(); first < end; first += kStrip) {
    Quad out = {};
    row.each(first, [&](int n, Real value, Real) {
      out.at[n] = moments.normalised(value) * parameter(p.scale, first + n, 1) +
                  parameter(p.shift, first + n, 0);
    });
    row.of(p.out).store(first, out);
  }
}

// What the norm's gradient needs from the rest of a row.
struct RowSummary {
  Moments moments;
  Real mean_grad = 0, mean_product = 0;
};

RECORD(StepGradParams);

extern "C" __global__ void step_summarise(const StepGradParams g) {
  const StepParams& p = g.step;
  if (warp_task() >= p.rows) return;
  const Row row(p, warp_task());
  const Moments moments = row.moments();
  Real grads = 0, products = 0;
  for (int first = 4 * lane_index(); first < p.columns; first += kStrip) {
    const Quad out_grad = row.of(g.grads.out).load(first);
    row.each(first, [&](int n, Real value, Real) {
      const Real grad = out_grad.at[n] * parameter(p.scale, first + n, 1);
      grads += grad;
      products += grad * moments.normalised(value);
    });
  }
  const RowSummary summary = {
      moments, sum_over_lanes(grads) / p.columns, sum_over_lanes(products) / p.columns};
  if (lane_index() == 0) g.summaries[row.row] = summary;
}

// A warp goes down one strip of a band of rows, so that the column sums have a fixed order.
extern "C" __global__ void step_backward(const StepGradParams g) {
  const StepParams& p = g.step;
  const int strips = ceil_div(p.columns, kStrip);
  const i64 band = warp_task() / strips;
  const int first = warp_task() % strips * kStrip + 4 * lane_index();
  if (band >= g.bands) return;
  Quad sums[3] = {};
  for (i64 index = band * g.band_rows; index < lesser((band + 1) * g.band_rows, p.rows); ++index) {
    const Row row(p, index);
    const RowSummary summary = p.has_norm ? g.summaries[index] : RowSummary{};
    const Quad out_grad = row.of(g.grads.out).load(first);
    Quad residual_grad = {}, x_grad = {};
    row.each(first, [&](int n, Real value, Real slope) {
      Real grad = out_grad.at[n];
      if (p.has_norm) {
        const Real normalised = summary.moments.normalised(value);
        sums[1].at[n] += grad * normalised;
        sums[2].at[n] += grad;
        grad = grad * parameter(p.scale, first + n, 1) - summary.mean_grad;
        grad = (grad - normalised * summary.mean_product) * summary.moments.inverse_deviation;
      }
      residual_grad.at[n] = grad;
      x_grad.at[n] = row.drop(grad, first + n) * slope;
      sums[0].at[n] += x_grad.at[n];
    });
    if (g.grads.residual.data) row.of(g.grads.residual).store(first, residual_grad);
    row.of(g.grads.x).store(first, x_grad);
  }
  UNROLL for (int which = 0; which < 3; ++which) {
    Real* partial = g.partial_sums + (band * 3 + which) * p.columns;
    UNROLL for (int n = 0; n < 4; ++n) {
      if (first + n < p.columns) partial[first + n] = sums[which].at[n];
    }
  }
}

extern "C" __global__ void step_sum_bands(const StepGradParams g) {
  const i64 column = warp_task() * 32 + lane_index(), columns = g.step.columns;
  auto sum = [&](int which, const Floats<1>& grad) {
    if (column >= columns || !grad.given()) return;
    double total = 0;
    for (i64 band = 0; band < g.bands; ++band) {
      total += g.partial_sums[(band * 3 + which) * columns + column];
    }
    grad.write(Real(total), column);
  };
  sum(0, g.grads.bias), sum(1, g.grads.scale), sum(2, g.grads.shift);
}
