// Softmax as a state that is updated, merged and finished. Only this file knows of empty rows.
#pragma once
#include "reserve.cuh"
#include "sequence.cuh"

// A weight is exp(score - maximum) / sum. Where a `unit` is given, scores are multiples of it.
struct alignas(2 * sizeof(Real)) Softmax {
  Real maximum, sum;

  static INLINE Softmax empty() { return {-infinite(), 0}; }

  INLINE bool is_empty() const { return sum == 0; }
  INLINE Real shift() const { return maximum == -infinite() ? 0 : maximum; }
  INLINE Real inverse_sum() const { return is_empty() ? 0 : 1 / sum; }
  INLINE Real weight(Real score, Real unit = 1) const { return exponential(score - shift(), unit); }

  // Makes room for a larger score, and returns what earlier weights must be multiplied by.
  INLINE Real raise(Real score, Real unit = 1) {
    const Real before = maximum;
    maximum = fmax(maximum, score);
    const Real factor = weight(before, unit);
    sum *= factor;
    return factor;
  }

  INLINE Real merge(Softmax other) {
    const Real factor = raise(other.maximum);
    sum += other.sum * weight(other.maximum);
    return factor;
  }
};

// A `Reserve` for some rows' softmax and weighted sums, which follows their maxima.
template <int kRowCount, int kCount, unsigned kPeriod>
class SoftmaxReserve {
 public:
  using Rows = Softmax[kRowCount];
  using Sums = Real[kRowCount][kCount];

  INLINE void take(Rows& rows, Sums& sums, unsigned steps, Real unit = 1) {
    if (!outputs.is_due(steps)) return;
    catch_up(rows, unit, steps > kPeriod);
    outputs.take(sums, steps);
    with_totals(rows, [&](auto& totals) VISIT { weights.take(totals, steps); });
  }

  INLINE void give(Rows& rows, Sums& sums, unsigned steps, Real unit = 1) {
    if (!outputs.is_used(steps)) return;
    catch_up(rows, unit, true);
    outputs.give(sums, steps);
    with_totals(rows, [&](auto& totals) VISIT { weights.give(totals, steps); });
  }

 private:
  INLINE void catch_up(const Rows& rows, Real unit, bool is_filled) {
    UNROLL for (int r = 0; r < kRowCount; ++r) {
      if (is_filled && maxima[r] != rows[r].maximum) {
        const Real factor = rows[r].weight(maxima[r], unit);
        outputs.scale_row(r, factor), weights.scale_row(r, factor);
      }
      maxima[r] = rows[r].maximum;
    }
  }

  template <class Change>
  static INLINE void with_totals(Rows& rows, Change change) {
    Real totals[kRowCount][1];
    UNROLL for (int r = 0; r < kRowCount; ++r) totals[r][0] = rows[r].sum;
    change(totals);
    UNROLL for (int r = 0; r < kRowCount; ++r) rows[r].sum = totals[r][0];
  }

  Reserve<kRowCount, kCount, kPeriod> outputs;
  Reserve<kRowCount, 1, kPeriod> weights;
  Real maxima[kRowCount];
};

// Counts the sink, writes the query's state and log-sum-exp if `writes`, and returns what its
// weighted sum of values must be multiplied by.
INLINE Real finish(Softmax softmax, const Results& results, const Sequence& sequence, Query query,
                   bool writes) {
  const Real factor =
      results.sinks.given() ? softmax.merge({results.sinks.read<Real>(query.head), 1}) : 1;
  if (writes && results.state.data) {
    char* state = sequence.row_of<char>(results.state, query);
    *reinterpret_cast<Real*>(state) = softmax.maximum;
    *reinterpret_cast<Real*>(state + results.state.strides[3]) = softmax.sum;
  }
  if (writes && results.lse.data) {
    *sequence.row_of<Real>(results.lse, query) = softmax.maximum + log(softmax.sum);
  }
  return factor * softmax.inverse_sum();
}

// The whole block writes NaN to the results of sequence `b`, in some heads.
INLINE void spoil_results(const Results& results, const Layout& layout, int b, int first_head,
                          int heads) {
  const Matrix& out = results.out;
  spoil<Element>(out.array, out.width, layout.queries, b, layout.batch, first_head, heads);
  spoil<Real>(results.state, 2, layout.queries, b, layout.batch, first_head, heads);
  spoil<Real>(results.lse, 1, layout.queries, b, layout.batch, first_head, heads);
}

INLINE Softmax saved_softmax(const Results& results, const Sequence& sequence, Query query) {
  const char* state = sequence.row_of<char>(results.state, query);
  return {*reinterpret_cast<const Real*>(state),
          *reinterpret_cast<const Real*>(state + results.state.strides[3])};
}

// Turns a tile's scores into unnormalised weights, rescaling `out` as the maxima grow. Each of the
// kLanes lanes that share a row keeps its own part of the sum. A maximum may lag by `slack`, which
// spares most tiles the rescaling.
template <int kLanes, int kRows, int kScores, int kOutputs>
INLINE void update(Softmax (&softmax)[kRows], Real (&scores)[kRows][kScores],
                   Real (&out)[kRows][kOutputs], Real unit, Real slack) {
  Real peaks[kRows];
  bool grows = false;
  UNROLL for (int r = 0; r < kRows; ++r) {
    peaks[r] = scores[r][0];
    UNROLL for (int c = 1; c < kScores; ++c) peaks[r] = fmax(peaks[r], scores[r][c]);
    grows |= (peaks[r] - softmax[r].maximum) * unit > slack;
  }
  if (__any_sync(kAllLanes, grows)) {
    UNROLL for (int r = 0; r < kRows; ++r) {
      const Real factor = softmax[r].raise(max_over_lanes<kLanes>(peaks[r]), unit);
      UNROLL for (int c = 0; c < kOutputs; ++c) out[r][c] *= factor;
    }
  }
  UNROLL for (int r = 0; r < kRows; ++r) {
    UNROLL for (int c = 0; c < kScores; ++c) {
      scores[r][c] = softmax[r].weight(scores[r][c], unit);
      softmax[r].sum += scores[r][c];
    }
  }
}
