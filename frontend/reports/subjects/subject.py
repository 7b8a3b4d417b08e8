"""Whatever a report is given, brought to one form: a program, its arguments' arrays, and their names."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ....ir import ops
from ....ir.core.graph import Instruction, leaves_in
from ....ir.module import Module, program_of
from ....ir.ops.opaque import refuse_opaque
from ....ir.program.program import ArgumentName, Program
from ....ir.program.trace import emit
from ....ir.support.errors import BadShape, BadType, Error
from ....ir.types.shape import Shape
from ....ir.types.tuples import nest, with_leaves
from ....ir.values.arrays import array_from, as_array_like
from ....passes.cleanup.infer import infer_shapes, specialized
from ....passes.cleanup.inline import inline
from ....passes.pipeline import Pipeline
from ...graphs.arrays.argument_names import argument_names, double_quoted
from ...graphs.optimizing.optimize import pin_layouts
from ...jax.bridge.interop import from_jax
from ...jit.argnums import Argnums, positions
from ...jit.executable import Executable, argument_leaves, before_padding, narrowed_arguments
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


def subject_of(given: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None) -> Subject:
    """A module, an executable, or a function on `mnp` or `jax.numpy`, jitted or not. Arguments may be mere shapes.

    A keyword that holds no array is handed to the function as it is.
    """
    kwargs = kwargs or {}
    if isinstance(given, Executable | Module):
        if kwargs:
            raise BadType(f"`{next(iter(kwargs))}` is no option of this report, and a module takes no keywords")
        if isinstance(given, Module):
            return _of_program(program_of(given), args)
        return _of_program((before_padding(given) if args else None) or _as_compiled(given), args)
    if not callable(given):
        cure = ": read a text with mm.parse, or a file with mm.load" if isinstance(given, str) else ""
        raise BadType(f"expected a module, an executable or a function, not {type(given).__name__}{cure}")
    if "jax" not in sys.modules:
        return _of_function(given, args, kwargs)
    from . import jax_calls

    with jax_calls.refusing_closed_over_updates(given):
        return _of_either_function(given, args, kwargs)


def _of_either_function(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Subject:
    """JAX traces a function that computes anything with JAX. We trace the others, and those that JAX cannot."""
    from ...jax.bridge import internals
    from . import jax_calls

    def by_us() -> Subject:
        with jax_calls.keeping_named_scopes():
            return _of_function(function, args, kwargs)

    if isinstance(function, Jitted):
        return by_us()
    options = internals.jit_options(getattr(function, "jitted_fn", function))  # `nnx.jit` holds a `jax.jit`
    is_jax_only = options is not None or jax_calls.is_jax_only(function, (args, kwargs))
    if not is_jax_only and (subject := jax_calls.without_jax(by_us)):
        return subject
    try:
        return _of_jax_function(function, args, kwargs, *(options or ((), ())))
    except Exception as jax_error:
        if is_jax_only or isinstance(jax_error, jax_calls.nnx_refusal()):
            raise
        try:
            return by_us()
        except Exception as our_error:
            is_ours = isinstance(our_error, Error) and not isinstance(our_error, WrittenForJax)
            raise (our_error if is_ours else jax_error) from None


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


def _of_function(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Subject:
    plain = function
    static = ()
    donated = ()
    layouts = (None, None)
    if isinstance(function, Jitted):
        plain, static, _, layouts = demands_of(function, len(args))
        donated = function.options.donate_argnums
    dynamic = [None if at in static else x for at, x in enumerate(args)]
    keywords = {key: x for key, x in kwargs.items() if any(map(_is_array, flattened(x)[0]))}

    @functools.wraps(plain, updated=())
    def call(*tracers: Any, **traced: Any) -> Any:
        return plain(*(args[at] if at in static else x for at, x in enumerate(tracers)), **{**kwargs, **traced})

    is_whole = not static and len(keywords) == len(kwargs)
    program = program_of(trace(plain if is_whole else call, *dynamic, **keywords))
    pin_layouts(program, *layouts)
    if isinstance(function, Jitted) and function.options.passes is not None:
        program = program.successor(function.options.passes)
        Pipeline(program).run(function.options.passes)
    program.donated = _leaves_of(Argnums(plain, donated), len(args), program.argument_names)
    leaves = _arrays(flattened((dynamic, keywords))[0], program)
    again = (lambda args, kwargs: call(*args, **kwargs)), [dynamic, keywords]
    return Subject(program, leaves, program.argument_names, False, again)


def _is_array(leaf: Any) -> bool:
    has_elements = hasattr(leaf, "shape") and hasattr(leaf, "dtype") and not isinstance(leaf, np.generic | type)
    return has_elements or isinstance(leaf, Shape)


def _of_jax_function(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    static: tuple[int, ...],
    donated: tuple[int, ...],
) -> Subject:
    import jax

    from ...jax.bridge import internals
    from . import jax_calls

    pure = jax_calls.pure_call(function, args, kwargs, positions(static, args))
    program = program_of(from_jax(pure.function, *pure.leaves))
    kept = _drop_unchanged(program, pure.states) if pure.states else range(len(pure.result_names))
    program.result_names = tuple(pure.result_names[at] for at in kept)
    program.argument_names = argument_names(function, pure.paths)
    written = {pure.states[at] for at in kept if at in pure.states}.intersection(pure.refs)
    program.donated = _leaves_of(Argnums(function, donated), len(args), program.argument_names).union(written)

    def call(*leaves: Any) -> list[Any]:
        results = pure.function(*leaves)
        return [results[at] for at in kept]

    leaves = [internals.stored(x) if isinstance(x, jax.Array) else x for x in pure.leaves]
    return Subject(program, _arrays(leaves, program), program.argument_names, True, (call, pure.leaves))


def _drop_unchanged(program: Program, states: Mapping[int, int]) -> Sequence[int]:
    """State that the function only reads is no result. Gives the numbers of the results that stay."""
    inline(program)
    entry = program.entry
    results = entry.root.operands if entry.root.op is ops.tuple_ else [entry.root]
    kept = [at for at, x in enumerate(results) if at not in states or x is not entry.parameters[states[at]]]
    if len(kept) < len(results):
        old = entry.root
        entry.root = emit(entry, ops.tuple_, [results[at] for at in kept], {}, old.location)
        old.erase_if_dead()
        program.result_pins = tuple(program.result_pins[at] for at in kept)
    return kept


def _leaves_of(arguments: Argnums, given: int, names: Sequence[ArgumentName]) -> frozenset[int]:
    """The numbers of these arguments' leaves, in a call that gives so many by position."""
    keys = {*arguments.positions(given), *arguments.keywords(given)}
    return frozenset(leaf for leaf, name in enumerate(names) if name.argument in keys)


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
