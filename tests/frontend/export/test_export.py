"""What `mm.export` takes and refuses, and the files that it writes."""

import os
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from exported import Library, build, needs_cc, output_of
from properties import assert_results

import minormajor as mm
from minormajor import numpy as mnp
from minormajor.frontend.cli import main

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def double(x):
    return x * 2


@needs_cc
def test_a_jax_function_with_a_pytree_has_the_bits_of_native_and_the_users_names(tmp_path):
    weights = np.random.default_rng(0).normal(size=(3, 4)).astype(np.float32)

    def layer(params, x):
        y = jnp.tanh(x @ weights + params["bias"]) * params["gain"]
        return {"best": y.argmax(1), "y": y}

    arguments = {"bias": np.ones(4, np.float32), "gain": np.float32(3)}, X
    library = Library(tmp_path, layer, *arguments)
    leaves = jax.tree.leaves(arguments)
    wanted = mm.compile(mm.from_jax(layer, *arguments), "native")(*leaves)
    assert_results(library.results(leaves, wanted), wanted)
    for declared in ("const float *params_bias,", "const float *x, /* f32[2,3] */", "int32_t *result_best,"):
        assert declared in library.header


@needs_cc
def test_hostile_names_stay_text_in_c_and_cpp(tmp_path):
    keys = ["*/ #error", "/* a\\", "??/\n", "a b", "a-b", "θ", "名", "{name}"]

    def function(new, I, workspace, size_t, result, params):  # noqa: E741
        return new + I + workspace + size_t + result + sum(params.values())

    mm.export(function, X, X, X, X, X, dict.fromkeys(keys, X), to=tmp_path / "libmy-model.a")
    header = (tmp_path / "my_model.h").read_text(encoding="ascii")
    assert "*params_theta," in header
    source = f"""
        #include <stdio.h>
        #include <complex.h>
        #include "my_model.h"
        int main(void) {{
            float x[6] = {{1}}, y[6];
            int status = my_model({"x, " * 13}y, NULL);
            printf("%d %g", status, y[0]);
        }}
    """
    assert output_of(build(tmp_path, source, "libmy-model.a")) == "0 13"
    if shutil.which("c++"):
        assert output_of(build(tmp_path, source, "libmy-model.a", compiler=["c++"], suffix=".cc")) == "0 13"


@needs_cc
def test_a_check_of_equinox_is_a_status_with_its_message(tmp_path):
    eqx = pytest.importorskip("equinox")

    def checked(x, which):
        x = jax.lax.fori_loop(0, 2, lambda _, x: eqx.error_if(x - 1, x.min() < 1, "below zero */ ✗"), x)
        return eqx.branched_error_if(x, which >= 0, which, ["the first", "the second"])

    library = Library(tmp_path, checked, X, np.int32(0))
    cases = {(5, -1): "no error", (1, -1): "below zero */ ✗", (5, 0): "the first", (5, 1): "the second"}
    for (shift, which), message in cases.items():
        status = library.call(X + shift, np.array(which, np.int32), np.zeros_like(X))
        assert (library.error(status), status == 0) == (message, message == "no error")
    assert "the second" in library.header
    assert library.error(-1) == library.error(99) == "an unknown status"


def prints(x):
    jax.debug.print("{}", x)
    return x


def feeds(x):
    return x + mm.lax.infeed(mm.lax.create_token(), mm.Shape.parse("f32[2,3]"))[0]


@pytest.mark.parametrize("function", [prints, feeds])
def test_what_needs_python_is_refused_with_its_line(function, tmp_path):
    with pytest.raises(mm.Error, match="needs Python") as caught:
        mm.export(function, X, to=tmp_path / "libf.a")
    assert caught.value.location[:2] == (__file__, function.__code__.co_firstlineno + 1)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("argument", "options", "message"),
    [
        (mm.Shape.parse("f32[?,3]"), {}, r"`x` is f32\[\?,3\], but a library needs a bound"),
        (X, {"to": "libf.dll"}, "ends in .so, .dylib or .a"),
        (X, {"to": 3}, "expected a path"),
        (X, {"cpu": "pentium"}, "no cpu called 'pentium'"),
        (X, {"name": "../f"}, "not a C identifier"),
        (X, {"name": "class"}, "means something else"),
        (X, {"name": "sin"}, "means something else"),
        (X, {"to": "libfree.a"}, "means something else"),
    ],
)
def test_bad_requests_are_refused(argument, options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(mm.Error, match=message):
        mm.export(double, argument, **{"to": "libf.a", **options})
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("compiler", ["false", "no-such-compiler"])
def test_only_a_shared_library_needs_a_tool(compiler, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", compiler)
    with pytest.raises(mm.Error, match=r"export to a \.a file"):
        mm.export(double, X, to=tmp_path / "libf.so")
    assert not os.listdir(tmp_path)
    monkeypatch.setenv("PATH", "")
    mm.export(double, X, to=tmp_path / "new" / "libf.a")
    assert sorted(os.listdir(tmp_path / "new")) == ["f.h", "libf.a"]


def test_neither_file_changes_unless_both_can(tmp_path):
    (tmp_path / "libf.a").write_text("old")
    (tmp_path / "f.h").mkdir()
    with pytest.raises(mm.Error, match=r"cannot write .*f\.h"):
        mm.export(double, X, to=tmp_path / "libf.a")
    assert (tmp_path / "libf.a").read_text() == "old"
    assert sorted(os.listdir(tmp_path)) == ["f.h", "libf.a"]


@needs_cc
def test_a_pinned_layout_is_kept_and_told(tmp_path):
    library = Library(tmp_path, mm.jit(lambda x: mnp.cumsum(x, 1), in_layouts=[(0, 1)]), X)
    result = np.zeros_like(X)
    assert library.call(np.asfortranarray(X), result) == 0
    assert_results([result], [X.cumsum(1)])
    assert "f32[2,3]{0,1}" in library.header


def test_the_command_writes_what_the_function_does(tmp_path):
    mm.trace(double, X).save(tmp_path / "f.hlo")
    mm.export(mm.load(tmp_path / "f.hlo"), to=tmp_path / "a/libf.a", name="twice", cpu="aarch64")
    options = ["-o", str(tmp_path / "b/libf.a"), "--name", "twice", "--cpu", "aarch64"]
    assert main(["export", str(tmp_path / "f.hlo"), *options]) == 0
    for name in ("libf.a", "twice.h"):
        assert (tmp_path / "a" / name).read_bytes() == (tmp_path / "b" / name).read_bytes()
