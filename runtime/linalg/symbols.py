"""The addresses of SciPy's LAPACK and BLAS, and a guard that keeps them from starting threads."""

from __future__ import annotations

import ctypes
import functools
import importlib
import importlib.machinery
import os
from collections.abc import Iterator
from contextlib import contextmanager

import threadpoolctl

from ...ir.support.errors import Unsupported
from ...ir.support.platform import at_fork
from ..host.capsules import offered_by, opened
from ..llvm.writer import Function, Unit
from ..loops.kernels import KernelBuilder

_THREAD_CONTROLS = (  # the getter and the setter: in SciPy's wheels, in other builds of OpenBLAS, and in MKL
    ("scipy_openblas_get_num_threads", "scipy_openblas_set_num_threads"),
    ("openblas_get_num_threads", "openblas_set_num_threads"),
    ("MKL_Get_Max_Threads", "MKL_Set_Num_Threads"),
)
_THREAD_GUARD = "thread_guard"
_LAPACK = "scipy.linalg.cython_lapack"
_BLAS = "scipy.linalg.cython_blas"


class _ThreadGuard(ctypes.Structure):
    """What native code keeps of BLAS's threads. `saved` is their number before the first caller came inside."""

    _fields_ = tuple((name, ctypes.c_int64) for name in ("lock", "inside", "saved", "getter", "setter"))

    def forget_other_threads(self) -> None:
        if self.inside and self.saved > 1:
            ctypes.CFUNCTYPE(None, ctypes.c_int)(self.setter)(self.saved)
        self.lock = self.inside = 0


def address_of(name: str) -> int:
    """Of a routine such as "dgetrf". Its arguments are Fortran's, without the lengths of strings."""
    if name == _THREAD_GUARD:
        return ctypes.addressof(_guards.get(None) or _guards.setdefault(None, _new_guard()))
    if routine := getattr(_extension(), f"scipy_{name}_", None):  # only builds with 32-bit integers name it so
        return ctypes.cast(routine, ctypes.c_void_p).value or 0
    signature, address = opened(offered_by(_LAPACK).get(name) or offered_by(_BLAS)[name])
    if "int *" not in signature:
        raise Unsupported("native code needs a SciPy whose LAPACK takes 32-bit integers")
    return address


@functools.cache
def _extension() -> ctypes.CDLL | None:
    """A search in it goes on in what it links, except on Windows. To import it would take a tenth of a second."""
    finder = importlib.machinery.PathFinder
    scipy = finder.find_spec("scipy")
    folders = [os.path.join(folder, "linalg") for folder in (scipy and scipy.submodule_search_locations) or ()]
    spec = finder.find_spec(_LAPACK.rpartition(".")[2], folders)
    try:
        return ctypes.CDLL(spec.origin) if spec and spec.origin else None
    except OSError:  # SciPy's own import may have to prepare the way
        return None


_guards: dict[None, _ThreadGuard] = {}


def _new_guard() -> _ThreadGuard:
    """With no getter, if the library offers no control of its threads."""
    for library in _libraries():
        for names in _THREAD_CONTROLS:
            if all(hasattr(library, name) for name in names):
                getter, setter = (ctypes.cast(getattr(library, name), ctypes.c_void_p).value for name in names)
                guard = _ThreadGuard(getter=getter, setter=setter)
                at_fork(after_in_child=guard.forget_other_threads)
                return guard
    return _ThreadGuard()


def _libraries() -> Iterator[ctypes.CDLL]:
    if extension := _extension():
        yield extension
    importlib.import_module(_LAPACK)
    for found in threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers:
        yield found.dynlib


@contextmanager
def serial_blas(unit: Unit, b: KernelBuilder) -> Iterator[None]:
    """Code whose calls of BLAS stay on its own thread.

    OpenBLAS's threads spin long after a call, on the cores that ours need next, and their number changes its sums. An
    exported library leaves them as its user has set them.
    """
    if unit.machine.library:
        yield
        return
    b.call(unit.link(count_callers), 1)
    yield
    b.call(unit.link(count_callers), -1)


def count_callers(unit: Unit, name: str) -> None:
    """The number of threads is one setting for the whole process: the first in sets it, and the last out resets it."""
    f = Function(unit, name, {"change": "i64"}, flags="")
    (change,) = f.parameters
    symbol = f"lapack.{_THREAD_GUARD}"
    unit.imports.add(symbol)
    guard = f.external(symbol)
    lock, inside, saved, getter, setter = (
        guard.offset(getattr(_ThreadGuard, field[0]).offset) for field in _ThreadGuard._fields_
    )
    with f.when(f.load(getter, "i64").compare("ne", 0)):
        wait, locked = map(f.label, ("wait", "locked"))
        f.jump(wait)
        f.begin(wait)
        f.branch(f.emit("i64", 1, f"atomicrmw xchg {lock}, i64 1 acquire", pure=False).equals(0), locked, wait)
        f.begin(locked)
        before = f.load(inside, "i64")
        f.store(inside, after := before + change)
        with f.when(before.equals(0)):
            f.store(saved, f.call(f.load(getter, "ptr"), "i32").resize("i64"))
        threads = f.load(saved, "i64")
        with f.when((before * after).equals(0) & (threads > 1)):
            f.call(f.load(setter, "ptr"), "void", after.equals(0).select(threads, 1).resize("i32"))
        f.do(f"store atomic i64 0, {lock} release, align 8")
    f.do("ret void")
