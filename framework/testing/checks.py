"""One suite for every op: sample x target x backend x dtype."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from framework.base.devices import device_of
from framework.base.dtypes import FLOAT32, FLOAT64, FLOATS, DType, Tensor
from framework.base.registry import TENSOR_LIST, Op, lookup
from framework.infermeta.meta_tensor import MetaTensor
from framework.runtime import random
from framework.runtime.autodiff import has_gradient, vjp
from framework.runtime.introspection import explain, infer_meta
from framework.runtime.lists import bound, list_of
from framework.runtime.planning import gradient_metas, infer
from framework.runtime.selection import BACKENDS, NoBackendError, sdpa_kernel
from framework.testing import samples
from framework.testing.compare import TOLERANCE, assert_close
from framework.testing.targets import CPU, Target, available_targets

Kwargs = dict[str, Any]
_STEP = 1e-6  # of the central differences
_DIFFERENCE_TOLERANCE = 1e-6
_CANCELLED = 1e-12


def _map_arrays(function: Callable[[Tensor], Any], kwargs: Kwargs) -> Kwargs:
    return {name: _mapped(function, value) for name, value in kwargs.items()}


def _mapped(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, list):
        return [_mapped(function, each) for each in value]
    return function(value) if isinstance(value, np.ndarray) else value


def _by_member(kwargs: Kwargs) -> Kwargs:
    """With each member of a list under a name of its own, and nothing that is None."""
    flat: Kwargs = {}
    for name, value in kwargs.items():
        is_list = isinstance(value, list)
        flat |= {f"{name}[{n}]": x for n, x in enumerate(value)} if is_list else {name: value}
    return {name: value for name, value in flat.items() if value is not None}


def _listed(result: Any) -> list[Any]:
    is_nested = isinstance(result, tuple | list)
    return [x for each in result for x in _listed(each)] if is_nested else [result]


def _nested_like(result: Any, flat: Iterator[Any]) -> Any:
    is_nested = isinstance(result, tuple | list)
    return [_nested_like(each, flat) for each in result] if is_nested else next(flat, None)


def _widened(op: Op, kwargs: Kwargs) -> Kwargs:
    """For the reference. A `FloatArray` is float32 in any call."""
    factors = {arg.name for arg in op.args if arg.type == "FloatArray"}
    return _map_arrays(_widen, kwargs) | {n: x for n, x in kwargs.items() if n in factors}


def _widen(array: Tensor) -> Tensor:
    return array.astype(FLOAT64 if array.dtype in FLOATS else array.dtype)


def _require(condition: bool, complaint: str) -> None:
    if not condition:
        raise AssertionError(complaint)


def _strided(target: Target, array: Tensor) -> Tensor:
    """The same values as a reversed, transposed, gapped view that starts 1 element in."""
    if array.ndim == 0:
        return target.to_device(array)
    flipped = array[::-1].T
    padded = np.zeros(tuple(2 * size + 1 for size in flipped.shape), array.dtype)
    if array.dtype in FLOATS:
        padded[...] = np.nan
    inner = (slice(1, None, 2),) * array.ndim
    padded[inner] = flipped
    return target.to_device(padded)[inner].T[::-1]


@dataclass(frozen=True)
class Case:
    """One of an op's samples, on one target and backend, in one dtype."""

    op: Op
    sample: dict[str, Any]
    label: str
    target: Target = CPU
    backend: str = "math"
    dtype: DType = FLOAT64

    def __str__(self) -> str:
        return f"{self.op.name}-{self.label}-{self.target.name}-{self.backend}-{self.dtype}"

    def kwargs(self) -> Kwargs:
        return samples.build(self.op, self.sample, self.dtype)

    def fresh_kwargs(self) -> Kwargs:
        """Other data in the same layouts, with the same indices: it reuses the program."""
        fresh = samples.build(self.op, self.sample, self.dtype, seed=1)
        indices = {arg.name for arg in self.op.args if arg.type == "IntArray"}
        return fresh | {name: x for name, x in self.kwargs().items() if name in indices}

    def reference(self) -> "Case":
        return Case(self.op, self.sample, self.label)

    def to_host(self, arrays: Sequence[Tensor | None]) -> list[Tensor | None]:
        return [None if array is None else self.target.to_host(array) for array in arrays]

    def run(self, device_kwargs: Kwargs) -> list[Tensor | None]:
        random.seed(0)
        with sdpa_kernel(self.backend):
            return _listed(self.op.function(**device_kwargs))

    def forward(self, kwargs: Kwargs) -> list[Tensor]:
        return self.to_host(self.run(_map_arrays(self.target.to_device, kwargs)))

    def backward(self, device_kwargs: Kwargs, grads: Sequence[Tensor], **options: Any) -> Kwargs:
        random.seed(0)
        with sdpa_kernel(self.backend):
            result, pullback = vjp(self.op.function, **device_kwargs)
        found = _by_member(pullback(_nested_like(result, iter(grads)), **options))
        return dict(zip(found, self.to_host(list(found.values())), strict=True))

    def compare(self, actual: Tensor, expected: Tensor, label: str, factor: float = 1) -> None:
        _require((actual is None) == (expected is None), f"{label} is None on one side only")
        if actual is not None and actual.dtype in FLOATS:
            tolerance = max(TOLERANCE[self.dtype], TOLERANCE[actual.dtype]) * factor
            # With one key, say, a gradient cancels to nothing. Its terms' size is then the scale.
            cancels = bool(np.all(np.abs(expected) < _CANCELLED))
            assert_close(actual, expected, tolerance, label, floor=cancels * actual.size**0.5)
        elif actual is not None:
            _require(np.array_equal(actual, expected), f"{label} differs")

    def expected(self, kwargs: Kwargs | None = None) -> list[Tensor | None]:
        return self.reference().forward(_widened(self.op, kwargs or self.kwargs()))

    def expected_gradients(self, kwargs: Kwargs, grads: Sequence[Tensor]) -> Kwargs:
        return self.reference().backward(_widened(self.op, kwargs), _mapped(_widen, [*grads]))

    def has_gradients(self) -> bool:
        op, args = bound(self.op, **self.kwargs())
        try:
            return bool(gradient_metas(op, infer(op, args))) and bool(self.output_grads())
        except ValueError:
            return False

    def output_grads(self, seed: int = 1) -> list[Tensor]:
        """A random gradient, or None, for each returned tensor up to the last that has one."""
        op, args = bound(self.op, **self.kwargs())
        metas, rng = infer(op, args), np.random.default_rng(seed)
        names = [metas[output.name] and output.name for output in op.outputs]
        returned = op.returned_positions([metas[arg.name] for arg in op.args])
        grads = [
            rng.standard_normal(metas[name].shape).astype(metas[name].dtype)
            if name and has_gradient(op, name) and metas[name].dtype in FLOATS
            else None
            for name in _listed(op.result(names, returned))
        ]
        while grads and grads[-1] is None:
            grads.pop()
        return grads

    def check(self) -> None:
        """Run every check that applies. Raises AssertionError at the first that fails."""
        with self.target.context():
            for check in (check_refused,) if "raises" in self.sample else CHECKS:
                try:
                    check(self)
                except AssertionError as error:
                    raise AssertionError(f"{self}: {check.__name__}: {error}") from error


def _relaid(kwargs: Kwargs) -> Kwargs:
    """In another layout, the reference has a program of its own, which other data never met."""
    return _map_arrays(lambda array: array.copy(order="F"), kwargs)


def _require_same_bits(first: Iterable[Tensor], again: Iterable[Tensor]) -> None:
    pairs = zip(first, again, strict=True)
    _require(
        all(a is b or a.tobytes() == b.tobytes() for a, b in pairs), "bits differ between runs"
    )


def check_forward(case: Case) -> None:
    """Values agree with float64, outputs with infermeta, and inputs stay as they were."""
    kwargs = case.kwargs()
    inputs = _map_arrays(case.target.to_device, kwargs)
    outputs = case.run(inputs)
    metas = _listed(infer_meta(case.op.function, **_map_arrays(MetaTensor.of, kwargs)))
    found = [None if output is None else MetaTensor.of(output) for output in outputs]
    _require(found == metas, f"outputs are {found}, but infermeta says {metas}")
    home = device_of(_listed(inputs[case.op.data_type])[0])
    _require(all(x is None or device_of(x) == home for x in outputs), "an output changed device")
    for index, pair in enumerate(zip(case.to_host(outputs), case.expected(), strict=True)):
        case.compare(*pair, f"output {index}")
    written = {*(output.inplace for output in case.op.outputs), *case.op.may_write}
    for name, before in _by_member(kwargs).items():
        if isinstance(before, np.ndarray) and list_of(name) not in written:
            after = case.target.to_host(_by_member(inputs)[name])
            _require(before.tobytes() == after.tobytes(), f"{name} was modified")


def check_repeats(case: Case) -> None:
    """A repeated call is right on fresh data, and then gives its first bits on the first data."""
    given = case.kwargs(), case.fresh_kwargs(), case.kwargs()
    # All are alive at once, so that an address kept from one call is wrong for the next.
    inputs = [_map_arrays(case.target.to_device, kwargs) for kwargs in given]
    first, fresh, again = map(case.to_host, [case.run(each) for each in inputs])
    for outputs, kwargs in ((fresh, _relaid(given[1])), (again, given[2])):
        for index, pair in enumerate(zip(outputs, case.expected(kwargs), strict=True)):
            case.compare(*pair, f"output {index} of a repeated call")
    _require_same_bits(first, again)


def check_strided(case: Case) -> None:
    """Awkward views give the same values."""
    outputs = case.run(_map_arrays(lambda array: _strided(case.target, array), case.kwargs()))
    for index, pair in enumerate(zip(case.to_host(outputs), case.expected(), strict=True)):
        case.compare(*pair, f"output {index}")


def check_unknown_sizes(case: Case) -> None:
    """With any one axis unknown everywhere, infermeta still passes and says nothing false."""
    known = _listed(infer_meta(case.op.function, **case.kwargs()))
    for axis in range(5):

        def hide(array: Tensor, axis: int = axis) -> MetaTensor:
            return MetaTensor(
                [-1 if n == axis else s for n, s in enumerate(array.shape)], array.dtype
            )

        vague = _listed(infer_meta(case.op.function, **_map_arrays(hide, case.kwargs())))
        for guess, truth in zip(vague, known, strict=True):
            sizes = zip(guess.shape, truth.shape, strict=True) if truth is not None else ()
            _require(all(a in (b, None) for a, b in sizes), f"inferred {guess} for {truth}")


def _replaced(by_id: dict[int, Tensor], array: Tensor) -> Tensor:
    return by_id.get(id(array), array)


def _check_by_differences(case: Case, grads: Sequence[Tensor], found: Kwargs) -> None:
    kwargs, rng = _widened(case.op, case.kwargs()), np.random.default_rng(2)
    for name, gradient in found.items():
        direction = rng.standard_normal(gradient.shape)
        target, sides = _by_member(kwargs)[name], []
        for step in (_STEP, -_STEP):
            moved = {id(target): np.asarray(target + step * direction)}
            sides.append(case.forward(_map_arrays(partial(_replaced, moved), kwargs)))
        slope = 0.0
        for grad, high, low in zip(grads, *sides, strict=False):
            if grad is not None:
                finite = np.isfinite(high)
                slope += float((grad[finite] * (high[finite] - low[finite])).sum()) / (2 * _STEP)
        floor = max(float(np.linalg.norm(gradient)), 1.0)
        label = f"{name}'s gradient, by finite differences"
        assert_close((gradient * direction).sum(), slope, _DIFFERENCE_TOLERANCE, label, floor)


def check_gradients(case: Case) -> None:
    """Gradients agree with float64's, as those do with finite differences, and repeat exactly."""
    if not case.has_gradients():
        return
    kwargs, grads = case.kwargs(), case.output_grads()
    expected = case.expected_gradients(kwargs, grads)
    if case.dtype == FLOAT64 and case.target is CPU:
        _check_by_differences(case.reference(), grads, expected)

    inputs = _map_arrays(case.target.to_device, kwargs)
    device_grads = _mapped(case.target.to_device, grads)
    found = case.backward(inputs, device_grads)
    awkward = case.backward(
        _map_arrays(lambda array: _strided(case.target, array), kwargs),
        _mapped(partial(_strided, case.target), grads),
    )
    for name, gradient in found.items():
        _require(
            MetaTensor.of(gradient) == MetaTensor.of(_by_member(kwargs)[name]),
            f"{name}'s gradient's meta",
        )
        case.compare(gradient, expected[name], f"{name}'s gradient", 2)
        case.compare(awkward[name], expected[name], f"{name}'s gradient, from strided inputs", 2)
    fresh, fresh_grads = case.fresh_kwargs(), case.output_grads(seed=3)
    repeated = case.backward(
        _map_arrays(case.target.to_device, fresh), _mapped(case.target.to_device, fresh_grads)
    )
    for name, truth in case.expected_gradients(_relaid(fresh), fresh_grads).items():
        case.compare(repeated[name], truth, f"{name}'s gradient, from a repeated call", 2)
    _require_same_bits(found.values(), case.backward(inputs, device_grads).values())
    names = [*dict.fromkeys(map(list_of, found))]
    for name in dict.fromkeys(names[1:2] + names[-1:]):
        alone = case.backward(inputs, device_grads, wrt=[name])
        members = [member for member in found if list_of(member) == name]
        _require(list(alone) == members, f"wrt=[{name!r}] gave {list(alone)}")
        for member in members:
            case.compare(alone[member], expected[member], f"{member}'s gradient, alone", 2)


def check_refused(case: Case) -> None:
    """A bad call raises the declared error, naming the op. Index values stay on the host."""
    kwargs = case.kwargs()
    for arg in case.op.args:
        if arg.type in ("Tensor", TENSOR_LIST) and arg.name in kwargs:
            kwargs[arg.name] = _mapped(case.target.to_device, kwargs[arg.name])
    try:
        case.op.function(**kwargs)
    except (ValueError, TypeError) as error:
        _require(type(error).__name__ == case.sample["raises"], f"raised {error!r}")
        for text in (case.op.name, str(case.sample.get("match", ""))):
            _require(text in str(error), f"{text!r} is not in {error!r}")
    else:
        raise AssertionError(f"expected {case.sample['raises']}, but the call ran")


CHECKS = (check_forward, check_repeats, check_strided, check_unknown_sizes, check_gradients)


def cases(
    op: Callable[..., Any] | str | Op,
    target: Target = CPU,
    dtypes: Sequence[DType] = FLOATS,
) -> Iterator[Case]:
    """Each sample, in each dtype, on each distinct kernel that takes it."""
    record = lookup(op)
    for index, sample in enumerate(record.samples):
        if "raises" in sample:
            yield Case(record, sample, f"sample{index}", target, "math", FLOAT32)
            continue
        for dtype in map(np.dtype, dtypes):
            by_kernel: dict[str, str] = {}
            with target.context():
                kwargs = _map_arrays(target.to_device, samples.build(record, sample, dtype))
                for backend in BACKENDS:
                    try:
                        with sdpa_kernel(backend):
                            kernel = explain(record.function, **kwargs).kernel.run
                    except NoBackendError:
                        continue
                    by_kernel.setdefault(backend if record.kernels.calls_ops else kernel, backend)
            for backend in by_kernel.values():
                yield Case(record, sample, f"sample{index}", target, backend, dtype)


def opcheck(
    op: Callable[..., Any] | str,
    targets: Sequence[Target] | None = None,
    dtypes: Sequence[DType] = FLOATS,
) -> int:
    """Check `op` on its spec's samples, and return how many cases passed.

    Raises AssertionError at the first failure. The reference is the op's `math` backend on the CPU
    in float64. By default the targets are the CPU, and the GPU if there is one. Reseeds dropout.
    """
    chosen = available_targets() if targets is None else targets
    found = [case for target in chosen for case in cases(op, target, dtypes)]
    if all("raises" in case.sample for case in found):
        raise AssertionError(
            f"{lookup(op).name} has no sample that runs; add `samples` to its entry"
        )
    for case in found:
        case.check()
    return len(found)
