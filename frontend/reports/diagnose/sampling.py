"""Whether random numbers of a narrow type are too coarse for what the program does with them.

A uniform bf16 number takes only 128 values. So the Gumbel noise of `categorical` on 3,000 logits has a tie for its
maximum in nearly every draw, and the first index wins. The shadow run cannot see that, because it shares the draws.

No one draw is more right than another, so this compares distributions. The program runs on pairs of fresh draws: one
with all the digits of f32, and the same one cut to the narrow type. All else runs in f32.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import ml_dtypes
import numpy as np

from ....ir import ops
from ....ir.core import regions
from ....ir.core.graph import Instruction
from ....ir.program.custom_calls import python_callback
from ....ir.program.trace import Value
from ....ir.types.convert import bits_of, convert
from ....ir.types.dtypes import F32, KIND, NAME, DType, is_narrow_float
from ....ir.types.shape import Shape
from ..accuracy.measure import distribution_error
from ..accuracy.widening import Roles, has_f64_meaning
from .causes import Cause
from .retyping import Injection
from .tracked import ROUNDING, Symptom, sample
from .trials import Trials

_FIRST_PAIRS = 4  # most programs give nearly the same results on both draws of a pair, and need no more
_PAIRS = 16, 96  # at least and at most, for the others
_SHUFFLES = 200
_ELEMENTS = 256  # of each run, about, that are shuffled


def coarse_draws(trials: Trials, roles: Roles, tolerance: float) -> tuple[list[Cause], dict[int, float]]:
    """The draws that are to blame, and the error in the distribution of each result that they spoil."""
    draws = [x for x in roles.samplers if _is_narrow_uniform(x)]
    if not draws:
        return [], {}
    finer = {*roles.rounding, *filter(has_f64_meaning, roles.samplers)}
    source = _UniformSource()
    runs = (
        trials.variant(F32, roles.rounding, {x: [source.drawing(x.shape.dtype)] for x in draws}),
        trials.variant(F32, finer, {x: [source.drawing(F32)] for x in draws}),
    )

    def pair(seed: int) -> list[np.ndarray]:
        """For each result: a sample of its elements, on the coarse draw and on the fine one."""
        sides = []
        for run in runs:
            source.generator = np.random.default_rng(seed)
            sides.append([np.real(sample(x)) if KIND[x.dtype] != "o" else np.zeros(0) for x in run()])
        return [np.stack(both) for both in zip(*sides)]

    pairs = [pair(seed) for seed in range(_FIRST_PAIRS)]
    suspects = [at for at, result in enumerate(zip(*pairs)) if any(distribution_error(*x) > tolerance for x in result)]
    if not suspects:
        return [], {}
    fewest, most = _PAIRS
    pairs += map(pair, range(_FIRST_PAIRS, min(max(trials.left, fewest), most)))
    errors = {at: _bias(np.stack([results[at] for results in pairs])) for at in suspects}
    errors = {at: error for at, error in errors.items() if error > tolerance}
    return [Cause([_symptom(x)], max(errors.values())) for x in draws if errors], errors


class _UniformSource:
    """Fresh uniform numbers in [1, 2), in place of those that JAX makes by filling a mantissa with random bits."""

    def __init__(self) -> None:
        self.generator = np.random.default_rng(0)

    def drawing(self, dtype: DType) -> Injection:
        steps = 2.0 ** ml_dtypes.finfo(dtype).nmant

        def inject(written: Value, operands: Sequence[Value]) -> Value:
            def draw(bits: np.ndarray) -> list[np.ndarray]:
                return [convert(1 + np.floor(self.generator.random(bits.shape) * steps) / steps, dtype)]

            return python_callback(draw, operands, [Shape(dtype, written.shape)], has_effects=True)[0]

        return inject


def _is_narrow_uniform(x: Instruction) -> bool:
    """Whether it reads `bits | 1.0` as a narrow float."""
    if x.op is not ops.bitcast_convert or not is_narrow_float(x.shape.dtype) or x.operands[0].op is not ops.or_:
        return False
    sources = (y.operands[0] if y.op is ops.broadcast else y for y in x.operands[0].operands)
    one = bits_of(convert(1.0, x.shape.dtype))
    return any(regions.scalar_constant(y) == one for y in sources)


def _bias(pairs: np.ndarray) -> float:
    """The distance between the two sides' distributions; or 0, if swapping sides at random can give as much.

    The axes of `pairs` are the run, the side and the element.
    """
    pairs = pairs[:, :, :: math.ceil(pairs.shape[2] / _ELEMENTS) | 1]
    runs = np.arange(len(pairs))

    def distance(sides: np.ndarray) -> float:
        return distribution_error(pairs[runs, sides], pairs[runs, 1 - sides])

    error = distance(np.zeros_like(runs))
    shuffles = np.random.default_rng(0).integers(2, size=(_SHUFFLES, len(runs)))
    return error if all(distance(sides) < error for sides in shuffles) else 0.0


def _symptom(x: Instruction) -> Symptom:
    values = 2 ** ml_dtypes.finfo(x.shape.dtype).nmant
    detail = f"a uniform random {NAME[x.shape.dtype]} takes only {values:,} values, which biases a result"
    return Symptom(ROUNDING, x, (), (), (), None, None, 1.0, detail)
