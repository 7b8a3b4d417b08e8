"""Data-parallel training in two processes, which stand for two hosts. Each runs our code, and XLA joins the gradients.

    minormajor python examples/data_parallel.py

Nothing here names minormajor: the switch reaches the two processes through the environment. They talk over the
loopback address alone. On a cluster, each host would run `train` with the address of the first.
"""

import socket
import subprocess
import sys

import numpy as np

PROCESSES = 2
ROWS = 256  # of each process's share of a batch
STEPS = 300


def train(address, number):
    import jax
    import jax.numpy as jnp

    jax.distributed.initialize(address, PROCESSES, number, coordinator_bind_address=address)
    use_loopback_for_collectives()
    mesh = jax.sharding.Mesh(jax.devices(), "batch")
    by_rows = jax.NamedSharding(mesh, jax.P("batch"))
    rng = np.random.default_rng(0)
    weights = [rng.normal(size=shape).astype("f4") / shape[0] ** 0.5 for shape in ((8, 64), (64, 1))]

    def loss(weights, x, y):
        return jnp.mean((jnp.tanh(x @ weights[0]) @ weights[1] - y) ** 2)

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(jax.P(), jax.P("batch"), jax.P("batch")), out_specs=jax.P())
    def step(weights, x, y):
        value, gradients = jax.value_and_grad(lambda weights: jax.lax.pmean(loss(weights, x, y), "batch"))(weights)
        return [w - 0.1 * gradient for w, gradient in zip(weights, gradients)], value

    data = np.random.default_rng(1 + number)
    losses = []
    for _ in range(STEPS):
        x = data.normal(size=(ROWS, 8)).astype("f4")
        batch = [jax.make_array_from_process_local_data(by_rows, part) for part in (x, np.sin(x[:, :1]) + x[:, 1:2])]
        weights, value = step(weights, *batch)
        losses.append(float(value))
    print(f"process {number}: the loss went from {losses[0]:.4f} to {losses[-1]:.4f}", flush=True)


def use_loopback_for_collectives():
    """By default JAX's collectives listen on the address of the host's name, and it has no setting for that."""
    from jaxlib import _jax

    make = _jax.make_gloo_tcp_collectives
    _jax.make_gloo_tcp_collectives = lambda **options: make(**options | {"hostname": "127.0.0.1"})


def main():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = f"127.0.0.1:{unused.getsockname()[1]}"
    hosts = [subprocess.Popen([sys.executable, __file__, address, str(number)]) for number in range(PROCESSES)]
    return max(abs(host.wait()) for host in hosts)


if __name__ == "__main__":
    sys.exit(train(sys.argv[1], int(sys.argv[2])) if sys.argv[1:] else main())
