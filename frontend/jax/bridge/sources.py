"""Modules from what users bring: StableHLO, JAX's exports, and JAX functions."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from ....ir import ops
from ....ir.core.graph import Computation
from ....ir.core.registry import DEFAULT, Registry
from ....ir.module import Module, program_of
from ....ir.program.program import Program
from ....ir.program.trace import Trace, Value, unpack
from ....ir.support.collector import collector_paused
from ....ir.support.errors import BadType, BadValue, Error, Unsupported, require
from ....ir.types.bounds import is_symbolic, with_bounds
from ....ir.types.shape import TOKEN, Shape
from ....ir.types.tuples import one_or_tuple, pack
from ...graphs.arrays.argument_names import argument_names
from . import expansions, internals  # noqa: F401 (`expansions` registers its rules)
from .importer import Importer, UnknownSize
from .internals import Operation, StableHlo
from .symbolic import SymbolicArguments, export_jaxpr, has_symbolic_sizes, stored_shape, text_of

_PASS_FROM = 1 << 12  # bytes; a larger constant reaches the graph without going through MLIR


def from_stablehlo(source: Any, registry: Registry | None) -> Module:
    if isinstance(source, jax.export.Exported):
        return _from_exported(source, registry)
    if not isinstance(source, str | bytes | bytearray | memoryview):
        raise BadType(f"from_stablehlo takes text, bytes or a jax.export.Exported, not {type(source).__name__}")
    with jax_errors("invalid StableHLO"):
        code = internals.parse(source.encode() if isinstance(source, str) else bytes(source))
        main = _entry(code)
        return _module(
            code, registry, _pinned(main.regions[0].shapes, main.attrs.get("arg_attrs", ())), keeps_unknown=True
        )


def _from_exported(exported: jax.export.Exported, registry: Registry | None) -> Module:
    """An export drops its unused parameters, and takes the platform's number first if it has several."""
    if exported.ordered_effects:
        raise Unsupported(f"the effects of {exported.fun_name} are not supported")
    code = internals.parse(bytes(exported.mlir_module_serialized))
    platforms = exported.platforms
    first = []
    if len(platforms) > 1:
        number = platforms.index("cpu") if "cpu" in platforms else 0
        first = [np.array(number, _entry(code).regions[0].shapes[0].dtype)]
    shapes = [stored_shape(aval) for aval in exported.in_avals]
    kept = exported.module_kept_var_idx
    results = list(map(stored_shape, exported.out_avals))
    return _module(code, registry, shapes, lambda *xs: [*first, *(xs[at] for at in kept)], True, result_shapes=results)


def from_jax(function: Callable[..., Any], args: Sequence[Any], registry: Registry | None) -> Module:
    if not callable(function):
        raise BadType(f"from_jax takes a function, not {type(function).__name__}")
    leaves, tree = jax.tree.flatten(tuple(args))
    if any(isinstance(leaf, jax.Ref) for leaf in leaves):
        raise Unsupported("a module cannot update a ref in place: pass its value, and return the new one")
    if has_symbolic_sizes(leaves) or any(map(_is_partial, leaves)):
        module = _of_unknown_sizes(function, leaves, tree, registry)
    else:
        module = _of_known_sizes(function, leaves, tree, registry)
    paths = [(path[0].idx, jax.tree_util.keystr(path[1:])) for path, _ in jax.tree.leaves_with_path(tuple(args))]
    program_of(module).argument_names = argument_names(function, paths)
    pairs = enumerate(zip((getattr(leaf, "dtype", type(leaf)) for leaf in leaves), module.parameter_shapes))
    program_of(module).narrowed = frozenset(at for at, (given, shape) in pairs if given != shape.dtype)
    return module


def _of_unknown_sizes(function: Callable[..., Any], leaves: list[Any], tree: Any, registry: Registry | None) -> Module:
    def flat(*values: Any) -> list[Any]:
        return jax.tree.leaves(function(*tree.unflatten(values)))

    with jax_errors("JAX cannot trace this function"):
        name = getattr(function, "__name__", "main")
        closed, (exported, constants) = jaxpr_of(flat, leaves, lambda closed: (closed, export_jaxpr(closed, name)))
    if exported.ordered_effects:
        raise Unsupported("a function with effects needs known sizes")
    traced = zip(leaves, map(stored_shape, closed.in_avals))
    shapes = [_as_traced(leaf, shape) if isinstance(leaf, Shape) else shape for leaf, shape in traced]
    results = list(map(stored_shape, exported.out_avals))
    code = internals.parse(text_of(exported).encode())
    return _module(code, registry, shapes, lambda *parameters: [*constants, *parameters], result_shapes=results)


def _as_traced(given: Shape, traced: Shape) -> Shape:
    """A size that was assumed to be a number is that number, or nothing would check it."""
    return with_bounds(traced, given.bounds).with_layout(given.layout)


def _of_known_sizes(function: Callable[..., Any], leaves: list[Any], tree: Any, registry: Registry | None) -> Module:
    with jax_errors("JAX cannot trace this function"):
        code, constants = internals.lower(function, tree.unflatten(abstract(leaves)), _PASS_FROM)
    main = _entry(code)
    shapes = _pinned(main.regions[0].shapes, main.attrs.get("arg_attrs", ()))
    tokens = len(shapes) - len(constants) - len(leaves)
    if any(shape != TOKEN for shape in shapes[:tokens]):
        raise Unsupported("the function closes over a ref, which a module cannot update: pass its value as an argument")
    shapes = [
        shape.with_layout(leaf.layout) if isinstance(leaf, Shape) and leaf.layout else shape
        for shape, leaf in zip(shapes[tokens + len(constants) :], leaves)
    ]
    return _module(code, registry, shapes, lambda *parameters: [*constants, *parameters], tokens=tokens)


def _is_partial(leaf: Any) -> bool:
    return isinstance(leaf, Shape) and not leaf.is_static


def jaxpr_of(function: Callable[..., Any], leaves: Sequence[Any], finish: Callable[[Any], Any] = lambda x: x) -> Any:
    """The leaves are arrays or shapes, whose sizes may be unknown."""
    if not any(map(_is_partial, leaves)):
        return finish(jax.jit(function, keep_unused=True).trace(*abstract(leaves)).jaxpr)
    arguments = SymbolicArguments()
    for leaf in leaves:
        arguments.add(leaf if _is_partial(leaf) else abstract([leaf])[0])
    return arguments.trace(function, finish)


def abstract(leaves: Sequence[Any]) -> list[Any]:
    for leaf in leaves:
        if isinstance(leaf, Shape):
            known = leaf.is_static and not leaf.is_tuple
            require(known, "JAX needs an array of known sizes here, not {}", leaf)
    return [jax.ShapeDtypeStruct(leaf.dims, leaf.dtype) if isinstance(leaf, Shape) else leaf for leaf in leaves]


@contextlib.contextmanager
def jax_errors(what: str) -> Iterator[None]:
    """Turn JAX's complaints into ours."""
    try:
        yield
    except Error:
        raise
    except TypeError as error:
        raise BadType(f"{what}: {error}") from error
    except jax.errors.InconclusiveDimensionOperation as error:
        raise Unsupported(f"{what} on sizes that vary: {str(error).splitlines()[0]}") from error
    except (ValueError, OverflowError, IndexError, RuntimeError) as error:
        raise BadValue(f"{what}: {error}") from error


def _entry(code: StableHlo) -> Operation:
    """`main`, or else the only public function."""
    public = [f for f in code.functions.values() if f.attrs.get("sym_visibility", "public") == "public"]
    if "main" not in code.functions and len(public) != 1:
        raise BadValue(f"this StableHLO has no function called main, and {len(public)} public ones")
    return code.functions.get("main") or public[0]


def _pinned(shapes: Sequence[Shape], attrs: Sequence[dict[str, Any]]) -> list[Shape]:
    """The shapes with the layouts that a function's argument or result attributes give them."""
    modes = [re.match(r"\{([\d,]*)", str(entry.get("mhlo.layout_mode"))) for entry in attrs] or [None] * len(shapes)
    return [
        shape.with_layout([int(axis) for axis in mode[1].split(",") if axis]) if mode else shape
        for shape, mode in zip(shapes, modes)
    ]


def _module(
    code: StableHlo,
    registry: Registry | None,
    shapes: Sequence[Shape],
    arguments: Callable[..., Sequence[Value]] = lambda *parameters: parameters,
    keeps_unknown: bool = False,
    tokens: int = 0,
    result_shapes: Sequence[Shape] = (),
) -> Module:
    """The program as a module with parameters of these shapes, of which `arguments` makes the entry's.

    The entry's first parameters and results may be `tokens` that order JAX's effects. The module has none of those.
    `result_shapes` may have bounds that the StableHLO lacks.
    """
    main = _entry(code)
    inputs = main.regions[0].shapes
    results = result_shapes or main.function_results[tokens:]

    def graph(body: Callable[..., Sequence[Value]]) -> Computation:
        with collector_paused(), Trace(location=main.location).active() as trace:
            operands = arguments(*map(trace.parameter, shapes))
            return trace.finish(pack(body(*(ops.after_all() for _ in range(tokens)), *operands)[tokens:]))

    def imported(code: StableHlo) -> Computation:
        importer = Importer(code, DEFAULT if registry is None else registry)
        importer.keeps_unknown = keeps_unknown
        return graph(importer.function(_entry(code).regions[0]))

    def deferred(*operands: Value) -> list[Value]:
        call = DEFAULT["stablehlo-call"](*operands, code=code.text(locations=True), result=one_or_tuple(results))
        return [call] if len(results) == 1 else unpack(call)

    entry = None
    if all(shape.is_static for shape in inputs) or not code.attrs.get("jax.uses_shape_polymorphism"):
        with contextlib.suppress(UnknownSize):
            entry = imported(code)
    if entry is None:
        entry = imported(code.refined(inputs)) if all(shape.is_static for shape in inputs) else graph(deferred)
    program = Program(entry, code.attrs.get("sym_name", "main"), registry)
    pinned = _pinned(results, main.attrs.get("res_attrs", ())[tokens:])
    program.result_pins = tuple(leaf.layout for shape in pinned for leaf in shape.leaves())
    return Module(program)


@functools.lru_cache(maxsize=32)
def specialized(code: str, shapes: tuple[Shape, ...]) -> Computation:
    """The graph of a shape-polymorphic program for arguments of these shapes."""
    if not any(map(is_symbolic, shapes)) and "set_dimension_size" not in code:  # jaxlib cannot refine that op
        return program_of(_module(_parsed(code).refined(shapes), None, shapes)).entry
    importer = Importer(_parsed(code), DEFAULT)
    importer.is_symbolic = True
    main = _entry(importer.program)
    wanted, given = map(Shape.tuple_of, (main.regions[0].shapes, shapes))
    require(wanted.is_compatible_with(given), "the program takes {}, not {}", wanted, given)
    with Trace(location=main.location).active() as trace:
        return trace.finish(pack(importer.block(main.regions[0], list(map(trace.parameter, shapes)))))


@functools.lru_cache(maxsize=8)
def _parsed(code: str) -> StableHlo:
    return internals.parse(code.encode())
