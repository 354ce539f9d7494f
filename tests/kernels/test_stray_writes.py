"""Every op, in a loop over changing odd shapes, on buffers that are poisoned and fenced."""

import ctypes
import math
import mmap

import numpy as np
import pytest

from framework.base import registry
from framework.base.dtypes import FLOAT16, FLOAT32, FLOATS
from framework.testing import CPU, Case
from framework.testing.checks import check_forward, check_gradients
from tests.support import python

POISON = 0xFF  # NaN in every float dtype


class Fences:
    """Allocates each array against an unreadable page, with poison between it and the other one."""

    def __init__(self):
        self.margins, self.at_end = [], True

    def empty(self, shape, dtype=float, **_):
        dtype, page = np.dtype(dtype), mmap.PAGESIZE
        size = math.prod(np.ravel(shape).tolist()) * dtype.itemsize
        room = (size // page + 1) * page
        memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
        for start in (0, page + room):
            fence = ctypes.c_void_p(memory.ctypes.data + start)
            assert ctypes.CDLL(None).mprotect(fence, ctypes.c_size_t(page), 0) == 0
        inside = memory[page:-page]
        inside[:] = POISON
        start = room - size if self.at_end else 0
        self.margins.append(inside[:start] if self.at_end else inside[size:])
        return inside[start : start + size].view(dtype).reshape(shape)

    def zeros(self, shape, dtype=float, **_):
        array = self.empty(shape, dtype)
        array[...] = 0
        return array

    def copy(self, source):
        array = self.empty(source.shape, source.dtype)
        array[...] = source
        return array

    def check(self):
        assert all((margin == POISON).all() for margin in self.margins), "a margin was written"
        self.margins.clear()


def resized(op, sample, rng):
    """The sample with some of its sizes grown to odd ones. Equal sizes stay equal."""
    recipes = {
        arg.name: recipe if arg.type == "Tensor[]" else [recipe]
        for arg in op.args
        if isinstance(recipe := sample.get(arg.name), dict) or (recipe and "Tensor" in arg.type)
    }

    def shape_of(recipe):
        return (recipe.get("shape") if isinstance(recipe, dict) else recipe) or ()

    def grow(recipe):
        if not (shape := [grown.get(size, size) for size in shape_of(recipe)]):
            return recipe
        return recipe | {"shape": shape} if isinstance(recipe, dict) else shape

    sizes = sorted({n for each in recipes.values() for x in each for n in shape_of(x)} - {0, 1})
    grown = {size: (size + int(rng.integers(1, 12))) | 1 for size in sizes if rng.random() < 0.5}
    return sample | {
        name: [*map(grow, each)] if each is sample[name] else grow(*each)
        for name, each in recipes.items()
    }


def odd_samples(op, count):
    rng, found = np.random.default_rng(0), []
    good = [sample for sample in op.samples if "raises" not in sample]
    for _ in range(2000):
        sample = resized(op, good[rng.integers(len(good))], rng)
        try:
            out = Case(op, sample, "odd").expected()[0]
        except ValueError:
            continue  # the new sizes broke a rule, such as head divisibility
        if out.size and sample not in good:
            found.append(sample)
        if len(found) == count:
            return found
    raise AssertionError(f"found only {len(found)} ways to resize the samples of {op.name}")


@pytest.mark.parametrize("op", registry.built_in(), ids=lambda op: op.name)
def test_no_stray_access_and_every_element_written(op, target, builds, monkeypatch):
    """The emulator fences and poisons its own memory; on a GPU, compute-sanitizer does."""
    fences, dtypes = Fences(), FLOATS if target is CPU else (FLOAT16, FLOAT32)
    samples = odd_samples(op, 12 if target is CPU else 4)
    if target is CPU:
        target = CPU._replace(to_device=fences.copy)
        monkeypatch.setattr(np, "empty", fences.empty)
        monkeypatch.setattr(np, "zeros", fences.zeros)
    for index, sample in enumerate(samples):
        fences.at_end = index % 3 > 0
        case = Case(
            op,
            sample,
            "odd",
            target,
            ["flash", "mem_efficient", "math"],
            dtypes[index % len(dtypes)],
        )
        check_forward(case)
        check_gradients(case)
        fences.check()


def test_the_fences_catch_a_write_on_either_side():
    fences = Fences()
    ctypes.memset(fences.empty(5, np.float32).ctypes.data - 1, 0, 1)
    with pytest.raises(AssertionError, match="margin"):
        fences.check()
    overrun = (
        f"import ctypes; from {__name__} import Fences; x = Fences().empty(5, 'f4');"
        "print('allocated', flush=True); ctypes.memset(x.ctypes.data, 0, 21)"
    )
    done = python("-c", overrun, check=False)
    assert done.stdout == "allocated\n"
    assert done.returncode < 0
