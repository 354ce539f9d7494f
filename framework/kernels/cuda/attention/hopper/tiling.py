"""The Hopper kernels' tile sizes, and the shared memory that they take."""

from typing import NamedTuple

from framework.base.numbers import round_up
from framework.kernels.cuda.attention.shared.tiling import (
    FORWARD,
    KEY_VALUE_GRAD,
    QUERY_GRAD,
    RECORD_BYTES,
)

WIDTHS = (64, 128, 256, 512)
MOST_OUTPUT_COLUMNS = 256  # that a warpgroup has the registers for

_BARRIERS_AND_ALIGNMENT = 2048


class Shape(NamedTuple):
    groups: int  # consumer warpgroups, with 64 rows each
    columns: int
    stages: int  # buffers for each tensor that is walked over
    producer_registers: int  # the consumers share the rest

    @property
    def rows(self) -> int:
        return 64 * self.groups

    @property
    def threads(self) -> int:
        return 128 * (self.groups + 1)

    def shared_bytes(self, kernel: str, key_width: int, value_width: int) -> int:
        """The kernels check this figure as they compile."""
        walked = self.stages * self.columns
        key_rows = self.rows + walked + (self.columns if kernel == QUERY_GRAD else 0)
        value_width = min(value_width, MOST_OUTPUT_COLUMNS)
        value_rows = walked + (0 if kernel == FORWARD else self.rows)
        records = round_up(walked * RECORD_BYTES, 1024) if kernel == KEY_VALUE_GRAD else 0
        tiles = 2 * (key_rows * key_width + value_rows * value_width)
        return tiles + records + _BARRIERS_AND_ALIGNMENT


# By the wider of the two tile widths. The first shape is for plain attention. The second leaves
# registers for a mask, a hook or dropout.
SHAPES = {
    FORWARD: {
        64: (Shape(3, 96, 3, 32), Shape(2, 64, 3, 56)),
        128: (Shape(2, 128, 2, 40), Shape(2, 64, 3, 40)),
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
}
