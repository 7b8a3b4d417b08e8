"""The fast path: a function, written for one specialization, that recognizes its calls and gives their arrays.

For `f({"w": w}, 0.5)` it is, in short:

    def guard(args, kwargs):
        if len(args) != 2 or kwargs: return None
        v0, v1, = args
        if type(v0) is not dict or len(v0) != 1: return None
        v2 = v0[known0]
        if not (type(v2) is ndarray and v2.dtype == known1 and v2.shape == known2 and ...): return None
        if type(v1) is float: v1 = array(v1)
        else: return None
        return (v2, v1, )

That takes a fifth of the time of flattening the pytree and making a key. None of the user's values is written as text.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from types import CodeType
from typing import Any

import numpy as np
import optree

from ...ir.support.errors import Error
from ...ir.types import dtypes
from ...ir.types.shape import Shape, order_of, strides_of
from .keys import exact_key, is_constant
from .specialization import Guard, Intake

Fits = Callable[[int, Any], bool]  # whether this leaf, of any class, suits the parameter with this number
_Child = tuple[str, Any]  # a variable of the guard, and what it holds in the example
_node_entry = optree.register_pytree_node.get
_LARGEST_INT = 2**63 - 1  # that an argument may be, whatever its parameter's type
_LARGEST_F32 = float(np.finfo(np.float32).max)  # past it, NumPy would warn


def write_guard(
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    intake: Intake,
    fits: Fits,
    static: Collection[int | str] = (),
    weak: Collection[int] = (),
) -> Guard:
    """From one example of a call. `static` has positions and keywords, and `weak` numbers the weakly typed leaves."""
    writer = _GuardWriter(intake, weak)
    writer.call(args, kwargs, static)
    namespace = {
        "ndarray": np.ndarray,
        "array": np.array,
        "exact_key": exact_key,
        "arrays": intake.arrays,
        "defer": functools.partial(_defer, intake.shapes, fits),
        **writer.known,
    }
    exec(_compiled(writer.text()), namespace)
    return namespace.pop("guard")


@functools.lru_cache(maxsize=64)  # calls that differ only in sizes have the same text
def _compiled(text: str) -> CodeType:
    return compile(text, "<minormajor guard>", "exec")


def _defer(shapes: Sequence[Shape], fits: Fits, number: int, leaf: Any, unchecked: list[int]) -> bool:
    """Accept a leaf that needs converting or copying. That waits until the whole call is known to match."""
    if type(leaf) is np.ndarray:
        if leaf.shape != shapes[number].dims:
            return False
    elif _node_entry(type(leaf)) is not None:
        return False
    unchecked.append(number)
    try:
        return fits(number, leaf)
    except Error:  # the slow path says what is wrong
        return False


def _one_level(flatten: Callable[[Any], Sequence[Any]], node: Any) -> tuple[tuple[Any, ...], Any]:
    """A node's children, and the key of its metadata."""
    children, metadata, *_ = flatten(node)
    return tuple(children), exact_key(metadata)


class _GuardWriter:
    def __init__(self, intake: Intake, weak: Collection[int]) -> None:
        self.known: dict[str, Any] = {}
        self._intake = intake
        self._weak = weak
        self._lines: list[str] = []
        self._leaves: list[str] = []
        self._variables = (f"v{number}" for number in itertools.count())

    def text(self) -> str:
        leaves = f"({_listed(self._leaves)})"
        result = f"arrays({leaves}, unchecked)"
        if not self._intake.overwritten:
            result += f" if unchecked else {leaves}"
        body = ["unchecked = []", *self._lines, f"return {result}"]
        return "def guard(args, kwargs):\n" + "".join(f"    {line}\n" for line in body)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any], static: Collection[int | str]) -> None:
        self._miss_if(f"len(args) != {len(args)} or " + (f"len(kwargs) != {len(kwargs)}" if kwargs else "kwargs"))
        children = [*self._unpack("args", args), *self._look_up("kwargs", kwargs)]
        dynamic = []
        for place, child in zip([*range(len(args)), *sorted(kwargs)], children):
            if place in static:
                self._static(*child)
            else:
                dynamic.append(child)
        stack = dynamic[::-1]
        while stack:
            stack += reversed(self._node(*stack.pop()))

    def _refer(self, value: Any) -> str:
        name = f"known{len(self.known)}"
        self.known[name] = value
        return name

    def _miss_if(self, condition: str) -> None:
        self._lines.append(f"if {condition}: return None")

    def _static(self, name: str, value: Any) -> None:
        differs = f"exact_key({name}) != {self._refer(exact_key(value))}"
        if is_constant(value):
            differs = f"{name} is not {self._refer(value)} and {differs}"
        self._miss_if(differs)

    def _node(self, name: str, node: Any) -> list[_Child]:
        """Check one node of the pytree, and give its children."""
        kind = type(node)
        entry = _node_entry(kind)
        if entry is None:
            self._leaf(name, kind)
            return []
        other_type = f"type({name}) is not {self._refer(kind)}"
        if node is None:
            self._miss_if(other_type)
            return []
        if kind in (tuple, list) or entry.kind == optree.PyTreeKind.NAMEDTUPLE:
            self._miss_if(f"{other_type} or len({name}) != {len(node)}")
            return self._unpack(name, node)
        if kind is dict and all(type(key) is str for key in node):
            self._miss_if(f"{other_type} or len({name}) != {len(node)}")
            return self._look_up(name, node)
        one_level = functools.partial(_one_level, entry.flatten_func)
        children, metadata = one_level(node)
        self._miss_if(other_type)
        self._lines.append(f"children, metadata = {self._refer(one_level)}({name})")
        self._miss_if(f"len(children) != {len(children)} or metadata != {self._refer(metadata)}")
        return self._unpack("children", children)

    def _unpack(self, name: str, values: Sequence[Any]) -> list[_Child]:
        children = [(next(self._variables), value) for value in values]
        if children:
            self._lines.append(f"{_listed([variable for variable, _ in children])}= {name}")
        return children

    def _look_up(self, name: str, table: dict[str, Any]) -> list[_Child]:
        children = {key: (next(self._variables), table[key]) for key in sorted(table)}
        if children:
            reads = "; ".join(f"{variable} = {name}[{self._refer(key)}]" for key, (variable, _) in children.items())
            self._lines += [f"try: {reads}", "except KeyError: return None"]
        return list(children.values())

    def _leaf(self, name: str, example: type) -> None:
        number = len(self._leaves)
        self._leaves.append(name)
        shape = self._intake.shapes[number]
        otherwise = f"not defer({number}, {name}, unchecked)"
        if dtypes.KIND[shape.dtype] == "o":  # strings and resources are checked element by element
            self._miss_if(otherwise)
            return
        if number not in self._weak:
            otherwise = f"not ({self._is_ready(name, shape)}) and {otherwise}"
        is_scalar = None if shape.dims != () else self._is_scalar(name, example, shape.dtype)
        if is_scalar is None:
            self._miss_if(otherwise)
        else:
            self._lines.append(f"if {is_scalar}: {name} = array({name}, {self._refer(shape.dtype)})")
            self._lines.append(f"elif {otherwise}: return None")

    def _is_ready(self, name: str, shape: Shape) -> str:
        """The test that a variable is an array that the program can read as it is."""
        if not shape.is_static:  # the caller looks at its sizes and its layout
            return f"type({name}) is ndarray and {name}.dtype == {self._refer(shape.dtype)}"
        if order_of(shape) == tuple(reversed(range(shape.rank))):
            in_order = f"((flags := {name}.flags).carray or flags.c_contiguous and flags.aligned)"
        else:
            strides = tuple(stride * shape.dtype.itemsize for stride in strides_of(shape))
            in_order = f"{name}.strides == {self._refer(strides)} and {name}.flags.aligned"
        dtype = self._refer(shape.dtype)
        dims = self._refer(shape.dims)
        return f"type({name}) is ndarray and {name}.shape == {dims} and {name}.dtype == {dtype} and {in_order}"

    def _is_scalar(self, name: str, example: type, dtype: np.dtype) -> str | None:
        """The test that a variable is a scalar like the example, which NumPy converts as we would; if there is one."""
        if example is dtype.type or (example in (bool, float, complex) and np.dtype(example) == dtype):
            return f"type({name}) is {self._refer(example)}"
        if example is int and dtype.kind in "iu":
            low, high = dtypes.integer_range(dtype)
            return f"type({name}) is int and {low} <= {name} <= {min(high, _LARGEST_INT)}"
        if example is float and dtype == dtypes.F32:
            return f"type({name}) is float and abs({name}) <= {_LARGEST_F32!r}"
        return None


def _listed(names: Sequence[str]) -> str:
    return "".join(f"{name}, " for name in names)
