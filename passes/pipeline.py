"""The passes, their order, and the loop that runs them."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..ir import ops
from ..ir.core.graph import CONTROL_FLOW, walk
from ..ir.plan.target import Rewrite
from ..ir.program.program import Program
from ..ir.support.collector import collector_paused
from ..ir.support.errors import BadType, BadValue
from ..ir.support.float_mode import in_ieee_mode
from ..ir.verifier import verify
from .buffers import plan_buffers
from .buffers.adjacent_loops import bring_loops_together
from .cleanup.fold import fold
from .cleanup.infer import expand, infer_shapes
from .cleanup.inline import inline
from .cleanup.loops import simplify_loops
from .cleanup.prune import cse, dce, merge_views
from .cleanup.simplify import simplify
from .dumps import Dumps
from .fusion.fuse import fuse, written_bounds
from .layouts import assign_layouts, check_layouts, complete_layouts, layout_problems
from .lower.branches import select_tiny_branches
from .lower.complex import split_complex
from .lower.fft import expand_fft
from .lower.linear_algebra import lower_linear_algebra
from .lower.masked_groups import skip_masked_groups
from .lower.placed_updates import lower_placed_updates
from .lower.rare_ops import lower_rare_ops
from .lower.selection import select_from_sorts
from .lower.splitting import split_reductions
from .lower.thin_products import fuse_thin_products
from .tiles import tile
from .tiles.short_axes import split_short_axes


@dataclass(frozen=True, repr=False)
class Pass:
    name: str
    run: Callable[[Program], bool]  # edits the program, and says whether it did
    is_users: bool = False  # then its work is always verified
    is_required: bool = False  # a back end needs it, whichever passes the user chose
    takes_fusions_apart: bool = False  # first, since it decides afresh
    settles: bool = True  # a second run straight after the first would find nothing

    @property
    def __name__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"<pass {self.name}>"


PassObserver = Callable[[Pass, Program, Sequence[object]], None]  # gets each pass that made a change, and its notes


@dataclass(frozen=True)
class UntilStable:
    """These passes in turn, until none of them changes anything."""

    passes: tuple[str, ...]


@dataclass(frozen=True)
class Lower:
    """Each of the `REWRITES` that the target asks for. If any changes the graph, `then` and dce follow."""

    then: tuple[Any, ...] = ()


PASSES = {  # those that users may name
    entry.name: entry
    for entry in (
        Pass("inline", inline, is_required=True),
        Pass("infer-shapes", infer_shapes, is_required=True),
        Pass("expand", expand, is_required=True),
        Pass("fold", fold),
        Pass("simplify", simplify),
        Pass("simplify-loops", simplify_loops, settles=False),  # an outer loop may hand constants to an inner one
        Pass("cse", cse),
        Pass("dce", dce),
        Pass("assign-layouts", assign_layouts, takes_fusions_apart=True),
        Pass("fuse", lambda program: bring_loops_together(program) | fuse(program), takes_fusions_apart=True),
        Pass("plan-buffers", plan_buffers, is_required=True),
    )
}
REWRITES = {  # in the order in which they run
    Rewrite.LINEAR_ALGEBRA: lower_linear_algebra,
    Rewrite.TINY_BRANCHES: select_tiny_branches,
    Rewrite.RARE_OPS: lower_rare_ops,
    Rewrite.PLACED_UPDATES: lower_placed_updates,
    Rewrite.FFT: expand_fft,
    Rewrite.COMPLEX: split_complex,
    Rewrite.MASKED_GROUPS: skip_masked_groups,
    Rewrite.THIN_PRODUCTS: fuse_thin_products,
    Rewrite.REDUCTIONS: split_reductions,
    Rewrite.SELECTION: select_from_sorts,
    Rewrite.SHORT_AXES: split_short_axes,
    Rewrite.TILES: tile,
}
_CLEAN_UP = UntilStable(("simplify", "fold", "cse", "simplify-loops"))

PIPELINE = (
    "inline",
    "infer-shapes",
    "expand",
    "dce",
    _CLEAN_UP,
    "dce",
    Lower(then=(_CLEAN_UP,)),
    "assign-layouts",
    "fuse",
    "plan-buffers",
)
FOR_ANY_TARGET = PIPELINE[: next(at for at, stage in enumerate(PIPELINE) if isinstance(stage, Lower))]
FOR_ONE_TARGET = PIPELINE[len(FOR_ANY_TARGET) :]
BEFORE_LAYOUTS = PIPELINE[: PIPELINE.index("assign-layouts")]
AFTER_LAYOUTS = PIPELINE[PIPELINE.index("assign-layouts") + 1 :]

_MAX_ROUNDS = 25  # of `UntilStable`. Stopping early is safe, and no program that was tried takes more than a few.
_MAX_REPEATS = 8  # of the whole pipeline


class Pipeline:
    """Runs passes on a program that it may edit. With MINORMAJOR_VERIFY set, it checks each one's work and word."""

    def __init__(
        self, program: Program, dump_to: str | os.PathLike[str] | None = None, watch: PassObserver | None = None
    ) -> None:
        self.program = program
        self._watch = watch
        self._dumps = None if dump_to is None else Dumps(dump_to)
        self._audits = bool(os.environ.get("MINORMAJOR_VERIFY"))

    @collector_paused()
    def run(self, stages: Sequence[Any] | None) -> bool:
        """These passes in order; by default, the whole pipeline. Gives whether any changed the graph."""
        if isinstance(stages, str) or not isinstance(stages, Sequence | None):
            raise BadType(f"`passes` is a list of names and passes, not {stages!r}")
        changed = False
        for stage in [_resolved(entry) for entry in (PIPELINE if stages is None else stages)]:
            if isinstance(stage, UntilStable):
                changed |= self._until_stable([PASSES[name] for name in stage.passes])
            elif isinstance(stage, Lower):
                changed |= self._lower(stage)
            else:
                changed |= self._apply(stage)
        return changed

    def optimize(self, stages: Sequence[Any] | None) -> None:
        """These passes; or else the whole pipeline for as long as it gains anything, so a second call does nothing."""
        if stages is not None:
            self.run(stages)
            return
        for _ in range(_MAX_REPEATS):
            if _is_finished(self.program):
                return
            self.run(None)

    def ensure_expanded(self) -> None:
        """After the user's own list of passes: what no compiling back end can do without."""
        self.run(_required(FOR_ANY_TARGET, self.program))

    def ensure_planned(self) -> None:
        """The same for a back end that takes a plan."""
        if self.program.plan is None or not _was_fully_prepared(self.program):
            self.run(_required(PIPELINE, self.program))

    def _lower(self, stage: Lower) -> bool:
        asked = self.program.target.abilities.rewrites
        changed = self.run([Pass(kind.value, lower) for kind, lower in REWRITES.items() if kind in asked])
        if changed:
            self.run((*stage.then, "dce"))
        return changed

    def _until_stable(self, passes: Sequence[Pass]) -> bool:
        changed = False
        settled = 0  # how many passes in a row are known to have nothing left to do
        for turn in range(_MAX_ROUNDS * len(passes)):
            current = passes[turn % len(passes)]
            if self._apply(current):
                changed = True
                settled = 1 if current.settles else 0
            else:
                settled += 1
            if settled == len(passes):
                return changed
        self.program.notes.append(("pipeline", f"still simplifying after {_MAX_ROUNDS} rounds"))
        return changed

    @in_ieee_mode  # for constant folding
    def _apply(self, current: Pass) -> bool:
        program = self.program
        if current.takes_fusions_apart:
            self._apply(PASSES["inline"])
        before = _snapshot(program) if self._audits else None
        first_note = len(program.notes)
        program.plan = None
        changed = current.run(program)
        if self._audits or current.is_users:
            verify(program, blame=current.name)
        if self._audits:
            assert changed or before == _snapshot(program), f"{current.name} changed the program and did not say so"
            if current.run is assign_layouts:
                check_layouts(program)
        notes = [note for _, note in program.notes[first_note:]]
        if self._dumps and (changed or program.plan):
            self._dumps.write(program, current.name, notes)
        if self._watch and changed:
            self._watch(current, program, notes)
        return changed


def _required(stages: Sequence[Any], program: Program) -> list[Pass | Lower]:
    """These stages without their optimizations, so that the layouts and fusions that the program has are kept."""
    bounds = written_bounds(program)  # each back end has fusions of its own kind, and makes them within these
    required: list[Pass | Lower] = []
    for stage in map(_resolved, stages):
        if isinstance(stage, Lower):
            required.append(Lower())
        elif stage is PASSES["assign-layouts"]:
            required.append(Pass("complete-layouts", complete_layouts))
        elif stage is PASSES["fuse"] and bounds:
            required.append(Pass("fuse", functools.partial(fuse, bounds=bounds)))
        elif isinstance(stage, Pass) and stage.is_required:
            required.append(stage)
    return required


def _resolved(entry: Any) -> Pass | UntilStable | Lower:
    if isinstance(entry, Pass | UntilStable | Lower):
        return entry
    if not isinstance(entry, str):
        raise BadType(f"a pass is a name or a function under @mm.rewrite or @mm.graph_pass, not {entry!r}")
    if entry not in PASSES:
        raise BadValue(f"there is no pass called {entry!r}; there are {', '.join(PASSES)}")
    return PASSES[entry]


def _snapshot(program: Program) -> list[Any]:
    """All that its text would show, at less cost than printing its constants."""
    parts = program.entry.nested()
    return [(x, x.op, x.shape, x.attrs, x is part.root, *x.operands) for part in parts for x in part]


def _was_fully_prepared(program: Program) -> bool:
    """Whether it has its layouts, and no call, expansion or foreign fusion is left in it."""
    for x in walk(program.entry, CONTROL_FLOW):
        if x.op is ops.call or x.op.kernel is None or (x.op is ops.fusion and x not in program.tilings):
            return False
    return _has_layouts(program)


def _has_layouts(program: Program) -> bool:
    pinned = "auto" not in program.result_pins and not program.auto_parameters
    return pinned and next(layout_problems(program), None) is None


@collector_paused()
def _is_finished(program: Program) -> bool:
    """Whether the passes would do no more than take its fusions apart and make them again."""
    if not _has_layouts(program) or any(x.op is ops.call for x in walk(program.entry)):
        return False
    trial = program.clone()
    if fused := inline(trial):
        merge_views(trial)
    stages = PIPELINE[: PIPELINE.index("fuse" if fused else "plan-buffers")]
    return not any(Pipeline(trial).run([stage]) for stage in stages)
