"""Gives kernels typed access to the fields of the classes that `records` describes."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import types
from numba.core.imputils import lower_getattr_generic, lower_setattr_generic
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import intrinsic, models, register_model

from framework.kernels.cpu.host.records import CANCELLED, JOB_OFFSET, layout
from framework.kernels.cpu.simd.language import (
    F64,
    I8,
    I32,
    I64,
    Builder,
    Value,
    numba_type,
    primitive,
    real_type,
)


class Struct(types.Type):
    """The address of a record."""

    def __init__(self, record: type) -> None:
        self.record = record
        super().__init__(f"{record.__module__}.{record.__name__}")


@register_model(Struct)
class _StructModel(models.PrimitiveModel):
    def __init__(self, manager: Any, struct: Struct) -> None:
        super().__init__(manager, struct, I8.as_pointer())


def _field_type(holds: Any) -> types.Type:
    if isinstance(holds, str):
        element = {"real": real_type(), "float64": F64, "int64": I64, "int32": I32}[holds]
        return numba_type(element.as_pointer())
    return {int: types.int64, float: types.float64}.get(holds) or Struct(holds)


@infer_getattr
class _Fields(AttributeTemplate):
    key = Struct

    def generic_resolve(self, struct: Struct, name: str) -> types.Type | None:
        field = layout(struct.record).fields.get(name)
        return None if field is None else _field_type(field.holds)


def _at(builder: Builder, base: Value, offset: Value, element: ir.Type) -> Value:
    return builder.bitcast(builder.gep(base, [offset]), element.as_pointer())


@lower_getattr_generic(Struct)
def _get(context: Any, builder: Builder, struct: Struct, base: Value, name: str) -> Value:
    shape = layout(struct.record)
    field = shape.fields[name]
    kind = context.get_value_type(_field_type(field.holds))
    if field.place == "matrix":
        start = builder.mul(_get(context, builder, struct, base, "matrix_bytes"), I64(field.offset))
        return _at(builder, base, builder.add(start, I64(shape.fixed_bytes)), kind.pointee)
    if field.place == "buffer":
        return _at(builder, base, I64(field.offset), kind.pointee)
    value = builder.load(_at(builder, base, I64(field.offset), kind))
    if issubclass(struct.record, tuple):  # lets LLVM keep a job's fields in registers
        value.set_metadata("invariant.load", builder.module.add_metadata([]))
    return value


@lower_setattr_generic(Struct)
def _set(context: Any, builder: Builder, call: Any, values: list[Value], name: str) -> None:
    field = layout(call.args[0].record).fields[name]
    value = context.cast(builder, values[1], call.args[1], _field_type(field.holds))
    builder.store(value, _at(builder, values[0], I64(field.offset), value.type))


def viewer(record: type) -> Callable[[int], Any]:
    """A function for kernels, which sees the memory at an address as `record`."""

    @intrinsic
    def view(_: Any, address: types.Type) -> Any:
        def emit(context: Any, builder: Builder, call: Any, values: list[Value]) -> Value:
            return builder.inttoptr(values[0], I8.as_pointer())

        return Struct(record)(types.int64), emit

    return view


@primitive
def given(builder: Builder, pointer: Value) -> Value:
    """Whether an optional array, record or pointer is there."""
    return builder.icmp_unsigned("!=", pointer, pointer.type(None))


@primitive
def cancelled(builder: Builder, job: Value) -> Value:
    """Whether the caller was interrupted. A task that can run for long should ask, and return."""
    flag = builder.load_atomic(
        _at(builder, job, I64(8 * CANCELLED - JOB_OFFSET), I64), "monotonic", 8
    )
    return builder.icmp_unsigned("!=", flag, I64(0))
