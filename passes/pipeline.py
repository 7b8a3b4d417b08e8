"""The passes by name, their order, and the loop that runs them."""

from __future__ import annotations

import functools
import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ..ir import ops
from ..ir.core.graph import CONTROL_FLOW, walk
from ..ir.module import Module
from ..ir.support.collector import collector_paused
from ..ir.support.errors import BadType, BadValue
from ..ir.support.files import accessing
from ..ir.syntax import printer
from ..ir.verifier import verify
from .buffers import plan_buffers
from .cleanup.fold import fold
from .cleanup.infer import expand, infer_shapes
from .cleanup.inline import inline
from .cleanup.loops import simplify_loops
from .cleanup.prune import cse, dce, merge_views
from .cleanup.simplify import simplify
from .fusion.fuse import fuse
from .layouts import assign_layouts, check_layouts, complete_layouts, layout_problems
from .lower.splitting import split_reductions

Pass = Callable[[Module], bool]  # says whether it changed the module
Step = tuple[str, Pass]

PASSES: dict[str, Pass] = {
    "inline": inline,
    "infer-shapes": infer_shapes,
    "expand": expand,
    "fold": fold,
    "simplify": simplify,
    "simplify-loops": simplify_loops,
    "cse": cse,
    "dce": dce,
    "assign-layouts": assign_layouts,
    "fuse": fuse,
    "plan-buffers": plan_buffers,
}
_PREPARE = ("inline", "infer-shapes", "expand", "dce")
_UNTIL_STABLE = ("simplify", "fold", "cse", "simplify-loops")
AFTER_LAYOUTS = ("fuse", "plan-buffers")
_MAX_ROUNDS, _MAX_REPEATS = 25, 8


class UserPass:
    """What `mm.rewrite` makes."""

    def __init__(self, name: str, run: Pass) -> None:
        self.__name__, self._run = name, run

    def __repr__(self) -> str:
        return f"<pass {self.__name__}>"


class Pipeline:
    """Runs passes on a module that it may edit. With MINORMAJOR_VERIFY set, it checks each one's work and word."""

    def __init__(self, module: Module, dump_to: str | os.PathLike[str] | None = None, by_index: bool = False) -> None:
        if not isinstance(dump_to, str | os.PathLike | None):
            raise BadType(f"`dump_to` is the path of a folder, not {dump_to!r}")
        self.module, self.dump_to, self.count = module, None if dump_to is None else Path(dump_to), 0
        self.passes = {**PASSES, "fuse": functools.partial(fuse, by_index=by_index)}
        self.by_index = by_index
        self.audit = bool(os.environ.get("MINORMAJOR_VERIFY"))

    def run(self, passes: Sequence[Any] | None) -> None:
        """These passes in order; by default, all."""
        if isinstance(passes, str) or not isinstance(passes, Sequence | None):
            raise BadType(f"`passes` is a list of names and rewrite rules, not {passes!r}")
        with collector_paused():
            if passes is None:
                self.run_before_layouts()
                passes = ("assign-layouts", *AFTER_LAYOUTS)
            for name, step in [self._resolve(entry) for entry in passes]:
                self._step(name, step)

    def run_until_finished(self) -> None:
        """All passes, for as long as they gain anything. So a second call leaves the module alone."""
        for _ in range(_MAX_REPEATS):
            if _is_finished(self.module):
                return
            self.run(None)

    def run_before_layouts(self) -> None:
        self.run(_PREPARE)
        self._until_stable()
        self.run(["dce"])
        if self.by_index and self._step("split-reductions", split_reductions):
            self._until_stable()

    def make_runnable(self, planned: bool) -> None:
        """Only what a back end cannot do without. Each has fusions of its own kind, so any are made afresh."""
        fused = _has_fusions(self.module)
        self.run(("inline", "infer-shapes", "expand"))
        if planned:
            self._step("complete-layouts", complete_layouts)
            self.run(AFTER_LAYOUTS if fused else ["plan-buffers"])

    def _resolve(self, entry: Any) -> Step:
        if isinstance(entry, UserPass):
            return entry.__name__, entry._run
        if not isinstance(entry, str):
            raise BadType(f"a pass is a name or a function under @mm.rewrite, not {entry!r}")
        if entry not in PASSES:
            raise BadValue(f"there is no pass called {entry!r}; there are {', '.join(PASSES)}")
        return entry, self.passes[entry]

    def _until_stable(self) -> None:
        quiet = 0
        for turn in range(_MAX_ROUNDS * len(_UNTIL_STABLE)):
            name = _UNTIL_STABLE[turn % len(_UNTIL_STABLE)]
            # A pass leaves nothing for itself, except that an outer loop may hand constants to an inner one.
            quiet = int(name != "simplify-loops") if self._step(name, PASSES[name]) else quiet + 1
            if quiet == len(_UNTIL_STABLE):
                return
        self.module._notes.append(("pipeline", f"still simplifying after {_MAX_ROUNDS} rounds"))

    def _step(self, name: str, step: Pass) -> bool:
        module = self.module
        if name in ("assign-layouts", "fuse"):  # these decide afresh
            self._step("inline", inline)
        before, noted = _snapshot(module) if self.audit else None, len(module._notes)
        changed = step(module)
        if self.audit or step not in (*self.passes.values(), complete_layouts, split_reductions):
            verify(module, blame=name)
        if self.audit:
            assert changed or before == _snapshot(module), f"{name} changed the module and did not say so"
            if step is assign_layouts:
                check_layouts(module)
        if changed and self.dump_to is not None:
            self._dump(self.dump_to, name, [note for _, note in module._notes[noted:] if isinstance(note, Counter)])
        return changed

    def _dump(self, folder: Path, name: str, firings: list[Counter[str]]) -> None:
        self.count += 1
        with accessing(folder, "make"):
            folder.mkdir(parents=True, exist_ok=True)
        fired = ", ".join(f"{rule} ({count})" for counts in firings for rule, count in counts.items())
        path = folder / f"{self.count:02}-{re.sub(r'[^A-Za-z0-9_-]', '_', name)}.hlo"
        printer.save(self.module, path, fired and f"fired: {fired}")


def _snapshot(module: Module) -> list[Any]:
    """All that its text would show, at less cost than printing its constants."""
    parts = module._entry.nested()
    return [(x, x.op, x.shape, x.attrs, x is part.root, *x.operands) for part in parts for x in part]


def _has_fusions(module: Module) -> bool:
    return any(x.op is ops.fusion for x in walk(module._entry, CONTROL_FLOW))


@collector_paused()
def _is_finished(module: Module) -> bool:
    """Whether the passes would do no more than take its fusions apart and make them again."""
    pinned = "auto" not in module._result_pins and not module._auto_parameters
    if not pinned or next(layout_problems(module), None):
        return False
    if any(x.op is ops.call for x in walk(module._entry)):
        return False
    trial = module._clone()
    if fused := inline(trial):
        merge_views(trial)
    steps = ("expand", "dce", *_UNTIL_STABLE, "assign-layouts", *([] if fused else ["fuse"]))
    return not any(PASSES[name](trial) for name in steps)
