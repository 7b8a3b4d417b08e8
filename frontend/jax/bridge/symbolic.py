"""JAX traces a function on unknown sizes with its own symbolic ones, and exports a program for all of them.

A `?` does not say which others it equals, or how large it is. So each starts as a variable of its own. When JAX refuses
the function, we assume what it could not prove, and try again. The export checks those assumptions at each call.
"""

from __future__ import annotations

import bisect
import functools
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import jax.core
import numpy as np

from ....ir.support.errors import Unsupported
from ....ir.types.bounds import with_bounds
from ....ir.types.dtypes import PRED
from ....ir.types.shape import Shape
from ....ir.types.sizes import MAX_SIZE
from . import internals

T = TypeVar("T")

_INCONCLUSIVE = re.compile(r"comparison '([^']+)' (>=|<=|>|<) '([^']+)' is inconclusive")
_EXTREMUM = re.compile(r"\b(?:min|max)\((?=[^()]*n\d)([n\d *+-]+), ([n\d *+-]+)\)")
_COMPARISONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_VARIABLE = re.compile(r"\bn\d+\b")
_LARGE = 1 << 20  # the size for which a comparison is decided, where there is no bound
_MOST_ASSUMED = 64
# Our sizes may be 0, for which JAX's programs hold too, or else fail on an empty array.
_AT_LEAST_ONE = re.compile(r".*@shape_assertion.*Expected value >= 1 for dimension variable.*\n")


class _WatchedScope(jax.export.SymbolicScope):
    """It notes each pair of its sizes that `==` tells apart."""

    unequal: list[tuple[Any, Any]]


@functools.cache
def _watch_comparisons() -> None:
    """A watched scope's sizes all have one hash, so that a set of them compares them too."""
    kind: Any = type(jax.export.symbolic_shape("n")[0])
    equals, hashed = kind.__eq__, kind.__hash__

    def noting(self: Any, other: Any) -> Any:
        is_equal = equals(self, other)
        if not is_equal and isinstance(self.scope, _WatchedScope) and isinstance(other, int | kind):
            self.scope.unequal.append((self, other))
        return is_equal

    kind.__eq__ = noting
    kind.__hash__ = lambda self: id(self.scope) if isinstance(self.scope, _WatchedScope) else hashed(self)
    kind.astype = lambda self, dtype: jax.numpy.asarray(self).astype(dtype)  # as `lax.dimension_size` has elsewhere


class SymbolicArguments:
    """The types of a function's arguments, and what has been assumed of their unknown sizes."""

    def __init__(self) -> None:
        _watch_comparisons()
        self._types: list[tuple[Any, bool]] = []
        self._sizes: dict[tuple[int, int], str] = {}  # by argument and axis, as JAX spells them
        self._inequalities: list[str] = []
        self._scope: Any = None

    def add(self, x: Any, is_weak: bool = False) -> None:
        """A shape, or anything that JAX can trace a function on."""
        if isinstance(x, Shape):
            if x.is_tuple or x.dims is None:
                raise Unsupported(f"JAX has no rule for the partial shape {x}: it needs an array of known rank")
            for axis in (axis for axis, size in enumerate(x.dims) if size is None):
                self._sizes[len(self._types), axis] = "1" if x.bounds[axis] == 1 else f"n{len(self._sizes)}"
        self._types.append((x, is_weak))

    def trace(self, function: Callable[..., Any], finish: Callable[[Any], T]) -> T:
        """What `finish` makes of its jaxpr. To lower that may take assumptions too."""
        for _ in range(_MOST_ASSUMED + len(self._sizes)):
            try:
                return finish(jax.make_jaxpr(functools.partial(function))(*self._abstract()))
            except Exception as error:
                ways = self._assume_inequality, self._assume_equality, self._assume_extremum
                if not any(assume(str(error)) for assume in ways):
                    raise
        raise Unsupported("JAX needs to know too much about the unknown sizes: trace the function with known ones")

    def _bounds(self) -> dict[str, int]:
        """The least bound of each size that has one."""
        pairs = ((text, self._types[at][0].bounds[axis]) for (at, axis), text in self._sizes.items())
        return dict(sorted(((text, bound) for text, bound in pairs if bound and not text.isdigit()), reverse=True))

    def _abstract(self) -> list[Any]:
        limits = [f"{text} <= {bound}" for text, bound in self._bounds().items()]
        self._scope = scope = _WatchedScope.__new__(_WatchedScope)
        scope.unequal = []
        scope.__init__([*limits, *self._inequalities])
        sizes = {place: jax.export.symbolic_shape(text, scope=scope)[0] for place, text in self._sizes.items()}
        return [
            jax.ShapeDtypeStruct([sizes.get((at, axis), n) for axis, n in enumerate(x.dims)], x.dtype, weak_type=weak)
            if isinstance(x, Shape)
            else x
            for at, (x, weak) in enumerate(self._types)
        ]

    def _at_largest(self, size: str) -> int:
        largest = _VARIABLE.sub(lambda name: str(self._bounds().get(name[0], _LARGE)), size)
        return int(jax.export.symbolic_shape(largest)[0])

    def _assume_inequality(self, message: str) -> bool:
        """Whichever way it goes for the largest sizes."""
        if not (match := _INCONCLUSIVE.search(message)):
            return False
        left, symbol, right = match.groups()
        is_true = _COMPARISONS[symbol](self._at_largest(left), self._at_largest(right))
        is_strict = (len(symbol) == 1) == is_true
        greater, lesser = (left, right) if (symbol[0] == ">") == is_true else (right, left)
        return self._assume(f"{greater} >= {lesser}{' + 1' * is_strict}")

    def _assume_extremum(self, message: str) -> bool:
        """Who wins a `min` or `max` in two sizes that differed: n >= 2 for x[2:], but n <= 9 for table[:n]."""
        for pair in reversed(self._scope.unequal):
            first, second = map(str, pair)
            if first in message and second in message and (match := _EXTREMUM.search(f"{first} {second}")):
                lesser, greater = sorted(match.groups(), key=self._at_largest)
                are_equal = self._at_largest(first) == self._at_largest(second)
                return self._assume(f"{greater} >= {lesser}" if are_equal else f"{lesser} >= {greater}")
        return False

    def _assume(self, inequality: str) -> bool:
        self._inequalities.append(inequality)
        return self._inequalities.count(inequality) == 1

    def _assume_equality(self, message: str) -> bool:
        """Of the last two sizes that differed, among any that the message names.

        It must name a number, since JAX's caches compare sizes too, and any number would silence most complaints.
        """
        named = set(_VARIABLE.findall(message))
        for pair in reversed(self._scope.unequal):
            texts = sorted(map(str, pair), key=lambda text: (len(text), text), reverse=True)
            if named and set(_VARIABLE.findall(" ".join(texts))) - named:
                continue
            for name, value in _solutions(*texts):
                others = " ".join(text for text in self._sizes.values() if text != name)
                is_guess = value.isdigit() and value not in re.findall(r"\b\d+\b", message)
                if not is_guess and name in self._sizes.values() and name not in _VARIABLE.findall(others):
                    self._sizes = {place: value if text == name else text for place, text in self._sizes.items()}
                    self._inequalities = []
                    return True
        return False


def _solutions(a: str, b: str) -> Iterator[tuple[str, str]]:
    """A variable, and what to put in its place so that `a == b`. Tests for 0 and 1 only look for special cases."""
    if b == "0" and (remainder := re.fullmatch(r"mod\((n\d+), (\d+)\)", a)):
        yield remainder[1], f"{remainder[2]}*{remainder[1]}"
    for name, value in ((a, b), (b, a)):
        if _VARIABLE.fullmatch(name) and value not in ("0", "1", "-1") and name not in _VARIABLE.findall(value):
            yield name, value


def export_jaxpr(closed: Any, name: str = "main") -> tuple[jax.export.Exported, list[np.ndarray]]:
    """The export takes the jaxpr's constants first, so that they do not go through MLIR."""
    stored = (x if isinstance(x, np.ndarray) else internals.stored(jax.numpy.asarray(x)) for x in closed.consts)
    constants = [np.asarray(x, jax.dtypes.canonicalize_dtype(x.dtype)) for x in stored]

    def opened(stored: list[Any], *leaves: Any) -> Any:
        # A PRNG key is small, and is not what `stored` holds.
        own = [old if _is_key(jax.typeof(old)) else x for x, old in zip(stored, closed.consts)]
        return [internals.stored(x) for x in jax.core.eval_jaxpr(closed.jaxpr, own, *leaves)]

    opened.__name__ = name
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in closed.in_avals]
    return jax.export.export(jax.jit(opened, keep_unused=True), platforms=["cpu"])(constants, *types), constants


def _is_key(aval: Any) -> bool:
    return jax.numpy.issubdtype(aval.dtype, jax.dtypes.prng_key)


def text_of(exported: jax.export.Exported) -> str:
    return _AT_LEAST_ONE.sub("", exported.mlir_module())


def stored_shape(aval: Any) -> Shape:
    """A PRNG key is stored as its bits. A symbolic size is unknown, with the bound that its constraints give."""
    if _is_key(aval):
        aval = jax.eval_shape(internals.stored, aval)
    dtype = PRED if aval.dtype == jax.dtypes.float0 else aval.dtype
    shape = Shape(dtype, [None if jax.export.is_symbolic_dim(size) else size for size in aval.shape])
    return shape if shape.is_static else with_bounds(shape, map(_bound, aval.shape))


def _bound(size: Any) -> int | None:
    def is_at_most(limit: int) -> bool:
        try:
            return bool(size <= limit)
        except jax.errors.InconclusiveDimensionOperation:
            return False

    return bisect.bisect_left(range(MAX_SIZE), True, key=is_at_most) if is_at_most(MAX_SIZE) else None


def has_symbolic_sizes(leaves: Sequence[Any]) -> bool:
    shapes = (getattr(leaf, "shape", ()) for leaf in leaves)
    return any(jax.export.is_symbolic_dim(size) for dims in shapes if type(dims) is tuple for size in dims)
