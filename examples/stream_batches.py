"""Streams batches through one running program: a loop takes each from the infeed and sends back a running mean."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

import minormajor as mm
from minormajor import lax
from minormajor import numpy as mnp

BATCH = mm.Shape.parse("f32[64,8]")
STEPS = 20


def running_mean(steps):
    def step(i, state):
        total, token = state
        batch, token = lax.infeed(token, BATCH, layout_vector=[0, 1])  # the producer writes by columns
        total = total + mnp.mean(batch, axis=0)
        return total, lax.outfeed(token, total / (i + 1).astype(np.float32))

    total, _ = lax.fori_loop(0, steps, step, (mnp.zeros(8, np.float32), lax.create_token()))
    return total


def produce(exe, batches):
    for batch in batches:
        exe.infeed.put(batch, timeout=60)  # in the program's layout, so it is not copied


def main():
    exe = mm.compile(mm.trace(running_mean, np.int32(STEPS)))
    print("the program reads the layout", exe.infeed.layout_vector)
    rng = np.random.default_rng(0)
    batches = [np.asfortranarray(rng.normal(3, 1, BATCH.dims), np.float32) for _ in range(STEPS)]

    with ThreadPoolExecutor() as threads:
        run, producer = threads.submit(exe, np.int32(STEPS)), threads.submit(produce, exe, batches)
        for step in range(STEPS):
            mean = exe.outfeed.get(timeout=60)
            print(f"after {step + 1:2} batches the first column's mean is {mean[0]:.4f}")
        producer.result()
        run.result()

    np.testing.assert_allclose(mean, np.mean(batches, axis=(0, 1)), rtol=1e-5)


if __name__ == "__main__":
    main()
