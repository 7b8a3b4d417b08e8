"""While JAX traces a function for us, it takes the calls of ops, and the tracers of ours that it closes over.

In `mm.jit(lambda w, x: mm.grad(lambda y: (w * y).sum())(x))`, JAX meets our tracer `w`. It gets a primitive that has no
operands, and that lowers to a call of a function with no body. Our importer puts `w` in the place of that call. The
primitive holds `w` itself, so it stays right in the traces that JAX keeps of a loop's body.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import jax
import jax.core
from jax.extend.core import Primitive
from jax.extend.mlir.dialects import func
from jax.interpreters import mlir

from ....ir.core.registry import DEFAULT, handler
from ....ir.program.trace import Node, Trace, Tracer, Value, current_trace, instruction_of, refuse_traced, type_of
from ....ir.support.context import setting
from ....ir.support.errors import Unsupported
from ....ir.types.shape import Shape
from ...graphs.arrays.dispatch import for_jax, jax_conversion
from ...graphs.numpy.methods import ArrayNode, ArrayTracer
from ..bridge import internals
from ..bridge.functions import op_on_jax
from ..bridge.importer import Importer

Captures = dict[str, Value]  # our tracers, by the name of the function that stands for each
_captures: ContextVar[Captures] = ContextVar("captures")


@contextlib.contextmanager
def delegating_to_jax() -> Iterator[Captures]:
    """Gives the tracers of ours that are found in what JAX lowers meanwhile."""
    captures: Captures = {}
    with jax.enable_x64(), setting(handler, op_on_jax), setting(_captures, captures), setting(jax_conversion, _method):
        yield captures


class UnknownSizes(BaseException):  # no handler of JAX's, or of the user's, should take it for an error
    """The call has met a tracer whose sizes JAX has no variables for. It starts again, with those."""


class StandIns(NamedTuple):
    """While JAX traces with symbolic sizes, the tracers that the function closes over are among its arguments."""

    given: Mapping[Any, Any]  # JAX's tracer for each of ours, by `key_of`
    missed: list[Tracer | Node]  # ours that have none yet


stand_ins: ContextVar[StandIns | None] = ContextVar("stand_ins", default=None)


def key_of(value: Tracer | Node) -> Any:
    return instruction_of(value), getattr(value, "weak_type", False)


def _stand_in(value: Tracer | Node) -> Any:
    if (current := stand_ins.get()) is None:
        return None
    if key_of(value) not in current.given:
        current.missed.append(value)
    return current.given.get(key_of(value))


def shape_for_jax(value: Tracer | Node) -> Shape:
    shape = type_of(value)
    if shape.is_tuple:
        raise Unsupported(f"JAX takes an array, not the tuple {shape}")
    if not shape.is_static:
        raise UnknownSizes
    return shape


class ClosureImporter(Importer):
    """Reads a function again at each call, in the caller's trace, from where the captured tracers can be reached."""

    def __init__(self, program: internals.StableHlo, captures: Captures) -> None:
        super().__init__(program, DEFAULT)
        self._captured = captures

    def call(self, name: str, arguments: Sequence[Value]) -> list[Value]:
        trace = current_trace()
        assert trace is not None
        if name in self._captured:
            return [trace.wrap(trace.lift(self._captured[name]))]
        return self.block(self.program.functions[name].regions[0], arguments)


@dataclass(frozen=True, eq=False)
class _Held:
    """JAX hashes and compares a primitive's parameters, which a tracer does not allow."""

    value: Tracer | Node


def _no_jax_type(value: Tracer | Node) -> TypeError:
    return TypeError(f"{value!r}, of {type(value)}, is not a valid JAX type")


def _aval(value: Tracer | Node) -> Any:
    if (theirs := _stand_in(value)) is not None:
        return jax.typeof(theirs)
    if handler.get() is not op_on_jax and not type_of(value).is_static:
        raise _no_jax_type(value)
    shape = shape_for_jax(value)
    return jax.core.ShapedArray(shape.dims, shape.dtype, weak_type=getattr(value, "weak_type", False))


def _capture(value: Tracer | Node) -> Any:
    if handler.get() is not op_on_jax:
        raise _no_jax_type(value)
    if (theirs := _stand_in(value)) is not None:
        return theirs
    shape_for_jax(value)
    return _captured_p.bind(held=_Held(value))


def _method(value: Tracer | Node) -> Any:
    return functools.partial(_capture, value) if handler.get() is op_on_jax else None


def _index_for_jax(index: Any) -> Any:
    """While JAX traces for us, an index may hold our tracers, or be a list."""
    if handler.get() is not op_on_jax:
        return index
    return (for_jax(index),) if isinstance(index, list) else for_jax(index)


def _refuse_value(*, held: _Held) -> NoReturn:
    tracer = held.value if isinstance(held.value, Tracer) else Trace().wrap(held.value._instruction)  # noqa: SLF001
    refuse_traced(tracer, "Python's `if`, or a result's size,", "use lax.cond or mnp.where, or give the size")


def _lower_capture(context: Any, *, held: _Held) -> list[Any]:
    captures = _captures.get()
    name = f"minormajor.captured.{len(captures)}"
    captures[name] = held.value
    result = mlir.dtype_to_ir_type(held.value.dtype)
    results = [internals.ir.RankedTensorType.get(type_of(held.value).dims, result)]
    func.FuncOp(name, ([], results), visibility="private", ip=context.module_context.ip)
    return list(func.CallOp(results, name, []).results)


_captured_p = Primitive("minormajor_captured")
_captured_p.def_abstract_eval(lambda *, held: _aval(held.value))
_captured_p.def_impl(_refuse_value)
mlir.register_lowering(_captured_p, _lower_capture, cacheable=False)
internals.convert_indices(_index_for_jax)
internals.accept_as_array(ArrayTracer, _aval, _capture)
internals.accept_as_array(ArrayNode, _aval, _capture)
