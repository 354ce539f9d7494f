// Tiles as the copy engine writes them and wgmma reads them, and their way in and out.
#pragma once
#include "addressing.cuh"
#include "hopper_pipeline.cuh"

constexpr int kPanelWidth = 64;

// Where a tile lies in its tensor, and whether the copy engine may fetch it. That reads every row
// in the tensor, so it may not if some of them are not the sequence's, and could hold NaN.
struct Corner {
  int head, row, entry;
  bool allows_bulk;

  INLINE Corner(const Span& span, const Side& side, int head, int first, int count)
      : head(head), row(int(span.first) + first), entry(span.entry) {
    allows_bulk = first + count <= span.length || span.first + span.length == side.stored;
  }
};

INLINE Corner corner_of(const HeadRows& rows, const Problem& p, int height) {
  return {rows.span, p.layout.queries, rows.head, rows.first, height};
}

INLINE Corner corner_of(const GroupRows& rows, const Problem& p, int height) {
  const Divisor& group = *rows.group;
  Corner corner = {rows.span, p.layout.queries, rows.first_head, group.quotient(rows.first),
                   group.quotient(height)};
  corner.allows_bulk &= group.remainder(height) == 0;
  return corner;
}

INLINE Corner corner_of(const KeyRows& rows, const Problem& p, int height) {
  Corner corner = {rows.visibility->sequence.keys, p.layout.keys, rows.head, rows.first, height};
  if constexpr (kMasked) corner.allows_bulk &= rows.is_full || !p.mask.pads_keys;
  return corner;
}

// Panels of 64 columns, with the 128-byte swizzle: chunk c of row r is at place c ^ r % 8.
template <int kHeight, int kWidth>
struct alignas(1024) SwizzledTile {
  static_assert(kHeight % 8 == 0 && kWidth % kPanelWidth == 0);

  Element panels[kWidth / kPanelWidth][kHeight][kPanelWidth];

  // One warp calls this. The phase of `filled` ends once the tile is there.
  template <class Rows>
  INLINE void load(Barrier* filled, const Problem& p, const Matrix& matrix, const TensorMap& map,
                   const Rows& rows, int first_column) {
    const Corner corner = corner_of(rows, p, kHeight);
    if (!corner.allows_bulk) return gather(matrix, rows, first_column), arrive_as_warp(filled);
    // A lane that is still to wait for this slot must not see its barrier two phases on.
    __syncwarp();
    if (lane_index() != 0) return;
    arrive_expecting(filled, sizeof panels);
    UNROLL for (int n = 0; n < kWidth / kPanelWidth; ++n) {
      const int column = first_column + n * kPanelWidth;
      copy_box(panels[n], &map, column, corner.head, corner.row, corner.entry, filled);
    }
  }

  // A wgmma descriptor. Its fields count 16-byte chunks: the start, the step from panel to panel,
  // and the step of 8 rows. The top two bits name the swizzle.
  INLINE u64 descriptor() const {
    const unsigned start = shared_address(panels) % (1 << 18) / 16;
    constexpr u64 kPanelStep = sizeof panels[0] / 16, kEightRows = 8 * sizeof panels[0][0] / 16;
    return start | kPanelStep << 16 | kEightRows << 32 | 1ull << 62;
  }

  // What moves a descriptor to this element. The row is a multiple of 8.
  static INLINE constexpr unsigned step_to(int row, int column) {
    return ((column / kPanelWidth * kHeight + row) * kPanelWidth + column % kPanelWidth) / 8;
  }

 private:
  template <class Rows>
  INLINE void gather(const Matrix& matrix, const Rows& rows, int first_column) {
    const int lane = afresh(threadIdx.x) % 32, chunk = lane % 8;
    NO_UNROLL for (int r = lane / 8; r < kHeight; r += 4) {
      const Row row = rows(matrix.array, r);
      UNROLL for (int n = 0; n < kWidth / kPanelWidth; ++n) {
        const int column = first_column + n * kPanelWidth + 8 * chunk;
        copy_async(&panels[n][r][8 * (chunk ^ r % 8)], row.address + column * sizeof(Element),
                   row.exists && column < matrix.width);
      }
    }
    wait_for_copies();
    fence_async_proxy();
  }
};

// Delivery `n` of a ring of tiles.
template <class Tile, int kDepth, class Rows>
INLINE void deliver(Tile (&ring)[kDepth], Gates<kDepth>& gates, unsigned n, const Problem& p,
                    const Matrix& matrix, const TensorMap& map, const Rows& rows,
                    int first_column = 0) {
  const int slot = gates.reserve(n);
  ring[slot].load(&gates.filled[slot], p, matrix, map, rows, first_column);
}

// Neighbouring lanes trade pairs, so that the four lanes of a row fill a whole 32-byte sector.
template <int kWidth, class Rows>
INLINE void store_from_registers(const Output<kWidth>& fragment, const Matrix& matrix,
                                 const Rows& rows, int slab) {
  const int lane = afresh(threadIdx.x) % 4;
  const bool is_odd = lane % 2;
  const int left = slab * kWidth + is_odd * 8 + lane / 2 * 4;
  UNROLL for (int r = 0; r < kThreadRows; ++r) {
    const Row row = rows(matrix.array, fragment_row(r));
    Element* elements = reinterpret_cast<Element*>(row.address) + left;
    UNROLL for (int column = 0; column < kWidth; column += 16) {
      const Real* x = &fragment.at[r][column / 4];
      const unsigned near = pack_pair(x[0], x[1], Element{});
      const unsigned far = pack_pair(x[2], x[3], Element{});
      const unsigned traded = __shfl_xor_sync(kAllLanes, is_odd ? near : far, 1);
      const Vector<unsigned, 2> run = {is_odd ? traded : near, is_odd ? far : traded};
      if (row.exists && left + column < matrix.width) {
        *reinterpret_cast<Vector<unsigned, 2>*>(elements + column) = run;
      }
    }
  }
}
