"""What reports take: modules, executables and functions, with their arguments."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import minormajor as mm
from minormajor import numpy as mnp
from minormajor.frontend.reports.subjects.subject import subject_of

X = np.ones((2, 3), np.float32)
State = collections.namedtuple("State", "count")


def layer(library):
    return lambda params, n, state, *rest: library.tanh(params["w"][0]) * n + state.count + rest[0]


@pytest.mark.parametrize(("library", "jit"), [(mnp, mm.jit), (jnp, jax.jit)])
def test_a_function_gives_its_arrays_names_and_donations(library, jit):
    args = {"w": [X]}, 2, State(X), 1.5
    plain = subject_of(layer(library), args)
    assert [name.text for name in plain.names] == ['params["w"][0]', "n", "state.count", "rest[0]"]
    assert [leaf.dtype for leaf in plain.leaves] == [shape.dtype for shape in plain.program.parameter_shapes]
    jitted = subject_of(jit(layer(library), static_argnums=1, donate_argnums=2), args)
    assert jitted.names == (('params["w"][0]', 0), ("state.count", 2), ("rest[0]", 3))
    assert jitted.program.donated == {1} and jitted.leaves[2] == 1.5


def test_shapes_and_keys_are_arguments_too():
    assert subject_of(mnp.tanh, [mm.Shape.parse("f32[2]")]).leaves is None
    assert subject_of(lambda x: jnp.tanh(x), [jax.ShapeDtypeStruct((2,), np.float32)]).leaves is None
    assert subject_of(lambda key: jax.random.normal(key), [jax.random.key(7)]).leaves[0].tolist() == [0, 7]


def test_a_module_takes_its_arguments_sizes():
    module = mm.trace(lambda p: p["w"].T, {"w": mm.Shape.parse("f32[?,3]")})
    assert subject_of(module, ()).leaves is None and subject_of(module, ()).names[0].text == 'p["w"]'
    assert subject_of(module, [X]).program.result_shape.dims == (3, 2)
    for args in ([X, X], [X.T]):
        with pytest.raises(mm.Error, match="argument"):
            subject_of(module, args)


def test_an_executable_gives_the_graph_as_written_with_its_pins():
    executable = mm.compile(mm.optimize(mm.trace(lambda x: x.T + 1, X), in_layouts=[(0, 1)]), backend="numpy")
    program = subject_of(executable, ()).program
    assert "transpose" in [x.op.name for x in program.entry] and program.parameter_shapes[0].layout == mm.Layout((0, 1))


def test_mistakes():
    with pytest.raises(mm.Error, match=r"mm\.parse"):
        subject_of("HloModule m", ())
    with pytest.raises(mm.Error, match=r"f32\[2,3\]"):
        subject_of(lambda x: mnp.matmul(x, x), [X])
