// Lists the tiles of a packed batch's long sequences. It is one warp, with a sequence to a lane.
#include "schedule.cuh"
#include "softmax.cuh"

RECORD(ListTilesParams);

INLINE i64 sum_of_earlier_lanes(i64 x) {
  i64 total = x;
  UNROLL for (int step = 1; step < 32; step *= 2) {
    const i64 earlier = __shfl_sync(kAllLanes, total, lane_index() - step);
    if (lane_index() >= step) total += earlier;
  }
  return total - x;
}

extern "C" __global__ void list_tiles(const __grid_constant__ ListTilesParams p) {
  const Layout& layout = p.layout;
  i64 listed = 0;
  for (int first = 0; first < layout.batch; first += 32) {
    const Sequence sequence(layout, lesser(first + lane_index(), layout.batch - 1));
    const int rows = sequence.queries.length * layout.group.value;
    const bool is_long = first + lane_index() < layout.batch && rows > p.most_short_rows;
    const int tiles = is_long && !sequence.is_bad() ? ceil_div(rows, p.tile_height) : 0;
    const i64 begin = listed + sum_of_earlier_lanes(tiles);
    for (int rank = 0; rank < tiles && begin + rank < p.room; ++rank) {
      p.list[begin + rank] = {sequence.b, rank};
    }
    listed = __shfl_sync(kAllLanes, begin + tiles, 31);

    // Only sequences that overlap, after a bad index, can outgrow the list.
    unsigned left_out = __ballot_sync(kAllLanes, tiles > 0 && begin + tiles > p.room);
    for (; left_out; left_out &= left_out - 1) {
      const int heads = layout.key_heads * layout.group.value;
      spoil_results(p.results, layout, first + __ffs(left_out) - 1, 0, heads);
    }
  }
  for (i64 n = listed + lane_index(); n < p.room; n += 32) p.list[n] = {0, p.past_the_end};
}
