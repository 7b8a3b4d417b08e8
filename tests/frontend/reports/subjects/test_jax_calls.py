"""Reports take what the libraries' own `jit`s take, and count the state that a function updates as a result."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import minormajor as mm
from minormajor import numpy as mnp
from minormajor.frontend.reports.subjects.subject import subject_of

X = np.array([[1, 2], [0, 0]], np.float32)


@pytest.fixture
def nnx():
    return pytest.importorskip("flax.nnx")


def results_of(subject):
    values = mm.compile(mm.Module(subject.program), "numpy")(*map(np.array, subject.leaves))
    return {name: x.tolist() for name, x in zip(subject.result_names, jax.tree.leaves(values), strict=True)}


@pytest.mark.parametrize("is_jitted", [False, True])
def test_an_nnx_step_that_fills_its_weights_with_nan_is_not_sound(nnx, is_jitted):
    def step(net, x):
        loss, grads = nnx.value_and_grad(lambda net: jnp.linalg.norm(net(x), axis=-1).mean())(net)
        net.kernel[...] -= grads["kernel"][...]
        return loss

    net = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    before = np.array(net.kernel[...])
    report = mm.diagnose(nnx.jit(step) if is_jitted else step, net, X)
    assert [(result.path, result.ok) for result in report.results] == [("", True), ("net.kernel", False)]
    assert (net.kernel[...] == before).all()


def test_a_model_that_is_called_updates_a_copy_of_itself(nnx):
    class Counter(nnx.Module):
        def __init__(self):
            self.total = nnx.Variable(jnp.float32(1))

        def __call__(self, x):
            self.total[...] += 1
            return x * self.total[...]

    model = Counter()
    for function in (model, model.__call__):
        assert results_of(subject_of(function, [X[0]])) == {"": [2, 4], "self.total": 2}
    assert results_of(subject_of(functools.partial(Counter.__call__, model), [X[0]]))["self.args[0].total"] == 2
    assert results_of(subject_of(lambda a, b: a(b(1.0)), [model, model])) == {"": 6, "a.total": 3}
    for function in (lambda x: model(x), lambda x: nnx.jit(Counter.__call__)(model, jnp.ones(2)) + x):
        with pytest.raises(mm.Error, match="pass it as an argument"):
            mm.diagnose(function, X)
    assert model.total[...] == 1


def test_a_ref_that_is_written_is_a_result_and_keeps_its_value():
    total, scale, calls = (jax.new_ref(jnp.full(2, x)) for x in (1.0, 2.0, 0))

    def add(total, scale, x):
        calls[...] += 1
        total[...] += jnp.sqrt(x) * scale[...]

    for function in (add, jax.jit(add)):
        subject = subject_of(function, [total, scale, X[0] ** 2])
        assert sorted(results_of(subject).values()) == [[1, 1], [3, 5]] and len(subject.program.donated) == 2
    assert [result.path for result in mm.diagnose(add, total, scale, -X[0]).results if not result.ok] == ["total"]
    assert len(mm.compare(add, total, scale, X[0]).results) == 2
    assert results_of(subject_of(lambda x: calls.__setitem__(..., jnp.arange(2)) or x, [X[0]]))["refs[0]"] == [0, 1]
    assert total[...].tolist() == [1, 1] and calls[...].tolist() == [0, 0]
    for args in ([add, total, scale, X[0]], [lambda x: add(total, scale, x), X[0]]):
        with pytest.raises(mm.Error, match="ref"):
            mm.from_jax(*args)


def test_compare_leaves_a_donated_argument_alive():
    x = jnp.ones(3)
    assert mm.compare(jax.jit(lambda x: x + 1, donate_argnums=0), x).ok and not x.is_deleted()


def test_an_equinox_module_holds_functions_and_settings():
    eqx = pytest.importorskip("equinox")
    model = eqx.nn.Sequential(
        [eqx.nn.Lambda(jnp.negative), eqx.nn.Dropout(inference=True), eqx.nn.Lambda(eqx.nn.PReLU(0.5))]
    )

    def twice(model, x, times):
        return model, sum(model(x) for _ in range(times))

    for subject in (
        subject_of(eqx.filter_jit(twice), [model, X[0], 2]),
        subject_of(twice, [model, X[0]], {"times": 2}),
    ):
        assert [name.text for name in subject.names] == ["model.layers[2].fn.negative_slope", "x"]
        assert results_of(subject)["[1]"] == [-1, -2]


@pytest.mark.parametrize(("library", "jit"), [(mnp, lambda f: f), (mnp, mm.jit), (jnp, lambda f: f)])
def test_keywords_go_to_the_function(library, jit):
    def clipped(x, *, floor, shift, mode):
        return library.log((library.maximum(x, floor) if mode == "clip" else x) - shift)

    shift = np.full(2, 3, np.float32)
    assert [name.text for name in subject_of(jit(clipped), [X], {"floor": 5.0, "shift": shift, "mode": ""}).names] == [
        "x",
        "shift",
    ]
    assert mm.diagnose(jit(clipped), X, floor=5.0, shift=shift, mode="clip", tolerance=0.01).ok
    assert not mm.diagnose(jit(clipped), X, floor=1.0, shift=shift, mode="clip").ok
    assert mm.compare(jit(clipped), X, floor=5.0, shift=shift, mode="clip").results[0].nans == 0
    with pytest.raises(mm.Error, match="`tolerence` is no option"):
        mm.diagnose(mm.trace(mnp.exp, X), X, tolerence=1)


def test_named_scopes_are_kept_in_a_function_of_operators_alone():
    def function(x):
        with jax.named_scope("encoder"), jax.named_scope("scale"):
            y = x * x
        return y + x

    layers = {x.op.name: x.location.layer for x in subject_of(function, [X]).program.entry}
    assert (layers["multiply"], layers["add"]) == ("encoder/scale", "")


def test_a_function_on_mnp_stays_ours_with_a_gradient_inside():
    subject = subject_of(lambda x: mm.grad(lambda y: mnp.tanh(y * y).sum())(x) + mnp.linalg.norm(x), [X.astype(float)])
    assert not subject.is_jax and subject.program.result_shape.dtype == np.float64
