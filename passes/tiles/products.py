"""A tile of a large product goes through what follows it, and through the next product, while it is in the cache.

Attention then holds no array of all its scores, and a bias and an activation take no pass over memory. The price is
that each tile packs again whatever operand it needs whole. So we count the cycles that each grid saves and costs, and
take the best one, if any pays.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence, Set
from typing import NamedTuple

from ...ir import ops
from ...ir.core.graph import Computation, Instruction
from ...ir.core.traits import Trait
from ...ir.ops.products import dot_axes
from ...ir.plan.machine import Machine
from ...ir.plan.target import Abilities
from ...ir.program.program import Program
from .grids import Grid, GridAxis
from .hidden_columns import HiddenColumns
from .padding import PaddedParts
from .region_loops import run_by_tiles
from .regions import GraphFacts, TiledRegion, grow, is_cheap

# Cycles for each byte: to write it or to read it beyond the second-level cache and beyond the last, and to pack it.
_LAST_LEVEL_CYCLES = 1 / 24
_MEMORY_CYCLES = 1 / 8
_PACKING_CYCLES = 1 / 16
_LAST_LEVEL = 8  # times the second
_PRODUCTS_IN_A_CYCLE = 128  # of one byte each
_STEP_CYCLES = 1500  # to set a product up
_USUAL_BLOCK = 256  # rows and columns for which a whole product packs its operands once
_LEAST_GAIN = 0.04  # of the products' own time
_EXTENTS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 512, 1024, 2048)
_VECTOR = 16
_ENOUGH_TILES = 16  # for threads to share. It is not their number, which must not change the order of a sum.
_MOST_IN_ORDER = 256  # partial sums that are added one after another
_EXPANDS = 4  # how many times larger than its sources a value must be, for us to make it twice
_SHALLOW = 128  # the longest sum of a product that is computed twice
_MOST_REMADE = 40  # ops


class _TilingChoice(NamedTuple):
    gain: float  # cycles
    seed: Instruction
    region: TiledRegion
    grid: Grid
    axes: Sequence[int]
    remade: Set[Instruction]  # see `_worth_remaking`


def tile_products(program: Program, computation: Computation) -> bool:
    abilities = program.target.abilities
    machine = abilities.machine
    products = [x for x in computation if x.has(Trait.CONTRACTS) and _seeds_at(x, machine)]
    if not products:
        return False
    facts = GraphFacts(computation, abilities)
    padding = PaddedParts(program, computation)
    written = set() if program.size_parameters else set(products)
    changed = False
    while products:
        x = products.pop(0)
        seeds = _seeds_at(x, machine) if x.parent else []
        expanding = (y for y in seeds if y is x or _EXPANDS * facts.source_sizes[y] <= y.shape.size)
        choices = (_best(seed, facts, padding, machine, may_remake=x in written) for seed in expanding)
        if (choice := next(filter(None, choices), None)) is None:
            continue
        if choice.remade:
            remade = _remake_for_later(choice, facts)
            products = sorted([*products, *remade], key=lambda y: facts.positions.get(y, 0))
            choice = _best(choice.seed, facts, padding, machine)
        if choice:
            padding.mask_inputs(choice.region, facts)
            _run(choice, facts, padding, abilities)
            facts.refresh()
        changed = True
    return changed


def _seeds_at(x: Instruction, machine: Machine) -> list[Instruction]:
    """A product's result or operands, if they do not fit in the cache."""
    values = [y for y in x.operands if is_cheap(y)] + [x]
    return [y for y in values if y.shape.nbytes > 2 * machine.second_level_bytes and x.shape.size]


def _grid_axes(seed: Instruction) -> Iterator[tuple[int, ...]]:
    """Major axes first. A product's rows and columns may each come before the other."""
    every = tuple(range(seed.shape.rank))
    orders = [every, every[:-2] + every[-1:]]
    if seed.op is ops.dot:
        left = dot_axes("lhs", seed.operands[0].shape.rank, seed.attrs)
        orders[1] = every[: len(left.batch)] + every[len(left.batch + left.free) :]
    long = [[axis for axis in order if seed.shape.dims[axis] > 1] for order in orders]
    yield from dict.fromkeys(tuple(order[: count + 1]) for order in long for count in range(len(order)))


def _best(
    seed: Instruction, facts: GraphFacts, padding: PaddedParts, machine: Machine, may_remake: bool = False
) -> _TilingChoice | None:
    choices = []
    for axes in _grid_axes(seed):
        if (region := grow(seed, axes, facts)) and padding.allows(region):
            remade = _worth_remaking(region, seed, facts) if may_remake else set()
            if not remade and _stops_short(region, seed):  # that value passes through memory, with tiles or without
                continue
            costs = _Costs(region._replace(outputs=[y for y in region.outputs if y[0] not in remade]), seed, machine)
            grids = _grids(region.units)
            choices += [_TilingChoice(costs.gain(grid), seed, region, grid, axes, remade) for grid in grids]
    paying = (choice for choice in choices if choice.gain > 0)
    return max(paying, key=lambda choice: _rank(choice, machine), default=None)


def _rank(choice: _TilingChoice, machine: Machine) -> tuple[int, bool, bool, bool, float]:
    """Memory comes first: a region that stops short leaves a large array behind, and every thread holds a tile."""
    region = choice.region
    products = sum(x.has(Trait.CONTRACTS) for x in region.followers)
    tile_bytes = choice.seed.shape.nbytes * math.prod(x.extent / x.units for x in choice.grid)
    keeps_nothing_large = all(x in choice.remade or x.shape.size < choice.seed.shape.size for x, _ in region.outputs)
    fits = tile_bytes <= machine.second_level_bytes
    return products, not _stops_short(region, choice.seed), keeps_nothing_large, fits, choice.gain


def _stops_short(region: TiledRegion, seed: Instruction) -> bool:
    """Whether it leaves both a large value and an unfinished reduction, as when scores wait for their row's maximum."""
    is_unfinished = any(x.op is ops.reduce and None in cut for x, cut in region.outputs)
    large = (x for x, _ in region.outputs if x.shape.size >= seed.shape.size)
    return is_unfinished and any(y.op.elementwise and y not in region.followers for x in large for y in x.users)


def _grids(units: Sequence[int]) -> Iterator[Grid]:
    """The last axis gets tiles of any size, the one before it of 1 or of a usual block, and the others of 1."""
    *outer, last = units
    extents = {GridAxis.near(last, size, min(size, _VECTOR)) for size in _EXTENTS if size < last}
    starts = [[GridAxis(size, 1) for size in outer]]
    if outer and outer[-1] >= _USUAL_BLOCK:
        starts += [[*starts[0][:-1], GridAxis.near(outer[-1], size * _USUAL_BLOCK, _VECTOR)] for size in (1, 2)]
    for start, along in itertools.product(starts, sorted(extents)):
        if along.count > 1:
            yield [*start, along]


class _Costs:
    def __init__(self, region: TiledRegion, seed: Instruction, machine: Machine) -> None:
        self._region = region
        self._cache = machine.second_level_bytes
        self._products = [(x, links) for (x, _), links in region.members.items() if x.has(Trait.CONTRACTS)]
        # Between two steps a value is written and read. Inside a fusion it is neither.
        stored = {y for x, _ in region.members if not is_cheap(x) and x.op is not ops.reduce for y in (x, *x.operands)}
        outputs = {x for x, _ in region.outputs}
        large = ((x, cut) for x, cut in region.members if not x.shape.is_tuple and x.shape.size >= seed.shape.size)
        self._stored = [(x, cut) for x, cut in large if x in stored and x not in outputs]
        self._seed = seed

    def _traffic(self, nbytes: float) -> float:
        """Cycles for each byte of values that take so much room together."""
        if nbytes <= self._cache * 0.75:
            return 0
        return _LAST_LEVEL_CYCLES if nbytes <= 2 * _LAST_LEVEL * self._cache else _MEMORY_CYCLES

    def gain(self, grid: Grid) -> float:
        tiles = math.prod(along.count for along in grid)
        share = math.prod(along.extent / along.units for along in grid)
        sizes = sorted(x.shape.nbytes for x, _ in self._stored)
        at_once = sum(sizes[-3:]) * 0.75
        saved = 2 * sum(sizes) * (self._traffic(at_once) - self._traffic(at_once * share))
        work = sum(x.shape.nbytes * x.reduction_size for x, _ in self._products) / _PRODUCTS_IN_A_CYCLE
        cost = work * (_LEAST_GAIN + tiles * share - 1) + tiles * _STEP_CYCLES * len(self._products)
        for x, links in self._products:
            for slot, y in enumerate(x.operands):
                repeats = [along for along, link in zip(grid, links) if link is None or link.operands[slot] is None]
                usual = math.prod(along.units for along in repeats) / _USUAL_BLOCK if x.op is ops.dot else 1
                cost += y.shape.nbytes * _PACKING_CYCLES * max(math.prod(a.count for a in repeats) - max(usual, 1), 0)
        for x, cut in self._region.outputs:
            parts = math.prod(along.count for along, axis in zip(grid, cut) if axis is None)
            is_trimmed = any(along.overlap for along, axis in zip(grid, cut) if axis is not None)
            cost += x.shape.nbytes * (
                2 * (parts - 1) * _LAST_LEVEL_CYCLES + 2 * is_trimmed * self._traffic(x.shape.nbytes)
            )
            if not is_cheap(x):  # it is copied to its place
                cost += x.shape.nbytes * _PACKING_CYCLES
        return saved - cost if tiles >= _ENOUGH_TILES // 4 else 0


def _worth_remaking(region: TiledRegion, seed: Instruction, facts: GraphFacts) -> set[Instruction]:
    """Large values that are read after the loop, as attention's are by its gradient, may be computed again there.

    Gives them with the large members that they are made from.
    """
    inside = {x for x, _ in region.members}
    kept = [x for x, _ in region.outputs if x.shape.size >= seed.shape.size]
    readers = [user for x in kept for user in x.users if user not in inside]
    cone = set(kept)
    for x, _ in reversed(region.members):
        if x in cone:
            cone.update(
                y for y in x.operands if y in inside and not y.shape.is_tuple and y.shape.size >= seed.shape.size
            )
    is_shallow = all(is_cheap(x) or (x.op is ops.dot and x.reduction_size <= _SHALLOW) for x in cone)
    sources = [y for x in cone for y in x.operands if y not in cone]
    expands = all(_EXPANDS * facts.source_sizes[y] <= seed.shape.size for y in sources)
    if not readers or len(cone) > _MOST_REMADE or not (is_shallow and expands) or _is_stored(kept, inside, facts):
        return set()
    return cone if min(map(facts.positions.__getitem__, readers)) > facts.positions[region.last] else set()


def _is_stored(kept: Sequence[Instruction], inside: Set[Instruction], facts: GraphFacts) -> bool:
    """Whether one of these, or as large a value that later ops make of them, is needed whole in any case."""
    large = list(kept)
    for x in large:
        readers = [user for user in x.users if user not in inside]
        if x.is_root or not all(map(facts.links, readers)):
            return True
        if len(large) < _MOST_REMADE:
            large += [y for y in readers if is_cheap(y) and y.shape.size >= x.shape.size and y not in large]
    return False


def _remake_for_later(choice: _TilingChoice, facts: GraphFacts) -> list[Instruction]:
    """Gives the products among the copies."""
    cone = choice.remade
    inside = {x for x, _ in choice.region.members}
    readers = [user for x in cone for user in x.users if user not in inside]
    first = min(readers, key=facts.positions.__getitem__)
    copies = {y: y for x in cone for y in x.operands if y not in cone}
    facts.computation.copy_in(sorted(cone, key=facts.positions.__getitem__), copies, first)
    for reader in readers:
        reader.set_operands([copies[y] if y in cone else y for y in reader.operands])
    facts.refresh()
    return [copies[x] for x in cone if x.op is ops.dot]


def _run(choice: _TilingChoice, facts: GraphFacts, padding: PaddedParts, abilities: Abilities) -> None:
    """Where a sum would have many parts, threads share a coarser grid, within whose tiles the parts run in order."""
    _, seed, region, grid, axes, _ = choice
    *outer, last = grid
    pieces = max(math.ceil(_ENOUGH_TILES / math.prod(along.count for along in outer)), last.count // _MOST_IN_ORDER)
    if not any(cut[-1] is None for _, cut in region.outputs) or last.count < 2 * pieces:
        run_by_tiles(region, grid, hidden=HiddenColumns.of(region, facts, padding), padding=padding)
        return
    coarse = GridAxis.near(last.units, math.ceil(last.units / pieces), last.extent if not last.overlap else 1)
    inner_seed = run_by_tiles(region, [*outer, coarse], padding=padding)[seed]
    assert inner_seed.parent is not None
    if inner := grow(inner_seed, axes[-1:], GraphFacts(inner_seed.parent, abilities)):
        run_by_tiles(inner, [GridAxis.near(coarse.extent, last.extent, _VECTOR)], in_order=True)
