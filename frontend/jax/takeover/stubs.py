"""What XLA is given in place of a program or a segment: one custom call of our handler."""

from __future__ import annotations

import ctypes
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ....ir.types import dtypes
from ....ir.types.layout import row_major
from ....ir.types.shape import TOKEN, Shape
from ....runtime.xla.callables import the_handler
from ..bridge.mlir_api import ir, shape_of_type, stablehlo
from ..bridge.spelling import write_type
from .segments import entry_block, marks_of
from .stored import Built, Donations

TARGET = "minormajor"

_TYPED_FFI = 4  # StableHLO's `api_version` for it
_ALIAS = "tf.aliasing_output"
_NO_CONCERN_OF_XLAS = {_ALIAS, "jax.result_info", "jax.arg_info", "jax.const", "jax.token", "sdy.sharding"}
# XLA's passes take time in the cube of one call's aliased operands: a second for 800.
_MOST_ALIASED_UNDER_PASSES = 256
# Work that takes about as long as XLA needs to hand a call to its own thread, and ten times as long.
_LONG_IF_DONATED = 1 << 15
_LONG_FROM = 1 << 20
_PACKED_FROM = 1 << 10  # elements
_BALLAST = 64  # elements of an FFT that XLA prices at over 1,000 flops


class Manner(NamedTuple):
    """How a program is called."""

    donations: Donations
    is_asynchronous: bool

    @staticmethod
    def of(built: Built) -> Manner:
        """A signal that comes during a synchronous call is handled before the caller can assign the results.

        That would lose a donated state, and it would keep Ctrl-C waiting for a long call.
        """
        work = built.artifact.manifest.work
        is_long = work is None or work >= (_LONG_IF_DONATED if built.donations else _LONG_FROM)
        return Manner(built.donations, is_long and not built.calls_back)  # as in JAX, which calls back at once


@functools.cache
def register_handler() -> None:
    handler = the_handler()

    def capsule(address: int) -> Any:
        return jax.ffi.pycapsule(ctypes.c_void_p(address))

    jax.ffi.register_ffi_type(TARGET, {"type_id": capsule(handler.type_id), "type_info": capsule(handler.type_info)})
    stages = dict.fromkeys(("instantiate", "execute"), capsule(handler.address))
    jax.ffi.register_ffi_target(TARGET, stages, platform="cpu")


def in_transit(shape: Shape) -> Shape:
    """How an array passes to and from XLA, which packs elements of under a byte where we give each its own."""
    dtype = dtypes.working_type(shape.dtype) if dtypes.BITS[shape.dtype] < 8 else shape.dtype
    return shape.with_dtype(dtype).with_layout(row_major(shape.rank))


def stays_packed(shape: Shape) -> bool:
    """Whether we read an operand's bytes as XLA has them, so that a product can widen its weights as it loads them."""
    has_pairs = dtypes.BITS[shape.dtype] == 4 and shape.size >= _PACKED_FROM and shape.dims[-1] % 2 == 0
    return has_pairs and _is_packed_by_xla(shape.dtype)


@functools.cache
def _is_packed_by_xla(dtype: dtypes.DType) -> bool:
    """With the first of each pair in the low bits. JAX does not say, so we look."""
    with jax.ensure_compile_time_eval():
        pair = jax.device_put(np.array([1, 2], np.uint8).view(dtype), jax.local_devices(backend="cpu")[0])
    return ctypes.string_at(pair.block_until_ready().unsafe_buffer_pointer(), 1) == b"\x21"


def _is_token(kind: Any) -> bool:
    return not isinstance(kind, ir.RankedTensorType)


def _transit_type(kind: Any) -> Any:
    shape = shape_of_type(kind)
    return kind if shape == TOKEN or dtypes.BITS[shape.dtype] >= 8 else ir.Type.parse(write_type(in_transit(shape)))


def _converted(value: Any, kind: Any) -> Any:
    return value if value.type == kind else stablehlo.convert(kind, value)


def _as_operand(x: Any) -> Any:
    return x if _is_token(x.type) or stays_packed(shape_of_type(x.type)) else _converted(x, _transit_type(x.type))


def _layouts(kinds: Sequence[Any]) -> Any:
    orders = (np.arange(0 if _is_token(kind) else kind.rank)[::-1].copy() for kind in kinds)
    return ir.ArrayAttr.get([ir.DenseIntElementsAttr.get(order, type=ir.IndexType.get()) for order in orders])


def _ballast() -> Any:
    """XLA runs a program on the caller's thread if it counts few flops, and it counts none for a custom call."""
    zeros = stablehlo.constant(ir.Attribute.parse(f"dense<0.0> : tensor<{_BALLAST}xf32>"))
    return stablehlo.fft(zeros, stablehlo.FftTypeAttr.get("RFFT"), [_BALLAST])


def call(handle: int, operands: Sequence[Any], kinds: Sequence[Any], manner: Manner, has_effects: bool) -> list[Any]:
    """Results of these types. The arrays go first among operands and results, and the handler looks no further."""
    inputs = [_as_operand(x) for x in sorted(operands, key=lambda x: _is_token(x.type))]
    if manner.is_asynchronous:
        inputs.append(_ballast())
    order = sorted(range(len(kinds)), key=lambda at: _is_token(kinds[at]))
    outputs = [_transit_type(kinds[at]) for at in order]
    aliases = [
        stablehlo.OutputOperandAlias.get([result] if len(kinds) > 1 else [], operand, [])
        for operand, result in manner.donations.items()
    ]
    attributes = {
        "call_target_name": ir.StringAttr.get(TARGET),
        "api_version": ir.IntegerAttr.get(ir.IntegerType.get_signless(32), _TYPED_FFI),
        "backend_config": ir.DictAttr.get({"program": ir.IntegerAttr.get(ir.IntegerType.get_signless(64), handle)}),
        "has_side_effect": ir.BoolAttr.get(has_effects),
        "operand_layouts": _layouts([x.type for x in inputs]),
        "result_layouts": _layouts(outputs),
        "output_operand_aliases": ir.ArrayAttr.get(aliases),
    }
    results = dict(zip(order, ir.Operation.create("stablehlo.custom_call", outputs, inputs, attributes).results))
    return [_converted(results[at], kind) for at, kind in enumerate(kinds)]


class Stub:
    """A module that has the signature of `main`, and only calls our code.

    It is *plain* if XLA has nothing to do but that call: no layout to change, no type to pack, no empty array and no
    donated one to copy. Then it needs none of XLA's passes, and nothing in it names the program but the handle.
    """

    def __init__(self, module: Any, main: Any) -> None:
        self._module = module
        self._main = main
        self._type = kind = main.attributes["function_type"].value
        self._marks = marks_of(main, "arg_attrs") or [{}] * len(kind.inputs)
        arrays = [marks for marks, x in zip(self._marks, kind.inputs) if not _is_token(x)]
        counts = list(itertools.accumulate(not _is_token(x) for x in kind.results))
        self.donations = {at: counts[x[_ALIAS].value] - 1 for at, x in enumerate(arrays) if _ALIAS in x}
        with module.context, main.location:
            kinds = (x for x in {*kind.inputs, *kind.results} if not _is_token(x))
            packs = any(_transit_type(x) != x or 0 in x.shape for x in kinds)
        marks = (item for each in (*self._marks, *marks_of(main, "res_attrs")) for item in each.items())
        self._is_plain = not packs and all(key in _NO_CONCERN_OF_XLAS or str(x) == '"default"' for key, x in marks)

    def is_plain(self, donations: Donations) -> bool:
        return self._is_plain and donations == self.donations

    def can_alias(self, donations: Donations) -> bool:
        return self.is_plain(donations) or len(donations) <= _MOST_ALIASED_UNDER_PASSES

    def likely_manner(self) -> Manner | None:
        """Before the program is compiled: it is long if its arrays are large. None if a wrong guess would cost much."""
        if len(self.donations) > _MOST_ALIASED_UNDER_PASSES:
            return None
        elements = sum(math.prod(x.shape) for x in (*self._type.inputs, *self._type.results) if not _is_token(x))
        return Manner(self.donations, elements >= (_LONG_IF_DONATED if self.donations else _LONG_FROM))

    def outline(self, handle: int, manner: Manner, has_effects: bool) -> bytes:
        """All that decides a plain stub's text, which takes much longer to write."""
        return f"{self._type} {manner} {has_effects} program = {handle}".encode()

    def text(self, handle: int, manner: Manner, has_effects: bool) -> bytes:
        with self._module.context, ir.Location.unknown():
            stub = ir.Module.create()
            with ir.InsertionPoint(stub.body):
                attributes = self._plain_attributes() if self.is_plain(manner.donations) else self._copied(stub)
                main = ir.Operation.create("func.func", attributes=attributes, regions=1)
            main.regions[0].blocks.append(*self._type.inputs)
            with ir.InsertionPoint(block := entry_block(main)):
                results = call(handle, list(block.arguments), self._type.results, manner, has_effects)
                ir.Operation.create("func.return", operands=results)
        return stub.operation.get_asm(binary=True, assume_verified=True)

    def _plain_attributes(self) -> dict[str, Any]:
        aliases = [ir.DictAttr.get({_ALIAS: marks[_ALIAS]} if _ALIAS in marks else {}) for marks in self._marks]
        kept = {name: self._main.attributes[name] for name in ("sym_name", "function_type")}
        return kept | {"arg_attrs": ir.ArrayAttr.get(aliases)}

    def _copied(self, stub: Any) -> dict[str, Any]:
        """Gives the stub the module's attributes and meshes, and gives those of `main`."""
        for name in self._module.operation.attributes:
            stub.operation.attributes[name] = self._module.operation.attributes[name]
        for op in self._module.body.operations:
            if op.operation.name != "func.func":
                op.operation.clone()
        return {name: self._main.attributes[name] for name in self._main.attributes}
