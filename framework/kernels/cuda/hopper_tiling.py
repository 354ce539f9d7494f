"""The Hopper kernels' tile sizes, and the shared memory that they take."""

from typing import NamedTuple

from framework.kernels.cuda.tiling import FORWARD, KEY_VALUE_GRAD, QUERY_GRAD, RECORD_BYTES

# The dK and dV kernel, when it finds dQ too, or only one of its two.
ONE_PASS, KEY_GRAD, VALUE_GRAD = "one_pass", "key_grad", "value_grad"

WIDTHS = (64, 128, 256, 512)
MOST_OUTPUT_COLUMNS = 256  # that a warpgroup has the registers for
SUM_TILE_BYTES = 2 * 64 * 64 * 4  # of dQ, in one pass

_BARRIER_BYTES, _ALIGNMENT = 512, 1024


class Shape(NamedTuple):
    groups: int  # consumer warpgroups, with 64 rows each
    columns: int
    stages: int  # buffers for each tensor that is walked over, unless it is the side one
    side_stages: int  # buffers for forward's queries, dQ's values, and otherwise dO
    producer_registers: int  # the consumers share the rest

    @property
    def rows(self) -> int:
        return 64 * self.groups

    @property
    def threads(self) -> int:
        return 128 * (self.groups + 1)

    def shared_bytes(self, kernel: str, key_width: int, value_width: int, dropout: bool) -> int:
        """The kernels check this figure as they compile."""
        walked, side = self.stages * self.columns, self.side_stages * self.columns
        if kernel == FORWARD:
            key_rows, value_rows = self.side_stages * self.rows + walked, walked
        else:
            key_rows, value_rows = (
                self.rows + walked,
                side + (8 if kernel == VALUE_GRAD else self.rows),
            )
        total = 2 * (key_rows * key_width + value_rows * min(value_width, MOST_OUTPUT_COLUMNS))
        if kernel not in (FORWARD, QUERY_GRAD):
            total += 2 * self.columns * RECORD_BYTES // (1 if dropout else 2)
        if kernel == ONE_PASS:
            total += 2 * 2 * self.rows * self.columns + SUM_TILE_BYTES + _ALIGNMENT
        return (-(-(total + _BARRIER_BYTES) // _ALIGNMENT) + 1) * _ALIGNMENT


# By the wider of the two tile widths. The first shape is for plain attention. The second leaves
# registers for a mask, a hook or dropout.
SHAPES = {
    FORWARD: {
        64: (Shape(3, 96, 3, 2, 32), Shape(2, 64, 3, 2, 56)),
        128: (Shape(2, 128, 2, 2, 40), Shape(2, 64, 3, 2, 56)),
        256: (Shape(2, 80, 2, 1, 40), Shape(2, 64, 2, 1, 56)),
        512: (Shape(2, 32, 2, 1, 56), Shape(2, 32, 2, 1, 56)),
    },
    ONE_PASS: {
        64: (Shape(2, 128, 3, 2, 40), Shape(2, 128, 3, 2, 24)),
        128: (Shape(2, 64, 3, 2, 24), Shape(2, 64, 3, 2, 24)),
    },
    QUERY_GRAD: {
        64: (Shape(2, 64, 4, 3, 40), Shape(2, 64, 4, 3, 56)),
        128: (Shape(2, 64, 4, 3, 40), Shape(2, 48, 4, 3, 56)),
        256: (Shape(2, 32, 3, 2, 40), Shape(2, 32, 3, 2, 56)),
    },
    KEY_VALUE_GRAD: {
        64: (Shape(2, 64, 3, 3, 40), Shape(2, 48, 3, 3, 56)),
        128: (Shape(2, 48, 3, 3, 40), Shape(2, 32, 3, 3, 56)),
    },
    KEY_GRAD: {256: (Shape(2, 48, 2, 2, 40), Shape(2, 32, 3, 2, 56))},
    VALUE_GRAD: {256: (Shape(2, 64, 2, 2, 40), Shape(2, 48, 3, 3, 56))},
}
