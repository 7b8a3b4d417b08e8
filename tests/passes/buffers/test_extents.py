"""At sizes that vary, no op makes the ones before it run at capacity. Their values are tested in `sizes`."""

import numpy as np
import pytest

import minormajor as mm
from minormajor import lax
from minormajor import numpy as mnp
from minormajor.frontend.jit.backends import NATIVE
from minormajor.ir import ops
from minormajor.ir.module import program_of
from minormajor.passes.sizes import pad_to_capacity, with_symbolic_sizes

WEIGHTS = np.linspace(-1, 1, 64 * 64, dtype=np.float32).reshape(64, 64)
KERNEL = np.linspace(-1, 1, 3 * 64 * 8, dtype=np.float32).reshape(3, 64, 8)


def picks(x):
    return x[:, 0].astype(np.int32)


def strided(x):
    return lax.conv_general_dilated(x[None], KERNEL, (2,), "SAME", None, None, ("NWC", "WIO", "NWC"))


READERS = {
    "first": lambda x: x[0],
    "last": lambda x: x[-1],
    "argmax": lambda x: x.argmax(0),
    "cumsum": lambda x: x.cumsum(0),
    "backward cumsum": lambda x: lax.cumsum(x, 0, reverse=True),
    "sort": lambda x: mnp.sort(x, 0),
    "argsort of rows": lambda x: mnp.argsort(x, 1),
    "top k": lambda x: lax.top_k(x.T, 3),
    "gather": lambda x: x[picks(x)],
    "scatter": lambda x: mnp.zeros((5, 64), np.float32).at[picks(x)].add(x),
    "reverse": lambda x: x[::-1],
    "concatenate": lambda x: mnp.concatenate([x, x + 1]),
    "ravel": lambda x: x.T.ravel(),
    "pooling": lambda x: lax.reduce_window(x, -np.inf, lax.max, (3, 1), (2, 1), "SAME"),
    "convolution": strided,
    "scan": lambda x: lax.scan(lambda total, row: (total * row, total), x[0], x),
}
STOPS_ITSELF = {ops.convolution, ops.reduce_window, ops.scatter, ops.sort, ops.topk}


@pytest.mark.parametrize("name", READERS)
def test_a_product_stops_whatever_reads_it(name):
    module = mm.trace(lambda x: READERS[name](x @ WEIGHTS), mm.Shape.parse("f32[<=200,64]"))
    padded = pad_to_capacity(with_symbolic_sizes(program_of(module), [(150, 64)]), {})
    steps = list(NATIVE.plan(padded.program, None).entry.all_steps())
    members = [(x, step) for step in steps if not step.blocks for x in step.fusion.members]
    ((product, step),) = ((x, step) for x, step in members if x.op is ops.dot)
    assert any(step.extents.get(product, ()))
    assert all(any(step.extents.get(x, ())) for x, step in members if x.op in STOPS_ITSELF)
