"""A text encoder that is compiled once and called with many lengths, from Python and from C.

python examples/text_encoder.py [FOLDER]    # leaves the library, its header and the program there (default: build)

Its weights are random, so texts come out alike only as far as they share their letters.
"""

import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import minormajor as mm

LONGEST = 512  # bytes
WIDTH = 128
HEADS = 4
LAYERS = 2
TEXTS = ["the cat sat on the mat", "a cat sat on a mat", "QUARTERLY REVENUE: $1,250,000 (+7.5%)", "cat", "z" * LONGEST]


def random_weights():
    rng = np.random.default_rng(0)

    def matrix(rows, columns):
        return rng.standard_normal((rows, columns), np.float32) * rows**-0.5

    sizes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
    layers = [{name: matrix(m * WIDTH, n * WIDTH) for name, (m, n) in sizes.items()} for _ in range(LAYERS)]
    return {"bytes": 16 * matrix(256, WIDTH), "places": matrix(LONGEST, WIDTH), "layers": layers}


def encode(weights, text):
    """A vector of length 1 for the bytes of a text. Nothing here knows of padding or masks."""
    (n,) = text.shape
    x = jnp.take(weights["bytes"], text, axis=0) + jnp.take(weights["places"], jnp.arange(n), axis=0)
    for layer in weights["layers"]:
        q, k, v = (y.reshape(n, HEADS, -1) for y in jnp.split(jax.nn.standardize(x) @ layer["qkv"], 3, axis=1))
        attention = jax.nn.softmax(jnp.einsum("qhd,khd->hqk", q, k) * (WIDTH // HEADS) ** -0.5)
        x += jnp.einsum("hqk,khd->qhd", attention, v).reshape(n, WIDTH) @ layer["out"]
        x += jax.nn.gelu(jax.nn.standardize(x) @ layer["up"]) @ layer["down"]
    mean = x.mean(0)
    return mean / jnp.linalg.norm(mean)


if __name__ == "__main__":
    folder = Path(sys.argv[1] if sys.argv[1:] else "build").absolute()
    weights = random_weights()
    module = mm.from_jax(lambda text: encode(weights, text), mm.Shape.parse(f"u8[<={LONGEST}]"))

    encoder = mm.compile(module)
    vectors = [encoder(np.frombuffer(text.encode(), np.uint8)) for text in TEXTS]
    print("From Python, each text's likeness to the first:")
    for text, vector in zip(TEXTS, vectors):
        print(f"{vector @ vectors[0]:6.3f} {len(text):4} bytes  {text[:40]}", flush=True)

    mm.export(module, to=folder / "libencode.a")
    source = Path(__file__).with_suffix(".c")
    program = folder / "likeness"
    subprocess.run(
        ["cc", source, "-I", folder, "-L", folder, "-lencode", "-lm", "-lpthread", "-o", program], check=True
    )
    print("From C:", flush=True)
    sys.exit(subprocess.run([program, *TEXTS], check=False).returncode)
