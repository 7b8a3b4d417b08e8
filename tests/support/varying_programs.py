"""A random program, made to take other sizes than those that it was drawn with.

One or two sizes of its arguments become variables, and each op is replayed on operands of symbolic sizes. Where an op
refuses those, they are padded or cut until it does not. The outcome hides behind one op, whose expansion replays it at
any sizes. So a module holds it as it would `mnp`'s ops, and the interpreter runs it for a reference.
"""

import functools
import math
import random
from typing import NamedTuple

import numpy as np
from exact_values import full
from exported import Library
from programs import Program
from properties import assert_results, fenced
from varying import run_poisoned

import minormajor as mm
from minormajor.ir import ops
from minormajor.ir.core.graph import leaves_in, walk
from minormajor.ir.core.registry import Op
from minormajor.ir.module import program_of
from minormajor.ir.program import control_flow
from minormajor.ir.program import program as ir_program
from minormajor.ir.program.trace import Trace, unpack
from minormajor.ir.signatures.arguments import replaced
from minormajor.ir.signatures.signature import Signature
from minormajor.ir.support.errors import Unsupported, require
from minormajor.ir.types.bounds import with_bounds
from minormajor.ir.types.dtypes import PRED, S32
from minormajor.ir.types.shape import Shape, order_of
from minormajor.ir.types.sizes import Assumptions, Size, SizeVariable, evaluated, limits_of
from minormajor.ir.types.tuples import leaves_of, nest
from minormajor.passes.sizes import with_symbolic_sizes
from minormajor.passes.sizes.padder import again

_MOST_ELEMENTS = 3_000_000  # of an array at the bounds
_BAD_SIZE = 5


class VaryingProgram(NamedTuple):
    original: Program
    unpinned: mm.Module  # with bounded parameters
    lengths: list[dict[int, int]]  # for each call, what stands for each size that varies

    @property
    def module(self):
        return mm.optimize(self.unpinned, (), self.original.in_layouts, self.original.out_layouts)

    def calls(self):
        """The arguments, the results and the sizes of each call that the program takes."""
        reference = mm.compile(self.unpinned, "interpreter", ["infer-shapes", "expand"])
        for lengths in self.lengths:
            arguments = [_resized(x, lengths) for x in self.original.arguments]
            try:
                yield arguments, leaves_of(reference(*arguments)), lengths
            except mm.Error:
                assert any(size != length for size, length in lengths.items())


def _resized(x, lengths):
    return x[np.ix_(*(np.arange(lengths.get(size, size)) % max(size, 1) for size in x.shape))] if x.ndim else x


def with_varying_sizes(program, seed):
    """None if the program has no size that could vary."""
    rng = random.Random(seed)
    found = sorted({size for x in program.arguments for size in x.shape if size > 1})
    if not found:
        return None
    assumptions = Assumptions()
    chosen = dict.fromkeys(rng.choices(found, [math.log(size) for size in found], k=rng.choice((1, 1, 2))))
    variables = {
        size: SizeVariable(f"v{size}", 1, size + rng.randint(0, rng.choice((2, size, 4 * size))), size, assumptions)
        for size in chosen
    }
    entry = _Lifter({size: Size.of(x) for size, x in variables.items()}).lifted(program_of(program.module).entry)
    if max(limits_of(leaf.size)[1] for leaf in leaves_in(walk(entry))) > _MOST_ELEMENTS:
        return None
    module = _behind_one_op(entry, [x.shape for x in program.arguments], variables)
    lengths = [{size: size for size in chosen}, {size: x.high for size, x in variables.items()}]
    lengths += [{size: rng.randint(1, x.high) for size, x in variables.items()} for _ in range(2)]
    lengths += [{size: rng.choice((0, 1, 1, 2, size)) for size in chosen}]
    return VaryingProgram(program, module, lengths)


def _behind_one_op(entry, dims, variables):
    def expand(*arguments):
        values = {}
        for x, sizes in zip(arguments, dims):
            for length, size in zip(x.shape, sizes):
                is_same = size not in variables or values.setdefault(variables[size], length) == length
                require(is_same, "two sizes that should be equal are not")

        def substituted(x, operands):
            numbers = {name: value for name, value in x.attrs.items() if isinstance(value, tuple | Size)}
            at_values = functools.partial(evaluated, values=values)
            attrs = {name: at_values(n) if type(n) is Size else tuple(map(at_values, n)) for name, n in numbers.items()}
            return again(x, *operands, **attrs)

        return tuple(leaves_of(_replay(entry, arguments, substituted, lambda shape, value: value)))

    def unknown(leaf):
        return leaf.with_dims(None if type(size) is Size else size for size in leaf.dims)

    result = Shape.tuple_of(map(unknown, entry.root.shape.leaves()))
    signature = Signature(["arguments: Ts"], [], ["Ts: list(type)"])
    op = Op("replayed", signature, lambda *_, **__: result, expand=expand, builtin=True)
    with Trace().active() as trace:
        shapes = (with_bounds(unknown(x.shape), [limits_of(n)[1] for n in x.shape.dims]) for x in entry.parameters)
        return mm.Module(ir_program.Program(trace.finish(tuple(unpack(op(*map(trace.parameter, shapes)))))))


def _replay(computation, arguments, emit, settle):
    """`settle(shape, value)` is for the values that enter a loop, or that leave its body or a branch."""

    def through(region, argument):
        return leaves_of(settle(region.root.shape, _replay(region, [argument], emit, settle)))

    def control(x, first, *inputs):
        if x.op is ops.conditional:
            branches = [functools.partial(through, *pair) for pair in zip(x.regions, inputs)]
            index = ops.convert(first, dtype=S32)
            return control_flow.switch(index, branches[::-1] if first.dtype == PRED else branches, ())
        return control_flow.while_loop(
            lambda *state: through(x.regions[0], nest(x.shape, iter(state)))[0],
            lambda *state: through(x.regions[1], nest(x.shape, iter(state))),
            leaves_of(settle(x.shape, first)),
        )

    values = dict(zip(computation.parameters, arguments))
    for x in (x for x in computation if x.op is not ops.parameter):
        operands = tuple(values[y] for y in x.operands)
        if x.op in (ops.while_, ops.conditional):
            values[x] = nest(x.shape, iter(control(x, *operands)))
        elif x.op is ops.get_tuple_element:
            values[x] = operands[0][x.attrs["index"]]
        else:
            values[x] = operands if x.op is ops.tuple_ else emit(x, operands)
    return values[computation.root]


class _Lifter:
    def __init__(self, sizes):
        self._sizes = sizes

    def lifted(self, entry):
        with Trace().active() as trace:
            arguments = [trace.parameter(x.shape.with_dims(self._symbolic(x.shape.dims))) for x in entry.parameters]
            return trace.finish(tuple(leaves_of(_replay(entry, arguments, self._emit, self._settled))))

    def _symbolic(self, dims):
        return tuple(self._sizes.get(size, size) for size in dims)

    def _settled(self, shape, value, dims_of=None):
        pairs = zip(leaves_of(value), shape.leaves())
        return nest(shape, (_fitted(x, (dims_of or self._symbolic)(leaf.dims)) for x, leaf in pairs))

    def _emit(self, x, operands):
        for attempt in range(2):
            try:
                return again(x, *operands, **self._attributes(x, operands))
            except mm.Error:
                dims_of = tuple if attempt else None
                operands = [self._settled(y.shape, value, dims_of) for y, value in zip(x.operands, operands)]
        return again(x, *operands)

    def _attributes(self, x, operands):
        if x.op in (ops.iota, ops.broadcast):
            dims = list(self._symbolic(x.shape.dims))
            for at, axis in enumerate(x.attrs.get("dimensions", ())):
                dims[axis] = dims[axis] if x.operands[0].shape.dims[at] == 1 else operands[0].shape[at]
            return {"dims": tuple(dims)}
        if x.op is ops.reshape:
            return {"dims": _holding(math.prod(operands[0].shape), self._symbolic(x.shape.dims))}
        if not operands or x.operands[0].shape.is_tuple:
            return {}
        old, new = x.operands[0].shape.dims, operands[0].shape
        if x.op is ops.topk:
            return {"k": _following([x.attrs["k"]], old[-1:], new[-1:])[0]}
        is_cumulative = x.op is ops.reduce_window and max(x.attrs["pad_low"]) > 1
        names = ("limits", "slice_sizes", "dynamic_slice_sizes", *["window_size", "pad_low"] * is_cumulative)
        return {name: _following(x.attrs[name], old, new) for name in names if name in x.attrs}


def _following(numbers, old, new):
    """A number near the end of its axis keeps its distance from there."""
    return tuple(now - (size - n) if n > 1 and size - n <= 1 else n for n, size, now in zip(numbers, old, new))


def _holding(total, dims):
    """These sizes, with one changed if that gives them so many elements."""
    for axis in sorted(range(len(dims)), key=lambda axis: dims[axis] == 1):
        others = math.prod(replaced(dims, axis, 1))
        if math.prod(dims) != total and others != 0 and total % others == 0:
            return replaced(dims, axis, total // others)
    return dims


def _fitted(x, dims):
    if tuple(x.shape) == tuple(dims):
        return x
    none = (0,) * x.ndim
    high = tuple(new - old for new, old in zip(dims, x.shape))
    return ops.pad(x, full(1, x.dtype), low=none, high=high, interior=none)


def check_varying(varying, backend):
    """With poison in the padding, and the arguments against guard pages. Gives how many of the calls were padded."""
    exe = mm.compile(varying.module, backend)
    padded = 0
    for arguments, expected, lengths in varying.calls():
        exe(*arguments)
        orders = [order_of(shape) for shape in exe._latest_build().parameters]
        for at_end in (True, False):
            given = [fenced(x, at_end, order) for x, order in zip(arguments, orders)]
            results = run_poisoned(exe, *given) if exe._fit else exe(*given)
            assert_results(results, expected, varying.original.ulps, f"{backend} at {lengths}")
            assert_results(given, arguments, what="the arguments")
        padded += exe._fit is not None
    return padded


def check_varying_export(varying, folder):
    """Every array is against a guard page, and the workspace holds NaNs. Gives how many calls the library took."""
    pins = (varying.original.in_layouts, varying.original.out_layouts)
    in_layouts, out_layouts = ([None if pin == "auto" else pin for pin in side] for side in pins)
    module = mm.optimize(varying.unpinned, (), in_layouts, out_layouts)
    calls = list(varying.calls())
    if varying.lengths[1] not in [lengths for *_, lengths in calls]:  # a library must take its bounds
        return 0
    try:
        library = Library(folder, module)
    except Unsupported as error:
        if "export a library for each size" in str(error):
            return 0
        raise
    symbolic = with_symbolic_sizes(program_of(module))
    taken = 0
    for number, (arguments, expected, lengths) in enumerate(calls):
        at_end = number != 1
        sizes = [arguments[leaf].shape[axis] for (leaf, axis), *_ in symbolic.sources.values()]
        given = [fenced(x, at_end, order) for x, order in zip(arguments, in_layouts)]
        results = [fenced(np.zeros_like(x), at_end, order) for x, order in zip(expected, out_layouts)]
        library.set_threads(1 + number % 3)
        status = library.call(*given, *results, sizes=sizes, workspace=library.workspace(at_end))
        if symbolic.solve([x.shape for x in arguments]) is None:
            assert status == _BAD_SIZE
            continue
        assert status == 0
        assert_results(results, expected, varying.original.ulps, f"the library at {lengths}")
        assert_results(given, arguments, what="the arguments")
        taken += 1
    return taken
