"""The portable kernels' tile sizes, and the shared memory that they take."""

from typing import NamedTuple

from framework.base.dtypes import ACCUMULATOR, FLOAT32, FLOAT64, DType
from framework.base.numbers import ceil_div, round_up

FORWARD, QUERY_GRAD, KEY_VALUE_GRAD = "forward", "query_grad", "key_value_grad"
KEY_WEIGHTS = "key_weights"
RECORD_BYTES = 32  # of a QueryRecord

_HALF_CORE_WIDTHS = (32, 64, 96, 128, 192, 256, 384, 512)
_LATENT_WIDTH = 576  # of a latent cache's keys. Backward has no room for it.
_OTHER_WIDTHS = (32, 64, 128)
_MOST_OUTPUT_COLUMNS = 256  # that a warp has the registers for
_WIDE_TILES = ((16, 32), (16, 32))

# (rows per warp, columns), by the widest head size that they serve. The first pair is for plain
# attention. The second leaves registers for a mask, a hook or dropout.
TENSOR_CORE_TILES = {
    FORWARD: {64: ((32, 64), (32, 64)), 128: ((32, 64), (16, 64)), 256: ((16, 64), (16, 32))},
    QUERY_GRAD: {64: ((32, 32), (16, 64)), 128: ((32, 32), (16, 32)), 256: ((16, 32), (16, 32))},
    KEY_VALUE_GRAD: {
        64: ((32, 32), (16, 32)),
        128: ((16, 48), (16, 32)),
        256: ((16, 32), (16, 32)),
    },
}
PLAIN_CORE_TILES = {
    FORWARD: {64: ((32, 32), (16, 32)), 128: ((16, 32), (16, 32))},
    QUERY_GRAD: {128: ((16, 32), (16, 32))},
    KEY_VALUE_GRAD: {64: ((16, 32), (16, 32)), 128: ((16, 32), (8, 32))},
}
FLOAT_TENSOR_CORE_TILES = {
    FLOAT32: {
        FORWARD: {64: ((32, 32), (16, 32)), 128: ((16, 64), (16, 32))},
        QUERY_GRAD: {64: ((16, 64), (16, 32)), 128: ((16, 32), (16, 32))},
        KEY_VALUE_GRAD: {64: ((16, 32), (16, 32)), 128: ((16, 32), (16, 16))},
    },
    FLOAT64: {
        FORWARD: {64: ((16, 32), (16, 32)), 128: ((16, 16), (16, 16))},
        QUERY_GRAD: {64: ((16, 32), (16, 16)), 128: ((16, 16), (16, 16))},
        KEY_VALUE_GRAD: {64: ((16, 16), (16, 16)), 128: ((16, 16), (16, 16))},
    },
}


def _output_widths(kernel: str, key: int, value: int) -> tuple[int, ...]:
    """Which of the two the rows that a kernel writes have."""
    widths = {FORWARD: (value,), QUERY_GRAD: (key,), KEY_VALUE_GRAD: (key, value), KEY_WEIGHTS: ()}
    return widths[kernel]


class Tiling(NamedTuple):
    """A block keeps `warps * warp_rows` rows, and meets the other side `columns` at a time."""

    warps: int
    warp_rows: int
    columns: int
    key_width: int  # of a query or key tile
    value_width: int
    cuts: int  # how many blocks share a tile's output columns, when registers are too few
    streamed: bool  # rows are wider than the tiles

    @property
    def rows(self) -> int:
        return self.warps * self.warp_rows

    def slabs(self, kernel: str, key_size: int, value_size: int) -> int:
        """How many blocks it takes to cover the output's columns."""
        if not self.streamed:
            return self.cuts
        keys, values = ceil_div(key_size, self.key_width), ceil_div(value_size, self.value_width)
        return max(1, *_output_widths(kernel, keys, values))

    def shared_bytes(self, kernel: str, dtype: DType, tensor_cores: bool) -> int:
        """The kernels check this figure as they compile."""
        real_size = ACCUMULATOR[dtype].itemsize
        value_slab = self.value_width // self.cuts
        key_row, value_row, slab_row = (
            width * dtype.itemsize + 16 for width in (self.key_width, self.value_width, value_slab)
        )
        total = (self.rows + self.columns) * key_row
        if kernel == KEY_WEIGHTS:
            return total
        if kernel == FORWARD:
            total += self.columns * slab_row
        else:
            total += (self.rows + self.columns) * value_row
        total += self.columns * RECORD_BYTES if kernel == KEY_VALUE_GRAD else 0
        total += 0 if tensor_cores else self.rows * (self.columns * real_size + 32)
        partial_results = self.rows * (value_slab * real_size + 16)
        return max(total, partial_results) if kernel == FORWARD else total


def width_for(kernel: str, size: int, on_half_cores: bool) -> int | None:
    """The tile width that holds a head size, or None if there is none.

    Only half types on tensor cores have the room for rows wider than 128.
    """
    widths: tuple[int, ...] = _HALF_CORE_WIDTHS if on_half_cores else _OTHER_WIDTHS
    if on_half_cores and kernel in (FORWARD, KEY_WEIGHTS):
        widths += (_LATENT_WIDTH,)
    return next((width for width in widths if width >= size), None)


def row_class(rows: int, tensor_cores: bool) -> int | None:
    """The smaller tile height that suits so few rows per key head, if any does."""
    if tensor_cores:
        return 16 if rows <= 16 else 64 if rows <= 64 else None
    return 8 if rows <= 16 else None


def choose(
    kernel: str,
    dtype: DType,
    tensor_cores: bool,
    widths: tuple[int | None, int | None],
    has_extras: bool,
    few_rows: int | None,
    shared_limit: int,
) -> Tiling:
    table = PLAIN_CORE_TILES
    if tensor_cores:
        table = FLOAT_TENSOR_CORE_TILES.get(dtype, TENSOR_CORE_TILES)
    # A double takes two registers, so a warp keeps half the rows, or on tensor cores the columns.
    most_columns = _MOST_OUTPUT_COLUMNS // (2 if tensor_cores and dtype == FLOAT64 else 1)
    key_width, value_width = (width or _OTHER_WIDTHS[-1] for width in widths)
    if None in widths:  # streamed tiles are never cut
        most = min(_OTHER_WIDTHS[-1], most_columns // (2 if kernel == KEY_VALUE_GRAD else 1))
        key_width, value_width = min(key_width, most), min(value_width, most)
    widest = max(key_width, value_width)
    if kernel == KEY_WEIGHTS:  # it keeps no rows of output, so extras always have room
        is_light = tensor_cores and dtype.itemsize == 2 and widest <= 128
        warp_rows, columns = 32 if is_light else 16, 32
    else:
        pairs = (pair for top, pair in table[kernel].items() if top >= widest)
        warp_rows, columns = next(pairs, _WIDE_TILES)[has_extras]
    warps = 4
    if widest > _MOST_OUTPUT_COLUMNS:
        # Shared memory holds one such block, so it needs more warps. A cut is whole products.
        warps = 8
        key_width, value_width = (round_up(width, 64) for width in (key_width, value_width))
    if dtype == FLOAT64 and not tensor_cores:
        warp_rows //= 2
    if few_rows is not None:
        # Such blocks only wait for memory. Many small ones keep the most loads in flight.
        warp_rows = min(few_rows, 16)
        warps = few_rows // warp_rows
        columns = 32 if warps == 1 else min(columns, 64)
    output_columns = sum(_output_widths(kernel, key_width, value_width))
    cuts = next(n for n in (1, 2, 4) if output_columns <= n * most_columns)
    if cuts > 1 and kernel == FORWARD:  # its tiles of values are one slab wide
        value_width = round_up(value_width, 32 * cuts)
    tiling = Tiling(warps, warp_rows, columns, key_width, value_width, cuts, None in widths)
    while tiling.shared_bytes(kernel, dtype, tensor_cores) > shared_limit:
        if tiling.warps > 1:
            tiling = tiling._replace(warps=tiling.warps // 2)
        elif tiling.columns > 16:
            tiling = tiling._replace(columns=tiling.columns // 2)
        else:
            break
    return tiling
