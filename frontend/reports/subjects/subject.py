"""Whatever a report is given, brought to one form: a program, its arguments' arrays, and their names."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ....ir.core.graph import Instruction, leaves_in
from ....ir.module import Module, program_of
from ....ir.ops.opaque import refuse_opaque
from ....ir.program.program import ArgumentName, Program
from ....ir.support.errors import BadShape, BadType, Error
from ....ir.types.shape import Shape
from ....ir.types.tuples import nest, with_leaves
from ....ir.values.arrays import array_from, as_array_like
from ....passes.cleanup.infer import infer_shapes, specialized
from ....passes.pipeline import Pipeline
from ...graphs.arrays.argument_names import double_quoted
from ...graphs.optimizing.optimize import pin_layouts
from ...jax.bridge.interop import from_jax
from ...jit.argnums import positions
from ...jit.executable import Executable, argument_leaves, narrowed_arguments
from ...jit.jitted import Jitted, demands_of
from ...jit.tracing import WEAK, WrittenForJax, describe, flattened, trace


@dataclass(frozen=True)
class Subject:
    program: Program  # with the user's pins and donations, and the arguments' sizes. Edit only a clone.
    leaves: tuple[np.ndarray, ...] | None  # one for each leaf of the parameters; None if they were not all given
    names: tuple[ArgumentName, ...]  # likewise
    is_jax: bool = False  # whether JAX traced it
    call: tuple[Callable[..., Any], list[Any]] | None = None  # the plain function and its arguments, if one was given

    @property
    def result_names(self) -> tuple[str, ...]:
        """Each result leaf's path, as in `[0]['w']`."""
        count = len(self.program.entry.root.shape.leaves())
        if len(self.program.result_names) == count:
            return self.program.result_names
        return tuple(f"[{at}]" if count > 1 else "" for at in range(count))

    def arguments(self, report: str) -> tuple[Any, ...]:
        """An array, or a tuple of them, for each parameter: what a report needs that runs the program."""
        refuse_opaque(self.program.entry)
        parameters = Shape.tuple_of(self.program.parameter_shapes)
        if self.leaves is None:
            raise BadType(f"{report} runs the program, so it needs arrays for {parameters}: a shape is not an array")
        return nest(parameters, iter(self.leaves))


def subject_of(given: Any, args: Sequence[Any]) -> Subject:
    """A module, an executable, or a function on `mnp` or `jax.numpy`, jitted or not. Arguments may be mere shapes."""
    if isinstance(given, Executable):
        return _of_program(_as_compiled(given), args)
    if isinstance(given, Module):
        return _of_program(program_of(given), args)
    if not callable(given):
        cure = ": read a text with mm.parse, or a file with mm.load" if isinstance(given, str) else ""
        raise BadType(f"expected a module, an executable or a function, not {type(given).__name__}{cure}")
    if "jax" not in sys.modules:
        return _of_function(given, args)
    from ...jax.bridge import internals

    if options := internals.jit_options(given):
        return _of_jax_function(given, args, *options)
    try:
        return _of_function(given, args)
    except Exception as our_error:
        if isinstance(given, Jitted):
            raise
        try:
            return _of_jax_function(given, args, (), ())
        except Exception:
            if isinstance(our_error, Error) and not isinstance(our_error, WrittenForJax):
                raise our_error from None
            raise


def _as_compiled(executable: Executable) -> Program:
    """The graph before our passes, whose bitcasts would pin every layout, with the layouts that callers now see."""
    final = program_of(executable.module)
    if final.origin is None or any(passes is not None for passes in final.origin[1]):
        return final
    program = specialized(final.origin[0], final.parameter_shapes)
    infer_shapes(program)
    pin_layouts(program, [leaf.layout for leaf in leaves_in(final.entry.parameters)], None)
    program.result_pins = final.result_pins
    program.donated = final.donated
    return program


def _of_program(program: Program, args: Sequence[Any]) -> Subject:
    parameters = Shape.tuple_of(program.parameter_shapes)
    if not args:
        return Subject(program, None if parameters.leaves() else (), _names_in(program))
    if len(args) != len(parameters.elements):
        raise BadType(f"the module takes {len(parameters.elements)} arguments, {parameters}, not {len(args)}")
    leaves = argument_leaves(narrowed_arguments(program, args), parameters)
    shapes = []
    for number, (leaf, wanted) in enumerate(zip(leaves, parameters.leaves())):
        shapes.append(describe(as_array_like(leaf, wanted.dtype) if type(leaf) in WEAK else leaf))
        if not wanted.is_compatible_with(shapes[-1]):
            raise BadShape(f"argument {number} is {shapes[-1]}, but must be {wanted}")
    if not parameters.is_static:
        program = specialized(program, with_leaves(parameters, shapes).elements)
        infer_shapes(program)
    return Subject(program, _arrays(leaves, program), _names_in(program))


def _of_function(function: Callable[..., Any], args: Sequence[Any]) -> Subject:
    plain = function
    static = ()
    donated = ()
    layouts = (None, None)
    if isinstance(function, Jitted):
        plain, static, donated, layouts = demands_of(function, len(args))
    call, dynamic = _without(static, plain, args)
    program = program_of(trace(call, *dynamic))
    pin_layouts(program, *layouts)
    if isinstance(function, Jitted) and function.options.passes is not None:
        program = program.successor(function.options.passes)
        Pipeline(program).run(function.options.passes)
    return _finished(program, flattened(dynamic)[0], positions(donated, args), (call, dynamic), is_jax=False)


def _of_jax_function(
    function: Callable[..., Any], args: Sequence[Any], static: tuple[int, ...], donated: tuple[int, ...]
) -> Subject:
    import jax

    from ...jax.bridge import internals

    call, dynamic = _without(static, function, args)
    paths: list[str] = []

    @functools.wraps(call, updated=())
    def noting_paths(*tracers: Any) -> Any:
        results = call(*tracers)
        paths[:] = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(results)]
        return results

    program = program_of(from_jax(noting_paths, *dynamic))
    program.result_names = tuple(paths)
    leaves = [internals.stored(x) if isinstance(x, jax.Array) else x for x in jax.tree.leaves(dynamic)]
    return _finished(program, leaves, positions(donated, args), (call, dynamic), is_jax=True)


def _without(
    static: tuple[int, ...], function: Callable[..., Any], args: Sequence[Any]
) -> tuple[Callable[..., Any], list[Any]]:
    """The function with these arguments fixed, and the arguments with None in their places."""
    fixed = positions(static, args)
    if not fixed:
        return function, list(args)

    def call(*dynamic: Any) -> Any:
        return function(*(args[at] if at in fixed else x for at, x in enumerate(dynamic)))

    call.__dict__["__wrapped__"] = function  # for its parameters' names
    return call, [None if at in fixed else x for at, x in enumerate(args)]


def _finished(program: Program, leaves: Sequence[Any], donated: Sequence[int], call: Any, is_jax: bool) -> Subject:
    names = program.argument_names
    program.donated = frozenset(leaf for leaf, name in enumerate(names) if name.argument in donated)
    return Subject(program, _arrays(leaves, program), names, is_jax, call)


def _arrays(leaves: Sequence[Any], program: Program) -> tuple[np.ndarray, ...] | None:
    if any(isinstance(leaf, Shape) or type(leaf).__name__ == "ShapeDtypeStruct" for leaf in leaves):
        return None
    dtypes = (shape.dtype for shape in leaves_in(program.entry.parameters))
    # JAX narrows 64-bit arguments, unless it is told not to.
    return tuple(array_from(as_array_like(leaf, dtype), dtype) for leaf, dtype in zip(leaves, dtypes))


def _names_in(program: Program) -> tuple[ArgumentName, ...]:
    if len(program.argument_names) == len(leaves_in(program.entry.parameters)):
        return program.argument_names
    return tuple(
        ArgumentName(text, number)
        for number, parameter in enumerate(program.entry.parameters)
        for text in _leaf_names(_written_name(parameter) or f"args[{number}]", parameter.shape)
    )


def _written_name(parameter: Instruction) -> str:
    """JAX puts the user's spelling in a parameter's metadata."""
    spelt = double_quoted(parameter.location.op_name)
    return spelt if spelt and "/" not in spelt.partition("[")[0] else parameter.name


def _leaf_names(name: str, shape: Shape) -> list[str]:
    if not shape.is_tuple:
        return [name]
    return [text for at, element in enumerate(shape.elements) for text in _leaf_names(f"{name}[{at}]", element)]
