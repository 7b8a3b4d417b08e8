"""An instruction keeps its name through the passes, so that dumps can be diffed."""

import itertools

import numpy as np

import minormajor as mm
import minormajor.numpy as mnp
from minormajor.ir.module import program_of
from minormajor.ir.program.fingerprint import fingerprint

X = np.ones((4, 4), np.float32)


def layers(x, w):
    x = x * 1
    for _ in range(6):
        x = mnp.tanh(x @ w)
        x = x / x.sum(1, keepdims=True)
    return x


def lines(text):
    return {line.split(", metadata")[0] for line in str(text).splitlines() if line.startswith("  ")}


def names(module):
    return [node.name for node in module.instructions]


def test_dropping_one_op_changes_only_its_lines_and_its_reader():
    @mm.rewrite("multiply")
    def drop(node):
        return node.operands[0]

    before = mm.trace(layers, X, X)
    after = mm.optimize(before, passes=[drop])
    assert len(lines(before) - lines(after)) == 4  # the constant, its broadcast, the product and the dot that read it
    assert len(lines(after) - lines(before)) == 1


def test_each_dump_calls_an_instruction_what_the_one_before_did(tmp_path):
    module = mm.trace(lambda x, w: mm.lax.fori_loop(0, 3, lambda _, y: layers(y, mnp.exp(w)), x), X, X)
    mm.optimize(module, dump_to=tmp_path)
    texts = [str(module), *(path.read_text() for path in sorted(tmp_path.iterdir()))]
    tanhs = [{line.split()[0] for line in lines(text) if " tanh(" in line} for text in texts]
    assert len(texts) > 5 and len(tanhs[0]) == 6
    assert all(a == b for a, b in itertools.pairwise(tanhs))


def test_a_replacement_takes_the_number_or_the_written_name():
    @mm.rewrite("multiply")
    def as_sum(node):
        return mnp.add(node.operands[0], node.operands[0])

    @mm.graph_pass
    def as_sums(graph):
        for node in graph.nodes:
            if node.op.name == "multiply":
                graph.replace(node, mnp.add(node.operands[0], node.operands[0]))

    module = mm.parse("x = f32[] parameter(0)\nmultiply.7 = f32[] multiply(x, x)\nlogits = multiply(multiply.7, x)")
    for step in as_sum, as_sums:
        assert names(mm.optimize(module, passes=[step])) == ["x", "add.7", "logits"]


def test_an_inlined_instruction_does_not_take_a_name_that_is_in_use():
    module = mm.parse("""
        f { p = f32[] parameter(0)  ROOT y = f32[] sine(p) }
        ENTRY main { x = f32[] parameter(0)  c = f32[] call(x), to_apply=f  ROOT y = f32[] cosine(c) }""")
    assert names(mm.optimize(module, passes=["inline"])) == ["x", "sine.1", "y"]


def test_names_and_annotations_are_no_part_of_a_fingerprint():
    def of(text):
        return fingerprint(program_of(mm.parse(f"x = f32[2] parameter(0)\n{text}"))).graph

    assert of("a = negate(x)") == of("b = negate(x), sharding={replicated}") != of("a = sine(x)")
