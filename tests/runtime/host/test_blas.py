import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl

import minormajor as mm
from minormajor.runtime.host import blas, threads
from minormajor.runtime.host.blas import serial_blas
from minormajor.runtime.linalg.symbols import blas_hold
from minormajor.runtime.native import calls
from minormajor.runtime.numpy import products


def counts():
    """Of NumPy's BLAS, and of any other that was loaded before the first product."""
    return {library.num_threads for library, _ in blas._libraries()}


def test_blas_gets_its_threads_back():
    with threadpoolctl.threadpool_limits(2, "blas"):
        before = counts()
        with pytest.raises(ZeroDivisionError), serial_blas:
            with serial_blas:
                pass
            assert counts() <= {1}
            raise ZeroDivisionError
        assert counts() == before


def test_any_thread_holds_blas_and_the_last_to_leave_frees_it():
    with threadpoolctl.threadpool_limits(2, "blas"), ThreadPoolExecutor(1) as other:
        before = counts()
        other.submit(serial_blas.__enter__).result()
        assert other.submit(counts).result() <= {1}
        with serial_blas:
            other.submit(serial_blas.__exit__).result()
            assert counts() <= {1}
        assert counts() == before


def test_the_users_own_limits_still_work_after_another_threads_product():
    x = np.ones((300, 300), np.float32)
    with ThreadPoolExecutor(1) as other:
        other.submit(mm.jit(lambda x: x @ x, "numpy"), x).result()
        for limit in (1, 2):
            with threadpoolctl.threadpool_limits(limit, "blas"):
                assert counts() <= {limit}


def test_python_and_native_code_share_one_hold_on_a_library():
    hold = blas_hold()
    if hold is None:
        pytest.skip("this BLAS has no count of threads")
    natively = ctypes.CFUNCTYPE(None, ctypes.c_int64)(calls.address_of("count_callers"))
    assert any(blas.hold_on(library.dynlib) is hold for library in blas.loaded_libraries())
    for first, second in ((hold.count, natively), (natively, hold.count)):
        with threadpoolctl.threadpool_limits(2, "blas"):
            before = hold.read()
            first(1)
            second(1)
            first(-1)
            assert hold.read() == 1
            second(-1)
            assert hold.read() == before


def test_a_limit_that_each_thread_has_for_itself_reaches_the_helpers(monkeypatch):
    class Library(threading.local):
        internal_api = "mkl"
        count = 8

        def get_num_threads(self):
            return self.count

        def set_num_threads(self, count):
            self.count = count

    library = Library()
    together = threading.Barrier(2, timeout=30)
    seen = []
    monkeypatch.setattr(threads, "thread_count", lambda: 2)
    monkeypatch.setattr(blas, "loaded_libraries", lambda: [library])
    monkeypatch.setattr(blas, "_libraries", blas._libraries.__wrapped__)
    monkeypatch.setattr(products, "serial_blas", blas._SerialBlas())
    monkeypatch.setattr(products.np, "matmul", lambda *_: (together.wait(), seen.append(library.count)))
    x = np.ones((211, 211), np.float32)
    mm.jit(lambda x: x @ x, "numpy")(x)
    assert seen == [1, 1] and library.count == 8
