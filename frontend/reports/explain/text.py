"""What a report shows, in its order: first what a user can change, worst first, and then what the compiler did."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from ....ir.support.errors import NOWHERE, Location
from ....ir.types.shape import Shape
from ..rendering.page import LISTED, Curve, Heading, Line, Markup, Paragraph, Table
from ..rendering.text import counted, flops_text, size_text
from .account import Account
from .findings import Allocation, Copy, Fix, Fusion, Hint, Padding, bytes_per_call, heaviest_first, weight
from .usage import DEEPEST, summed_by_layer
from .workload import Load

_BRIEFLY = 5  # rows of a table that only supports another
_NAMED_OPS = 4  # kinds, of those in a fusion


def account_blocks(account: Account, given: Sequence[Copy]) -> list[Markup]:
    is_report = "mm_memory_report" in account.program.marks  # which lists arrays, and not all that makes them
    copies = _copies_in(account)
    wastes = [
        (sum(map(weight, copies)), _copy_section(_title(account), copies) if copies or not is_report else []),
        (_wasted(account.padding), _padding_section("Padding", account.padding)),
        (sum(hint.nbytes for hint in account.hints), _hint_section(account.hints)),
    ]
    if not account.is_dump:
        wastes.sort(key=lambda entry: -entry[0])
    blocks = [block for _, section in wastes for block in section]
    if given:
        blocks.append(Heading("Copies in the module as given (XLA's, if it is a dump)", _total(given)))
        rows = [(size_text(x.nbytes), f"{x.source} to {x.shape}", x.location) for x in given]
        blocks.append(Table(("size", "change", "where"), rows))
    blocks += _memory_section(account, is_report)
    blocks += [] if is_report else _work_section(account)
    if account.scratch:
        blocks.append(Heading("Scratch", f"{_amount(_sum(account.scratch))}, which kernels fill for themselves"))
        blocks.append(_allocations(account.scratch))
    blocks += _fusion_section(account.fusions) + _folding_section(account)
    for remark in account.remarks:
        blocks += [Paragraph(""), Paragraph(remark, "yellow")]
    return blocks


def comparison_blocks(ours: Account) -> list[Markup]:
    """Our plan for a dump, after the dump's own."""
    whose = f"in our own plan for {ours.program.target.name}"
    return _copy_section(f"Copies {whose}", _copies_in(ours)) + _padding_section(f"Padding {whose}", ours.padding)


def _title(account: Account) -> str:
    program = account.program
    if account.is_dump:
        return "Copies in the dump (XLA's own)" if program.marks.get("is_scheduled") else "Copies in the dump"
    return "Copies" if program.target.name == "cpu" else f"Copies for {program.target.name}"


def _amount(nbytes: int) -> str:
    return f"{size_text(nbytes)} ({nbytes:,} bytes)" if nbytes >= 1000 else size_text(nbytes)


def _sum(allocations: Iterable[Allocation]) -> int:
    return sum(allocation.nbytes for allocation in allocations)


def _short(shape: Shape) -> str:
    count = len(shape.leaves())
    return str(shape) if count < 2 else f"{count} arrays" + (f", {size_text(shape.nbytes)}" if shape.nbytes else "")


def _copies_in(account: Account) -> Sequence[Copy]:
    return heaviest_first((*account.copies, *account.buffer_copies))


def _total(copies: Sequence[Copy]) -> str:
    text = f"{len(copies):,}, of {_amount(bytes_per_call(copies))} in all"
    if not all(copy.runs_known for copy in copies):
        return f"{text}, with one trip for each loop whose trips cannot be read"
    return f"{text}, counting every trip" if any(copy.runs != 1 for copy in copies) else text


def _copy_section(title: str, copies: Sequence[Copy]) -> list[Markup]:
    if not copies:
        return [Heading(title, "none", "green")]
    rows = [([(size_text(copy.nbytes), "bold red")], _copied(copy), copy.location) for copy in copies]
    notes = [list(_copy_notes(copy)) for copy in copies]
    table = Table(("size", "array", "where"), rows, sentence=("", " of ", ", at "), notes=notes)
    by_line = _by_line((copy.location, copy.nbytes * copy.runs) for copy in copies) if len(copies) > LISTED else []
    return [Heading(title, _total(copies), "red"), table, *by_line]


def _copied(copy: Copy) -> str:
    repeats = f", {copy.runs:,} times a call" if copy.runs != 1 else ""
    return f"{copy.shape.without_layout()}{repeats}{'' if copy.runs_known else ', on every trip of a loop'}"


def _copy_notes(copy: Copy) -> Iterator[Line]:
    def near(location: Location) -> str:
        if not location.file or location[:2] == copy.location[:2]:
            return ""
        return f" (line {location.line})" if location.file == copy.location.file else f" ({location})"

    for verb, demand in zip(("made as  ", "wanted as"), copy.demands):
        own = f"{demand.op} " in demand.reason and demand.origin == demand.location
        cause = "" if own else f" by {demand.op}{near(demand.location)}"
        cause += f"{':' if own else ', because'} {demand.reason}{near(demand.origin)}"
        yield [(f"{verb} ", ""), (str(demand.layout), "bold"), (cause, "")]
    if not copy.demands:
        yield [(copy.reason or f"a {copy.kind} from {copy.source} to {copy.shape}", "")]
    for fix in copy.fixes:
        yield from _fix_lines(fix, _gain(fix, copy))


def _gain(fix: Fix, copy: Copy) -> str:
    if fix.saves_per_call > 0:
        return f"saves {size_text(fix.saves_per_call)}"
    return "leaves a plain copy, which is faster" if copy.runs_known else "saves it on every trip"


def _fix_lines(fix: Fix, gain: str) -> Iterator[Line]:
    yield [("fix: ", "bold green"), (f"{fix.action}: {gain}", "green")]
    if fix.in_jax:
        yield [(f"     in JAX: {fix.in_jax}", "dim")]


def _wasted(padding: Sequence[Padding]) -> int:
    return sum(x.padded_nbytes - x.nbytes for x in padding)


def _padding_section(title: str, padding: Sequence[Padding]) -> list[Markup]:
    if not padding:
        return []
    rows = [
        ([(size_text(x.padded_nbytes), "bold red")], size_text(x.nbytes), f"{x.op} {x.shape}", x.location)
        for x in padding
    ]
    notes = [list(_padding_notes(x)) for x in padding]
    return [
        Heading(title, f"{_amount(_wasted(padding))} in {counted(len(padding), 'array')}", "red"),
        Table(("takes", "needs", "array", "where"), rows, sentence=("", " for the ", " of ", ", at "), notes=notes),
    ]


def _padding_notes(padding: Padding) -> Iterator[Line]:
    for fix in padding.fixes:
        added = f", but copies {size_text(-fix.saves_per_call)} more" if fix.saves_per_call < 0 else ""
        yield from _fix_lines(fix, f"saves {size_text(fix.saves)}{added}")


def _hint_section(hints: Sequence[Hint]) -> list[Markup]:
    if not hints:
        return []
    matrices = counted(len(hints), "matrix", "matrices")
    return [
        Heading("Hints", f"{matrices} would multiply a vector faster with the contraction axis minor", "yellow"),
        Table(("size", "what to do", "where"), [(size_text(x.nbytes), x.action, x.location) for x in hints]),
    ]


def _memory_section(account: Account, is_report: bool) -> list[Markup]:
    usage = account.usage
    live = usage.live_at_peak
    if not live:
        return []
    peak = _amount(usage.peak_bytes)
    blocks: list[Markup] = [Heading("Memory", f"{peak}, in the arrays that the report lists")]
    if not is_report:
        estimate = ", as estimated from the dump's order" if account.is_dump else ""
        blocks = [
            Heading(_per_device("Peak memory", account), f"{peak}, beside arguments and constants{estimate}"),
            *_memory_advice(account),
        ]
    if len(usage.curve) > LISTED and not is_report:
        where = f" in {usage.peak_at.layer}" if usage.peak_at.layer else ""
        where += ", backward" if usage.peak_at.is_backward else ""
        blocks.append(
            Curve(usage.curve, "live memory, from the call's start to its end", size_text(usage.peak_bytes) + where)
        )
    sums = _by_layer(live) + (_by_line((x.location, x.nbytes) for x in live) if len(live) > LISTED else [])
    if not sums:
        return [*blocks, _allocations(live)]
    return [*blocks, *sums, _subheading("the largest arrays"), dataclasses.replace(_allocations(live), listed=_BRIEFLY)]


def _memory_advice(account: Account) -> Iterator[Markup]:
    for fix in account.memory_fixes:
        yield from (Paragraph([("  ", ""), *line]) for line in _fix_lines(fix, f"saves {size_text(fix.saves)}"))
    if kept := account.usage.kept_for_backward:
        cure = "jax.checkpoint around a layer computes its part again instead"
        yield Paragraph(f"  {size_text(kept)} is kept from the forward pass for the backward one: {cure}")


def _subheading(title: str) -> Paragraph:
    return Paragraph(f"  {title}:", "bold")


def _by_layer(live: Sequence[Allocation]) -> list[Markup]:
    sums = _at_best_depth(lambda depth: summed_by_layer(live, depth))
    if not any(sums):
        return []
    total = _sum(live)
    rows = [(size_text(nbytes), f"{nbytes / total:.0%}", _layer_name(layer, sums)) for layer, nbytes in sums.items()]
    return [_subheading("by layer"), Table(("size", "share", "layer"), rows, bars=list(sums.values()))]


def _at_best_depth(summed: Callable[[int], dict[str, Any]]) -> dict[str, Any]:
    """Layers in as much detail as fits a table, but past the names that all of them begin with."""
    choices = [summed(depth) for depth in range(1, DEEPEST + 1)]
    telling = [sums for sums in choices if len(sums.keys() - {""}) > 1] or choices[-1:]
    return next((sums for sums in reversed(telling) if len(sums) <= LISTED), telling[0])


def _per_device(title: str, account: Account) -> str:
    return title if account.devices == 1 else f"{title} on each of {account.devices:,} devices"


def _work_section(account: Account) -> list[Markup]:
    workload = account.workload
    total = workload.total
    if not total.bytes_moved:
        return []
    summary = f"{flops_text(total.flops)}, {size_text(total.bytes_moved)} read and written"
    summary += f", {size_text(total.collective_bytes)} in collectives" if total.collective_bytes else ""
    summary += "" if workload.are_trips_known else ", with one trip for each loop whose trips cannot be read"
    layers = _at_best_depth(workload.by_layer)
    by_op = workload.summed_by(lambda part: part.op)
    tables = [("layer", layers, LISTED)] if any(layers) else []
    tables += [("op", by_op, _BRIEFLY if tables else LISTED)] if len(by_op) > 1 else []
    blocks: list[Markup] = [Heading(_per_device("Work", account), summary)]
    for kind, loads, listed in tables:
        columns = ("arithmetic", "moved", "FLOP/byte", *["collectives"] * bool(total.collective_bytes))
        rows = [(*_load_cells(load)[: len(columns)], _layer_name(name, loads)) for name, load in loads.items()]
        blocks.append(Table((*columns, kind), rows, is_headed=True, listed=listed))
    if workload.uncounted:
        blocks.append(Paragraph(f"  The FLOPs of {', '.join(workload.uncounted)} are unknown, and left out.", "yellow"))
    return blocks


def _load_cells(load: Load) -> list[str]:
    intensity = f"{load.flops / load.bytes_moved:,.1f}" if load.flops and load.bytes_moved else ""
    amounts = [size_text(nbytes) if nbytes else "" for nbytes in (load.bytes_moved, load.collective_bytes)]
    return [flops_text(load.flops) if load.flops else "", amounts[0], intensity, amounts[1]]


def _layer_name(layer: str, layers: Iterable[str]) -> Line:
    if not layer:
        return [("outside all layers", "dim")]
    return [(layer, ""), (" itself" if any(other.startswith(f"{layer}/") for other in layers) else "", "dim")]


def _by_line(amounts: Iterable[tuple[Location, int]]) -> list[Markup]:
    totals: Counter[Location] = Counter()
    for location, nbytes in amounts:
        totals[Location(*location[:2])] += nbytes
    ranked = totals.most_common()
    rows = [(size_text(nbytes), line) for line, nbytes in ranked]
    table = Table(("size", "line"), rows, bars=[nbytes for _, nbytes in ranked], listed=_BRIEFLY)
    return [_subheading("by line"), table]


def _allocations(allocations: Sequence[Allocation]) -> Table:
    rows = [(size_text(x.nbytes), x.op, _short(x.shape), x.location) for x in allocations]
    return Table(("size", "op", "array", "where"), rows)


def _fusion_section(fusions: Sequence[Fusion]) -> list[Markup]:
    if not fusions:
        return []
    members = counted(sum(len(fusion.ops) for fusion in fusions), "op")
    ranked = sorted(fusions, key=lambda x: -(x.shape.nbytes or 0))
    rows = [(_short(x.shape), summary_of(x.ops), x.locations[-1] if x.locations else NOWHERE) for x in ranked]
    table = Table(("result", "ops", "where"), rows, listed=_BRIEFLY)
    return [Heading("Fusions", f"{len(fusions):,}, of {members} in all"), table]


def summary_of(opcodes: Iterable[str]) -> str:
    """Such as "subtract, 2 add, rsqrt, 2 multiply, ..."."""
    work = Counter(name for name in opcodes if name not in ("broadcast", "bitcast"))
    names = [name if count == 1 else f"{count} {name}" for name, count in work.items()]
    return ", ".join(names[:_NAMED_OPS]) + (", ..." if len(names) > _NAMED_OPS else "")


def _folding_section(account: Account) -> list[Markup]:
    if not account.folding:
        return []
    declined = [(x.op, _short(x.shape), x.declined, x.location) for x in account.folding if x.declined]
    folded = counted(len(account.folding) - len(declined), "op")
    return [
        Heading("Folding", f"{folded} computed at compile time, {len(declined):,} declined"),
        Table(("op", "result", "why not", "where"), declined, listed=_BRIEFLY),
    ]
