// Merges the results over each split of the keys, a block to a query.
#include "softmax.cuh"

RECORD(MergeParams);

extern "C" __global__ void merge_splits(const __grid_constant__ MergeParams p) {
  const int heads = p.layout.key_heads * p.layout.group.value, rows = p.layout.queries.longest;
  const Query query = {int(blockIdx.x % heads), int(blockIdx.x / heads % rows)};
  const Sequence sequence(p.layout, blockIdx.x / heads / rows);
  if (sequence.is_bad() || query.index >= sequence.queries.length) return;
  auto entry = [&](int split) { return split * p.layout.batch + sequence.b; };
  auto state = [&](int split) {
    return *p.partials.state.at<Softmax>(entry(split), query.index, query.head);
  };

  Softmax whole = Softmax::empty();
  for (int split = lane_index(); split < p.splits; split += 32) whole.merge(state(split));
  whole.raise(max_over_lanes(whole.maximum));
  whole.sum = sum_over_lanes(whole.sum);
  const Real factor = finish(whole, p.results, sequence, query, threadIdx.x == 0);

  const Matrix& out = p.results.out;
  for (int feature = threadIdx.x; feature < out.width; feature += blockDim.x) {
    Real total = 0;
    _Pragma("unroll 8") for (int split = 0; split < p.splits; ++split) {
      const Real* part = p.partials.out.array.at<Real>(entry(split), query.index, query.head);
      total += whole.weight(state(split).maximum) * part[feature];
    }
    char* address = sequence.row_of<char>(out.array, query) + feature * out.array.strides[3];
    *reinterpret_cast<Element*>(address) = narrow<Element>(total * factor);
  }
}
