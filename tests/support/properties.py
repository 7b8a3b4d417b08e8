"""What must hold of any program. Each check takes one from `programs.random_program`."""

import ctypes
import itertools
import mmap
import os

import numpy as np

import minormajor as mm
from minormajor.ir.types.convert import bits_of, total_order_key, widen
from minormajor.ir.types.dtypes import KIND
from minormajor.ir.types.layout import has_layout, unflatten
from minormajor.ir.types.shape import order_of
from minormajor.ir.types.tuples import leaves_of
from minormajor.passes.pipeline import PASSES


def assert_same(actual, expected, ulps=0, what="the result"):
    """The same type, sizes and bits, or within `ulps`. Any NaN equals any NaN."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), f"{what} has the wrong shape or type"
    if KIND[actual.dtype] == "c":
        assert_same(actual.real, expected.real, ulps, what)
        return assert_same(actual.imag, expected.imag, ulps, what)
    wrong = bits_of(actual) != bits_of(expected)
    if KIND[actual.dtype] == "f" and wrong.any():
        ours, theirs = (total_order_key(x[wrong]) for x in (actual, expected))
        nans = [np.isnan(widen(x[wrong])) for x in (actual, expected)]
        far = np.maximum(ours, theirs) - np.minimum(ours, theirs) > ulps
        wrong = np.array(wrong)
        wrong[wrong.copy()] = np.where(nans[0] | nans[1], nans[0] != nans[1], far)
    if wrong.any():
        at = tuple(np.argwhere(wrong)[0].tolist())
        count = f"{wrong.sum()} of {actual.dtype}{list(actual.shape)}"
        raise AssertionError(f"{what} differs in {count}, first at {at}: {actual[at]}, not {expected[at]}")


def fenced(array, at_end, minor_to_major=None):
    """A copy that touches a page which cannot be read, so that a load past that end crashes."""
    if os.name != "posix":
        return array.copy()
    pages = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, pages + 2 * mmap.PAGESIZE), np.uint8)
    for offset in (0, pages + mmap.PAGESIZE):
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + offset), mmap.PAGESIZE, 0)
    start = mmap.PAGESIZE + (pages - array.nbytes) * at_end
    flat = memory[start : start + array.nbytes].view(array.dtype)
    copy = flat.reshape(array.shape) if minor_to_major is None else unflatten(flat, array.shape, minor_to_major)
    copy[...] = array
    return copy


def fenced_for(executable, arguments, at_end):
    """In the parameters' own layouts, so that the executable reads them where they lie."""
    shapes = executable.module.parameter_shapes
    return [fenced(x, at_end, order_of(shape)) for x, shape in zip(arguments, shapes, strict=True)]


def interpret(module, arguments):
    return leaves_of(mm.compile(module, "interpreter")(*arguments))


def assert_results(results, expected, ulps=None, what="the pass"):
    assert len(results) == len(expected)
    for at, (result, wanted) in enumerate(zip(results, expected)):
        assert_same(result, wanted, ulps[at] if ulps else 0, f"result {at} of {what}")


def check_passes(program):
    """Each pass alone, and all of them, leave the interpreter's bits as they were."""
    module, expected = program.pinned, interpret(program.module, program.arguments)
    for passes in (*([name] for name in PASSES), None):
        assert_results(interpret(mm.optimize(module, passes), program.arguments), expected, what=passes)


def check_text(program):
    """Text round-trips, and `optimize` leaves its own work alone, also when that has been through text."""
    traced, optimized = program.pinned, mm.optimize(program.pinned)
    assert str(mm.parse(str(traced))) == str(traced), "traced text does not round-trip"
    text = str(optimized)
    parsed = mm.parse(text)
    assert str(parsed) == text, "optimized text does not round-trip"
    assert str(mm.optimize(optimized)) == text, "optimize is not idempotent"
    assert str(mm.optimize(parsed)) == text, "optimize is not idempotent through text"
    assert_results(interpret(parsed, program.arguments), interpret(traced, program.arguments), what="parsed text")


def check_backend(program, backend, pass_lists=(None, ())):
    """The interpreter's results, in their layouts and in memory of their own, from arguments that stay as they were."""
    expected = interpret(program.module, program.arguments)
    executables = [mm.compile(program.pinned, backend, passes) for passes in pass_lists]
    for passes, executable in zip(pass_lists, executables):
        arguments = fenced_for(executable, program.arguments, at_end=True)
        first = leaves_of(executable(*arguments))
        second = leaves_of(executable(*fenced_for(executable, program.arguments, at_end=False)))
        for results in (first, second):
            assert_results(results, expected, program.ulps, f"{backend} with passes={passes}")
        assert_results(arguments, program.arguments, what="the arguments")
        for result, shape, pin in zip(first, executable.module.result_shape.leaves(), program.out_layouts):
            assert has_layout(result, order_of(shape)), f"a result is not laid out as {shape}"
            assert pin == "auto" or has_layout(result, pin or tuple(range(result.ndim))[::-1]), "a pin was ignored"
        _assert_apart(first + second, arguments)
    return executables


def check_donation(program, backend):
    layouts = {"in_layouts": program.in_layouts, "out_layouts": program.out_layouts}
    function = mm.jit(program.function, backend, donate_argnums=program.donated, **layouts)
    arguments = [fenced(x, at_end=True) for x in program.arguments]
    results = function(*arguments)
    assert_results(results, interpret(program.module, program.arguments), program.ulps, f"{backend} with donation")
    kept = [at for at in range(len(arguments)) if at not in program.donated]
    assert_results([arguments[at] for at in kept], [program.arguments[at] for at in kept], what="the arguments")
    _assert_apart(results, [arguments[at] for at in kept])


def _assert_apart(results, arguments):
    for a, b in (*itertools.combinations(results, 2), *itertools.product(results, arguments)):
        assert not np.may_share_memory(a, b), "a result shares memory"
    assert all(result.flags.writeable for result in results), "a result is read-only"
