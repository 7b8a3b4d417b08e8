"""Write docs/ops.md from the registry: `python docs/write_ops.py`."""

import collections
import contextlib
import io
import json
import re
from collections.abc import Iterable
from pathlib import Path

import minormajor as mm
from minormajor.frontend.cli import main

PAGE = Path(__file__).with_name("ops.md")
INTRODUCTION = """\
# Ops

These are the built-in ops, under HLO's names. An op that StableHLO has means what its specification says, with
[our numerics](numerics.md). `mm.ops[name]` gives one, `@mm.rewrite(name)` matches it, and `node.attrs` holds the
attributes below. `minormajor ops NAME` describes any op in full.

`python docs/write_ops.py` writes this page from the registry.
"""
# Each heading, and the files that define its ops.
FAMILIES = {
    "Elementwise": ["elementwise"],
    "Making and moving arrays": ["movement", "indexing", "opaque"],
    "Reductions, windows and sorts": ["reductions", "windows", "sorting", "batch_norm"],
    "Products and linear algebra": ["products", "convolution", "linalg", "ragged", "block_scaling"],
    "Control flow, tuples and feeds": ["control", "feeds"],
    "Random numbers": ["random"],
}
# Those that a rule seldom matches are only named.
NAMED_FAMILIES = {
    "LAPACK calls, as JAX makes them": ["lapack"],
    "Ops that wait for sizes, and then expand": ["deferred"],
}


def descriptions() -> list[dict]:
    """What the command line says of each built-in op."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        main(["ops", "--json", *sorted(mm.Registry())])
    return json.loads(output.getvalue())


def family_of(name: str) -> str:
    op = mm.ops[name]
    file = (op.kernel or op.shape).__module__.rpartition(".")[2]
    return next((heading for heading, files in (FAMILIES | NAMED_FAMILIES).items() if file in files), "Others")


def listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def table(entries: list[dict]) -> str:
    """Ops that differ in nothing but their names share a row."""
    rows = collections.defaultdict(list)
    for entry in entries:
        groups = ", ".join(entry["inputs"]), ", ".join(attr["name"] for attr in entry["attrs"])
        signature = "; ".join(groups).removesuffix("; ")
        rows[f"`({signature})` {entry['doc']}".rstrip()].append(entry["name"])
    lines = ["| Op | (Operands; attributes) and notes |", "|---|---|"]
    return "\n".join(lines + [f"| {listed(names)} | {text} |" for text, names in rows.items()])


def names_alone(entries: list[dict]) -> str:
    """A LAPACK routine appears once, with the letters of its types."""
    letters = collections.defaultdict(list)
    for entry in entries:
        if typed := re.fullmatch(r"lapack_([sdcz])(\w+)", entry["name"]):
            letters[f"lapack_[{{}}]{typed[2]}"].append(typed[1])
        else:
            letters[entry["name"]] = []
    return listed(name.format("".join(types)) for name, types in letters.items())


def page() -> str:
    families = {heading: [] for heading in (*FAMILIES, *NAMED_FAMILIES, "Others")}
    for entry in descriptions():
        families[family_of(entry["name"])].append(entry)
    sections = [INTRODUCTION]
    for heading, entries in families.items():
        if entries:
            write = names_alone if heading in NAMED_FAMILIES else table
            sections.append(f"## {heading}\n\n{write(entries)}\n")
    return "\n".join(sections)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
