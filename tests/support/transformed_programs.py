"""Random JAX functions under `grad`, `vmap`, `scan` and the like, for the graphs that only those make.

They are exact, as those of `programs` are. All values are small whole numbers: round each step that multiplies or sums,
`tame` cuts them back, and their cotangents too.
"""

import math
import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from program_steps import TINY_SIZES, random_dims
from programs import Program

import minormajor as mm

_SPARE = 61  # elements of the argument that other operands are made of
_DEEPEST = 3  # transformations


def transformed_program(seed, large=False):
    rng = random.Random(seed)
    limit = 420_000 if large else 4000
    dims = random_dims(rng, TINY_SIZES, large) or [5]
    numbers = np.random.default_rng(seed)
    dims = dims if math.prod(dims) <= limit else dims[:2]
    arguments = [numbers.integers(-4, 5, shape).astype(np.float32) for shape in (dims, _SPARE)]

    def function(x, spare):
        body = _Body(seed, [x], spare, limit)
        body.rng.choice(body.transformations)(x)
        body.grow(body.rng.randint(0, 2))
        return [y + 0.0 for y in body.pool[1:][-3:] or [x]]  # the sign of a zero sum is free

    module = mm.from_jax(function, *arguments)
    count = len(module.result_shape.leaves())
    return Program(module, arguments, [None] * 2, [None] * count, (0,), [0] * count)


@jax.custom_vjp
def tame(x):
    return jnp.floor(jnp.clip(x, -4, 4)) + 0.0


tame.defvjp(lambda x: (tame(x), None), lambda _, cotangent: (tame(cotangent),))


def growing(step):
    return lambda self, x: tame(step(self, tame(x)))


class _Body:
    """One function's steps. JAX may trace it many times, so all its choices follow from its seed and its shapes."""

    def __init__(self, seed, pool, spare, limit, depth=0, is_differentiated=False):
        self.rng = random.Random(seed)
        self.pool = list(pool)
        self.spare = spare
        self.limit = limit
        self.depth = depth
        self.is_differentiated = is_differentiated
        self.transformations = [self.keeping(getattr(self, name)) for name in TRANSFORMATIONS]

    def keeping(self, step):
        def kept(x):
            if (y := step(x)).size <= self.limit and 0 < y.ndim <= 4 and y.size:
                self.pool.append(y)

        return kept

    def grow(self, count):
        for _ in range(count):
            x = self.rng.choice(self.pool[-1:] * 3 + self.pool)
            if self.depth < _DEEPEST and self.rng.random() < 0.25:
                self.rng.choice(self.transformations)(x)
            else:
                self.keeping(getattr(self, self.rng.choice(STEPS)))(x)
        return self.pool[-1]

    def function(self, copies=1, differentiated=False, fitted=True):
        """A random function that is run for so many copies at once. If it is `fitted`, it keeps its first's shape."""
        seed = self.rng.getrandbits(32)
        count = self.rng.randint(1, 3)
        settings = self.spare, self.limit // copies, self.depth + 1, self.is_differentiated or differentiated

        def function(x, *others):
            y = _Body(seed, [*others, x], *settings).grow(count)
            return jnp.resize(y, x.shape) if fitted else y

        return function

    def like(self, dims):
        dims = tuple(dims)
        alike = [x for x in self.pool if x.shape == dims]
        if alike and self.rng.random() < 0.6:
            return self.rng.choice(alike)
        source = self.rng.choice([*self.pool, jnp.roll(self.spare, self.rng.randrange(_SPARE))])
        return jnp.resize(tame(source), dims)

    def indices(self, dims, size):
        """They depend on the data, so `vmap` batches them. Some repeat, and some are out of range."""
        steps = jnp.arange(math.prod(dims)).reshape(dims) * self.rng.choice((0, 1, 3))
        return (self.like(dims).astype(jnp.int32) * 3 + steps) % (size + 2) - 1

    def axis(self, x):
        return self.rng.randrange(x.ndim)

    def test(self, dims=()):
        return self.like(dims) > 0

    # Steps.

    def add(self, x):
        return self.rng.choice((jnp.add, jnp.subtract))(x, self.like(x.shape))

    def where(self, x):
        return jnp.where(self.test([self.rng.choice((size, 1)) for size in x.shape]), x, self.like(x.shape))

    def relu(self, x):
        return jax.nn.relu(x)

    @growing
    def multiply(self, x):
        other = tame(self.like([self.rng.choice((size, 1)) for size in x.shape]))
        return x * self.rng.choice((other, jnp.roll(other, 1, self.axis(x))))

    def transpose(self, x):
        return jnp.transpose(x, self.rng.sample(range(x.ndim), x.ndim))

    def reshape(self, x):
        factor = self.rng.choice([n for n in range(1, 20) if x.size % n == 0])
        return x.reshape(self.rng.choice(((factor, -1), (-1, factor), (-1,), x.shape[::-1])))

    def slice(self, x):
        starts = (self.rng.randint(0, size // 2) for size in x.shape)
        return x[tuple(slice(start, None, self.rng.choice((1, 1, 2, 3, -1))) for start in starts)]

    def roll(self, x):
        return jnp.roll(x, self.rng.choice((1, -1, self.rng.randint(2, 40))), self.axis(x))

    def pad(self, x):
        if self.rng.random() < 0.5:
            amounts = [[self.rng.choice(choices) for choices in ((0, 1, 3), (0, -1), (0, 0, 1))] for _ in x.shape]
            return lax.pad(x, self.like(()), list(map(tuple, amounts)))
        widths = [(self.rng.randint(0, 2), self.rng.randint(0, 1)) for _ in x.shape]
        return jnp.pad(x, widths, self.rng.choice(("constant", "edge", "wrap", "reflect")))

    def concatenate(self, x):
        return self.rng.choice((jnp.concatenate, jnp.stack))([x, self.like(x.shape)], self.axis(x))

    def triangle(self, x):
        return self.rng.choice((jnp.tril, jnp.diagonal))(x, self.rng.randint(-1, 1)) if x.ndim > 1 else x[::-1]

    @growing
    def reduce(self, x):
        total = self.rng.choice((jnp.sum, jnp.sum, jnp.max))(x, self.axis(x), keepdims=True)
        return total if self.rng.random() < 0.5 else x - tame(total)

    @growing
    def cumsum(self, x):
        return lax.cumsum(x, self.axis(x), reverse=self.rng.random() < 0.3)

    @growing
    def take(self, x):
        axis = self.axis(x)
        if self.rng.random() < 0.5:
            return jnp.take_along_axis(x, self.indices(x.shape, x.shape[axis]), axis, mode="fill", fill_value=1)
        indices = self.indices((self.rng.randint(1, min(x.shape[axis], 9)),), x.shape[axis])
        return jnp.take(x, indices, axis, mode=self.rng.choice(("clip", "wrap", "fill")), fill_value=0)

    def update(self, x):
        count = self.rng.choice(((), (2,), (self.rng.randint(1, x.shape[0]),)))
        index = [self.indices(count, size) for size in x.shape[: self.rng.randint(1, 2)]]
        if x.ndim > 1 and self.rng.random() < 0.3:
            index = [slice(None), self.indices((), x.shape[1])]
        places = x.at[tuple(index)]
        update = tame(self.like(jax.eval_shape(places.get).shape))
        return self.rng.choice((places.set, places.add, places.add))(update)

    def guarded_update(self, x):
        return jnp.where(self.test([self.rng.choice((size, 1)) for size in x.shape]), self.update(x), x)

    def window(self, x):
        sizes = [self.rng.choice((size, 1, (size + 1) // 2)) for size in x.shape]
        part = lax.dynamic_slice(x, [self.indices((), size) for size in x.shape], sizes)
        starts = [self.indices((), size) for size in x.shape]
        return part if self.rng.random() < 0.3 else lax.dynamic_update_slice(x, -part, starts)

    @growing
    def order(self, x):
        choice = self.rng.randrange(3)
        if choice == 0:
            return jnp.sort(x, self.axis(x))
        if choice == 1:
            return lax.top_k(x, min(x.shape[-1], 3))[0]
        return jnp.argmax(x, self.axis(x), keepdims=True) % 3 - x

    @growing
    def dot(self, x):
        axis = self.axis(x)
        columns = max(min(self.rng.choice((1, 3, 8, 20)), self.limit // max(x.shape[axis], x.size // x.shape[axis])), 1)
        return jnp.tensordot(x, tame(self.like((x.shape[axis], columns))), (axis, 0))

    def as_images(self, x):
        return x.reshape((1,) * (3 - x.ndim) + x.shape)

    @growing
    def convolve(self, x):
        x = self.as_images(x)
        space = x.ndim - 2
        features = x.shape[-1]
        groups = features if features > 64 else self.rng.choice((1, features))
        sizes, strides, spacing, dilation = ([self.rng.choice((1, 1, 2)) for _ in range(space)] for _ in range(4))
        weights = tame(self.like((*sizes, features // groups, groups if groups > 1 else self.rng.choice((1, 4)))))
        names = [("NWC", "WIO", "NWC"), ("NHWC", "HWIO", "NHWC")][space - 1]
        return lax.conv_general_dilated(x, weights, strides, [(1, 1)] * space, spacing, dilation, names, groups)

    @growing
    def pooling(self, x):
        sizes, strides = ([self.rng.choice((1, 1, 2, 3)) for _ in x.shape] for _ in range(2))
        return lax.reduce_window(x, *self.rng.choice(((-np.inf, lax.max), (0.0, lax.add))), sizes, strides, "SAME")

    # Transformations.

    def grad(self, x):
        function = self.function(differentiated=True, fitted=False)
        other = self.rng.choice(self.pool)
        y, pull_back = jax.vjp(function, x, other)
        for_x, for_other = pull_back(tame(self.like(y.shape)))
        self.pool.append(tame(for_other))
        return tame(for_x)

    def vmap(self, x):
        x = x if x.ndim > 1 else x[:, None]
        axis = self.axis(x)
        shared = self.like((self.rng.choice(TINY_SIZES),))
        function = self.function(copies=x.shape[axis], fitted=False)
        return jax.vmap(lambda row: function(row, tame(shared)), axis, self.rng.choice((0, -1)))(x)

    def scan(self, x):
        """It carries an array, and reads rows of a table, whose gradient is then a sum of sparse terms."""
        function = self.function()
        table = self.rng.choice(self.pool)
        picks = self.indices((self.rng.randint(1, 4),), table.shape[0])

        def step(carry, scanned):
            pick, row = scanned
            y = function(carry, jnp.atleast_1d(table[pick]), row)
            return tame(y) if self.is_differentiated else y, y[0]

        scanned = picks, self.like((len(picks), 3))
        last, rows = lax.scan(step, x, scanned, reverse=self.rng.random() < 0.3, unroll=self.rng.choice((1, 1, 2)))
        self.pool.append(tame(rows))
        return tame(last)

    def cond(self, x):
        branches = self.rng.sample([self.function(), self.function(), lambda x: x], self.rng.randint(2, 3))
        return lax.switch(self.indices((), len(branches)), branches, x)

    def while_loop(self, x):
        function = self.function()
        trips = 2 if self.is_differentiated else self.indices((), 2)
        return tame(lax.fori_loop(0, trips, lambda _, y: function(y), x))

    def checkpoint(self, x):
        return jax.checkpoint(self.function(fitted=False))(x)


STEPS = ["add", "add", "where", "relu", "multiply", "multiply", "reduce", "cumsum", "order", "dot", "convolve"]
STEPS += ["transpose", "reshape", "slice", "roll", "pad", "concatenate", "triangle", "pooling"]
STEPS += ["take", "update", "guarded_update", "window"]
TRANSFORMATIONS = ["grad", "grad", "grad", "vmap", "vmap", "vmap", "scan", "scan", "cond", "while_loop", "checkpoint"]
