"""JAX's transformations, for functions that are written with `mnp` and `lax`. They work inside a trace and outside."""

from __future__ import annotations

import importlib
from collections.abc import Hashable, Sequence
from typing import Any

from ....ir.support.hooks import PyFunction
from ...graphs.arrays.delegated import call, delegated
from ...graphs.arrays.dispatch import as_ours

ArgIndex = int | Sequence[int]


def _transformed(name: str, fun: PyFunction, **options: Any) -> PyFunction:
    try:
        theirs = getattr(importlib.import_module("jax"), name)(fun, **options)
    except (TypeError, ValueError) as error:
        raise as_ours(name, error) from error
    return delegated(theirs, is_pure=False)


def grad(
    fun: PyFunction, argnums: ArgIndex = 0, has_aux: bool = False, holomorphic: bool = False, allow_int: bool = False
) -> PyFunction:
    """The gradient of a function that gives a scalar, as `jax.grad` has it."""
    return _transformed("grad", fun, argnums=argnums, has_aux=has_aux, holomorphic=holomorphic, allow_int=allow_int)


def value_and_grad(
    fun: PyFunction, argnums: ArgIndex = 0, has_aux: bool = False, holomorphic: bool = False, allow_int: bool = False
) -> PyFunction:
    """A function that gives `fun`'s value and its gradient."""
    options = {"argnums": argnums, "has_aux": has_aux, "holomorphic": holomorphic, "allow_int": allow_int}
    return _transformed("value_and_grad", fun, **options)


def jacfwd(fun: PyFunction, argnums: ArgIndex = 0, has_aux: bool = False, holomorphic: bool = False) -> PyFunction:
    """The Jacobian, column by column."""
    return _transformed("jacfwd", fun, argnums=argnums, has_aux=has_aux, holomorphic=holomorphic)


def jacrev(
    fun: PyFunction, argnums: ArgIndex = 0, has_aux: bool = False, holomorphic: bool = False, allow_int: bool = False
) -> PyFunction:
    """The Jacobian, row by row."""
    return _transformed("jacrev", fun, argnums=argnums, has_aux=has_aux, holomorphic=holomorphic, allow_int=allow_int)


def vmap(
    fun: PyFunction, in_axes: Any = 0, out_axes: Any = 0, axis_name: Hashable = None, axis_size: int | None = None
) -> PyFunction:
    """`fun` applied along an axis of its arguments, as `jax.vmap` has it."""
    return _transformed("vmap", fun, in_axes=in_axes, out_axes=out_axes, axis_name=axis_name, axis_size=axis_size)


def jvp(fun: PyFunction, primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False) -> tuple[Any, ...]:
    """`fun(*primals)`, and its derivative in the direction of `tangents`."""
    return call(importlib.import_module("jax").jvp, (fun, primals, tangents), {"has_aux": has_aux})


def vjp(fun: PyFunction, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`fun(*primals)`, and a function from that result's cotangent to those of `primals`."""
    return call(importlib.import_module("jax").vjp, (fun, *primals), {"has_aux": has_aux})
