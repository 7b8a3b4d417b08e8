"""What it costs to compile once for many lengths.

python benchmarks/varying_sizes.py [-k NAME] [--verbose]    # each kind of program, beside code for one length
python benchmarks/varying_sizes.py --peers                  # the text encoder, beside jax.jit and torch.compile

"Compilations" is the time to trace a program with a bound and to call it with 200 lengths, less that of calling it with
them again, over the median time to trace and compile it for one length. "Worst call" is the largest ratio of a call to
one of code for that length alone, over lengths that include those just past each capacity.
"""

import argparse
import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import minormajor as mm

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import text_encoder

MOST_COMPILATIONS = 20
WORST_CALL = 1.5
LENGTHS = 200
SECONDS = 0.03  # of timed calls, for each length and side
ROUNDS = 10
RNG = np.random.default_rng(0)
WEIGHTS = text_encoder.random_weights()


def normal(*dims):
    return RNG.standard_normal(dims, np.float32) * dims[0] ** -0.5


UP, DOWN, SQUARE, TABLE, KERNEL = (
    normal(256, 1024),
    normal(1024, 256),
    normal(64, 64),
    normal(1000, 64),
    normal(5, 64, 64),
)


def attention(q, k, v):
    scores = jnp.where(jnp.tri(q.shape[1], dtype=bool), q @ k.mT / 8, -jnp.inf)
    return jax.nn.softmax(scores) @ v


def attend_once(q, k, v):
    return jnp.einsum("hn,hnd->hd", jax.nn.softmax(jnp.einsum("hd,hnd->hn", q, k) / 8), v)


def recurrence(xs):
    return lax.scan(lambda h, x: (jnp.tanh(h @ SQUARE + x),) * 2, jnp.zeros(64), xs)[1]


def diffuse(x):
    return lax.fori_loop(0, 20, lambda _, x: x + 0.1 * (jnp.roll(x, 1, 0) + jnp.roll(x, -1, 0) - 2 * x), x)


def convolve(x):
    return jax.nn.relu(lax.conv_general_dilated(x, KERNEL, (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC")))


# Each has its bound, and its arguments' shapes, in which n stands for the length.
PROGRAMS = {
    "elementwise": (lambda x, y: jnp.tanh(x) * y + 1, 2048, "f32[n,256]", "f32[n,256]"),
    "elementwise, minor axis": (lambda x, y: x * y + 1, 2048, "f32[64,n]", "f32[64,n]"),
    "two products": (lambda x: jax.nn.relu(x @ UP) @ DOWN, 512, "f32[n,256]"),
    "one product": (lambda x: x @ SQUARE, 2048, "f32[n,64]"),
    "contracted length": (lambda x, y: x.T @ y, 2048, "f32[n,64]", "f32[n,64]"),
    "attention": (lambda q, k, v: jax.nn.softmax(q @ k.mT / 8) @ v, 2048, *["f32[4,n,64]"] * 3),
    "causal attention": (attention, 1024, *["f32[4,n,64]"] * 3),
    "attention, one query": (attend_once, 2048, "f32[8,64]", *["f32[8,n,64]"] * 2),
    "convolution": (convolve, 512, "f32[4,n,64]"),
    "row reductions": (jax.nn.softmax, 2048, "f32[n,256]"),
    "column reductions": (lambda x: (x - x.mean(0)) / x.std(0), 2048, "f32[n,256]"),
    "sum and argmax": (lambda x: (x.sum(), x.argmax()), 1 << 17, "f32[n]"),
    "cumulative sum": (lambda x: jnp.cumsum(x, 0), 2048, "f32[n,64]"),
    "sort": (jnp.sort, 1 << 13, "f32[n]"),
    "argsort of rows": (jnp.argsort, 512, "f32[16,n]"),
    "gather": (lambda ids: jnp.take(TABLE, ids, axis=0), 2048, "s32[n]"),
    "scatter": (lambda ids, x: jax.ops.segment_sum(x, ids, 100), 2048, "s32[n]", "f32[n,64]"),
    "transpose and join": (lambda x, y: jnp.concatenate([x, y[::-1]]).T, 2048, "f32[n,64]", "f32[n,64]"),
    "scan": (recurrence, 512, "f32[n,64]"),
    "batched loop": (lambda x: lax.fori_loop(0, 50, lambda _, y: jnp.sin(y) + x, x), 1 << 14, "f32[n]"),
    "stencil loop": (diffuse, 2048, "f32[n,64]"),
    "text encoder": (functools.partial(text_encoder.encode, WEIGHTS), text_encoder.LONGEST, "u8[n]"),
}


def arguments_for(shapes, length):
    shapes = [mm.Shape.parse(shape.replace("n", str(length))) for shape in shapes]
    floats = (RNG.standard_normal(x.dims) if x.dtype == np.float32 else RNG.integers(0, 100, x.dims) for x in shapes)
    return [numbers.astype(x.dtype) for numbers, x in zip(floats, shapes)]


def compiled(fn, shapes, length):
    return mm.compile(mm.from_jax(fn, *(mm.Shape.parse(shape.replace("n", length)) for shape in shapes)), "native")


def seconds_of(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def steady(*calls):
    """They take turns, so that a busy moment falls on all of them."""
    count = max(int(SECONDS / ROUNDS / min(seconds_of(calls[0]) for _ in range(3))), 1)
    return np.median([[timeit.timeit(call, number=count) for call in calls] for _ in range(ROUNDS)], axis=0) / count


def many_lengths(bound):
    return [int(length) for length in RNG.permutation(np.geomspace(1, bound - LENGTHS, LENGTHS) + range(LENGTHS))]


def measure(name, is_verbose):
    fn, bound, *shapes = PROGRAMS[name]
    calls = [arguments_for(shapes, length) for length in many_lengths(bound)]
    start = time.perf_counter()
    bounded = compiled(fn, shapes, f"<={bound}")
    for arguments in calls:
        bounded(*arguments)
    compiling = time.perf_counter() - start - sum(seconds_of(functools.partial(bounded, *x)) for x in calls)

    firsts, ratios = [], {}
    for length in (7, bound // 16 + 1, bound // 8, bound // 4 + 1, bound * 5 // 8, bound):
        arguments = arguments_for(shapes, length)
        start = time.perf_counter()
        exact = compiled(fn, shapes, str(length))
        wanted = exact(*arguments)
        first = time.perf_counter() - start
        for ours, theirs in zip(jax.tree.leaves(bounded(*arguments)), jax.tree.leaves(wanted), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-3)
        ours, theirs = steady(*(functools.partial(exe, *arguments) for exe in (bounded, exact)))
        firsts.append(first - theirs)
        ratios[length] = ours / theirs
        if is_verbose:
            print(f"{length:8}: {1e6 * ours:9.1f} µs, against {1e6 * theirs:9.1f}: {ours / theirs:.2f}")
    compilations, worst = compiling / statistics.median(firsts), max(ratios, key=ratios.get)
    median = statistics.median(ratios.values())
    print(f"| {name} | {compilations:.1f} | {median:.2f} | {ratios[worst]:.2f} at {worst} |", flush=True)
    return compilations, ratios[worst]


def torch_encoder():
    import torch
    from torch.nn import functional

    weights = jax.tree.map(torch.from_numpy, WEIGHTS)
    width = (text_encoder.WIDTH,)

    @torch.compile(dynamic=True)
    def encode(text):
        x = weights["bytes"][text.long()] + weights["places"][: len(text)]
        for layer in weights["layers"]:
            qkv = (functional.layer_norm(x, width) @ layer["qkv"]).reshape(1, len(text), 3, text_encoder.HEADS, -1)
            attended = functional.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4))
            x = x + attended[0].transpose(0, 1).flatten(1) @ layer["out"]
            x = x + functional.gelu(functional.layer_norm(x, width) @ layer["up"], approximate="tanh") @ layer["down"]
        return functional.normalize(x.mean(0), dim=0)

    torch.set_grad_enabled(False)
    return lambda text: encode(torch.from_numpy(text)).numpy()


def jax_encoder():
    encode, weights = jax.jit(text_encoder.encode), jax.device_put(WEIGHTS)
    return lambda text: np.asarray(encode(weights, text))


def our_encoder():
    fn, bound, *shapes = PROGRAMS["text encoder"]
    return compiled(fn, shapes, f"<={bound}")


PEERS = {"minormajor": our_encoder, "`jax.jit`": jax_encoder, "`torch.compile(dynamic=True)`": torch_encoder}


def measure_peer(name):
    texts = [arguments_for(["u8[n]"], length)[0] for length in many_lengths(text_encoder.LONGEST)]
    if name.startswith("`torch"):
        import torch  # noqa: F401, as no import is timed
    start = time.perf_counter()
    encode = PEERS[name]()
    vectors = list(map(encode, texts))
    first = time.perf_counter() - start
    again = statistics.median(seconds_of(lambda: list(map(encode, texts))) for _ in range(5))
    np.testing.assert_allclose(vectors[0], text_encoder.encode(WEIGHTS, texts[0]), atol=1e-4)
    print(f"| {name} | {first:.1f} s | {1e3 * again / len(texts):.2f} ms |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("-k", nargs="*", default=[""], help="only programs or peers whose name holds one of these")
    parser.add_argument("--verbose", action="store_true", help="show each length")
    parser.add_argument("--peers", action="store_true")
    parser.add_argument("--peer", help=argparse.SUPPRESS)
    options = parser.parse_args()
    names = [name for name in (PEERS if options.peers else PROGRAMS) if any(part in name for part in options.k)]
    if options.peer:
        return measure_peer(options.peer)
    if options.peers:
        print(f"| | The first {LENGTHS} calls | Each later call |\n|---|---:|---:|", flush=True)
        for name in names:
            with tempfile.TemporaryDirectory() as empty:
                settings = os.environ | {"TORCHINDUCTOR_CACHE_DIR": empty}
                subprocess.run([sys.executable, __file__, "--peer", name], env=settings, check=True)
        return None
    compiled(lambda x: jnp.sort(x @ x.T), ["f32[n,64]"], "<=64")(normal(64, 64))  # loads LLVM and the shared kernels
    print("| Program | Compilations | Median call | Worst call |\n|---|---:|---:|---:|")
    compilations, worst = np.max([measure(name, options.verbose) for name in names], axis=0)
    print(f"at most {compilations:.1f} compilations, and {worst:.2f} times the call")
    return int(compilations >= MOST_COMPILATIONS or worst >= WORST_CALL)


if __name__ == "__main__":
    os.environ["MINORMAJOR_CACHE"] = "off"
    sys.exit(main())
