"""Which combinations of layouts an op can run on with no copy, and how much strided access each one costs.

Only axes longer than 1 show in memory, so an `Order` ranks those alone, numbered from 0. Operands and results
that must share an order have the same role, and a `Choice` holds one order for each role.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

from ...ir import ops
from ...ir.core.graph import Instruction, leaves_in
from ...ir.core.registry import Layouts, Op
from ...ir.core.traits import AxisMap
from ...ir.ops.products import DotAxes, dot_axes
from ...ir.types.layout import Layout, layout_of, row_major
from ...ir.types.shape import Ints, Shape, physical_order

Order = tuple[int, ...]
Choice = tuple[Order, ...]
Pins = Sequence[Layout | None]

SMALL = 4096  # elements: an array this small stays in cache, so its strides cost nothing
_STRIDED = 4  # what reading an element through a stride costs, where reading it in order costs 1
_SHORT_RUN = 16  # inner loops shorter than this do not fill the vector units
_LEAST_LOOPED_ROWS = 32  # a dot may loop over free axes that do not merge, if each matrix keeps this many rows


def long_axes(dims: Ints) -> Ints:
    return () if 0 in dims else tuple(axis for axis, size in enumerate(dims) if size != 1)


@functools.lru_cache(maxsize=8192)
def order_in(shape: Shape) -> Order:
    """The order that a shape has. It is () where all layouts are alike, or where a size is unknown."""
    axes = long_axes(shape.dims) if shape.is_static else ()
    return tuple(map(axes.index, physical_order(shape))) if len(axes) > 1 else ()


@functools.lru_cache(maxsize=8192)
def with_order(shape: Shape, order: Order) -> Shape:
    """The inverse of `order_in`. Axes of size 1 stay where row-major order has them."""
    if shape.dims is None:
        return shape
    axes = long_axes(shape.dims) if order else ()
    placed = (axes[at] for at in order)
    return shape.with_layout(tuple(next(placed) if axis in axes else axis for axis in plain_order(shape.rank)))


def plain_order(rank: int) -> Order:
    return row_major(rank).minor_to_major


def pins_of(instruction: Instruction) -> tuple[Pins, Pins] | None:
    """The layouts that an op insists on, for its operands' leaves and its result's. None among them means any."""
    op, attrs = instruction.op, instruction.attrs
    if op is ops.infeed:
        return [None], [*(leaf.layout for leaf in attrs["shape"].leaves()), None]
    if op.layouts is Layouts.DECLARED:
        return [layout_of(attrs.get("operand_order", attrs["order"]))], [layout_of(attrs["order"])]
    if op.layouts is Layouts.ROW_MAJOR:
        operands, results = leaves_in(instruction.operands), instruction.shape.leaves()
        return [row_major(leaf.rank or 0) for leaf in operands], [row_major(leaf.rank or 0) for leaf in results]
    if callable(op.layouts) and all(x.shape.is_static for x in instruction.operands):
        sides = op.layouts(*(x.shape.without_layout() for x in instruction.operands), **attrs)
        needs, gives = ([x if x is None or isinstance(x, Layout) else Layout(x) for x in side] for side in sides)
        return needs, gives
    return None


class Rule:
    """The base allows every choice at no cost. A rule is compared by identity, so that `fit` is cheap to cache."""

    roles: tuple[int | None, ...] = ()  # of each operand's leaves, then the result's; None if it has no order
    start: Choice = ()

    def allows(self, choice: Choice) -> bool:
        return True

    def penalty(self, choice: Choice) -> int:
        """The cost of strided access, in elements."""
        return 0

    def repairs(self, choice: Choice, role: int) -> Iterable[Choice]:
        """Choices close to this one that keep the order of `role`."""
        return (choice,)

    def suggestions(self, choice: Choice) -> Iterable[Choice]:
        """Choices that may have a lower penalty."""
        return (other for role in range(len(choice)) for other in self.repairs(choice, role))


class _Pinned(Rule):
    def repairs(self, choice: Choice, role: int) -> Iterable[Choice]:
        return ()


SAME, PINNED = Rule(), _Pinned()


@functools.lru_cache(maxsize=16384)
def fit(rule: Rule, choice: Choice, role: int, order: Order, eager: bool) -> Choice | None:
    """The allowed choice that gives `role` this order with the fewest changes, or if `eager` the least penalty."""

    def rank(other: Choice) -> tuple[int, int]:
        return penalty(rule, other) if eager else 0, sum(new != old for new, old in zip(other, choice))

    return min(filter(rule.allows, rule.repairs(_replaced(choice, role, order), role)), key=rank, default=None)


@functools.lru_cache(maxsize=16384)
def penalty(rule: Rule, choice: Choice) -> int:
    return rule.penalty(choice)


@functools.lru_cache(maxsize=4096)
def improvements(rule: Rule, choice: Choice) -> list[Choice]:
    """The suggestions that are allowed and have a lower penalty, best first."""
    costs = {other: penalty(rule, other) for other in dict.fromkeys(rule.suggestions(choice)) if rule.allows(other)}
    return sorted((other for other in costs if costs[other] < penalty(rule, choice)), key=costs.__getitem__)


def _replaced(choice: Choice, role: int, order: Order) -> Choice:
    return (*choice[:role], order, *choice[role + 1 :])


class _Labelled(Rule):
    """A rule that gives the same label to axes that run together."""

    def __init__(self, labels: Sequence[Ints]) -> None:
        self.labels = labels  # for each role, of each long axis
        self.start = tuple(plain_order(len(names)) for names in labels)

    def named(self, choice: Choice) -> list[Ints]:
        return [tuple(names[at] for at in order) for names, order in zip(self.labels, choice)]

    def numbered(self, named: Iterable[Iterable[int]]) -> Choice:
        return tuple(tuple(map(names.index, order)) for names, order in zip(self.labels, named))


def _following(order: Ints, leader: Ints) -> Ints:
    """`order`, with the labels that it shares with `leader` ranked as they are there."""
    shared = (label for label in leader if label in order)
    return tuple(next(shared) if label in leader else label for label in order)


class _Along(_Labelled):
    """Operands keep the result's order on the axes that they share with it: strictly, or else at a penalty."""

    def __init__(self, dims: Sequence[Ints], maps: Sequence[AxisMap], minor: Sequence[Ints], strict: bool) -> None:
        ports = [
            {-1 - axis if to[axis] is None else to[axis] or 0: sizes[axis] for axis in long_axes(sizes)}
            for sizes, to in zip(dims, maps)
        ]
        distinct = {tuple(port): port for port in ports if len(port) > 1}
        super().__init__(list(distinct))
        self.roles = tuple(self.labels.index(tuple(port)) if len(port) > 1 else None for port in ports)
        self.strict, self.result, self.sizes = strict, self.roles[-1], list(distinct.values())
        self.volumes = [math.prod(sizes.values()) for sizes in self.sizes]
        self.shared = {label for port in ports[:-1] for label in port if label in ports[-1]}
        self.minor: dict[int, Ints] = {}
        for role, sizes, axes in zip(self.roles, dims, minor):
            if role is not None and (long := [axis for axis in axes if sizes[axis] != 1]):
                self.minor[role] = tuple(map(long_axes(sizes).index, long))
        # A broadcast or a reduction loops over its larger side, in runs of axes that the smaller one has or lacks.
        self.looped = None if strict or minor or not distinct else self.volumes.index(max(self.volumes))

    def _astray(self, choice: Choice) -> Iterator[int]:
        if self.result is not None and self.shared and len(choice) > 1:
            named = self.named(choice)
            for role, order in enumerate(named):
                if role != self.result and order != _following(order, named[self.result]):
                    yield min(self.volumes[role], self.volumes[self.result])

    def allows(self, choice: Choice) -> bool:
        return not self.strict or not any(self._astray(choice))

    def penalty(self, choice: Choice) -> int:
        if max(self.volumes, default=0) <= SMALL:
            return 0
        strided = sum(self._astray(choice))
        strided += sum(self.volumes[role] for role, axes in self.minor.items() if choice[role][0] not in axes)
        if self.looped is None:
            return _STRIDED * strided
        _, inner = next(itertools.groupby(self.named(choice)[self.looped], self.shared.__contains__))
        run = math.prod(self.sizes[self.looped][label] for label in inner)
        return _STRIDED * strided + self.volumes[self.looped] * (_SHORT_RUN // run if run < _SHORT_RUN else 0)

    def repairs(self, choice: Choice, role: int) -> Iterator[Choice]:
        yield choice
        if self.result is not None and self.shared and len(choice) > 1:
            named = self.named(choice)
            leader = _following(named[self.result], named[role])
            yield self.numbered(_following(order, leader) for order in named)

    def suggestions(self, choice: Choice) -> Iterator[Choice]:
        yield from super().suggestions(choice)
        wishes = list(self.minor.items())
        if self.looped is not None:
            wishes += [(self.looped, (at,)) for at in choice[self.looped][1:]]
        for role, axes in wishes:
            order = (*axes, *(at for at in choice[role] if at not in axes))
            yield from self.repairs(_replaced(choice, role, order), role)


class _Picking(_Along):
    """Reads no more of an operand than it gives."""

    def __init__(self, dims: Sequence[Ints], maps: Sequence[AxisMap], minor: Sequence[Ints], strict: bool) -> None:
        super().__init__(dims, maps, minor, strict)
        self.volumes = [min(volume, math.prod(dims[-1])) for volume in self.volumes]


class _Free(_Along):
    """Takes any layouts, and may have axes that it likes minor."""

    def __init__(self, dims: Sequence[Ints], minor: Sequence[Ints]) -> None:
        label = itertools.count()
        super().__init__(dims, [tuple(next(label) for _ in sizes) for sizes in dims], minor, strict=True)


class _Reshape(Rule):
    """Axes that split or merge must lie together, in row-major order. Such groups may come in any order."""

    def __init__(self, *dims: Ints) -> None:
        sizes = [[size for size in side if size != 1] for side in dims]
        ends = [list(itertools.accumulate(side, lambda a, b: a * b)) for side in sizes]
        cuts = sorted({*ends[0]} & {*ends[1]})
        self.groups = [[sum(cut < end for cut in cuts) for end in side] for side in ends if len(side) > 1]
        self.start = tuple(plain_order(len(side)) for side in self.groups)
        role = itertools.count()
        self.roles = tuple(next(role) if len(side) > 1 else None for side in sizes)

    def repairs(self, choice: Choice, role: int) -> Iterator[Choice]:
        ranked = list(dict.fromkeys(self.groups[role][at] for at in choice[role]))
        repaired = tuple(
            tuple(sorted(order, key=lambda at, side=side: (ranked.index(side[at]), -at)))
            for order, side in zip(choice, self.groups)
        )
        if repaired[role] == choice[role]:
            yield repaired

    def allows(self, choice: Choice) -> bool:
        return choice in self.repairs(choice, 0)


def _adjacent(order: Ints, run: Ints) -> bool:
    start = order.index(run[0]) if run else 0
    return order[start : start + len(run)] == run


class _Dot(_Labelled):
    """BLAS takes stacks of matrices that have a unit stride on one of their two axes."""

    # The groups that are the two axes of the left operand's, the right operand's and the result's matrices.
    _ROWS, _COLUMNS, _INNER = range(3)
    _SIDES = ((_INNER, _ROWS), (_COLUMNS, _INNER), (_COLUMNS, _ROWS))

    def __init__(self, lhs: Ints, rhs: Ints, left: DotAxes, right: DotAxes) -> None:
        twins = dict(zip(right.batch + right.contracting, left.batch + left.contracting))
        theirs = [twins.get(axis, len(lhs) + axis) for axis in range(len(rhs))]
        self.size = {**dict(enumerate(lhs)), **dict(zip(theirs, rhs))}
        columns = tuple(theirs[axis] for axis in right.free)
        sides = (range(len(lhs)), theirs, left.batch + left.free + columns)
        super().__init__([tuple(label for label in side if self.size[label] != 1) for side in sides])
        self.groups = (left.free, columns, left.contracting)
        self.roles = tuple(role if len(names) > 1 else None for role, names in enumerate(self.labels))
        candidates = (other for role in (2, 0, 1) for other in self.repairs(self.start, role))
        self.start = next(filter(self.allows, candidates), None) or self.numbered(self._gathered(self.start, 2))

    def _volume(self, labels: Iterable[int]) -> int:
        return math.prod(self.size[label] for label in labels)

    def _matrix_axes(self, named: list[Ints]) -> list[tuple[Ints, Ints]]:
        """For each group, the minor axes that merge in both arrays that hold it, and the others."""
        found = []
        for number, group in enumerate(self.groups):
            first, second = (order for order, side in zip(named, self._SIDES) if number in side)
            axes = tuple(label for label in first if label in group)
            count = max(n for n in range(len(axes) + 1) if _adjacent(first, axes[:n]) and _adjacent(second, axes[:n]))
            found.append((axes[:count], axes[count:]))
        return found

    def allows(self, choice: Choice) -> bool:
        named = self.named(choice)
        if not (self.groups[self._ROWS] or self.groups[self._COLUMNS]):  # a sum of products, with no matrix in it
            inner = ([label for label in order if label in self.groups[self._INNER]] for order in named[:2])
            return next(inner) == next(inner)
        *free, (_, split) = axes = self._matrix_axes(named)
        if split or any(looped and self._volume(merged) < _LEAST_LOOPED_ROWS for merged, looped in free):
            return False
        runs = ((order, axes[a][0], axes[b][0]) for order, (a, b) in zip(named, self._SIDES))
        return all(order[0] in (first[0], second[0]) for order, first, second in runs if first and second)

    def penalty(self, choice: Choice) -> int:
        lhs, rhs, _ = volumes = [self._volume(names) for names in self.labels]
        if max(volumes) <= SMALL:
            return 0
        named = self.named(choice)
        (_, rows), (_, columns), (_, split) = self._matrix_axes(named)
        repacked = (self._volume(rows) - 1) * rhs + (self._volume(columns) - 1) * lhs + (lhs if split else 0)
        batch_minor = (order and not any(order[0] in group for group in self.groups) for order in named)
        return repacked + _STRIDED * sum(volume for volume, strided in zip(volumes, batch_minor) if strided)

    def _gathered(self, choice: Choice, leader: int) -> list[Ints]:
        """Each array as a plain stack of matrices, with each group in the order that `leader` has for it."""
        named = self.named(choice)
        ranked = dict.fromkeys(itertools.chain(named[leader], *named))
        gathered = []
        for order, side in zip(named, self._SIDES):
            runs = [[label for label in ranked if label in self.groups[number]] for number in side]
            if order and order[0] in runs[1]:
                runs.reverse()
            gathered.append(tuple(dict.fromkeys(itertools.chain(*runs, order))))
        return gathered

    def repairs(self, choice: Choice, role: int) -> Iterable[Choice]:
        options = zip(choice, self.numbered(self._gathered(choice, role)))
        return itertools.product(*(pair[:1] if at == role else dict.fromkeys(pair) for at, pair in enumerate(options)))

    def suggestions(self, choice: Choice) -> Iterator[Choice]:
        yield from super().suggestions(choice)
        yield from (self.numbered(self._gathered(choice, role)) for role in range(3))


@functools.lru_cache(maxsize=4096)
def _cached(kind: type, *arguments: object) -> Rule:
    return kind(*arguments)


def rule_of(instruction: Instruction, leaves: Sequence[Shape]) -> Rule:
    """The rule of an op that has no pins. `leaves` are its operands' and then its result's, all static."""
    op: Op = instruction.op
    dims = tuple([leaf.dims for leaf in leaves])
    if op.layouts is Layouts.BITCAST:
        return _cached(_Reshape, *dims)
    if op.layouts is Layouts.MATRIX and not any(0 in sizes for sizes in dims):
        sides = (dot_axes(side, len(sizes), instruction.attrs) for side, sizes in zip(("lhs", "rhs"), dims))
        return _cached(_Dot, *dims[:2], *sides)
    minor = ()
    if op.minor_axes:
        minor = tuple(map(tuple, op.minor_axes(*(x.shape for x in instruction.operands), **instruction.attrs)))
    if op.layouts in (Layouts.ALONG, Layouts.NEAR):
        maps = instruction.axis_maps()
        maps = (*maps, *(tuple(range(len(sizes))) for sizes in dims[len(maps) :]))
        return _cached(_Picking if op is ops.gather else _Along, dims, maps, minor, op.layouts is Layouts.ALONG)
    return _cached(_Free, dims, minor)
