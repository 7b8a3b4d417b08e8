"""Modules as StableHLO and as JAX functions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from ....ir import ops
from ....ir.core.graph import Instruction, leaves_in, walk
from ....ir.core.interpreter import run
from ....ir.core.registry import Attrs, Op
from ....ir.module import Module, program_of
from ....ir.program.program import Program
from ....ir.program.trace import Trace
from ....ir.support.errors import BadShape, Unsupported
from ....ir.types import dtypes
from ....ir.types.shape import Shape, shape_of
from ....ir.types.tuples import leaves_of, nest
from ....ir.values.arrays import as_array, as_array_like
from ....passes.cleanup.infer import expand, specialized
from ....passes.sizes import padded_inside
from ...graphs.arrays.dispatch import for_jax
from . import internals
from .exporter import ORDER, Exporter
from .sources import jax_errors


def _expanded(program: Program, shapes: Sequence[Shape]) -> Program:
    program = specialized(program, shapes)
    expand(program)
    return program


def to_stablehlo(module: Module) -> str:
    program = _expanded(program_of(module), ())
    if any(
        x.op.target and x.op.kernel is None and x.op.expand for x in walk(program.entry) if x.op is not ops.annotate
    ):
        program = _expanded(padded_inside(program), ())  # those ops wait for sizes
    return internals.parse(Exporter(program, for_xla=False).text.encode()).text()


class JaxFunction:
    """A static, expanded module as a jitted function from leaves to leaves."""

    def __init__(self, program: Program, keeps_layouts: bool = True) -> None:
        self.result_shape = program.result_shape
        results = program.result_shape.leaves()
        for leaf in (*leaves_in(program.entry.parameters), *results):
            if not leaf.is_static or dtypes.KIND[leaf.dtype] == "o" or dtypes.BITS[leaf.dtype] == 6:
                raise Unsupported(f"a JAX function cannot take or give {leaf}")
        exporter = Exporter(program, for_xla=True, keeps_layouts=keeps_layouts)
        self.stablehlo = internals.parse(exporter.text.encode())
        callbacks = [functools.partial(_call_back, instruction) for instruction in exporter.kernels]
        self.is_ordered = exporter.is_ordered
        self.function = internals.jitted(self.stablehlo, results + (ORDER,) * self.is_ordered, callbacks)


def to_jax(module: Module) -> Callable[..., Any]:
    program = program_of(module)
    wanted = Shape.tuple_of(program.parameter_shapes)

    @functools.lru_cache(maxsize=32)
    def compiled_for(given: Shape) -> JaxFunction:
        if not wanted.is_compatible_with(given):
            raise BadShape(f"the module takes {wanted.without_layout()}, not {given}{_hint(wanted, given)}")
        return JaxFunction(_expanded(program, given.elements))

    def function(*arguments: Any) -> Any:
        with jax_errors("XLA cannot run this module"):
            arrays = _arrays((*map(_as_parameter, arguments, wanted.elements), *arguments[len(wanted.elements) :]))
            compiled = compiled_for(shape_of(arrays))
            leaves = leaves_of(arrays)
            traced = any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)
            if traced and compiled.is_ordered:
                raise Unsupported("JAX's transformations may drop a stateful op: call this module outside them")
            with jax.enable_x64(jax.enable_x64.value or not traced):
                return nest(compiled.result_shape, iter(compiled.function(*leaves)))

    return function


def _as_parameter(value: Any, shape: Shape) -> Any:
    """A Python number takes the parameter's type, if that is of its kind or a wider one."""
    return as_array_like(value, shape.dtype) if type(value) in (int, float, complex) else value


def _arrays(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_arrays, value))
    return internals.stored(value) if isinstance(value, jax.Array) else as_array(value)


def _hint(wanted: Shape, given: Shape) -> str:
    pairs = zip(wanted.leaves(), given.leaves())
    narrowed = any(a.dtype != b.dtype == jax.dtypes.canonicalize_dtype(a.dtype) for a, b in pairs)
    return ": JAX narrows 64-bit types unless jax_enable_x64 is set" if narrowed else ""


def _call_back(instruction: Instruction, *operands: Any) -> list[Any]:
    """An op's kernel, called from XLA. JAX's settings on XLA's threads would narrow 64-bit types, so words travel."""
    inputs = Shape.tuple_of(x.shape for x in instruction.operands)
    outputs = instruction.shape.leaves()
    outputs += (ORDER,) * instruction.op.stateful

    def kernel(*words: Any) -> list[np.ndarray]:
        arrays = (np.array(x, order="C").ravel().view(s.dtype).reshape(s.dims) for x, s in zip(words, inputs.leaves()))
        with np.errstate(all="ignore"):
            results = [*leaves_of(run(instruction, nest(inputs, arrays))), *words[len(inputs.leaves()) :]]
        return [np.ravel(x).view(word.dtype).reshape(word.shape) for x, word in zip(results, words_out)]

    words_out = [jax.eval_shape(_to_words, jax.ShapeDtypeStruct(leaf.dims, leaf.dtype)) for leaf in outputs]
    results = jax.pure_callback(kernel, words_out, *map(_to_words, operands))
    return [_from_words(x, leaf.dtype) for x, leaf in zip(results, outputs)]


def _to_words(x: Any) -> Any:
    if x.dtype == dtypes.C128:
        x = jnp.stack([x.real, x.imag], -1)
    return jax.lax.bitcast_convert_type(x, np.uint32) if dtypes.real_type(x.dtype).itemsize == 8 else x


def _from_words(x: Any, dtype: dtypes.DType) -> Any:
    if x.dtype != dtype:
        x = jax.lax.bitcast_convert_type(x, dtypes.real_type(dtype))
    return x if x.dtype == dtype else jax.lax.complex(x[..., 0], x[..., 1])


def op_on_jax(op: Op, operands: Sequence[Any], attrs: Attrs) -> Any:
    """JAX traces a user's expansion, so it can differentiate that. Any other op is a module, which it can only map."""
    arrays = [jax.numpy.asarray(for_jax(x)) for x in operands]
    shapes = tuple(Shape(x.dtype, x.shape) for x in arrays)
    if op.expand is not None and not op.builtin:
        result = op.expand(*arrays, **op.infer(shapes, attrs)[0])
    else:
        with Trace().active() as trace:
            entry = trace.finish(trace(op, list(map(trace.parameter, shapes)), attrs))
        result = to_jax(Module(Program(entry)))(*arrays)
    return result if op.builtin or isinstance(result, tuple) else (result,)  # a user's op unpacks it
