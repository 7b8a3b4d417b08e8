"""A location is the user's line, with the layer and the library's line beside it."""

import copy
import pickle

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import minormajor as mm
from minormajor import numpy as mnp
from minormajor.ir.core.graph import walk
from minormajor.ir.module import program_of
from minormajor.ir.support.errors import Location, location_in
from minormajor.ir.support.frames import StackFrame

FLAX = StackFrame("/env/lib/python3.12/site-packages/flax/linen/linear.py", 287)
MODEL = StackFrame("C:\\env\\Lib\\site-packages\\transformers\\gpt2.py", 40)
MINE = StackFrame("train.py", 7, 3)
X = np.ones((2, 4), np.float32)


@pytest.mark.parametrize(
    ("frames", "shown", "library"),
    [
        ((MINE, StackFrame("main.py", 1)), MINE, None),
        ((FLAX, MINE, StackFrame("main.py", 1)), MINE, FLAX),
        ((FLAX, MODEL, MINE), MINE, MODEL),
        ((FLAX, MODEL, StackFrame("<frozen runpy>", 88)), MODEL, FLAX),
        ((FLAX, StackFrame("/usr/lib/python3.12/threading.py", 9)), FLAX, None),
    ],
)
def test_the_line_that_says_most_is_shown(frames, shown, library):
    location = location_in(frames)
    assert (location[:3], location.library) == (shown[:3], library)


def test_it_stays_a_tuple_of_five():
    location = location_in((FLAX, MINE), "", "jit(f)/Dense_0/add")
    plain = Location("train.py", 7, 3, "", "jit(f)/Dense_0/add")
    assert location == plain == tuple(location) and hash(location) == hash(plain) and repr(location) == repr(plain)
    for twin in (pickle.loads(pickle.dumps(location)), copy.deepcopy(location), location._replace(column=0)):
        assert (twin.library, twin.layer) == (FLAX, "Dense_0")
    assert location._replace(line=8).frames == ()


@pytest.mark.parametrize(
    ("op_name", "layer", "is_backward"),
    [
        ("jit(loss)/jvp(Net)/Block_1/Dense_0/transpose", "Net/Block_1/Dense_0", False),
        ("jit(f)/jit(main)/vmap(transpose(jvp(Net)))/while/body/closed_call/body/jit(relu)/max", "Net/body", True),
        ("jit(f)/transpose(jvp(Net))/A/jvp(Net)/A/checkpoint/rematted_computation/B/mul", "Net/A/B", True),
        ("jit(f)/attention/...qd,...kd->...qk/dot_general[precision=a/b]", "attention", False),
        ("jit(f)/jvp()/cond/branch_1_fun/head/add;jit(f)/other/mul", "head", False),
        ("params['a/b']", "", False),
        ("", "", False),
    ],
)
def test_layers(op_name, layer, is_backward):
    location = Location(op_name=op_name)
    assert (location.layer, location.is_backward) == (layer, is_backward)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(4)(x)


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        return jax.jit(Block(parent=None).apply)(*x) + Block()(Block()(x[1]))


def dots_in(module):
    return [x.location for x in walk(program_of(module).entry) if x.op.name == "dot"]


def from_text(function, *args):
    return mm.from_stablehlo(jax.jit(function).lower(*args).as_text(debug_info=True))


def from_dump(function, *args):
    return mm.parse(jax.jit(function).lower(*args).compile().as_text())


@pytest.mark.parametrize("read", [mm.from_jax, from_text, from_dump])
def test_a_flax_model_shows_its_own_lines_and_layers(read):
    inner = jax.eval_shape(Block().init, jax.random.key(0), X), X
    variables = jax.eval_shape(Net().init, jax.random.key(0), inner)
    module = read(jax.value_and_grad(lambda v, x: Net().apply(v, x).sum()), variables, inner)
    dots = dots_in(module)
    assert {x[:2] for x in dots} == {(__file__, Block.__call__.__wrapped__.__code__.co_firstlineno + 2)}
    assert all(x.library.file.endswith("linear.py") for x in dots)
    places = {(x.layer, x.is_backward) for x in dots}
    assert places >= {("Net/Block_0/Dense_0", False), ("Net/Block_1/Dense_0", True), ("Net/Block/Dense_0", False)}
    assert dots_in(mm.parse(str(module))) == dots


def test_each_call_of_a_jitted_library_function_has_its_own_line():
    def first(x):
        return jax.nn.relu(x)

    def second(x):
        with jax.named_scope("late"):
            return jax.nn.relu(x)

    def loss(x):
        return jnp.sin(jax.checkpoint(second)(jax.checkpoint(first)(x))).sum()

    maxima = [x.location for x in mm.from_jax(jax.grad(loss), X).instructions if x.op.name == "maximum"]
    expected = {(first.__code__.co_firstlineno + 1, ""), (second.__code__.co_firstlineno + 2, "late")}
    assert {(x.line, x.layer) for x in maxima} == expected


def test_our_own_tracing_looks_past_a_library():
    library = {"mnp": mnp}
    exec(compile("def act(x): return mnp.tanh(x)", FLAX.file, "exec"), library)

    def model(x):
        with mm.metadata(op_name="encoder/act"):
            return library["act"](x)

    location = mm.trace(model, X).instructions[-1].location
    assert location[:2] == (__file__, model.__code__.co_firstlineno + 2)
    assert (location.library[:2], location.layer) == ((FLAX.file, 1), "encoder/act")


def test_a_name_from_metadata_is_a_layer_in_a_gradient_too():
    def loss(x):
        with mm.metadata(op_name="encoder/act"):
            return mnp.sin(x).sum()

    products = [x.location for x in mm.trace(mm.grad(loss), X).instructions if x.op.name == "multiply"]
    assert [(x.layer, x.is_backward) for x in products] == [("encoder/act", True)]


@pytest.mark.parametrize("parents", [(0, 1), (1, 2)])
def test_a_dumps_callers_are_numbered_in_either_way(parents):
    module = mm.parse(f"""HloModule m
        FileNames 1 "train.py" 2 "{FLAX.file}"
        FileLocations 1 {{file_name_id=1 line=7}} 2 {{file_name_id=2 line=287}}
        StackFrames 1 {{file_location_id=1 parent_frame_id={parents[0]}}}
        2 {{file_location_id=2 parent_frame_id={parents[1]}}}
        ENTRY e {{ x = f32[] parameter(0), metadata={{stack_frame_id=2}} }}""")
    assert module.instructions[0].location.frames == (FLAX, StackFrame("train.py", 7))
