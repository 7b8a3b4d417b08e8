"""A fusion, a lone op or a copy as the tasks that run it."""

from __future__ import annotations

from collections.abc import Sequence

from ...ir import ops
from ...ir.core.graph import Instruction
from ...ir.core.traits import Trait
from ...ir.plan.steps import RunTimeExtent, Step
from ...ir.plan.tiling import FusionBody, Tiling, is_view, space_of
from ...ir.types.dtypes import KIND, S64, U8, U64
from ...ir.types.shape import Shape, array_shape, physical_order, strides_of
from ..loops import support
from ..loops.fusions import FusionJob, LoweredFusion, lower_fusion
from .dense import VaryingAxis
from .launcher import Launcher, Pointer, Pointers
from .sharing import key_of, shared_form

_UNTILED = Tiling((), {})
_THREADED_COPY = 1 << 18  # bytes: about what one core's second-level cache holds of a source and a target


Extents = dict[Instruction, Sequence[RunTimeExtent | None]]


def job_of(step: Step) -> tuple[FusionJob, Extents]:
    x = step.instruction
    # Loops know an input by its shape alone, whatever made it.
    alone = Instruction(x.op, [_placeholder(operand.shape) for operand in x.operands], x.attrs, x.shape)
    members, inputs, outputs, tiling = FusionBody.of(alone, step.tiling)
    in_place = frozenset(number for number, buffer in enumerate(step.writes) if buffer in step.reads)
    extents = {member: step.extents.get(member if step.tiling else x, ()) for member in members if step.extents}
    return FusionJob(members, list(inputs), outputs, x.shape.leaves(), tiling, in_place), extents


def emit(launcher: Launcher, step: Step, operands: Pointers, results: Pointers) -> None:
    job, extents = job_of(step)
    members, inputs, last = job.members, job.inputs, job.outputs[-1]
    if launcher.dense.axes:
        job, operands = _with_strides(launcher, step, job, operands)
    if last.has(Trait.UPDATES):
        base = last.operands[0]
        if base not in inputs or step.reads[job.inputs.index(base)] is not step.writes[0]:
            filling = job._replace(members=_needed(members, [base]), outputs=[base])
            of_base = {base: extents[last][last.update.shape.rank :]} if extents and base in inputs else {}
            _run(launcher, "fill", *_with_extents(launcher, extents | of_base, filling, operands), results)
        job = job._replace(members=[*_needed(members, last.operands[1:]), last])
    _run(launcher, last.op.name, *_with_extents(launcher, extents, job, operands), results)


def _with_strides(launcher: Launcher, step: Step, job: FusionJob, operands: Pointers) -> tuple[FusionJob, Pointers]:
    """Each stride that only the run knows becomes one more input."""
    inputs: dict[tuple[int, tuple[VaryingAxis, ...]], Instruction] = {}
    strides = {}
    shapes = [*(x.shape for x in job.inputs), *job.shapes]
    for key, buffer, shape in zip([*job.inputs, *range(len(job.outputs))], [*step.reads, *step.writes], shapes):
        own = []
        for size, stride in zip(shape.dims, strides_of(shape)):
            inside = tuple(x for x in launcher.dense.axes.get(buffer, ()) if x.span <= stride * shape.dtype.itemsize)
            own.append(
                inputs.setdefault((stride, inside), _placeholder(array_shape(S64))) if inside and size > 1 else None
            )
        if any(own):
            strides[key] = tuple(own)
    pointers = [launcher.on_stack(launcher.stride(*key)) for key in inputs]
    return job._replace(inputs=[*job.inputs, *inputs.values()], strides=strides), [*operands, *pointers]


def _with_extents(launcher: Launcher, known: Extents, job: FusionJob, operands: Pointers) -> tuple[FusionJob, Pointers]:
    """Each different extent becomes one more input."""
    if not known:
        return job, operands
    inputs: dict[tuple[RunTimeExtent, int], Instruction] = {}
    extents = {}
    for member in (*job.members, *job.outputs):
        space = member.update.shape if member.has(Trait.UPDATES) else space_of(member)
        dims = space.dims * (2 if member.op is ops.select else 1)
        keys = [extent and (extent, size) for extent, size in zip(known.get(member, ()), dims)]
        if any(keys):
            extents[member] = tuple(key and inputs.setdefault(key, _placeholder(array_shape(S64))) for key in keys)
    pointers = [launcher.on_stack(launcher.extent(*key)) for key in inputs]
    return job._replace(inputs=[*job.inputs, *inputs.values()], extents=extents), [*operands, *pointers]


def joins_numbers(x: Instruction) -> bool:
    return all(y.shape.size for y in x.operands) and KIND[x.shape.dtype] != "o"


def emit_concatenate(launcher: Launcher, step: Step, operands: Pointers, results: Pointers) -> None:
    """One copy for each part."""
    x = step.instruction
    if step.extents and support.computes(x):
        return emit(launcher, step, operands, results)
    axis = x.attrs["dimension"]
    (corner,) = results
    for operand, pointer in zip(x.operands, operands):
        copy_into(launcher, operand.shape, pointer, x.shape, corner)
        corner = corner.offset(operand.shape.dims[axis] * strides_of(x.shape)[axis] * x.shape.dtype.itemsize)


def copy_bytes(launcher: Launcher, source: Pointer, target: Pointer, nbytes: int, is_inlined: bool = True) -> None:
    if nbytes > _THREADED_COPY:
        whole = array_shape(U8, (nbytes,)) if nbytes % 8 else array_shape(U64, (nbytes // 8,))
        copy_into(launcher, whole, source, whole, target)
    elif nbytes:
        launcher.move(source, target, nbytes, is_inlined)


def copy_into(launcher: Launcher, shape: Shape, source: Pointer, whole: Shape, corner: Pointer) -> None:
    """Copy a dense array into a part of another, whose shape is `whole`, in any layouts."""
    part = _placeholder(shape)
    _run(launcher, "copy", FusionJob([], [part], [part], [whole], _UNTILED), [source], [corner])


def _run(launcher: Launcher, name: str, job: FusionJob, operands: Pointers, results: Pointers, taken: int = 0) -> None:
    """`taken` bytes of the shared scratch are in use."""
    job, operands = shared_form(launcher, job, operands)

    def define() -> LoweredFusion:
        lowered = lower_fusion(name, job, launcher.unit.machine)
        return lowered._replace(task=launcher.define(lowered.task))

    task, shared_bytes, partials, first_cut = launcher.once(key_of(job), define)
    shared = launcher.shared_scratch(taken + shared_bytes).offset(taken)
    needed = None
    if first_cut:
        argument, steps, cut = first_cut
        needed = operands[argument], steps, cut.extent, task.tiles // cut.pieces
    launcher.run(task, [*operands, *results, shared], needed)
    for output, shape, offset in partials:
        finish = _finishing(job, job.outputs[output], _placeholder(shape))
        inputs = [*operands, shared.offset(offset)]
        _run(launcher, "finish", finish, inputs, [results[output]], taken + shared_bytes)


def _finishing(job: FusionJob, x: Instruction, parts: Instruction) -> FusionJob:
    """Combine a reduction's partial results with its initial value, and round once."""
    wide = parts.shape.dtype
    start = _needed(job.members, x.operands[1:])
    inputs = [_placeholder(y.shape) for y in job.inputs]
    twins = dict(zip(job.inputs, inputs))
    for member in start:
        twins[member] = member.clone([twins[operand] for operand in member.operands])
    initial = Instruction(ops.convert, [twins[x.operands[1]]], {"dtype": wide}, array_shape(wide))
    total = Instruction(ops.reduce, [parts, initial], x.attrs, x.shape.with_dtype(wide))
    members = [*map(twins.__getitem__, start), initial, total]
    if wide != x.shape.dtype:
        members.append(Instruction(ops.convert, [total], {"dtype": x.shape.dtype}, x.shape))
    tiling = Tiling((), dict.fromkeys(members, ()))
    if all(map(is_view, start)):
        axes = physical_order(x.shape)[::-1]
        on_parts = tuple(total.axis_maps()[0].index(axis) for axis in axes)
        tiling = Tiling(tuple(x.shape.dims[axis] for axis in axes), {members[-1]: axes, total: on_parts})
    return FusionJob(members, [*inputs, parts], members[-1:], [x.shape], tiling)


def _placeholder(shape: Shape) -> Instruction:
    return Instruction(ops.parameter, (), {}, shape)


def _needed(members: Sequence[Instruction], values: Sequence[Instruction]) -> list[Instruction]:
    needed = set(values)
    for member in reversed(members):
        needed.update(member.operands if member in needed else ())
    return [member for member in members if member in needed]
