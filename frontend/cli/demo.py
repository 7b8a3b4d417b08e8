"""`minormajor demo`: a bf16 attention block, from its trace to its comparison with JAX."""

from __future__ import annotations

import functools
import statistics
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from ...ir.module import Module, program_of
from ...ir.syntax.printer import instruction_names
from ...ir.types.dtypes import BF16
from .. import numpy as mnp
from ..compare.entry import compare
from ..explain.entry import explain
from ..jit.jitted import jit
from ..jit.tracing import trace
from ..optimizing.optimize import optimize

# Locations skip the compiler's own frames. Compiled under a name of its own, this counts as a user's file.
_FILE = "attention.py"
_SOURCE = """\
def attention(x, wq, wk, wv, wo):
    batch, length, width = x.shape
    q, k, v = ((x @ w).reshape(batch, length, 8, -1).transpose(0, 2, 1, 3) for w in (wq, wk, wv))
    scores = xp.einsum("bhqd,bhkd->bhqk", q, k) * (width // 8) ** -0.5
    scores = xp.where(xp.arange(length)[:, None] >= xp.arange(length), scores, -1e9)
    weights = xp.exp(scores - scores.max(axis=-1, keepdims=True))
    mixed = weights / weights.sum(axis=-1, keepdims=True) @ v
    return x + mixed.transpose(0, 2, 1, 3).reshape(x.shape) @ wo
"""
_CALLS = 15


def _attention(xp: Any) -> Callable[..., Any]:
    namespace = {"xp": xp}
    exec(compile(_SOURCE, _FILE, "exec"), namespace)
    return namespace["attention"]


def show_demo() -> bool:
    """Gives whether the results agree with JAX's."""
    from rich.console import Console
    from rich.text import Text

    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)

    def section(title: str, *parts: Any) -> None:
        console.print(Text(f"== {title}", "bold blue"), *parts, "", sep="\n")

    rng = np.random.default_rng(0)
    weights = [rng.standard_normal((256, 256)) / 16 for _ in range(4)]
    arguments = [x.astype(BF16) for x in (rng.standard_normal((4, 256, 256)), *weights)]
    attention = _attention(mnp)
    traced = trace(attention, *arguments)
    numbered = (f"{number:3}  {line}" for number, line in enumerate(_SOURCE.splitlines(), 1))
    section(f"{_FILE}, where xp is minormajor.numpy or jax.numpy", *numbered)
    section("mm.trace: the graph as written", *_listing(traced, 10))
    section(
        "mm.optimize: the graph after the passes; {3,1,2,0} is a layout, fastest axis first",
        *_listing(optimize(traced), 30),
    )
    section("mm.explain: what the layouts cost", explain(traced))
    section("Time, in ms", *_times(arguments))
    report = compare(attention, *arguments)
    section("mm.compare", report)
    exact = compare(attention, *arguments, ulps=0)
    section("mm.compare with ulps=0, which demands the same bits", exact.first_divergence or exact)
    return report.ok


def _listing(module: Module, most: int) -> list[str]:
    """The first instructions, with no attributes, and a count of the rest."""
    names = instruction_names(program_of(module).entry)
    body = [x for x in program_of(module).entry if x.op.name != "parameter"]
    lines = [
        f"  {names[x]} = {x.shape} {x.op.name}({', '.join(names[operand] for operand in x.operands)})"
        for x in body[:most]
    ]
    if rest := Counter(x.op.name for x in body[most:]):
        commonest = ", ".join(f"{count} {name}" for name, count in rest.most_common(4))
        lines.append(f"  and {rest.total()} more: {commonest}, ...")
    return lines


def _times(arguments: list[np.ndarray]) -> list[str]:
    """The first call traces and compiles. Each library has loaded before, on a small function."""
    import jax

    compilers = {f"minormajor on {name}": (functools.partial(jit, backend=name), mnp) for name in ("numpy", "native")}
    lines = [f"  {'':22}{'first call':>12}{'later calls':>13}"]
    for name, (compiler, xp) in (compilers | {"jax.jit": (jax.jit, jax.numpy)}).items():
        inputs = arguments if xp is mnp else jax.device_put(arguments)
        jax.block_until_ready(compiler(lambda w: (w @ w + 1).sum())(inputs[1]))
        function, times = compiler(_attention(xp)), []
        time.sleep(0.1)  # lets the last one's spinning threads go to sleep
        for _ in range(_CALLS):
            start = time.perf_counter()
            jax.block_until_ready(function(*inputs))
            times.append(1e3 * (time.perf_counter() - start))
        lines.append(f"  {name:22}{times[0]:12.1f}{statistics.median(times[1:]):13.1f}")
    return lines
