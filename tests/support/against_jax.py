"""Evaluates an expression with `mnp` and `lax`, and again with JAX's, on arrays of several types.

In an expression, `xp` and `lax` are the namespaces, and the other names are the arrays of `arrays`.
"""

import functools
import re
import warnings

import jax
import ml_dtypes
import numpy as np

import minormajor as mm
from minormajor.frontend.graphs.arrays import dispatch

BF16 = np.dtype(ml_dtypes.bfloat16)
SHAPES = {
    "x": (3, 4),
    "y": (3, 4),
    "n": (3, 4),  # with NaNs, infinities and both zeros where the type has them
    "v": (4,),
    "m": (4, 4),
    "t": (2, 3, 4),
    "s": (),
    "e": (0, 4),
    "image": (2, 4, 5, 6),
    "kernel": (4, 4, 3, 2),
}
FIXED = {
    "i": np.array([2, 0, -1, 2], np.int32),
    "j": np.array([[1], [7], [-9]], np.int64),  # two are out of bounds
    "k": np.array(1, np.int32),
    "far": np.array(9, np.uint8),
    "p": np.arange(12).reshape(3, 4) % 3 != 1,
}
SPECIAL = [np.nan, 1.5, -0.0, np.inf, 0.0, -2.5, -np.inf, 0.5, 2.5, 0.0, -1, 1]
TOLERANCES = {"bfloat16": 3e-2, "float16": 4e-3, "float32": 2e-5, "complex64": 2e-5}


@functools.cache
def arrays(dtype):
    """Small multiples of a quarter, so that sums and products are exact in most types."""
    dtype, rng, found = np.dtype(dtype), np.random.default_rng(0), dict(FIXED)
    for name, shape in SHAPES.items():
        values = rng.integers(0 if dtype.kind == "u" else -6, 7, shape)
        values = values > 0 if dtype.kind == "b" else values if dtype.kind in "iu" else values / 4 + 0.125
        found[name] = np.asarray(values + 0.5j * rng.integers(1, 4, shape) if dtype.kind == "c" else values, dtype)
    if dtype.kind == "f" or dtype == BF16:
        found["n"] = np.reshape(SPECIAL, (3, 4)).astype(dtype)
    return found


def evaluate(expression, xp, lax, inputs):
    return eval(expression, {"xp": xp, "lax": lax, "np": np, **inputs})


def inputs_of(expression, dtype):
    return {name: x for name, x in arrays(dtype).items() if re.search(rf"(?<![.'\w]){name}\b(?![='])", expression)}


def assert_close(ours, theirs, label):
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), label
    if ours.dtype.kind in "biu":
        np.testing.assert_array_equal(ours, theirs, err_msg=label)
    else:
        tolerance = TOLERANCES.get(ours.dtype.name, 1e-10)
        np.testing.assert_allclose(ours.astype(complex), theirs.astype(complex), tolerance, tolerance, err_msg=label)


def check(expression, dtypes):
    """For each type that JAX takes, we give the same types, weakness and values. One XLA program serves them all."""
    with jax.enable_x64(True), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        reference, cases = jax.jit(lambda inputs: evaluate(expression, jax.numpy, jax.lax, inputs)), {}
        for dtype in dtypes:
            try:
                reference.eval_shape(inputs := inputs_of(expression, dtype))
            except (TypeError, ValueError, NotImplementedError):
                continue
            cases[np.dtype(dtype).name] = inputs
        assert cases, "JAX takes none of these types"
        options = {"xla_backend_optimization_level": 0}
        expected = jax.jit(lambda cases: {name: reference(x) for name, x in cases.items()}, compiler_options=options)
        results = expected(cases)
    for name, inputs in cases.items():
        weak = []

        def traced(inputs, weak=weak):
            leaves = jax.tree.leaves(evaluate(expression, mm.numpy, mm.lax, inputs))
            weak += [leaf.weak_type for leaf in leaves]
            return leaves

        theirs = jax.tree.leaves(results[name])
        for ours, their in zip(mm.jit(traced, backend="interpreter")(inputs), theirs, strict=True):
            assert_close(ours, np.asarray(their), name)
        if name != "bool":  # what JAX makes of a bool with a Python int is weak in some functions and not in others
            assert weak == [leaf.weak_type and leaf.dtype != bool for leaf in theirs], name


def check_handed_to_jax(expression, dtype):
    """Our namespaces, told to go to JAX, build the very program that JAX's build."""
    with jax.enable_x64(True):
        inputs = inputs_of(expression, dtype)
        theirs = jax.make_jaxpr(lambda xs: evaluate(expression, jax.numpy, jax.lax, xs))(inputs)
        with dispatch.to_jax():
            ours = jax.make_jaxpr(lambda xs: evaluate(expression, mm.numpy, mm.lax, xs))(inputs)
    assert str(ours) == str(theirs)


def names_used(prefix, expressions):
    return set(re.findall(rf"\b{prefix}\.(\w+)", " ".join(expressions)))
