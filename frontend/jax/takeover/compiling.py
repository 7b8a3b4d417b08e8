"""From a function that JAX has lowered to native code that XLA can call."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

from ....ir import ops
from ....ir.core.registry import DEFAULT
from ....ir.program.program import Program
from ....ir.program.trace import Trace, Value, type_of
from ....ir.support.collector import collector_paused
from ....ir.support.errors import Error, Unsupported, user_location
from ....ir.types import dtypes
from ....ir.types.layout import row_major
from ....ir.types.shape import TOKEN, Shape
from ...jit.backends import NATIVE
from ..bridge import expansions, jit_internals  # noqa: F401 (`expansions` registers its rules)
from ..bridge.importer import Importer, as_type
from ..bridge.jit_internals import Compiled, Lowered

Donations = tuple[tuple[int, int], ...]

_warned: dict[Any, Any] = {}  # so that Python's default filter shows each message once


def compile_or_warn(name: str, lower: Callable[[], Lowered], donations: Donations) -> Compiled | None:
    try:
        return _compile(lower, donations)
    except Error as error:
        cause = error.cause
        location = error.location
    except Exception as error:  # a fault of ours must not stop a program that JAX can run
        cause = f"{type(error).__name__}: {error}"
        location = user_location()
    message = Error(f"minormajor cannot compile {name}, so XLA runs it: {cause}", location)
    warnings.warn_explicit(str(message), UserWarning, location.file, location.line, registry=_warned)
    return None


@collector_paused()
def _compile(lower: Callable[[], Lowered], donations: Donations) -> Compiled:
    from ....runtime.native.loader import NativeRunner
    from ....runtime.native.xla_ffi import XlaCallable

    program = _imported(lower())
    arguments = program.parameter_shapes
    results = program.result_shape.leaves()
    program.heirs = {at: heir for at, heir in donations if results[heir : heir + 1] == (arguments[at],)}
    program.donated = frozenset(program.heirs)
    build = NATIVE.build(program, None)
    if not isinstance(build.runner, NativeRunner):
        raise Unsupported("it has values that native code cannot hold")
    _register_handler()
    code = XlaCallable(build.runner, build.program.plan)
    manifest = build.runner.artifact.manifest
    donors = {result.donor: at for at, result in enumerate(manifest.results) if result.donor is not None}
    return Compiled(code.handle, arguments, results, donors, code)


@functools.cache
def _register_handler() -> None:
    from ....runtime.native.xla_ffi import the_handler

    jit_internals.register_handler(the_handler().address)


def _in_transit(shape: Shape) -> Shape:
    """How an array passes to and from XLA, which packs elements of under a byte where we give each its own."""
    dtype = dtypes.working_type(shape.dtype) if dtypes.BITS[shape.dtype] < 8 else shape.dtype
    return shape.with_dtype(dtype).with_layout(row_major(shape.rank))


def _imported(lowered: Lowered) -> Program:
    """It takes and gives no token: its effects run in its own order, and XLA orders it among other programs."""
    main = lowered.code.functions["main"]
    body = main.regions[0]
    with Trace(location=main.location).active() as trace:

        def operand(shape: Shape) -> Value:
            return ops.after_all() if shape == TOKEN else as_type(trace.parameter(_in_transit(shape)), shape.dtype)

        inputs = [operand(shape) if known is None else known for shape, known in zip(body.shapes, lowered.inputs)]
        arrays = [x for x in Importer(lowered.code, DEFAULT).block(body, inputs) if type_of(x) != TOKEN]
        shapes = [_in_transit(type_of(x)) for x in arrays]
        program = Program(trace.finish(tuple(as_type(x, shape.dtype) for x, shape in zip(arrays, shapes))))
    program.result_pins = tuple(shape.layout for shape in shapes)
    return program
