// What the dK and dV kernels share besides `differentiate`.
#pragma once
#include "key_block.cuh"
#include "score_grads.cuh"

// Starts the copies of a tile of queries' records, among kWorkers neighbouring threads.
template <int kWorkers>
INLINE void fetch_records(QueryRecord* records, const Strided<3>& array, const HeadRows& rows) {
  UNROLL for (int first = 0; first < 2 * kColumns; first += kWorkers) {
    const int chunk = first + unsigned(afresh(threadIdx.x)) % kWorkers;
    if (chunk >= 2 * kColumns) break;
    const Row row = rows(array, chunk / 2);
    copy_async(reinterpret_cast<uint4*>(records) + chunk, row.address + chunk % 2 * 16, row.exists);
  }
}

INLINE void spoil_outputs(const BackwardParams& g, const KeyBlock& block) {
  const Work& work = block.work;
  const Layout& layout = g.problem.layout;
  auto spoil_grad = [&](const Matrix& grad) VISIT {
    spoil<Element>(grad.array, grad.width, layout.keys, work.b, layout.batch, work.key_head, 1);
  };
  spoil_grad(g.key_grad), spoil_grad(g.value_grad);
}
