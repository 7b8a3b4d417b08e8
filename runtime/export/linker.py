"""From a library's object code to the bytes of its file. Only a shared library needs a tool."""

from __future__ import annotations

import functools
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

from ...ir.plan.machine import Machine
from ...ir.support.errors import BadValue, Unsupported
from ..llvm.engine import host_machine
from .archive import archive
from .library import LibraryCode

_CURE = "set CC to a C compiler for that CPU, or export to a .a file, which needs no tool"


def packer_for(path: Path, machine: Machine) -> Callable[[LibraryCode], bytes]:
    """It fails now, before any work is done, if that kind of file cannot be made."""
    if path.suffix == ".a":
        return lambda library: archive(library.objects)
    if path.suffix not in (".so", ".dylib"):
        raise BadValue(f"a library's name ends in .so, .dylib or .a, and {path.name!r} does not")
    compiler = shlex.split(os.environ.get("CC", "")) or [_usual_compiler(machine)]
    if shutil.which(compiler[0]) is None:
        raise Unsupported(f"there is no {compiler[0]} to link {path.name!r} for {machine.triple}: {_CURE}")
    return functools.partial(_link, compiler, path.name)


def _is_apples(machine: Machine) -> bool:
    return "apple" in machine.triple


def _usual_compiler(machine: Machine) -> str:
    if machine.is_x86 == host_machine().is_x86 or _is_apples(machine):
        return "cc"
    return f"{machine.triple.partition('-')[0]}-linux-gnu-gcc"


def _link(compiler: list[str], name: str, library: LibraryCode) -> bytes:
    """LAPACK's symbols stay undefined, so that the program which uses the library may bring any."""
    if _is_apples(library.machine):
        flags = ["-dynamiclib", "-arch", "x86_64" if library.machine.is_x86 else "arm64"]
        flags += ["-install_name", f"@rpath/{name}", *(["-undefined", "dynamic_lookup"] if library.lapack else [])]
    else:
        flags = ["-shared", "-pthread"]
    with tempfile.TemporaryDirectory(prefix="minormajor-") as folder:
        objects = [Path(folder, f"{number}.o") for number in range(len(library.objects))]
        for path, code in zip(objects, library.objects):
            path.write_bytes(code)
        output = Path(folder, "library")
        command = [*compiler, *flags, "-o", output, *objects, "-lm"]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        if done.returncode or not output.exists():
            raise Unsupported(f"{compiler[0]} failed to link {name!r}: {_CURE}\n{done.stderr.strip()[-2000:]}".strip())
        return output.read_bytes()
