"""A library's header, for C and C++."""

from __future__ import annotations

import dataclasses
import re
import textwrap
from typing import Any

from ...ir.types.dtypes import BITS, C64, C128, F32, F64, KIND, NAME, PRED, DType
from ...ir.types.shape import physical_order
from ...ir.types.sizes import Size, affine_form, evaluated, variables_in
from .cpus import required_features
from .interface import WORKSPACE, CArray, CSize, Interface
from .library import LibraryCode

_WIDTH = 116
_TRIED = 4096  # sizes, after which a guard that all of them pass is not worth a mention
_C_TYPES = {PRED: "bool", F32: "float", F64: "double", C64: "float", C128: "double"}
_TEMPLATE = """\
/* Written by minormajor.
 *
{requirements}
 */
#ifndef MINORMAJOR_{name}_H
#define MINORMAJOR_{name}_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

/* Runs the program, and returns 0 or a status. After a status, the results hold nothing of use.
 * Arrays are dense, and row-major unless a layout is given, which lists the axes from minor to major.
 * Calls may overlap if each has its own workspace. With NULL for that, the call allocates one.
 */
int {name}(
{parameters}
    void *{workspace});

/* The size of a workspace, which may have any alignment. A call that is given one allocates nothing. */
size_t {name}_workspace_bytes(void);

/* The message of a status, which is never NULL:
{statuses}
 */
const char *{name}_error(int status);

/* Sets the number of threads that a call uses, the caller's included. It is 1 until this is called. */
void {name}_set_threads(int count);

#ifdef __cplusplus
}}
#endif

#endif
"""


def header_text(interface: Interface, library: LibraryCode) -> str:
    parameters = [f"    int64_t {x.name}, /* {_range(x, interface)} */" for x in interface.sizes.given]
    parameters += [_parameter(array, interface) for array in interface.arrays]
    parameters += [f"    int64_t *{name}, /* set by the call */" for name in interface.result_sizes]
    statuses = [_commented(f"{status:3}  {_inert(text)}", " " * 5) for status, text in enumerate(interface.messages)]
    return _TEMPLATE.format(
        name=interface.name,
        requirements="\n".join(map(_commented, _requirements(library))),
        parameters="\n".join(parameters),
        workspace=WORKSPACE,
        statuses="\n".join(statuses),
    )


def _requirements(library: LibraryCode) -> list[str]:
    features = required_features(library.machine)
    lines = [f"It runs on {library.machine.triple}" + (f", with {', '.join(features)}." if features else ".")]
    if not library.lapack:
        return [*lines, "Link it with -lm -lpthread."]
    return [
        *lines,
        "It needs a LAPACK and a BLAS with 32-bit integers: link it with -llapack -lblas -lm -lpthread, for example.",
        f"It calls {', '.join(library.lapack)}.",
    ]


def _spelled(size: Any, interface: Interface) -> str:
    """In terms of the parameters."""
    if told := [name for name, own in interface.result_sizes.items() if own == size]:
        return f"*{told[0]}"
    named = {x.variable: Size.of(dataclasses.replace(x.variable, name=x.name)) for x in interface.sizes.given}
    return str(evaluated(size, {x.variable: (named[x.variable] - x.offset) // x.factor for x in interface.sizes.given}))


def _range(size: CSize, interface: Interface) -> str:
    """With the guards on its variable. One that has several variables is listed under the last."""
    variable = size.variable
    values = range(variable.low, variable.high + 1)
    order = [x.variable for x in interface.sizes.given]
    others = []
    for guard in interface.sizes.guards:
        if max(map(order.index, variables_in(guard))) != order.index(variable):
            continue
        if (form := affine_form(guard)) and form[1] > 0:
            values = range(max(values.start, -(form[2] // form[1])), values.stop)
        elif set(variables_in(guard)) != {variable} or any(
            evaluated(guard, {variable: n}) < 0 for n in values[:_TRIED]
        ):
            others.append(f", with {_spelled(guard, interface)} >= 0")
    low, high = (n * size.factor + size.offset for n in (values.start, values.stop - 1))
    return f"from {low} to {high}" + f" in steps of {size.factor}" * (size.factor > 1) + "".join(others)


def _parameter(array: CArray, interface: Interface) -> str:
    shape = array.shape
    order = physical_order(shape)
    is_row_major = list(order) == sorted(order, reverse=True)
    notes = [str(shape.without_layout() if is_row_major else shape), *_encoding(shape.dtype)]
    if array.dims:
        sizes = ", ".join(_spelled(size, interface) for size in array.dims)
        layout = "" if is_row_major else shape.layout
        room = f", with room for {shape.size} elements" * interface.sizes.is_computed(array.dims)
        notes[0] = _inert(f"{NAME[shape.dtype]}[{sizes}]{layout}{room}")
    notes += [f"may be the same pointer as {x.name}" for x in interface.arguments if x.slot == array.donor]
    source = "" if array.text == array.name else f"{_inert(array.text)}: "
    qualifier = "const " if array in interface.arguments else ""
    return f"    {qualifier}{_c_type(shape.dtype)} *{array.name}, /* {source}{', '.join(notes)} */"


def _c_type(dtype: DType) -> str:
    is_signed = KIND[dtype] == "i" and BITS[dtype] >= 8
    return _C_TYPES.get(dtype, f"{'' if is_signed else 'u'}int{8 * dtype.itemsize}_t")


def _encoding(dtype: DType) -> list[str]:
    """Of a type that C lacks."""
    if KIND[dtype] == "c":
        return ["as pairs of a real and an imaginary part"]
    if BITS[dtype] < 8:
        return [f"each in the low {BITS[dtype]} bits of a byte"]
    return [f"as the bits of each {NAME[dtype]}"] if KIND[dtype] == "f" and dtype not in _C_TYPES else []


def _commented(text: str, indent: str = "") -> str:
    return textwrap.fill(text, _WIDTH, initial_indent=" * ", subsequent_indent=f" * {indent}")


def _inert(text: str) -> str:
    """A user's text as a part of a comment: one line of ASCII that neither ends the comment nor forms a trigraph."""
    line = " ".join(text.split()).encode("unicode_escape").decode()
    return re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", line)
