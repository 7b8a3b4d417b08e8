"""What the fuzzer does with one seed. As a script it is the fuzzer's child: `fuzz_seeds.py FIRST COUNT SECONDS`
checks seeds, and `fuzz_seeds.py shrink SEED` prints the smallest program that fails as that seed does."""

import contextlib
import faulthandler
import os
import random
import re
import shutil
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import stresses
from exported import check_export
from products import check_any_convolution, check_any_dot
from programs import ELEMENTARY, Program, random_program
from properties import check_backend, check_donation
from varying_programs import check_varying, check_varying_export, with_varying_sizes

import minormajor as mm
from minormajor.frontend.jit.backends import NATIVE
from minormajor.frontend.reports.check.report import as_python
from minormajor.frontend.reports.check.shrinking import Case, Shrinker
from minormajor.ir.module import program_of
from minormajor.ir.plan.target import Rewrite
from minormajor.ir.types.shape import order_of
from minormajor.passes.pipeline import PASSES
from minormajor.runtime.native.emitter import emit

_LONGEST_CHECK = 300  # seconds, after which a seed counts as hung
_LONGEST_TRIAL = 30  # the same, while shrinking
_KINDS = {"small": 10, "large": 3, "transformed": 4, "large transformed": 1, "tiled": 4, "dot": 2, "convolution": 1}
_USES = {"called": 12, "varying": 5, "exported": 1, "varying exported": 2}  # what is done with a program
_LEVELS = ("sse4", "avx2", "avx512")
# LLVM calls these for what a CPU cannot do, and ends the process if the system has none.
_COMPILER_RUNTIME = re.compile(rb"\0(__[a-z]+[sdhtb][fi]\d)\0")


class Conditions(NamedTuple):
    kind: str
    backend: str
    cpu: str
    shrunk: float  # the share of the thresholds
    without: Rewrite | None
    passes: tuple[str, ...]  # these few run in place of the pipeline, in a second check
    poison: int
    compiles_for_arm: bool
    use: str

    @staticmethod
    def of(seed):
        rng = random.Random(f"fuzz {seed}")
        (kind,) = rng.choices(list(_KINDS), list(_KINDS.values()))
        return Conditions(
            kind,
            backend=rng.choices(["native", "numpy"], [7, 1])[0],
            cpu=rng.choice([*_LEVELS * 4, *stresses.OLDER_CPUS]),
            shrunk=0 if "large" in kind else rng.choice((0, 0.3, 0.7, 1)),
            without=rng.choice([*Rewrite, *[None] * len(Rewrite)]),
            passes=tuple(name for name in PASSES if rng.random() < 0.5) if rng.random() < 0.5 else (),
            poison=rng.choice((0x7F, 0xA5, 0xFF)),
            compiles_for_arm=rng.random() < 0.15,
            use=rng.choices(list(_USES), list(_USES.values()))[0],
        )


@contextlib.contextmanager
def _stressed(seed):
    conditions = Conditions.of(seed)
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, MINORMAJOR_CPU=conditions.cpu))
        if conditions.cpu in stresses.OLDER_CPUS:
            stack.enter_context(stresses.older_cpu(conditions.cpu))
        stack.enter_context(stresses.shrunk_thresholds(random.Random(seed), conditions.shrunk))
        stack.enter_context(stresses.without_rewrite(conditions.without))
        stack.enter_context(stresses.poisoned_memory(conditions.poison))
        yield conditions


def check_seed(seed):
    with _stressed(seed) as conditions:
        if conditions.kind == "dot":
            check_any_dot(np.random.default_rng(seed), varies="varying" in conditions.use)
        elif conditions.kind == "tiled":
            from tiled_programs import check_any  # it loads JAX

            check_any(np.random.default_rng(seed), varies="varying" in conditions.use)
        elif conditions.kind == "convolution":
            check_any_convolution(np.random.default_rng(seed), varies="varying" in conditions.use)
        else:
            _check_use(program_for(seed, conditions.kind), conditions, seed)


def program_for(seed, kind):
    if "transformed" not in kind:
        return random_program(seed, large="large" in kind)
    from transformed_programs import transformed_program  # it loads JAX

    return transformed_program(seed, large="large" in kind)


def _check_use(program, conditions, seed):
    varying = with_varying_sizes(program, seed) if "varying" in conditions.use else None
    if "exported" in conditions.use and shutil.which("cc") and conditions.without is None:
        with tempfile.TemporaryDirectory() as folder:
            check_varying_export(varying, Path(folder)) if varying else check_export(program, Path(folder))
    elif varying:
        check_varying(varying, conditions.backend)
    else:
        _check_program(program, conditions)


def _check_program(program, conditions):
    executables = check_backend(program, conditions.backend, (None, conditions.passes))
    check_donation(program, conditions.backend)
    artifacts = [x._latest_build().runner.artifact for x in executables if x.backend == "native"]
    if conditions.compiles_for_arm:
        with stresses.arm_cpu():
            artifacts.append(emit(NATIVE.plan(program_of(program.pinned).clone(), None)))
    for artifact in artifacts:
        for code in (*artifact.objects, *(function.code for function in artifact.shared.values())):
            called = _COMPILER_RUNTIME.findall(code)
            assert not called, f"code for {artifact.manifest.machine.triple} calls {called}"


def smallest_failure(seed):
    """The text of the seed's program and arguments, shrunk as `mm.check` would; None if that cannot be done."""
    kind = Conditions.of(seed).kind
    if kind in ("tiled", "dot", "convolution") or not hasattr(os, "fork"):  # these are a few ops already
        return None
    whole = program_for(seed, kind)

    def outcome(case):
        if any(shape.is_tuple for shape in case.program.parameter_shapes):  # `mm.jit` would take them apart
            return None
        return _outcome_in_a_fork(seed, _as_random_program(case, donates=bool(whole.donated)))

    first = Case(program_of(whole.pinned), tuple(whole.arguments))
    if not (failure := outcome(first)):
        return None
    with np.errstate(all="ignore"):
        case = Shrinker(first, lambda case: outcome(case) == failure).shrink(may_bypass=False)
    return f"{mm.Module(case.program)}arguments = [{', '.join(map(as_python, case.arguments))}]"


def _as_random_program(case, donates):
    entry = case.program.entry
    results = entry.root.operands if entry.root.op.name == "tuple" else [entry.root]
    ulps = [4 * (x.op in ELEMENTARY) for x in results for _ in x.shape.leaves()]
    in_layouts = [x.shape.layout and order_of(x.shape) for x in entry.parameters]
    out_layouts = [getattr(pin, "minor_to_major", pin) for pin in case.program.result_pins]
    donated = tuple(range(len(case.arguments) * donates))
    return Program(mm.Module(case.program), list(case.arguments), in_layouts, out_layouts, donated, ulps)


def _outcome_in_a_fork(seed, program):
    """0 if it passes. Otherwise the signal that ended it, or a number for the line that raised."""
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    status = 0
    try:
        signal.alarm(_LONGEST_TRIAL)
        with _stressed(seed) as conditions:
            _check_use(program, conditions, seed)
    except BaseException as error:
        status = 1 + traceback.extract_tb(error.__traceback__)[-1].lineno % 255
    os._exit(status)


def main(first, count, seconds):
    """It prints each seed before it starts on it, and stops at the first that fails."""
    faulthandler.enable()
    end = time.monotonic() + float(seconds)
    for seed in range(int(first), int(first) + int(count)):
        print(seed, Conditions.of(seed), flush=True)
        faulthandler.dump_traceback_later(_LONGEST_CHECK, exit=True)
        check_seed(seed)
        if time.monotonic() >= end:
            return


if __name__ == "__main__":
    if sys.argv[1] == "shrink":
        print(smallest_failure(int(sys.argv[2])) or "It cannot be shrunk.")
    else:
        main(*sys.argv[1:])
