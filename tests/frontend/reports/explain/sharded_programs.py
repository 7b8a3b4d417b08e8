"""Sharded JAX programs on 8 host devices. It prints, as JSON, each one's texts and what XLA says of it.

The count of devices is fixed when JAX starts, so tests run this file as a process of its own.
"""

import json
import os

os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=8"

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

MESH = Mesh(np.array(jax.devices()).reshape(2, 4), ("data", "model"))
ALL = ("data", "model")


def array(dims, *axes, dtype=np.float32):
    return jax.ShapeDtypeStruct(dims, dtype, sharding=NamedSharding(MESH, P(*axes)))


def mlp_step(weights, x):
    def loss(weights):
        y = x
        for up, down in weights:
            y = jnp.tanh(y @ up) @ down
        return (y * y).mean()

    return jax.tree.map(lambda w, g: w - 0.1 * g, weights, jax.grad(loss)(weights))


def mlp(up, down, batch):
    return mlp_step, [(array((512, 2048), *up), array((2048, 512), *down))] * 2, array((8192, 512), *batch)


def attention(x, qkv, out):
    q, k, v = ((x @ w).reshape(*x.shape[:2], 8, 64) for w in qkv)
    weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape) @ out


def scanned_step(weights, x):
    def loss(weights):
        return jax.lax.scan(lambda y, w: (jnp.tanh(y @ w), None), x, weights)[0].sum()

    return weights - 0.1 * jax.grad(loss)(weights)


def embedding_step(table, tokens):
    def loss(table):
        return jax.nn.logsumexp(table[tokens] @ table.T, axis=-1).mean()

    return table - jax.grad(loss)(table)


def convolutions(x, kernel):
    for _ in range(2):
        x = jax.nn.relu(jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC")))
    return x


def constrained(x, w):
    return jnp.tanh(jax.lax.with_sharding_constraint(x @ w, NamedSharding(MESH, P(ALL)))) @ w.T


def by_hand(x, w):
    def local(x, w):
        return jax.lax.psum(x @ w, "model")

    return jnp.tanh(jax.shard_map(local, mesh=MESH, in_specs=(P(*ALL), P("model")), out_specs=P("data"))(x, w))


PROGRAMS = {
    "data parallel": mlp((), (), (ALL,)),
    "fully sharded": mlp((ALL,), (ALL,), (ALL,)),
    "tensor parallel": mlp((None, "model"), ("model",), ("data",)),
    "attention": (
        attention,
        array((8, 1024, 512), "data"),
        [array((512, 512), None, "model")] * 3,
        array((512, 512), "model"),
    ),
    "scan": (scanned_step, array((6, 512, 512), None, ALL), array((8192, 512), ALL)),
    "embedding": (embedding_step, array((8192, 256), "model"), array((16, 256), "data", dtype=np.int32)),
    "convolutions": (convolutions, array((32, 64, 64, 32), ALL), array((3, 3, 32, 32))),
    "constraint": (constrained, array((8192, 256)), array((256, 4096))),
    "shard_map": (by_hand, array((4096, 1024), *ALL), array((1024, 2048), "model")),
}


def described(function, *args):
    lowered = jax.jit(function).lower(*args)
    compiled = lowered.compile()
    memory = compiled.memory_analysis()
    return {
        "stablehlo": lowered.as_text(),
        "hlo": lowered.as_text("hlo"),
        "compiled": compiled.as_text(),
        "peak": memory.temp_size_in_bytes + memory.output_size_in_bytes,
        "arguments": memory.argument_size_in_bytes,
    }


if __name__ == "__main__":
    print(json.dumps({name: described(*program) for name, program in PROGRAMS.items()}))
