"""Calls a user's function of an op's operands and attributes, in the form that it was written in."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..support.errors import BadType
from . import attributes
from .signature import Signature


def adapted(role: str, function: Any, signature: Signature) -> Callable[[Sequence[Any], Mapping[str, Any]], Any]:
    """Calls `function` with the attributes that it names. Lists come as lists, unless it takes `*operands`."""
    if not callable(function):
        raise BadType(f"its {role} must be a function, not {function!r}")
    try:
        form = inspect.signature(function)
    except ValueError:  # some of NumPy's functions have none
        return lambda operands, attrs: function(*signature.group_operands(operands, attrs))
    parameters = list(form.parameters.values())
    kinds = {parameter.kind for parameter in parameters}
    positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    keywords = {p.name for p in parameters if p.kind in (p.KEYWORD_ONLY, p.POSITIONAL_OR_KEYWORD)}
    is_flat = inspect.Parameter.VAR_POSITIONAL in kinds
    # An object such as `np.vectorize(f)` takes any keyword only to hand it on.
    takes_all = inspect.Parameter.VAR_KEYWORD in kinds and inspect.isroutine(function)
    taken = positional[: len(signature.inputs)]
    names = [attr.name for attr in signature.attrs if attr.name not in taken and (takes_all or attr.name in keywords)]
    try:
        (form.bind_partial if is_flat else form.bind)(*signature.inputs, **dict.fromkeys(names))
    except TypeError as error:
        raise BadType(f"its {role} {form} cannot take its inputs and attributes: {error}") from None

    def call(operands: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
        arguments = operands if is_flat else signature.group_operands(operands, attrs)
        return function(*arguments, **{name: attributes.plain(attrs[name]) for name in names if name in attrs})

    return call
