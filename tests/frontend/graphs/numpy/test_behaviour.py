"""What `mnp` and `lax` do besides computing: promotion, eager calls, the ops that they emit, and refusals."""

import itertools
import subprocess
import sys

import jax
import numpy as np
import pytest

import minormajor as mm
from minormajor import lax
from minormajor import numpy as mnp
from minormajor.frontend.graphs.arrays import dispatch
from minormajor.ir.program.trace import Nodes, Trace
from minormajor.ir.types.dtypes import NUMERIC

X = np.arange(12, dtype=np.float32).reshape(3, 4)
K = np.int32(1)


def op_names(function, *args):
    return [node.op.name for node in mm.trace(function, *args).instructions if node.op.name != "parameter"]


def test_every_pair_of_types_promotes_as_in_jax():
    kinds = [1, 1.0, 1j, True, *(np.zeros((), dtype) for dtype in NUMERIC if hasattr(jax.numpy, dtype.name))]
    with jax.enable_x64(True):
        for a, b in itertools.product(kinds, repeat=2):
            try:
                expected = jax.numpy.result_type(a, b)
            except ValueError:
                with pytest.raises(mm.Error, match="no common type"):
                    mnp.result_type(a, b)
            else:
                assert mnp.result_type(a, b) == expected, (a, b)


def test_a_python_scalar_is_rounded_once():
    assert mnp.add(np.zeros(1, mnp.bfloat16), 257 + 2.0**-30)[0] == 258


def test_the_two_zeros_are_different_constants():
    assert [np.signbit(mnp.multiply(X[0, 1], zero)) for zero in (0.0, -0.0)] == [False, True]


def test_numpy_scalars_and_arrays_on_the_left_give_way():
    narrow = np.ones((), mnp.bfloat16)
    result = mm.jit(lambda x: (narrow[()] * x + narrow, X.T @ x, x > X), backend="interpreter")(X)
    assert [each.dtype for each in result] == [np.float32, np.float32, bool]


def test_a_scalar_argument_stays_weak():
    assert mm.jit(lambda x, s: x * mnp.sin(s), backend="interpreter")(X, 2.0).dtype == np.float32


@pytest.mark.parametrize("function", [mnp.asarray, mnp.transpose, mnp.ravel, lambda x: mnp.broadcast_to(x, x.shape)])
@pytest.mark.parametrize("rows", [2, 1024])
def test_an_eager_result_is_a_new_array(function, rows):
    x = np.ones((rows, 512), np.float32)
    result = function(x)
    assert type(result) is np.ndarray and result.flags.writeable and not np.shares_memory(result, x)


def test_eager_calls_raise_no_numpy_warning(recwarn):
    assert np.isnan(mnp.log(-X - 1)).all() and np.isinf(mnp.divide(1, X)[0, 0]) and np.isnan(mnp.mean(X[:0]))
    assert not recwarn.list


def test_eager_calls_may_depend_on_values():
    assert mnp.where(X > 9)[1].tolist() == [2, 3] and mnp.argwhere(X == 5).tolist() == [[1, 1]]
    assert mnp.flatnonzero(X[0]).tolist() == [1, 2, 3]


def test_eager_control_flow():
    total, rows = lax.scan(lambda total, row: (total + row.sum(), {"twice": 2 * row}), 0.0, X)
    assert total == 66 and total.dtype == np.float32 and (rows["twice"] == 2 * X).all()


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, k: x.astype(np.float32).reshape(3, 4).transpose(0, 1)[:, ...], []),
        (lambda x, k: x * 2, ["constant", "broadcast", "multiply"]),
        (lambda x, k: x**3, ["multiply", "multiply"]),
        (lambda x, k: x.reshape(3, 1, 4) @ X.T, ["reshape", "constant", "dot"]),
        (lambda x, k: mnp.einsum("ab,cb->ca", x, x), ["dot"]),
        (lambda x, k: x[1, ::2], ["slice", "reshape"]),
        (lambda x, k: mnp.asarray(X), ["constant"]),
    ],
)
def test_the_ops_that_are_emitted(function, expected):
    assert op_names(function, X, K) == expected


def test_scalar_indices_need_no_gather_or_scatter():
    names = op_names(lambda x, k: x.at[k, 1:].set(x[k, :3]), X, K)
    assert {"dynamic-slice", "dynamic-update-slice"} <= set(names) and not {"gather", "scatter"} & set(names)


def test_a_node_is_an_array_inside_a_trace():
    with Trace().active() as trace:
        node = Nodes(dict)[trace.lift(X)]
        results = [mnp.tanh(node), 2 * node - node, X + node, node.T @ node, node[0].sum(), mnp.stack([node, node])]
        results += [lax.add(node, node), mnp.zeros_like(node), node.at[0].set(1), mnp.array([node[0, 0], 1])]
    assert [result.shape for result in results] == [*[(3, 4)] * 3, (4, 4), (), (2, 3, 4), *[(3, 4)] * 3, (2,)]
    assert node == node and node in {node}


def test_handing_calls_to_jax_is_scoped():
    with dispatch.to_jax():
        assert isinstance(mnp.float32(mnp.zeros(2, mnp.bfloat16)), jax.Array)
        assert lax.with_layout(X, (0, 1)) is X
        assert op_names(mnp.tanh, X) == ["tanh"]
    assert type(mnp.tanh(X)) is np.ndarray


def test_the_namespaces_import_under_every_spelling_without_jax():
    code = (
        "import sys, minormajor.lax, minormajor.numpy as mnp; from minormajor.numpy import tanh; "
        "assert minormajor.numpy is mnp and tanh(0) == minormajor.lax.neg(0.0) and 'jax' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


MISTAKES = [
    (lambda x, k: x + x.T, ValueError, "do not broadcast"),
    (lambda x, k: x @ x, TypeError, "contracted sizes differ"),
    (lambda x, k: x + x.astype(mnp.float8_e4m3fn), ValueError, "no common type"),
    (lambda x, k: lax.add(x, k), TypeError, "one type"),
    (lambda x, k: lax.add(x, x[0]), TypeError, "one rank"),
    (lambda x, k: mnp.sum([1, 2]), TypeError, "not a list"),
    (lambda x, k: mnp.tanh("one"), TypeError, "not a str"),
    (lambda x, k: mnp.sum(x, axes=0), TypeError, "axes"),
    (lambda x, k: mnp.sum(x, 2), IndexError, "axis 2"),
    (lambda x, k: mnp.sum(x, (0, -2)), ValueError, "repeated"),
    (lambda x, k: mnp.sum(x, k), TypeError, "concrete"),
    (lambda x, k: mnp.sum(x, out=x), ValueError, "immutable"),
    (lambda x, k: x[:0].max(), ValueError, "empty axis"),
    (lambda x, k: x[:0].argmax(), ValueError, "empty axis"),
    (lambda x, k: x.reshape(5, -1), TypeError, "cannot reshape"),
    (lambda x, k: x.transpose(0), ValueError, "rank"),
    (lambda x, k: x.squeeze(0), ValueError, "squeeze"),
    (lambda x, k: x.astype("text"), TypeError, "element type"),
    (lambda x, k: mnp.zeros(-1), ValueError, "negative"),
    (lambda x, k: mnp.arange(k), TypeError, "concrete"),
    (lambda x, k: mnp.array([[1], [2, 3]]), ValueError, "array"),
    (lambda x, k: mnp.array([300], np.uint8), ValueError, "does not fit"),
    (lambda x, k: k + 2**70, ValueError, "does not fit"),
    (lambda x, k: k**-1, TypeError, "negative power"),
    (lambda x, k: mnp.concatenate([]), ValueError, "at least one"),
    (lambda x, k: mnp.split(x, 2), ValueError, "equal parts"),
    (lambda x, k: mnp.pad(x, -1), ValueError, "negative"),
    (lambda x, k: mnp.pad(x, 1, "mirror"), ValueError, "one of"),
    (lambda x, k: mnp.einsum("ab,ab->c", x, x), ValueError, "must appear"),
    (lambda x, k: mnp.einsum("abc", x), ValueError, "rank 2"),
    (lambda x, k: mnp.nonzero(x), TypeError, "give `size`"),
    (lambda x, k: x[0, 0, 0], IndexError, "too many indices"),
    (lambda x, k: x[x > 0], IndexError, "traced mask"),
    (lambda x, k: x[np.ones(2, bool)], IndexError, "mask of size 2"),
    (lambda x, k: x[:k], IndexError, "dynamic_slice"),
    (lambda x, k: x[::0], ValueError, "zero"),
    (lambda x, k: x[0.5], TypeError, "integer"),
    (lambda x, k: x[:0][0], IndexError, "empty axis"),
    (lambda x, k: x.at[0].set(x), ValueError, "shape"),
    (lambda x, k: x.__setitem__(0, 1), TypeError, "immutable"),
    (lambda x, k: len(k), TypeError, "scalar"),
    (lambda x, k: lax.cond(x > 0, mnp.sin, mnp.cos, x), TypeError, "scalar"),
    (lambda x, k: lax.cond(k, lambda: x, lambda: x.T), TypeError, "one branch gives"),
    (lambda x, k: lax.cond(k, lambda: x, lambda: (x,)), TypeError, "one branch gives"),
    (lambda x, k: lax.while_loop(lambda c: c < 1, lambda c: c * 0.5, k), TypeError, "loop starts with"),
    (lambda x, k: lax.while_loop(lambda c: c, lambda c: c, k), TypeError, "condition"),
    (lambda x, k: lax.scan(lambda c, row: c, 0, x), TypeError, "pair"),
    (lambda x, k: lax.scan(lambda c, row: (c, c), 0, (x, x.T)), ValueError, "leading size"),
    (lambda x, k: lax.conv_general_dilated(x, x, (), "SAME", dimension_numbers=("NC", "OO", "NC")), TypeError, "once"),
]


@pytest.mark.parametrize(("function", "kind", "cause"), MISTAKES, ids=[cause for *_, cause in MISTAKES])
def test_a_mistake_names_its_cause_and_line(function, kind, cause):
    with pytest.raises(kind, match=cause) as caught:
        mm.trace(function, X, K)
    assert isinstance(caught.value, mm.Error)
    assert f"{__file__}:{function.__code__.co_firstlineno}" in str(caught.value)


def test_an_error_in_a_loop_body_stays_the_users_own():
    with pytest.raises(ZeroDivisionError):
        lax.fori_loop(0, 1, lambda i, x: x * (1 // 0), X)
