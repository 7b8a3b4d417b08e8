"""How StableHLO spells our ops, their attributes and their types. The importer and the exporter both read this."""

from __future__ import annotations

import functools
import re

from ....ir.support.errors import Location, Unsupported, location_in
from ....ir.support.frames import StackFrame, is_users, traced_frames
from ....ir.types import dtypes
from ....ir.types.shape import TOKEN, Shape

_STRING = r'"((?:[^"\\]++|\\.)*+)"'
_PLACE_IN_TEXT = re.compile(r'loc\("-":(\d+):(\d+)\)')  # of an op that was printed with no location
_NAME = re.compile(rf"loc\((?:{_STRING}\()?{_STRING}[()]")
_FRAME = re.compile(rf"(?:{_STRING}\()?{_STRING}:(\d+):(\d+)")
_END_OF_STACK = re.compile(r'(\("[^"]*+":\d++:\d++)[^()"]*+\)\)+ at ')

# StableHLO's names for ops, where they are not HLO's with underscores.
RENAMED = {
    "broadcast": "broadcast_in_dim",
    "dot": "dot_general",
    "opt-barrier": "optimization_barrier",
    "conditional": "case",
}
SAME_NAME = """
    abs add after-all and atan2 bitcast-convert cbrt ceil cholesky clamp compare complex concatenate convert
    convolution cosine count-leading-zeros divide dynamic-slice dynamic-update-slice exponential exponential-minus-one
    fft floor gather get-tuple-element imag iota is-finite log log-plus-one logistic map maximum minimum multiply
    negate not or pad popcnt power real reduce reduce-precision reduce-window remainder reshape reverse
    rng-bit-generator round-nearest-afz round-nearest-even rsqrt scatter select select-and-scatter shift-left
    shift-right-arithmetic shift-right-logical sign sine slice sort sqrt subtract tan tanh transpose triangular-solve
    tuple while xor exp2 fma log2
"""
OP_NAMES = {name: name.replace("-", "_") for name in SAME_NAME.split()} | RENAMED


def _same(names: str, inside: str = "") -> dict[str, str]:
    return {name: inside + name for name in names.split()}


_WINDOW = {"window_stride": "window_strides", "pad_low": "padding.low", "pad_high": "padding.high"}

# For each op, our attribute and StableHLO's. A dot leads into a structure. `dtype` and `dims` are in the result type.
ATTRIBUTES: dict[str, dict[str, str]] = {
    "broadcast": {"dimensions": "broadcast_dimensions"},
    "cholesky": _same("lower"),
    "compare": {"direction": "comparison_direction"},
    "concatenate": _same("dimension"),
    "convolution": {
        **_WINDOW,
        **_same("lhs_spec rhs_spec out_spec", "dimension_numbers."),
        **_same("feature_group_count batch_group_count"),
        "lhs_dilate": "lhs_dilation",
        "rhs_dilate": "rhs_dilation",
        "rhs_reversal": "window_reversal",
    },
    "dot": {
        f"{side}_{ours}_dims": f"dot_dimension_numbers.{side}_{theirs}_dimensions"
        for ours, theirs in (("batch", "batching"), ("contracting", "contracting"))
        for side in ("lhs", "rhs")
    },
    "dynamic-slice": {"dynamic_slice_sizes": "slice_sizes"},
    "fft": _same("fft_type fft_length"),
    "gather": {
        **_same("offset_dims collapsed_slice_dims start_index_map index_vector_dim", "dimension_numbers."),
        **_same("operand_batching_dims start_indices_batching_dims", "dimension_numbers."),
        **_same("slice_sizes"),
    },
    "get-tuple-element": _same("index"),
    "iota": _same("iota_dimension"),
    "pad": {"low": "edge_padding_low", "high": "edge_padding_high", "interior": "interior_padding"},
    "reduce": _same("dimensions"),
    "reduce-precision": _same("exponent_bits mantissa_bits"),
    "reduce-window": {
        **_WINDOW,
        "window_size": "window_dimensions",
        "lhs_dilate": "base_dilations",
        "rhs_dilate": "window_dilations",
    },
    "reverse": _same("dimensions"),
    "scatter": _same(
        "update_window_dims inserted_window_dims scatter_dims_to_operand_dims "
        "input_batching_dims scatter_indices_batching_dims index_vector_dim",
        "scatter_dimension_numbers.",
    ),
    "select-and-scatter": {**_WINDOW, "window_size": "window_dimensions"},
    "slice": {"starts": "start_indices", "limits": "limit_indices", "strides": "strides"},
    "sort": _same("dimension is_stable"),
    "transpose": {"dimensions": "permutation"},
    "triangular-solve": _same("left_side lower unit_diagonal transpose_a"),
}
REGIONS = {"select-and-scatter": ("select", "scatter"), "while": ("condition", "body")}  # else `to_apply`


def _element_name(name: str) -> str:
    if name[0] in "su":
        return {"s": "i", "u": "ui"}[name[0]] + name[1:]
    return name if name == "bf16" else "f" + name[1:].upper()


ELEMENT_NAMES = {dtype: _element_name(dtypes.NAME[dtype]) for dtype in dtypes.NUMERIC} | {
    dtypes.PRED: "i1",
    dtypes.C64: "complex<f32>",
    dtypes.C128: "complex<f64>",
}
ELEMENTS = {name: dtype for dtype, name in ELEMENT_NAMES.items()} | {"index": dtypes.S64}
_TENSOR = re.compile(r"tensor<((?:[\d?*]+x)*)(.*?)(?:, #stablehlo\.bounds<(.*)>|, #(?!stablehlo|sparse_tensor).*)?>")


@functools.lru_cache(maxsize=4096)
def read_type(text: str) -> Shape:
    """The shape of an MLIR type that is no tuple. A vendor's encoding only says how its device stores the elements."""
    if text == "!stablehlo.token":
        return TOKEN
    tensor = _TENSOR.fullmatch(text)
    if not tensor or tensor[2] not in ELEMENTS:
        raise Unsupported(f"the {'quantized ' * ('!quant.' in text)}type {text} is not supported")
    sizes, element, bounds = tensor.groups()
    if "*" in sizes:
        return Shape(ELEMENTS[element], None)
    return Shape(ELEMENTS[element], _sizes(sizes), None, _sizes(bounds) if bounds else None)


def _sizes(text: str) -> tuple[int | None, ...]:
    return tuple(None if size == "?" else int(size) for size in re.findall(r"\d+|\?", text))


@functools.lru_cache(maxsize=4096)
def write_type(shape: Shape) -> str:
    if shape.is_tuple:
        return f"tuple<{', '.join(map(write_type, shape.elements))}>"
    if shape.dtype == dtypes.TOKEN:
        return "!stablehlo.token"
    if shape.dtype not in ELEMENT_NAMES or shape.dims is None:
        raise Unsupported(f"StableHLO has no type for {shape}")
    sizes = "".join(f"{size}x" for size in shape.dims)
    bounds = f", #stablehlo.bounds<{', '.join(map(str, shape.bounds))}>" if set(shape.bounds) - {None} else ""
    return f"tensor<{sizes}{ELEMENT_NAMES[shape.dtype]}{bounds}>".replace("None", "?")


@functools.lru_cache(maxsize=4096)
def read_location(text: str) -> Location:
    """MLIR prints one as `loc("the op's name"(callsite("f"("a.py":5:2) at "g"("a.py":9:4))))`."""
    if place := _PLACE_IN_TEXT.fullmatch(text):
        return location_in((StackFrame("<stablehlo>", int(place[1]), int(place[2])),))
    name = _NAME.match(text)
    op_name = name and (name[2] if name[1] is None or name[1].endswith(":") else name[1])
    first = _FRAME.search(text)
    return location_in(_frames(text[first.start() :]) if first else (), op_name=_unescape(op_name or ""))


@functools.lru_cache(maxsize=4096)
def _frames(text: str) -> tuple[StackFrame, ...]:
    """JAX puts the stack at which it cached an op before the present one. Their outer frames are then the same.

    JAX 0.12 does so with a loop's body too. That stack leads to the next one's first frame, and is kept up to there.
    Outer frames also match where a library nests its traces, as Diffrax does. A stack that only there reaches the
    user's code is a real one.
    """
    start = 0
    inner: list[StackFrame] = []
    for end in _END_OF_STACK.finditer(text):
        if end[1] in text[end.end() :]:
            earlier = _frames_in(text[start : end.end()])
            start = end.end()
            following_end = _END_OF_STACK.search(text, start)
            following = _frames_in(text[start : following_end.end() if following_end else None])
            if following and following[0] in earlier:
                inner += earlier[: earlier.index(following[0])]
            elif any(map(is_users, earlier)) and not any(map(is_users, following)):
                inner += earlier
    return traced_frames([*inner, *_frames_in(text[start:])])


def _frames_in(text: str) -> list[StackFrame]:
    return [_frame(*match.groups("")) for match in _FRAME.finditer(text)]


@functools.lru_cache(maxsize=4096)
def _frame(function: str, file: str, line: str, column: str) -> StackFrame:
    return StackFrame("<stablehlo>" if file == "-" else _unescape(file), int(line), int(column), _unescape(function))


def _unescape(text: str) -> str:
    if "\\" not in text:
        return text
    raw = re.sub(rb"\\(\\|\w\w)", lambda m: m[1] if len(m[1]) == 1 else bytes([int(m[1], 16)]), text.encode())
    return raw.decode(errors="replace")
