"""A report as lines of text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from ...ir.support.errors import Location, printable
from ...ir.syntax.attributes import TextLocation
from ...ir.types.shape import Shape
from ..reports.text import Line, counted, heading, size_text
from .account import Account
from .findings import Allocation, Copy, Fix, Fusion, Padding, bytes_per_call, heaviest_first

_LISTED = 12  # entries of each list that the text shows; `to_dict` has them all
_SUMMED_LINES = 5
_NAME_SHOWN = 80  # characters, from the end of a path of scopes


def account_lines(account: Account, given: Sequence[Copy]) -> list[Line]:
    is_report = "mm_memory_report" in account.program.marks  # which lists arrays, and not all that makes them
    lines = _copy_section(_title(account), account) if account.copies or not is_report else []
    if given:
        lines += heading("Copies in the module as given (XLA's, if it is a dump)", _total(given))
        lines += _table([(size_text(x.nbytes), f"{x.source} to {x.shape}", str(x.location)) for x in given])
    lines += _padding_section("Padding", account.padding)
    if account.hints:
        matrices = counted(len(account.hints), "matrix", "matrices")
        lines += heading("Hints", f"{matrices} would multiply a vector faster with the summed axis minor", "yellow")
        lines += _table([(size_text(x.nbytes), x.action, str(x.location)) for x in account.hints])
    if account.scratch:
        lines += _memory_section("Scratch", account.scratch, "which kernels fill for themselves")
    if account.folding:
        declined = [(x.op, _short(x.shape), x.declined, str(x.location)) for x in account.folding if x.declined]
        folded = counted(len(account.folding) - len(declined), "op")
        lines += heading("Folding", f"{folded} computed at compile time, {len(declined):,} declined")
        lines += _table(declined)
    if account.fusions:
        members = counted(sum(len(fusion.ops) for fusion in account.fusions), "op")
        lines += heading("Fusions", f"{len(account.fusions):,}, of {members} in all")
        lines += _table([_fusion_row(x) for x in sorted(account.fusions, key=lambda x: -(x.shape.nbytes or 0))])
    if account.live_at_peak and is_report:
        lines += _memory_section("Memory", account.live_at_peak, "in the arrays that the report lists")
    elif account.live_at_peak:
        estimate = ", as estimated from the dump's order" if account.is_dump else ""
        lines += _memory_section("Peak memory", account.live_at_peak, f"beside arguments and constants{estimate}")
    for remark in account.remarks:
        lines += [[], [(remark, "yellow")]]
    return lines[1:]


def _title(account: Account) -> str:
    program = account.program
    if account.is_dump:
        return "Copies in the dump (XLA's own)" if program.marks.get("is_scheduled") else "Copies in the dump"
    return "Copies" if program.target.name == "cpu" else f"Copies for {printable(program.target.name)}"


def comparison_lines(ours: Account) -> list[Line]:
    """Our plan for a dump, after the dump's own."""
    whose = f"in our own plan for {printable(ours.program.target.name)}"
    return _copy_section(f"Copies {whose}", ours) + _padding_section(f"Padding {whose}", ours.padding)


def _place(location: Location) -> str:
    """Where a dump gives no source line, the name that the framework gave the op is the best lead."""
    if isinstance(location, TextLocation) and location.op_name:
        return f"{location} ({printable(location.op_name[-_NAME_SHOWN:])})"
    return str(location)


def _amount(nbytes: int) -> str:
    return f"{size_text(nbytes)} ({nbytes:,} bytes)" if nbytes >= 1000 else size_text(nbytes)


def _total(copies: Sequence[Copy]) -> str:
    text = f"{len(copies):,}, of {_amount(bytes_per_call(copies))} in all"
    if not all(copy.runs_known for copy in copies):
        return f"{text}, with one trip for each loop whose trips cannot be read"
    return f"{text}, counting every trip" if any(copy.runs != 1 for copy in copies) else text


def _table(rows: list[tuple[str, ...]]) -> Iterator[Line]:
    """Columns that line up. The last one is a location."""
    shown = [[printable(cell) for cell in row] for row in rows[:_LISTED]]
    widths = [max(map(len, column)) for column in zip(*shown)]
    for *cells, where in shown:
        yield [("  " + "".join(f"{cell:{width}}  " for cell, width in zip(cells, widths)), ""), (where, "cyan")]
    yield from _unlisted(len(rows))


def _unlisted(count: int) -> list[Line]:
    return [[(f"  and {count - _LISTED:,} more", "dim")]] if count > _LISTED else []


def _short(shape: Shape) -> str:
    return str(shape) if len(shape.leaves()) < 3 else f"({len(shape.leaves())} arrays)"


def _memory_section(title: str, allocations: Sequence[Allocation], remark: str) -> list[Line]:
    rows = [(size_text(x.nbytes), x.op, _short(x.shape), _place(x.location)) for x in allocations]
    return [*heading(title, f"{_amount(sum(x.nbytes for x in allocations))}, {remark}"), *_table(rows)]


def _copy_section(title: str, account: Account) -> list[Line]:
    copies = heaviest_first((*account.copies, *account.buffer_copies))
    lines = heading(title, _total(copies) if copies else "none", "red" if copies else "green")
    for number, copy in enumerate(copies[:_LISTED], 1):
        lines += _copy_lines(number, copy)
    return [*lines, *_unlisted(len(copies)), *(_by_line(copies) if len(copies) > _LISTED else ())]


def _by_line(copies: Sequence[Copy]) -> Iterator[Line]:
    totals: Counter[Location] = Counter()
    for copy in copies:
        totals[Location(*copy.location[:2])] += copy.nbytes * copy.runs
    yield [("  by line:", "bold")]
    yield from _table([("", size_text(nbytes), str(line)) for line, nbytes in totals.most_common(_SUMMED_LINES)])


def _copy_lines(number: int, copy: Copy) -> Iterator[Line]:
    def near(location: Location) -> str:
        if not location.file or location[:2] == copy.location[:2]:
            return ""
        return f" (line {location.line})" if location.file == copy.location.file else f" ({location})"

    repeats = f", {copy.runs:,} times a call" if copy.runs != 1 else ""
    repeats += "" if copy.runs_known else ", on every trip of a loop"
    what = f" of {copy.shape.without_layout()}{repeats}, at "
    yield [(f"  {number}. ", ""), (size_text(copy.nbytes), "bold red"), (what, ""), (_place(copy.location), "cyan")]
    for verb, demand in zip(("made as  ", "wanted as"), copy.demands):
        own = f"{demand.op} " in demand.reason and demand.origin == demand.location
        cause = "" if own else f" by {demand.op}{near(demand.location)}"
        cause += f"{':' if own else ', because'} {demand.reason}{near(demand.origin)}"
        yield [(f"     {verb} ", ""), (str(demand.layout), "bold"), (cause, "")]
    if not copy.demands:
        yield [(f"     {copy.reason or f'a {copy.kind} from {copy.source} to {copy.shape}'}", "")]
    for fix in copy.fixes:
        yield from _fix_lines(fix, _gain(fix, copy))


def _gain(fix: Fix, copy: Copy) -> str:
    if fix.saves_per_call > 0:
        return f"saves {size_text(fix.saves_per_call)}"
    return "leaves a plain copy, which is faster" if copy.runs_known else "saves it on every trip"


def _fix_lines(fix: Fix, gain: str) -> Iterator[Line]:
    yield [("     fix: ", "bold green"), (f"{fix.action}: {gain}", "green")]
    if fix.in_jax:
        yield [(f"          in JAX: {fix.in_jax}", "dim")]


def _padding_section(title: str, padding: Sequence[Padding]) -> list[Line]:
    if not padding:
        return []
    wasted = sum(x.padded_nbytes - x.nbytes for x in padding)
    lines = heading(title, f"{_amount(wasted)} in {counted(len(padding), 'array')}", "red")
    for number, x in enumerate(padding[:_LISTED], 1):
        what = f" for the {size_text(x.nbytes)} of {printable(x.op)} {x.shape}, at "
        lines.append(
            [(f"  {number}. ", ""), (size_text(x.padded_nbytes), "bold red"), (what, ""), (_place(x.location), "cyan")]
        )
        for fix in x.fixes:
            added = f", but copies {size_text(-fix.saves_per_call)} more" if fix.saves_per_call < 0 else ""
            lines += _fix_lines(fix, f"saves {size_text(fix.saves)}{added}")
    return lines + _unlisted(len(padding))


def _fusion_row(fusion: Fusion) -> tuple[str, ...]:
    work = Counter(name for name in fusion.ops if name not in ("broadcast", "bitcast"))
    names = [name if count == 1 else f"{count} {name}" for name, count in work.items()]
    shown = ", ".join(names[:4]) + (", ..." if len(names) > 4 else "")
    return _short(fusion.shape), shown, str(fusion.locations[-1] if fusion.locations else Location())
