"""The steps that a random program grows by."""

import math
import random

import numpy as np
from exact_values import converted, exact_factor, full, has_nan, random_array, region, summable, without_nans

import minormajor as mm
from minormajor import lax
from minormajor.ir import ops
from minormajor.ir.program import control_flow
from minormajor.ir.program.trace import unpack
from minormajor.ir.types.dtypes import BITS, BY_NAME, C64, F32, KIND, NUMERIC, PRED, S32
from minormajor.ir.types.shape import shape_of

COMMON_TYPES = [F32] * 5 + [
    BY_NAME[name] for name in ("s32", "s32", "bf16", "f64", "f16", "pred", "u8", "s64", "f8e4m3fn")
]
TINY_SIZES = (1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 17, 33)
LARGE_DIMS = [(131_073,), (300_001,), (513, 257), (1031, 128), (3, 70_001), (40_003, 5), (4, 33_000), (384, 384)]
LARGE_DIMS += [(7, 129, 131), (64, 3, 701), (2, 1, 66_000), (9, 33, 17, 31), (2, 300, 200, 1)]
UNARY = {
    "b": [ops.not_],
    "i": [ops.negate, ops.abs_, ops.sign, ops.not_, ops.popcnt, ops.count_leading_zeros],
    "u": [ops.negate, ops.not_, ops.popcnt, ops.count_leading_zeros],
    "f": [ops.negate, ops.abs_, ops.sign, ops.floor, ops.ceil, ops.round_nearest_even, ops.round_nearest_afz],
    "c": [ops.negate, ops.real, ops.imag],
}
ARITHMETIC = [ops.add, ops.add, ops.subtract, ops.multiply, ops.multiply]
EXTREMA, LOGIC = [ops.maximum, ops.minimum], [ops.and_, ops.or_, ops.xor]
SHIFTS = [ops.shift_left, ops.shift_right_logical, ops.shift_right_arithmetic]
INTEGER = [*ARITHMETIC, *ARITHMETIC, *EXTREMA, *LOGIC, *SHIFTS, ops.divide, ops.remainder]
COMPLEX = [ops.add, ops.add, ops.subtract, *[lambda x, y: ops.multiply(x, exact_factor(y))] * 2]
BINARY = {"b": LOGIC + EXTREMA, "i": INTEGER, "u": INTEGER, "f": ARITHMETIC + EXTREMA, "c": COMPLEX}


def random_dims(rng, sizes, large):
    """Some small arrays have one axis of several vectors. A large one may be of any form: few long rows, say."""
    dims = rng.choices(sizes, k=rng.choice((0, 1, 1, 2, 2, 2, 3, 3, 4)))
    if large and rng.random() < 0.4:
        return list(rng.choice(LARGE_DIMS))
    if large:
        dims = [round(2 ** rng.uniform(0, 8)) for _ in range(rng.randint(1, 2))]
        rest = rng.choice((1 << 17, 1 << 18, rng.randint(100_000, 400_000))) // math.prod(dims)
        return rng.sample([*dims, rest], len(dims) + 1)
    if dims and rng.random() < 0.35:
        dims = rng.sample([*dims[1:3], rng.choice((64, 128, rng.randint(34, 170)))], len(dims[:3]))
    return dims


class Builder:
    """Each step takes a value from the pool, and gives one or several to add to it."""

    def __init__(self, seed, large, trace):
        self.rng = rng = random.Random(seed)
        self.trace, self.large, self.limit, self.depth = trace, large, 420_000 if large else 3000, 0
        self.types = rng.choices(COMMON_TYPES if rng.random() < 0.75 else NUMERIC, k=rng.randint(1, 3))
        self.sizes = TINY_SIZES + (0, 0) * (rng.random() < 0.15)
        # Each program favours a few kinds of step, so that rare meetings of them are common somewhere.
        self.steps = [getattr(self, name) for name in STEPS]
        self.weights = [weight * rng.choice((0, 1, 1, 6)) + 0.01 for weight in STEPS.values()]
        self.arguments, self.pool = [], []
        dims = random_dims(rng, self.sizes, large)
        self.pool.append(self.parameter(tuple(dims if math.prod(dims) <= self.limit else dims[:2]), self.types[0]))

    def grow(self, steps):
        for _ in range(steps):
            made = self.rng.choices(self.steps, self.weights)[0](self.pick())
            for value in made if isinstance(made, list | tuple) else [made]:
                if value is not None and value.size <= self.limit and value.ndim <= 5:
                    self.pool.append(value)

    def pick(self):
        if self.large and self.rng.random() < 0.6:
            return self.rng.choice([x for x in self.pool if x.size > 50_000][-3:] or self.pool)
        return self.rng.choice(self.pool[-2:] if self.rng.random() < 0.6 else self.pool)

    def order(self, rank):
        return tuple(self.rng.sample(range(rank), rank))

    def axes(self, rank):
        return tuple(sorted(self.rng.sample(range(rank), self.rng.randint(min(rank, 1), rank))))

    def parameter(self, dims, dtype):
        self.arguments.append(random_array(self.rng, dtype, dims))
        return self.trace.parameter(shape_of(self.arguments[-1]))

    def like(self, dims, dtype):
        """A value of this shape: most often one from the pool, made to fit."""
        rng, dims, luck = self.rng, tuple(dims), self.rng.random()
        same = [x for x in self.pool if x.shape == dims]
        if same and luck < 0.55:
            return converted(rng.choice(same[-4:]), dtype)
        if luck < 0.75 and (fitted := self.fitted(self.pick(), dims)) is not None:
            return converted(fitted, dtype)
        source = rng.choice(("parameter", "parameter", "constant", "splat", "iota", "broadcast"))
        if source == "iota" and dims:
            return converted(ops.iota(dtype=S32, dims=dims, iota_dimension=rng.randrange(len(dims))), dtype)
        if source == "broadcast" and dims:
            axes = self.axes(len(dims))[1:]
            return ops.broadcast(self.like([dims[axis] for axis in axes], dtype), dims=dims, dimensions=axes)
        if source == "splat":
            return ops.broadcast(full(rng.choice((0.0, -0.0, 1, 1, -1, 2, 3)), dtype), dims=dims, dimensions=())
        if source == "constant":
            return ops.constant(value=mm.Literal(random_array(rng, dtype, dims)))
        return self.parameter(dims, dtype)

    def fitted(self, x, dims):
        free, axes = list(self.order(len(dims))), []
        for size in x.shape:
            if (axis := next((axis for axis in free if dims[axis] == size), None)) is not None:
                axes.append(axis)
                free.remove(axis)
        if len(axes) == x.ndim:
            x = ops.transpose(x, dimensions=tuple(np.argsort(axes).tolist()))
            return ops.broadcast(x, dims=dims, dimensions=tuple(sorted(axes)))
        if x.size == math.prod(dims):
            return ops.reshape(x, dims=dims)
        if x.ndim != len(dims):
            return None
        if all(size >= wanted for size, wanted in zip(x.shape, dims)):
            starts = tuple(self.rng.choice((0, size - wanted)) for size, wanted in zip(x.shape, dims))
            return ops.slice_(x, starts=starts, limits=tuple(map(sum, zip(starts, dims))), strides=(1,) * x.ndim)
        high, none = tuple(wanted - size for size, wanted in zip(x.shape, dims)), (0,) * x.ndim
        return ops.pad(x, full(1, x.dtype), low=none, high=high, interior=none)

    def indices(self, dims, size):
        """Indices into an axis of this size, some of them out of range."""
        if self.rng.random() < 0.4:
            return self.like(dims, S32)
        numbers = np.random.default_rng(self.rng.getrandbits(32))
        self.arguments.append(np.asarray(numbers.integers(-1, size + 2, dims), S32))
        return self.trace.parameter(shape_of(self.arguments[-1]))

    def part(self, size):
        return self.rng.choice((size, size, min(size, 1), max(size - 1, 0), self.rng.randint(size // 2, size)))

    # Elementwise steps.

    def unary(self, x):
        if KIND[x.dtype] == "f" and self.rng.random() < 0.2:
            return ops.sqrt(ops.abs_(x))
        return self.rng.choice(UNARY[KIND[x.dtype]])(x)

    def binary(self, x):
        divisions = [ops.divide, ops.remainder] if KIND[x.dtype] == "f" and has_nan(x.dtype) else []
        operands = self.rng.sample([x, self.like(x.shape, x.dtype)], 2)
        return self.rng.choice(BINARY[KIND[x.dtype]] + divisions)(*operands)

    def select(self, x):
        directions = ("EQ", "NE") if KIND[x.dtype] == "c" else ("EQ", "NE", "LT", "LE", "GT", "GE")
        test = ops.compare(x, self.like(x.shape, x.dtype), direction=self.rng.choice(directions))
        test = test if self.rng.random() < 0.8 else self.like((), PRED)
        return ops.select(test, *self.rng.sample([x, self.like(x.shape, x.dtype)], 2))

    def clamp(self, x):
        low, high = (self.like(self.rng.choice(((), x.shape)), x.dtype) for _ in range(2))
        return ops.clamp(low, x, high)

    def convert(self, x):
        return converted(x, self.rng.choice([*self.types, F32]))

    def bitcast(self, x):
        integers = [dtype for dtype in NUMERIC if KIND[dtype] in "iu" and BITS[dtype] in (8, BITS[x.dtype])]
        dtype = self.rng.choice(integers)
        if KIND[x.dtype] in "iuf" and BITS[x.dtype] >= BITS[dtype]:
            return ops.bitcast_convert(without_nans(x), dtype=dtype)

    # Steps that move elements.

    def broadcast(self, x):
        at, size = self.rng.randint(0, x.ndim), self.rng.choice(self.sizes)
        dims = [self.rng.choice(self.sizes) if n == 1 else n for n in x.shape]
        dims.insert(at, size)
        return ops.broadcast(x, dims=tuple(dims), dimensions=tuple(axis for axis in range(len(dims)) if axis != at))

    def transpose(self, x):
        return ops.transpose(x, dimensions=self.order(x.ndim))

    def reshape(self, x):
        dims, at, how = list(x.shape), self.rng.randint(0, max(x.ndim - 1, 0)), self.rng.randrange(4)
        if how == 0 or not dims:
            dims.insert(self.rng.randint(0, x.ndim), 1)
        elif how == 1:
            dims[at : at + 2] = [math.prod(dims[at : at + 2])]
        elif how == 2:
            factor = self.rng.choice([n for n in range(1, 20) if dims[at] % n == 0])
            dims[at : at + 1] = self.rng.sample([factor, dims[at] // factor], 2)
        else:
            dims = self.rng.choice((dims[::-1], [size for size in dims if size != 1]))
        return ops.reshape(x, dims=tuple(dims))

    def slice(self, x):
        sizes = [self.part(size) for size in x.shape]
        starts = tuple(self.rng.randint(0, whole - size) for whole, size in zip(x.shape, sizes))
        strides = tuple(self.rng.choice((1, 1, 1, 1, 2, 3)) for _ in sizes)
        return ops.slice_(x, starts=starts, limits=tuple(map(sum, zip(starts, sizes))), strides=strides)

    def stencil(self, x):
        """Neighbours, which an update in place would overwrite too soon."""
        if x.ndim and x.shape[axis := self.rng.randrange(x.ndim)] > 1:
            head, tail = lax.slice_in_dim(x, 0, 1, axis=axis), lax.slice_in_dim(x, 1, None, axis=axis)
            return self.rng.choice(BINARY[KIND[x.dtype]])(x, ops.concatenate(tail, head, dimension=axis))

    def shifted_rows(self, x):
        """A roll or a pad of something smaller, which is then broadcast."""
        if x.ndim and x.shape[axis := self.rng.randrange(x.ndim)] > 1:
            row, by = self.like((x.shape[axis],), x.dtype), self.rng.randrange(1, x.shape[axis])
            rolled = ops.concatenate(row[by:], row[:by], dimension=0)
            padded = ops.pad(row, full(1, x.dtype), low=(by,), high=(-by,), interior=(0,))
            spread = ops.broadcast(self.rng.choice((rolled, padded)), dims=x.shape, dimensions=(axis,))
            return self.rng.choice(BINARY[KIND[x.dtype]])(x, spread)

    def reverse(self, x):
        return ops.reverse(x, dimensions=self.axes(x.ndim))

    def pad(self, x):
        low, high = (tuple(max(self.rng.choice((0, 0, 1, 2, -1)), -(n // 2)) for n in x.shape) for _ in range(2))
        interior = tuple(int(self.rng.random() < 0.15) for _ in x.shape)
        return ops.pad(x, self.like((), x.dtype), low=low, high=high, interior=interior)

    def concatenate(self, x):
        if x.ndim:
            axis, parts = self.rng.randrange(x.ndim), [x]
            for _ in range(self.rng.randint(0, 3)):
                size = self.rng.choice((x.shape[axis], 1, min(self.rng.choice(self.sizes), x.shape[axis])))
                parts.append(self.like((*x.shape[:axis], size, *x.shape[axis + 1 :]), x.dtype))
            return ops.concatenate(*self.rng.sample(parts, len(parts)), dimension=axis)

    def pin(self, x):
        return lax.with_layout(x, self.order(x.ndim))

    def barrier(self, x):
        return ops.copy(x) if self.rng.random() < 0.5 else unpack(ops.opt_barrier((x, self.pick())))

    def dynamic_slice(self, x):
        starts = [self.indices((), size) for size in x.shape]
        return ops.dynamic_slice(x, *starts, dynamic_slice_sizes=tuple(map(self.part, x.shape)))

    def update(self, x):
        old = self.dynamic_slice(x)
        new = self.rng.choice((old, self.like(old.shape, x.dtype), self.binary(old)))
        return ops.dynamic_update_slice(x, new, *(self.indices((), size) for size in x.shape))

    def _windows(self, x):
        """Indices on one axis, the dims of the windows that they pick, and gather's lists of axes."""
        axis, rng = self.rng.randrange(x.ndim), self.rng
        sizes = [
            1 if at == axis else size if rng.random() < 0.8 else self.part(size) for at, size in enumerate(x.shape)
        ]
        count = min(rng.choice((*self.sizes, x.shape[axis])), self.limit // max(math.prod(sizes), 1))
        dims, at = sizes[:axis] + sizes[axis + 1 :], rng.choice((0, axis))
        dims.insert(at, count)
        window = tuple(other for other in range(x.ndim) if other != at)
        return self.indices((count,), x.shape[axis]), tuple(sizes), tuple(dims), window, (axis,)

    def gather(self, x):
        if x.ndim and x.size:
            indices, sizes, _, window, axes = self._windows(x)
            named = {"offset_dims": window, "collapsed_slice_dims": axes, "start_index_map": axes}
            return ops.gather(x, indices, **named, index_vector_dim=1, slice_sizes=sizes)

    def scatter(self, x):
        if x.ndim and x.size:
            indices, _, dims, window, axes = self._windows(x)
            body = region(self.rng.choice([lambda old, new: new, *BINARY[KIND[x.dtype]][:7]]), x.dtype, x.dtype)
            named = {"update_window_dims": window, "inserted_window_dims": axes, "scatter_dims_to_operand_dims": axes}
            return ops.scatter(x, indices, self.like(dims, x.dtype), to_apply=body, **named, index_vector_dim=1)

    def guarded_update(self, x):
        """A choice between an array and its update, as a batched branch makes. It varies along any axes."""
        axes = self.axes(x.ndim)[self.rng.randrange(2) :]
        test = ops.broadcast(self.like([x.shape[axis] for axis in axes], PRED), dims=x.shape, dimensions=axes)
        sides = [self.rng.choice((self.update, self.scatter, self.scatter))(x), self.rng.choice((x, x, self.update(x)))]
        return None if sides[0] is None else ops.select(test, *self.rng.sample(sides, 2))

    def top_k(self, x):
        if x.ndim and x.size and KIND[x.dtype] != "c":
            return lax.top_k(without_nans(x), self.rng.choice((1, min(3, x.shape[-1]), self.part(x.shape[-1]))))

    def sort(self, x):
        if x.ndim and KIND[x.dtype] != "c":
            xs = [without_nans(x), *[self.like(x.shape, S32)][: self.rng.randrange(2)]]
            direction = self.rng.choice(("LT", "GT"))
            types = [y.dtype for y in xs for _ in range(2)]
            less = region(lambda a, b, *_: ops.compare(a, b, direction=direction), *types)
            return unpack(ops.sort(*xs, dimension=self.rng.randrange(x.ndim), is_stable=True, to_apply=less))

    # Reductions.

    def _reduction(self, x):
        """An operand, an initial value and a body."""
        kind = KIND[x.dtype]
        choices = {"b": LOGIC, "f": [ops.add, *EXTREMA], "c": [ops.add]}.get(kind, [ops.multiply, *EXTREMA, *LOGIC])
        op = self.rng.choice(choices if kind == "b" else [ops.add, *choices])
        init = full(self.rng.choice((0, 0, 1, -3)), x.dtype) if self.rng.random() < 0.85 else self.like((), x.dtype)
        if op is ops.add:
            x, init = summable(x), summable(init) if not isinstance(init, np.ndarray) else init
        return x, init, region(op, x.dtype, x.dtype)

    def reduce(self, x, axes=None):
        x, init, body = self._reduction(x)
        return ops.reduce(x, init, dimensions=self.axes(x.ndim) if axes is None else axes, to_apply=body)

    def reduce_twice(self, x):
        axes = self.axes(x.ndim)
        return self.reduce(x, axes), self.reduce(x, self.rng.choice((axes, None)))

    def normalize(self, x):
        """A chain such as softmax or layer norm."""
        axes = self.rng.choice((self.axes(x.ndim), tuple(range(x.ndim))[-1:]))
        for _ in range(self.rng.randint(1, 2)):
            kept = tuple(axis for axis in range(x.ndim) if axis not in axes)
            row = ops.broadcast(self.reduce(x, axes), dims=x.shape, dimensions=kept)
            x = self.rng.choice(BINARY[KIND[x.dtype]])(x, row)
        return x

    def argmax(self, x):
        """At times with the extremum that its reduce gives too."""
        if x.ndim and x.size and KIND[x.dtype] in "iuf":
            index = self.rng.choice((lax.argmax, lax.argmin))(x, self.rng.randrange(x.ndim), S32)
            (reduce, *_) = index._instruction.operands or [None]
            has_both = reduce is not None and reduce.op is ops.reduce and self.rng.random() < 0.4
            return unpack(index._trace.wrap(reduce)) if has_both else index

    def window(self, x):
        if not x.ndim or not x.size:
            return None
        (x, init, body), rng, moving = self._reduction(x), self.rng, self.axes(x.ndim)[-2:]

        def draw(still, *choices):
            return tuple(rng.choice(choices) if axis in moving else still for axis in range(x.ndim))

        sizes, strides, low, high = draw(1, 1, 2, 3), draw(1, 1, 1, 2, 3), draw(0, 0, 0, 1), draw(0, 0, 1, 2)
        dilations = {"lhs_dilate": draw(1, *[1] * 9, 2), "rhs_dilate": draw(1, 1, 1, 1, 2)}
        if rng.random() < 0.25:  # cumulative
            sizes = tuple(size if axis == moving[-1] else 1 for axis, size in enumerate(x.shape))
            low, high, strides = tuple(size - 1 for size in sizes), draw(0, 0), draw(1, 1)
            dilations = dict.fromkeys(dilations, strides)
        window = {"window_size": sizes, "window_stride": strides, "pad_low": low, "pad_high": high, **dilations}
        return ops.reduce_window(x, init, to_apply=body, **window)

    def dot(self, x):
        rng, axes = self.rng, self.order(x.ndim)
        contracted = axes[: rng.choice((0, 1, 1, 1, 1, 2))]
        batch = axes[len(contracted) :][: rng.choice((0, 0, 1))]
        dims = [*(x.shape[axis] for axis in batch + contracted), *rng.choices(self.sizes, k=rng.choice((0, 1, 1)))]
        if KIND[x.dtype] == "b" or math.prod(dims) > self.limit or (not contracted and x.size > self.limit // 8):
            return None
        places = self.order(len(dims))
        other = self.like([dims[places.index(at)] for at in range(len(dims))], x.dtype)
        dtype = F32 if KIND[x.dtype] == "f" and rng.random() < 0.3 else x.dtype
        product = ops.dot(
            summable(x),
            summable(other),
            dtype=dtype,
            lhs_batch_dims=batch,
            lhs_contracting_dims=contracted,
            rhs_batch_dims=places[: len(batch)],
            rhs_contracting_dims=places[len(batch) : len(batch + contracted)],
        )
        return ops.add(product, full(0, dtype, product.shape))  # the sign of a zero sum is free

    def fft(self, x):
        """Of up to four points, whose roots of unity are whole numbers."""
        short = [axis for axis, size in enumerate(x.shape) if size in (1, 2, 4)]
        if short and x.size:
            axis = self.rng.choice(short)
            x = ops.transpose(x, dimensions=(*(other for other in range(x.ndim) if other != axis), axis))
            kind = self.rng.choice(("FFT", "IFFT", "RFFT"))
            x = summable(without_nans(converted(x, F32 if kind == "RFFT" else C64)))
            spectrum = ops.fft(x, fft_type=kind, fft_length=x.shape[-1:])
            return ops.add(spectrum, full(0, C64, spectrum.shape))

    # Control flow.

    def inside(self, values, models):
        """Grow a body from `values`, and give results shaped as `models`: some of them swapped or untouched."""
        outer, rng = self.pool, self.rng
        self.pool, self.depth = [*rng.sample(outer, min(len(outer), 2)), *values], self.depth + 1
        self.grow(rng.randint(0, 4))
        results = []
        for model in models:
            alike = [x for x in self.pool if (x.shape, x.dtype) == (model.shape, model.dtype)]
            result = rng.choice(alike[-3:]) if alike else self.like(model.shape, model.dtype)
            results.append(rng.choice((self.binary, self.update, self.reverse, *[lambda x: x] * 3))(result))
        self.pool, self.depth = outer, self.depth - 1
        return results

    def state(self, x):
        others = (self.like(x.shape, x.dtype) if self.rng.random() < 0.6 else self.pick() for _ in range(3))
        return [x, *(next(others) for _ in range(self.rng.randint(0, 3)))]

    def loop(self, x):
        if self.depth >= 3:
            return None
        state, trips = self.state(x), np.int32(self.rng.choice((0, 1, 2, 3, 3)))
        if self.rng.random() < 0.5:
            trips = ops.and_(self.like((), S32), np.int32(3))
        return control_flow.while_loop(
            lambda count, *_: ops.compare(count, trips, direction="LT"),
            lambda count, *xs: [ops.add(count, np.int32(1)), *self.inside([count, *xs], state)],
            [np.int32(0), *state],
        )[1:]

    def scan(self, x):
        if self.depth >= 2 or not x.ndim or not 0 < x.shape[0] <= 9:
            return None
        carry = self.state(self.like(x.shape[1:], x.dtype))

        def step(state, row):
            *state, y = self.inside([*state, row], [*carry, row])
            return state, y

        state, ys = lax.scan(step, carry, x, reverse=self.rng.random() < 0.3)
        return [*state, ys]

    def branch(self, x):
        if self.depth >= 3:
            return None
        state, count = self.state(x), self.rng.randint(1, 3)
        return control_flow.switch(self.indices((), count), [lambda *xs: self.inside(xs, state)] * count, state)


STEPS = {
    "unary": 5,
    "binary": 14,
    "select": 3,
    "clamp": 1,
    "convert": 3,
    "bitcast": 0.5,
    "broadcast": 2,
    "transpose": 4,
    "reshape": 3,
    "slice": 3,
    "stencil": 1,
    "shifted_rows": 1,
    "reverse": 1.5,
    "pad": 1.5,
    "concatenate": 2,
    "pin": 1.5,
    "barrier": 0.5,
    "dynamic_slice": 1.5,
    "update": 2,
    "gather": 1.5,
    "scatter": 1.5,
    "guarded_update": 1.5,
    "top_k": 0.5,
    "sort": 0.5,
    "reduce": 3,
    "reduce_twice": 1,
    "normalize": 2,
    "argmax": 0.5,
    "window": 1.5,
    "dot": 2,
    "fft": 0.5,
    "loop": 1.5,
    "scan": 1,
    "branch": 1,
}
