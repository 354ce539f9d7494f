// Summarises a mask tensor, a warp to a cell, so that tiles can be judged without reading it.
#include "arrays.cuh"
#include "mask.cuh"

RECORD(MaskCellsParams);

extern "C" __global__ void summarise_mask(const MaskCellsParams p) {
  const i64 cell = i64(blockIdx.x) * (blockDim.x / 32) + warp_index();
  if (cell >= p.count) return;
  const int down = ceil_div(p.rows, kCellSize), across = p.across;
  const i64 plane = cell / across / down;
  const int top = cell / across % down * kCellSize;
  // Past an edge, the last row or column is read again, which changes nothing.
  const int j = lesser<int>(cell % across * kCellSize + lane_index(), p.columns - 1);
  const char* column = p.mask.at<char>(plane / p.heads, plane % p.heads, 0, j);
  bool shows = false, alters = false;
  CellLevel level = {0, -infinite()};
  UNROLL for (int row = 0; row < kCellSize; ++row) {
    const char* element = column + lesser<int>(top + row, p.rows - 1) * p.mask.strides[2];
    const Real bias = bias_of(*reinterpret_cast<const Mask*>(element));
    shows |= bias != -infinite();
    alters |= bias != 0;
    level.strong_rows |= unsigned(bias >= kStrong) << row;
    // NaN must reach the scores, so it is never faint.
    level.highest = fmax(level.highest, bias == bias ? float(greater<Real>(bias, -1e38f)) : 0);
  }
  shows = __any_sync(kAllLanes, shows), alters = __any_sync(kAllLanes, alters);
  if (lane_index() == 0) p.cells[cell] = shows * kCellShows | alters * kCellAlters;
  if (kSame<Mask, bool> || !p.levels) return;
  level = {or_over_lanes(level.strong_rows), max_over_lanes(level.highest)};
  if (lane_index() != 0) return;
  p.levels[cell] = level;
  if (shows && level.highest <= kFaint) atomicOr(p.any_faint, 1u);
}
