// What the dQ kernels share besides `differentiate`.
#pragma once
#include "query_block.cuh"
#include "score_grads.cuh"

// The records of a thread's rows.
struct RowRecords {
  QueryRecord records[kThreadRows] = {};

  INLINE RowRecords(const BackwardParams& g, const QueryBlock& block) {
    const Sequence& sequence = block.visibility.sequence;
    UNROLL for (int r = 0; r < kThreadRows; ++r) {
      const Query query = block.query(r);
      if (block.has(query)) records[r] = *sequence.row_of<QueryRecord>(g.records, query);
    }
  }

  INLINE const QueryRecord& operator()(int r, int) const { return records[r]; }
};

INLINE void spoil_outputs(const BackwardParams& g, const QueryBlock& block) {
  const Work& work = block.work;
  const Layout& layout = g.problem.layout;
  const int heads = layout.group.value;
  spoil<Element>(g.query_grad.array, g.query_grad.width, layout.queries, work.b, layout.batch,
                 work.key_head * heads, heads);
}
