// Merges the results over each split of the keys, a block to a query.
#include "schedule.cuh"
#include "softmax.cuh"

RECORD(MergeParams);

extern "C" __global__ void merge_splits(const __grid_constant__ MergeParams p) {
  const int splits = p.schedule.splits, tile = blockIdx.x / p.rows, row = blockIdx.x % p.rows;
  const Work work(p.layout, p.schedule, tile * splits * p.schedule.slabs);
  const Sequence sequence(p.layout, work.b);
  const GroupRows rows = work.query_rows(p.layout, p.schedule, sequence.queries, p.tile_height);
  if (sequence.is_bad() || rows.first < 0) return;
  const Query query = rows.query(row);
  if (query.index >= sequence.queries.length) return;
  auto state = [&](int split) { return *p.partials.state.at<Softmax>(tile * splits + split, row); };

  Softmax whole = Softmax::empty();
  for (int split = lane_index(); split < splits; split += 32) whole.merge(state(split));
  whole.raise(max_over_lanes(whole.maximum));
  whole.sum = sum_over_lanes(whole.sum);
  const Real factor = finish(whole, p.results, sequence, query, threadIdx.x == 0);

  const Matrix& out = p.results.out;
  for (int feature = threadIdx.x; feature < out.width; feature += blockDim.x) {
    Real total = 0;
    _Pragma("unroll 8") for (int split = 0; split < splits; ++split) {
      const Real* part = p.partials.out.array.at<Real>(tile * splits + split, row);
      total += whole.weight(state(split).maximum) * part[feature];
    }
    char* address = sequence.row_of<char>(out.array, query) + feature * out.array.strides[3];
    *reinterpret_cast<Element*>(address) = narrow<Element>(total * factor);
  }
}
