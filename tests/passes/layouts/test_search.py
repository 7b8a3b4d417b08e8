"""The solver against exhaustive search, on random graphs whose cost model is written out again here."""

import functools
import itertools
import random

import networkx as nx
import numpy as np
import pytest

import minormajor as mm
from minormajor.ir import ops
from minormajor.ir.core.interpreter import evaluate
from minormajor.ir.module import program_of
from minormajor.ir.program import control_flow
from minormajor.ir.program.program import Program
from minormajor.ir.program.trace import Trace, trace_region, type_of
from minormajor.ir.support.min_cut import MinCut
from minormajor.ir.syntax.printer import print_program
from minormajor.ir.types.layout import flatten
from minormajor.ir.types.shape import order_of
from minormajor.ir.verifier import verify
from minormajor.passes.cleanup.prune import dce
from minormajor.passes.cleanup.rewriting import apply_rules
from minormajor.passes.layouts import assign_layouts, check_layouts, complete_layouts
from minormajor.passes.layouts.costs import BYTE
from minormajor.passes.layouts.problem import LayoutProblem
from minormajor.passes.layouts.solver import propagate
from minormajor.passes.targets import TARGETS
from minormajor.runtime.numpy.kernels import scratch_bytes

F32 = np.dtype("float32")


def permutation(rng, rank):
    return tuple(rng.sample(range(rank), rank))


def simple_op(rng, values):
    """An elementwise op, a transpose, a reshape, a slice or a pin."""
    x = rng.choice(values[-4:] if rng.random() < 0.6 else values)
    kind = rng.choice(["add", "add", "add", "add", "transpose", "convert", "reshape", "slice", "pin"])
    if kind == "add":
        y = rng.choice([y for y in values if sorted(y.shape) == sorted(x.shape)])
        fits = [p for p in itertools.permutations(range(y.ndim)) if tuple(y.shape[a] for a in p) == x.shape]
        y = ops.transpose(y, dimensions=rng.choice(fits))
        return ops.add(x, y if y.dtype == x.dtype else ops.convert(y, dtype=x.dtype))
    if kind == "transpose":
        return ops.transpose(x, dimensions=permutation(rng, x.ndim))
    if kind == "convert":
        return ops.convert(x, dtype=np.dtype(rng.choice(["int8", "float32", "float64"])))
    if kind == "reshape" and x.ndim == 3:
        a, b, c = x.shape
        return ops.reshape(x, dims=rng.choice([(a * b, c), (a, b * c)]))
    if kind == "reshape" and x.ndim == 2 and x.shape[0] % 2 == 0 and x.shape[0] > 2:
        return ops.reshape(x, dims=(2, x.shape[0] // 2, *x.shape[1:]))
    if kind == "slice":
        return ops.slice_(x, starts=(0,) * x.ndim, limits=(min(2, len(x)), *x.shape[1:]), strides=(1,) * x.ndim)
    return ops.layout_constraint(x, order=permutation(rng, x.ndim))


def any_op(rng, values):
    """Also the ops that have more freedom, and axes of size 1."""
    x = rng.choice(values)
    axis, kind = (
        rng.randrange(x.ndim),
        rng.choice(["dot", "reduce", "broadcast", "ones", "join", "constant", *[""] * 5]),
    )
    if kind == "dot" and x.size < 500:
        y = ops.transpose(x, dimensions=(order := permutation(rng, x.ndim)))
        axes = permutation(rng, x.ndim)
        batch, inner = axes[: rng.randrange(2)], axes[max(1, x.ndim - 2) :]
        theirs = {
            "rhs_batch_dims": tuple(map(order.index, batch)),
            "rhs_contracting_dims": tuple(map(order.index, inner)),
        }
        product = ops.dot(x, y, dtype=x.dtype, lhs_batch_dims=batch, lhs_contracting_dims=inner, **theirs)
        return product if 2 <= product.ndim <= 4 else x
    if kind == "reduce" and x.ndim > 2:
        body = trace_region(ops.maximum, [mm.Shape(x.dtype)] * 2)
        return ops.reduce(x, np.zeros((), x.dtype), dimensions=(axis,), to_apply=body)
    if kind == "broadcast" and x.ndim < 4:
        dimensions = tuple(rng.sample(range(x.ndim + 1), x.ndim))
        sizes = dict(zip(dimensions, x.shape))
        return ops.broadcast(
            x, dims=tuple(sizes.get(a, rng.choice([1, 3])) for a in range(x.ndim + 1)), dimensions=dimensions
        )
    if kind == "ones" and x.ndim < 4:
        return ops.reshape(x, dims=(*x.shape[:axis], 1, *x.shape[axis:]))
    if kind == "join":
        return ops.concatenate(x, ops.reverse(x, dimensions=(axis,)), dimension=axis)
    if kind == "constant":
        return ops.multiply(x, np.arange(x.size).reshape(x.shape).astype(x.dtype))
    return simple_op(rng, values) if min(min(value.shape) for value in values) > 1 else ops.negate(x)


def any_op_or_control_flow(rng, values):
    x, kind = rng.choice(values), rng.choice(["loop", "branch", *[""] * 6])

    def region(y):
        """Something of the shape of `y`, which may also read the values outside."""
        z = ops.layout_constraint(y, order=permutation(rng, y.ndim)) if rng.random() < 0.3 else y
        other = rng.choice([v for v in values if sorted(v.shape) == sorted(y.shape) and v.dtype == y.dtype])
        fits = [p for p in itertools.permutations(range(y.ndim)) if tuple(other.shape[a] for a in p) == y.shape]
        return ops.maximum(z, ops.transpose(other, dimensions=rng.choice(fits)))

    if kind == "loop":
        return control_flow.while_loop(
            lambda i, *_: ops.compare(i, np.int32(3), direction="LT"),
            lambda i, a, b: [ops.add(i, np.int32(1)), region(b), a],
            [np.int32(0), x, ops.negate(x)],
        )[rng.choice([1, 2])]
    if kind == "branch":
        return control_flow.switch(np.int32(rng.randrange(2)), [lambda y: [region(y)], lambda y: [y]], [x])[0]
    return any_op(rng, values)


def random_program(seed, next_op, steps, sizes=((4, 4), (4, 6), (3, 3, 3), (2, 4, 4), (2, 3, 4))):
    rng = random.Random(seed)
    dims = rng.choice(sizes)
    with Trace().active() as trace:
        shapes = [mm.Shape(F32, rng.sample(dims, len(dims)), permutation(rng, len(dims))) for _ in range(3)]
        values = [trace.parameter(shape) for shape in shapes]
        for _ in range(steps):
            values.append(next_op(rng, values))
        results = (values[-1], *rng.sample(values[3:-1], 2))
        program = Program(trace.finish(results))
    dce(program)
    program.auto_parameters = frozenset(number for number in range(3) if rng.random() < 0.2)
    program.result_pins = tuple(rng.choice(["auto", None, mm.Layout(permutation(rng, x.ndim))]) for x in results)
    return program


def choices_of(program, instruction):
    """Each way to run an instruction: the order of each operand, and of the result."""
    name, dims = instruction.op.name, instruction.shape.dims
    orders = list(itertools.permutations(range(len(dims))))
    if name == "parameter" and instruction.attrs["number"] not in program.auto_parameters:
        orders = [instruction.shape.layout.minor_to_major]
    if name == "layout-constraint":
        orders = [instruction.attrs["order"]]
    if name != "reshape":
        return [([order] * len(instruction.operands), order) for order in orders]
    x = np.arange(instruction.shape.size).reshape(instruction.operands[0].shape.dims)
    pairs = itertools.product(itertools.permutations(range(x.ndim)), orders)
    return [([a], b) for a, b in pairs if np.array_equal(flatten(x, a), flatten(x.reshape(dims), b))]


def untiled(x, order):
    return x.shape.with_layout(order)


def fewest_bytes(program, at_most, laid=untiled):
    """Branch and bound over every choice of every op. A value and its transposes share their copies.

    Each order that an array is held in costs its padded size, less the bytes that the first takes in any case.
    """
    root, sources, steps = program.entry.root, {}, []
    for instruction in list(program.entry)[:-1]:
        sources[instruction] = instruction, range(instruction.shape.rank)
        if instruction.op is ops.transpose:
            source, axes = sources[instruction.operands[0]]
            sources[instruction] = source, [axes[axis] for axis in instruction.attrs["dimensions"]]
        else:
            steps.append((instruction, instruction.operands, choices_of(program, instruction)))
    for result, pin in zip(root.operands, program.result_pins):
        if pin != "auto":
            steps.append((None, [result], [([order_of(result.shape.with_layout(pin))], None)]))

    def written(x, order):
        return x.shape.nbytes if is_fused(x) else laid(x, order).padded_nbytes

    @functools.cache
    def own_cost(instruction, wanted, order):
        if instruction is None:
            return 0
        result = laid(instruction, order)
        moves = instruction.op is ops.reshape and places(laid(instruction.operands[0], wanted[0])) != places(result)
        return written(instruction, order) + moves * result.padded_nbytes - result.nbytes

    least = [min(own_cost(x, tuple(wanted), order) for wanted, order in choices) for x, _, choices in steps]

    def search(at, held, cost, best):
        if at == len(steps):
            return cost
        instruction, operands, choices = steps[at]
        for wanted, order in choices:
            asked = {(sources[x][0], tuple(sources[x][1][axis] for axis in want)) for x, want in zip(operands, wanted)}
            total = cost + own_cost(instruction, tuple(wanted), order)
            total += sum(written(source, order) for source, order in asked - held)
            if total + sum(least[at + 1 :]) < best:
                best = search(at + 1, held | asked | {(instruction, order)}, total, best)
        return best

    return search(0, frozenset(), 0, at_most + 1)


def is_fused(x):
    return x.op.elementwise and len(set(x.users)) == 1 and next(iter(x.users)).op.elementwise


def places(shape):
    """Where in memory each element is, in the order of the layout, for no tile or one of two axes."""
    *_, rows, columns = [shape.dims[axis] for axis in order_of(shape)[::-1]]
    ((height, width),) = shape.layout.tiles or [(1, 1)]
    down, across = -(-rows // height), -(-columns // width)
    return [
        ((matrix * down + i // height) * across + j // width) * height * width + i % height * width + j % width
        for matrix, i, j in np.ndindex(shape.size // (rows * columns), rows, columns)
    ]


def drop_identity(transpose):
    return transpose.operands[0] if transpose.attrs["dimensions"] == tuple(range(transpose.shape.rank)) else None


def copied_bytes(program):
    return sum(x.shape.nbytes for x in program.entry if x.op is ops.copy)


def test_the_solver_is_nearly_always_optimal_and_never_worse_than_propagation():
    optimal, trials, beats_propagation = 0, 300, 0
    for seed in range(trials):
        program = random_program(seed, simple_op, steps=6)
        propagate(problem := LayoutProblem(program))
        assign_layouts(assigned := program.clone())
        ours, propagated = copied_bytes(assigned), problem.copy_cost() // BYTE
        best = fewest_bytes(program, ours)
        assert best <= ours <= propagated, seed
        optimal += ours == best
        beats_propagation += ours < propagated
    print(f"optimal in {optimal} of {trials}; better than propagation in {beats_propagation}")
    assert optimal >= 0.95 * trials
    assert beats_propagation > trials // 10


def test_the_solver_is_nearly_always_optimal_under_tiles():
    tiles = [(2, 4)]
    target = mm.Target("small", tiles=lambda shape: tiles)
    optimal, trials = 0, 100
    for seed in range(trials):
        program = random_program(seed, simple_op, steps=6, sizes=((4, 6), (1, 5), (3, 3, 3), (2, 4, 4), (1, 3, 4)))
        apply_rules(program, {"transpose": [drop_identity]}, "test")
        assigned = program.clone()
        assigned.target = target
        makers = [x for x in list(assigned.entry)[:-1] if x.op is not ops.transpose]
        fused = set(filter(is_fused, makers))
        assign_layouts(assigned)
        ours = sum(x.shape.padded_nbytes - x.shape.nbytes for x in makers if x not in fused)
        for x in assigned.entry:
            if x.op in (ops.copy, ops.reshape):
                ours += x.shape.nbytes if x.op is ops.copy and x.operands[0] in fused else x.shape.padded_nbytes
        best = fewest_bytes(program, ours, lambda x, order: x.shape.with_layout(mm.Layout(order, tiles)))
        assert best <= ours, seed
        optimal += ours == best
    print(f"optimal in {optimal} of {trials}")
    assert optimal >= 0.95 * trials


@pytest.mark.parametrize(
    ("run_pass", "target", "trials"),
    [
        (assign_layouts, "cpu", 200),
        (complete_layouts, "cpu", 200),
        (assign_layouts, "gpu", 30),
        (assign_layouts, "tpu", 50),
    ],
)
def test_the_bits_stay_and_a_second_run_changes_nothing(run_pass, target, trials):
    for seed in range(trials):
        large = {"sizes": [(40, 3, 36), (2, 2100)]} if seed % 10 == 0 else {}  # these have costs for strides too
        program = random_program(seed, any_op_or_control_flow, steps=12, **large)
        program.target = TARGETS[target]
        rng = np.random.default_rng(seed)
        arguments = [rng.integers(-3, 4, shape.dims).astype(F32) for shape in program.parameter_shapes]
        expected = evaluate(program.entry, arguments)
        run_pass(program)
        verify(program)
        if run_pass is assign_layouts:
            check_layouts(program)
        for ours, theirs in zip(evaluate(program.entry, arguments), expected):
            assert type_of(ours) == type_of(theirs) and ours.tobytes() == theirs.tobytes(), seed
        text = print_program(program)
        assert not run_pass(program) and print_program(program) == text, seed
        parsed = program_of(mm.parse(text))
        parsed.target = program.target
        assert not run_pass(parsed) and print_program(parsed) == text, seed


def test_the_dots_that_the_pass_leaves_need_no_scratch():
    for seed in range(300):
        rng = random.Random(seed)
        groups = [
            rng.sample(letters, rng.randint(least, 2))
            for letters, least in (("ab", 0), ("ij", 1), ("mn", 0), ("kl", 1))
        ]
        batch, rows, columns, inner = groups
        sizes = {letter: rng.choice([1, 2, 5, 32]) for group in groups for letter in group}
        lhs, rhs, out = (
            rng.sample(axes, len(axes))
            for axes in (batch + rows + inner, batch + inner + columns, batch + rows + columns)
        )
        subscripts = "{},{}->{}".format(*map("".join, (lhs, rhs, out)))
        shapes = [mm.Shape(F32, [sizes[letter] for letter in side]) for side in (lhs, rhs)]
        program = program_of(mm.trace(functools.partial(mm.numpy.einsum, subscripts), *shapes))
        assign_layouts(program)
        assert not any(map(scratch_bytes, program.entry)), (subscripts, sizes)


def test_the_cut_agrees_with_networkx():
    for seed in range(60):
        rng, cut, graph = random.Random(seed), MinCut(), nx.DiGraph()
        graph.add_nodes_from(["keep", "switch"])
        costs = [rng.randint(-9, 9) for _ in range(rng.randint(3, 25))]
        for vertex in map(cut.vertex, costs):
            graph.add_edge(
                *(("keep", vertex) if costs[vertex] > 0 else (vertex, "switch")), capacity=abs(costs[vertex])
            )
        terms = [
            (rng.sample(range(len(costs)), rng.randint(1, 3)), rng.random() < 0.5, rng.randint(1, 9)) for _ in costs
        ]
        for number, (vertices, switch, price) in enumerate(terms):
            cut.charge_if_any(vertices, switch, price)
            hub = f"hub {number}"
            graph.add_edge(*(("keep", hub) if switch else (hub, "switch")), capacity=price)
            graph.add_edges_from((hub, vertex) if switch else (vertex, hub) for vertex in vertices)
        chosen = cut.switching()
        paid = sum(abs(cost) for vertex, cost in enumerate(costs) if (vertex in chosen) == (cost > 0))
        paid += sum(price for vertices, switch, price in terms if any((v in chosen) == switch for v in vertices))
        assert paid == nx.minimum_cut_value(graph, "keep", "switch"), seed
