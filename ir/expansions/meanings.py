"""Opaque ops that can run after all. They print as they were read, until `expand` puts other ops in their place."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from ..core.graph import Computation
from ..core.registry import Attrs
from ..ops.opaque import MEANINGS, written_name
from ..program.trace import Trace, Value, type_of
from ..support.errors import NOWHERE, BadShape, BadValue, Error, TooLarge, Unsupported
from ..syntax.literals import QUOTED, unquote
from ..types.shape import Shape, array_shape
from ..types.tuples import pack
from .building import full

_JSON_PART = re.compile(rf"{QUOTED}|(?P<key>[A-Za-z_]\w*+)(?=\s*+:)|(?P<comma>,)(?=\s*+[\]}}])")
_CAPITAL = re.compile(r"(?<=[a-z0-9])[A-Z]")


class Written:
    """One instruction, as its text gave it."""

    def __init__(self, attrs: Attrs) -> None:
        self.name = written_name(attrs)
        self.texts: dict[str, str] = dict(zip(attrs["keys"], attrs["texts"]))
        self.callees: Sequence[Computation] = attrs["callees"]
        self.operand_shapes: Sequence[Shape] = attrs["takes"].elements  # with their layouts
        self.shape: Shape = attrs["gives"]
        self.results = self.shape.leaves()

    def config(self, section: str) -> dict[str, Any]:
        """One message of the `backend_config`. In older dumps it is all that there is."""
        text = self.texts.get("backend_config", "")
        whole = _read_message(unquote(text) if text.startswith('"') else text)
        return whole.get(section, whole)

    def with_workspace(self, *values: Value) -> Value:
        """The whole result. A library's scratch memory may follow the values, and nothing reads it."""
        spare = self.results[len(values) :]
        if len(spare) > 1 or any(shape.rank != 1 or shape.dtype.itemsize != 1 for shape in spare):
            raise BadShape(f"it gives {len(values)} result(s) and a workspace, not {self.shape.without_layout()}")
        results = (*values, *(full(0, shape.dtype, shape.dims) for shape in spare))
        return results if self.shape.is_tuple else pack(results)


Meaning = Callable[..., Value]


def meaning(*names: str) -> Callable[[Meaning], Meaning]:
    """Say what the ops or the custom calls of these names compute, by a function of `(written, *operands)`."""

    def register(function: Meaning) -> Meaning:
        MEANINGS.update(dict.fromkeys(names, lambda *operands, **attrs: function(Written(attrs), *operands)))
        return function

    return register


def with_meaning(attrs: Attrs) -> Attrs:
    """An opaque op's attributes, with no refusal if it expands. If only its form is in the way, they say how."""
    name = written_name(attrs)
    if name not in MEANINGS:
        return attrs
    try:
        _try_out(name, attrs)
    except TooLarge:
        raise
    except Error as error:
        return {**attrs, "refusal": f"this {name} has no meaning here: {error.cause}"}
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):  # its config may hold anything
        return {**attrs, "refusal": f"this {name} has operands or settings that do not fit it"}
    return {**attrs, "refusal": ""}


def _try_out(name: str, attrs: Attrs) -> None:
    """It expands only once its operands' sizes are known. Until then, it goes by their bounds."""
    shapes = attrs["takes"].map_leaves(_at_its_bounds)
    if not (shapes.is_static and attrs["gives"].is_static):
        raise Unsupported("it needs known sizes")
    with Trace(location=NOWHERE).active() as trace:
        found = type_of(MEANINGS[name](*map(trace.parameter, shapes.elements), **attrs))
    if not found.is_compatible_with(attrs["gives"]):
        raise BadShape(f"its operands give {found}, not {attrs['gives'].without_layout()}")


def _at_its_bounds(x: Shape) -> Shape:
    if x.is_static or x.dims is None:
        return x.without_layout()
    return array_shape(x.dtype, [bound if size is None else size for size, bound in zip(x.dims, x.bounds)])


@functools.lru_cache(maxsize=256)
def _read_message(text: str) -> dict[str, Any]:
    """Protobuf's JSON, in which a key may be in camel case and lack its quotes, and a list may end with a comma."""
    strict = _JSON_PART.sub(lambda part: "" if part["comma"] else f'"{part[0]}"' if part["key"] else part[0], text)
    try:
        return json.loads(strict.strip() or "{}", object_hook=_in_snake_case)
    except (ValueError, RecursionError) as error:
        raise BadValue(f"its backend_config is not valid JSON: {error}") from None


def _in_snake_case(message: dict[str, Any]) -> dict[str, Any]:
    return {_CAPITAL.sub(lambda capital: f"_{capital[0].lower()}", key): value for key, value in message.items()}


def enum_name(value: Any, names: Sequence[str]) -> str:
    """Protobuf's JSON gives a member of an enum by its name or by its number."""
    return names[int(value)] if str(value).isdecimal() and int(value) < len(names) else str(value)


def dot_dimensions(numbers: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    """A `DotDimensionNumbers` message as the attributes of a dot."""
    roles = [f"{side}_{role}" for side in ("lhs", "rhs") for role in ("batch", "contracting")]
    return {f"{role}_dims": tuple(map(int, numbers.get(f"{role}_dimensions", ()))) for role in roles}
