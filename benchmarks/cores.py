"""A model, and no measurement: each program's speed-up on many cores, from the compiler's own counts of work.

    python benchmarks/cores.py [-k NAME_PART] [--cores 16 64] [STABLEHLO_FILE ...]

Each program is compiled for a machine with so many threads, and is never run. A step's work is shared among its tasks,
a task takes as long as its busiest worker, and each parallel task costs a barrier. Memory bandwidth is taken to grow
with the cores, which flatters programs that only stream. LAPACK's own threads are not counted. A loop whose count is
unknown is taken to make 100 trips, and every branch to run. Without files, it takes workloads.py and families.py.
"""

import argparse
import contextlib
import lzma
import statistics
from pathlib import Path
from types import MappingProxyType

from families import FAMILIES
from workloads import WORKLOADS

import minormajor as mm
from minormajor.ir.module import program_of
from minormajor.passes.pipeline import Pipeline
from minormajor.runtime.codegen.launcher import Launcher, workers_for
from minormajor.runtime.llvm.engine import host_machine
from minormajor.runtime.llvm.writer import Unit
from minormajor.runtime.loops.cuts import PARALLEL_WORK
from minormajor.runtime.native.emitter import Writer
from minormajor.runtime.native.lowerings import target_for
from minormajor.runtime.native.work import work_of

BARRIER = PARALLEL_WORK / 2  # so that two threads break even where the compiler starts to use them
UNKNOWN_TRIPS = 100


class CountingLauncher(Launcher):
    def __init__(self, machine):
        super().__init__(Unit(machine), lambda _: None)
        self.launches = []  # the work of each, and the share of it that its busiest worker does

    def launch(self, task, arguments, count, parallel, scratch_bytes=0, work=0, *rest, **options):
        workers = min(workers_for(count, work), self.unit.machine.threads) if parallel and count else 1
        self.launches.append((max(work, 1), -(-count // workers) / count if count else 1))
        super().launch(task, arguments, count, parallel, scratch_bytes, work, *rest, **options)


class CountingWriter(Writer):
    time = 0.0
    runs = 1  # of the step that is being written
    strand_times = MappingProxyType({})

    def compute(self, step):
        self.launcher.launches = []
        super().compute(step)
        launches = self.launcher.launches or [(1, 1)]
        share = sum(work * busiest for work, busiest in launches) / sum(work for work, _ in launches)
        barriers = sum(busiest < 1 for _, busiest in launches)
        self.time += self.runs * (share * sum(op.weight for op in work_of(step)) + barriers * BARRIER)

    def _share_trips(self, step):
        outer = self.runs
        workers = min(self.unit.machine.threads, step.trips)
        self.time += outer * BARRIER * (workers > 1)
        self.runs *= -(-step.trips // workers)
        super()._share_trips(step)
        self.runs = outer

    def _run_together(self, strands):
        before = self.time
        self.strand_times = dict.fromkeys(map(id, strands), 0)
        super()._run_together(strands)
        self.time = before + self.runs * BARRIER + max(self.strand_times.values())
        self.strand_times = {}

    def steps(self, steps):
        before = self.time
        super().steps(steps)
        if id(steps) in self.strand_times:
            self.strand_times[id(steps)] = self.time - before

    @contextlib.contextmanager
    def repeating(self, step):
        outer = self.runs
        is_retry = step.instruction.shape.leaves()[0].dtype == bool  # of tiles that skipped columns and met a NaN
        self.runs *= (1 if is_retry else UNKNOWN_TRIPS) if step.trips is None else step.trips
        with super().repeating(step):
            yield
        self.runs = outer


def counted_time(module, threads):
    machine = host_machine()._replace(threads=threads)
    program = program_of(module).clone()
    program.target = target_for(machine)
    Pipeline(program).run(None)
    return max(CountingWriter(program.plan, CountingLauncher(machine)).time, 1)


def speed_ups(module, cores):
    alone = counted_time(module, 1)
    return [alone / counted_time(module, threads) for threads in cores]


def modules(files, name_part):
    for path in (path for path in files if name_part in path.name):
        data = lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes()
        yield path.name.partition(".")[0], mm.from_stablehlo(data.decode())
    for name, build in () if files else (WORKLOADS | FAMILIES).items():
        if name_part in name:
            function, arguments = build(mm.numpy, mm.lax)
            yield name, mm.trace(function, *arguments)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("-k", default="", help="only programs whose name holds this")
    parser.add_argument("--cores", nargs="+", type=int, default=[16, 64])
    options = parser.parse_args()
    print(f"{'modelled speed-up':28}", *(f"{count:4} cores" for count in options.cores))
    rows = []
    for name, module in modules(options.files, options.k):
        rows.append(speed_ups(module, options.cores))
        print(f"{name:28}", *(f"{ratio:10.1f}" for ratio in rows[-1]), flush=True)
    print(f"{'geometric mean':28}", *(f"{statistics.geometric_mean(column):10.1f}" for column in zip(*rows)))


if __name__ == "__main__":
    main()
