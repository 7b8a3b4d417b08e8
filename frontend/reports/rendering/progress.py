"""What shows while a report takes long: the stage and a clock, which vanish at the end. Files and pipes get nothing."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar, copy_context
from typing import Any

from ....ir.support.context import setting
from ....ir.support.errors import printable

PATIENCE = 1.0  # seconds, during which nothing is shown
_TICK = 0.5  # seconds between the updates of a notebook


class _Display:
    def __init__(self) -> None:
        self.stages: list[str] = []
        self.console: Any = None  # a terminal's, which can print above the clock
        self._start = time.monotonic()

    def _text(self) -> str:
        return f"{': '.join(self.stages)} ({time.monotonic() - self._start:.0f} s)"

    @contextlib.contextmanager
    def in_notebook(self, delay: float) -> Iterator[None]:
        """One output that is rewritten. That needs no widget, as `rich` would."""
        display = sys.modules["IPython.display"].display
        is_done = threading.Event()

        def tick() -> None:
            if is_done.wait(delay):
                return
            output = display({"text/plain": self._text()}, raw=True, display_id=True)
            while not is_done.wait(_TICK):
                output.update({"text/plain": self._text()}, raw=True)
            output.update({"text/plain": ""}, raw=True)

        ticker = threading.Thread(target=copy_context().run, args=[tick], daemon=True)  # the context names the cell
        ticker.start()
        try:
            yield
        finally:
            is_done.set()
            ticker.join()

    @contextlib.contextmanager
    def on_terminal(self, delay: float) -> Iterator[None]:
        from rich.console import Console
        from rich.live import Live
        from rich.spinner import Spinner
        from rich.text import Text

        spinner = Spinner("dots")

        def picture() -> Any:
            spinner.text = Text(self._text())
            return spinner

        # The user's function may print, and that must go where it always does.
        streams: dict[str, Any] = {"redirect_stdout": False, "redirect_stderr": False}
        self.console = Console(stderr=True)
        live = Live(console=self.console, transient=True, get_renderable=picture, **streams)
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
    elif _is_notebook() or (sys.stderr is not None and sys.stderr.isatty()):
        display = _Display()
        shown = display.in_notebook if _is_notebook() else display.on_terminal
        with setting(_display, display), progress(stage), shown(delay):
            yield
    else:
        yield


def announce(news: str) -> None:
    """Tell the user something that should not wait for the report. It goes to standard error, and stays there."""
    display = _display.get()
    if display is not None and display.console is not None:
        display.console.out(printable(news), highlight=False)
    elif sys.stderr is not None:
        print(printable(news), file=sys.stderr, flush=True)


def _is_notebook() -> bool:
    return "IPython.display" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")
