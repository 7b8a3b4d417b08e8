"""Complex arrays as pairs of real ones, which every later stage can fuse and vectorize.

One walk replaces each op on complex values by `complex(real, imag)` of ops on their parts. A later op takes the parts
straight from there, so the `complex` dies unless something needs the array interleaved: a result, an FFT, LAPACK, a
user's op. What those give stays interleaved for as long as it is only moved. So `abs(fft(x * y)[1:])` becomes

    z = fft(complex(xr * yr - xi * yi, xr * yi + xi * yr))[1:]
    hypot(real(z), imag(z))
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence

from ...ir import ops
from ...ir.core.graph import Computation, Instruction, leaves_in, walk
from ...ir.core.regions import overwrites, single_op
from ...ir.core.registry import Op
from ...ir.core.traits import Trait
from ...ir.ops.products import accumulator_type
from ...ir.program.program import Program
from ...ir.program.trace import add_parameter, emit, emit_before, trace_before
from ...ir.types.dtypes import KIND, real_type
from ...ir.types.layout import row_major
from ...ir.types.shape import Shape, array_shape
from .building import reduced
from .complex_functions import FORMULAS
from .complex_parts import Expr, Parts, parts_of

_LARGE_STACK = 1 << 14  # elements, from which a loop's input or output is not worth a copy in parts
_SHORT_SUM = 4  # products, as in a gate on two qubits
_ALSO_MOVES = (ops.reshape, ops.dynamic_update_slice, ops.layout_constraint)


def split_complex(program: Program) -> bool:
    everything = walk(program.entry)
    if not any(map(_is_complex, leaves_in(everything))) or not all(x.shape.is_static for x in everything):
        return False
    return _split_all(program.entry)


def _is_complex(shape: Shape) -> bool:
    return not shape.is_tuple and KIND[shape.dtype] == "c"


def _split_all(computation: Computation) -> bool:
    changed = False
    for x in computation:
        last = x.previous
        rule = _rule_for(x)
        replacement = rule(x) if rule else None
        built = [x] if replacement is None else x.inserted_since(last)
        for region in (region for y in built for region in y.regions):
            changed |= _split_all(region)
        if replacement is not None:
            x.replace_with(replacement)
            x.erase()
            changed = True
    for x in reversed(computation):
        x.erase_if_dead()
        changed |= x.parent is None
    return changed


def _rule_for(x: Instruction) -> Callable[[Instruction], Instruction | None] | None:
    if x.op is ops.get_tuple_element:
        return lambda x: _element(x.operands[0], x.attrs["index"], None) if x.operands[0].op is ops.tuple_ else None
    if not any(map(_is_complex, leaves_in([x, *x.operands]))):
        return None
    if x.op in _RULES:
        return _RULES[x.op]
    if x.op in FORMULAS:
        return _formula
    return _move if x.has(Trait.MOVES) or x.op in _ALSO_MOVES else None


# Ops on arrays.


def _formula(x: Instruction) -> Instruction:
    def operand(y: Instruction) -> Parts | Expr:
        if not _is_complex(y.shape):
            return Expr(y, x)
        return Parts(*(part.spread(x.shape.dims) for part in parts_of(y, x)))

    result = FORMULAS[x.op](*map(operand, x.operands), **x.attrs)
    return result.joined() if isinstance(result, Parts) else result.value


def _part(x: Instruction) -> Instruction | None:
    (z,) = x.operands
    return z.operands[x.op is ops.imag] if z.op is ops.complex_ else None


def _as_parts(x: Instruction, anchor: Instruction, shape: Shape) -> Parts:
    """Any array, converted to the complex type of `shape`."""
    dtype = real_type(shape.dtype)
    if _is_complex(x.shape):
        return parts_of(x, anchor).astype(dtype)
    real = Expr(x, anchor).astype(dtype)
    return Parts(real, real.like(0))


def _converted(z: Parts, shape: Shape) -> Instruction:
    return z.astype(real_type(shape.dtype)).joined() if _is_complex(shape) else z.real.astype(shape.dtype).value


def _convert(x: Instruction) -> Instruction:
    (source,) = x.operands
    return _converted(parts_of(source, x) if _is_complex(source.shape) else _as_parts(source, x, x.shape), x.shape)


def _iota(x: Instruction) -> Instruction:
    counts = emit_before(x, ops.iota, **{**x.attrs, "dtype": real_type(x.shape.dtype)})
    return _as_parts(counts, x, x.shape).joined()


def _regrouped(x: Instruction) -> Instruction:
    """Between the two complex types, a bitcast-convert is the same bytes in row-major order."""
    (source,) = x.operands
    old, new = (row_major(y.shape.rank).minor_to_major for y in (source, x))
    return emit_before(x, ops.bitcast, source, dtype=x.shape.dtype, dims=x.shape.dims, operand_order=old, order=new)


def _product(x: Instruction) -> Instruction:
    """A dot or a convolution is four real ones, as a rule."""
    wide = accumulator_type(*(y.shape.dtype for y in (*x.operands, x)))
    lhs, rhs = (_as_parts(y, x, array_shape(wide)) for y in x.operands)

    if x.op is ops.dot and _reuses_little(x):
        return _converted(_sum_of_products(x, lhs, rhs), x.shape)

    def times(a: Expr, b: Expr) -> Expr:
        return a.apply(x.op, b, **{**x.attrs, "dtype": real_type(wide)})

    real = times(lhs.real, rhs.real) - times(lhs.imag, rhs.imag)
    return _converted(Parts(real, times(lhs.real, rhs.imag) + times(lhs.imag, rhs.real)), x.shape)


def _reuses_little(dot: Instruction) -> bool:
    """Whether its sums are short or one side is a vector. Then memory sets the pace, and one pass beats four."""
    length = dot.reduction_size
    return length <= _SHORT_SUM or any(dot.shape.size * length == y.shape.size for y in dot.operands)


def _sum_of_products(dot: Instruction, lhs: Parts, rhs: Parts) -> Parts:
    """A dot as a reduction, which fuses with what takes its operands apart."""
    rank = dot.shape.rank
    contracted = [dot.attrs["lhs_contracting_dims"], dot.attrs["rhs_contracting_dims"]]
    dims = (*dot.shape.dims, *(dot.operands[0].shape.dims[axis] for axis in contracted[0]))
    factors = []
    for z, ours, along in zip((lhs, rhs), contracted, dot.axis_maps()):
        axes = tuple(rank + ours.index(axis) if target is None else target for axis, target in enumerate(along))
        order = tuple(sorted(range(len(axes)), key=axes.__getitem__))
        turned = (part.apply(ops.transpose, dimensions=order) for part in z)
        factors += [part.apply(ops.broadcast, dims=dims, dimensions=tuple(sorted(axes))) for part in turned]
    a, b, c, d = factors
    with trace_before(dot) as trace:
        products = [trace.wrap(part.value) for part in (a * c - b * d, a * d + b * c)]
        sums = [reduced(ops.add, part, a.dtype.type(0), *range(rank, len(dims))) for part in products]
        return Parts(*(Expr(trace.lift(total), dot) for total in sums))


def _on_each_part(x: Instruction, body: Callable[[Shape], Computation] | None = None) -> Instruction:
    """The same op on the real parts, and on the imaginary ones. `body` makes its region, for scalars of a shape."""
    dtype = real_type(x.shape.dtype)
    pairs = [[part.value for part in parts_of(y, x)] if _is_complex(y.shape) else [y, y] for y in x.operands]
    parts = []
    for operands in zip(*pairs):
        attrs = {**x.attrs, "dtype": dtype} if "dtype" in x.attrs else dict(x.attrs)
        if body:
            attrs["to_apply"] = body(array_shape(dtype))
        parts.append(emit_before(x, x.op, *operands, **attrs))
    return emit_before(x, ops.complex_, *parts)


def _move(x: Instruction) -> Instruction | None:
    """It follows its operands: to move an interleaved array is as quick as to move its parts."""
    moved = x.operands[:1] if x.has(Trait.UPDATES) else [y for y in x.operands if _is_complex(y.shape)]
    if not moved or x.shape.is_tuple or any(y.shape.dtype != x.shape.dtype for y in moved):
        return None
    in_parts = any(y.op is ops.complex_ for y in moved) or all(y.op is ops.constant for y in moved)
    return _on_each_part(x) if in_parts else None


# Ops with a region on scalars. One that stays interleaved has the parts taken inside its region.


def _separate_body(x: Instruction) -> Callable[[Shape], Computation] | None:
    """What makes the region for one part, if the parts do not mix: in a sum, or where the later operand wins."""
    (region,) = x.regions
    op = single_op(region)
    if x.shape.is_tuple or not (op in (ops.add, ops.subtract) or overwrites(region)):
        return None

    def body(scalar: Shape) -> Computation:
        part = Computation(region.name)
        parameters = [add_parameter(part, scalar, x.location) for _ in range(2)]
        part.root = emit(part, op, parameters, {}, x.location) if op else parameters[1]
        return part

    return body


def _scatter(x: Instruction) -> Instruction | None:
    body = _separate_body(x)
    return _on_each_part(x, body) if body and x.operands[0].op in (ops.complex_, ops.constant) else None


def _reduce(x: Instruction) -> Instruction:
    if body := _separate_body(x):
        return _on_each_part(x, body)
    (region,) = x.regions
    _split_parameters(region, [[parameter] for parameter in region.parameters])
    _split_root(region, _all_of(x.shape))
    return _with_more_arrays(x)


def _sort(x: Instruction) -> Instruction:
    (region,) = x.regions
    _split_parameters(region, [region.parameters[at : at + 2] for at in range(0, len(region.parameters), 2)])
    return _with_more_arrays(x)


def _with_more_arrays(x: Instruction) -> Instruction:
    """An op on any number of arrays, with each complex one as two."""
    operands = [part for y in x.operands for part in _flattened(y, _all_of(y.shape), x)]
    return _rebuilt(emit_before(x, x.op, *operands, **x.attrs), x.shape, _all_of(x.shape), x)


def _split_parameters(region: Computation, groups: Sequence[Sequence[Instruction]]) -> None:
    """A group of complex parameters becomes the group of their real parts, and then that of the imaginary ones."""
    region.parameters = []
    for group in groups:
        shape = group[0].shape.with_dtype(real_type(group[0].shape.dtype))
        rounds = 2 if _is_complex(group[0].shape) else 1
        new = [[add_parameter(region, shape, old.location) for old in group] for _ in range(rounds)]
        for old, *parts in zip(group, *new):
            old.replace_with(emit_before(old, ops.complex_, *parts) if rounds == 2 else parts[0])
            old.erase()


# Tuples, loops and branches. A value becomes a flat tuple, in which each leaf that is `chosen` has two places.


def _all_of(shape: Shape) -> list[bool]:
    return list(map(_is_complex, shape.leaves()))


def _element(whole: Instruction, index: int, anchor: Instruction | None) -> Instruction:
    if whole.op is ops.tuple_:
        return whole.operands[index]
    assert anchor is not None
    return emit_before(anchor, ops.get_tuple_element, whole, index=index)


def _leaves(value: Instruction, anchor: Instruction) -> Iterator[Instruction]:
    if not value.shape.is_tuple:
        yield value
        return
    for index in range(len(value.shape.elements)):
        yield from _leaves(_element(value, index, anchor), anchor)


def _flattened(value: Instruction, chosen: Sequence[bool], anchor: Instruction) -> list[Instruction]:
    flat = []
    for leaf, is_chosen in zip(_leaves(value, anchor), chosen):
        flat += [part.value for part in parts_of(leaf, anchor)] if is_chosen else [leaf]
    return flat


def _packed(value: Instruction, chosen: Sequence[bool], anchor: Instruction) -> Instruction:
    return emit_before(anchor, ops.tuple_, *_flattened(value, chosen, anchor))


def _rebuilt(flat: Instruction, shape: Shape, chosen: Sequence[bool], anchor: Instruction) -> Instruction:
    """The inverse of `_packed`."""
    elements = _leaves(flat, anchor)
    choices = iter(chosen)

    def build(shape: Shape) -> Instruction:
        if shape.is_tuple:
            return emit_before(anchor, ops.tuple_, *map(build, shape.elements))
        return emit_before(anchor, ops.complex_, *itertools.islice(elements, 2)) if next(choices) else next(elements)

    return build(shape)


def _split_argument(region: Computation, flat: Shape, chosen: Sequence[bool]) -> None:
    (old,) = region.parameters
    region.parameters = []
    old.replace_with(_rebuilt(add_parameter(region, flat.without_layout(), old.location), old.shape, chosen, old))
    old.erase()


def _split_root(region: Computation, chosen: Sequence[bool]) -> None:
    end = emit(region, ops.tuple_, [], {}, region.root.location)
    region.root = _packed(region.root, chosen, end)
    end.erase()


def _stacks(body: Computation) -> set[int]:
    """The large leaves of a loop's state that each trip reads or writes only a slice of."""
    (state,) = body.parameters
    if not state.shape.is_tuple or any(element.is_tuple for element in state.shape.elements):
        return set()

    sliced: set[Instruction] = set()  # from the end, so that an update is judged before the array that it updates
    for x in reversed(body):
        if all(
            user is body.root
            or user.op in (ops.dynamic_slice, ops.gather)
            or (slot == 0 and user.has(Trait.UPDATES) and user in sliced)
            for user, slot in x.uses
        ):
            sliced.add(x)
    elements = [x for x in state.users if x.op is ops.get_tuple_element]
    large = {x.attrs["index"] for x in elements if x.shape.size >= _LARGE_STACK}
    return large - {x.attrs["index"] for x in elements if x not in sliced}


def _lies_in_parts(x: Instruction) -> bool:
    """Then to interleave it would be a copy, and one on each trip of any loop further out. A fill lies nowhere yet."""
    return x.op is ops.complex_ and x.operands[0].op is not ops.broadcast


def _loop(x: Instruction) -> Instruction | None:
    condition, body = x.regions
    stacks = _stacks(body)
    chosen = [
        _is_complex(leaf.shape) and (at not in stacks or _lies_in_parts(leaf))
        for at, leaf in enumerate(_leaves(x.operands[0], x))
    ]
    if not any(chosen):
        return None
    state = _packed(x.operands[0], chosen, x)
    _split_root(body, chosen)
    for region in (condition, body):
        _split_argument(region, state.shape, chosen)
    return _rebuilt(emit_before(x, ops.while_, state, **x.attrs), x.shape, chosen, x)


def _branches(x: Instruction) -> Instruction:
    index, *inputs = x.operands
    packed = []
    for branch, value in zip(x.regions, inputs):
        # What lies interleaved goes in as it is, since the branch may not run.
        chosen = [leaf.op is ops.complex_ for leaf in _leaves(value, x)]
        packed.append(_packed(value, chosen, x))
        _split_root(branch, _all_of(x.shape))
        _split_argument(branch, packed[-1].shape, chosen)
    return _rebuilt(emit_before(x, ops.conditional, index, *packed, **x.attrs), x.shape, _all_of(x.shape), x)


def _barrier(x: Instruction) -> Instruction | None:
    chosen = [leaf.op is ops.complex_ for leaf in _leaves(x.operands[0], x)]
    if not any(chosen):
        return None
    return _rebuilt(emit_before(x, x.op, _packed(x.operands[0], chosen, x)), x.shape, chosen, x)


_RULES: dict[Op, Callable[[Instruction], Instruction | None]] = {
    ops.real: _part,
    ops.imag: _part,
    ops.convert: _convert,
    ops.iota: _iota,
    ops.bitcast_convert: _regrouped,
    ops.dot: _product,
    ops.convolution: _product,
    ops.scatter: _scatter,
    ops.reduce: _reduce,
    ops.reduce_window: _reduce,
    ops.sort: _sort,
    ops.partial_sort: _sort,
    ops.while_: _loop,
    ops.conditional: _branches,
    ops.opt_barrier: _barrier,
}
