"""The command line's arguments and results: `.npy` and `.npz` files, or seeded random arrays."""

from __future__ import annotations

import io
import re
import zipfile
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...ir.module import Module, program_of
from ...ir.support.errors import BadType, BadValue
from ...ir.support.files import accessing, write_whole
from ...ir.types import dtypes
from ...ir.types.convert import convert
from ...ir.types.shape import Shape
from ...ir.types.tuples import nest
from ...ir.values.memory import require_fits


def arguments_for(module: Module, paths: Sequence[str], seed: int) -> tuple[Any, ...]:
    """One array for each leaf of the parameters, from the files in order; random ones if there are no files."""
    parameters = Shape.tuple_of(module.parameter_shapes)
    leaves = parameters.leaves()
    if not paths:
        rng = np.random.default_rng(seed)
        return nest(parameters, (_random(leaf, rng) for leaf in leaves))
    found = [entry for path in paths for entry in _read(path)]
    if len(found) != len(leaves):
        raise BadValue(f"the module takes {len(leaves)} arrays, {parameters}, but the files hold {len(found)}")
    names = [re.sub(r"\.\d+$", "", parameter.name) for parameter in program_of(module).entry.parameters]
    if len(set(names)) == len(found) and set(names) == {name for name, _ in found}:
        found.sort(key=lambda entry: names.index(entry[0]))
    return nest(parameters, (_typed(array, leaf) for (_, array), leaf in zip(found, leaves)))


def write_results(path: str, results: Sequence[np.ndarray]) -> None:
    if not path.endswith(".npz") and len(results) != 1:
        raise BadValue(f"the module has {len(results)} results, and a .npy file holds one: write a .npz")
    buffer = io.BytesIO()
    stored = list(map(_storable, results))
    if path.endswith(".npz"):
        np.savez(buffer, *stored)
    else:
        np.save(buffer, stored[0])
    write_whole(path, buffer.getvalue())


def _storable(array: np.ndarray) -> np.ndarray:
    """The format has no names for bf16 and its kin, so their bytes go into a field that is named after the type."""
    if array.dtype.hasobject:
        raise BadType(f"an array of {dtypes.NAME[array.dtype]} cannot be saved without pickling it")
    if array.dtype.isbuiltin == 1 or array.dtype == dtypes.TOKEN:
        return array
    return array.view([(dtypes.NAME[array.dtype], f"V{array.itemsize}")])


def _typed(array: np.ndarray, wanted: Shape) -> np.ndarray:
    """Raw bytes take the type that their field names. Without one, only bf16 can be told by its width."""
    if array.dtype.kind == "S" and wanted.dtype == dtypes.STRING:
        return array.astype(object)
    if array.dtype == np.dtype("V1"):
        name = dtypes.NAME[wanted.dtype] if wanted.dtype.itemsize == 1 and wanted.dtype.isbuiltin != 1 else "f8e4m3fn"
        raise BadType(
            f"the file for {wanted} does not say which one-byte type it holds, since `np.save` writes them all alike. "
            f'Name the type when you save it, as in `np.save(path, x.view([("{name}", "V1")]))`'
        )
    dtype = dtypes.BY_NAME.get(array.dtype.names[0]) if array.dtype.names else dtypes.BF16
    raw = array.dtype.kind == "V" and dtype is not None and dtype.isbuiltin != 1 and not dtype.hasobject
    return array.view(dtype) if raw and dtype is not None and dtype.itemsize == array.itemsize else array


def _read(path: str) -> list[tuple[str, np.ndarray]]:
    """Each array in a file, with its name if it has one."""
    with accessing(path, "read") as file:
        data = file.read_bytes()
        if not data.startswith(b"PK"):
            return [("", _decode(data))]
        try:
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                require_fits(sum(member.file_size for member in archive.infolist()), "its content")
                return [(name.removesuffix(".npy"), _decode(archive.read(name))) for name in archive.namelist()]
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
            raise ValueError(f"it is no valid .npz file ({error})") from None


def _decode(data: bytes) -> np.ndarray:
    is_e5m2 = b"'<f1'" in data[:32]  # NumPy writes this for f8e5m2 alone, and cannot read it
    try:
        array = np.lib.format.read_array(io.BytesIO(data.replace(b"'<f1'", b"'|V1'", is_e5m2)), allow_pickle=False)
        return array.view(dtypes.BY_NAME["f8e5m2"]) if is_e5m2 else array
    except Exception as error:  # a broken header can raise nearly anything
        raise ValueError(f"it holds no plain NumPy array ({str(error)[:200]})") from None


def _random(shape: Shape, rng: np.random.Generator) -> np.ndarray:
    """Normal floats, and integers from 0 to 9. A bounded size takes its bound."""
    kind = dtypes.KIND[shape.dtype]
    if shape.dtype == dtypes.TOKEN:
        return np.zeros((), shape.dtype)
    dims = [bound if size is None else size for size, bound in zip(shape.dims or (), shape.bounds)]
    if kind == "o" or shape.dims is None or None in dims:
        raise BadValue(f"there is no random argument for {shape}: pass the arguments as .npy or .npz files")
    require_fits(8 * shape.with_dims(dims).size, shape)
    sizes: Any = dims
    if kind in "fc":
        real = rng.standard_normal(sizes)
        return convert(real + 1j * rng.standard_normal(sizes) if kind == "c" else real, shape.dtype)
    highest = 1 if kind == "b" else min(9, dtypes.integer_range(shape.dtype)[1])
    return convert(rng.integers(0, highest, sizes, endpoint=True), shape.dtype)
