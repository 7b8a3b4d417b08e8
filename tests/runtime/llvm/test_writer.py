"""What LLVM would end the process for is written another way, or refused in Python."""

import ctypes

import numpy as np
import pytest
from in_native import check_native
from properties import fenced
from stresses import older_cpu

import minormajor as mm
from minormajor import numpy as mnp
from minormajor.ir.plan.machine import Machine
from minormajor.runtime.llvm.engine import LoadedCode, compile_to_object, host_machine
from minormajor.runtime.llvm.writer import Function, Unit

ELEMENTS = {"i8": np.int8, "i16": np.int16, "float": np.float32, "i64": np.int64}


@pytest.mark.parametrize("lanes", [1, 3, 8])
def test_masked_accesses_of_any_width(lanes, each_width):
    """Each function copies the lanes that are set. The arrays end where the last such lane does."""
    unit = Unit(host_machine())
    cases = []
    for element, dtype in ELEMENTS.items():
        for is_scattered in (False, True):
            for mask_lanes in {1, lanes}:
                f = Function(unit, "copy", dict.fromkeys(("source", "target", "mask"), "ptr"), flags="")
                steps = f.vector("i64", range(lanes)) if is_scattered else 0
                source, target = (pointer.offset(steps, element) for pointer in f.parameters[:2])
                mask = f.load(f.parameters[2], "i8", mask_lanes).compare("ne", 0)
                f.store(target, f.load(source, element, lanes, mask), mask)
                f.do("ret void")
                cases.append((f.name, dtype, mask_lanes))
    code = LoadedCode([compile_to_object(str(unit), unit.machine)], unit.machine, {})
    for name, dtype, mask_lanes in cases:
        copy = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)(code.address(name))
        for count in range(lanes + 1) if mask_lanes > 1 else (0, lanes):
            source = fenced(np.arange(1, count + 1, dtype=dtype), at_end=True)
            target = fenced(np.zeros(count, dtype), at_end=True)
            mask = np.arange(mask_lanes) < count
            copy(source.ctypes.data, target.ctypes.data, mask.ctypes.data)
            assert target.tolist() == source.tolist()


@pytest.mark.parametrize(
    "name", ["llvm.x86.avx512.mask.scalef.ps.512", "llvm.x86.avx512bf16.dpbf16ps.128", "llvm.aarch64.get.fpcr"]
)
def test_an_intrinsic_that_the_cpu_lacks_is_refused(name):
    f = Function(Unit(Machine("x86_64-unknown-linux-gnu", "haswell", frozenset({"sse2", "avx2"}))), "f", {})
    f.call("llvm.x86.sse2.pause", "void")
    with pytest.raises(mm.Error, match="which this CPU lacks"):
        f.call(name, "void")


@pytest.mark.parametrize("function", [mnp.floor, mnp.ceil])
def test_a_task_does_not_hide_the_library_function_that_it_is_named_after(function):
    with older_cpu("sse2"):
        check_native(function, np.linspace(-9, 9, 50))


@pytest.mark.parametrize("shift", [lambda g: mnp.roll(g, 1), lambda g: mnp.pad(g, (2, 0))[:-2]], ids=["roll", "pad"])
def test_a_tile_of_one_row_reads_a_shifted_column(shift, some_width):
    column = np.arange(64, dtype=np.float32)
    check_native(lambda g, x: shift(g)[:, None] * x, column, np.ones((64, 4096), np.float32))
