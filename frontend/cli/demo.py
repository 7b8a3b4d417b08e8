"""`minormajor demo`: five small JAX functions, each sped up or explained."""

from __future__ import annotations

import inspect
import linecache
import statistics
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...ir.module import Module
from ...ir.support.hooks import PyFunction
from ...ir.types.dtypes import BF16
from ...ir.types.shape import Shape
from ..graphs.optimizing.optimize import optimize
from ..jax.bridge.interop import from_jax
from ..jax.takeover import jit
from ..reports.compare.entry import compare
from ..reports.diagnose.entry import diagnose
from ..reports.explain.entry import explain
from ..reports.profile.entry import profile
from ..reports.rendering.text import Printable

# Locations skip the compiler's own frames. Compiled under a name of its own, this counts as a user's file.
_FILE = "model.py"
_SOURCE = """\
import jax
import jax.numpy as jnp

def attention(x, wq, wk, wv, wo):
    q, k, v = ((x @ w).reshape(4, 256, 8, 32).transpose(0, 2, 1, 3) for w in (wq, wk, wv))
    scores = jnp.einsum("bhqd,bhkd->bhqk", q, k)
    weights = jax.nn.softmax(scores * 32**-0.5)
    mixed = (weights @ v).transpose(0, 2, 1, 3)
    return x + mixed.reshape(x.shape) @ wo

def recurrent(w, xs):
    return jax.lax.scan(lambda h, x: (jnp.tanh(w @ h + x), None), xs[0], xs)[0]

def momentum(v, g):
    return 0.9 * v + g.T

def lengths(points):
    return jnp.sqrt((points * points).sum(1))

def layer_norm(x):
    centred = x - x.mean(-1, keepdims=True)
    variance = (centred * centred).mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt(variance + 1e-5)
"""
_CALLS = 15
_OPS_SHOWN = 3


def show_demo() -> bool:
    """Gives whether the results agree with JAX's, and the fixes work."""
    model = _load_model()
    attention = model["attention"]
    rng = np.random.default_rng(0)
    weights = rng.standard_normal((4, 256, 256)) / 16
    arguments = [x.astype(BF16) for x in (rng.standard_normal((4, 256, 256)), *weights)]

    _title("Change one word: from minormajor.jax import jit", attention, model["recurrent"])
    _show(f"{'ms':28}{'first call':>12}{'later calls':>13}")
    _show_times(attention, arguments)
    _show_times(model["recurrent"], [rng.random((32, 32), np.float32) / 32, rng.random((5000, 32), np.float32)])

    _title("mm.optimize: attention's graph, before and after. {3,1,2,0} is a layout, fastest axis first")
    traced = from_jax(attention, *arguments)
    _show_start(traced)
    _show_start(optimize(traced))

    _title("mm.compare: are the numbers JAX's?")
    comparison = compare(attention, *arguments, backend="native")
    _show(comparison)

    _title("mm.explain: why is there a copy?", model["momentum"])
    matrix = Shape("f32", (1000, 1000))
    explanation = explain(model["momentum"], matrix, matrix)
    _show_parts(explanation, "Copies")
    bytes_left = explain(explanation.copies[0].fixes[0].module).bytes_per_call
    _show(f"With that fix, a call copies {bytes_left} bytes.")

    _title('mm.explain(target="tpu"): why would a TPU run out of memory?', model["lengths"])
    _show_parts(explain(model["lengths"], Shape("f32", (2**24, 3)), target="tpu"), "Padding")

    _title("mm.diagnose: why is it wrong in f16?", model["layer_norm"])
    activations = rng.standard_normal((8, 256))
    activations[:, 7] *= 300  # one large feature, as trained transformers have
    diagnosis = diagnose(model["layer_norm"], activations.astype(np.float16))
    _show_parts(diagnosis, "Diagnosis", "Overflow", "Fix")

    _title("mm.profile: where does attention's time go?")
    _show_parts(profile(attention, *arguments), "One call", "Lines")
    return comparison.ok and bytes_left == 0 and diagnosis.fix is not None


def _load_model() -> dict[str, Any]:
    lines = list[str](_SOURCE.splitlines(keepends=True))
    linecache.cache[_FILE] = (len(_SOURCE), None, lines, _FILE)  # so that reports can quote them
    namespace: dict[str, Any] = {}
    exec(compile(_SOURCE, _FILE, "exec"), namespace)
    return namespace


def _show(part: Any, style: str = "") -> None:
    from rich.console import Console

    Console(highlight=False, markup=False, emoji=False, soft_wrap=True).print(part, style=style)


def _title(title: str, *functions: PyFunction) -> None:
    _show(f"\n== {title}", "bold blue")
    for function in functions:
        lines, first = inspect.getsourcelines(function)
        _show("".join(f"{number:3}  {line}" for number, line in enumerate(lines, first)), "dim")


def _show_parts(report: Printable, *headings: str) -> None:
    """Of a report, the first paragraph under each of these headings."""
    paragraphs = report.__rich__().split("\n\n")
    for heading in headings:
        _show(next(paragraph for paragraph in paragraphs if paragraph.plain.startswith(heading)))


def _show_start(module: Module) -> None:
    nodes = [node for node in module.instructions if node.op.name != "parameter"]
    _show(f"{len(nodes)} ops, starting with:")
    for node in nodes[:_OPS_SHOWN]:
        _show(f"  {node.name} = {node.shape} {node.op.name}({', '.join(x.name for x in node.operands)})")


def _show_times(function: PyFunction, arguments: Sequence[np.ndarray]) -> None:
    """The first call traces and compiles. Each library has loaded before, on a small function."""
    import jax

    inputs = jax.device_put(arguments)
    for name, compiler in (("jax.jit", jax.jit), ("minormajor", jit)):
        jax.block_until_ready(compiler(lambda w: (w @ w + 1).sum())(np.ones((64, 64), np.float32)))
        compiled = compiler(function)
        jax.clear_caches()  # or the second would find the first one's traces
        time.sleep(0.1)  # lets the last one's spinning threads go to sleep
        times = []
        for _ in range(_CALLS):
            start = time.perf_counter()
            jax.block_until_ready(compiled(*inputs))
            times.append(1e3 * (time.perf_counter() - start))
        _show(f"{function.__name__:12}{name:16}{times[0]:12.1f}{statistics.median(times[1:]):13.2f}")
