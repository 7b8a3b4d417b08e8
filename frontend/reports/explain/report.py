"""What `mm.explain` found."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ....ir.support.files import FilePath
from ....passes.cleanup.fold import Folding
from ..rendering.page import Markup
from ..rendering.progress import progress
from ..rendering.text import Printable, as_data, counted
from . import drawing, graph, text
from .account import Account
from .findings import Allocation, Copy, Fix, Fusion, Hint, Padding, bytes_per_call
from .usage import summed_by_layer
from .workload import Load

_DATA = """bytes_copied bytes_per_call scratch_bytes peak_bytes copies given_copies buffer_copies padding hints scratch
folding fusions live_at_peak memory_by_layer memory_fixes flops bytes_moved collective_bytes work_by_layer
""".split()  # noqa: SIM905


class Report(Printable):
    """What `explain` found. Print it, or draw it. Each list has its weightiest entry first."""

    def __init__(self, given: tuple[Copy, ...], main: Account, ours: Callable[[], Account], shows_ours: bool) -> None:
        self._given = given
        self._main = main  # of a dump, the dump's own; otherwise ours
        self._ours = ours  # a dump is planned only when that is asked for
        self._shows_ours = shows_ours

    @property
    def copies(self) -> tuple[Copy, ...]:
        """The changes of layout in our plan."""
        return self._ours().copies

    @property
    def given_copies(self) -> tuple[Copy, ...]:
        """Those in the module as it was given: XLA's, if it is one of XLA's dumps."""
        return self._given

    @property
    def buffer_copies(self) -> tuple[Copy, ...]:
        """Arrays that are copied whole for another reason than their layout in the graph."""
        return self._main.buffer_copies

    @property
    def padding(self) -> tuple[Padding, ...]:
        return self._main.padding

    @property
    def hints(self) -> tuple[Hint, ...]:
        """Layouts that save no copy, but time."""
        return self._main.hints

    @property
    def scratch(self) -> tuple[Allocation, ...]:
        """What our kernels copy for themselves."""
        return self._main.scratch

    @property
    def folding(self) -> tuple[Folding, ...]:
        return self._main.folding

    @property
    def fusions(self) -> tuple[Fusion, ...]:
        return self._main.fusions

    @property
    def live_at_peak(self) -> tuple[Allocation, ...]:
        """Results and intermediate values; arguments and constants are not counted."""
        return self._main.usage.live_at_peak

    @property
    def memory_by_layer(self) -> dict[str, int]:
        """The bytes that are live at the peak, by the layer that made them. "" stands for no layer."""
        return summed_by_layer(self.live_at_peak)

    @property
    def memory_fixes(self) -> tuple[Fix, ...]:
        """Donations that lower the peak."""
        return self._main.memory_fixes

    @property
    def bytes_copied(self) -> int:
        return sum(copy.nbytes for copy in self.copies)

    @property
    def bytes_per_call(self) -> int:
        """Every copy's bytes, whatever its reason, times the trips of the loops around it."""
        return bytes_per_call((*self._main.copies, *self._main.buffer_copies))

    @property
    def scratch_bytes(self) -> int:
        return sum(allocation.nbytes for allocation in self.scratch)

    @property
    def peak_bytes(self) -> int:
        """On one device."""
        return self._main.usage.peak_bytes

    @property
    def flops(self) -> int:
        """Of one call on one device, as `profile` counts them."""
        return self._main.workload.total.flops

    @property
    def bytes_moved(self) -> int:
        """What one call reads from memory and writes to it."""
        return self._main.workload.total.bytes_moved

    @property
    def collective_bytes(self) -> int:
        """The larger side of each collective, times the trips of the loops around it."""
        return self._main.workload.total.collective_bytes

    @property
    def work_by_layer(self) -> dict[str, Load]:
        """Each layer's `flops`, `bytes_moved` and `collective_bytes`. "" stands for no layer."""
        return self._main.workload.by_layer()

    def to_dict(self) -> dict[str, Any]:
        """Everything in the report, ready for `json.dumps`."""
        return {**{name: as_data(getattr(self, name)) for name in _DATA}, "remarks": list(self._main.remarks)}

    def to_dot(self, *, fold: bool = True) -> str:
        """The optimized graph, or the dump, in Graphviz's language, with layouts on the edges and copies in red.

        A large graph is folded until it can be read: its fusions first, then its layers, or else its source lines.
        """
        return drawing.to_dot(self._main.program, fold)

    def draw(self, path: FilePath, *, fold: bool = True) -> None:
        """Write `to_dot()` to a .dot file; or, where Graphviz is installed, render it as .svg, .png or .pdf."""
        with progress("drawing"):
            drawing.draw(self._main.program, path, fold)

    def to_networkx(self) -> Any:
        """The graph, never folded, as a `networkx.MultiDiGraph`."""
        return graph.to_networkx(self._main.program)

    def __repr__(self) -> str:
        count = len(self._main.copies) + len(self._main.buffer_copies)
        return f"<Report: {counted(count, 'copy', 'copies')}, {self.bytes_per_call:,} bytes copied in a call>"

    def _blocks(self) -> list[Markup]:
        blocks = text.account_blocks(self._main, () if self._main.is_dump else self._given)
        return blocks + text.comparison_blocks(self._ours()) if self._shows_ours else blocks
