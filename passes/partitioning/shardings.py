"""Shardings: how each axis of an array is split among devices."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ...ir.core.graph import Instruction
from ...ir.support.errors import BadValue
from ...ir.types.layout import ceil_div
from ...ir.types.shape import Shape

_NUMBERS = r"\d{1,9}(?:,\d{1,9})*"
_ONE_ARRAY = re.compile(r"\{(?:replicated|maximal|manual|unknown|unreduced|devices=[^{}]*)")
_TILED = re.compile(rf"\{{devices=\[({_NUMBERS})\](?:<=\[({_NUMBERS})\](?:T\(({_NUMBERS})\))?|({_NUMBERS}))")
_MOST_DEVICES = 1 << 20


class MeshAxis(NamedTuple):
    """A prime factor of the mesh. Along it, `size` devices have numbers that are `stride` apart.

    `{devices=[4,2]<=[8]}` splits the rows along (4, 2) and (2, 2), and the columns along (1, 2).
    """

    stride: int
    size: int


Split = tuple[MeshAxis, ...]  # of one axis of an array, major first
Sharding = tuple[Split, ...]


def replicated(shape: Shape) -> Sharding:
    return ((),) * shape.rank


def parts_of(split: Iterable[MeshAxis]) -> int:
    return math.prod(axis.size for axis in split)


def local_shape(shape: Shape, sharding: Sharding) -> Shape:
    """What one device holds. Where the parts are uneven, each has room for the largest."""
    if not any(sharding):
        return shape
    return Shape(shape.dtype, [ceil_div(n, parts_of(split)) for n, split in zip(shape.dims, sharding)], shape.layout)


def written_shardings(x: Instruction) -> list[Sharding | None]:
    """One for each leaf of its value, or None where the text leaves the choice open."""
    leaves = x.shape.leaves()
    texts = _ONE_ARRAY.findall(x.annotations.get("sharding", "").replace(" ", ""))
    if len(texts) != len(leaves):
        texts = (texts if len(texts) == 1 else [""]) * len(leaves)
    found: list[Sharding | None] = []
    for leaf, text in zip(leaves, texts):
        if not text.startswith("{devices") or not leaf.is_static:
            found.append(replicated(leaf) if text in ("{replicated", "{maximal") and leaf.is_static else None)
            continue
        splits = _splits(text)
        if splits is None or len(splits) < leaf.rank:
            raise BadValue(f"the sharding {x.annotations['sharding'][:100]} does not fit {leaf}", x.location)
        found.append(splits[: leaf.rank])
    return found


def written_meshes(x: Instruction) -> Iterator[Split]:
    """For each of its tiled shardings, all the axes of the mesh, with those along which it is replicated."""
    for text in _ONE_ARRAY.findall(x.annotations.get("sharding", "").replace(" ", "")):
        yield tuple(axis for split in _splits(text) or () for axis in split)


@functools.lru_cache(maxsize=256)
def _splits(text: str) -> Sharding | None:
    match = _TILED.match(text)
    if not match:
        return None
    tiles, mesh, order, listed = ([int(n) for n in group.split(",")] if group else [] for group in match.groups())
    count = math.prod(tiles)
    if not 0 < count <= _MOST_DEVICES or count != (len(listed) or math.prod(mesh)):
        return None
    try:
        devices = np.reshape(listed or np.arange(count).reshape(mesh).transpose(order or range(len(mesh))), tiles)
    except ValueError:
        return None
    return tuple(_mesh_axes(np.moveaxis(devices, axis, 0).reshape(size, -1)[:, 0]) for axis, size in enumerate(tiles))


def _mesh_axes(devices: np.ndarray) -> Split:
    """From the devices along one axis of the tiles: [0, 4, 1, 5] has a minor axis (4, 2), and a major one (1, 2)."""
    count = len(devices)
    if count == 1:
        return ()
    stride = int(devices[1] - devices[0])
    evenly_spaced = int(np.cumprod(devices - devices[0] == stride * np.arange(count)).sum())
    run = math.gcd(evenly_spaced, count)
    size = next(n for n in range(2, count + 1) if (run if run > 1 else count) % n == 0)
    return (*_mesh_axes(devices[::size]), MeshAxis(stride, size))
