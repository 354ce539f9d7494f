// Adds a bias to each token's heads, turns them, and stores them. A warp takes a few heads.
#include "quads.cuh"
#include "storage.cuh"

RECORD(RotationRounding);
RECORD(RotationPart);
RECORD(RotationAngles);
RECORD(RotationParams);

constexpr int kHeadsPerWarp = 4;

struct Token {
  i64 b, s;  // where it is stored
  i64 sequence, number, position;
};

// The factors of a channel and of its partner, which comes after it.
struct Turn {
  Real cos[2], sin[2];
};

INLINE Turn turn_of(const RotationAngles& a, const Token& token, int pair, int channel) {
  const i64 row = a.ids.given() ? a.ids(token.b, token.s)
                                : a.from_zero ? token.number : token.position;
  Real cos[2], sin[2];
  if (row >= 0 && row < a.rows) {
    UNROLL for (int n = 0; n < 2; ++n) {
      const int column = a.by_pair ? pair : channel + n * a.distance;
      cos[n] = a.cos.read<Real>(token.sequence, row, column);
      sin[n] = a.sin.read<Real>(token.sequence, row, column);
    }
  } else if (row >= 0 && a.base > 0) {
    // Whole turns come off in double precision, so that far positions keep their digits.
    const double angle = rounded_product(double(row), pow(a.base, -2.0 * pair / a.width));
    const double turns = rint(angle / a.turn);
    const Real half_turns = (angle - turns * a.turn - turns * a.turn_rest) * 0.3183098861837907;
    cos[0] = cos[1] = cospi(half_turns);
    sin[0] = sin[1] = sinpi(half_turns);
  } else {
    cos[0] = cos[1] = sin[0] = sin[1] = not_a_number();
  }
  if (a.transposed) return {{cos[0], cos[1]}, {sin[1], -sin[0]}};
  return {{cos[0], cos[1]}, {-sin[0], sin[1]}};
}

// Finds a token's page and its slot there, unless either is out of range.
INLINE bool place(const RotationParams& p, const RotationPart& part, const Token& token, i64& page,
                  i64& slot) {
  page = token.sequence, slot = token.position + p.first_slot;
  if (slot < 0) return false;
  if (p.block_table.given()) {
    if (slot / part.slots >= p.pages_per_sequence) return false;
    page = p.block_table(token.sequence, slot / part.slots), slot %= part.slots;
  }
  return page >= 0 && page < part.pages && slot < part.slots;
}

INLINE unsigned char to_byte(Real x, const RotationRounding& r) {
  x = x == x ? clamp(x, r.low, r.high) : x;
  if (r.is_float8) return rounded_once<Float8>(x).bits;
  if (r.ties_away && fabs(x - rint(x)) == 0.5f) x += x < 0 ? -0.5f : 0.5f;
  return rounded_once<signed char>(x) + r.offset;
}

INLINE void move(const RotationParams& p, const RotationPart& part, const Token& token, int first) {
  i64 page = token.b, slot = token.s;
  if (part.is_cache && !place(p, part, token, page, slot)) return;
  const auto read = [&](int head, int channel) VISIT {
    const void* from = part.source.at<char>(token.b, token.s, head, channel);
    Real x = part.reads_integers ? Real(*static_cast<const int*>(from))
                                 : widen(*static_cast<const Element*>(from));
    if (part.scale.given()) x *= part.scale.read<Real>(head, channel);
    return part.bias.given() ? x + part.bias.read<Real>(head, channel) : x;
  };
  const auto write = [&](int head, int channel, Real x) VISIT {
    void* to = part.target.at<char>(page, slot, head, channel);
    if (part.gain.given()) x *= part.gain.read<Real>(token.sequence, head, channel);
    x *= part.factor;
    if (part.writes_bytes) {
      *static_cast<unsigned char*>(to) = to_byte(x, part.rounding);
    } else {
      *static_cast<Element*>(to) = narrow<Element>(x);
    }
  };
  const int end = lesser(first + kHeadsPerWarp, part.heads);
  const int width = part.turns ? p.angles.width : 0, distance = p.angles.distance;
  for (int pair = lane_index(); pair < width / 2; pair += 32) {
    const int channel = pair / distance * distance + pair;
    const Turn turn = turn_of(p.angles, token, pair, channel);
    for (int head = first; head < end; ++head) {
      const Real x = read(head, channel), y = read(head, channel + distance);
      write(head, channel, x * turn.cos[0] + y * turn.sin[0]);
      write(head, channel + distance, y * turn.cos[1] + x * turn.sin[1]);
    }
  }
  for (int head = first; head < end; ++head) {
    for (int channel = width + lane_index(); channel < part.size; channel += 32) {
      write(head, channel, read(head, channel));
    }
  }
}

extern "C" __global__ void rotate_heads(const RotationParams p) {
  const i64 row = warp_task() / p.warps_per_token;
  if (row >= p.tokens) return;
  Token token = {row / p.length, row % p.length};
  token.sequence = p.starts.given() ? last_at_most(p.starts, p.sequences, token.s) : token.b;
  token.number = token.s - (p.starts.given() ? p.starts(token.sequence) : 0);
  const i64 past = p.pasts.given() ? p.pasts(token.sequence) : p.past;
  if (past < 0 || token.number < 0) return;
  if (p.lengths.given() && token.number >= p.lengths(token.sequence)) return;
  token.position = past + token.number;
  int warp = warp_task() % p.warps_per_token;
  UNROLL for (const RotationPart& part : p.parts) {
    if (warp >= 0 && warp * kHeadsPerWarp < part.heads) move(p, part, token, warp * kHeadsPerWarp);
    warp -= ceil_div(part.heads, kHeadsPerWarp);
  }
}
