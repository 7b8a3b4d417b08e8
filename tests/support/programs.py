"""Random programs with inputs, each reproducible from its seed.

Results are exact by construction. Sums and dots see only small whole numbers, so their order cannot show; a complex
product rounds only once; nothing reads the sign of a NaN; and an elementary function, which may be a few ULPs off, is
only ever a result.
"""

from typing import NamedTuple

import numpy as np
from program_steps import Builder

import minormajor as mm
from minormajor.ir import ops
from minormajor.ir.module import program_of
from minormajor.ir.program import control_flow
from minormajor.ir.program import program as ir_program
from minormajor.ir.program.trace import Trace, unpack
from minormajor.ir.types.dtypes import BITS, KIND

ELEMENTARY = [ops.exponential, ops.log, ops.tanh, ops.sine, ops.cosine, ops.logistic, ops.rsqrt, ops.erf]


class Program(NamedTuple):
    module: mm.Module  # as traced, with no layouts on its parameters and results
    arguments: list[np.ndarray]
    in_layouts: list
    out_layouts: list
    donated: tuple[int, ...]
    ulps: list[int]  # how far each result of a back end may be from the interpreter's

    @property
    def pinned(self):
        return mm.optimize(self.module, (), self.in_layouts, self.out_layouts)

    def function(self, *arguments):
        """The program, for `mm.jit`."""
        return unpack(control_flow.inline(program_of(self.module).entry, arguments))


def random_program(seed, large=False, steps=None):
    """`large` arrays are tiled and threaded. Fewer `steps` give the start of the same program, to shrink a failure."""
    with Trace().active() as trace:
        builder = Builder(seed, large, trace)
        rng = builder.rng
        usual = rng.randint(2, 10 if large else 24)
        builder.grow(usual if steps is None else steps)
        results = [x for x in builder.pool if not x._instruction.uses and rng.random() < 0.9] or builder.pool[-1:]
        results += rng.choices(builder.pool, k=rng.choice((0, 0, 1, 2)))
        floats = [x for x in builder.pool if KIND[x.dtype] == "f" and BITS[x.dtype] >= 16]
        loose = [rng.choice(ELEMENTARY)(rng.choice(floats))] if floats and rng.random() < 0.25 else []
        outputs = results + loose
        module = mm.Module(ir_program.Program(trace.finish(outputs[0] if len(outputs) == 1 else tuple(outputs))))
    arguments, share = builder.arguments, rng.choice((0, 0.3, 0.8))
    pins = [
        [rng.choice(["auto", *[builder.order(x.ndim)] * 4]) if rng.random() < share else None for x in values]
        for values in (arguments, outputs)
    ]
    donated = tuple(at for at in range(len(arguments)) if rng.random() < 0.7)
    return Program(module, arguments, *pins, donated, [0] * len(results) + [4] * len(loose))
