"""What a terminal shows while a report takes long: a spinner, the stage and a clock, which vanish at the end."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from ...ir.support.context import setting
from ...ir.support.errors import printable

PATIENCE = 1.0  # seconds, during which nothing is shown


class _Display:
    def __init__(self) -> None:
        self.stages: list[str] = []
        self._start = time.monotonic()

    @contextlib.contextmanager
    def shown_after(self, delay: float) -> Iterator[None]:
        from rich.console import Console
        from rich.live import Live
        from rich.spinner import Spinner
        from rich.text import Text

        spinner = Spinner("dots")

        def picture() -> Any:
            spinner.text = Text(f"{': '.join(self.stages)} ({time.monotonic() - self._start:.0f} s)")
            return spinner

        # The user's function may print, and that must go where it always does.
        streams: dict[str, Any] = {"redirect_stdout": False, "redirect_stderr": False}
        live = Live(console=Console(stderr=True), transient=True, get_renderable=picture, **streams)
        timer = threading.Timer(delay, live.start, [True])
        timer.start()
        try:
            if not delay:
                timer.join()
            yield
        finally:
            timer.cancel()
            timer.join()
            live.stop()


_display: ContextVar[_Display | None] = ContextVar("display", default=None)


@contextlib.contextmanager
def progress(stage: str, delay: float = PATIENCE) -> Iterator[None]:
    """Name the work that is done inside. Inner stages are shown after the outer ones: `diagnosing: trial 3`."""
    if (display := _display.get()) is not None:
        display.stages.append(printable(stage))
        try:
            yield
        finally:
            display.stages.pop()
    elif sys.stderr is not None and sys.stderr.isatty():
        display = _Display()
        with setting(_display, display), progress(stage), display.shown_after(delay):
            yield
    else:
        yield
