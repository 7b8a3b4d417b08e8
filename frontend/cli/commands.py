"""The command line. Each command is a function, whose docstring is its help."""

from __future__ import annotations

import argparse
import functools
import json
import os
import re
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...ir import ops
from ...ir.core.graph import Computation, walk
from ...ir.core.registry import DEFAULT, Op
from ...ir.module import Module, program_of
from ...ir.program.program import Program
from ...ir.program.trace import add_parameter
from ...ir.signatures.signature import length_attr
from ...ir.support.errors import BadValue, Error, Location, printable, user_location
from ...ir.support.files import accessing, write_whole
from ...ir.syntax.attributes import TextLocation
from ...ir.text.files import decoded, unpacked
from ...ir.text.parser import parse_named
from ...ir.text.pasted import unwrapped
from ...ir.types.convert import widen
from ...ir.types.shape import shape_of
from ...ir.types.tuples import leaves_of
from ...ir.values.literal import borrow
from ...passes.pipeline import PASSES
from ...runtime.host.disk_cache import MOST_BYTES, cache_folder, stored_sizes
from ..graphs.optimizing.optimize import optimize
from ..jax.bridge.interop import from_stablehlo, to_stablehlo
from ..jit.executable import compile
from ..reports.accuracy.measure import DEFAULT_TOLERANCE
from ..reports.check.entry import check
from ..reports.compare.entry import compare
from ..reports.diagnose.entry import diagnose
from ..reports.explain.entry import explain
from ..reports.profile.entry import profile
from ..reports.rendering.progress import progress
from ..reports.rendering.text import as_data, counted, size_text
from .array_files import arguments_for, write_results
from .demo import show_demo
from .export_command import add_export_options, export_module
from .listing import FORMS, native_listing
from .python_command import add_options, run_script
from .user_files import ALL_OURS, Definitions, as_users_mistake

OK = 0
DIFFERENT = 1
BAD_INPUT = 2
OUR_FAULT = 70
INTERRUPTED = 130
PIPE_CLOSED = 141
_MLIR_BYTECODE = b"ML\xefR"
_MLIR_TEXT = re.compile(r'(?:\s++|//[^\n]*+)*+(?:module\b|"?func\.func\b|"?vhlo\.func|"builtin\.module"|[#!]\w)')

Flags = argparse.Namespace
_progress = functools.partial(progress, delay=0)


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    launcher = user_location()
    try:
        status = _execute(options)
        sys.stdout.flush()
        return status or OK
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's last flush fails too
        return PIPE_CLOSED
    except (Error, MemoryError, OSError) as error:
        # The line that started this program is no help; a line of the module's source is.
        message = str(error).removesuffix(f"\n  at {launcher}") or "out of memory"
        print(f"minormajor: error: {message}", file=sys.stderr)
        return BAD_INPUT
    except Exception:  # left to Python, it would exit as a difference does
        traceback.print_exc()
        return OUR_FAULT


def _execute(options: Flags) -> int | None:
    paths = getattr(options, "load", [])
    options.defined = Definitions(paths)
    try:
        return options.command(options)
    except (Error, MemoryError, OSError):
        raise
    except Exception as error:
        if mistake := as_users_mistake(error, paths):
            raise mistake from error
        raise


def _opt(options: Flags) -> None:
    """Run passes over a module, and print it."""
    module = _read(options.file)
    with _progress("optimizing"):
        passes = options.defined.passes(options.passes)
        if options.emit == "graph":
            module = optimize(module, passes, dump_to=options.dump_to, target=options.defined.target(options.target))
            text = to_stablehlo(module) if options.stablehlo else None
        elif options.target or options.dump_to:
            raise BadValue(f"--emit {options.emit} shows this machine's code: leave out --target and --dump-to")
        else:
            text = native_listing(module, passes, options.emit)
    if options.output == "-":
        sys.stdout.write(str(module) if text is None else text)
    elif text is None:
        module.save(options.output)
    else:
        write_whole(options.output, text.encode())


def _python(options: Flags) -> int:
    """Run a Python script, with all that JAX compiles for the CPU as our code."""
    return run_script(options)


def _run(options: Flags) -> None:
    """Run a module on arrays from files, or on random ones."""
    module, arguments = _read_with_arguments(options)
    with _progress("compiling"):
        executable = compile(module, backend=options.backend, passes=options.defined.passes(options.passes))
    with _progress("running"):
        results = [np.asarray(leaf) for leaf in leaves_of(executable(*arguments))]
    if options.output:
        write_results(options.output, results)
    if options.json:
        _print_json({"results": [{"shape": str(shape_of(x)), "values": widen(x).tolist()} for x in results]})
    elif not options.output:
        print("\n".join(f"{shape_of(x)}\n{np.array2string(widen(x))}" for x in results))


def _explain(options: Flags) -> None:
    """Report a module's copies and their causes, its fusions, its peak memory and its work."""
    module = _read(options.file)
    report = explain(module, backend=options.backend, target=options.defined.target(options.target))
    if options.draw:
        report.draw(options.draw, fold=not options.unfolded)
    if options.dot:
        sys.stdout.write(report.to_dot(fold=not options.unfolded))
    else:
        _show(report, options)


def _compare(options: Flags) -> int:
    """Compare our results with JAX's, and exit with 1 if they differ."""
    module, arguments = _read_with_arguments(options)
    report = compare(module, *arguments, ulps=options.ulps, backend=options.backend)
    _show(report, options)
    return OK if report.ok else DIFFERENT


def _check(options: Flags) -> int:
    """Check that passes keep a module's results, or that two modules agree, and exit with 1 if not."""
    module = _read(options.file)
    other = _read(options.other) if options.other else None
    module = module if other else _with_constants_filled(module, options.seed)
    passes = options.defined.passes(options.passes)
    report = check(module, passes=passes, against=other, ulps=options.ulps, seed=options.seed)
    if options.output and report.module:
        report.module.save(options.output)
    _show(report, options)
    return OK if report.ok else DIFFERENT


def _diagnose(options: Flags) -> int:
    """Find why a result is NaN or far from f64, and exit with 1 if one is."""
    module, arguments = _read_with_arguments(options)
    report = diagnose(module, *arguments, tolerance=options.tolerance)
    if options.output and report.fix:
        report.fix.module.save(options.output)
    _show(report, options)
    return OK if report.ok else DIFFERENT


def _profile(options: Flags) -> None:
    """Run a module as native code, and report where the time goes."""
    module, arguments = _read_with_arguments(options)
    report = profile(module, *arguments)
    if options.trace:
        report.save_trace(options.trace)
    _show(report, options)


def _export(options: Flags) -> None:
    """Compile a module to a C library, and write its header."""
    export_module(_read(options.file), options)


def _ops(options: Flags) -> None:
    """List the ops, or describe some."""
    entries = [_describe(DEFAULT[name]) for name in options.names or sorted(DEFAULT)]
    if options.json:
        return _print_json(entries)
    for entry in entries:
        attrs = [f"{attr['name']}: {attr['type']}" for attr in entry["attrs"]]
        groups = (", ".join(group) for group in (entry["inputs"], attrs) if group)
        print(f"{entry['name']}({'; '.join(groups)})")
        if options.names:
            if entry["doc"]:
                print(f"  {entry['doc']}")
            print(f"  layouts: {entry['layouts']}")


def _cache(options: Flags) -> None:
    """Show the cache of compiled code, or clear it."""
    if (folder := cache_folder()) is None:
        return print("The cache is off: MINORMAJOR_CACHE says so.")
    sizes = stored_sizes(folder)
    held = f"{counted(len(sizes), 'entry', 'entries')}, {size_text(sum(sizes.values()))}"
    for path in sizes if options.clear else ():
        path.unlink(missing_ok=True)
    print(f"{printable(str(folder))}: {f'cleared {held}' if options.clear else f'{held} of {size_text(MOST_BYTES)}'}")


def _demo(options: Flags) -> int:
    """Speed up some JAX functions, and show each report on them."""
    return OK if show_demo() else DIFFERENT


def _describe(op: Op) -> dict[str, Any]:
    return {
        "name": op.name,
        "inputs": [f"{arg.name}..." if length_attr(arg) else arg.name for arg in op.inputs],
        "attrs": [{"name": a.name, "type": a.type} for a in op.attrs if a.name not in op.signature.inferred],
        "layouts": getattr(op.layouts, "value", "it declares its own"),
        "doc": " ".join(op.doc.split()),
    }


def _read(path: str) -> Module:
    """HLO text, or StableHLO as text or bytecode. `-` is standard input."""
    if path == "-" and (sys.stdin is None or sys.stdin.isatty()):
        raise BadValue("there is no module to read: name a file, or pipe one in")
    with accessing(path, "read") as file:
        data = unpacked(sys.stdin.buffer.read() if path == "-" else file.read_bytes())
        source = data if data.startswith(_MLIR_BYTECODE) else unwrapped(decoded(data))
    name = "<stdin>" if path == "-" else path
    with _progress(f"reading {printable(name)}"):
        if isinstance(source, str) and not _MLIR_TEXT.match(source):
            return parse_named(source, name)
        return _read_stablehlo(source, name)


def _read_stablehlo(source: str | bytes, name: str) -> Module:
    """The importer sees only the content, so its places in the text get the file's name here."""

    def named(location: Location) -> Location:
        return TextLocation._make(location._replace(file=name)) if location.file == "<stablehlo>" else location

    try:
        module = from_stablehlo(source)
    except Error as error:
        error.location = named(error.location)
        raise
    for instruction in walk(program_of(module).entry):
        instruction.location = named(instruction.location)
    return module


def _read_with_arguments(options: Flags) -> tuple[Module, tuple[Any, ...]]:
    module = _read(options.file)
    for x in walk(program_of(module).entry):
        if x.op.name in ("infeed", "outfeed"):
            raise BadValue(f"nobody would serve this {x.op.name}: run the module from Python", x.location)
    return _with_constants_filled(module, options.seed), arguments_for(module, options.arguments, options.seed)


def _with_constants_filled(module: Module, seed: int) -> Module:
    """XLA prints a large constant as `{...}`. It gets random values, as an argument does."""
    program = program_of(module).clone()
    elided = [x for x in walk(program.entry) if x.op is ops.elided_constant]
    if not elided:
        return module
    taker = Computation()
    for x in elided:
        taker.root = add_parameter(taker, x.shape, x.location)
    values = arguments_for(Module(Program(taker)), [], seed + 1)  # or the first would equal the first argument
    for x, array in zip(elided, values):
        x.op, x.attrs = ops.constant, {"value": borrow(array)}
    filled = counted(len(elided), "constant")
    print(f"minormajor: note: filled {filled} that the text leaves out with random values", file=sys.stderr)
    return Module(program)


def _show(report: Any, options: Flags) -> None:
    if options.json:
        _print_json(report.to_dict())
    elif sys.stdout.isatty():
        from rich.console import Console

        Console().print(report)
    else:
        print(report)


def _print_json(value: Any) -> None:
    print(json.dumps(as_data(value), default=str))


def _pass_names(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 up")
    return int(text)


class _Command(argparse.ArgumentParser):
    """Lets options stand between file names, which argparse otherwise refuses in a subcommand."""

    _busy = False

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        if self._busy or self.get_default("command") is _python:  # all that follows a script is its own
            return super().parse_known_args(args, namespace)
        self._busy = True
        return self.parse_known_intermixed_args(args, namespace)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("minormajor", description="Optimize, run and study HLO and StableHLO programs.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", parser_class=_Command)

    def command(action: Callable[[Flags], int | None]) -> argparse.ArgumentParser:
        added = commands.add_parser(action.__name__[1:], help=action.__doc__, description=action.__doc__)
        added.set_defaults(command=action)
        return added

    opt, run, explaining, comparing, listing = map(command, (_opt, _run, _explain, _compare, _ops))
    checking = command(_check)
    diagnosing = command(_diagnose)
    profiling = command(_profile)
    add_export_options(command(_export))
    command(_demo)
    add_options(command(_python))
    command(_cache).add_argument("--clear", action="store_true", help="delete every entry")
    for each in (opt, run, explaining, comparing, checking, diagnosing, profiling):
        each.add_argument("file", nargs="?", default="-", help="HLO text or StableHLO (default: standard input)")
    for each in (run, comparing, diagnosing, profiling):
        each.add_argument("arguments", nargs="*", default=[], help=".npy and .npz files (default: random arrays)")
    for each in (run, comparing, checking, diagnosing, profiling):
        each.add_argument("--seed", type=_count, default=0, help="of the random arrays (default: 0)")
    for each in (opt, run, checking):
        known = f"{', '.join(PASSES)}, loaded ones, and {ALL_OURS} for all of ours"
        each.add_argument("--passes", type=_pass_names, action="extend", metavar="A,B", help=f"these alone, of {known}")
    for each in (opt, explaining):
        each.add_argument("--target", help="whose layouts to choose: cpu (the default), gpu, tpu or a loaded one")
    for each in (run, explaining, comparing, checking, diagnosing, profiling, listing):
        each.add_argument("--json", action="store_true", help="print JSON")
    opt.add_argument("-o", "--output", default="-", metavar="FILE", help="save the module there")
    opt.add_argument("--dump-to", metavar="FOLDER", help="write the module after each pass that changes it")
    forms = opt.add_mutually_exclusive_group()
    forms.add_argument("--stablehlo", action="store_true", help="write StableHLO instead of HLO text")
    forms.add_argument(
        "--emit", choices=FORMS, default="graph", help="the graph, or the native code's loops or LLVM IR"
    )
    run.add_argument("-o", "--output", metavar="FILE", help="save the results as .npz, or the only one as .npy")
    run.add_argument("--backend", default="auto", help="auto (the default), interpreter, numpy, native or xla")
    explaining.add_argument("--backend", default="native", help="whose plan to describe: native (the default) or numpy")
    comparing.add_argument("--backend", default="numpy", help="what runs our side (default: numpy)")
    explaining.add_argument("--dot", action="store_true", help="print the graph as DOT instead")
    explaining.add_argument("--draw", metavar="FILE", help="draw the graph as .dot, .svg, .png or .pdf")
    explaining.add_argument("--unfolded", action="store_true", help="show every op in the graph, however many")
    comparing.add_argument("--ulps", type=_count, help="the error allowed; 0 demands the same bits")
    checking.add_argument("other", nargs="?", help="the module to compare with (default: this one after the passes)")
    checking.add_argument("--ulps", type=_count, help="the error allowed (default: none)")
    checking.add_argument("-o", "--output", metavar="FILE", help="save the smallest module that differs there")
    diagnosing.add_argument(
        "--tolerance", type=float, default=DEFAULT_TOLERANCE, help="the error allowed (default: 0.05, which is 5%%)"
    )
    diagnosing.add_argument("-o", "--output", metavar="FILE", help="save the fixed module there, if there is a fix")
    profiling.add_argument("--trace", metavar="FILE", help="write a trace that Perfetto opens, as JSON")
    for name, each in commands.choices.items():
        if name not in ("demo", "cache", "python"):
            what = "first run this Python file, for the ops, passes and targets that it defines"
            each.add_argument("--load", action="append", default=[], metavar="FILE.py", help=what)
    listing.add_argument("names", nargs="*", default=[], metavar="OP", help="describe only these")
    return parser
