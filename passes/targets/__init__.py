"""The built-in targets. "cpu" is what `Target` does by default; the others are written as a user would write one."""

from __future__ import annotations

from ...ir.plan.target import CPU, Target, with_abilities
from ...ir.support.errors import BadType, BadValue
from .gpu import GPU
from .tpu import TPU

TARGETS = {target.name: target for target in (CPU, GPU, TPU)}


def resolve_target(target: str | Target | None) -> Target:
    """What a user passed as `target=`, with the CPU's abilities."""
    if target is None:
        return CPU
    if isinstance(target, str):
        if target not in TARGETS:
            raise BadValue(
                f"there is no target called {target!r}; there are {', '.join(TARGETS)}, or make an mm.Target"
            )
        target = TARGETS[target]
    if not isinstance(target, Target):
        raise BadType(f"a target is a name or an mm.Target, not {target!r}")
    return with_abilities(target, CPU.abilities)
