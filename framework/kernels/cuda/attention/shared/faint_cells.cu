// Marks as hidden the cells of a float mask whose weights are sure to underflow, as those of
// finfo.min or -10000 mostly are. No score exceeds scale |q| |k|, so if a row has a strong element
// somewhere, a faint one's weight is at most exp(highest - kStrong + 2 scale |q| |k|).
#include "mask.cuh"
#include "quads.cuh"

// Zero at first.
struct Findings {
  unsigned any_faint;
  unsigned longest[2];  // squared, of a query and of a key; as float bits, which sort alike
};

RECORD(LongestRowParams);

constexpr int kLanesPerRow = 8;

extern "C" __global__ void find_longest_row(const LongestRowParams p) {
  if (!p.findings->any_faint) return;
  constexpr int kAtOnce = 32 / kLanesPerRow;
  const i64 warps = i64(gridDim.x) * (blockDim.x / 32);
  float longest = 1e-30f;  // squares may underflow
  for (i64 first = warp_task() * kAtOnce; first < p.count; first += warps * kAtOnce) {
    const i64 n = lesser(first + lane_index() / kLanesPerRow, p.count - 1), token = n / p.heads;
    const StoredRow row(p.tensor, p.size, token / p.rows, token % p.rows, n % p.heads);
    Real squares = 0;
    for (int at = lane_index() % kLanesPerRow * 4; at < p.size; at += 4 * kLanesPerRow) {
      const Quad quad = row.load(at);
      UNROLL for (int m = 0; m < 4; ++m) squares += quad.at[m] * quad.at[m];
    }
    squares = sum_over_lanes<kLanesPerRow>(squares);
    longest = fmax(longest, squares == squares ? float(squares) : infinite());
  }
  longest = max_over_lanes(longest);
  if (lane_index() == 0) atomicMax(&p.findings->longest[p.side], __float_as_uint(longest));
}

RECORD(FaintCellsParams);

// A warp takes one band of cells.
extern "C" __global__ void hide_faint_cells(const FaintCellsParams p) {
  if (warp_task() >= p.bands || !p.findings->any_faint) return;
  const i64 first = warp_task() * p.across + lane_index(), end = (warp_task() + 1) * p.across;
  unsigned strong_rows = 0;
  for (i64 cell = first; cell < end; cell += 32) strong_rows |= p.levels[cell].strong_rows;
  if (or_over_lanes(strong_rows) != kAllLanes) return;

  constexpr float kUnderflow = sizeof(Real) == 4 ? 105 : 746;  // exp(-x) is 0 from here on
  const unsigned* longest = p.findings->longest;
  const float reach = sqrtf(__uint_as_float(longest[0])) * sqrtf(__uint_as_float(longest[1]));
  const float limit = 1.01f * (kStrong - kUnderflow - 2 * fabs(p.scale) * reach);  // with a margin
  for (i64 cell = first; cell < end; cell += 32) {
    if (p.levels[cell].highest < limit) p.cells[cell] = kCellAlters;
  }
}
