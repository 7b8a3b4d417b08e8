"""Write docs/ops.md from the registry: `python docs/write_ops.py`."""

import collections
import contextlib
import io
import json
from collections.abc import Iterable
from pathlib import Path

import minormajor as mm
from minormajor.frontend.cli import main

PAGE = Path(__file__).with_name("ops.md")
INTRODUCTION = """\
# Ops

These are the built-in ops, under HLO's names. An op that StableHLO has means what its specification says, with
[our numerics](numerics.md). `mm.ops[name]` gives one, `@mm.rewrite(name)` matches it, and `node.attrs` holds the
attributes below. `minormajor ops NAME` also prints their types, and what the op needs of [layouts](layouts.md).

`python docs/write_ops.py` writes this page from the registry.
"""
# Each heading, and the files that define its ops.
FAMILIES = {
    "Elementwise": ["elementwise"],
    "Making and moving arrays": ["movement", "indexing"],
    "Reductions, windows and sorts": ["reductions", "windows", "sorting"],
    "Products and linear algebra": ["products", "convolution", "linalg"],
    "Control flow, tuples and feeds": ["control", "feeds"],
    "Random numbers": ["random"],
    "LAPACK calls, as JAX makes them": ["lapack"],
    "Ops that wait for sizes, and then expand": ["partial_shapes", "interop"],
}


def descriptions() -> list[dict]:
    """What the command line says of each built-in op."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        main(["ops", "--json", *sorted(mm.Registry())])
    return json.loads(output.getvalue())


def family_of(name: str) -> str:
    op = mm.ops[name]
    file = (op.kernel or op.expand or op.shape).__module__.rpartition(".")[2]
    return next((heading for heading, files in FAMILIES.items() if file in files), "Others")


def listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def page() -> str:
    """Ops that differ in nothing but their names share a row."""
    tables = {heading: collections.defaultdict(list) for heading in (*FAMILIES, "Others")}
    for entry in descriptions():
        cells = listed(entry["inputs"]), listed(attr["name"] for attr in entry["attrs"]), entry["doc"]
        tables[family_of(entry["name"])][cells].append(entry["name"])
    lines = [INTRODUCTION]
    for heading, rows in tables.items():
        if rows:
            lines += [f"## {heading}", "", "| Op | Operands | Attributes | Notes |", "|---|---|---|---|"]
            lines += [f"| {listed(names)} | {' | '.join(cells)} |" for cells, names in rows.items()] + [""]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
