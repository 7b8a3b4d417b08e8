"""What the layers below need the compiler for: calling a module, and calling JAX, which is loaded on first use."""

from __future__ import annotations

import weakref
from typing import Any, cast

from ....ir.module import Module, call_module, program_of
from ....ir.ops import deferred
from ....ir.program.control_flow import inline
from ....ir.program.trace import Node, Tracer, Value, current_trace, type_of, unpack_all
from ....ir.support.errors import BadShape, BadType
from ....ir.support.hooks import Hook
from ....ir.types.shape import Shape
from ....ir.types.tuples import nest
from ....ir.values.arrays import weakly_fits
from ....passes.cleanup.infer import specialized
from ...graphs.arrays.dispatch import delegate, for_jax, goes_to_jax
from ...graphs.arrays.namespaces import run_eagerly
from ...graphs.arrays.promotion import common_type
from ...graphs.numpy import asarray
from ...jit.executable import Executable, argument_leaves, compile
from ..bridge.interop import to_jax

_executables: weakref.WeakKeyDictionary[Module, Executable] = weakref.WeakKeyDictionary()


@delegate.implement
def _delegate(*args: Any) -> Any:
    from . import calls

    return calls.call(*args)


@run_eagerly.implement
def _run_eagerly(*args: Any) -> Any:
    from . import calls

    return calls.on_concrete_values(*args)


@cast(Hook, deferred.jax_call.expand).implement
def _jax_call(*arrays: Value, **attrs: Any) -> Value:
    from . import unknown_sizes

    return unknown_sizes.expand_described_call(*arrays, **attrs)


@call_module.implement
def _call_module(module: Module, *args: Any) -> Any:
    if goes_to_jax(args):
        return to_jax(module)(*for_jax(args))
    if current_trace() is not None:
        return _inlined(module, args)
    if module not in _executables:
        _executables[module] = compile(module)
    return _executables[module](*args)


def _inlined(module: Module, args: tuple[Any, ...]) -> Any:
    wanted = Shape.tuple_of(module.parameter_shapes).without_layout()
    if len(args) != len(wanted.elements):
        raise BadType(f"the module takes {len(wanted.elements)} arguments, {wanted}, not {len(args)}")
    leaves = map(_as_parameter, argument_leaves(args, wanted), wanted.leaves())
    arguments = nest(wanted, leaves)
    given = type_of(arguments)
    if not wanted.is_compatible_with(given):
        raise BadShape(f"the module takes {wanted}, not {given}")
    program = program_of(module)
    if given != wanted:
        program = specialized(program, given.elements)
    return unpack_all(inline(program.entry, arguments))


def _as_parameter(value: Any, shape: Shape) -> Value:
    """A weak value takes the parameter's type, if that is of its kind or a wider one."""
    if not isinstance(value, Tracer | bool | int | float | complex):
        return value if isinstance(value, Node) else asarray(value)
    dtype, is_weak = common_type(value)
    return asarray(value, shape.dtype if is_weak and weakly_fits(dtype, shape.dtype) else None)
