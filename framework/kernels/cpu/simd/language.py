"""Two decorators that extend Numba: `@native` for Python functions, `@primitive` for LLVM ones.

Numba's own `njit` optimises and assembles every function, again inside each of its callers. Here it
only translates them, and `linker` optimises a whole kernel once, which is several times quicker.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from llvmlite import ir
from numba.core import cgutils, compiler, types
from numba.core.codegen import JITCodeLibrary
from numba.core.imputils import lower_builtin
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import models, register_model

from framework.kernels.cpu.simd import build

Value: TypeAlias = Any  # an llvmlite value
Builder: TypeAlias = Any
I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()
_SCALARS = {I1: types.boolean, I32: types.int32, I64: types.int64}
_SCALARS |= {F32: types.float32, F64: types.float64}


class Vector(types.Type):
    def __init__(self, llvm_type: ir.VectorType) -> None:
        self.llvm_type = llvm_type
        super().__init__(f"Vector{llvm_type.count}x{llvm_type.element}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.llvm_type)


def real_type() -> ir.Type:
    return F32 if build.REAL_BYTES == 4 else F64


def numba_type(llvm_type: ir.Type) -> types.Type:
    if isinstance(llvm_type, ir.VectorType):
        return Vector(llvm_type)
    if isinstance(llvm_type, ir.PointerType):
        return types.CPointer(_SCALARS[llvm_type.pointee])
    return _SCALARS[llvm_type]


def _register(key: Any, infer: Callable[..., Any], emit: Any, patterns: Sequence[Any]) -> None:
    class Template(AbstractTemplate):
        prefer_literal = True

        def generic(self, args: tuple[types.Type, ...], keywords: dict[str, Any]) -> Any:
            return None if keywords else infer(*args)

    Template.key = staticmethod(key)
    infer_global(key, types.Function(Template))
    for pattern in patterns:
        lower_builtin(key, *pattern)(emit)


def _stand_in(function: Callable[..., Any]) -> Any:
    def stand_in(*args: Any) -> Any:
        raise TypeError(f"{function.__name__} runs only inside a compiled kernel")

    stand_in.__name__ = stand_in.__qualname__ = function.__name__
    stand_in.source = function  # type: ignore[attr-defined]
    return stand_in


def _operands(
    builder: Builder, kinds: Sequence[types.Type], values: Sequence[Value]
) -> list[Value]:
    """A literal arrives as a constant, and a tuple as a list."""
    return [
        ir.Constant(value.type, kind.literal_value)
        if isinstance(kind, types.IntegerLiteral)
        else _operands(builder, kind.types, cgutils.unpack_tuple(builder, value))
        if isinstance(kind, types.BaseTuple)
        else value
        for kind, value in zip(kinds, values, strict=True)
    ]


def extend(key: Any, emit: Callable[..., Value | None], *patterns: tuple[type, ...]) -> None:
    """Implement calls to `key` as `emit(builder, *values)`, where the types match a pattern."""

    def infer(*kinds: types.Type) -> Any:
        if patterns and not any(
            len(p) == len(kinds) and all(map(isinstance, kinds, p)) for p in patterns
        ):
            return None
        # The result's type is whatever a trial run in a throwaway function gives.
        parameters = [cpu_target.target_context.get_value_type(kind) for kind in kinds]
        trial = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), parameters), "trial")
        builder = ir.IRBuilder(trial.append_basic_block())
        result = emit(builder, *_operands(builder, kinds, trial.args))
        return signature(types.none if result is None else numba_type(result.type), *kinds)

    def lower(context: Any, builder: Builder, call: Any, values: Sequence[Value]) -> Value:
        result = emit(builder, *_operands(builder, call.args, values))
        return context.get_dummy_value() if result is None else result

    _register(key, infer, lower, patterns or [(types.VarArg(types.Any),)])


def primitive(emit: Callable[..., Value | None]) -> Any:
    """A function for kernels to call. `emit` is its `.source`, which other primitives may call."""
    key = _stand_in(emit)
    extend(key, emit)
    return key


class Translation(JITCodeLibrary):
    """Keeps a function's LLVM text as Numba wrote it, with the functions that it calls."""

    def __init__(self) -> None:
        super().__init__(cpu_target.target_context.codegen(), "native")
        self.texts: list[str] = []
        self.callees: list[Any] = []

    def add_ir_module(self, module: ir.Module) -> None:
        self.texts.append(str(module))

    def add_linking_library(self, library: Any) -> None:
        self.callees.append(library)


# By function and argument types: the constants that a translation read, and its result.
_translated: dict[tuple[Any, ...], list[tuple[dict[str, Any], Any]]] = defaultdict(list)


def translate(function: Callable[..., Any], kinds: Sequence[types.Type]) -> Any:
    """Numba's compile result for a `@native` function's source, in the current build."""
    known = _translated[function, *kinds]
    for read, result in known:
        if build.agrees_with(read):
            build.note(read)
            return result
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.no_rewrites, flags.enable_ssa, flags.error_model = True, False, "numpy"
    flags.forceinline = getattr(function, "inline", False)
    contexts = cpu_target.typing_context, cpu_target.target_context
    with build.reading() as read:
        result = compiler.compile_extra(
            *contexts, function, tuple(kinds), None, flags, {}, library=Translation()
        )
    known.append((read, result))
    return result


def native(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function of scalars, vectors, pointers and records. It allocates nothing and never raises.

    Arguments are positional, and a variable keeps one type.
    """

    def infer(*kinds: types.Type) -> Any:
        return translate(function, [types.unliteral(kind) for kind in kinds]).signature

    def lower(context: Any, builder: Builder, call: Any, values: Sequence[Value]) -> Value:
        callee = translate(function, call.args)
        context.add_linking_libs([callee.library])
        return context.call_internal_no_propagate(builder, callee.fndesc, call, values)[1]

    key = _stand_in(function)
    _register(key, infer, lower, [(types.VarArg(types.Any),)])
    return key


def inline(function: Callable[..., Any]) -> Any:
    """`@native`, always inlined: for what runs in inner loops."""
    function.inline = True  # type: ignore[attr-defined]
    return native(function)


def call(builder: Builder, name: str, result: ir.Type, *args: Value) -> Value:
    """Call an LLVM intrinsic or a C function."""
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)
