"""The constraint of ops whose operands' axes run along the result's: slices, pads, reductions, gathers and more.

An axis is labelled by the result's axis that it runs along. One that runs along none gets a negative label, which the
result never has. So `x.sum(1)` on f32[8,5,6] labels its operand (0, -2, 1) and its result (0, 1). The operand's order
(2, 1, 0) then reads (1, -2, 0), and agrees with the result's (1, 0): they rank their shared labels alike.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from ...ir.core.traits import AxisMap
from ...ir.types.shape import Ints
from .constraint import Choice, Labelled, following, replaced
from .costs import BYTE, SMALL, STRIDED_ELEMENT, Windows
from .orders import long_axes

_FULL_RUN = 16  # elements: a shorter inner loop does not fill a 512-bit vector of f32

Touched = tuple[tuple[int, Windows], ...]  # operands by their slots, with the windows that an op takes of each


def _sizes_by_label(dims: Ints, along: AxisMap) -> dict[int, int]:
    sizes = {}
    for axis in long_axes(dims):
        label = along[axis]
        sizes[-1 - axis if label is None else label] = dims[axis]
    return sizes


def _with_minor(choice: Choice, role: int, minor: Ints) -> Choice:
    return replaced(choice, role, (*minor, *(axis for axis in choice[role] if axis not in minor)))


class Along(Labelled):
    """Operands keep the result's order on the axes that they share with it: strictly, or else by preference.

    `dims`, `maps` and `liked` hold an entry for each operand and then each result. `liked` are the axes that the op
    likes minor, best first.
    """

    def __init__(self, dims: Sequence[Ints], maps: Sequence[AxisMap], liked: Sequence[Ints], strict: bool) -> None:
        leaves = list(map(_sizes_by_label, dims, maps))
        by_labels = {tuple(leaf): leaf for leaf in leaves if len(leaf) > 1}  # leaves with equal labels share a role
        super().__init__(list(by_labels))
        self.roles = tuple(self.labels.index(tuple(leaf)) if len(leaf) > 1 else None for leaf in leaves)
        self.strict = strict
        self.sizes = list(by_labels.values())
        self.volumes = [math.prod(sizes.values()) for sizes in self.sizes]
        self.shared = {label for leaf in leaves[:-1] for label in leaf if label in leaves[-1]}
        # The result's role, if any other role has to follow it.
        self.leader = self.roles[-1] if self.shared and len(by_labels) > 1 else None
        self.liked = self._liked_by_role(dims, liked)
        # A broadcast or a reduction loops over its larger side, in runs of axes that the smaller one has or lacks.
        self.looped = None
        if by_labels and not strict and not liked:
            self.looped = self.volumes.index(max(self.volumes))

    def _liked_by_role(self, dims: Sequence[Ints], liked: Sequence[Ints]) -> dict[int, Ints]:
        by_role = {}
        for role, sizes, axes in zip(self.roles, dims, liked):
            long = [axis for axis in axes if sizes[axis] != 1]
            if role is not None and long:
                by_role[role] = tuple(map(long_axes(sizes).index, long))
        return by_role

    def _astray(self, choice: Choice) -> Iterator[int]:
        """For each role that does not follow the result, the elements that are reached through strides."""
        if self.leader is None:
            return
        labelled = self.in_labels(choice)
        for role, order in enumerate(labelled):
            if role != self.leader and order != following(order, labelled[self.leader]):
                yield min(self.volumes[role], self.volumes[self.leader])

    def allows(self, choice: Choice) -> bool:
        return not self.strict or not any(self._astray(choice))

    def preference(self, choice: Choice) -> int:
        if max(self.volumes, default=0) <= SMALL:
            return 0
        strided = sum(self._astray(choice))
        strided += sum(self.volumes[role] for role, axes in self.liked.items() if choice[role][0] not in axes)
        return STRIDED_ELEMENT * strided + self._short_runs(choice)

    def _short_runs(self, choice: Choice) -> int:
        if self.looped is None:
            return 0
        order = self.in_labels(choice)[self.looped]
        _, innermost = next(itertools.groupby(order, self.shared.__contains__))
        run = math.prod(self.sizes[self.looped][label] for label in innermost)
        return self.volumes[self.looped] * (_FULL_RUN // run) if run < _FULL_RUN else 0

    def repairs(self, choice: Choice, role: int) -> Iterator[Choice]:
        yield choice
        if self.leader is not None:
            labelled = self.in_labels(choice)
            result = following(labelled[self.leader], labelled[role])
            yield self.from_labels(following(order, result) for order in labelled)

    def _wishes(self, choice: Choice) -> Iterator[tuple[int, Ints]]:
        """Roles, each with axes that it might gain by having minor."""
        yield from self.liked.items()
        if self.looped is not None:
            yield from ((self.looped, (axis,)) for axis in choice[self.looped][1:])

    def suggestions(self, choice: Choice) -> Iterator[Choice]:
        yield from super().suggestions(choice)
        for role, minor in self._wishes(choice):
            yield from self.repairs(_with_minor(choice, role, minor), role)


class Windowed(Along):
    """Goes through some operands a window at a time, and pays for each jump within one."""

    def __init__(
        self, dims: Sequence[Ints], maps: Sequence[AxisMap], liked: Sequence[Ints], strict: bool, touched: Touched
    ) -> None:
        super().__init__(dims, maps, liked, strict)
        self.touched = [(role, windows) for slot, windows in touched if (role := self.roles[slot]) is not None]

    def price(self, choice: Choice) -> int:
        total = 0
        for role, windows in self.touched:
            axes = long_axes(windows.dims)
            total += self._bytes_lost(windows, tuple(axes[at] for at in choice[role]), choice)
        return BYTE * total

    def _bytes_lost(self, windows: Windows, minor_to_major: Ints, choice: Choice) -> int:
        return windows.price(minor_to_major)

    def _wishes(self, choice: Choice) -> Iterator[tuple[int, Ints]]:
        yield from super()._wishes(choice)
        for role, windows in self.touched:
            sizes = [size for size, whole in zip(windows.sizes, windows.dims) if whole != 1]
            longest_first = sorted(choice[role], key=lambda at, sizes=sizes: -sizes[at])
            yield role, tuple(at for at in longest_first if sizes[at] > 1)

    def suggestions(self, choice: Choice) -> Iterator[Choice]:
        yield from super().suggestions(choice)
        if self.touched:  # a window moves fastest when it is contiguous on both sides, and one alone may gain nothing
            for role, minor in list(self._wishes(choice)):
                choice = _with_minor(choice, role, minor)
            yield from self.repairs(choice, self.touched[0][0])


class Gather(Windowed):
    """Reads no more of an operand than it gives, and reads in the order of its result."""

    def __init__(
        self, dims: Sequence[Ints], maps: Sequence[AxisMap], liked: Sequence[Ints], strict: bool, touched: Touched
    ) -> None:
        super().__init__(dims, maps, liked, strict, touched)
        self.volumes = [min(volume, math.prod(dims[-1])) for volume in self.volumes]

    def _bytes_lost(self, windows: Windows, minor_to_major: Ints, choice: Choice) -> int:
        result = self.roles[-1]
        if result is not None and result in self.liked and choice[result][0] not in self.liked[result]:
            return windows.price_across(minor_to_major[0])
        return windows.price(minor_to_major)


class Unrelated(Along):
    """Takes any orders, since no two axes share a label. It may still have axes that it likes minor."""

    def __init__(self, dims: Sequence[Ints], liked: Sequence[Ints]) -> None:
        fresh = itertools.count()
        maps = [tuple(next(fresh) for _ in sizes) for sizes in dims]
        super().__init__(dims, maps, liked, strict=True)
