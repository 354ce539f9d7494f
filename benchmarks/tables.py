"""The named cases and their targets. A target is a ratio to the fastest peer."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from benchmarks.best.case import AgainstTheBest
from benchmarks.dense import Dense
from benchmarks.models import MINILM, SMOLLM, Model
from benchmarks.others import Block, Ragged, Sparse
from benchmarks.serving import Drafts, EightBit, Latent, Mixed, SharedPrefix


class Row(NamedTuple):
    work: str
    case: Any
    target: float


CAUSAL = (
    Dense(1, 1024, 1024, 12, 12, 64, causal=True),
    Dense(1, 2048, 2048, 16, 4, 128, causal=True),
)
SHORT = (Dense(32, 64, 64, 12, 12, 32), Dense(8, 197, 197, 12, 12, 64))
DECODE = (Dense(4, 1, 4096, 32, 8, 128), Dense(1, 1, 4096, 32, 8, 128))
WINDOW = Dense(1, 4096, 4096, 8, 8, 64, pattern="window")


def cpu() -> Iterator[Row]:
    yield Row("dense", Dense(1, 2048, 2048, 8, 8, 64), 1.1)
    yield from (Row("causal", case, 1.5) for case in CAUSAL)
    yield from (Row("decode", case, 2) for case in DECODE)
    for dtype in ("bfloat16", "float16"):
        yield from (Row(f"decode, {dtype}", replace(case, dtype=dtype), 8) for case in DECODE)
    yield from (Row("decode, paged", replace(case, layout="paged"), 2) for case in DECODE)
    yield Row("padding mask", Dense(8, 512, 512, 12, 12, 64, pattern="padding"), 2)
    yield from (Row("short", case, 1.2) for case in SHORT)
    for dtype, target in (("bfloat16", 2), ("float16", 2), ("float64", 1.5)):
        for kind, cases in (("causal", CAUSAL), ("short", SHORT)):
            yield from (
                Row(f"{kind}, {dtype}", replace(case, dtype=dtype), target) for case in cases
            )
    yield from (Row("training", replace(case, backward=True), 1.5) for case in CAUSAL)
    yield from (
        Row("training, dropout", replace(case, backward=True, dropout=0.1), 3) for case in CAUSAL
    )
    ragged = Ragged(32, 8, 512, 12, 64)
    yield Row("variable length, packed", ragged, 1.5)
    yield Row(
        "variable length, padded",
        replace(ragged, op="variable_length_memory_efficient_attention"),
        1.5,
    )
    yield Row("CSR, 64 keys a row", Sparse(4096, 64, 8, 64), 2)
    yield Row("window of 256, by argument", replace(WINDOW, given_as="argument"), 8)
    yield Row("window of 256, by mask", WINDOW, 8)
    yield Row("fused attention block", Block(8, 128, 12, 64), 1.1)
    yield Row("tiny call", Dense(1, 8, 8, 2, 2, 16, round_trip=True), 1)


def best() -> Iterator[Row]:
    rows = (
        Row("dense", AgainstTheBest(1, 2048, 2048, 8, 8, 64), 1.25),
        Row("causal", AgainstTheBest(1, 1024, 1024, 12, 12, 64, causal=True), 1.25),
        Row("causal", AgainstTheBest(1, 2048, 2048, 16, 4, 128, causal=True), 1.25),
        Row("short", AgainstTheBest(8, 197, 197, 12, 12, 64), 1.25),
        Row("window of 256", AgainstTheBest(1, 4096, 4096, 8, 8, 64, True, window=256), 1.25),
        Row("decode", AgainstTheBest(4, 1, 4096, 32, 8, 128), 1),
        Row("decode", AgainstTheBest(3, 1, 3000, 28, 4, 128), 1),
        Row("decode", AgainstTheBest(1, 1, 16384, 32, 8, 128), 1),
        Row("small decode", AgainstTheBest(1, 1, 512, 9, 3, 64), 1),
    )
    yield from rows
    for work, case, target in rows:
        yield Row(f"{work}, bfloat16", replace(case, dtype="bfloat16"), target)


def serving() -> Iterator[Row]:
    half = {"dtype": "bfloat16"}
    yield Row("int8 cache", EightBit(4, 1, 16384, 32, 8, 128, **half), 1.7)
    yield Row("fp8 cache", EightBit(4, 1, 16384, 32, 8, 128, stored="float8_e4m3fn", **half), 1)
    yield Row("four draft tokens", Drafts(1, 4, 16384, 32, 8, 128, **half), 0.7)
    yield Row("latent cache", Latent(4, 1, 8192, 16, 1, 576, **half), 1)
    yield Row("a chunk and 15 decodes", Mixed(16, 256, 2048, 32, 8, 128, **half), 1)
    yield Row("a chunk and 15 decodes, float32", Mixed(16, 256, 1024, 9, 3, 64), 1)
    yield Row("a shared prefix of 4,096", SharedPrefix(16, 1, 4352, 32, 8, 128, **half), 1.9)


def flex() -> Iterator[Row]:
    yield Row("window of 256", replace(WINDOW, given_as="argument", against="flex"), 1)
    for work, pattern in (
        ("relative bias", "relative"),
        ("prefix LM", "prefix"),
        ("documents", "documents"),
    ):
        yield Row(work, replace(WINDOW, pattern=pattern, given_as="variant", against="flex"), 1)
    yield Row("plain attention", replace(WINDOW, pattern=None, against="flex"), 1)


def tensors() -> Iterator[Row]:
    """One row of each kind, with our op called on PyTorch tensors."""
    rows = {row.work: row for row in reversed(list(cpu())) if "float" not in row.work}
    for row in reversed(rows.values()):
        direct = {"round_trip": False} if row.work == "tiny call" else {}
        yield row._replace(case=replace(row.case, tensors=True, **direct))


def avx2() -> Iterator[Row]:
    """Against PyTorch alone, as the other peers cannot be held to AVX2."""
    kinds = ("dense", "causal", "short", "decode", "training", "fused attention block")
    for row in cpu():
        if row.work in kinds:
            yield row._replace(
                case=replace(row.case, against="PyTorch")
                if isinstance(row.case, Dense)
                else row.case
            )


def models() -> Iterator[Row]:
    yield Row("MiniLM, short", Model(MINILM, 1, 16), 0.95)
    yield Row("MiniLM, padded batch", Model(MINILM, 16, 512), 1)
    yield Row("SmolLM2, short", Model(SMOLLM, 1, 16), 0.95)
    yield Row("SmolLM2, long", Model(SMOLLM, 1, 2000), 1)


def cuda() -> Iterator[Row]:
    def dense(*shape: int, dtype: str = "bfloat16", **options: Any) -> Dense:
        return Dense(*shape, dtype=dtype, device="cuda", **options)

    for backward in (False, True):
        kind = "training" if backward else "forward"
        case = dense(4, 4096, 4096, 16, 16, 128, backward=backward, against="PyTorch flash")
        yield Row(f"{kind}, portable kernel", replace(case, portable=True), 0.9)
        for size in (64, 128, 256):
            for length, causal in ((2048, False), (16384, False), (2048, True), (16384, True)):
                shape = (16384 // length, length, length, 2048 // size, 2048 // size, size)
                yield Row(
                    kind + ", causal" * causal, dense(*shape, causal=causal, backward=backward), 1
                )
    for pattern in ("padding", "window", "documents"):
        yield Row(f"{pattern} mask", dense(4, 4096, 4096, 16, 16, 128, pattern=pattern), 2)
    yield Row(
        "window mask, against flex",
        dense(4, 4096, 4096, 16, 16, 128, pattern="window", against="flex"),
        1,
    )
    case = dense(4, 4096, 4096, 16, 16, 128, pattern="documents", given_as="lowest")
    yield Row("documents mask of finfo.min", case, 2)
    yield Row("documents, by FlashMask", replace(case, given_as="flashmask"), 2)
    weak = {
        dtype: dense(2, 2048, 2048, 16, 16, 64, dtype=dtype) for dtype in ("float32", "float64")
    }
    for work, case in (weak | {"head size 512": dense(2, 2048, 2048, 8, 8, 512)}).items():
        yield Row(work, case, 2)
        yield Row(f"{work}, unproven kernel", replace(case, unproven=True), 2)
    yield Row("CSR, 64 keys a row", Sparse(4096, 64, 8, 64, device="cuda"), 2)
    for layout in ("length first", "paged"):
        yield Row(f"decode, {layout}", dense(32, 1, 4096, 32, 8, 128, layout=layout), 1)
    yield Row("tiny call", dense(1, 8, 8, 2, 2, 16), 1)
    yield Row("tiny call, PyTorch tensors", dense(1, 8, 8, 2, 2, 16, tensors=True), 1)
