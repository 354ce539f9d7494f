"""Joins a kernel's functions behind a C entry point, and compiles them to object code."""

import importlib
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba.core import cgutils, config, types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from framework.kernels.cpu.host.compiler import Build, target_machine
from framework.kernels.cpu.host.loader import ENTRY
from framework.kernels.cpu.host.records import JOB_OFFSET, Launch
from framework.kernels.cpu.simd import build
from framework.kernels.cpu.simd.families import FAMILY
from framework.kernels.cpu.simd.language import I8, I64, Builder, Translation, translate
from framework.kernels.cpu.simd.structs import Struct


def _claim_tasks(builder: Builder, launch: Any, run: Any) -> None:
    """Take a seat, then run tasks until none is left or the job is cancelled."""

    def cell(name: str) -> Any:
        return builder.gep(launch, [I64(Launch._fields.index(name))])

    with FAMILY.subnormals_flushed(builder):
        seat = builder.sub(
            builder.atomic_rmw("sub", cell("free_seats"), I64(1), "monotonic"), I64(1)
        )
        offset = builder.mul(seat, builder.load(cell("scratch_bytes")))
        scratch = builder.add(builder.load(cell("scratch")), offset)
        job = builder.gep(builder.bitcast(launch, I8.as_pointer()), [I64(JOB_OFFSET)])
        seated, claim, work, done = (builder.append_basic_block() for _ in range(4))
        builder.cbranch(builder.icmp_signed(">=", seat, I64(0)), seated, done)
        builder.position_at_end(seated)
        claimed = builder.load_atomic(cell("next_task"), "monotonic", 8)
        with builder.if_then(builder.icmp_signed(">=", claimed, builder.load(cell("tasks")))):
            builder.store_atomic(I64(1), cell("late"), "monotonic", 8)
        builder.branch(claim)
        builder.position_at_end(claim)
        task = builder.atomic_rmw("add", cell("next_task"), I64(1), "monotonic")
        is_live = cgutils.is_null(builder, builder.load_atomic(cell("cancelled"), "monotonic", 8))
        is_left = builder.icmp_signed("<", task, builder.load(cell("tasks")))
        builder.cbranch(builder.and_(is_left, is_live), work, done)
        builder.position_at_end(work)
        run(job, task, scratch)
        builder.branch(claim)
        builder.position_at_end(done)


def _entry(function: Any, job: type | None) -> tuple[ir.Module, Any]:
    kinds = (
        [types.CPointer(types.int64)] if job is None else [Struct(job), types.int64, types.int64]
    )
    callee, context = translate(function.source, kinds), cpu_target.target_context
    module = callee.library.create_ir_module(ENTRY)
    entry = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64.as_pointer()]), ENTRY)
    builder = ir.IRBuilder(entry.append_basic_block())

    def run(*args: Any) -> None:
        context.call_internal_no_propagate(builder, callee.fndesc, callee.signature, args)

    if job is None:
        run(*entry.args)
    else:
        _claim_tasks(builder, entry.args[0], run)
    builder.ret_void()
    return module, callee.library


def _link(module: Any, library: Any, seen: set[Any]) -> None:
    if library in seen:
        return
    seen.add(library)
    if not isinstance(library, Translation):  # one of Numba's own builtins
        module.link_in(library._get_module_for_linking(), preserve=True)
        return
    for text in library.texts:
        module.link_in(llvm.parse_assembly(text))
    for callee in library.callees:
        _link(module, callee, seen)


@contextmanager
def _jit_enabled() -> Iterator[None]:
    """NUMBA_DISABLE_JIT is for code that also runs as Python, but Numba's builtins obey it too."""
    config.reload_config()
    was_disabled, config.DISABLE_JIT = config.DISABLE_JIT, False
    try:
        yield
    finally:
        config.DISABLE_JIT = was_disabled


@global_compiler_lock
@_jit_enabled()
def optimised_module(path: str, job: type | None, chosen: Build) -> Any:
    hook = products = None
    if job is not None:
        hook = importlib.import_module("framework.kernels.cpu.attention.hooks").compile_hook(
            chosen.hook
        )
        kind = next((flag for flag in ("narrow", "int16") if flag in chosen.flags), "wide")
        products = importlib.import_module(f"framework.kernels.cpu.attention.{kind}")
    build.configure(chosen, hook, products)
    function = pkgutil.resolve_name(path)
    entry, library = _entry(function, job)
    module = llvm.parse_assembly(str(entry))
    _link(module, library, set())
    machine = target_machine()
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name != ENTRY:
            symbol.linkage = llvm.Linkage.internal
    # The kernels are vectorised and unrolled by hand.
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return module


def object_code(path: str, job: type | None, chosen: Build) -> bytes:
    return target_machine().emit_object(optimised_module(path, job, chosen))
