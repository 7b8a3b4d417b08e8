"""Measure the worst error of each elementary function, in units in the last place: `python benchmarks/ulps.py native`.

The reference is NumPy's f64 for f32, and its long double for f64, so the figures for f64 mean little
where a long double is no wider than f64.
"""

import argparse
import os

import numpy as np
import scipy.special

import minormajor as mm


def erf(x):
    """SciPy has none for long doubles: these get a series whose terms all have one sign."""
    if x.dtype == np.float64:
        return scipy.special.erf(x)
    x, total = np.clip(x, -6.5, 6.5), np.ones_like(x)
    for n in range(301, 1, -2):
        total = 1 + total * 2 * x * x / n
    return x * total * np.exp(-x * x) / np.sqrt(np.arctan(x.dtype.type(1)))


REFERENCES = {
    "exponential": np.exp,
    "exponential-minus-one": np.expm1,
    "exp2": np.exp2,
    "log": np.log,
    "log2": np.log2,
    "log-plus-one": np.log1p,
    "logistic": lambda x: np.where(x < 0, np.exp(x) / (1 + np.exp(x)), 1 / (1 + np.exp(-x))),
    "tanh": np.tanh,
    "sine": np.sin,
    "cosine": np.cos,
    "tan": np.tan,
    "erf": erf,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "cbrt": np.cbrt,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "asin": np.arcsin,
    "acos": np.arccos,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
    "power": np.power,
    "atan2": np.arctan2,
}


def sample(dtype, count, rng):
    """Any bits at all, everyday magnitudes, the edges of overflow, near 1, near multiples of pi / 2, and specials."""
    info, part = np.finfo(dtype), count // 8
    signs = rng.choice([-1, 1], 3 * part)
    special = np.array([0, 0.5, 1, 2, 3, np.inf, np.nan, info.max, info.smallest_normal, info.smallest_subnormal])
    groups = [
        signs * 2 ** rng.uniform(-10, 5, 3 * part),
        rng.uniform(-1.2, 1.2, part) * np.log(info.max),
        signs[:part] * (1 + rng.uniform(-1, 1, part) ** 5),
        np.floor(2 ** rng.uniform(0, 32, part)) * (np.pi / 2),
        special,
        -special,
    ]
    return np.concatenate([np.frombuffer(rng.bytes(2 * part * info.bits // 8), dtype), *groups], dtype=dtype)


def arguments(name, dtype, count):
    rng = np.random.default_rng(0)
    x = sample(dtype, count, rng)
    if name not in ("power", "atan2"):
        return [x]
    with np.errstate(all="ignore"):
        spanning = (rng.uniform(-1.2, 1.1, x.size) * np.log(np.finfo(dtype).max) / np.log(np.abs(x))).astype(dtype)
        y = np.choose(rng.integers(0, 3, x.size), [rng.permutation(x), spanning, np.rint(spanning)])
    return [np.concatenate([a, grid.ravel()]) for a, grid in zip((x, y), np.meshgrid(x[-20:], x[-20:]))]


def errors(name, operands, result):
    """Each result's distance from the true value. A wrong NaN, infinity or sign of zero is infinitely far."""
    info = np.finfo(result.dtype)
    wide = np.float64 if result.dtype == np.float32 else np.longdouble
    with np.errstate(all="ignore"):
        true = REFERENCES[name](*(x.astype(wide) for x in operands))
        nearest = true.astype(result.dtype)
        step = np.ldexp(wide(1), np.frexp(np.maximum(np.abs(true), info.smallest_normal))[1] - 1 - info.nmant)
        distance = np.nan_to_num(np.abs(result - true) / step, nan=np.inf, posinf=np.inf)
    distance[~np.isfinite(nearest)] = np.inf
    distance[(np.isinf(nearest) & (result == nearest)) | (np.isnan(nearest) & np.isnan(result))] = 0
    distance[(np.signbit(result) != np.signbit(nearest)) & ~np.isnan(nearest)] = np.inf
    return distance


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend")
    parser.add_argument("--count", type=int, default=1 << 22, help="arguments for each function and type")
    options = parser.parse_args()
    print("| Function | f32 | f64 |\n|---|---|---|")
    for name in REFERENCES:
        function = mm.jit(lambda *operands, name=name: mm.ops[name](*operands), backend=options.backend)
        samples = (arguments(name, dtype, options.count) for dtype in (np.float32, np.float64))
        worst = (errors(name, operands, function(*operands)).max() for operands in samples)
        print(f"| `{name}` | {' | '.join(f'{bound:.2f}' for bound in worst)} |", flush=True)


if __name__ == "__main__":
    os.environ["MINORMAJOR_CACHE"] = "off"
    main()
