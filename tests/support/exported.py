"""Calling exported libraries, through ctypes and from C."""

import ctypes
import shutil
import subprocess

import numpy as np
import pytest
from properties import assert_results, fenced, interpret

import minormajor as mm
from minormajor.ir.types.shape import order_of
from minormajor.ir.types.tuples import leaves_of

STRICT = ("-Wall", "-Wextra", "-Werror", "-pedantic")
needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")


class Library:
    """A shared library whose function is called `model`."""

    def __init__(self, folder, function, *arguments, **options):
        path = folder / "libmodel.so"
        mm.export(function, *arguments, to=path, **options)
        self.header = (folder / "model.h").read_text()
        self.dll = ctypes.CDLL(str(path))
        self.dll.model_error.restype = ctypes.c_char_p
        self.dll.model_workspace_bytes.restype = ctypes.c_size_t
        self.set_threads = self.dll.model_set_threads

    def call(self, *arrays, workspace=None, sizes=()):
        """The arguments and then the results. Gives the status."""
        pointers = (x if x is None else ctypes.c_void_p(x.ctypes.data) for x in (*arrays, workspace))
        return self.dll.model(*map(ctypes.c_int64, sizes), *pointers)

    def results(self, arguments, like):
        results = [np.zeros_like(x, order="C") for x in like]
        assert self.call(*(np.asarray(x, order="C") for x in arguments), *results) == 0
        return results

    def error(self, status):
        return self.dll.model_error(status).decode()

    def workspace(self, at_end=True):
        """It holds NaNs, and touches a page that cannot be read."""
        return fenced(np.full(self.dll.model_workspace_bytes(), 0xFF, np.uint8), at_end)


def check_export(program, folder, cpu=None):
    """A random program gives the interpreter's results, with every array against a guard page at either end."""
    expected = interpret(program.module, program.arguments)
    library = Library(folder, program.pinned, cpu=cpu)
    native = mm.compile(program.pinned, "native")
    shapes = native.module.parameter_shapes, native.module.result_shape.leaves()
    for threads, at_end in ((1, True), (3, False), (2, True), (1, False)):
        arguments = [fenced(x, at_end, order_of(shape)) for x, shape in zip(program.arguments, shapes[0])]
        results = [fenced(np.zeros_like(x), at_end, order_of(shape)) for x, shape in zip(expected, shapes[1])]
        library.set_threads(threads)
        assert library.call(*arguments, *results, workspace=library.workspace(at_end)) == 0
        assert_results(results, expected, program.ulps, f"the library on {threads} threads")
        assert_results(arguments, program.arguments, what="the arguments")
    if cpu is None:
        assert_results(results, leaves_of(native(*arguments)), what="the library")


def build(folder, source, *libraries, compiler=("cc", "-std=c99", "-D_GNU_SOURCE"), suffix=".c"):
    """A program, from C that may raise no warning."""
    (folder / f"main{suffix}").write_text(source)
    command = [*compiler, *STRICT, f"main{suffix}", *libraries, "-lm", "-lpthread", "-o", "main"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return str(folder / "main")


def output_of(*command, cwd=None):
    return subprocess.run(command, cwd=cwd, check=True, capture_output=True, text=True, timeout=120).stdout


_CALLER = """
    #include <stdio.h>
    #include <stdlib.h>
    #include "model.h"
    int main(int argc, char **argv) {
        size_t sizes[] = {%(sizes)s};
        void *arrays[%(count)d];
        FILE *in = fopen("in", "rb"), *out = fopen("out", "wb");
        for (int i = 0; i < %(count)d; i++) {
            arrays[i] = malloc(sizes[i]);
            if (i < %(arguments)d && fread(arrays[i], 1, sizes[i], in) != sizes[i]) return 99;
        }
        model_set_threads(atoi(argv[argc - 1]));
        int status = model(%(pointers)s, NULL);
        for (int i = %(arguments)d; i < %(count)d; i++) fwrite(arrays[i], 1, sizes[i], out);
        return status;
    }
"""


def run_from_c(folder, arguments, like, *libraries, compiler=("cc",), emulator=(), threads=2):
    """The results of the row-major function `model`, from a C program that reads and writes them as files."""
    sizes = [np.asarray(x).nbytes for x in (*arguments, *like)]
    pointers = ", ".join(f"arrays[{at}]" for at in range(len(sizes)))
    fields = {"sizes": str(sizes)[1:-1], "count": len(sizes), "arguments": len(arguments), "pointers": pointers}
    (folder / "in").write_bytes(b"".join(np.asarray(x).tobytes() for x in arguments))
    output_of(*emulator, build(folder, _CALLER % fields, *libraries, compiler=compiler), str(threads), cwd=folder)
    with (folder / "out").open("rb") as out:
        return [np.frombuffer(out.read(x.nbytes), x.dtype).reshape(x.shape) for x in like]
