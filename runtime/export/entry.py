"""The four functions that a library offers. The first checks a call, fills in a frame (see `abi`), and runs `main`."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...ir.plan.steps import Plan
from ...ir.types.dtypes import KIND
from ...ir.types.sizes import SizeVariable
from ...ir.values.memory import ALIGNMENT, aligned_size
from ..library.plumbing import ENTROPY, ENTROPY_BYTES
from ..llvm import abi
from ..llvm.cpu import has_features, swap_float_mode
from ..llvm.primitives import copy
from ..llvm.writer import Function, Unit, Value
from ..native.artifact import Manifest
from ..native.slots import host_steps_of
from .interface import WORKSPACE, Interface, Status
from .sizes import SizeValues
from .threads import let_go, team_of, try_to_hold, write_set_threads

_MOST_ON_STACK = 1 << 12  # bytes of a workspace that is not worth a call of `malloc`
_STATUS_AT = -abi.WORD  # from the frame: where a check that fails leaves its status


class Variants(NamedTuple):
    """A program that has work for several threads is compiled a second time, for one."""

    serial: Manifest
    threaded: Manifest | None


def variant_prefix(threads: int) -> str:
    """What starts a variant's symbols, after the library's name."""
    return f"threads{threads}"


class _WorkspaceLayout(NamedTuple):
    """It holds the arena, the shared scratch, the scratch of a call that has one thread, and the padded arrays."""

    shared_offset: int
    scratch_offset: int
    padded_offsets: Mapping[int, int]  # by slot
    nbytes: int  # with room to align its start

    @staticmethod
    def of(variants: Variants, interface: Interface) -> _WorkspaceLayout:
        serial = variants.serial
        shared = aligned_size(serial.arena_bytes)
        scratch = shared + aligned_size(max(manifest.shared_bytes for manifest in variants if manifest))
        end = scratch + serial.total_scratch_bytes
        padded = {}
        for array in (array for array in interface.arrays if array.dims):
            padded[array.slot] = aligned_size(end)
            end = aligned_size(end) + array.shape.nbytes
        return _WorkspaceLayout(shared, scratch, padded, end + ALIGNMENT)


def constant_symbol(number: int) -> str:
    return f"constant.{number}"


def define_entries(unit: Unit, interface: Interface, plan: Plan, variants: Variants) -> None:
    name = interface.name
    workspace = _WorkspaceLayout.of(variants, interface)
    f = _public_function(unit, f"{name}_workspace_bytes", {}, "i64")
    f.ret(f.value("i64", workspace.nbytes))
    _write_error(_public_function(unit, f"{name}_error", {"status": "i32"}, "ptr"), interface.messages)
    f = _public_function(unit, f"{name}_set_threads", {"count": "i32"})
    if variants.threaded:
        write_set_threads(f, variants.threaded)
    f.ret()
    parameters = {f"size{number}": "i64" for number in range(len(interface.sizes.given))}
    parameters |= {f"array{array.slot}": "ptr" for array in interface.arrays}
    parameters |= {f"told{number}": "ptr" for number in range(len(interface.result_sizes))} | {WORKSPACE: "ptr"}
    _write_call(_public_function(unit, name, parameters, "i32"), interface, plan, variants, workspace)


def _public_function(unit: Unit, name: str, parameters: dict[str, str], result: str = "void") -> Function:
    f = Function(unit, "public", parameters, result, flags="")
    f.name = abi.PUBLIC + name
    return f


def _write_error(f: Function, messages: Sequence[str]) -> None:
    texts = [message.encode(errors="backslashreplace") + b"\0" for message in (*messages, "an unknown status")]
    starts = _words(f, "message.starts", [0, *itertools.accumulate(map(len, texts))])
    number = f.intrinsic("umin", f.parameters[0].resize("i64"), len(messages))
    f.ret(f.table("messages", b"".join(texts)).offset(_word(starts, number)))


def _write_call(f: Function, interface: Interface, plan: Plan, variants: Variants, workspace: _WorkspaceLayout) -> None:
    *parameters, given = f.parameters
    remaining = iter(parameters)
    sizes = SizeValues(f, interface.sizes, {size.name: next(remaining) for size in interface.sizes.given})
    by_slot = {array.slot: next(remaining) for array in interface.arrays}
    told = list(zip(interface.result_sizes.values(), remaining))
    _fail_if(~has_features(f, variants.serial.machine.features), Status.WRONG_CPU)
    if interface.sizes.given:
        _fail_if(sizes.read(), interface.bad_size)
    for guard in interface.sizes.guards:
        _fail_if(sizes.of(guard) < 0, interface.bad_size)
    for _, pointer in told:
        _fail_if(pointer.equals(0), Status.NULL_ARRAY)
    leaves = len(plan.arguments) + len(plan.results)
    frame = f.alloca(abi.WORD * (1 + abi.SLOTS + leaves + len(plan.constants))).offset(-_STATUS_AT)
    token = f.alloca(1)
    slots = [by_slot.get(slot, token) for slot in range(leaves)]
    slots += [f.external(constant_symbol(number)) for number in range(len(plan.constants))]
    _fill(frame, dict(enumerate(slots, abi.SLOTS)))
    _check_arrays(frame.offset(abi.WORD * abi.SLOTS), interface, leaves, sizes)

    is_small = workspace.nbytes <= _MOST_ON_STACK
    with f.when(given.equals(0), [given]) as found:
        nbytes = f.value("i64", workspace.nbytes)
        found.carried = [f.alloca(workspace.nbytes) if is_small else f.call_c("malloc", "ptr", nbytes)]
    (memory,) = found.carried
    _fail_if(memory.equals(0), Status.NO_MEMORY)
    arena = memory.aligned(ALIGNMENT)
    fields = {
        abi.ARENA: arena,
        abi.SHARED: arena.offset(workspace.shared_offset),
        abi.SCRATCH: arena.offset(workspace.scratch_offset),
        abi.POLL: f.address_of(_define_poll(f.unit)),
        abi.HOST_STEP: f.address_of(_define_checks(f.unit, interface, plan)),
    }
    _fill(frame, dict.fromkeys(range(abi.SLOTS), f.value("i64", 0)) | fields)
    f.store(frame.offset(_STATUS_AT), f.value("i32", Status.OK))
    _take_over_donors(frame, interface, by_slot)
    padded = {slot: arena.offset(offset) for slot, offset in workspace.padded_offsets.items()}
    copies: dict[int, Value] = {}  # whether each array that varies goes through a padded one
    is_dense = f.value("i1", 1)
    for size in interface.sizes.passed:
        is_dense &= sizes.of(size) >= variants.serial.least_dense_size
    for array in (array for array in interface.arrays if array.dims):
        is_copied = copies[array.slot] = ~is_dense if array.slot in variants.serial.dense_slots else f.value("i1", 1)
        _fill(frame, {abi.SLOTS + array.slot: is_copied.select(padded[array.slot], by_slot[array.slot])})
        if array in interface.arguments:
            with f.when(is_copied):
                sizes.copy(array, by_slot[array.slot], padded[array.slot], is_result=False)
    computed = _pass_sizes(frame, interface, plan, sizes, is_dense)

    their_mode = swap_float_mode(f)
    _run(frame, variants)
    swap_float_mode(f, their_mode)
    for variable, cell in computed.items():
        sizes.variables[variable] = f.load(cell, "i32").resize("i64", signed=True)
        with f.when(f.load(frame.offset(_STATUS_AT), "i32").equals(0) & sizes.is_outside(variable)):
            f.store(frame.offset(_STATUS_AT), f.value("i32", interface.bad_size))
    with f.when(f.load(frame.offset(_STATUS_AT), "i32").equals(0)):
        for array in (array for array in interface.results if array.dims):
            with f.when(copies[array.slot]):
                sizes.copy(array, by_slot[array.slot], padded[array.slot], is_result=True)
        for size, pointer in told:
            f.store(pointer, sizes.of(size))
    if not is_small:
        with f.when(given.equals(0)):
            f.call_c("free", "void", memory)
    f.ret(f.load(frame.offset(_STATUS_AT), "i32"))


def _pass_sizes(
    frame: Value, interface: Interface, plan: Plan, sizes: SizeValues, is_dense: Value
) -> dict[SizeVariable, Value]:
    """Points a padded program at its last arguments. Gives where it leaves the sizes that it computes."""
    f = frame.function
    numbers = [*map(sizes.of, interface.sizes.passed), is_dense] if interface.sizes.dims else []
    given = [f.alloca(abi.WORD) for _ in numbers]
    for number, cell in zip(numbers, given):
        f.store(cell, number.resize("i32"))
    computed = {variable: f.alloca(abi.WORD) for variable in interface.sizes.computed}
    slots = dict(enumerate(given, len(plan.arguments) - len(given)))
    slots.update(enumerate(computed.values(), len(plan.arguments) + len(plan.results) - len(computed)))
    _fill(frame, {abi.SLOTS + slot: pointer for slot, pointer in slots.items()})
    return computed


def _fail_if(condition: Value, status: int) -> None:
    f = condition.function
    f.ret_if(condition, lambda: f.value("i32", status))


def _fill(frame: Value, fields: Mapping[int, Value]) -> None:
    for number, value in fields.items():
        frame.function.store(frame.offset(abi.WORD * number), value)


def _words(f: Function, hint: str, numbers: Sequence[int]) -> Value:
    return f.table(hint, np.array(numbers, "<i8").tobytes())


def _word(words: Value, number: Value) -> Value:
    return words.function.load(words.offset(number, "i64"), "i64")


def _check_arrays(slots: Value, interface: Interface, leaves: int, values: SizeValues) -> None:
    """The program takes it that no result overlaps another array, unless that is its donor."""
    f = slots.function
    arrays = {array.slot: array for array in interface.arrays}
    sizes = _words(f, "sizes", [arrays[slot].shape.nbytes if slot in arrays else 0 for slot in range(leaves)])
    if varying := [array for array in interface.arrays if array.dims]:
        known, sizes = sizes, f.alloca(abi.WORD * leaves)
        copy(known, sizes, abi.WORD * leaves)
        _fill(sizes, {array.slot: values.nbytes(array) for array in varying})
    donated = {array.slot: array.donor for array in interface.results if array.donor is not None}
    donors = _words(f, "donors", [donated.get(slot, -1) for slot in range(leaves)])
    first_result = min((array.slot for array in interface.results), default=leaves)
    with f.loop(0, leaves, name="slot") as slot, f.when((size := _word(sizes, slot.index)) > 0):
        start = _word(slots, slot.index)
        _fail_if(start.equals(0), Status.NULL_ARRAY)
        donor = _word(donors, slot.index)
        with f.when(slot.index >= first_result), f.loop(0, slot.index, name="other") as other:
            other_start = _word(slots, other.index)
            other_size = _word(sizes, other.index)
            with f.when((start < other_start + other_size) & (other_start < start + size), rarely=True):
                is_in_place = other.index.equals(donor) & start.equals(other_start)
                _fail_if((other_size > 0) & ~is_in_place, Status.OVERLAP)


def _take_over_donors(frame: Value, interface: Interface, pointers: Mapping[int, Value]) -> None:
    """The program finds a donated argument in its result's memory. A caller who keeps them apart keeps the argument."""
    f = frame.function
    for result in interface.results:
        if result.donor is not None and result.shape.nbytes:
            source, target = pointers[result.donor], pointers[result.slot]
            with f.when(source.compare("ne", target)):
                copy(source, target, result.shape.nbytes)
            _fill(frame, {abi.SLOTS + result.donor: target})


def _run(frame: Value, variants: Variants) -> None:
    f = frame.function

    def run_variant(manifest: Manifest) -> None:
        variant = variant_prefix(manifest.machine.threads)
        if ENTROPY in manifest.needs:  # anew for each call, so that the child of a fork draws its own
            f.call_c("getentropy", "i32", f.external(f"{variant}.{ENTROPY}"), f.value("i64", ENTROPY_BYTES))
        f.call(f"{variant}.{abi.ENTRY}", "i32", frame)

    if variants.threaded is None:
        return run_variant(variants.serial)
    team = team_of(f)
    with f.when(try_to_hold(team), [f.value("i1", 0)]) as held:
        held.carried = [has_workers := team["size"] > 1]
        with f.when(has_workers):
            stride = f.value("i64", aligned_size(variants.threaded.scratch_bytes))
            _fill(frame, {abi.SCRATCH: team["scratch"], abi.STRIDE: stride})
            _fill(frame, {abi.PARALLEL: f.address_of("parallel"), abi.POOL: team["pool"]})
            run_variant(variants.threaded)
        let_go(team)
    with f.when(~held.carried[0]):
        run_variant(variants.serial)


def _define_poll(unit: Unit) -> str:
    """Nothing interrupts a call."""
    f = Function(unit, "poll", {"frame": "ptr"}, "i32")
    f.ret(f.value("i32", 0))
    return f.name


def _define_checks(unit: Unit, interface: Interface, plan: Plan) -> str:
    """What stands in for the host steps. The program comes here only when a check has failed."""
    f = Function(unit, "fail", {"frame": "ptr", "step": "i64"}, "i32")
    frame, number = f.parameters
    for step, host_step in host_steps_of(plan, interface.checks).items():
        statuses = interface.checks[step]
        with f.when(number.equals(step)):
            choice = f.value("i64", 0)
            if len(statuses) > 1:
                slot, offset, shape, _ = host_step.reads[-1]
                base = f.load(frame.offset(abi.WORD * (abi.ARENA if slot is None else abi.SLOTS + slot)), "ptr")
                index = f.load(base.offset(offset), f"i{8 * shape.dtype.itemsize}")
                index = index.resize("i64", signed=KIND[shape.dtype] == "i")
                choice = f.intrinsic("umin", (index < 0).select(index + len(statuses), index), len(statuses) - 1)
            f.store(frame.offset(_STATUS_AT), _word(_words(f, "statuses", statuses), choice).resize("i32"))
    f.ret(f.value("i32", 1))
    return f.name
