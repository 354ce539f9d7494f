// The first step of backward: each query's record, and its share of its sink's gradient.
#include "query_record.cuh"
#include "softmax.cuh"

RECORD(QueryRecordsParams);

constexpr int kLanesPerQuery = 8;

// This lane's part of the dot product of two rows.
INLINE Real partial_dot(const Matrix& a, const char* a_row, const Matrix& b, const char* b_row) {
  const int lane = threadIdx.x % kLanesPerQuery;
  Real total = 0;
  if (a.in_chunks && b.in_chunks) {
    constexpr int kChunk = 16 / sizeof(Element);
    using Chunk = Vector<Element, kChunk>;
    for (int n = lane; n < a.width / kChunk; n += kLanesPerQuery) {
      const Chunk x = reinterpret_cast<const Chunk*>(a_row)[n];
      const Chunk y = reinterpret_cast<const Chunk*>(b_row)[n];
      UNROLL for (int m = 0; m < kChunk; ++m) total += widen(x.at[m]) * widen(y.at[m]);
    }
    return total;
  }
  for (int n = lane; n < a.width; n += kLanesPerQuery) {
    total += widen(*reinterpret_cast<const Element*>(a_row + n * a.array.strides[3])) *
             widen(*reinterpret_cast<const Element*>(b_row + n * b.array.strides[3]));
  }
  return total;
}

extern "C" __global__ void make_query_records(const __grid_constant__ QueryRecordsParams p) {
  const Sequence sequence(p.layout, blockIdx.x / p.blocks_per_sequence);
  if (sequence.is_bad()) return;
  const int heads = p.layout.key_heads * p.layout.group.value;
  const i64 thread = i64(blockIdx.x % p.blocks_per_sequence) * blockDim.x + threadIdx.x;
  const i64 n = thread / kLanesPerQuery;
  const Query query = {int(n % heads), int(n / heads)};
  const bool exists = query.index < sequence.queries.length;

  const Matrix& out = p.results.out;
  Real delta = !exists ? 0
                       : partial_dot(out, sequence.row_of<char>(out.array, query), p.out_grad,
                                     sequence.row_of<char>(p.out_grad.array, query));
  delta = sum_over_lanes<kLanesPerQuery>(delta);
  if (!exists || threadIdx.x % kLanesPerQuery != 0) return;

  const Softmax softmax = saved_softmax(p.results, sequence, query);
  if (p.lse_grad.data && !softmax.is_empty()) delta -= *sequence.row_of<Real>(p.lse_grad, query);
  QueryRecord record = {softmax.shift(), softmax.inverse_sum(), delta};
  if (p.dropout.seed_offset) record.dropout = p.dropout.key(sequence.b, query.head, query.index);
  *sequence.row_of<QueryRecord>(p.records, query) = record;
  if (p.sink_shares.data) {
    const Real weight = softmax.weight(p.results.sinks.read<Real>(query.head)) * record.inverse_sum;
    *sequence.row_of<Real>(p.sink_shares, query) = -weight * delta;
  }
}
