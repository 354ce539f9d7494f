"""The rules that tie query, key and value together, whatever their layout."""

from typing import NamedTuple

from framework.base.dtypes import ACCUMULATOR, DType
from framework.infermeta import checks
from framework.infermeta.meta_tensor import MetaTensor, Size

Shape = tuple[Size, ...]
BSHD = "[batch, length, heads, head size]"
BHSD = "[batch, heads, length, head size]"
SHD = "[length, heads, head size]"
PACKED = "[tokens, heads, head size]"
POOL = "[pages, page size, heads, head size]"


class Heads(NamedTuple):
    batch: Size
    query_length: Size
    key_length: Size
    heads: Size
    key_heads: Size
    value_size: Size
    dtype: DType

    @property
    def scores(self) -> tuple[Size, ...]:
        return self.batch, self.heads, self.query_length, self.key_length

    @property
    def out(self) -> MetaTensor:
        return MetaTensor((self.batch, self.query_length, self.heads, self.value_size), self.dtype)

    @property
    def lse(self) -> MetaTensor:
        return MetaTensor(self.scores[:3], ACCUMULATOR[self.dtype])

    @property
    def state(self) -> MetaTensor:
        return MetaTensor((*self.scores[:3], 2), ACCUMULATOR[self.dtype])


def _as_bshd(tensor: MetaTensor, layout: str) -> Shape:
    if layout == BHSD:
        return tuple(tensor.shape[axis] for axis in (0, 2, 1, 3))
    return (1, *tensor.shape) if layout == SHD else tensor.shape


def attention_heads(
    query: MetaTensor, key: MetaTensor, value: MetaTensor, layout: str = BSHD
) -> Heads:
    checks.rank("query", query, layout)
    checks.rank("key", key, layout)
    checks.rank("value", value, layout)
    checks.one_float_dtype(query=query, key=key, value=value)
    q, k, v = (_as_bshd(tensor, layout) for tensor in (query, key, value))
    return tied_heads(q, k, v, query.dtype)


def tied_heads(q: Shape, k: Shape, v: Shape, dtype: DType, paged: bool = False) -> Heads:
    """From shapes as `[batch, length, heads, head size]`, or a pool's."""
    if paged:
        batch = q[0]
        checks.agree("number of pages", key=k[0], value=v[0])
    else:
        batch = checks.agree("batch size", query=q[0], key=k[0], value=v[0])
    key_length = checks.agree("page size" if paged else "length", key=k[1], value=v[1])
    key_heads = checks.agree("number of heads", key=k[2], value=v[2])
    checks.agree("head size", query=q[3], key=k[3])
    checks.head_groups(q[2], key_heads)
    checks.length("query's length", q[1])
    checks.length("key's length", key_length)
    return Heads(batch, q[1], key_length, q[2], key_heads, v[3], dtype)
