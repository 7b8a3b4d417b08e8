"""How HLO text spells each op's attributes. One table serves the printer and the parser."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from ..core.registry import Attrs, Op
from ..ops.rules import ranked
from ..support.errors import BadValue, Location
from ..types.bounds import limits
from ..types.dtypes import BY_NAME, DType
from ..types.shape import Ints, Shape, order_of
from ..types.tuples import leaf_paths, with_leaves

FORMAT = 1  # of saved files
BITCAST_ORDERS = ("operand_order", "order")
DOT_ALGORITHM = re.compile(r"unset|dot_(?:any_f8_\w+|tf32_\w+|\w+_x\d|(?P<type>bf16|f16|f32|f64)_(?P=type)_\w+)")
_DONOR = re.compile(r"\(\s*([0-9]+)\s*,\s*(\{[0-9,\s]*\})")  # a parameter's number, and the path to one of its leaves


class TextLocation(Location):
    """A place in HLO text. It stands in for a source line in messages, and is not printed as metadata."""

    __slots__ = ()


class Field(NamedTuple):
    """One `key=text` after the operands. It holds the attributes `names`, with computations as their names."""

    key: str
    names: tuple[str, ...]
    write: Callable[..., str]  # from the attributes' values
    read: Callable[[str], Sequence[Any]]  # to the attributes' values
    default: str | None = None  # the text that goes without saying


def _match(pattern: str, text: str, example: str) -> re.Match[str]:
    if found := re.fullmatch(pattern, text.strip()):
        return found
    raise BadValue(f"expected something like {example}, found {text[:40]!r}")


def read_int(text: str) -> int:
    return int(_match(r"-?[0-9]{1,18}", text, "2")[0])


def _items(text: str) -> list[str]:
    inside = _match(r"\{([^{}]*)\}", text, "{0,1}")[1]
    return inside.split(",") if inside.strip() else []


def read_ints(text: str) -> Ints:
    return tuple(map(read_int, _items(text)))


def _braced(items: Iterable[Any], separator: str = ",") -> str:
    return "{" + separator.join(map(str, items)) + "}"


def operand_type(algorithm: str) -> DType | None:
    """What it rounds a dot's operands to. With several passes, or with tf32, it aims at full precision."""
    match = DOT_ALGORITHM.fullmatch(algorithm)
    return BY_NAME.get(match["type"]) if match else None


def write_path(path: Ints) -> str:
    """The way to a leaf of a nested tuple."""
    return _braced(path)


def read_donors(text: str, parameters: Sequence[Shape]) -> frozenset[int]:
    """The numbers of the leaves that an `input_output_alias` or a `buffer_donor` names."""
    donors = {(read_int(number), *read_ints(path)) for number, path in _DONOR.findall(text)}
    paths = leaf_paths(Shape.tuple_of(parameters)) if donors else ()
    return frozenset(leaf for leaf, path in enumerate(paths) if path in donors)


def with_entries(record: str | None, entries: str) -> str:
    """A record such as `{a="1"}`, which may be missing, with more entries."""
    others = (record or "{}")[1:-1].strip()
    return f"{{{others},{entries}}}" if others else f"{{{entries}}}"


def _read_word(text: str) -> str:
    return _match(r"%?([\w.-]+)", text, "a name")[1]


_BY_TYPE: dict[str, tuple[Callable[[Any], str], Callable[[str], Any]]] = {
    "int": (str, read_int),
    "float": (repr, float),
    "bool": (lambda x: "true" if x else "false", lambda text: _match("true|false", text, "true")[0] == "true"),
    "string": (str, _read_word),
    "func": (str, _read_word),
    "list(int)": (_braced, read_ints),
    "list(func)": (lambda names: _braced(names, ", "), lambda text: tuple(map(_read_word, _items(text)))),
}
_DEFAULTS = {"feature_group_count": "1", "batch_group_count": "1", "transpose_a": "NO_TRANSPOSE"}


def _plain(name: str, kind: str) -> Field:
    """An attribute under its own name."""
    write, read = _BY_TYPE[kind if kind in _BY_TYPE else "string"]
    return Field(name, (name,), write, lambda text: (read(text),), _default_text(name, kind))


def _default_text(name: str, kind: str) -> str | None:
    """None if the attribute must be written."""
    if name.endswith(("_batch_dims", "_batching_dims", "_contracting_dims", "_group_dims")):
        return "{}"
    return "false" if kind == "bool" and name != "largest" else _DEFAULTS.get(name)


def _columns(rows: Iterable[Ints], count: int) -> Sequence[Ints]:
    return list(zip(*rows)) or [()] * count


def _write_slice(*columns: Ints) -> str:
    return _braced((f"[{a}:{b}]" if step == 1 else f"[{a}:{b}:{step}]" for a, b, step in zip(*columns)), ", ")


def _read_slice(text: str) -> Sequence[Ints]:
    ranges = (_match(r"\[([^:]*):([^:]*)(?::([^:]*))?\]", item, "[0:8:2]").groups("1") for item in _items(text))
    return _columns((tuple(map(read_int, bounds)) for bounds in ranges), 3)


def _write_padding(low: Ints, high: Ints, interior: Ints) -> str:
    columns = (low, high, interior) if any(interior) else (low, high)
    return "x".join("_".join(map(str, amounts)) for amounts in zip(*columns))


def _read_padding(text: str) -> Sequence[Ints]:
    axes = (_match(r"([^_]*)_([^_]*)(?:_([^_]*))?", axis, "1_1x0_2").groups("0") for axis in text.split("x") if text)
    return _columns((tuple(map(read_int, amounts)) for amounts in axes), 3)


# Each part of a window: its key, and the attributes that it holds with the value that goes without saying.
_WINDOW: dict[str, dict[str, int | None]] = {
    "size": {"window_size": None},
    "stride": {"window_stride": 1},
    "pad": {"pad_low": 0, "pad_high": 0},
    "lhs_dilate": {"lhs_dilate": 1},
    "rhs_dilate": {"rhs_dilate": 1},
    "rhs_reversal": {"rhs_reversal": 0},
}


def _window(*keys: str) -> Field:
    names = tuple(name for key in keys for name in _WINDOW[key])

    def write(*values: Ints) -> str:
        attrs = dict(zip(names, values))
        shown = (key for key in keys if any(n != usual for name, usual in _WINDOW[key].items() for n in attrs[name]))
        rows = {key: zip(*(attrs[name] for name in _WINDOW[key])) for key in shown}
        return _braced((f"{key}=" + "x".join("_".join(map(str, row)) for row in rows[key]) for key in rows), " ")

    def read(text: str) -> Sequence[Ints]:
        entries = (part.partition("=") for part in _match(r"\{([^{}]*)\}", text, "{size=3x3}")[1].split())
        parts = {key: value for key, _, value in entries}
        rank = parts["size"].count("x") + 1 if "size" in parts else 0
        values: list[Ints] = []
        for key in keys:
            usual = "_".join(map(str, _WINDOW[key].values()))
            axes = parts.pop(key).split("x") if key in parts else [usual] * rank
            if len(axes) != rank or any(axis.count("_") != usual.count("_") for axis in axes):
                raise BadValue(f"the window's {key} does not match its size")
            values += _columns((tuple(map(read_int, axis.split("_"))) for axis in axes), len(_WINDOW[key]))
        if parts:
            raise BadValue(f"this op's window has no {min(parts)[:40]!r}")
        return values

    return Field("window", names, write, read, "{}")


_ROLES = ("bf", "oi", "bf")  # what the first two entries of each spec stand for


def _write_labels(*specs: Ints) -> str:
    labels = ("".join(c for _, c in sorted(zip(spec, roles + "0123456789"))) for spec, roles in zip(specs, _ROLES))
    return "{}_{}->{}".format(*labels)


def _read_labels(text: str) -> Sequence[Ints]:
    specs = []
    for labels, roles in zip(_match(r"(\w{2,12})_(\w{2,12})->(\w{2,12})", text, "bf01_oi01->bf01").groups(), _ROLES):
        wanted = (roles + "0123456789")[: len(labels)]
        if sorted(labels) != sorted(wanted):
            raise BadValue(f"the labels {labels!r} must hold each of {wanted!r} once")
        specs.append(tuple(map(labels.index, wanted)))
    return specs


_ONE_DIMENSION = Field(
    "dimensions", ("dimension",), "{{{}}}".format, lambda text: read_ints(_match(r"\{[^,]+\}", text, "{0}")[0])
)
_COMPARISON = Field(
    "type",
    ("total_order",),
    lambda total: "TOTALORDER" if total else "FLOAT",
    lambda text: (_match("FLOAT|TOTALORDER|SIGNED|UNSIGNED", text, "TOTALORDER")[0] == "TOTALORDER",),
    "FLOAT",
)
_SPECIAL: dict[str, tuple[Field, ...]] = {
    "compare": (_plain("direction", "string"), _COMPARISON),
    "concatenate": (_ONE_DIMENSION,),
    "convolution": (
        _window(*_WINDOW),
        Field("dim_labels", ("lhs_spec", "rhs_spec", "out_spec"), _write_labels, _read_labels),
    ),
    "get-dimension-size": (_ONE_DIMENSION,),
    "set-dimension-size": (_ONE_DIMENSION,),
    "fusion": (_plain("kind", "string"),),
    "pad": (Field("padding", ("low", "high", "interior"), _write_padding, _read_padding, ""),),
    "reduce-window": (_window("size", "stride", "pad", "lhs_dilate", "rhs_dilate"),),
    "select-and-scatter": (_window("size", "stride", "pad"),),
    "slice": (Field("slice", ("starts", "limits", "strides"), _write_slice, _read_slice),),
    "sort": (_ONE_DIMENSION,),
}

# Attributes that text gives in other ways than after the operands: through shapes, or between the parentheses.
_FROM_SHAPES: dict[str, Callable[[Shape, Sequence[Shape]], Any]] = {
    "dtype": lambda result, operands: result.leaves()[-1].dtype,
    "dims": lambda result, operands: result.leaves()[-1].dims,
    "bounds": lambda result, operands: tuple(-1 if limit is None else limit for limit in limits(ranked(result))),
    "order": lambda result, operands: order_of(result),
    "operand_order": lambda result, operands: order_of(operands[0]),
    "shape": lambda result, operands: result.elements[0],
}
_INLINE = ("number", "value")


@functools.cache
def fields_of(op: Op) -> tuple[Field, ...]:
    """How one of HLO's own ops spells its attributes."""
    special = _SPECIAL.get(op.name, ())
    elsewhere = {*_FROM_SHAPES, *_INLINE, *op.signature.inferred, *(name for field in special for name in field.names)}
    return (*special, *(_plain(attr.name, attr.type) for attr in op.attrs if attr.name not in elsewhere))


def implied_attrs(op: Op, result: Shape, operands: Sequence[Shape]) -> dict[str, Any]:
    """The attributes that the shapes in the text give."""
    return {attr.name: _FROM_SHAPES[attr.name](result, operands) for attr in op.attrs if attr.name in _FROM_SHAPES}


def needs_result_shape(op: Op) -> bool:
    return any(attr.name in _FROM_SHAPES for attr in op.attrs)


def kernel_window(attrs: Attrs, operands: Sequence[Shape]) -> Ints:
    """A convolution's text repeats its kernel's sizes. An unknown one shows as 0."""
    return tuple(operands[1].dim(axis) or 0 for axis in attrs["rhs_spec"][2:])


def with_layouts_of(source: Shape, shape: Shape) -> Shape:
    """`shape`, with each layout that `source` has in the same place."""
    pairs = zip(shape.leaves(), source.leaves())
    return with_leaves(shape, (leaf.with_layout(model.layout or leaf.layout) for leaf, model in pairs))
