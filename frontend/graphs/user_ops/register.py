"""`mm.register_op`: an op from spec strings and a few functions."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

from ....ir.core.registry import DEFAULT, Op, Registry, add_op
from ....ir.signatures.signature import Signature
from ....ir.support.errors import BadType, BadValue, Error, about
from ....ir.support.hooks import PyFunction
from .calls import UserOp
from .meaning import UserMeaning

_OP_NAME = re.compile(r"_.*|[A-Z]\w*(>[A-Z]\w*)*", re.ASCII)


def register_op(
    name: str,
    inputs: Sequence[str] = (),
    outputs: Sequence[str] = (),
    attrs: Sequence[str] = (),
    *,
    shape: PyFunction | None = None,
    kernel: PyFunction | None = None,
    expand: PyFunction | None = None,
    layouts: Any = None,
    target: str | None = None,
    commutative: bool = False,
    aggregate: bool = False,
    stateful: bool = False,
    allows_uninitialized_input: bool = False,
    deprecated: tuple[int, str] | None = None,
    registry: Registry | None = None,
) -> Op:
    """Define an op from TensorFlow's spec strings, and add it to a registry (by default, `mm.ops`).

    `shape` gets the operands' shapes, `kernel` read-only NumPy arrays, and `expand` traced values. Each gets a list for
    a list input, and by keyword the attributes that it names. `layouts` is (operand orders, result orders), or a
    function of the shapes that gives them; without it a kernel sees row-major arrays.
    """
    if not (isinstance(name, str) and _OP_NAME.fullmatch(name) and name.isprintable()):
        raise BadValue(f"{name!r} is not an op name: write it in CamelCase, or start it with an underscore")
    registry = DEFAULT if registry is None else registry
    try:
        _check_options(registry, target, deprecated)
        signature = Signature(_specs(inputs), _specs(outputs), _specs(attrs))
        signature.check_names()
        meaning = UserMeaning(name, signature, shape, kernel, expand, layouts, aggregate)
    except Error as error:
        raise about(name, error) from None
    op = UserOp(
        name,
        signature,
        meaning.shape,
        kernel=kernel and meaning.kernel,
        expand=expand and meaning.expand,
        layouts=meaning.layouts,
        target=target or name,
        commutative=bool(commutative),
        aggregate=bool(aggregate),
        stateful=bool(stateful) or any(arg.type == "resource" for arg in (*signature.inputs, *signature.outputs)),
        allows_uninitialized_input=bool(allows_uninitialized_input),
        deprecated=deprecated and (deprecated[0], deprecated[1]),
        doc=getattr(kernel or expand, "__doc__", None) or "",
        _registry=registry,
    )
    add_op(registry, op)
    return op


def _specs(specs: Any) -> list[str]:
    listed = list(specs) if isinstance(specs, Iterable) and not isinstance(specs, str) else None
    if listed is None or not all(isinstance(spec, str) for spec in listed):
        raise BadType(f"inputs, outputs and attrs are each a list of spec strings, not {specs!r}")
    return listed


def _check_options(registry: Any, target: Any, deprecated: Any) -> None:
    if not isinstance(registry, Registry):
        raise BadType(f"`registry` is an mm.Registry, not {registry!r}")
    if target is not None and not (isinstance(target, str) and target):
        raise BadType(f"`target` is the name of a custom call, not {target!r}")
    match deprecated:
        case None | (int(), str()):
            return
    raise BadType(f"`deprecated` is (op version, why), not {deprecated!r}")
