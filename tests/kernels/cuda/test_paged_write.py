import numpy as np
import pytest

from framework.kernels.cuda.rowwise import paged
from framework.kernels.lowering.cache import CacheWrite, Store
from framework.runtime.adapter import run_on_arrays
from tests.emulator import no_host_sync

TABLE = np.array([[4, 1, 6], [0, 5, 2]], np.int16)


def written(cuda, dtype, size, table, kv_lens, new_lens):
    """The (page, slot) that each (sequence, token) went to."""
    labels = np.arange(1, 9).reshape(2, 4, 1, 1)
    fresh = [np.broadcast_to(labels, (2, 4, 2, n)).astype(dtype) for n in (size, 8)]
    caches = [cuda.to_device(np.zeros((7, 3, 2, n), dtype)) for n in (size, 8)]
    lengths = [None if x is None else cuda.to_device(np.array(x)) for x in (kv_lens, new_lens)]
    with no_host_sync():
        stores = map(Store, caches, map(cuda.to_device, fresh))
        run_on_arrays(paged.write, CacheWrite(*stores, table, *lengths))
    keys, values = map(cuda.to_host, caches)
    found = keys[:, :, :1, :1]
    assert (keys == found).all()
    assert (values == found).all()
    slots = np.argwhere(found[:, :, 0, 0]).tolist()
    return {divmod(int(found[page, slot, 0, 0]) - 1, 4): (page, slot) for page, slot in slots}


@pytest.mark.parametrize(("dtype", "size"), [("f2", 8), ("f2", 5), ("f4", 3), ("f8", 1)])
def test_tokens_go_to_the_end_of_their_sequence(cuda, dtype, size):
    assert written(cuda, dtype, size, TABLE, [7, 2], None) == {
        (0, 0): (1, 0),
        (0, 1): (1, 1),
        (0, 2): (1, 2),
        (0, 3): (6, 0),
        (1, 2): (0, 0),
        (1, 3): (0, 1),
    }
    assert written(cuda, dtype, size, TABLE, [7, 9], [0, 1]) == {(1, 3): (2, 2)}


@pytest.mark.parametrize(
    ("page", "length", "fresh"),
    [(7, 3, 1), (-1, 3, 1), (0, 10, 4), (0, -1, 1), (0, 3, 5), (0, 3, -1)],
)
def test_a_bad_page_or_length_touches_nothing(cuda, page, length, fresh):
    table = cuda.to_device(np.array([[4, 1, 6], [page, 5, 2]]))
    assert written(cuda, "f4", 4, table, [1, length], [1, fresh]) == {(0, 3): (4, 0)}
