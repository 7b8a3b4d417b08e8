"""A convolution as matrix products: a row for each position, contracted over the taps and the input features.

The patches are never unfolded, since strides alone describe them. There is one product for each choice of a slide on
every axis (see `slides`). An input that has padding, or lies badly, is first *staged*: copied, a part at a time.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np

from ...ir.core.graph import Instruction
from ...ir.ops.windows import window_axes
from ...ir.plan.machine import Machine
from ...ir.plan.steps import Step
from ...ir.types.convert import convert
from ...ir.types.dtypes import KIND, DType
from ...ir.types.layout import ceil_div, dense_strides
from ..codegen.launcher import Launcher, Pointer, Pointers
from ..llvm.engine import host_machine
from . import gemm
from .limits import Limit, Stop, count_in, covering, limited
from .matrices import Copying, Matrices, Product, StridedAxis, axes_of, extent, in_order
from .methods import best_method, copy_cycles
from .pairs import in_pairs
from .skipped import restore_nans
from .slides import Slide, slides_of

# Each part packs the weights anew and waits for all threads. So a staged part may be as large as any of these.
_SMALL_PART = 1 << 19  # bytes
_SHARE_OF_DATA = 32  # this much less than the input and the result together
_SHARE_OF_WEIGHTS = 4
_USEFUL_CUT = 0.75  # of a part's size, that its halves may have. They share what lies under the kernel at the cut.

# Each array is seen with these axes, and then the spatial ones. The weights have input features in place of images.
_GROUP, _IMAGE, _FEATURE, _SPACE = range(4)


class _OutputPart(NamedTuple):
    """Some of a convolution's outputs."""

    groups: range
    images: range
    features: range  # of the input, in one group: always all
    slides: tuple[list[Slide], ...]  # for each axis

    @property
    def box(self) -> list[range]:
        """What it reads along each axis of the input, padding included."""
        box = [self.groups, self.images, self.features]
        for slides in self.slides:
            box.append(range(min(slide.reach.start for slide in slides), max(slide.reach.stop for slide in slides)))
        return box

    @property
    def size(self) -> int:
        return math.prod(map(len, self.box))

    def halves(self, axis: int) -> list[_OutputPart]:
        """Only one, if it is too thin to cut."""
        if axis < _SPACE:
            whole = self.box[axis]
            middle = ceil_div(len(whole), 2)
            field = self._fields[axis]
            return [self._replace(**{field: half}) for half in (whole[:middle], whole[middle:]) if half]
        at = axis - _SPACE
        lower = []
        upper = []
        for slide in self.slides[at]:
            middle = ceil_div(len(slide.outputs), 2)
            lower.append(slide.with_outputs(0, middle))
            if middle < len(slide.outputs):
                upper.append(slide.with_outputs(middle, len(slide.outputs)))
        before = self.slides[:at]
        after = self.slides[at + 1 :]
        return [self._replace(slides=(*before, half, *after)) for half in (lower, upper) if half]


class _Input(NamedTuple):
    """The input, or the staged copy of a part of it."""

    dtype: DType
    axes: list[StridedAxis]
    corner: list[int]  # the index of its first element


class _Convolution:
    def __init__(self, x: Instruction, paired: bool = False) -> None:
        self._paired = paired
        attrs = x.attrs
        lhs, rhs, out = (y.shape for y in (*x.operands, x))
        wide = gemm.accumulation_type(x)
        assert wide is not None
        self.wide = wide
        self.weight_type = rhs.dtype
        self.result_type = out.dtype

        groups = attrs["feature_group_count"] * attrs["batch_group_count"]
        images, features, *space = axes_of(lhs, attrs["lhs_spec"])
        if attrs["batch_group_count"] > 1:
            group, images = _split(images, groups)
        else:
            group, features = _split(features, groups)
        self.input = _Input(lhs.dtype, [group, images, features, *space], [0] * (_SPACE + len(space)))
        outputs, inputs, *taps = axes_of(rhs, attrs["rhs_spec"])
        group, outputs = _split(outputs, groups)
        self.weights = [group, inputs, outputs, *taps]
        self.reversal = attrs["rhs_reversal"]
        images, outputs, *positions = axes_of(out, attrs["out_spec"])
        group, outputs = _split(outputs, groups)
        self.result = [group, images, outputs, *positions]

        self.window = window_axes({"window_size": [size for size, _ in taps], **attrs})
        slides = tuple(slides_of(window, size) for window, (size, _) in zip(self.window, space))
        self.whole = _OutputPart(range(groups), range(images[0]), range(inputs[0]), slides)
        shares_lanes = paired or (KIND[lhs.dtype] in "iu" and KIND[wide] == "i" and inputs[0] % 2 == 0)
        self.staged_type = lhs.dtype if shares_lanes and lhs.dtype.itemsize < wide.itemsize else wide
        self._most_staged = max(
            _SMALL_PART // self.staged_type.itemsize,
            (lhs.size + out.size) // _SHARE_OF_DATA,
            rhs.size // _SHARE_OF_WEIGHTS,
        )

    def skips_outputs(self) -> bool:
        computed = (sum(len(slide.outputs) for slide in slides) for slides in self.whole.slides)
        return math.prod(computed) < extent(self.result[_SPACE:])

    def skips_zeros(self, at: int) -> bool:
        """Whether any tap is left out where it meets padding or a hole, along one spatial axis."""
        met = sum(len(slide.outputs) * len(slide.taps) for slide in self.whole.slides[at])
        return met < self.result[_SPACE + at][0] * self.window[at].size

    def pays_in_pairs(self, machine: Machine) -> bool:
        """Judged by its largest product, as if that were not cut into parts."""
        slides = [max(slides, key=lambda slide: len(slide.outputs) * len(slide.taps)) for slides in self.whole.slides]
        source = self.staged(self.whole, _FEATURE)._replace(dtype=self.input.dtype)
        return any(in_pairs(product, machine) for product, _ in self._products(source, self.whole, slides, machine))

    def is_padded(self) -> bool:
        return any(read.start < 0 or read.stop > size for read, (size, _) in zip(self.whole.box, self.input.axes))

    def parts(self, part: _OutputPart) -> list[_OutputPart]:
        """Halve it until each is small enough to stage, along the input's major axes first."""
        if part.size > self._most_staged:
            for axis in reversed(self.input_order()):
                halves = part.halves(axis) if axis != _FEATURE else [part]
                if halves[0].size <= _USEFUL_CUT * part.size:
                    return [smaller for half in halves for smaller in self.parts(half)]
        return [part]

    def input_order(self) -> list[int]:
        """Its axes from minor to major."""
        return sorted(range(len(self.input.axes)), key=lambda axis: self.input.axes[axis][1])

    def staged(self, part: _OutputPart, minor: int) -> _Input:
        """A copy in the input's order, but with this axis minor."""
        box = part.box
        dims = tuple(map(len, box))
        order = sorted(self.input_order(), key=lambda axis: axis != minor)
        strides = (stride * self.staged_type.itemsize for stride in dense_strides(dims, tuple(order)))
        return _Input(self.staged_type, list(zip(dims, strides)), [read.start for read in box])

    def best_staging(self, part: _OutputPart, machine: Machine) -> int | None:
        """The minor axis of the copy with which the products are quickest; None if they are so with no copy."""
        lanes = machine.vector_bytes // self.wide.itemsize
        choices = list(itertools.product(*part.slides))
        largest = max(choices, key=lambda slides: math.prod(len(slide.outputs) * len(slide.taps) for slide in slides))
        long_axes = [axis for axis in self.input_order() if len(part.box[axis]) > 1] or [_FEATURE]

        def cycles(minor: int | None) -> float:
            source = self.input if minor is None else self.staged(part, minor)
            total = len(choices) * best_method(self.product(source, part, largest, machine)[0], machine).cycles
            if minor is not None:
                total += part.size * copy_cycles(Copying.ALONG if minor == long_axes[0] else Copying.ACROSS, lanes)
            return total

        return min(long_axes if self.is_padded() else [None, *long_axes], key=cycles)

    def product(
        self, source: _Input, part: _OutputPart, slides: Sequence[Slide], machine: Machine, stops: Sequence[Stop] = ()
    ) -> tuple[Product, Limit | None]:
        """The quickest of the products that compute these slides, and the limit that `stops` put on its rows.

        There is a stop for the part's images, and one for the outputs of each slide.
        """
        products = self._products(source, part, slides, machine, stops)
        return min(products, key=lambda pair: best_method(pair[0], machine).cycles)

    def _products(
        self, source: _Input, part: _OutputPart, slides: Sequence[Slide], machine: Machine, stops: Sequence[Stop] = ()
    ) -> Iterator[tuple[Product, Limit | None]]:
        a_groups, b_groups, c_groups = (
            [(len(part.groups), axes[_GROUP][1])] for axes in (source.axes, self.weights, self.result)
        )
        a_rows, c_rows = ([(len(part.images), axes[_IMAGE][1])] for axes in (source.axes, self.result))
        a_contracted = [source.axes[_FEATURE]]
        b_contracted = [self.weights[_IMAGE]]
        b_columns = [self.weights[_FEATURE]]
        c_columns = [self.result[_FEATURE]]
        for axis, slide in enumerate(slides, _SPACE):
            _, a_step = source.axes[axis]
            _, b_step = self.weights[axis]
            _, c_step = self.result[axis]
            if self.reversal[axis - _SPACE]:
                b_step = -b_step
            a_rows.append((len(slide.outputs), slide.stride * a_step))
            c_rows.append((len(slide.outputs), slide.outputs.step * c_step))
            a_contracted.append((len(slide.taps), slide.dilation * a_step))
            b_contracted.append((len(slide.taps), slide.taps.step * b_step))

        stops = stops or [None] * len(a_rows)
        by_result, on_rows = limited(stops, c_rows, a_rows)
        row_orders = (by_result[::-1], on_rows), limited(stops, a_rows, c_rows)
        contraction_orders = in_order(b_contracted, a_contracted)[::-1], in_order(a_contracted, b_contracted)
        for (rows, limit), (a_contracted, b_contracted) in itertools.product(row_orders, contraction_orders):
            a = Matrices.of(source.dtype, a_groups, (), a_contracted)._replace(rows=rows[0])
            b = Matrices.of(self.weight_type, b_groups, b_contracted, b_columns)
            c = Matrices.of(self.result_type, c_groups, (), c_columns)._replace(rows=rows[1])
            product = Product(self.wide, a, b, c)
            yield (self._paired and in_pairs(product, machine)) or product, limit
            if len(part.groups) > 1 and source.dtype == self.wide and a.adjacent(a.batch, 1):
                # A group may be too narrow for a vector, so the lanes can run over groups.
                a = a._replace(batch=((extent(c_columns), 0),))
                b, c = (x._replace(batch=x.columns, columns=x.batch) for x in (b, c))
                yield Product(self.wide, a, b, c, lanewise=True), limit

    def starts(self, source: _Input, part: _OutputPart, slides: Sequence[Slide]) -> list[int]:
        """The bytes from the start of each array to the first element of that product's matrices."""
        group = part.groups.start
        image = part.images.start
        places = [group, image, 0, *(slide.start for slide in slides)]
        taps = [
            window.size - 1 - slide.taps[0] if flips else slide.taps[0]
            for slide, window, flips in zip(slides, self.window, self.reversal)
        ]
        return [
            _offset(source.axes, [place - first for place, first in zip(places, source.corner)]),
            _offset(self.weights, [group, 0, 0, *taps]),
            _offset(self.result, [group, image, 0, *(slide.outputs[0] for slide in slides)]),
        ]


def _split(axis: StridedAxis, groups: int) -> tuple[StridedAxis, StridedAxis]:
    """Into the groups, and the members of each."""
    size, stride = axis
    return (groups, size // groups * stride), (size // groups, stride)


def _offset(axes: Sequence[StridedAxis], index: Sequence[int]) -> int:
    return sum(at * stride for at, (_, stride) in zip(index, axes, strict=True))


def applies(x: Instruction) -> bool:
    return gemm.accumulation_type(x) is not None


def scratch_bytes(x: Instruction) -> int:
    convolution = _Convolution(x)
    if not all(convolution.whole.slides):
        return 0
    parts = convolution.parts(convolution.whole)
    if convolution.best_staging(parts[0], host_machine()) is None:
        return 0
    return max(part.size for part in parts) * convolution.staged_type.itemsize


def emit(launcher: Launcher, step: Step, operands: Pointers, results: Pointers) -> None:
    x = step.instruction
    convolution = _Convolution(x)
    lhs, rhs, out = *operands, *results
    if convolution.skips_outputs():
        zero = convert(np.zeros(1), x.shape.dtype)  # one type has no zero
        gemm.fill(launcher, out, x.shape.nbytes, byte=zero.tobytes()[0])
    stops = launcher.extents(step, x, x.shape.dims)
    images, _, *space = (stops[axis] for axis in x.attrs["out_spec"])

    def multiply(alarm: Pointer | None) -> None:
        _multiply(launcher, convolution if alarm is None else _Convolution(x, True), (lhs, rhs, out), [images, *space])

    if all(convolution.whole.slides) and convolution.pays_in_pairs(launcher.unit.machine):
        gemm.unless_tiny(launcher, x, operands, multiply, stops=[_input_stops(x, images, space), [None] * x.shape.rank])
    elif all(convolution.whole.slides):
        multiply(None)
    for at, window in enumerate(convolution.window):
        if convolution.skips_zeros(at):
            restore_nans(launcher, x, at, window, rhs, out)


def _input_stops(x: Instruction, images: Stop, space: Sequence[Stop]) -> list[Stop]:
    """As far as the needed outputs read."""
    dims = x.operands[0].shape.dims
    first, _, *axes = x.attrs["lhs_spec"]
    stops = {first: images if x.attrs["batch_group_count"] == 1 else None}
    for axis, stop, window in zip(axes, space, _Convolution(x).window):
        if stop is not None and window.lhs_dilate == 1:
            stops[axis] = covering(stop, window.stride, window.span - window.low, dims[axis])
    return list(map(stops.get, range(len(dims))))


def _multiply(launcher: Launcher, convolution: _Convolution, arrays: Pointers, stops: Sequence[Stop]) -> None:
    """The result is needed as far as `stops`, along the images and then each spatial axis."""
    lhs, rhs, out = arrays
    machine = launcher.unit.machine
    parts = convolution.parts(convolution.whole)
    minor = convolution.best_staging(parts[0], machine)
    stage = _StagingBuffer(launcher, convolution.input, lhs)
    for part in [convolution.whole] if minor is None else parts:
        source = convolution.input if minor is None else convolution.staged(part, minor)
        firsts = [part.images.start, *(min(slide.outputs.start for slide in slides) for slides in part.slides)]
        is_needed = functools.partial(gemm.unless_past, launcher, stops, firsts)
        pointers = lhs if minor is None else stage.load(source, is_needed), rhs, out
        for slides in itertools.product(*part.slides):
            starts = convolution.starts(source, part, slides)
            outputs = [part.images, *(slide.outputs for slide in slides)]
            with gemm.unless_past(launcher, stops, [run.start for run in outputs]):
                product, limit = convolution.product(source, part, slides, machine, list(map(count_in, outputs, stops)))
                moved = [pointer.offset(start) for pointer, start in zip(pointers, starts)]
                gemm.multiply(launcher, product, moved, (None, limit, None, None))


class _StagingBuffer:
    """The scratch memory that holds one part of the input after another."""

    def __init__(self, launcher: Launcher, whole: _Input, pointer: Pointer) -> None:
        self._launcher = launcher
        self._whole = whole
        self._pointer = pointer
        self._written: object = None  # where the last part's elements went. All else is still 0.

    def load(self, part: _Input, if_needed: Callable[[], AbstractContextManager[object]]) -> Pointer:
        whole = self._whole
        nbytes = extent(part.axes) * part.dtype.itemsize
        memory = self._launcher.shared_scratch(nbytes)
        inside = [
            range(max(first, 0), min(first + count, size))
            for first, (count, _), (size, _) in zip(part.corner, part.axes, whole.axes)
        ]

        def inside_of(array: _Input, pointer: Pointer) -> gemm.Strided:
            start = _offset(array.axes, [run.start - first for run, first in zip(inside, array.corner)])
            axes = [(len(run), stride) for run, (_, stride) in zip(inside, array.axes)]
            return gemm.Strided(pointer.offset(start), array.dtype, axes)

        written = part.axes, [range(run.start - first, run.stop - first) for run, first in zip(inside, part.corner)]
        if math.prod(map(len, inside)) < extent(part.axes) and written != self._written:
            gemm.fill(self._launcher, memory, nbytes)
        self._written = written
        if all(inside):
            with if_needed():
                gemm.copy(self._launcher, inside_of(whole, self._pointer), inside_of(part, memory))
        return memory
