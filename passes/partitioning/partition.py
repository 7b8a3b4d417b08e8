"""A model of the program that each device runs, for its sizes and its work. It is to be studied, and never run.

Each op works on its device's part, split in whichever of its arrays' ways needs the least communication. Opaque
collectives bring the operands into that sharding, add up partial sums, and bring the result into its own.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from ...ir import ops
from ...ir.core.graph import CONTROL_FLOW, Computation, Instruction, leaves_in, walk
from ...ir.core.registry import Op
from ...ir.program.program import Program
from ...ir.program.trace import add_parameter, emit
from ...ir.support.errors import Error, Location
from ...ir.types.shape import Shape
from ...ir.types.tuples import element_leaves, with_leaves
from ..cleanup.infer import expand
from ..cleanup.inline import inline, inline_region
from ..cleanup.prune import dce
from .factors import Factor, factors_of, sized_attributes
from .propagation import (
    Propagation,
    enters_manual_code,
    is_made_anywhere,
    leaves_manual_code,
    sharding_between,
    splits_of,
)
from .shardings import Sharding, Split, local_shape, parts_of, replicated, written_meshes

COLLECTIVES = ("all-gather", "all-reduce", "all-to-all", "collective-", "ragged-all-to-all", "reduce-scatter")
_MANUAL = "manual-computation"


class Devices(NamedTuple):
    number: int = 1
    are_modelled: bool = False  # the program is on whole arrays, so one device's is ours to work out


def devices_of(program: Program) -> Devices:
    """A program that XLA has partitioned keeps its parameters' shardings, but has collectives and no constraints."""
    everything = walk(program.entry)
    meshes = [parts_of(mesh) for x in everything for mesh in written_meshes(x)]
    partitions, replicas = (program.marks.get(key, "1") for key in ("num_partitions", "replica_count"))
    number = max([int(partitions) if partitions.isdecimal() else 1, *meshes])
    opcodes = {x.opcode for x in everything}
    has_collectives = any(opcode.startswith((*COLLECTIVES, "partition-id")) for opcode in opcodes)
    has_manual_code = _MANUAL in opcodes or any(map(enters_manual_code, everything))
    has_constraints = any(x.op is ops.annotate and x.attrs["call"] == "Sharding" for x in everything)
    is_partitioned = "is_scheduled" in program.marks or (
        has_collectives and not has_manual_code and not has_constraints
    )
    is_static = all(x.shape.is_static for x in everything)
    are_modelled = (number > 1 or has_manual_code) and is_static and not is_partitioned
    return Devices(number * (int(replicas) if replicas.isdecimal() else 1), are_modelled)


def partition(program: Program) -> None:
    """Replace the program's graph by one device's."""
    everything = walk(program.entry)
    mesh = max((mesh for x in everything for mesh in written_meshes(x)), key=parts_of, default=())
    for x in everything:
        if x.op is ops.annotate:  # as a copy, it outlasts `expand` and keeps its sharding
            x.op, x.attrs = ops.copy, {}
        elif x.opcode == _MANUAL and len(x.regions) == 1:
            _open_manual_computation(x)
    for step in (inline, expand, dce):
        step(program)
    entry = program.entry
    program.entry = _Partitioner(Propagation(entry, mesh), mesh).computation(entry, None)


def _open_manual_computation(x: Instruction) -> None:
    """StableHLO's form of a `shard_map` becomes HLO's, in which custom calls stand around the body."""
    computation = x.parent
    assert computation is not None
    (body,) = x.regions

    def boundary(target: str, operand: Instruction, shape: Shape, before: Instruction) -> Instruction:
        return _opaque(computation, "custom-call", [operand], shape, x.location, before, custom_call_target=target)

    parts = [boundary("SPMDFullToShardShape", y, own.shape, x) for y, own in zip(x.operands, body.parameters)]
    inner = computation.insert(Instruction(ops.call, parts, {"to_apply": body}, body.root.shape, x.location), x)
    x.replace_with(boundary("SPMDShardToFullShape", inner, x.shape, x))
    x.erase()
    inline_region(inner, body, parts)


def _opaque(
    computation: Computation,
    opcode: str,
    operands: Sequence[Instruction],
    shape: Shape,
    location: Location,
    before: Instruction | None = None,
    **texts: str,
) -> Instruction:
    attrs = {
        "opcode": opcode,
        "keys": tuple(texts),
        "texts": tuple(texts.values()),
        "callees": (),
        "callee_keys": (),
        "takes": Shape.tuple_of(x.shape for x in operands).without_layout(),
        "gives": shape.without_layout(),
        "refusal": "it is a model of one device's program",
    }
    return emit(computation, ops.opaque, operands, attrs, location, before)


def _holds(have: Sharding, want: Sharding) -> bool:
    """Whether each device has all that it is to have."""
    return all(new[: len(old)] == old for old, new in zip(have, want))


def _received(shape: Shape, have: Sharding, want: Sharding) -> int:
    """About the bytes that a device must get from the others."""
    return 0 if _holds(have, want) else local_shape(shape, want).nbytes


class _Partitioner:
    """Builds the local graph. Each value there is a list of its leaves, which are packed only for control flow."""

    def __init__(self, propagation: Propagation, mesh: Split) -> None:
        self._propagation = propagation
        self._mesh = mesh
        self._local = Computation()
        self._leaves: dict[Instruction, list[Instruction]] = {}
        self._resharded: dict[tuple[Instruction, Sharding], Instruction] = {}

    def computation(self, computation: Computation, results: Sequence[Sharding] | None) -> Computation:
        self._local.name = computation.name
        for x in computation.parameters:
            parameter = add_parameter(self._local, self._local_shape(x), x.location)
            parameter.name = x.name
            self._leaves[x] = self._unpacked(parameter)
        for x in computation:
            if x not in self._leaves:
                self._leaves[x] = self._value(x)
        root = computation.root
        self._local.root = self._packed(root, self._shardings(root) if results is None else results)
        return self._local

    def _shardings(self, *values: Instruction) -> list[Sharding]:
        return [placement.sharding for placement in self._propagation.of(values)]

    def _local_shape(self, x: Instruction) -> Shape:
        return with_leaves(x.shape, map(local_shape, x.shape.leaves(), self._shardings(x)))

    def _emit(self, op: Op, operands: Sequence[Instruction], location: Location, **attrs: object) -> Instruction:
        return emit(self._local, op, operands, attrs, location)

    def _unpacked(self, value: Instruction) -> list[Instruction]:
        if not value.shape.is_tuple:
            return [value]
        places = range(len(value.shape.elements))
        elements = (self._emit(ops.get_tuple_element, [value], value.location, index=at) for at in places)
        return [leaf for element in elements for leaf in self._unpacked(element)]

    def _packed(self, x: Instruction, shardings: Sequence[Sharding]) -> Instruction:
        leaves = iter(self._as(x, shardings, x.location))

        def pack(shape: Shape) -> Instruction:
            return (
                self._emit(ops.tuple_, list(map(pack, shape.elements)), x.location) if shape.is_tuple else next(leaves)
            )

        return pack(x.shape)

    def _as(self, x: Instruction, wanted: Sequence[Sharding], location: Location) -> list[Instruction]:
        sides = zip(self._leaves[x], x.shape.leaves(), self._shardings(x), wanted)
        return [self._reshard(*side, location) for side in sides]

    def _reshard(
        self, value: Instruction, shape: Shape, have: Sharding, want: Sharding, location: Location
    ) -> Instruction:
        if have == want:
            return value
        if (value, want) not in self._resharded:
            part = local_shape(shape, want)
            if is_made_anywhere(value) and value.op is not ops.constant:
                new = self._emit(value.op, value.operands, value.location, **{**value.attrs, "dims": part.dims})
            elif not _holds(have, want):
                opcode = "all-gather" if part.size > value.shape.size else "all-to-all"
                new = _opaque(self._local, opcode, [value], part, location)
            else:
                corner = {"starts": (0,) * part.rank, "strides": (1,) * part.rank}
                new = self._emit(ops.slice_, [value], location, limits=part.dims, **corner)
            self._resharded[value, want] = new
        return self._resharded[value, want]

    def _value(self, x: Instruction) -> list[Instruction]:
        own = self._shardings(x)
        if x.op in (ops.tuple_, ops.get_tuple_element, ops.copy):
            return self._handed_on(x, own)
        if x.op is ops.opt_barrier:
            return self._unpacked(self._emit(x.op, [self._packed(x.operands[0], own)], x.location))
        if x.has(CONTROL_FLOW):
            return self._unpacked(self._control_flow(x, own))
        if leaves_manual_code(x):
            return self._fitted(x, [leaf for operand in x.operands for leaf in self._leaves[operand]])
        if enters_manual_code(x):
            sides = zip(leaves_in(x.operands), x.shape.leaves(), self._shardings(*x.operands))
            return self._fitted(x, self._handed_on(x, [sharding_between(*side, self._mesh) for side in sides]))
        return self._computed(x)

    def _handed_on(self, x: Instruction, wanted: Sequence[Sharding]) -> list[Instruction]:
        leaves = [leaf for operand in x.operands for leaf in self._leaves[operand]]
        sides = list(zip(leaves, leaves_in(x.operands), self._shardings(*x.operands)))
        if x.op is ops.get_tuple_element:
            sides = sides[element_leaves(x.operands[0].shape, x.attrs["index"])]
        return [self._reshard(*side, want, x.location) for side, want in zip(sides, wanted)]

    def _fitted(self, x: Instruction, leaves: Sequence[Instruction]) -> list[Instruction]:
        """At the edge of manual code, whose mesh may be one that no sharding has spelt out."""
        return [
            leaf if leaf.shape.dims == shape.dims else _opaque(self._local, "custom-call", [leaf], shape, x.location)
            for leaf, shape in zip(leaves, self._local_shape(x).leaves())
        ]

    def _control_flow(self, x: Instruction, own: Sequence[Sharding]) -> Instruction:
        def local(region: Computation) -> Computation:
            results = None if region is x.attrs.get("condition") else own
            return _Partitioner(self._propagation, self._mesh).computation(region, results)

        if x.op is ops.while_:
            regions = {name: local(x.attrs[name]) for name in x.op.region_attrs}
            return self._emit(x.op, [self._packed(x.operands[0], own)], x.location, **regions)
        inputs = [self._packed(argument, self._shardings(*branch.parameters)) for branch, (argument,) in x.calls()]
        branches = tuple(map(local, x.regions))
        return self._emit(x.op, [*self._leaves[x.operands[0]], *inputs], x.location, branch_computations=branches)

    def _computed(self, x: Instruction) -> list[Instruction]:
        way = self._cheapest_way(x)
        count = len(leaves_in(x.operands))
        remaining = iter(way.shardings)
        operands = [self._packed(y, list(itertools.islice(remaining, len(y.shape.leaves())))) for y in x.operands]
        attrs = sized_attributes(x, [y.shape for y in operands], _result_dims(x, way.shardings[count:]))
        made = emit(self._local, x.op, operands, attrs, x.location)
        made.name = x.name
        results = []
        for leaf, shape, have, want in zip(
            self._unpacked(made), x.shape.leaves(), way.shardings[count:], self._shardings(x)
        ):
            if way.unreduced:
                scatters = _holds(have, want) and any(axis in way.unreduced for axis in sum(want, ()))
                have = want if scatters else have
                opcode = "reduce-scatter" if scatters else "all-reduce"
                leaf = _opaque(self._local, opcode, [leaf], local_shape(shape, have), x.location)
            results.append(self._reshard(leaf, shape, have, want, x.location))
        return results

    def _cheapest_way(self, x: Instruction) -> _OpSharding:
        shapes = leaves_in([*x.operands, x])
        given = self._shardings(*x.operands, x)
        count = len(leaves_in(x.operands))
        factors = factors_of(x) if any(map(any, given)) else []
        by_size = sorted(range(len(shapes)), key=lambda at: -shapes[at].size)
        leaders = by_size if factors else by_size[:1] or [0]
        choices = dict.fromkeys(tuple(splits_of(factors, given, [leader, *by_size])) for leader in leaders)
        free = [is_made_anywhere(y) for y in x.operands for _ in y.shape.leaves()]

        def cost(way: _OpSharding) -> tuple[int, float]:
            operands = zip(shapes, given, way.shardings, free)
            received = sum(_received(shape, have, want) for shape, have, want, is_free in operands if not is_free)
            for shape, have, want in zip(shapes[count:], way.shardings[count:], given[count:]):
                received += _received(shape, have, want) + (local_shape(shape, have).nbytes if way.unreduced else 0)
            return received, sum(local_shape(*side).size for side in zip(shapes, way.shardings))

        return min((_feasible_way(x, factors, list(splits)) for splits in choices), key=cost)


class _OpSharding(NamedTuple):
    """How an op is split."""

    shardings: list[Sharding]  # of its operands, and then its results
    unreduced: Split  # the mesh axes along which its results are partial


def _feasible_way(x: Instruction, factors: Sequence[Factor], splits: list[Split]) -> _OpSharding:
    """Factors are left whole, from the last on, until the op's shape rule takes the parts."""
    shapes = leaves_in([*x.operands, x])
    count = len(leaves_in(x.operands))
    while True:
        shardings = [list(replicated(shape)) for shape in shapes]
        unreduced: Split = ()
        for factor, split in zip(factors, splits):
            unreduced += split if all(array < count for array, _ in factor.places) else ()
            for array, axis in factor.places:
                shardings[array][axis] = split
        way = _OpSharding(list(map(tuple, shardings)), unreduced)
        if not any(splits) or _fits(x, list(map(local_shape, shapes, way.shardings)), count):
            return way
        splits[max(at for at, split in enumerate(splits) if split)] = ()


def _result_dims(x: Instruction, shardings: Sequence[Sharding]) -> tuple[int, ...]:
    return () if x.shape.is_tuple else local_shape(x.shape, shardings[0]).dims


def _fits(x: Instruction, parts: Sequence[Shape], count: int) -> bool:
    try:
        _, shape = x.op.infer(tuple(parts[:count]), sized_attributes(x, parts[:count], parts[count].dims))
    except Error:
        return False
    return [leaf.dims for leaf in shape.leaves()] == [part.dims for part in parts[count:]]
