"""Op definitions and the registries that hold them. Every op, built in or not, is one `Op`."""

from __future__ import annotations

import enum
import functools
import re
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..signatures.attributes import Region
from ..signatures.signature import Signature
from ..signatures.specs import ArgDef, AttrDef
from ..support.context import setting
from ..support.errors import BadValue, Error, Unsupported, about, require, user_location
from ..support.float_mode import in_ieee_mode
from ..types.bounds import bounded_result
from ..types.shape import Shape, shape_of
from ..values.arrays import as_array
from ..values.memory import require_fits
from .traits import IndexMap, Trait, Updates

_SHOWN_OPERANDS = 6  # in an error

Attrs = Mapping[str, Any]


class Layouts(enum.Enum):
    """What an op needs of layouts, if it is to run with no copy."""

    ALONG = "operands keep the result's order on the axes that they share with it"
    NEAR = "runs best in the order of ALONG, but reaches its smaller arrays through strides in any order"
    FREE = "reads and writes any layout"
    ROW_MAJOR = "operands and results are row-major"
    BITCAST = "becomes a bitcast, where the operand's and the result's layouts agree"
    MATRIX = "takes any order that BLAS can read through strides"
    PASS = "hands its operands on as they are"
    DECLARED = "its attributes name the layouts"


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    """What an op is called, takes and means. Calling it records it in a trace, or else computes it at once.

    The functions all take flat operands, then every attribute by keyword.
    """

    name: str
    signature: Signature
    shape: Callable[..., Shape]  # from operand shapes that have no layouts
    kernel: Callable[..., Any] | None = None  # the reference meaning; may return a view, and never writes an operand
    expand: Callable[..., Any] | None = None  # the meaning as other ops
    # Or a function from operand shapes to (operand orders, result orders), each minor to major or None for any.
    layouts: Layouts | Callable[..., Any] = Layouts.ROW_MAJOR
    index_maps: Callable[..., Sequence[IndexMap]] | None = None  # from operand shapes: one for each operand
    traits: frozenset[Trait] = frozenset()
    updates: Updates | None = None  # which brings the trait `UPDATES`
    # For each operand and then each result, as far as it cares: the axes that it likes minor, best first.
    minor_axes: Callable[..., Sequence[Sequence[int]]] | None = None
    target: str | None = None  # the custom call that it prints as; None for HLO's own ops
    builtin: bool = False
    elementwise: bool = False
    commutative: bool = False
    aggregate: bool = False
    stateful: bool = False
    allows_uninitialized_input: bool = False
    deprecated: tuple[int, str] | None = None
    doc: str = ""

    @property
    def inputs(self) -> tuple[ArgDef, ...]:
        return self.signature.inputs

    @property
    def outputs(self) -> tuple[ArgDef, ...]:
        return self.signature.outputs

    @property
    def attrs(self) -> tuple[AttrDef, ...]:
        return self.signature.attrs

    @functools.cached_property
    def region_attrs(self) -> tuple[str, ...]:
        """The attributes that hold computations."""
        return tuple(attr.name for attr in self.attrs if self.builtin and "func" in attr.type)

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    def __call__(self, *operands: Any, **attrs: Any) -> Any:
        return handler.get()(self, operands, attrs)

    def infer(self, operands: tuple[Shape, ...], attrs: Attrs) -> tuple[Attrs, Shape]:
        """Check one use of the op. Gives its complete attributes, and its result's shape with no layout."""
        # Each element of a wide tuple is taken once, and would only crowd the others out of the cache.
        if self.builtin and not self.region_attrs and not (operands and operands[0].is_tuple):
            if not attrs:
                return _infer_cached(self, operands, ())
            if all(isinstance(value, tuple | int | str | np.dtype) for value in attrs.values()):
                return _infer_cached(self, operands, tuple(attrs.items()))
        return _infer(self, operands, attrs.items())


def _infer(op: Op, operands: tuple[Shape, ...], items: Any) -> tuple[Attrs, Shape]:
    operands = tuple(shape.without_layout() for shape in operands)
    try:
        attrs = op.signature.bind(operands, dict(items))
        for name in op.region_attrs:
            regions = attrs[name] if isinstance(attrs[name], tuple) else [attrs[name]]
            require(all(isinstance(x, Region) for x in regions), "{} is a graph: build this op with `lax`", name)
        if op.builtin:
            attrs = {name: value for name, value in attrs.items() if name not in op.signature.inferred}
        result = op.shape(*operands, **attrs).without_layout()
        if op.builtin and not result.is_static and Trait.CALLS not in op.traits:
            result = bounded_result(functools.partial(op.shape, **attrs), operands, result)
        return attrs, result
    except Error as error:
        shown = ", ".join(map(str, operands[:_SHOWN_OPERANDS])) + (", ..." if len(operands) > _SHOWN_OPERANDS else "")
        raise about(f"{op.name}({shown})", error) from error.__cause__


_infer_cached = functools.lru_cache(maxsize=8192)(_infer)


def apply(op: Op, operands: Sequence[Any], attrs: Attrs) -> Any:
    """The reference meaning of a checked call."""
    if op.kernel is not None:
        result = op.kernel(*operands, **attrs)
        return result if isinstance(result, tuple) else np.asarray(result)
    if op.expand is None:
        raise Unsupported(f"the op {op.name} has no kernel, so it cannot run")
    with setting(handler, compute):
        return as_array(op.expand(*operands, **attrs))


@in_ieee_mode
def compute(op: Op, operands: Sequence[Any], attrs: Attrs) -> Any:
    """Check a call and run it at once."""
    arrays = [as_array(operand) for operand in operands]
    attrs, shape = op.infer(tuple(map(shape_of, arrays)), attrs)
    require_fits(shape.nbytes or 0, shape)
    with np.errstate(all="ignore"):
        return apply(op, arrays, attrs)


# Who takes the calls of ops: `compute`, a trace, or JAX while `compare` runs its reference.
handler: ContextVar[Callable[[Op, Sequence[Any], Attrs], Any]] = ContextVar("handler", default=compute)


class Registry(Mapping[str, Op]):
    """Ops by name. A new registry holds the built-in ops alone.

    An op that is deprecated from some version on is refused once `op_version` has reached it.
    """

    def __init__(self, op_version: int = 1) -> None:
        if not isinstance(op_version, int) or op_version < 0:
            raise BadValue(f"an op version is an integer from 0 up, not {op_version!r}")
        self.op_version = op_version
        self._ops: dict[str, Op] = {}
        self._targets: dict[str | None, Op] = {}
        self._lock = threading.Lock()

    def __getitem__(self, name: str) -> Op:
        op = self._ops.get(name) or _BUILTIN.get(name)
        if op is None:
            raise _UnknownOp(f"there is no op called {name!r}")
        return op

    def __iter__(self) -> Iterator[str]:
        return iter([*_BUILTIN, *self._ops])

    def __len__(self) -> int:
        return len(_BUILTIN) + len(self._ops)


def add_op(registry: Registry, op: Op) -> None:
    with registry._lock:
        if op.name in registry:
            raise BadValue(f"an op called {op.name!r} is already registered")
        if op.target and (other := op_serving(registry, op.target)):
            raise BadValue(f"{op.name}: the op {other.name} already serves the custom call {op.target!r}")
        registry._ops[op.name] = op
        registry._targets[op.target] = op


def op_serving(registry: Registry, target: str) -> Op | None:
    """The op behind a custom call."""
    return registry._targets.get(target) or _BUILTIN_TARGETS.get(target)


def ignores_config(op: Op) -> bool:
    """Whether it is a user's op with no attribute that a custom call's `backend_config` could set."""
    return not op.builtin and all(attr.name in op.signature.inferred for attr in op.attrs)


def check_deprecation(op: Op, op_version: int) -> None:
    if op.deprecated is None:
        return
    version, why = op.deprecated
    if op_version >= version:
        raise BadValue(
            f"the deprecated op {op.name} is gone from op version {version} on, and this is {op_version}: {why}"
        )
    frames = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    users_file = user_location().file
    level = next((level for level, file in enumerate(frames, 1) if file == users_file), 1)
    warnings.warn(f"the op {op.name} is deprecated, and goes in op version {version}: {why}", DeprecationWarning, level)


class _UnknownOp(BadValue, KeyError):
    pass


_BUILTIN: dict[str, Op] = {}
_BUILTIN_TARGETS: dict[str | None, Op] = {}
DEFAULT = Registry()


def _implied_kind(capital: str) -> str:
    if capital == "N":
        return "int >= 0"
    return "list(type) >= 0" if capital.endswith("s") else "type"


def define(name: str, form: str, *attrs: str, **fields: Any) -> Callable[[Callable[..., Any]], Op]:
    """Make a built-in op of its reference kernel (or, with `expands=True`, of its expansion).

    `form` reads "x: T, ys: N * T -> z: T". A capital that `attrs` leaves out declares itself: `N` as a count,
    one that ends in `s` as a list of types, and any other as a type. An output that is a bare name leaves its type
    to the shape rule. Attributes called `dtype` and `dims` are the result's own, so text omits them.
    """
    inputs, outputs = ([spec.strip() for spec in side.split(",") if spec.strip()] for side in form.split("->"))
    declared = {spec.partition(":")[0] for spec in attrs}
    capitals = dict.fromkeys(re.findall(r"\b[A-Z]\w*", form.split("->")[0]))
    implied = [f"{word}: {_implied_kind(word)}" for word in capitals if word not in declared]
    signature = Signature(inputs, [spec for spec in outputs if ":" in spec], [*implied, *attrs])
    fields["traits"] = frozenset([*fields.get("traits", ()), *([Trait.UPDATES] if "updates" in fields else [])])
    role = "expand" if fields.pop("expands", False) else "kernel"

    def register(meaning: Callable[..., Any]) -> Op:
        assert name not in _BUILTIN, name
        op = Op(name, signature, builtin=True, **{"doc": meaning.__doc__ or "", role: meaning, **fields})
        _BUILTIN[name] = _BUILTIN_TARGETS[op.target] = op
        return op

    return register
