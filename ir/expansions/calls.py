"""XLA's own calls: Triton's, asynchronous pairs, `scan`, and the padding of an array to its bounds."""

from __future__ import annotations

from .. import ops
from ..program import control_flow
from ..program.trace import Value, type_of, unpack
from ..support.errors import require
from ..syntax.attributes import read_int, read_ints
from ..types.dtypes import S32
from ..types.tuples import pack
from .building import full, reshaped
from .meanings import Written, meaning


@meaning("__triton")
def _call(written: Written, *operands: Value) -> Value:
    require(len(written.callees) == 1, "it needs one computation to call")
    (callee,) = written.callees
    ops.call.infer(tuple(map(type_of, operands)), {"to_apply": callee})
    return control_flow.inline(callee, operands)


@meaning("async-start", "call-start", "fusion-start")
def _start(written: Written, *operands: Value) -> Value:
    """The work is done at once. A start gives its operands, its result, and then whatever the device keeps for it."""
    context = (full(0, shape.dtype, shape.dims) for shape in written.shape.elements[2:])
    return operands, _call(written, *operands), *context


@meaning("async-update", "call-update", "fusion-update")
def _update(written: Written, started: Value) -> Value:
    return started


@meaning("async-done", "call-done", "fusion-done")
def _done(written: Written, started: Value) -> Value:
    return ops.get_tuple_element(started, index=1)


@meaning("PadToStatic")
def _padded(written: Written, x: Value) -> Value:
    """The array at its bounds, and then each of its true sizes."""
    none = (0,) * x.ndim
    spare = tuple(bound - size for bound, size in zip(written.results[0].dims, x.shape))
    return ops.pad(x, full(0, x.dtype), low=none, high=spare, interior=none), *(full(size, S32) for size in x.shape)


@meaning("scan")
def _scan(written: Written, *operands: Value) -> Value:
    """The computation takes one slice of each input and the carries, and gives one of each output and the carries."""
    (axis,) = read_ints(written.texts["dimensions"])
    count = len(operands) - read_int(written.texts["num_carries"])
    inputs, initial = operands[:count], operands[count:]
    (length,) = {x.shape[axis] for x in inputs}
    outputs = [full(0, shape.dtype, shape.dims) for shape in written.results[: len(written.results) - len(initial)]]
    require(all(y.shape[axis] == length for y in outputs), "its outputs must be as long as its inputs")

    def step(trip: Value, *state: Value) -> list[Value]:
        at = ops.subtract(full(length - 1, S32), trip) if written.texts.get("is_reverse") == "true" else trip
        slices = [_slice_at(x, axis, at) for x in inputs]
        results = unpack(_call(written, *slices, *state[len(outputs) :]))
        updated = [_with_slice_at(y, axis, at, part) for y, part in zip(state, results[: len(outputs)])]
        return [ops.add(trip, full(1, S32)), *updated, *results[len(outputs) :]]

    def goes_on(trip: Value, *_: Value) -> Value:
        return ops.compare(trip, full(length, S32), direction="LT")

    state = [full(0, S32), *outputs, *initial]
    results = (control_flow.while_loop(goes_on, step, state) if length else state)[1:]
    return tuple(results) if written.shape.is_tuple else pack(results)


def _starts(x: Value, axis: int, at: Value) -> list[Value]:
    return [at if other == axis else full(0, S32) for other in range(x.ndim)]


def _slice_at(x: Value, axis: int, at: Value) -> Value:
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    part = ops.dynamic_slice(x, *_starts(x, axis, at), dynamic_slice_sizes=(*before, 1, *after))
    return reshaped(part, *before, *after)


def _with_slice_at(x: Value, axis: int, at: Value, part: Value) -> Value:
    return ops.dynamic_update_slice(x, reshaped(part, *x.shape[:axis], 1, *x.shape[axis + 1 :]), *_starts(x, axis, at))
