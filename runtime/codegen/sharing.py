"""Fusions that differ only in their constants share a task, as the rounds of an unrolled Python loop do.

`[x[:, i] * i for i in range(2000)]` would be 2,000 tasks. So a slice's start becomes an offset on its input's pointer.
And once two tasks differ in nothing but constants, those that differ become inputs of a third, which serves the rest.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

from ...ir import ops
from ...ir.core.graph import Instruction
from ...ir.program.cse_keys import cse_key
from ...ir.types.shape import strides_of
from ...ir.values.literal import values_of
from ..loops.fusions import FusionJob
from .launcher import Launcher, Pointer, Pointers

_OWN_TASKS = 2  # variants that get their constants written into their code
_SPECIALIZED = (ops.power, ops.divide, ops.remainder)  # their code depends on a constant second operand


def key_of(job: FusionJob, without_constants: bool = False) -> Hashable:
    """Equal for jobs that the same task can run."""
    numbers = {x: number for number, x in enumerate([*job.inputs, *job.members])}
    members = (
        (
            x.shape if without_constants and x.op is ops.constant else cse_key(x),
            job.tiling.axes.get(x),
            tuple(size and numbers[size] for size in job.extents.get(x, ())),
            *map(numbers.get, x.operands),
        )
        for x in job.members
    )
    in_place = job.in_place if len(job.outputs) > 1 else ()  # a lone output is written last anyway
    inputs = (x.shape for x in job.inputs)
    outputs = ((numbers[x], *(size and numbers[size] for size in job.extents.get(x, ()))) for x in job.outputs)
    strides = (
        ((x,) if isinstance(x, int) else numbers[x], *(y and numbers[y] for y in axes))
        for x, axes in job.strides.items()
    )
    return *strides, *inputs, job.tiling.sizes, *members, *outputs, *job.shapes, in_place


def shared_form(launcher: Launcher, job: FusionJob, operands: Pointers) -> tuple[FusionJob, list[Pointer]]:
    """The job as it is best compiled, and the pointers to its inputs."""
    pointers = dict(zip(job.inputs, operands))
    slices = {}
    for x in job.members:
        source = x.operands[0] if x.op is ops.slice_ else None
        if source in pointers and len(source.uses) == 1 and any(x.attrs["starts"]) and not job.strides:
            start = sum(index * stride for index, stride in zip(x.attrs["starts"], strides_of(source.shape)))
            pointers[source] = pointers[source].offset(start * source.shape.dtype.itemsize)
            limits = tuple(limit - index for limit, index in zip(x.attrs["limits"], x.attrs["starts"]))
            slices[x] = {**x.attrs, "starts": (0,) * len(limits), "limits": limits}
    if slices:
        job = _rebuilt(job, slices)
    operands = list(pointers.values())

    constants = [x for x in job.members if x.op is ops.constant]
    values = tuple(map(cse_key, constants))
    seen: list[Hashable] = launcher.once(("variants", key_of(job, without_constants=True)), list)
    if values not in seen and len(seen) < _OWN_TASKS:
        seen.append(values)
    if values in seen:
        return job, operands
    specialized = _specialized_constants(job.members)
    varying = [x for x, *variants in zip(constants, values, *seen) if len(set(variants)) > 1 and x not in specialized]
    tables = [launcher.constant("constant", values_of(x.attrs["value"]).tobytes()) for x in varying]
    members = [x for x in job.members if x not in varying]
    return job._replace(members=members, inputs=[*job.inputs, *varying]), [*operands, *tables]


def _specialized_constants(members: Sequence[Instruction]) -> set[Instruction]:
    """A float's divisor is no such constant: it is divided by whatever it is."""
    found = set()
    for x in members:
        if x.op in _SPECIALIZED and (x.op is ops.power or x.shape.dtype.kind in "iu"):
            second = x.operands[1]
            found.add(second.operands[0] if second.op is ops.broadcast else second)
    return found


def _rebuilt(job: FusionJob, new_attrs: Mapping[Instruction, Mapping[str, object]]) -> FusionJob:
    """A copy of the job, since its members belong to the plan."""
    read = [operand for x in job.members for operand in x.operands]
    outside = {*job.inputs, *read}.difference(job.members)  # what an update is applied to is another task's work
    twins = {x: Instruction(ops.parameter, (), {}, x.shape) for x in outside}
    for x in job.members:
        twins[x] = Instruction(x.op, [twins[operand] for operand in x.operands], new_attrs.get(x, x.attrs), x.shape)
    axes = {twins[x]: axes for x, axes in job.tiling.axes.items() if x in twins}
    return job._replace(
        members=[twins[x] for x in job.members],
        inputs=[twins[x] for x in job.inputs],
        outputs=[twins[x] for x in job.outputs],
        extents={twins[x]: tuple(y and twins[y] for y in axes) for x, axes in job.extents.items() if x in twins},
        tiling=job.tiling._replace(axes=axes),
    )
