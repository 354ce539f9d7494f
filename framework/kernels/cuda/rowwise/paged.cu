// Writes new keys and values into a paged cache, a block to a token.
#include "quads.cuh"
#include "storage.cuh"

RECORD(Transfer);

RECORD(PagedWriteParams);

struct Place {
  i64 entry, token;  // in the new rows
  i64 page, slot;
};

template <class T>
INLINE void move(char* to, const char* from) {
  *reinterpret_cast<T*>(to) = *reinterpret_cast<const T*>(from);
}

INLINE void copy_token(const Transfer& t, int heads, const Place& place) {
  for (int n = threadIdx.x; n < heads * t.size; n += blockDim.x) {
    const int head = n / t.size, run = n % t.size;
    char* to = t.cache.at<char>(place.page, place.slot, head, run);
    const char* from = t.fresh.at<char>(place.entry, place.token, head, run);
    t.in_chunks ? move<uint4>(to, from) : move<Element>(to, from);
  }
}

INLINE float computed_scale(const StoredRow& row, Real full_scale) {
  Real peak = 0;
  bool has_nan = false;
  for (int first = 4 * lane_index(); first < row.size; first += 4 * 32) {
    const Quad quad = row.load(first);
    UNROLL for (const Real x : quad.at) peak = fmax(peak, fabs(x)), has_nan |= x != x;
  }
  const Real scale = rounded_quotient(max_over_lanes(peak), full_scale);
  if (__any_sync(kAllLanes, has_nan)) return not_a_number();
  return scale == infinite() ? scale : lesser<Real>(scale, 0x1.fffffep127f);
}

// `Store`, in lowering/cache.py, has the rules.
template <class Stored>
INLINE Stored stored_as(Real x, Real scale, const Transfer& t) {
  const Real scaled = rounded_quotient(x, scale);
  const bool saturates = kSame<Stored, signed char> || fabs(x) < infinite();
  return rounded_once<Stored>(saturates ? clamp(scaled, t.lowest, t.highest) : scaled);
}

// A warp takes a head at a time.
template <class Stored>
INLINE void write_token(const Transfer& t, int heads, const Place& place) {
  if (kSame<Stored, Element> && !t.scales.data) return copy_token(t, heads, place);
  for (int head = warp_index(); head < heads; head += blockDim.x / 32) {
    const StoredRow source(t.fresh, t.size, place.entry, place.token, head);
    const RowOf<Stored> target(t.cache, t.size, place.page, place.slot, head);
    float* kept = t.scales.at<float>(place.page, place.slot, head);
    const float scale = t.fills_scales ? computed_scale(source, t.full_scale) : kept ? *kept : 1;
    if (t.fills_scales && lane_index() == 0) *kept = scale;
    for (int first = 4 * lane_index(); first < t.size; first += 4 * 32) {
      const Quad quad = source.load(first);
      Vector<Stored, 4> packed;
      UNROLL for (int n = 0; n < 4; ++n) {
        packed.at[n] = stored_as<Stored>(quad.at[n], scale == 0 ? 1 : scale, t);
      }
      target.put(first, packed);
    }
  }
}

// A sequence's new rows, from `begin` up to `end`.
struct Fresh {
  i64 b, begin, end;

  INLINE Fresh(const PagedWriteParams& p, i64 b) : b(b), begin(0), end(p.tokens) {
    if (p.bounds.given()) begin = p.bounds(b), end = p.bounds(b + 1);
    if (p.new_lens.given()) begin = end - clamp<i64>(p.new_lens(b), -1, p.tokens + 1);
  }

  INLINE bool is_bad(i64 tokens) const { return begin < 0 || begin > end || end > tokens; }
  INLINE bool has(i64 token, i64 tokens) const {
    return !is_bad(tokens) && begin <= token && token < end;
  }
};

INLINE Fresh packed_around(const PagedWriteParams& p, i64 token) {
  const Fresh found(p, last_at_most(p.bounds, p.batch, token));
  // A bad bound may have led the search astray.
  for (i64 b = 0; found.is_bad(p.tokens) && b < p.batch; ++b) {
    if (const Fresh other(p, b); other.has(token, p.tokens)) return other;
  }
  return found;
}

extern "C" __global__ void write_pages(const PagedWriteParams p) {
  const i64 entry = blockIdx.x / p.tokens, token = blockIdx.x % p.tokens;
  const Fresh fresh = p.bounds.given() ? packed_around(p, token) : Fresh(p, entry);
  if (!fresh.has(token, p.tokens)) return;
  const i64 length = p.kv_lens(fresh.b);
  if (length < 0 || length > p.pages_per_sequence * p.page_size) return;
  const i64 position = length - (fresh.end - token);
  if (position < 0) return;
  const i64 page = p.block_table(fresh.b, position / p.page_size);
  if (page < 0 || page >= p.pages) return;
  const Place place = {entry, token, page, position % p.page_size};
  write_token<StoredKey>(p.keys, p.heads, place);
  write_token<StoredValue>(p.values, p.heads, place);
}
