"""Conditions under which small programs take the paths of large ones, and mistakes show. None may change a result."""

import contextlib
import dataclasses
import functools
import importlib
import pkgutil
import sys
from unittest import mock

import llvmlite.binding as llvm
import numpy as np
from properties import fenced

from minormajor.ir.plan.machine import Machine
from minormajor.ir.plan.target import with_abilities
from minormajor.ir.values import memory
from minormajor.runtime.host import workspaces
from minormajor.runtime.llvm import engine
from minormajor.runtime.native import lowerings

# By folder, each threshold that only chooses between right ways, and a value that small arrays pass.
# One that a shared kernel has built in does not belong here, since those are compiled once in a process.
THRESHOLDS = {
    "passes.buffers": {"_WORTH_REUSING": 1, "BARRIER": 1, "_LEAST_GAIN": 0},
    "passes.cleanup": {"_SMALLER": 1, "SMALL": 2},
    "passes.fusion": {
        "WORTH_RECOMPUTING": 1,
        "_NEGLIGIBLE": 2,
        "_SMALLER": 1,
        "_LEAST_BYTES": 1,
        "_MAX_VIEWS_IN_A_ROW": 2,
        "TILE_LIMIT": 32,
        "MAX_MEMBERS": 5,
    },
    "passes.lower": {"_LARGE": 2, "_LONG_SUM": 4, "_SHORTEST_ROW": 2, "_MOST_READ": 1},
    "runtime.codegen": {
        "_THREADED_COPY": 16,
        "_WORK_BETWEEN_POLLS": 256,
        "_MOST_ON_STACK": 0,
        "_MOST_FOR_IDLE_THREADS": 0,
        "_OWN_TASKS": 0,
    },
    "runtime.library": {"_WIDE_ROW": 8, "_SPARE_CANDIDATES": 2, "_SHORTEST_SHARE": 2, "_SHORTEST_PIECE": 2},
    "runtime.llvm": {"_PART_LINES": 50},
    "runtime.loops": {
        "PARALLEL_WORK": 1,
        "_CACHED_TILE": 16,
        "_WIDE_TILE": 64,
        "_STREAMED_TILE": 32,
        "_SHORTEST_RUN": 8,
        "_ENOUGH_TILES": 2,
        "_MOST_PARTIALS": 3,
        "_LONGEST_SUM": 8,
        "_LARGEST_TILE": 256,
        "_PREFETCH_FROM": 1,
        "_CALLS_UP_TO": 1,
        "_FITS_32_BITS": 1,
        "_OWNED_FROM": 1,
        "_WORTH_KEEPING": 1,
        "_INTERIOR_FROM": 1,
        "_UNROLLED_FROM": 4,
        "_OVERLAPPED_FROM": 1,
        "_DRAWN_FROM": 1,
        "_UNROLLED_WITH_TAIL_FROM": 8,
        "_SHORT_SUM": 2,
        "TINY": 1,
        "UNROLLED_BOX": 1,
        "_MOST_JOINED": 2,
        "_SMALL_DOT": 1,
        "_TINY_MATRICES": 1,
    },
    "runtime.native": {
        "_TINY": 2,
        "_TABLE_FROM": 1,
        "_STEPS_PER_FUNCTION": 2,
        "_POLL_EVERY": 1,
        "_HASTY_SHARE": 1e6,
        "_MOST_INLINED_VECTORS": 0,
    },
    "runtime.numpy": {"TILE": 64},
    "runtime.products": {"_CYCLES_PER_TASK": 20, "_COPIED_PER_TASK": 16, "_FILLED_ALONE": 16, "_SMALL_PART": 1024},
}

# The same for tiles and shared trips, which come about only if all of these are shrunk together.
TILING = {
    "passes.buffers": {
        "_LEAST_WORK": 0,
        "_EVEN_ENOUGH": 0,
        "WORTH_ROTATING": 600,
        "_WORTH_STOPPING": 0,
        "BARRIER": 1,
        "_LEAST_GAIN": 0,
    },
    "passes.fusion": {"_LEAST_BYTES": 1},
    "passes.tiles": {
        "_LARGE": 16,
        "_LEAST_WORK": 0,
        "_WORTH_COPYING": 0,
        "_STACKED": 2,
        "_VECTOR": 4,
        "_TILE": 24,
        "_DIVERGENT_TILE": 12,
        "_STEP_WORK": 0,
        "_PACKING_WORK": 0,
        "_STEP_CYCLES": 0,
        "_PACKING_CYCLES": 0,
        "_USUAL_BLOCK": 8,
        "_ENOUGH_TILES": 4,
        "_EXPANDS": 1,
        "_SMALLER": 1,
        "_FEWEST_COLUMNS": 8,
        "_FEW_SOURCES": 1,
        "_ALIGNED": 2,
    },
    "runtime.loops": {"_SMALL_DOT": 1, "_TINY_MATRICES": 1},
}

# Older CPUs than the levels of `MINORMAJOR_CPU`, by the start of each feature's name that they lack.
OLDER_CPUS = {
    "sse2": ("sse3", "ssse3", "sse4", "avx", "amx", "fma", "f16c", "popcnt", "lzcnt", "bmi", "vaes", "vpclmul"),
    "avx": ("avx2", "avx5", "avx1", "avxv", "avxn", "avxi", "amx", "fma", "f16c", "vaes", "vpclmul"),
    "avx512f": ("avx512b", "avx512d", "avx512v", "avx512i", "avx512fp", "avx10", "amx"),
}
_ARM = Machine("aarch64-unknown-linux-gnu", "neoverse-n1", frozenset({"neon"}))


@functools.cache
def holders_of(folder, name):
    """The modules that define the threshold, or have imported it from there."""
    package = importlib.import_module(f"minormajor.{folder}")
    inside = pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    owners = [module for found in inside if name in vars(module := importlib.import_module(found.name))]
    if name.startswith("_"):
        return owners
    ours = [module for path, module in list(sys.modules.items()) if path.startswith("minormajor.")]
    return [module for module in ours if any(vars(module).get(name) is getattr(x, name) for x in owners)]


@contextlib.contextmanager
def shrunk_thresholds(rng, share):
    """Each is shrunk with this chance, so that paths meet which large arrays alone would keep apart."""
    with contextlib.ExitStack() as stack:
        for folder, thresholds in THRESHOLDS.items():
            for name, value in thresholds.items():
                for module in holders_of(folder, name) if rng.random() < share else ():
                    stack.enter_context(mock.patch.object(module, name, value))
        yield


def without_rewrite(rewrite):
    """Native code must then run the op as it is, or leave it to the host."""
    abilities = lowerings.TARGET.abilities
    fewer = dataclasses.replace(abilities, rewrites=abilities.rewrites - {rewrite})
    return mock.patch.object(lowerings, "TARGET", with_abilities(lowerings.TARGET, fewer))


@contextlib.contextmanager
def poisoned_memory(byte=0xA5):
    """The arena, scratch and results start full of this byte in every call. A large one ends at a guard page."""
    empty = np.empty

    def poisoned(*args, **kwargs):
        array = empty(*args, **kwargs)
        if not array.dtype.hasobject:
            array.ravel("K").view(np.uint8).fill(byte)
        return array

    def fresh(nbytes):
        return fenced(poisoned(memory.aligned_size(nbytes), np.uint8), at_end=True)[:nbytes]

    memory.ALLOCATOR.trim(0)
    workspaces._idle_blocks.clear()
    with (
        mock.patch.object(np, "empty", poisoned),
        mock.patch.multiple(memory, _aligned=fresh, _KEPT_FROM=sys.maxsize),
        mock.patch.multiple(workspaces, PRIVATE_UP_TO=0, KEPT_UP_TO=0),
    ):
        yield


def older_cpu(name):
    host = engine._detected()
    lacking = frozenset(feature for feature in host.features if host.is_x86 and feature.startswith(OLDER_CPUS[name]))
    older = host._replace(features=host.features - lacking, absent=host.absent | lacking)
    return mock.patch.object(engine, "_detected", lambda: older)


def arm_cpu():
    """Its code can be compiled anywhere, though not run."""
    engine._detected()
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return mock.patch.object(engine, "_detected", lambda: _ARM)
