"""Libraries that take sizes up to a bound."""

import jax.numpy as jnp
import numpy as np
import pytest
from exported import Library, needs_cc
from properties import fenced
from varying import RESIZING, assert_same

import minormajor as mm
from minormajor import numpy as mnp

pytestmark = needs_cc
parse = mm.Shape.parse
BAD_SIZE = 5


def call(library, sizes, *arrays):
    """With every array against a guard page, and NaNs in the workspace."""
    return library.call(*arrays, sizes=sizes, workspace=library.workspace())


def test_sizes_come_first_and_once(tmp_path):
    def function(x, weights, y):
        scores = mnp.exp(x @ y.T) * weights[:, None]
        return scores, scores.sum(0), mnp.concatenate([x, y])[::2]

    library = Library(tmp_path, function, parse("f32[<=20,3]"), parse("f32[?]"), parse("f32[<=9,3]"))
    assert "int64_t n0, /* from 0 to 20 */\n    int64_t n1, /* from 0 to 9" in library.header
    assert "float *result_0, /* result[0]: f32[n0, n1] */" in library.header
    rng = np.random.default_rng(0)
    for n, m in [(20, 9), (1, 1), (7, 4), (0, 3)]:
        arguments = [fenced(rng.random(dims, np.float32), True) for dims in [(n, 3), n, (m, 3)]]
        wanted = function(*arguments)
        results = tuple(fenced(np.zeros_like(x), True) for x in wanted)
        assert call(library, (n, m), *arguments, *results) == 0
        assert_same(results, wanted)
    for sizes in [(21, 1), (1, 10), (-1, 1), (2**32 + 1, 1)]:
        assert call(library, sizes, *arguments, *results) == BAD_SIZE
    assert library.error(BAD_SIZE) == "a size is out of range"


@pytest.mark.slow
def test_the_header_tells_which_sizes_a_jax_function_takes(tmp_path):
    library = Library(tmp_path, lambda x: jnp.sort(x)[3:], parse("s32[<=10]"))
    assert "int64_t n, /* from 4 to 10 */" in library.header
    x, result = np.array([5, 1, 4, 2, 3], np.int32), np.zeros(2, np.int32)
    assert (call(library, [5], x, result), result.tolist()) == (0, [4, 5])
    assert call(library, [2], x, result) == BAD_SIZE


@pytest.mark.slow
def test_a_size_that_depends_on_a_value_is_told(tmp_path):
    library = Library(tmp_path, mm.parse(RESIZING))
    assert "f32[*result_0_size], with room for 24 elements" in library.header
    x = np.arange(24, dtype=np.float32).reshape(8, 3)
    flat, total, rows, size = (
        np.zeros(24, np.float32),
        np.zeros(3, np.float32),
        np.zeros((), np.int32),
        np.zeros((), int),
    )
    assert call(library, (), x, np.array(5, np.int32), flat, total, rows, size) == 0
    assert_same((flat[:size], total), (x[:5].T.ravel(), x[:5].sum(0)))
    assert call(library, (), x, np.array(9, np.int32), flat, total, rows, size) == BAD_SIZE


@pytest.mark.parametrize(
    ("function", "shape", "cause"), [(mnp.sum, "f32[?]", "needs a bound"), (mnp.fft.fft, "c64[<=8]", "fft")]
)
def test_what_cannot_vary_is_refused(tmp_path, function, shape, cause):
    with pytest.raises(mm.Error, match=cause):
        mm.export(function, parse(shape), to=tmp_path / "libmodel.a")


def test_a_loops_small_state_stays_within_a_result_that_has_no_padding(tmp_path):
    def doubled(x):
        return mm.lax.fori_loop(0, 3, lambda _, y: y * 2, x + 1)

    library = Library(tmp_path, mm.trace(doubled, parse("f32[<=20]")))
    x, result = (fenced(np.ones(9, np.float32), True) for _ in range(2))
    assert call(library, (9,), x, result) == 0
    assert result.tolist() == [16] * 9
