"""A graph to StableHLO text, in MLIR's generic form."""

from __future__ import annotations

import functools
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ....ir import ops
from ....ir.core.graph import Computation, Instruction, walk
from ....ir.core.interpreter import run
from ....ir.core.registry import Layouts
from ....ir.core.traits import Trait
from ....ir.ops.lapack import typed_config
from ....ir.ops.opaque import refuse_opaque
from ....ir.program.program import Program
from ....ir.program.trace import Trace, Value
from ....ir.support.errors import NOWHERE, Error, Unsupported, blame
from ....ir.syntax.literals import QUOTED, unquote
from ....ir.types.convert import bits_of
from ....ir.types.dtypes import BITS, PRED
from ....ir.types.layout import Layout, inverse
from ....ir.types.shape import Ints, Shape, order_of, shape_of
from ....ir.types.tuples import nest
from ....ir.values.literal import values_of
from . import spelling
from .annotations import COUNTS
from .rewrites import guarded_division, on_whole_bytes, plainer
from .spelling import write_type

_CHLO = frozenset({"acos", "acosh", "asin", "asinh", "atanh", "cosh", "erf", "mulhi", "sinh"})
_ENUMS = {"comparison_direction": "comparison_direction", "fft_type": "fft_type", "transpose_a": "transpose"}
_STRUCTURES = {"convolution": "conv", "dot": "dot", "gather": "gather", "scatter": "scatter"}
ORDER = Shape("u32")
_I32 = frozenset({"index", "exponent_bits", "mantissa_bits"})


class Ref(NamedTuple):
    """A value in the text. A tuple of ours is a Python tuple of these, and never shows."""

    name: str
    shape: Shape


class Exporter:
    """Writes a module whose ops are expanded. Parameters and results are its leaves.

    With `for_xla`, an op that only a kernel defines is listed in `kernels`, and its custom call holds its number.
    Users' stateful kernels hand a dummy value on, which keeps them in order. It is then one more result.

    The user's pins become layout constraints. With `keeps_layouts`, so do the layouts that XLA would not arrive at by
    itself: those of copies, and all but row-major on ops that need not follow their operands.
    """

    def __init__(self, program: Program, for_xla: bool, keeps_layouts: bool = True) -> None:
        self._keeps_layouts = keeps_layouts
        self.kernels: list[Instruction] = []
        self._for_xla = for_xla
        self._lines = []
        self._numbers = itertools.count()
        self._location = NOWHERE
        entry = program.entry
        inputs = Shape.tuple_of(program.parameter_shapes)
        outputs = program.result_shape.leaves()
        self.is_ordered = for_xla and any(x.op.stateful and not x.op.builtin for x in walk(entry))
        self._order: Ref | None = None
        outputs += (ORDER,) * self.is_ordered

        def main(*leaves: Ref) -> Any:
            order = self._constant(np.zeros((), ORDER.dtype))[0] if self.is_ordered else None
            return self._in_order(entry, nest(inputs, iter(leaves)), order)

        body = self._region(inputs.leaves(), main, "func.return")
        attrs = {
            "sym_name": '"main"',
            "function_type": f"({_types(inputs.leaves())}) -> ({_types(outputs)})",
            "arg_attrs": _listed(map(_layout_mode, inputs.leaves()) if for_xla else _parameter_attributes(program)),
            "res_attrs": _listed(map(_layout_mode, outputs)),
        }
        counts = {theirs: f"{program.marks[ours]} : i32" for ours, theirs in COUNTS.items() if ours in program.marks}
        head = f"module @{_quote(program.name)} attributes {_dictionary({} if for_xla else counts)}"
        self.text = f'{head} {{\n"func.func"() ({body}) {_dictionary(attrs)} : () -> ()\n}}'

    def _emit(
        self,
        name: str,
        operands: Sequence[Ref],
        results: Sequence[Shape],
        attrs: dict[str, str] | None = None,
        regions: Sequence[str] = (),
    ) -> list[Ref]:
        refs = self._fresh(results)
        at = self._location
        self._lines.append(
            f"{', '.join(ref.name for ref in refs)}{' = ' * bool(refs)}"
            f'"{name if "." in name else "stablehlo." + name}"({", ".join(x.name for x in operands)})'
            + (f" ({', '.join(regions)})" if regions else "")
            + f" {_dictionary(attrs or {})} : ({_types(x.shape for x in operands)}) -> ({_types(results)})"
            + (f" loc({_quote(at.file)}:{at.line % 2**32}:{at.column % 2**32})" if at.file else " loc(unknown)")
        )
        return refs

    def _fresh(self, shapes: Sequence[Shape]) -> list[Ref]:
        return [Ref(f"%v{next(self._numbers)}", shape) for shape in shapes]

    def _region(self, shapes: Sequence[Shape], body: Callable[..., Any], end: str = "return") -> str:
        arguments = self._fresh(shapes)
        outer = self._lines
        self._lines = []
        at = self._location
        self._emit(end, _flat(body(*arguments)), [])
        lines = "\n".join(self._lines)
        self._lines = outer
        self._location = at
        return f"{{\n^entry({', '.join(f'{x.name}: {write_type(x.shape)}' for x in arguments)}):\n{lines}\n}}"

    def _callee(self, computation: Computation, extra: Sequence[Shape] = (), hands_on: bool = False) -> str:
        """A computation as a region that takes its parameters' leaves, and perhaps the order after them."""
        inputs = Shape.tuple_of(parameter.shape for parameter in computation.parameters)

        def body(*leaves: Ref) -> Any:
            return self._in_order(computation, nest(inputs, iter(leaves)), leaves[-1] if hands_on else None)

        return self._region([*inputs.leaves(), *extra], body)

    def _in_order(self, computation: Computation, arguments: Sequence[Any], order: Ref | None) -> Any:
        outer = self._order
        self._order = order
        results = self._inline(computation, arguments), self._order or ()
        self._order = outer
        return results

    def _constant(self, values: np.ndarray) -> list[Ref]:
        return self._emit("constant", [], [shape_of(values)], {"value": _dense(values, shape_of(values))})

    def _inline(self, computation: Computation, arguments: Sequence[Any], guarded: bool = False) -> Any:
        values = dict(zip(computation.parameters, arguments))
        for instruction in computation:
            if instruction not in values:
                self._location = instruction.location
                try:
                    value = self._write(instruction, [values[x] for x in instruction.operands], guarded)
                    values[instruction] = self._constrained(value, instruction)
                except Error as error:
                    blame(error, self._location)
                    raise
        return values[computation.root]

    def _constrained(self, value: Any, instruction: Instruction) -> Any:
        order = _pinned_order(instruction)
        if order is None and self._keeps_layouts:
            order = _chosen_order(instruction)
        if order is None or (self._for_xla and not _takes_constraints(instruction.shape)):
            return value
        layouts = _orders([order])
        attrs = {"call_target_name": '"LayoutConstraint"', "operand_layouts": layouts, "result_layouts": layouts}
        return self._emit("custom_call", [value], [instruction.shape], attrs)[0]

    def _write(self, instruction: Instruction, operands: list[Any], guarded: bool) -> Any:
        name = instruction.op.name
        if name == "tuple":
            return tuple(operands)
        if name == "get-tuple-element":
            return operands[0][instruction.attrs["index"]]
        if name in ("annotate", "copy", "layout-constraint"):
            return operands[0]
        if name in ("call", "fusion"):
            return self._inline(instruction.regions[0], operands)
        if rewrite := (self._for_xla and on_whole_bytes(instruction)) or plainer(instruction):
            return self._inline(_traced(rewrite, instruction), operands)
        if self._for_xla and not guarded and (rewrite := guarded_division(instruction)):
            return self._inline(_traced(rewrite, instruction), operands, guarded=True)
        takes_order = name in ("while", "conditional") or not instruction.op.builtin
        order = self._order if self._order and takes_order and instruction.has_effects else None
        results = self._write_op(instruction, operands, order)
        self._order = results.pop() if order else self._order
        return nest(instruction.shape, iter(results))

    def _write_op(self, instruction: Instruction, operands: list[Any], order: Ref | None) -> list[Ref]:
        name = instruction.op.name
        attrs = instruction.attrs
        extra = [ORDER] if order else []
        inputs = _flat((*operands, order or ()))
        results = [*instruction.shape.leaves(), *extra]
        if name == "constant":
            return self._constant(values_of(attrs["value"]))
        if name == "while":
            regions = self._callee(attrs["condition"], extra), self._callee(attrs["body"], extra, bool(order))
            return self._emit(name, inputs, results, {}, regions)
        if name == "conditional":
            cases = zip(instruction.regions, operands[1:])
            branches = [self._region((), functools.partial(self._in_order, branch, [x], order)) for branch, x in cases]
            return self._emit("if" if inputs[0].shape.dtype == PRED else "case", inputs[:1], results, {}, branches)
        if name == "topk":
            return self._emit("chlo.top_k", inputs, results, {"k": str(attrs["k"])})
        if name in _CHLO:
            return self._emit(f"chlo.{name}", inputs, results)
        if name == "rng":
            inputs += self._constant(np.array(attrs["dims"], np.int64))
            distribution = f"#stablehlo<rng_distribution {attrs['distribution'].removeprefix('rng_').upper()}>"
            return self._emit(name, inputs, results, {"rng_distribution": distribution})
        if name in ("get-dimension-size", "set-dimension-size"):
            axis = attrs["dimension"] % inputs[0].shape.rank
            return self._emit(name.replace("-", "_"), inputs, results, {"dimension": _attribute("dimension", axis)})
        if name == "dynamic-reshape":
            parts = [self._emit("reshape", [size], [size.shape.with_dims([1])])[0] for size in inputs[1:]]
            sizes = self._emit("concatenate", parts, [Shape("s32", [len(parts)])], {"dimension": "0 : i64"})
            return self._emit("dynamic_reshape", [inputs[0], *sizes], results)
        if name == "shape-assertion":
            written = {"call_target_name": '"shape_assertion"', "has_side_effect": "true", "api_version": "2 : i32"}
            return self._emit("custom_call", inputs, [], written | {"error_message": _quote(attrs["message"])})
        if name == "opaque":
            refuse_opaque([instruction])
        if name == "elided-constant":
            run(instruction, [])  # refuses, with the cure
        if instruction.op.stateful and self._for_xla and not order:
            raise Unsupported(f"{name} has effects that XLA cannot keep in order here: use another back end")
        if name in ("infeed", "outfeed"):
            return self._emit(name, inputs, results)
        if name in spelling.OP_NAMES:
            regions = [self._callee(region) for region in instruction.regions]
            written = _attributes(instruction) | ({} if self._for_xla else _annotations(instruction))
            return self._emit(spelling.OP_NAMES[name], inputs, results, written, regions)
        return self._emit("custom_call", inputs, results, self._custom_call(instruction))

    def _custom_call(self, instruction: Instruction) -> dict[str, str]:
        op = instruction.op
        if op.kernel is None and op.expand:
            raise Unsupported(f"StableHLO has no {op.name} on unknown sizes: trace the function with known ones")
        if self._for_xla:
            if op.kernel is None:
                raise Unsupported(f"the op {op.name} has no kernel, so it cannot run")
            self.kernels.append(instruction)
            return {"call_target_name": '"minormajor.kernel"', "number": str(len(self.kernels) - 1)}
        written = {"call_target_name": _quote(op.target or op.name), "has_side_effect": str(op.stateful).lower()}
        if op.builtin and op.name.endswith("_ffi"):
            return written | _jaxlib_call(instruction)
        return written | {"backend_config": _quote(json.dumps(op.signature.encode_attrs(instruction.attrs)))}


def _pinned_order(x: Instruction) -> Ints | None:
    """After layout assignment, a `with_layout` is a bitcast that changes nothing."""
    if x.op is ops.bitcast:
        is_pin = x.shape.without_layout() == x.operands[0].shape.without_layout()
        return x.attrs["order"] if is_pin and x.attrs["operand_order"] == x.attrs["order"] else None
    return x.attrs["order"] if x.op is ops.layout_constraint else None


def _chosen_order(x: Instruction) -> Ints | None:
    shape = x.shape
    if shape.layout is None or not shape.is_static or shape.rank < 2:
        return None
    is_free = x.op.layouts in (Layouts.MATRIX, Layouts.NEAR, Layouts.FREE) and not x.has(Trait.VIEW)
    if x.op is ops.copy or (is_free and order_of(shape) != order_of(shape.without_layout())):
        return order_of(shape)
    return None


def _takes_constraints(shape: Shape) -> bool:
    """XLA packs narrower types into bytes, in a way that a constraint cannot say."""
    return BITS[shape.dtype] >= 8


def _jaxlib_call(instruction: Instruction) -> dict[str, str]:
    """The attributes that jaxlib's own routines, such as LAPACK's, insist on."""
    config = {
        name: str(value).lower() if value.dtype == PRED else f"{value} : {spelling.ELEMENT_NAMES[value.dtype]}"
        for name, value in typed_config(instruction.attrs).items()
    }
    written = {"api_version": "4 : i32", "backend_config": _dictionary(config)}
    if callable(layouts := instruction.op.layouts):
        orders = layouts(*(x.shape for x in instruction.operands), **instruction.attrs)
        written.update(zip(("operand_layouts", "result_layouts"), map(_orders, orders)))
    return written


def _orders(orders: Sequence[Sequence[int]]) -> str:
    return "[" + ", ".join(f"dense<{list(order) or ''}> : tensor<{len(order)}xindex>" for order in orders) + "]"


def _traced(rewrite: Callable[..., Value], instruction: Instruction) -> Computation:
    with Trace(location=instruction.location).active() as trace:
        inputs = [trace.parameter(x.shape.without_layout()) for x in instruction.operands]
        return trace.finish(rewrite(*inputs, **instruction.attrs))


def _flat(value: Any) -> list[Ref]:
    return [value] if isinstance(value, Ref) else [ref for part in value for ref in _flat(part)]


def _types(shapes: Iterable[Shape]) -> str:
    return ", ".join(map(write_type, shapes))


def _dictionary(attrs: dict[str, str]) -> str:
    return "{" + ", ".join(f"{name} = {value}" for name, value in attrs.items()) + "}"


def _quote(text: str) -> str:
    raw = text.encode(errors="replace")
    spelled = (chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:02X}" for byte in raw)
    return '"' + "".join(spelled) + '"'


def _listed(dictionaries: Iterable[dict[str, str]]) -> str:
    return f"[{', '.join(map(_dictionary, dictionaries))}]"


def _layout_mode(shape: Shape) -> dict[str, str]:
    return {"mhlo.layout_mode": f'"{Layout(shape.layout.minor_to_major)}"'} if shape.layout else {}


def _parameter_attributes(program: Program) -> Iterator[dict[str, str]]:
    leaves = ((x, leaf) for x in program.entry.parameters for leaf in x.shape.leaves())
    for number, (x, leaf) in enumerate(leaves):
        donation = {"jax.buffer_donor": "true"} if number in program.donated else {}
        yield _layout_mode(leaf) | donation | ({} if x.shape.is_tuple else _annotations(x))


def _annotations(x: Instruction) -> dict[str, str]:
    """What the text that it came from said of it, as far as StableHLO can say it."""
    written = x.annotations
    found = {}
    if "sharding" in written and not x.shape.is_tuple:
        found["mhlo.sharding"] = _quote(written["sharding"])
    if precisions := re.findall("DEFAULT|HIGHEST|HIGH", written.get("operand_precision", "").upper()):
        found["precision_config"] = f"[{', '.join(f'#stablehlo<precision {word}>' for word in precisions)}]"
    if entries := re.findall(rf"([\w.-]+)=({QUOTED})", written.get("frontend_attributes", "")):
        found["mhlo.frontend_attributes"] = _dictionary({_quote(key): _quote(unquote(text)) for key, text in entries})
    return found


def _dense(values: np.ndarray, shape: Shape) -> str:
    written = write_type(shape)
    if not values.size:
        return f"dense<> : {written}"
    if not any(values.strides):
        values = values[(*[0] * values.ndim, ...)]
    if values.dtype == PRED:  # how MLIR packs these in hexadecimal depends on its version
        return f"dense<{str(values.tolist()).lower()}> : {written}"
    return f'dense<"0x{(bits_of(values) if BITS[values.dtype] < 8 else values).tobytes().hex()}"> : {written}'


def _attributes(instruction: Instruction) -> dict[str, str]:
    name = instruction.op.name
    attrs = instruction.attrs
    written: dict[str, str] = {}
    structures: dict[str, dict[str, Any]] = {}
    for ours, theirs in spelling.ATTRIBUTES.get(name, {}).items():
        outer, _, inner = theirs.partition(".")
        if inner:
            structures.setdefault(outer, {})[inner] = attrs[ours]
        else:
            written[outer] = _attribute(outer, attrs[ours])
    if padding := structures.pop("padding", None):
        pairs = [list(pair) for pair in zip(padding["low"], padding["high"])]
        written["padding"] = f"dense<{pairs or ''}> : tensor<{len(pairs)}x2xi64>"
    for outer, fields in structures.items():
        listed = (f"{field} = {list(value) if isinstance(value, tuple) else value}" for field, value in fields.items())
        body = _convolution_axes(**fields) if name == "convolution" else ", ".join(listed)
        written[outer] = f"#stablehlo.{_STRUCTURES[name]}<{body}>"
    if name in ("convolution", "dot"):  # or else a GPU rounds the operands
        written["precision_config"] = "[#stablehlo<precision HIGHEST>, #stablehlo<precision HIGHEST>]"
    if attrs.get("total_order"):
        written["compare_type"] = "#stablehlo<comparison_type TOTALORDER>"
    if name == "map":
        written["dimensions"] = _attribute("dimensions", tuple(range(instruction.shape.rank)))
    if name == "rng-bit-generator":
        written["rng_algorithm"] = f"#stablehlo<rng_algorithm {attrs['algorithm'].removeprefix('rng_').upper()}>"
    return written


def _attribute(name: str, value: Any) -> str:
    if name in _ENUMS:
        return f"#stablehlo<{_ENUMS[name]} {value}>"
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, tuple):
        return f"{value} : i{32 if name in _I32 else 64}"
    element, words = ("i1", [str(bool(x)).lower() for x in value]) if name == "window_reversal" else ("i64", value)
    return f"array<{element}{': ' * bool(value)}{', '.join(map(str, words))}>"


def _convolution_axes(lhs_spec: Sequence[int], rhs_spec: Sequence[int], out_spec: Sequence[int]) -> str:
    def labels(spec: Sequence[int], letters: str) -> str:
        roles = [*letters, *map(str, range(len(spec) - 2))]
        return f"[{', '.join(roles[role] for role in inverse(spec))}]"

    return f"{labels(lhs_spec, 'bf')}x{labels(rhs_spec, 'oi')}->{labels(out_spec, 'bf')}"
