"""Cuts a module into the segments that we run, and what is left to XLA: collectives and other libraries' kernels.

Each segment becomes a function of its own. Within a block, every op goes in the earliest phase that its operands allow,
so that the segments are few and large. Even phases are ours:

    a = x * 2        phase 0
    b = psum(a)      phase 1        a, c = segment_0(x)
    c = sin(x)       phase 0        b = psum(a)
    d = b + c        phase 2        d = segment_1(b, c)

A loop, a branch or a call that holds an op of XLA's stays with XLA, and its blocks are cut in turn.
"""

from __future__ import annotations

import collections
import io
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ..bridge.mlir_api import ir

MARK = "minormajor:"  # starts the name of a function that `minormajor.jax.jit` made

_PER_DEVICE = "sdy.manual_computation"
_HOLDS_BLOCKS = ("stablehlo.while", "stablehlo.case", "stablehlo.if", _PER_DEVICE)
_CONSTANTS = ("stablehlo.constant", "sdy.constant")
_ALWAYS_XLAS = re.compile(r"mhlo\..*|stablehlo\.(send|recv|infeed|outfeed|async_\w+)")
_COMPUTES_NOTHING = re.compile(
    r"(sdy|func)\..*|stablehlo\.(constant|iota|reshape|broadcast_in_dim|transpose|concatenate|(dynamic_)?slice|while|case)"
)
_BETWEEN_DEVICES = re.compile(r"sdy\.manual_computation|stablehlo\.(all_\w+|collective_\w+|reduce_scatter|\w+_id)")
_AXIS_SIZE = re.compile(r'("(?:[^"\\]|\\.)*")=(\d+)')


def bytecode_of(module: Any) -> bytes:
    module.operation.write_bytecode(file := io.BytesIO())
    return file.getvalue()


def copy_of(module: Any) -> Any:
    return ir.Module.parse(bytecode_of(module), module.context)


def ops_of(block: Any) -> list[Any]:
    return [op.operation for op in block.operations]


def entry_block(function: Any) -> Any:
    return function.regions[0].blocks[0]


def functions_of(module: Any) -> dict[str, Any]:
    return {op.attributes["sym_name"].value: op for op in ops_of(module.body) if op.name == "func.func"}


def marks_of(function: Any, name: str) -> list[dict[str, Any]]:
    """The attributes of each parameter, or of each result."""
    listed = function.attributes[name] if name in function.attributes else ()  # noqa: SIM401 (it has no `get`)
    return [{entry.name: entry.attr for entry in marks} for marks in listed]


def _blocks(op: Any) -> list[Any]:
    return [block for region in op.regions for block in region.blocks]


def nested(op: Any) -> Iterator[Any]:
    """The op, and all that its regions hold."""
    waiting = [op]
    while waiting:
        yield (op := waiting.pop())
        waiting += [inner for block in _blocks(op) for inner in ops_of(block)]


def is_marked_call(op: Any) -> bool:
    return op.name == "func.call" and op.attributes["callee"].value.startswith(MARK)


def _free_values(ops: Sequence[Any]) -> dict[Any, None]:
    """What these ops use and do not define."""
    inside = [inner for op in ops for inner in nested(op)]
    defined = {value for op in inside for value in op.results}
    defined |= {value for op in inside for block in _blocks(op) for value in block.arguments}
    return dict.fromkeys(value for op in inside for value in op.operands if value not in defined)


def _constant_behind(value: Any) -> Any:
    owner = value.owner
    return owner.operation if not isinstance(owner, ir.Block) and owner.operation.name in _CONSTANTS else None


class Cutter:
    """It edits the module. `serves` tells whether we have an op for a custom call."""

    def __init__(self, module: Any, devices: int, serves: Callable[[Any], bool]) -> None:
        self.calls: list[Any] = []  # one for each segment
        self.left_to_xla: dict[str, None] = {}  # the names of the ops
        self.has_shared_work = False  # whether any arithmetic is still to be partitioned
        self._module = module
        self._devices = devices
        self._serves = serves
        self._functions = functions_of(module)
        self._visited: set[str] = set()
        self._foreign: dict[Any, bool] = {}
        self._effectful: dict[Any, bool] = {}
        meshes = (str(op.attributes["mesh"]) for op in ops_of(module.body) if op.name == "sdy.mesh")
        self._axis_sizes = {name: int(size) for mesh in meshes for name, size in _AXIS_SIZE.findall(mesh)}

    def cut(self, wants_all: bool) -> None:
        """Or else only what lies in marked functions."""
        self._visit(entry_block(self._functions["main"]), wants_all, self._devices)

    def _visit(self, block: Any, is_wanted: bool, devices: int) -> None:
        """XLA has yet to partition the block among this many devices."""
        ops = ops_of(block)[:-1]
        if is_wanted and devices == 1:
            ops = self._cut_block(block, ops)
        elif is_wanted:
            self.has_shared_work |= any(not _COMPUTES_NOTHING.fullmatch(op.name) for op in ops)
        for op in ops:
            if op.name == "func.call" and (name := op.attributes["callee"].value) not in self._visited:
                self._visited.add(name)
                self._visit(entry_block(self._functions[name]), is_wanted or is_marked_call(op), devices)
            for inner in _blocks(op) if op.name in _HOLDS_BLOCKS else ():
                self._visit(inner, is_wanted, max(1, devices // self._manual_devices(op)))

    def _manual_devices(self, op: Any) -> int:
        axes = str(op.attributes["manual_axes"]) if op.name == _PER_DEVICE else ""
        return math.prod(size for name, size in self._axis_sizes.items() if name in axes)

    def _holds(self, op: Any, test: Callable[[Any], bool], known: dict[Any, bool]) -> bool:
        """Whether the op passes the test, or any that it holds or calls."""
        if op not in known:
            inner = [inner for block in _blocks(op) for inner in ops_of(block)]
            if op.name == "func.call":
                inner.append(self._functions[op.attributes["callee"].value])
            known[op] = test(op) or any([self._holds(other, test, known) for other in inner])
        return known[op]

    def _is_xlas(self, op: Any) -> bool:
        name = op.name
        if name == "stablehlo.custom_call":
            name = op.attributes["call_target_name"].value
            is_xlas = not self._serves(op)
        else:
            is_xlas = bool(_ALWAYS_XLAS.fullmatch(name) or (self._devices > 1 and _BETWEEN_DEVICES.fullmatch(name)))
        if is_xlas:
            self.left_to_xla[name.removeprefix("stablehlo.")] = None
        return is_xlas

    def has_effects(self, op: Any) -> bool:
        def test(op: Any) -> bool:
            return "has_side_effect" in op.attributes and op.attributes["has_side_effect"].value

        return self._holds(op, test, self._effectful)

    def _cut_block(self, block: Any, ops: Sequence[Any]) -> list[Any]:
        """Gives the ops that are left to XLA."""
        phase_of: dict[Any, int] = {}  # by value
        phases: dict[int, list[Any]] = collections.defaultdict(list)
        last_effect = 0
        for op in ops:
            if op.name in _CONSTANTS:  # it stays at the top, and each segment gets a copy
                continue
            has_effects = self.has_effects(op)
            phase = max([last_effect if has_effects else 0, *(phase_of.get(x, 0) for x in _free_values([op]))])
            phase += (phase + self._holds(op, self._is_xlas, self._foreign)) % 2
            phase_of |= dict.fromkeys(op.results, phase)
            phases[phase].append(op)
            last_effect = phase if has_effects else last_effect
        end = ops_of(block)[-1]
        for phase in sorted(phases):
            for op in phases[phase]:
                op.move_before(end)
        for phase in sorted(phases):
            if phase % 2 == 0:
                self._outline(phases[phase])
        return [op for phase in phases if phase % 2 for op in phases[phase]]

    def _outline(self, ops: Sequence[Any]) -> None:
        """Move consecutive ops to a new function, and call that in their place."""
        inside = {inner for op in ops for inner in nested(op)}
        outputs = [x for op in ops for x in op.results if any(use.owner.operation not in inside for use in x.uses)]
        free = _free_values(ops)
        inputs = [x for x in free if _constant_behind(x) is None]
        types = [x.type for x in inputs], [x.type for x in outputs]
        name = f"minormajor.segment.{len(self.calls)}"
        attributes = {"sym_name": ir.StringAttr.get(name), "sym_visibility": ir.StringAttr.get("private")}
        attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(*types))
        with ops[0].location:
            with ir.InsertionPoint(self._module.body):
                function = ir.Operation.create("func.func", attributes=attributes, regions=1)
            body = function.regions[0].blocks.append(*types[0])
            callee = {"callee": ir.FlatSymbolRefAttr.get(name)}
            call = ir.Operation.create("func.call", types[1], inputs, callee, ip=ir.InsertionPoint(ops[0]))
            for old, new in zip(outputs, call.results):
                for use in [use for use in old.uses if use.owner.operation not in inside]:
                    use.owner.operands[use.operand_number] = new
            with ir.InsertionPoint(body):
                renamed = {x: constant.clone().results[0] for x in free if (constant := _constant_behind(x))}
                end = ir.Operation.create("func.return", operands=outputs)
        renamed |= zip(inputs, body.arguments)
        for op in ops:
            op.move_before(end)
        for op in inside:
            for slot, operand in enumerate(op.operands):
                op.operands[slot] = renamed.get(operand, operand)
        self._functions[name] = function.operation
        self.calls.append(call.operation)
