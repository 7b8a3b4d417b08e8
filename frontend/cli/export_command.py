"""`minormajor export`."""

from __future__ import annotations

import argparse

from ...ir.module import Module
from ..export.entry import export
from ..reports.rendering.progress import progress


def add_export_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", default="-", help="HLO text or StableHLO (default: standard input)")
    parser.add_argument("-o", "--output", required=True, metavar="LIBRARY", help="a file ending in .so, .dylib or .a")
    parser.add_argument("--name", help="of the C function and the header (default: the library's, without `lib`)")
    parser.add_argument("--cpu", help="x86-64-v2, x86-64-v3, x86-64-v4 or aarch64 (default: this machine's)")


def export_module(module: Module, options: argparse.Namespace) -> None:
    with progress("compiling", delay=0):
        export(module, to=options.output, name=options.name, cpu=options.cpu)
