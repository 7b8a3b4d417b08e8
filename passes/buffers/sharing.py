"""Merging buffers whose lives do not overlap."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Container, Iterable
from typing import NamedTuple

from ...ir.plan.buffers import Buffer, Move
from ...ir.types.dtypes import DType
from ...ir.types.shape import Shape
from .lives import Timeline

BufferPair = tuple[Buffer, Buffer]


class _LiveRange(NamedTuple):
    first: int
    last: int
    number: int  # of the buffer that it was at first


class Sharing:
    """Sets of buffers that have become one. `in_place` holds each (read, written) that may meet at one step."""

    def __init__(self, buffers: list[Buffer], timeline: Timeline, in_place: Container[BufferPair]) -> None:
        self._buffers = buffers
        self._timeline = timeline
        self._in_place = in_place
        self._numbers = {buffer: number for number, buffer in enumerate(buffers)}
        self._merged: dict[Buffer, Buffer] = {}
        self._lives: dict[Buffer, list[_LiveRange]] = {}  # sorted

    def find(self, buffer: Buffer) -> Buffer:
        """The one that stands for its set."""
        while buffer in self._merged:
            buffer = self._merged[buffer]
        return buffer

    def needed(self, moves: Iterable[Move]) -> list[Move]:
        """Those that still go from one buffer to another."""
        found = (Move(self.find(source), self.find(target), shape) for source, target, shape in moves)
        return [move for move in found if move.source is not move.target]

    def unite(self, a: Buffer, b: Buffer) -> Buffer:
        a, b = self.find(a), self.find(b)
        few, many = sorted((self._lives_of(a), self._lives_of(b)), key=len)
        for life in few:
            bisect.insort(many, life)
        keep, drop = (a, b) if a.kind == "result" or (b.kind != "result" and many is self._lives[a]) else (b, a)
        self._merged[drop] = keep
        self._lives[keep] = many
        keep.live = min(a.live[0], b.live[0]), max(a.live[1], b.live[1])
        return keep

    def unite_if_possible(self, a: Buffer, b: Buffer) -> None:
        a, b = self.find(a), self.find(b)
        movable = {a.kind, b.kind} in ({"arena"}, {"arena", "result"}, {"private"})
        if a is not b and movable and self._may_share(a, b):
            self.unite(a, b)

    def donate(self, donated: list[Buffer], results: list[Buffer]) -> None:
        """Each argument, as it dies, goes to the next result of its shape to be born.

        That may be in a branch, though a later branch still reads the argument.
        """
        deaths = {argument: self._lives_of(argument)[0].last for argument in donated if self.find(argument) is argument}
        waiting: defaultdict[Shape, list[tuple[int, int]]] = defaultdict(list)
        free = (at for at, result in enumerate(results) if deaths and result.donor is None)
        for birth, at in sorted((self._lives_of(results[at])[0].first, at) for at in free):
            waiting[results[at].shape].append((birth, at))
        for argument in sorted(deaths, key=deaths.__getitem__):
            alike = waiting[argument.shape]
            for place in range(bisect.bisect_left(alike, (deaths[argument], 0)), len(alike)):
                if self.donate_if_possible(argument, results[alike[place][1]]):
                    del alike[place]
                    break

    def donate_if_possible(self, argument: Buffer, target: Buffer) -> bool:
        """To the result that `target` has become one with, if there is any."""
        result = self.find(target)
        are_free = self.find(argument) is argument and result.kind == "result" and result.donor is None
        fits = argument.shape == result.shape and not argument.shape.dtype.hasobject
        if are_free and fits and self._may_share(argument, result):
            self.unite(result, argument).donor = argument.index
            return True
        return False

    def reuse_for_temporaries(self, outputs: Iterable[Buffer]) -> None:
        """Let values of the arena stay in these buffers, while those hold nothing."""
        alike: defaultdict[tuple[DType, int], list[Buffer]] = defaultdict(list)
        for output in outputs:
            alike[output.shape.dtype, output.shape.size].append(output)
        for buffer in self._buffers if alike else ():
            for output in alike.get((buffer.shape.dtype, buffer.shape.size), ()):
                if self.find(buffer).kind != "arena":
                    break
                self.unite_if_possible(buffer, output)

    def _lives_of(self, buffer: Buffer) -> list[_LiveRange]:
        if buffer not in self._lives:
            self._lives[buffer] = [
                _LiveRange(*stretch, self._numbers[buffer]) for stretch in self._timeline.stretches(buffer)
            ]
        return self._lives[buffer]

    def _may_share(self, a: Buffer, b: Buffer) -> bool:
        few, many = sorted((self._lives_of(a), self._lives_of(b)), key=len)
        for life in few:
            at = bisect.bisect(many, life)
            if (at > 0 and self._clash(many[at - 1], life)) or (at < len(many) and self._clash(life, many[at])):
                return False
        return True

    def _clash(self, early: _LiveRange, late: _LiveRange) -> bool:
        if early.last == late.first:
            return (self._buffers[early.number], self._buffers[late.number]) not in self._in_place
        return early.last > late.first
