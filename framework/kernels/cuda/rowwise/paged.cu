// Copies new keys and values into a paged cache, a block to a token.
#include "arrays.cuh"

RECORD(Transfer);

RECORD(PagedWriteParams);

template <class T>
INLINE void move(char* to, const char* from) {
  *reinterpret_cast<T*>(to) = *reinterpret_cast<const T*>(from);
}

INLINE void copy_token(const Transfer& t, i64 heads, i64 b, i64 token, i64 page, i64 slot) {
  for (int n = threadIdx.x; n < heads * t.units_per_head; n += blockDim.x) {
    const int head = n / t.units_per_head, run = n % t.units_per_head;
    char* to = t.cache.at<char>(page, slot, head, run);
    const char* from = t.fresh.at<char>(b, token, head, run);
    if (t.unit == 16) move<uint4>(to, from);
    if (t.unit == 8) move<u64>(to, from);
    if (t.unit == 4) move<unsigned>(to, from);
    if (t.unit == 2) move<unsigned short>(to, from);
  }
}

extern "C" __global__ void write_pages(const PagedWriteParams p) {
  const i64 b = blockIdx.x / p.tokens, token = blockIdx.x % p.tokens;
  const i64 length = p.kv_lens(b), fresh = p.new_lens.given() ? p.new_lens(b) : p.tokens;
  if (length < 0 || length > p.pages_per_sequence * p.page_size) return;
  if (fresh < 0 || fresh > p.tokens || token < p.tokens - fresh) return;
  const i64 position = length - p.tokens + token;
  if (position < 0) return;
  const i64 page = p.block_table(b, position / p.page_size), slot = position % p.page_size;
  if (page < 0 || page >= p.pages) return;
  copy_token(p.keys, p.heads, b, token, page, slot);
  copy_token(p.values, p.heads, b, token, page, slot);
}
