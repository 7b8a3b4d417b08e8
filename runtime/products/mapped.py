"""A matrix that is stored nowhere: the kernels compute each vector of it from parts, such as weights and scales.

The product sees strides as usual, but they are powers of two that leave each axis a field of bits. So an offset in its
tables spells out an index, from which a kernel finds the place in every part. Take f32(w[512, 8, 32]) * scales[512, 8]:

    axis     field          stride in w    in scales
    512      bits 12 up     256            32
    8        bits 8 to 11   32             4
    32       bits 2 to 7    1              0

The last one is the *run*, along which a vector's lanes lie. Fields have a bit to spare, so no two axes seem to be one.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ...ir import ops
from ...ir.core.graph import Computation, Instruction
from ...ir.core.regions import scalar_constant
from ...ir.types.dtypes import BITS, KIND
from ...ir.types.shape import Ints, Shape
from ..llvm import elementwise
from ..llvm.conversions import register_type
from ..llvm.regions import can_call

CODE_BITS = 4  # AVX-512 looks up so many bits of each lane in a vector of f32, with one instruction
CODES = 1 << CODE_BITS
_OPS_PER_CYCLE = 3
_VECTOR = 16  # elements
_LONGEST_REREAD = 256  # bytes of a run that is read again for each number that is packed in them


class PartsAxis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # in each part, in bytes


class IndexField(NamedTuple):
    first_bit: int
    bits: int
    strides: tuple[int, ...]


class MappedBody:
    """What gives an element, from one of each part. Two that compute alike are equal."""

    def __init__(self, region: Computation) -> None:
        self.region = region
        numbers = {x: number for number, x in enumerate(region)}
        steps = ((x.op.name, x.shape.dtype.name, _attributes(x), *map(numbers.get, x.operands)) for x in region)
        self._text = repr([*steps, *map(numbers.get, region.parameters), numbers[region.root]])

    def __repr__(self) -> str:
        return self._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MappedBody) and self._text == repr(other)


def _attributes(x: Instruction) -> object:
    number = scalar_constant(x)
    return sorted(x.attrs.items()) if number is None else number.tobytes()


class MappedElements(NamedTuple):
    body: MappedBody
    leader: int  # the largest part, whose memory sets the order of the axes
    run: PartsAxis
    batch: tuple[IndexField, ...]
    contracted: tuple[IndexField, ...]
    free: tuple[IndexField, ...]
    contracts_rows: bool = True

    @property
    def name(self) -> str:
        return hashlib.sha256(repr(tuple(self)).encode()).hexdigest()[:24]

    @property
    def transposed(self) -> MappedElements:
        return self._replace(contracts_rows=not self.contracts_rows)

    @property
    def rows(self) -> tuple[IndexField, ...]:
        return self.contracted if self.contracts_rows else self.free

    @property
    def columns(self) -> tuple[IndexField, ...]:
        return self.transposed.rows

    @property
    def weight_bytes(self) -> int:
        return self.body.region.parameters[self.leader].shape.dtype.itemsize

    @property
    def cycles(self) -> float:
        """For one vector."""
        return sum(elementwise.cost(x) for x in self._varying()) / _OPS_PER_CYCLE

    def _varying(self, but: Instruction | None = None) -> dict[Instruction, None]:
        """The values that differ along the run, if this one does not."""
        region = self.body.region
        found = {x: None for x, stride in zip(region.parameters, self.run.strides) if stride and x is not but}
        for x in region:
            if x is not but and any(y in found for y in x.operands):
                found[x] = None
        return found

    def code(self) -> Instruction | None:
        """The first value of four bits that alone decides the elements of a run. They then come from a table."""
        root = self.body.region.root
        narrow = (x for x in self._varying() if _has_few_bits(x) and root not in self._varying(but=x))
        return next(narrow, None) if register_type(root.shape.dtype) == "float" else None


def _has_few_bits(x: Instruction) -> bool:
    dtype = x.shape.dtype
    if KIND[dtype] in "iu" and x.op is ops.and_:
        return any((mask := scalar_constant(y)) is not None and 0 <= int(mask) < CODES for y in x.operands)
    return BITS[dtype] == CODE_BITS


def is_elementwise(region: Computation) -> bool:
    """Whether a kernel can compute it on vectors."""
    return can_call(region) and not any(x.regions or x.shape.is_tuple or KIND[x.shape.dtype] == "c" for x in region)


class MappedOperand:
    """The parts of a `mapped-dot`, as they lie in memory."""

    def __init__(self, region: Computation, parts: Sequence[Shape], strides: Sequence[Ints]) -> None:
        self._region = region
        self._leader = max(range(len(parts)), key=lambda at: parts[at].size)
        own = [
            [step * part.dtype.itemsize * (size > 1) for size, step in zip(part.dims, steps)]
            for part, steps in zip(parts, strides)
        ]
        self._axes = list(map(PartsAxis, map(max, zip(*(part.dims for part in parts))), zip(*own)))
        self._run_stride = min(filter(None, map(self._pitch, self._axes)), default=None)

    def _pitch(self, axis: PartsAxis) -> int:
        return axis.strides[self._leader]

    def _rank(self, axis: PartsAxis) -> tuple[bool, int]:
        """The run comes first, and then the axes along which the largest part is repeated."""
        return self._pitch(axis) != self._run_stride, self._pitch(axis)

    def in_order(
        self, numbers: Ints, *others: Sequence[tuple[int, int]]
    ) -> tuple[list[PartsAxis], list[list[tuple[int, int]]]]:
        """These axes from minor to major, and the same as other arrays have them. What is read twice is read soon."""
        count = len(self._region.parameters)
        joint = (
            PartsAxis(self._axes[number].size, self._axes[number].strides + tuple(stride for _, stride in twins))
            for number, *twins in zip(numbers, *others)
        )
        axes = sorted((x for x in joint if x.size > 1), key=self._rank)
        repeated = sum(not self._pitch(axis) for axis in axes)
        if repeated and (pitch := self._pitch(axes[0])):
            size, strides = axes[0]
            run = max((n for n in range(_VECTOR, _LONGEST_REREAD // pitch + 1, _VECTOR) if size % n == 0), default=size)
            axes[0] = PartsAxis(run, strides)
            axes.insert(1 + repeated, PartsAxis(size // run, tuple(run * stride for stride in strides)))
        theirs = [[(size, strides[count + at]) for size, strides in axes] for at in range(len(others))]
        return _merged(PartsAxis(size, strides[:count]) for size, strides in axes), theirs

    def elements(self, *directions: Sequence[PartsAxis]) -> tuple[MappedElements, list[list[tuple[int, int]]]]:
        """Given the axes of the batch, the contracted ones and the free ones. Also gives the strides that they get."""
        # Each axis has strides of its own, since it is long in some part.
        every = sorted((axis for axes in directions for axis in axes), key=self._rank)
        first_bit = self._region.root.shape.dtype.itemsize.bit_length() - 1
        fields: dict[PartsAxis, IndexField] = {}
        for axis in every:
            fields[axis] = IndexField(first_bit, axis.size.bit_length(), axis.strides)
            first_bit += fields[axis].bits
        batch, contracted, free = (tuple(map(fields.__getitem__, axes)) for axes in directions)
        run = every[0] if every else PartsAxis(1, (0,) * len(self._region.parameters))
        strides = [[(axis.size, 1 << fields[axis].first_bit) for axis in axes] for axes in directions]
        return MappedElements(MappedBody(self._region), self._leader, run, batch, contracted, free), strides


def _merged(axes: Iterable[PartsAxis]) -> list[PartsAxis]:
    found: list[PartsAxis] = []
    for axis in axes:
        if found and axis.strides == tuple(found[-1].size * stride for stride in found[-1].strides):
            found[-1] = found[-1]._replace(size=found[-1].size * axis.size)
        elif axis.size > 1:
            found.append(axis)
    return found
