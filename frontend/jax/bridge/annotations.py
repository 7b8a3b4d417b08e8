"""What we keep of StableHLO as HLO text: shardings, precisions, donations, and the attributes of opaque ops."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ....ir.core.graph import Computation, Instruction
from ....ir.core.registry import Attrs
from ....ir.module import Module, program_of
from ....ir.program.trace import Value, type_of
from ....ir.syntax.attributes import read_donors, write_path
from ....ir.syntax.literals import quote
from ....ir.types.shape import Shape
from ....ir.types.tuples import leaf_paths, one_or_tuple
from .internals import Operation, StableHlo

_NAME = r'"(?:[^"\\]|\\.)*"'
_MESH_AXIS = re.compile(rf"({_NAME})=(\d+)")
_AXIS = re.compile(rf"({_NAME})(?::\((\d+)\)(\d+))?")  # or a part of one, as in `"x":(2)4`
_AXES = re.compile(rf'\{{(?:{_NAME}|[^"}}])*\}}')
_SHARDING = re.compile(rf'<(?:@({_NAME}|[\w.$-]+)|mesh(<(?:{_NAME}|[^">])*>)), \[((?:{_NAME}|[^"\]])*)\]')
_MESH = re.compile(rf'^ *sdy\.mesh @({_NAME}|[\w.$-]+) = (<(?:{_NAME}|[^">])*>)', re.MULTILINE)
_DEVICE_IDS = re.compile(r"device_ids=\[([\d, ]*)\]")
_REPLICATED = "{replicated}"
COUNTS = {"num_partitions": "mhlo.num_partitions", "replica_count": "mhlo.num_replicas"}
_DONATIONS = ("jax.buffer_donor", "tf.aliasing_output")
_KEYS = {
    "call_target_name": "custom_call_target",
    "has_side_effect": "custom_call_has_side_effect",
    "mhlo.backend_config": "backend_config",
}
_ONE_AXIS = ("all_gather_dim", "scatter_dimension", "dimension")  # HLO has a list for each
_API_VERSIONS = ("UNSPECIFIED", "ORIGINAL", "STATUS_RETURNING", "STATUS_RETURNING_UNIFIED", "TYPED_FFI")
_LEFT_OUT = ("operand_layouts", "result_layouts", "called_computations")
_ANNOTATIONS = ("mhlo.frontend_attributes", "mhlo.sharding", "sdy.sharding")


class Meshes:
    """A module's meshes, as text. Few modules have any, so they are looked for only once a sharding names one."""

    def __init__(self, program: StableHlo) -> None:
        self._program = program
        self.used: dict[str, str] = {}

    @functools.cached_property
    def _declared(self) -> dict[str, str]:
        return dict(_MESH.findall(self._program.text()))

    def __getitem__(self, name: str) -> str:
        return self.used.setdefault(name, self._declared[name])


def annotations_of(attrs: Mapping[str, Any], meshes: Meshes) -> dict[str, str]:
    """From the attributes of an op, or of a function's parameter or result."""
    found = {}
    if set(precisions := attrs.get("precision_config", ())) - {"DEFAULT"}:
        found["operand_precision"] = _braced(precisions).lower()
    if sharding := _sharding(attrs, meshes):
        found["sharding"] = sharding
    if frontend := attrs.get("mhlo.frontend_attributes"):
        found["frontend_attributes"] = _braced(f"{key}={quote(str(value))}" for key, value in frontend.items())
    return found


def annotate_entry(
    entry: Computation, program: StableHlo, main: Operation, arguments: Sequence[Instruction], meshes: Meshes
) -> None:
    """Keep what is said of the module and of its parameters. Some of `main`'s arguments may be no parameters."""
    header = {ours: str(program.attrs[key]) for ours, key in COUNTS.items() if program.attrs.get(key, 1) != 1}
    donors = []
    for x, attrs in zip(arguments, main.attrs.get("arg_attrs", ())):
        if x.op.name != "parameter":
            continue
        x.annotations = annotations_of(attrs, meshes)
        if any(attrs.get(key, False) is not False for key in _DONATIONS):
            donors += [f"({x.attrs['number']}, {write_path(path)})" for path in leaf_paths(x.shape)]
    if donors:
        header["buffer_donor"] = f"{{ {', '.join(donors)} }}"
    if meshes.used:
        listed = _braced(f"{name} = #sdy.mesh{mesh}" for name, mesh in meshes.used.items())
        header["frontend_attributes"] = f"{{xla.sdy.meshes={quote(listed)}}}"
    entry.annotations = header


def with_stated_donations(module: Module) -> Module:
    """Hand a new module what `annotate_entry` found for it: its donations, and its counts of devices."""
    program = program_of(module)
    header = dict(program.entry.annotations)
    program.donated = read_donors(header.pop("buffer_donor", ""), program.parameter_shapes)
    program.marks = {key: header.pop(key) for key in COUNTS if key in header}
    program.entry.annotations = header
    return module


def _braced(items: Iterable[Any]) -> str:
    return "{" + ",".join(map(str, items)) + "}"


def _listed(numbers: Iterable[int]) -> str:
    return ",".join(map(str, numbers))


def _sharding(attrs: Mapping[str, Any], meshes: Meshes) -> str | None:
    if "mhlo.sharding" in attrs:
        text = attrs["mhlo.sharding"]
        return text if isinstance(text, str) and text.startswith("{") else None  # or else it is a serialized proto
    found = _SHARDING.finditer(str(attrs.get("sdy.sharding", attrs.get("sharding", ""))))
    each = [_on_mesh(match[2] or meshes[match[1]], _AXES.findall(match[3])) for match in found]
    return _braced(each) if len(each) > 1 else next(iter(each), None)


class _Part(NamedTuple):
    """A factor of one axis of a mesh. `before` is the product of the factors that are more major."""

    axis: str
    before: int
    size: int


def _on_mesh(mesh: str, dimensions: Sequence[str]) -> str:
    """Shardy's sharding as HLO's.

    On `<["x"=2, "y"=4]>`, `[{"y"}, {}]` is `{devices=[4,1,2]<=[2,4]T(1,0) last_tile_dim_replicate}`: the mesh is
    transposed so that its axes come in the order of their use, and the unused ones last.
    """
    sizes = {name: int(size) for name, size in _MESH_AXIS.findall(mesh)}
    ids = [int(number) for listed in _DEVICE_IDS.findall(mesh) for number in listed.split(",")]
    if ids and not sizes:
        return f"{{maximal device={ids[0]}}}"
    splits = [
        [_Part(name, int(before or 1), int(size or sizes[name])) for name, before, size in _AXIS.findall(axes)]
        for axes in dimensions
    ]
    used = [part for parts in splits for part in parts if part.size > 1]
    if not used:
        return _REPLICATED
    parts = [part for name, size in sizes.items() for part in _parts(name, size, used)]
    order = [parts.index(part) for part in (*used, *(part for part in parts if part not in used))]
    tiles = [math.prod(part.size for part in split) for split in splits]
    copies = math.prod(sizes.values()) // math.prod(tiles)
    dims = [part.size for part in parts]
    if ids:
        devices = _listed(np.reshape(ids, dims).transpose(order).ravel())
    elif order == sorted(order):
        devices = f"<=[{math.prod(dims)}]"
    else:
        devices = f"<=[{_listed(dims)}]T({_listed(order)})"
    if copies == 1:
        return f"{{devices=[{_listed(tiles)}]{devices}}}"
    return f"{{devices=[{_listed([*tiles, copies])}]{devices} last_tile_dim_replicate}}"


def _parts(axis: str, size: int, used: Sequence[_Part]) -> list[_Part]:
    """An axis, cut wherever a used part of it starts or ends."""
    cuts = {1, size}.union(*((part.before, part.before * part.size) for part in used if part.axis == axis))
    return [_Part(axis, start, end // start) for start, end in itertools.pairwise(sorted(cuts))]


def opaque_attrs(op: Operation, operands: Sequence[Value], regions: Sequence[Computation], refusal: str) -> Attrs:
    takes = _laid_out([type_of(x) for x in operands], op.attrs.get("operand_layouts"))
    texts = dict(_attributes(op))
    if op.attrs.get("operand_layouts"):
        texts["operand_layout_constraints"] = "{" + ", ".join(map(str, takes)) + "}"
    callee_key = "to_apply" if len(regions) == 1 else "called_computations"
    if regions:
        texts[callee_key] = ""
    return {
        "opcode": op.name.rpartition(".")[2].replace("_", "-"),
        "keys": tuple(texts),
        "texts": tuple(texts.values()),
        "callees": tuple(regions),
        "callee_keys": (callee_key,) * len(regions),
        "takes": Shape.tuple_of(takes),
        "gives": one_or_tuple(_laid_out(op.shapes, op.attrs.get("result_layouts"))),
        "refusal": refusal,
    }


def _laid_out(shapes: Sequence[Shape], orders: Sequence[np.ndarray] | None) -> Sequence[Shape]:
    if not orders or len(orders) != len(shapes) or any(shape.is_tuple for shape in shapes):
        return shapes
    return [shape.with_layout(order.tolist()) if shape.dims else shape for shape, order in zip(shapes, orders)]


def _attributes(op: Operation) -> Iterator[tuple[str, str]]:
    for name, value in op.attrs.items():
        if name in (*_LEFT_OUT, *_ANNOTATIONS) or (type(value) in (str, dict, tuple) and len(value) == 0):
            continue
        if name in _ONE_AXIS:
            yield "dimensions", f"{{{value}}}"
        elif name == "channel_handle":
            yield "channel_id", str(value.get("handle", 0))
        elif name == "api_version" and value in range(len(_API_VERSIONS)):
            yield name, f"API_VERSION_{_API_VERSIONS[value]}"
        else:
            key = _KEYS.get(name) or "".join(c if c.isascii() and c.isalnum() else "_" for c in name)
            yield key, _text(value)


def _text(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return _text(value.tolist())
    if isinstance(value, dict):
        return "{" + ", ".join(f"{quote(key)}:{_text(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "{" + ",".join(map(_text, value)) + "}"
    if isinstance(value, str):
        return "true" if value == "unit" else quote(value.encode(errors="surrogateescape"))
    return str(value).lower()
