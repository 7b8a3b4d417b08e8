"""Where `lax` takes a weak scalar beside any array and `jax.lax` does not: what JAX gets in those calls."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any


def _conformed(value: Any, types: Sequence[Any]) -> Any:
    """A weak value in the type that JAX's `types` promote to. JAX judges any other."""
    import jax

    dtype = jax.numpy.result_type(*(x.dtype.type(0).item() if x.weak_type else x.dtype for x in types))
    return jax.lax.convert_element_type(value, dtype) if jax.typeof(value).weak_type else value


def matching(name: str, operands: slice = slice(None)) -> Callable[..., Any]:
    """The function of `jax.lax`. If it refuses the call, it is tried again on `operands` of one type."""

    def call(*args: Any, **kwargs: Any) -> Any:
        import jax

        with contextlib.suppress(TypeError):
            return getattr(jax.lax, name)(*args, **kwargs)
        types = list(map(jax.typeof, args[operands]))
        matched = list(args)
        matched[operands] = [_conformed(x, types) for x in args[operands]]
        return getattr(jax.lax, name)(*matched, **kwargs)

    return call


def switch(index: Any, branches: Sequence[Callable[..., Any]], *operands: Any, operand: Any = ...) -> Any:
    import jax

    operands = operands if operand is ... else (operand,)
    return _branching(lambda *chosen: jax.lax.switch(index, chosen, *operands), branches, operands)


def cond(pred: Any, true_fun: Any, false_fun: Any, *operands: Any, operand: Any = ...) -> Any:
    import jax

    operands = operands if operand is ... else (operand,)
    return _branching(lambda *chosen: jax.lax.cond(pred, *chosen, *operands), (true_fun, false_fun), operands)


def _branching(run: Callable[..., Any], branches: Sequence[Callable[..., Any]], operands: Sequence[Any]) -> Any:
    """If JAX refuses the branches' types, it gets them again with their weak results conformed."""
    import jax

    try:
        return run(*branches)
    except TypeError as error:
        if "equal output types" not in str(error):
            raise
    types = [jax.eval_shape(branch, *operands) for branch in branches]

    def conforming(branch: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *xs: jax.tree.map(lambda x, *column: _conformed(x, column), branch(*xs), *types)

    return run(*map(conforming, branches))
