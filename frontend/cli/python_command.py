"""`minormajor python`: runs a script as Python would, with JAX's programs as our code, and reports on it."""

from __future__ import annotations

import argparse
import os
import runpy
import sys
import traceback
from typing import Any

from ...ir.support.errors import BadValue, printable
from ...ir.support.files import accessing
from ...ir.support.frames import OURS
from ..jax.takeover.log import summary
from ..jax.takeover.state import switch
from ..jax.takeover.switch import VARIABLE, turn
from ..reports.scripts.profiler import Profiler

FAILED = 1


class _Stopped(Exception):
    """Raised inside the call that was diagnosed, to end the script."""


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--summary", action="store_true", help="list each program, who ran it and its compile time")
    parser.add_argument("--diagnose", action="store_true", help="stop at the first call that makes a NaN or infinity")
    parser.add_argument("--profile", action="store_true", help="give the script's time by line")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, with its arguments")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="the script, with its arguments")


class _Diagnoser:
    def __init__(self) -> None:
        self.has_found = False

    def build(self, name: str, source: Any) -> Any:
        from ..reports.scripts.watcher import WatchedProgram

        return WatchedProgram(name, source, self._alarm).built

    def _alarm(self, name: str, diagnosis: object) -> None:
        if not self.has_found:
            self.has_found = True
            _report(f"A call of {printable(name)} made a NaN or an infinity.\n\n{diagnosis}")
        raise _Stopped("minormajor python --diagnose stopped the script")


def run_script(options: argparse.Namespace) -> int:
    """Gives the script's exit status, or 1 if `--diagnose` stopped it. The reports go to standard error."""
    words = [*(options.module or ()), *options.script]
    if not words:
        raise BadValue("there is nothing to run: name a script, or a module after -m")
    if options.diagnose and options.profile:
        raise BadValue("--diagnose would be timed with the script: use it and --profile one at a time")
    if not options.module:
        with accessing(words[0], "read") as file:
            file.stat()
    is_strict = os.environ.get(VARIABLE) == "strict"
    os.environ[VARIABLE] = "strict" if is_strict else "1"  # for the script's own children
    turn(is_on=True, is_strict=is_strict)
    diagnoser = _Diagnoser()
    profiler = Profiler() if options.profile else None
    switch.build = diagnoser.build if options.diagnose else profiler and profiler.build
    try:
        _run(words, is_module=bool(options.module))
    except Exception as error:
        if not diagnoser.has_found:
            traceback.print_exception(error.with_traceback(_scripts_part(error)))
        return FAILED
    finally:
        if profiler:
            _report(profiler.finish())
        if options.summary:
            _report(summary())
    if options.diagnose and not diagnoser.has_found:
        _report("No call turned finite arguments into a NaN or an infinity that it did not mean.")
    return FAILED if diagnoser.has_found else 0


def _run(words: list[str], is_module: bool) -> None:
    sys.argv = words
    if is_module:
        sys.path[0] = os.getcwd()
        runpy.run_module(words[0], run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = os.path.dirname(os.path.realpath(words[0]))
        runpy.run_path(words[0], run_name="__main__")


def _scripts_part(error: Exception) -> Any:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith((*OURS, "<frozen runpy>")):
        frames = frames.tb_next
    return frames


def _report(report: object) -> None:
    sys.stdout.flush()
    print(f"\n{report}", file=sys.stderr)
