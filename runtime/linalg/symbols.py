"""The addresses of SciPy's LAPACK and BLAS."""

from __future__ import annotations

import ctypes
import functools
import importlib
import importlib.machinery
import os

from ...ir.support.errors import Unsupported
from ..host.blas import Hold, hold_on, loaded_libraries
from ..host.capsules import offered_by, opened

_LAPACK = "scipy.linalg.cython_lapack"
_BLAS = "scipy.linalg.cython_blas"


def address_of(name: str) -> int:
    """Of a routine such as "dgetrf". Its arguments are Fortran's, without the lengths of strings."""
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


def blas_hold() -> Hold | None:
    """On the threads of the library that has these routines."""
    if (extension := _extension()) and (hold := hold_on(extension)):
        return hold
    importlib.import_module(_LAPACK)
    return next(filter(None, (hold_on(library.dynlib) for library in loaded_libraries())), None)
