"""The Hopper kernels' tile sizes, and the shared memory that they take."""

from typing import NamedTuple

from framework.kernels.cuda.tiling import FORWARD, KEY_VALUE_GRAD, QUERY_GRAD, RECORD_BYTES

WIDTHS = (64, 128, 256, 512)
MOST_OUTPUT_COLUMNS = 256  # that a warpgroup has the registers for

SUM_TILE_BYTES = 2 * 64 * 64 * 4  # of dQ, in one pass
ONE_PASS = "one_pass"  # the dK and dV kernel, when it finds dQ too

_BARRIERS_AND_ALIGNMENT = 2048


class Shape(NamedTuple):
    groups: int  # consumer warpgroups, with 64 rows each
    columns: int
    stages: int  # buffers for each tensor that is walked over
    producer_registers: int  # the consumers share the rest
    query_stages: int = 1  # with 2, forward loads the next item's queries ahead

    @property
    def rows(self) -> int:
        return 64 * self.groups

    @property
    def threads(self) -> int:
        return 128 * (self.groups + 1)

    def shared_bytes(self, kernel: str, key_width: int, value_width: int) -> int:
        """The kernels check this figure as they compile."""
        walked, value_width = self.stages * self.columns, min(value_width, MOST_OUTPUT_COLUMNS)
        records = -(-2 * self.columns * RECORD_BYTES // 1024) * 1024
        key_rows, value_rows, others = {
            FORWARD: (self.query_stages * self.rows + walked, walked, 0),
            QUERY_GRAD: (self.rows + walked + self.columns, self.rows + walked, 0),
            KEY_VALUE_GRAD: (self.rows + walked, self.rows + walked, records),
            ONE_PASS: (
                self.rows + walked,
                self.rows + 2 * self.columns,
                records + 2 * 2 * self.rows * self.columns + SUM_TILE_BYTES + 1024,
            ),
        }[kernel]
        tiles = 2 * (key_rows * key_width + value_rows * value_width)
        return tiles + others + _BARRIERS_AND_ALIGNMENT


# By the wider of the two tile widths. The first shape is for plain attention. The second leaves
# registers for a mask, a hook or dropout.
SHAPES = {
    FORWARD: {
        64: (Shape(3, 96, 3, 32, 2), Shape(2, 64, 3, 56, 2)),
        128: (Shape(2, 128, 2, 40, 2), Shape(2, 64, 3, 40, 2)),
        256: (Shape(2, 80, 2, 40), Shape(2, 64, 2, 56)),
        512: (Shape(2, 32, 2, 56), Shape(2, 32, 2, 56)),
    },
    QUERY_GRAD: {
        64: (Shape(3, 64, 3, 32), Shape(2, 64, 3, 56)),
        128: (Shape(2, 64, 3, 40), Shape(2, 48, 3, 56)),
        256: (Shape(2, 32, 2, 40), Shape(2, 32, 2, 56)),
    },
    KEY_VALUE_GRAD: {
        64: (Shape(2, 64, 3, 40), Shape(2, 48, 3, 56)),
        128: (Shape(2, 48, 3, 40), Shape(2, 32, 3, 56)),
        256: (Shape(2, 32, 2, 40), Shape(2, 32, 2, 40)),
    },
    ONE_PASS: {
        64: (Shape(2, 128, 3, 40), Shape(2, 128, 3, 40)),
        128: (Shape(2, 64, 3, 24), Shape(2, 64, 3, 24)),
    },
}
