"""Passes over a whole graph: what they see, what they may do, and how their mistakes are told."""

import random

import numpy as np
import pytest

import minormajor as mm
from minormajor import lax
from minormajor import numpy as mnp

X = np.linspace(0.5, 2, 12, dtype=np.float32).reshape(3, 4)
BACKENDS = ["interpreter", "numpy", "native"]


def ops(module):
    return [node.op.name for node in module.instructions]


def named(graph, op):
    return [node for node in graph.nodes if node.op.name == op]


def chain(x):
    return mnp.tanh(mnp.exp(mnp.sin(x)))


def after(function, edit):
    return mm.optimize(mm.trace(function, X), passes=[mm.graph_pass(edit)])


def assert_computes(module, expected):
    for backend in BACKENDS:
        np.testing.assert_allclose(mm.compile(module, backend, passes=())(X), expected, rtol=1e-5)


def test_a_graph_shows_names_users_and_its_root():
    module = mm.trace(lambda x: (y := mnp.exp(x)) * y + y, X)
    seen = {}

    @mm.graph_pass
    def look(graph):
        seen.update({node.name: [user.name for user in node.users] for node in graph.nodes}, root=graph.root.name)

    assert str(mm.optimize(module, passes=[look])) == str(module)
    assert seen == {
        "x": ["exponential.1"],
        "exponential.1": ["multiply.2", "add.3"],
        "multiply.2": ["add.3"],
        "add.3": [],
        "root": "add.3",
    }
    assert [len(node.users) for node in module.instructions] == [1, 2, 1, 0]
    assert all(f"%{node.name} = " in str(module) for node in module.instructions)


def test_users_follow_the_edits_and_leave_out_what_is_only_built():
    def edit(graph):
        x, sine, exponential, tanh = graph.nodes
        mnp.cos(sine)
        assert sine.users == (exponential,)
        graph.replace(exponential, -x)
        assert [user.op.name for user in x.users] == ["negate"]
        assert exponential.operands == (sine,) and tanh.operands[0].op.name == "negate"
        assert len({node.name for node in graph.nodes} | {sine.name, exponential.name}) == 5

    assert ops(after(chain, edit)) == ["parameter", "negate", "tanh"]


def test_the_nodes_built_for_a_value_keep_the_old_node():
    def edit(graph):
        for node in graph.nodes:
            graph.replace(node, node * 2)

    module = after(chain, edit)
    assert_computes(module, 2 * np.tanh(2 * np.exp(2 * np.sin(2 * X))))
    assert {node.location.line for node in module.instructions[-4:]} == {chain.__code__.co_firstlineno + 1}


def test_a_value_may_come_from_later_in_the_graph():
    def edit(graph):
        graph.replace(*named(graph, "sine"), named(graph, "cosine")[0] + 1)

    assert_computes(after(lambda x: mnp.exp(mnp.sin(x)) + mnp.cos(x), edit), np.exp(np.cos(X) + 1) + np.cos(X))


def test_any_op_is_rebuilt_with_its_bodies_and_loops_are_entered():
    def function(x):
        looped = lax.fori_loop(0, 3, lambda i, y: mnp.sin(y), mnp.sort(x, axis=0))
        return lax.cond(looped.sum() > 0, lambda y: y.max(0), lambda y: y.min(0), looped)

    def edit(graph):
        for node in graph.nodes:
            if node.op.name == "sine":
                graph.replace(node, mnp.cos(*node.operands))
            elif node.op.name != "parameter":
                graph.replace(node, node.with_operands(*node.operands))

    assert_computes(after(function, edit), np.cos(np.cos(np.cos(X))).max(0))


def test_a_fusion_has_a_result_for_each_value_that_leaves_it():
    def function(x):
        y = mnp.sin(x)
        early = mnp.sort(y, axis=0)
        return mnp.exp(y) + early

    module = after(function, lambda graph: graph.fuse(named(graph, "sine") + named(graph, "exponential")))
    assert ops(module).count("get-tuple-element") == 2 and "sine" not in ops(module)
    assert_computes(module, function(X))
    assert str(mm.parse(str(module))) == str(module)


def test_fusions_merge():
    def edit(graph):
        _, first, *others = graph.nodes
        for node in others:
            first = graph.fuse([first, node])

    module = after(chain, edit)
    assert ops(module) == ["parameter", "fusion"] and str(module).count(" fusion(") == 1
    assert_computes(module, chain(X))


@pytest.mark.parametrize("backend", ["numpy", "native"])
def test_back_ends_keep_to_the_fusions_that_a_policy_made(backend):
    policy = mm.graph_pass(lambda graph: graph.fuse(graph.nodes[1:3]))
    executable = mm.compile(mm.trace(chain, X), backend, passes=[policy])
    assert ops(executable.module) == ["parameter", "fusion", "tanh"]


@pytest.mark.parametrize("seed", range(20))
def test_random_edits_keep_the_value_or_are_refused(seed):
    choices = random.Random(seed)

    def function(x):
        values = [x]
        for _ in range(12):
            values.append(choices.choice([mnp.add, mnp.minimum])(*choices.choices(values, k=2)))
        return values[-1] + values[-2]

    def edit(graph):
        for _ in range(8):
            nodes = [node for node in graph.nodes if not node.shape.is_tuple]
            if choices.random() < 0.3:
                node = choices.choice(nodes)
                graph.replace(node, mnp.negative(-node))
                continue
            try:
                graph.fuse(choices.choices(graph.nodes[1:], k=3))
            except mm.Error as error:
                assert "cycle" in str(error)

    module = mm.trace(function, X)
    edited = mm.optimize(module, passes=[mm.graph_pass(edit)])
    for backend in ("interpreter", "numpy"):
        np.testing.assert_array_equal(mm.compile(edited, backend, passes=())(X), mm.compile(module)(X))


MISTAKES = {
    "cycle": lambda graph: graph.replace(graph.nodes[1], graph.root),
    "makes a cycle": lambda graph: graph.replace(graph.nodes[1], graph.nodes[2] + 1),
    "comes back": lambda graph: graph.fuse(graph.nodes[1::2]),
    r"f32\[3,4\] by f32\[4,3\]": lambda graph: graph.replace(graph.root, graph.root.T),
    "cannot hold this parameter": lambda graph: graph.fuse(graph.nodes),
    "no nodes": lambda graph: graph.fuse([]),
    "list of nodes": lambda graph: graph.fuse(graph.root),
    "expected a node": lambda graph: graph.replace("x", graph.root),
    "no longer in the graph": lambda graph: [graph.fuse([node]) for node in [graph.root] * 2],
    "another graph": lambda graph: graph.replace(mm.trace(chain, X).instructions[1], graph.root),
    "tanh": lambda graph: graph.root.with_operands(),
    "returned a value": lambda graph: graph.root + 1,
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_a_mistake_names_the_pass_and_leaves_the_module_alone(cause):
    @mm.graph_pass
    def careless(graph):
        return MISTAKES[cause](graph)

    module = mm.trace(chain, X)
    text = str(module)
    with pytest.raises(mm.Error, match=f"'careless'.*{cause}") as caught:
        mm.optimize(module, passes=[careless])
    assert caught.value.location.file == __file__ and str(module) == text


def test_a_graph_is_of_no_use_after_its_pass():
    kept = []
    after(chain, kept.append)
    with pytest.raises(mm.Error, match="has ended"):
        kept[0].replace(kept[0].root, X)


@pytest.mark.parametrize("backend", ["auto", *BACKENDS, "xla"])
def test_jit_takes_a_pass_before_the_default_ones(backend):
    @mm.graph_pass
    def negated(graph):
        graph.replace(graph.root, -graph.root)

    jitted = mm.jit(chain, backend=backend, passes=[negated, *mm.default_passes])
    np.testing.assert_allclose(jitted(X), -chain(X), rtol=1e-5)


def test_the_default_passes_are_the_default():
    module = mm.trace(lambda x: chain(x.T) * 1, X)
    assert str(mm.optimize(module, passes=mm.default_passes)) == str(mm.optimize(module))
