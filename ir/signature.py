"""An op's signature, written as TensorFlow's spec strings."""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .dtypes import as_dtype
from .errors import BadType, require
from .shape import Shape


@dataclass(frozen=True)
class ArgDef:
    name: str
    type_attr: str | None = None
    number_attr: str | None = None
    type_list_attr: str | None = None


@dataclass(frozen=True)
class AttrDef:
    name: str
    type: str
    default: Any = None


class Signature:
    def __init__(self, inputs: Sequence[str], outputs: Sequence[str], attrs: Sequence[str]) -> None:
        self.attrs = tuple(map(_attr, attrs))
        self.inputs, self.outputs = tuple(map(self._arg, inputs)), tuple(map(self._arg, outputs))
        self.inferred = {n for a in self.inputs for n in (a.type_attr, a.number_attr, a.type_list_attr) if n}

    def _arg(self, spec: str) -> ArgDef:
        name, *number, kind = re.findall(r"\w+", spec)
        if any(attr.name == kind and attr.type == "list(type)" for attr in self.attrs):
            return ArgDef(name, type_list_attr=kind)
        return ArgDef(name, kind, *number)

    def bind(self, operands: Sequence[Shape], attrs: Mapping[str, Any]) -> dict[str, Any]:
        """Every attribute of one call, checked and hashable: given, defaulted, or inferred from the flat operands."""
        bound: dict[str, Any] = {}
        lists = sum(bool(arg.number_attr or arg.type_list_attr) for arg in self.inputs)
        spare = len(operands) - (len(self.inputs) - lists)
        require(spare >= 0 and (spare % lists == 0 if lists else spare == 0), "wrong number of operands")
        rest = list(operands)
        for arg in self.inputs:
            count = spare // lists if arg.number_attr or arg.type_list_attr else 1
            group, rest = rest[:count], rest[count:]
            for shape in group if arg.type_attr else ():
                require(bound.setdefault(arg.type_attr, shape.dtype) == shape.dtype, "the element types differ")
        for name in attrs.keys() - {attr.name for attr in self.attrs}:
            raise BadType(f"there is no attribute {name!r}")
        for attr in self.attrs:
            if attr.name not in self.inferred:
                value = attrs.get(attr.name, attr.default)
                require(value is not None, "the attribute {} is missing", attr.name)
                bound[attr.name] = _NORMAL.get(attr.type, tuple if "list" in attr.type else lambda x: x)(value)
        return bound


_NORMAL = {"list(int)": lambda xs: tuple(map(operator.index, xs)), "int": operator.index, "type": as_dtype}


def _attr(spec: str) -> AttrDef:
    name, rest = spec.split(":", 1)
    kind, _, default = re.sub(r">= *\d+", "", rest).partition("=")
    default = {"true": "True", "false": "False"}.get(default.strip(), default.strip())
    return AttrDef(name, kind.strip(), ast.literal_eval(default) if default else None)
