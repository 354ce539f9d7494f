// What the dK and dV kernels share besides `differentiate`.
#pragma once
#include "key_block.cuh"
#include "score_grads.cuh"

// Starts the copies of a tile of queries' records, among kWorkers neighbouring threads.
template <int kWorkers>
INLINE void fetch_records(QueryRecord* records, const Strided<3>& array, const HeadRows& rows) {
  constexpr int kParts = sizeof(QueryRecord) / 16, kChunks = kParts * kColumns;
  UNROLL for (int first = 0; first < kChunks; first += kWorkers) {
    const int chunk = first + unsigned(afresh(threadIdx.x)) % kWorkers;
    if (chunk >= kChunks) break;
    const Row row = rows(array, chunk / kParts);
    copy_async(reinterpret_cast<uint4*>(records) + chunk, row.address + chunk % kParts * 16,
               row.exists);
  }
}

// The records of a tile's columns, once they are in shared memory.
struct ColumnRecords {
  const QueryRecord* records;
  bool has_shifts = false;

  INLINE explicit ColumnRecords(const QueryRecord* records) : records(records) {
    UNROLL for (int first = 0; first < kColumns; first += 32) {
      has_shifts |= records[lesser(first + lane_index(), kColumns - 1)].shift != 0;
    }
    has_shifts = __any_sync(kAllLanes, has_shifts);
  }

  INLINE const QueryRecord& operator()(int, int c) const { return records[Scores::column(c)]; }
};

INLINE void spoil_outputs(const BackwardParams& g, const KeyBlock& block) {
  const Work& work = block.work;
  const Layout& layout = g.problem.layout;
  auto spoil_grad = [&](const Matrix& grad) VISIT {
    spoil<Element>(grad.array, grad.width, layout.keys, work.b, layout.batch, work.key_head, 1);
  };
  spoil_grad(g.key_grad), spoil_grad(g.value_grad);
}
