"""Feeds, and tensors as arguments, through whole programs."""

import runpy
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import minormajor as mm
from minormajor import lax
from minormajor.runtime.host import feeds

parse = mm.Shape.parse
X = np.arange(6, dtype=np.float32).reshape(2, 3)
PATIENCE = 30  # seconds; no passing test waits for it


@pytest.fixture(params=["interpreter", "numpy", "native"])
def backend(request):
    return request.param


def relay(backend, function=lambda x: x + 1, shape="f32[2,3]", vector=None):
    """A program that passes `steps` values from the infeed, through `function`, to the outfeed."""

    def step(i, token):
        x, token = lax.infeed(token, parse(shape), vector)
        return lax.outfeed(token, function(x))

    def program(steps):
        lax.fori_loop(0, steps, step, lax.create_token())
        return steps

    return mm.compile(mm.trace(program, np.int64(0)), backend=backend)


def user_op(kernel, **options):
    specs = ["x: float"], ["y: float"]
    return mm.register_op("Op", *specs, shape=lambda x: x, kernel=kernel, registry=mm.Registry(), **options)


def test_more_items_than_a_queue_holds_arrive_in_order(backend):
    exe, steps = relay(backend), 2 * feeds.MAX_ITEMS + 50
    with ThreadPoolExecutor() as threads:
        run = threads.submit(exe, np.int64(steps))
        threads.submit(lambda: [exe.infeed.put(X + i, PATIENCE) for i in range(steps)])
        results = [exe.outfeed.get(PATIENCE) for _ in range(steps)]
    assert run.result() == steps
    np.testing.assert_array_equal(results, [X + i + 1 for i in range(steps)])


def test_nested_tuples_and_empty_arrays(backend):
    exe = relay(backend, lambda x: x[::-1], "(f32[2,3], (s32[], u8[0,2]))", [0, 1, -1, -1])
    assert exe.infeed.layout_vector[:2] == [0, 1] and sorted(exe.infeed.layout_vector[2:]) == [0, 1]
    exe.infeed.put((X, (7, np.zeros((0, 2), np.uint8))))
    exe(np.int64(1))
    (scalar, empty), x = exe.outfeed.get(0)
    assert (scalar, scalar.dtype, empty.shape, x.tolist()) == (7, "i4", (0, 2), X.tolist())


def test_an_array_in_any_layout_may_be_filled_again_once_it_is_put(backend):
    exe = relay(backend, user_op(lambda x: x, layouts=(0, 1)), vector=[0, 1] if backend == "interpreter" else [-1, -1])
    assert exe.infeed.layout_vector == [0, 1]
    fed = [np.asfortranarray(X), X.copy(), np.asfortranarray(X, ">f4")]
    for x in fed:
        exe.infeed.put(x)
        x[...] = -1
    exe(np.int64(3))
    assert [exe.outfeed.get(0).tolist() for _ in fed] == [X.tolist()] * 3


def test_a_fed_array_is_neither_written_nor_returned(backend):
    def program():
        x, _ = lax.infeed(lax.create_token(), parse("f32[2,3]"))
        return x, lax.fori_loop(0, 3, lambda i, y: y + 1, x)

    exe, fed = mm.compile(mm.trace(program), backend=backend), X.copy()
    exe.infeed.put(fed)
    same, more = exe()
    assert fed.tolist() == same.tolist() == (more - 3).tolist() == X.tolist() and not np.shares_memory(same, fed)


def test_refusals_and_timeouts():
    exe = relay("numpy")
    for wrong in (X.T, X.astype("f8"), (X,), 1.0):
        with pytest.raises(mm.Error, match=r"takes the shape f32\[2,3\]"):
            exe.infeed.put(wrong)
    with pytest.raises(TimeoutError, match="empty"):
        exe.outfeed.get(0.01)
    with pytest.raises(mm.Error, match="timeout"):
        exe.outfeed.get(-1)
    for _ in range(feeds.MAX_ITEMS):
        exe.infeed.put(X, 0)
    with pytest.raises(TimeoutError, match="full"):
        exe.infeed.put(X, 0.01)


def test_feeds_need_an_executable():
    def take():
        return lax.infeed(lax.create_token(), parse("f32[]"))[0]

    for function in (take, mm.jit(take)):
        with pytest.raises(mm.Error, match="executable"):
            function()


def test_a_failed_run_keeps_the_other_items_and_ends_every_wait(backend, monkeypatch):
    monkeypatch.setattr(feeds, "_GRACE", 0.05)
    exe = relay(backend, user_op(lambda x: x + 0 // int(x[0, 0] - 1)))
    for i in range(4):
        exe.infeed.put(X + i)
    with ThreadPoolExecutor() as threads:
        run = threads.submit(exe, np.int64(4))
        assert exe.outfeed.get(PATIENCE)[0, 0] == 0
        for _ in range(2):  # a wait that the failure may interrupt, and one that begins after it
            with pytest.raises(mm.Error, match="ZeroDivisionError"):
                exe.outfeed.get(PATIENCE)
    assert isinstance(run.exception(), ZeroDivisionError)
    exe(np.int64(2))
    assert [exe.outfeed.get(0)[0, 0] for _ in range(2)] == [2, 3]


def test_ctrl_c_ends_a_run_that_waits(backend):
    exe = relay(backend)
    exe.infeed.put(X)

    def interrupt():
        exe.outfeed.get(PATIENCE)
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        threading.Thread(target=interrupt).start()
        exe(np.int64(2))


def test_a_value_for_another_infeed_stays_in_the_queue():
    def program():
        x, token = lax.infeed(lax.create_token(), parse("f32[2,3]"))
        return x * lax.infeed(token, parse("f32[]"))[0]

    exe = mm.compile(mm.trace(program))
    for value in (X, 2.0, 3.0):
        exe.infeed.put(value)
    np.testing.assert_array_equal(exe(), 2 * X)
    for _ in range(2):
        with pytest.raises(mm.Error, match="next value in the queue"):
            exe()


@pytest.mark.parametrize("backend", ["numpy", "native"])
def test_a_donated_tensor_is_reused_only_if_nothing_shares_it(backend):
    function = mm.jit(lambda x: x + 1, backend=backend, donate_argnums=0)
    viewed, memory = mm.Tensor(X), np.asarray(mm.Tensor(X))
    view = np.asarray(viewed)
    for tensor, reused in [(mm.Tensor(X), True), (viewed, False), (mm.Tensor.wrap(memory, "f32[2,3]"), False)]:
        address = np.asarray(tensor).ctypes.data
        result = function(tensor)
        assert result.tolist() == (X + 1).tolist() and (result.ctypes.data == address) == reused
    assert view.tolist() == memory.tolist() == X.tolist()
    assert np.shares_memory(function(array := X.copy()), array)


def test_one_module_runs_on_any_batch_within_its_bound(backend):
    free, bounded = parse("f32[?,3]"), parse("f32[?,3]").bounded([4, 3])
    run_free, run_bounded = (mm.compile(mm.trace(lambda x: x.sum(0), s), backend=backend) for s in (free, bounded))
    for rows in (0, 1, 4):
        assert (
            run_free(np.ones((rows, 3), "f4")).tolist() == run_bounded(np.ones((rows, 3), "f4")).tolist() == [rows] * 3
        )
    assert run_free(np.ones((5, 3), "f4")).tolist() == [5] * 3
    with pytest.raises(mm.Error, match="<=4"):
        run_bounded(np.ones((5, 3), "f4"))


def test_the_example_streams_its_batches(capsys):
    runpy.run_path(str(Path(__file__).parents[3] / "examples/stream_batches.py"), run_name="__main__")
    assert "after 20 batches" in capsys.readouterr().out
