"""Executables: modules that can be called. One whose sizes vary is padded, or else specialized to each call's."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ...ir.core.graph import leaves_in
from ...ir.module import Module, program_of
from ...ir.ops.opaque import refuse_opaque
from ...ir.program.program import Program
from ...ir.support.errors import BadType
from ...ir.types.shape import Shape
from ...ir.types.tuples import nest, with_leaves
from ...passes.cleanup.infer import specialized
from ...passes.pipeline import Pipeline
from ...passes.sizes import has_varying_sizes
from ...runtime.host.feeds import Feeds, uses_feeds
from ..graphs.arrays.dispatch import raise_past_limit, within_limits
from .backends import PlanningBackend, backend_named
from .builds import Build, Passes, Runner
from .dispatcher import Call, Dispatcher
from .guards import Fits, write_guard
from .padding import Fit
from .specialization import Guard, Intake, Rebuild, Specialization, checked
from .tracing import describe
from .varying import VaryingSizes

_UNSEEN: Any = object()


@within_limits("compile this module")
def compile(module: Module, backend: str = "auto", passes: Sequence[Any] | None = None) -> Executable:
    """Optimize a module and make it callable. `passes=()` runs it as written, which is the interpreter's default."""
    return Executable(module, backend, tuple(passes) if isinstance(passes, list) else passes)


class Executable:
    """Takes one argument for each parameter. Gives one array, or a tuple for several results."""

    def __init__(self, module: Module, backend: str, passes: Passes) -> None:
        program = program_of(module).successor(passes)
        refuse_opaque(program.entry)
        self._given = module
        self._backend = backend_named(backend)
        self._passes = passes
        self._parameters = Shape.tuple_of(program.parameter_shapes)
        self._leaves = leaves_in(program.entry.parameters)
        self._dispatcher = Dispatcher()
        self._varying: VaryingSizes | None = None
        self._intake: Intake | None = None  # of the calls that are padded
        self._fit: Fit | None = None  # of the latest call, if that was padded
        if self._backend.final.takes_layouts and has_varying_sizes(program):
            self._varying = VaryingSizes(program.clone(), functools.partial(self._backend.compile, passes=passes))
        if self._varying is None and all(leaf.is_static for leaf in self._leaves):
            key = tuple(leaf.dims for leaf in self._leaves)
            self._dispatcher.latest = self._dispatcher.specializations.put(key, self._compile(program))
        else:
            Pipeline(program).run(self._backend.default_passes if passes is None else passes)
        self._module = Module(program)
        self._shown: tuple[Fit | None, Runner] | None = None  # what `_module` was last made from
        self._rebuild = _nesting(program.result_shape)
        self._feeds = Feeds(program) if uses_feeds(program) else None

    @property
    def module(self) -> Module:
        """The final graph; for a module with unknown sizes, as it is for the latest call's."""
        build = self._latest_build()
        if build and (shown := (self._fit, build.runner)) != self._shown:
            self._module = Module(self._at_sizes(self._fit, build) if self._fit else build.optimized())
            self._shown = shown
        return self._module

    def _at_sizes(self, fit: Fit, build: Build) -> Program:
        """What the padded program stands for. The passes run on it only now."""
        program = self._specialized(map(Shape.with_dims, self._leaves, fit.dims))
        assert isinstance(build.backend, PlanningBackend)
        build.backend.plan(program, self._passes)
        return program

    @property
    def source(self) -> str:
        """The generated Python or LLVM IR. It is empty until the sizes are known."""
        build = self._latest_build()
        return build.runner.source if build else ""

    @property
    def backend(self) -> str:
        """What runs now."""
        build = self._latest_build()
        return (build.backend if build else self._backend.first).name

    @property
    def infeed(self) -> Any:
        return (self._feeds or Feeds(program_of(self._module))).infeed

    @property
    def outfeed(self) -> Any:
        return (self._feeds or Feeds(program_of(self._module))).outfeed

    def __repr__(self) -> str:
        return f"<Executable on {self.backend}: {self.module!r}>"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._feeds is None:
            return self._dispatcher.run(args, kwargs, self._read) if self._varying is None else self._run(args, kwargs)
        self._leaves_of(args, kwargs)  # a call that does not even fit is no run, and must not fail the feeds
        with self._feeds.running():
            return self._run(args, kwargs)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (varying := self._varying) is not None:
            try:
                leaves: Any = varying.guard(args, kwargs)
                key: Any = None if leaves is None else tuple([leaves[at].shape for at in varying.leaves])
                if (fit := varying.fits.get(key, _UNSEEN)) is _UNSEEN or leaves is None:
                    fit, leaves = self._fitted(varying, args, kwargs)
                self._fit = fit
                if fit is not None:
                    return self._rebuild(fit.run(leaves))
            except (MemoryError, RecursionError) as error:
                raise_past_limit("run this program", error)
        return self._dispatcher.run(args, kwargs, self._read)

    def _fitted(self, varying: VaryingSizes, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Fit | None, Any]:
        """The slow path. It checks all sizes, and gives the leaves as the guard would."""
        arrays = self._read(args, kwargs).leaves
        if (fit := varying.fit([array.shape for array in arrays])) is None:
            return None, None
        if self._intake is None:
            shapes = [own if given.is_static else given for given, own in zip(self._leaves, fit.code.shapes)]
            names = program_of(self._given).argument_names
            self._intake = Intake(fit.code.compiled, donates=False, names=lambda: names, shapes=shapes)
            varying.guard = self._guard(self._leaves_of(args, kwargs), arrays, self._intake, lambda number, leaf: True)
        return fit, self._intake.arrays(arrays, range(len(arrays)))

    def _guard(self, leaves: Sequence[Any], arrays: Sequence[Any], intake: Intake, fits: Fits) -> Guard:
        # A list that stands for an array is no node of the example.
        examples = (array if isinstance(leaf, Sequence) else leaf for leaf, array in zip(leaves, arrays))
        return write_guard(nest(self._parameters, examples), {}, intake, fits)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy compiles the module for itself, and has its own feeds."""
        return _recompiled, (self._given, program_of(self._given).narrowed, self._backend.name, self._passes)

    def _latest_build(self) -> Build | None:
        latest = self._fit.code if self._fit else self._dispatcher.latest
        return latest.compiled.build if latest else None

    def _leaves_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        parameters = self._parameters.elements
        if kwargs or len(args) != len(parameters):
            raise BadType(
                f"the executable takes {len(parameters)} positional arguments ({', '.join(map(str, parameters))}), "
                f"not {len(args)}" + (f" and the keywords {list(kwargs)}" if kwargs else "")
            )
        return argument_leaves(args, self._parameters)

    def _read(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        leaves = self._leaves_of(args, kwargs)
        narrowed = program_of(self._given).narrowed
        arrays = [
            checked(at, leaf, self._leaves[at], at in narrowed, self._backend.takes_devices)
            for at, leaf in enumerate(leaves)
        ]
        sizes = tuple(array.shape for array in arrays)

        def fits(number: int, leaf: Any) -> bool:
            return getattr(leaf, "shape", None) == sizes[number] or describe(leaf).dims == sizes[number]

        def guard_for(specialization: Specialization) -> Guard:
            return self._guard(leaves, arrays, specialization.intake, fits)

        return Call(sizes, arrays, lambda: self._specialize(arrays), guard_for)

    def _specialize(self, arrays: Sequence[Any]) -> Specialization:
        return self._compile(self._specialized(map(describe, arrays)))

    def _specialized(self, leaves: Iterable[Shape]) -> Program:
        given = with_leaves(self._parameters, leaves)
        program = specialized(program_of(self._given).successor(self._passes), given.elements)
        Pipeline(program).run(["infer-shapes"])
        return program

    def _compile(self, program: Program) -> Specialization:
        program.donated = frozenset()  # a dump's are not this caller's to give
        compiled = self._backend.compile(program, self._passes)
        names = program.argument_names
        intake = Intake(compiled, donates=False, names=lambda: names)
        return Specialization(compiled, _nesting(program.result_shape), intake)


def before_padding(executable: Executable) -> Program | None:
    """The program that it was given, if it pads that."""
    return executable._varying and program_of(executable._given)  # noqa: SLF001


def _nesting(shape: Shape) -> Rebuild:
    if not shape.is_tuple:
        return operator.itemgetter(0)
    if not any(element.is_tuple for element in shape.elements):
        return tuple
    return lambda leaves: nest(shape, iter(leaves))


def _recompiled(module: Module, narrowed: frozenset[int], backend: str, passes: Passes) -> Executable:
    """A module is pickled as its text, which does not say what JAX narrowed."""
    program = program_of(module).clone()
    program.narrowed = narrowed
    return Executable(Module(program), backend, passes)


def narrowed_arguments(program: Program, args: Sequence[Any]) -> tuple[Any, ...]:
    """A call's arguments, with those that JAX traced in 32 bits narrowed as an executable would."""
    shapes = program.parameter_shapes  # JAX's are no tuples, so each is one leaf
    narrowed = list(args)
    for at, x in enumerate(args):
        if at in program.narrowed and isinstance(x, np.ndarray | np.generic):
            narrowed[at] = checked(at, x, shapes[at], narrows=True, takes_devices=False)
    return tuple(narrowed)


def argument_leaves(argument: Any, shape: Shape) -> list[Any]:
    if not shape.is_tuple:
        return [list(argument) if isinstance(argument, tuple) else argument]
    if not isinstance(argument, tuple | list) or len(argument) != len(shape.elements):
        raise BadType(f"the parameter {shape} takes a tuple of {len(shape.elements)}")
    return list(itertools.chain.from_iterable(map(argument_leaves, argument, shape.elements)))
