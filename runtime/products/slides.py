"""One axis of a convolution, as plain slides of a kernel over an input with no holes.

Take an input `abc`, dilated by 2 and padded to `0a0b0c0`, and the taps `pqr`:

    output    0     1       2     3       4
    sum       aq    ap+br   bq    bp+cr   cq

Every other output meets only `q`, and the rest only `p` and `r`. So there are two slides, and neither meets a hole.
Wide padding is skipped in the same way: an output or a tap that meets nothing else is in no slide.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ...ir.ops.windows import WindowAxis
from ...ir.types.layout import ceil_div

# To cut a slide until it meets no padding takes two products for each tap, or for each output if those are fewer.
_FEW_CUTS = 8
_LEAST_SKIPPED = 4  # padded places that each cut must save
_MOSTLY_PADDING = 8  # times the input, the outputs and the taps. So much is never written, whatever the cuts.


class Slide(NamedTuple):
    """Output number j takes tap number t times the input at `start + j * stride + t * dilation`, or 0 outside it."""

    outputs: range
    taps: range
    start: int
    stride: int
    dilation: int

    @property
    def reach(self) -> range:
        """The places of the input from the first that it reads to the last."""
        last = self.start + (len(self.outputs) - 1) * self.stride + (len(self.taps) - 1) * self.dilation
        return range(self.start, last + 1)

    def with_outputs(self, first: int, stop: int) -> Slide:
        return self._replace(outputs=self.outputs[first:stop], start=self.start + first * self.stride)

    def with_taps(self, first: int, stop: int) -> Slide:
        return self._replace(taps=self.taps[first:stop], start=self.start + first * self.dilation)


def slides_of(window: WindowAxis, size: int) -> list[Slide]:
    """No output is in two of them. One that is in none is 0."""
    slides = _within(_phases(window, size), size)
    parts = (part for slide in slides for part in _around_padding(slide, size))
    return list(_within(parts, size))


def _phases(window: WindowAxis, size: int) -> Iterator[Slide]:
    """Output o meets an element at tap t if `o * stride + t * rhs_dilate - low` is a multiple of `lhs_dilate`."""
    common = math.gcd(window.lhs_dilate, window.stride)
    output_period = window.lhs_dilate // common
    tap_period = window.lhs_dilate // math.gcd(window.lhs_dilate, window.rhs_dilate)
    stride = window.stride // common
    dilation = window.rhs_dilate * tap_period // window.lhs_dilate
    for tap in range(min(tap_period, window.size)):
        place = tap * window.rhs_dilate - window.low
        if place % common:
            continue
        output = -place // common * pow(stride, -1, output_period) % output_period
        outputs = range(output, window.positions(size), output_period)
        start = (output * window.stride + place) // window.lhs_dilate
        yield Slide(outputs, range(tap, window.size, tap_period), start, stride, dilation)


def _meeting(start: int, step: int, width: int, size: int) -> tuple[int, int]:
    """The first and the stop of the numbers i for which `width` places from `start + i * step` overlap the input."""
    return max(ceil_div(1 - width - start, step), 0), max(ceil_div(size - start, step), 0)


def _within(slides: Iterable[Slide], size: int) -> Iterator[Slide]:
    """Without the outputs and the taps at either end that meet only padding."""
    for slide in slides:
        span = (len(slide.taps) - 1) * slide.dilation + 1
        slide = slide.with_outputs(*_meeting(slide.start, slide.stride, span, size))
        travel = (len(slide.outputs) - 1) * slide.stride + 1
        slide = slide.with_taps(*_meeting(slide.start, slide.dilation, travel, size))
        if slide.outputs and slide.taps:
            yield slide


def _around_padding(slide: Slide, size: int) -> list[Slide]:
    """If it reads much padding, as a dilated kernel may: its parts in which the same taps meet the input."""
    outputs = len(slide.outputs)
    taps = len(slide.taps)
    padding = max(-slide.reach.start, 0) + max(slide.reach.stop - size, 0)
    cuts = min(outputs, taps)
    pays = cuts <= _FEW_CUTS and padding > max(size // 2, _LEAST_SKIPPED * cuts)
    if not pays and padding <= _MOSTLY_PADDING * (size + outputs + taps):
        return [slide]
    edges = set()
    for tap in range(taps):
        edges.update(_meeting(slide.start + tap * slide.dilation, slide.stride, 1, size))
    inside = sorted(edge for edge in edges if 0 < edge < outputs)
    return [slide.with_outputs(first, stop) for first, stop in itertools.pairwise([0, *inside, outputs])]
