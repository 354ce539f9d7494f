"""The instructions that plain LLVM cannot spell, for each family of processors.

`FAMILY` is that of the processor being built for. An instruction that only some of a family have
also needs a column in `host/instruction_sets.py`, which says where it may be used.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import ir

from framework.kernels.cpu.simd import build
from framework.kernels.cpu.simd.language import I16, I32, I64, Builder, Value, call
from framework.kernels.cpu.simd.vectors import shuffle, spread, suffix, vector_of

_VOID = ir.VoidType()


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


_BFLOATS = ir.VectorType(_BFloat(), build.INSTRUCTIONS.vector_bytes // 2)


class Family:
    """Any processor that LLVM knows."""

    @contextmanager
    def subnormals_flushed(self, builder: Builder) -> Iterator[None]:
        """Sharply peaked scores give tiny weights, which many processors multiply slowly."""
        yield

    def pause(self, builder: Builder) -> None:
        """One turn of a spinning wait."""

    def factor_at(self, builder: Builder, pointer: Value) -> Value:
        """One word in every lane, as the first operand of a register tile's products."""
        return spread(builder, builder.load(pointer))

    def permute(self, builder: Builder, x: Value, lanes: Value) -> Value:
        """`x[lanes]`, for int32 `lanes`."""
        result = x.type(ir.Undefined)
        for n in map(I32, range(build.LANES)):
            element = builder.extract_element(x, builder.extract_element(lanes, n))
            result = builder.insert_element(result, element, n)
        return result

    def dot_pairs(self, builder: Builder, a: Value, b: Value, total: Value) -> Value:
        """Adds two products of bfloat16 to each lane. `a` and `b` are any full vectors' bits."""
        raise NotImplementedError(f"{build.INSTRUCTIONS.name} does not multiply pairs")

    def dot_int16(self, builder: Builder, a: Value, b: Value, total: Value) -> Value:
        """Likewise for int16, where `total` holds int32."""
        raise NotImplementedError(f"{build.INSTRUCTIONS.name} does not multiply int16")

    def bfloats(self, builder: Builder, x: Value, y: Value) -> Value:
        """One vector of `x`'s lanes and then `y`'s, rounded to bfloat16."""
        return builder.fptrunc(shuffle(builder, x, y, range(_BFLOATS.count)), _BFLOATS)


class X86(Family):
    _FLUSH = 0x8040  # MXCSR's FTZ and DAZ bits

    @contextmanager
    def subnormals_flushed(self, builder: Builder) -> Iterator[None]:
        saved, changed = builder.alloca(I32), builder.alloca(I32)
        call(builder, "llvm.x86.sse.stmxcsr", _VOID, saved)
        builder.store(builder.or_(builder.load(saved), I32(self._FLUSH)), changed)
        call(builder, "llvm.x86.sse.ldmxcsr", _VOID, changed)
        yield
        call(builder, "llvm.x86.sse.ldmxcsr", _VOID, saved)

    def pause(self, builder: Builder) -> None:
        call(builder, "llvm.x86.sse2.pause", _VOID)

    def permute(self, builder: Builder, x: Value, lanes: Value) -> Value:
        if build.LANES != 16:
            return super().permute(builder, x, lanes)
        return call(builder, "llvm.x86.avx512.permvar.sf.512", x.type, x, lanes)

    def dot_pairs(self, builder: Builder, a: Value, b: Value, total: Value) -> Value:
        a, b = builder.bitcast(a, _BFLOATS), builder.bitcast(b, _BFLOATS)
        return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", total.type, total, a, b)

    def dot_int16(self, builder: Builder, a: Value, b: Value, total: Value) -> Value:
        kind, bits = total.type, 8 * build.INSTRUCTIONS.vector_bytes
        if build.INSTRUCTIONS.adds_int16_products:
            a, b = builder.bitcast(a, kind), builder.bitcast(b, kind)
            return call(builder, f"llvm.x86.avx512.vpdpwssd.{bits}", kind, total, a, b)
        a, b = (builder.bitcast(x, ir.VectorType(I16, bits // 16)) for x in (a, b))
        name = "llvm.x86.avx512.pmaddw.d.512" if bits == 512 else "llvm.x86.avx2.pmadd.wd"
        return builder.add(total, call(builder, name, kind, a, b))

    def bfloats(self, builder: Builder, x: Value, y: Value) -> Value:
        return call(builder, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", _BFLOATS, y, x)


class Arm(Family):
    _FLUSH = 1 << 24  # FPCR's FZ bit
    _FULL_BARRIER = 15

    @contextmanager
    def subnormals_flushed(self, builder: Builder) -> Iterator[None]:
        saved = call(builder, "llvm.aarch64.get.fpcr", I64)
        call(builder, "llvm.aarch64.set.fpcr", _VOID, builder.or_(saved, I64(self._FLUSH)))
        yield
        call(builder, "llvm.aarch64.set.fpcr", _VOID, saved)

    def pause(self, builder: Builder) -> None:
        """YIELD takes no time on a core with one thread. ISB does, as x86's PAUSE does."""
        call(builder, "llvm.aarch64.isb", _VOID, I32(self._FULL_BARRIER))

    def factor_at(self, builder: Builder, pointer: Value) -> Value:
        """Products can read one lane. Without the fence, LD1R would take one of their slots."""
        word = builder.load(pointer)
        x = builder.insert_element(vector_of(word.type)(ir.Undefined), word, I32(0))
        kind, name = (_BFLOATS, "v8bf16") if build.PAIRED else (x.type, suffix(x.type))
        fenced = call(builder, f"llvm.arithmetic.fence.{name}", kind, builder.bitcast(x, kind))
        x = builder.bitcast(fenced, x.type)
        return shuffle(builder, x, x, [0] * build.LANES)

    def dot_pairs(self, builder: Builder, a: Value, b: Value, total: Value) -> Value:
        a, b = builder.bitcast(a, _BFLOATS), builder.bitcast(b, _BFLOATS)
        return call(builder, "llvm.aarch64.neon.bfdot.v4f32.v8bf16", total.type, total, b, a)


FAMILY = {"x86": X86, "arm": Arm, "other": Family}[build.INSTRUCTIONS.family]()
