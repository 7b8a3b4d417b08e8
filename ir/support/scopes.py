"""JAX's names for ops, such as `jit(loss)/transpose(jvp(Net))/Block_1/while/body/Dense_0/dot_general`.

That one is a `dot_general` in the backward pass of the layer `Net/Block_1/Dense_0`.
"""

from __future__ import annotations

import functools
import re

_WRAPPED = re.compile(r"(\w+)\((.*)\)", re.DOTALL)
_CALLS = ("jit", "pjit", "pmap", "xla_pmap")  # which wrap a function's name, where transformations wrap a scope's
_TRANSFORMATIONS = ("jvp", "transpose", "vmap", "remat", "linearize")
_JAXS_OWN = re.compile(
    r"while|cond|scan|body_pred|branch_\d+_fun|closed_call|core_call|checkpoint|remat2?|rematted_computation|shard_map"
    r"|custom_[jv][vj]p_call(?:_jaxpr)?|.*->.*|[a-zA-Z.]+(?:,[a-zA-Z.]+)+"  # einsum names a scope after its formula
)
_BACKWARD = re.compile(r"(?:^|[/(])transpose\(")
_MAX_WRAPPERS = 32


def is_backward(op_name: str) -> bool:
    return bool(_BACKWARD.search(op_name))


@functools.lru_cache(maxsize=8192)
def layer_in(op_name: str) -> str:
    scopes: list[str] = []
    previous = ""
    for part in _parts(op_name)[:-1]:
        scope = _unwrapped(part)
        if scope != part and scope in scopes:  # the backward pass of a checkpoint spells its path a second time
            del scopes[scopes.index(scope) :]
        if scope and not _JAXS_OWN.fullmatch(scope) and (previous, scope) != ("while", "body"):
            scopes.append(scope)
        previous = scope
    return "/".join(scopes)


def joined(call: str, inner: str) -> str:
    """The whole name of an op that is called `inner` in a function, at one call of that function."""
    if not call or not inner:
        return call or inner
    outer = _parts(call)
    if len(outer) > 1 and inner.startswith(f"{outer[0]}/"):  # it is whole already
        return inner
    return "/".join([*(outer if call.endswith(")") else outer[:-1]), inner])


@functools.lru_cache(maxsize=8192)
def _parts(op_name: str) -> tuple[str, ...]:
    """Split at the slashes outside brackets. XLA joins the names of merged ops by semicolons, and the first counts."""
    parts = []
    start = depth = 0
    for mark in re.finditer(r"[][()/;]", op_name):
        depth += (mark[0] in "([") - (mark[0] in ")]")
        if depth <= 0 and mark[0] == ";":
            return (*parts, op_name[start : mark.start()])
        if depth <= 0 and mark[0] == "/":
            parts.append(op_name[start : mark.start()])
            start = mark.end()
    return (*parts, op_name[start:])


def _unwrapped(part: str) -> str:
    for _ in range(_MAX_WRAPPERS):
        match = _WRAPPED.fullmatch(part)
        if match and match[1] in _CALLS:
            return ""
        if not match or match[1] not in _TRANSFORMATIONS:
            break
        part = match[2]
    return part
