"""What `compare` is given, run on each side."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import optree

from ....ir.core.graph import walk
from ....ir.program.program import Program
from ....ir.types.dtypes import KIND, real_type
from ....ir.types.tuples import leaves_of
from ...graphs.arrays.dispatch import Watcher
from ...jit.tracing import WEAK, argument_array
from ..rendering.progress import progress
from ..subjects.subject import Subject, subject_of
from . import graphs, sides
from .sides import EAGER, JIT, Evaluator

_FEW_OPS = 200  # XLA takes about 40 ms to compile each, of which one in five differs from all before it


@dataclass(frozen=True)
class Executions:
    written: Program  # static, with a flat tuple of results, and before any pass
    history: tuple[Any, ...]  # the lists of passes that it has been through
    backend: str
    arguments: tuple[Any, ...]
    paths: Sequence[str]
    ours: list[np.ndarray]
    theirs: dict[str, list[np.ndarray]]
    op_by_op: Evaluator
    watch_calls: Callable[[Watcher], Any] | None  # runs a function on `mnp` again, on eager JAX


def executions_of(
    given: Any, args: Sequence[Any], kwargs: Mapping[str, Any], backend: str, wants_bits: bool
) -> Executions:
    """An optimized module would hand a rule's mistake to JAX as well, so JAX gets the module that it came from."""
    types = [x.dtype for x in jax.tree.leaves((args, kwargs)) if isinstance(x, np.ndarray) and x.dtype in KIND]
    x64 = jax.enable_x64.value or any(real_type(dtype).itemsize == 8 for dtype in types)
    with progress("tracing"), jax.enable_x64(x64):
        subject = subject_of(given, args, kwargs)
    arguments = subject.arguments("compare")
    origin, history = subject.program.origin or (subject.program, ())
    graphs.require_repeatable(origin)
    with progress("running"):
        ours = leaves_of(sides.ours(subject.program, backend=backend)(*arguments))
    written = graphs.as_written(origin, arguments)
    everything = walk(written.entry)
    is_quick = not wants_bits and len(everything) > _FEW_OPS and all(x.op.builtin for x in everything)
    op_by_op = sides.OpByOp(skips_settled=is_quick)
    on_jax = _on_jax(subject, x64 or not subject.is_jax)

    def eagerly() -> Sequence[np.ndarray]:
        return on_jax(False) if on_jax and not is_quick else op_by_op(written)(*arguments)

    def jitted() -> Sequence[np.ndarray]:
        return on_jax(True) if on_jax else sides.jitted(written)(*arguments)

    with progress("running JAX"):
        eager, jit = _at_once(eagerly, jitted) if is_quick else (eagerly(), jitted())
    watch_calls = functools.partial(on_jax, False) if on_jax and not subject.is_jax else None
    theirs = {EAGER: list(eager), JIT: list(jit)}
    return Executions(written, history, backend, arguments, subject.result_names, ours, theirs, op_by_op, watch_calls)


def _on_jax(subject: Subject, x64: bool) -> Callable[..., list[np.ndarray]] | None:
    """What runs the user's own function on JAX, if a function was given."""
    if subject.call is None:
        return None
    function, given = subject.call
    args = optree.tree_map(_concrete, tuple(given))  # pyright: ignore[reportArgumentType]

    def call(jits: bool, *watcher: Watcher) -> list[np.ndarray]:
        fresh = jax.jit(lambda *args: function(*args))  # JAX may hold a trace of `function` from other settings
        with jax.enable_x64(x64):
            return sides.host_leaves(sides.on_jax(fresh if jits else function, args, x64, *watcher))  # pyright: ignore[reportArgumentType]

    return call


def _concrete(leaf: Any) -> Any:
    """Python's scalars stay weak, and JAX's arrays and pytrees stay JAX's."""
    is_jax = isinstance(leaf, jax.Array) or not jax.tree_util.all_leaves([leaf])
    array = leaf if is_jax else argument_array(leaf)
    return leaf if type(leaf) in WEAK else array


def _at_once(aside: Callable[[], Any], here: Callable[[], Any]) -> tuple[Any, Any]:
    """XLA compiles without Python's lock."""
    pool = ThreadPoolExecutor(1)
    future = pool.submit(aside)
    pool.shutdown(wait=False)
    result = here()
    return future.result(), result
