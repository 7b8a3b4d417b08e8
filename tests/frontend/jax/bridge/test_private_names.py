"""Each private name of JAX's is hidden in turn. A program gives its value, or an error that names the versions."""

import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import minormajor as mm
from minormajor.frontend.jax.bridge import internals, private_names

NAMES = sorted({*re.findall(r'private\("(jax[\w.:]+)"', Path(internals.__file__).read_text())})
SCRIPT = """
import importlib, sys, types
import jax, numpy as np

def hide(path):
    module, _, name = path.partition(":")
    class Hiding(types.ModuleType):
        def __getattribute__(self, wanted):
            caller = sys._getframe(1).f_globals["__name__"]
            if wanted == name.partition(".")[0] and caller.startswith(("minormajor", "pkgutil")):
                raise AttributeError(wanted)
            return super().__getattribute__(wanted)
    importlib.import_module(module).__class__ = Hiding

hide(sys.argv[1])
import minormajor as mm
x = np.arange(3, dtype=np.float32)
assert mm.from_jax(jax.jit(lambda x: x * 2), x)(x).tolist() == [0, 2, 4]
assert mm.random.bits(mm.random.key(0), (), np.uint32) == jax.random.bits(jax.random.key(0), (), np.uint32)
assert mm.grad(lambda x: mm.numpy.sum(mm.nn.relu(x) * x))(x).tolist() == [0, 2, 4]
assert jax.jit(lambda x: mm.numpy.zeros(3).at[1].set(x[2]))(x).tolist() == [0, 2, 0]
assert mm.diagnose(lambda x: jax.numpy.exp(x), x).ok
try:
    closure = mm.jit(lambda w, i: mm.grad(lambda y: (jax.lax.mul(y, w) * w).sum() + y[i])(w))
    assert closure(x, 0).tolist() == [1, 1, 4]
except mm.Error as error:
    assert "0.10.2 to 0.12" in str(error), error
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", [*NAMES, "jax._src.core:trace_state_clean"])
def test_a_name_in_a_module(name, tmp_path):
    done = subprocess.run([sys.executable, "-c", SCRIPT, name], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", ["_lowering.const_args", "_lowering.compile_args"])
def test_an_attribute_of_a_lowering(name, monkeypatch):
    private = internals.private
    monkeypatch.setattr(internals, "private", lambda path, owner: None if path == name else private(path, owner))
    x = np.ones(3, np.float32)
    assert mm.from_jax(lambda x: x + 1, x)(x).tolist() == [2, 2, 2]
    if "compile_args" in name:
        with pytest.raises(mm.Error, match=private_names.TESTED_VERSIONS):
            mm.from_jax(lambda x: jax.pure_callback(np.sin, x, x), x)


def test_every_name_is_there_today():
    for name in NAMES:
        assert private_names.private(name) is not None, name
