"""An op's signature, written as TensorFlow's spec strings, and the binding of one call to it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from ..support.errors import BadShape, BadType, BadValue, Error, require
from ..types import dtypes
from ..types.shape import Shape
from . import attributes
from .specs import ArgDef, AttrDef, is_type_name, parse_arg, parse_attr

T = TypeVar("T")


class Signature:
    def __init__(self, inputs: Sequence[str], outputs: Sequence[str], attrs: Sequence[str]) -> None:
        self._specs = *attrs, *inputs, *outputs
        declared = [_reading(spec, _parse_attr, spec) for spec in attrs]
        by_name = {attr.name: attr for attr in declared}
        self.inputs = tuple(_reading(spec, parse_arg, spec, by_name) for spec in inputs)
        self.outputs = tuple(_reading(spec, parse_arg, spec, by_name) for spec in outputs)
        lengths = {length_attr(arg) for arg in (*self.inputs, *self.outputs)}
        self.attrs = tuple(
            attr._replace(minimum=1) if attr.name in lengths and attr.minimum is None else attr for attr in declared
        )
        for spec, attr in zip(attrs, self.attrs):
            _reading(spec, _check_declaration, attr, attr.name in lengths)
        self.inferred = {name for arg in self.inputs for name in (arg.type_attr, length_attr(arg)) if name}
        self.has_list_inputs = any(map(length_attr, self.inputs))
        self._by_name = {attr.name: attr for attr in self.attrs}
        self._defaults: dict[str, Any] = {}  # made on first use: one of a type that we cannot run may be declared

    def check_names(self) -> None:
        """TensorFlow's rules for names, which built-in ops need not follow."""
        seen = set()
        for spec, field in zip(self._specs, (*self.attrs, *self.inputs, *self.outputs)):
            if field.name in seen:
                raise BadValue(f'bad spec "{spec}": the name {field.name} is used twice')
            if isinstance(field, AttrDef) and is_type_name(field.name):
                raise BadValue(f'bad spec "{spec}": an attribute cannot have the name of an element type')
            seen.add(field.name)

    def attr(self, name: str) -> AttrDef:
        if name not in self._by_name:
            raise BadType(f"there is no attribute {name!r}; the op has {', '.join(self._by_name) or 'none'}")
        return self._by_name[name]

    def bind(self, operands: Sequence[Shape], attrs: Mapping[str, Any]) -> dict[str, Any]:
        """Every attribute of one call, checked and hashable: given, defaulted, or inferred from the flat operands."""
        bound = {name: attributes.accept(self.attr(name), value) for name, value in attrs.items()}
        for arg, group in zip(self.inputs, self.group_operands(operands, bound)):
            if arg.type_list_attr:
                self._infer(bound, arg.type_list_attr, tuple([shape.dtype for shape in group]), arg)
                continue
            if arg.number_attr:
                self._infer(bound, arg.number_attr, len(group), arg)
            for shape in group if arg.number_attr else (group,):
                if arg.type_attr:
                    self._infer(bound, arg.type_attr, shape.dtype, arg)
                elif shape.is_tuple or shape.dtype != attributes.as_type(arg.type):
                    raise BadShape(f"the input {arg.name} must be of type {arg.type}, not {shape}")
        return {attr.name: bound[attr.name] if attr.name in bound else self._default(attr) for attr in self.attrs}

    def _infer(self, bound: dict[str, Any], name: str, found: Any, arg: ArgDef) -> None:
        if name not in bound:
            attributes.check_limits(self._by_name[name], found)
            bound[name] = found
        elif bound[name] is not found and _shown(bound[name]) != _shown(found):  # NumPy holds that f64 == None
            what = "lengths" if isinstance(found, int) else "element types"
            raise BadShape(f"the {what} differ: {name} is {_shown(bound[name])}, but {arg.name} has {_shown(found)}")

    def _default(self, attr: AttrDef) -> Any:
        if attr.default is None:
            raise BadType(f"the attribute {attr.name} is missing")
        if attr.name not in self._defaults:
            self._defaults[attr.name] = attributes.accept(attr, attr.default)
        return self._defaults[attr.name]

    def group_operands(self, operands: Sequence[Any], attrs: Mapping[str, Any]) -> Sequence[Any]:
        """One entry for each input: a value, or a list. Lists whose lengths `attrs` does not give are equally long."""
        if not self.has_list_inputs:
            require(len(operands) == len(self.inputs), "it takes {} operands, not {}", len(self.inputs), len(operands))
            return operands
        counts = [_count(arg, attrs) for arg in self.inputs]
        spare = len(operands) - sum(filter(None, counts))
        unknown = counts.count(None)
        fits = spare >= 0 and (spare % unknown if unknown else spare) == 0
        require(fits, "{} operands do not fit its inputs and the lengths of their lists", len(operands))
        return _grouped(self.inputs, operands, [spare // unknown if count is None else count for count in counts])

    def group_results(self, results: Sequence[Any], attrs: Mapping[str, Any]) -> Sequence[Any]:
        return _grouped(self.outputs, results, [_count(arg, attrs) or 0 for arg in self.outputs])

    def result_types(self, attrs: Mapping[str, Any]) -> list[dtypes.DType]:
        """The element type of each flat result, given all attributes."""
        types = []
        for arg in self.outputs:
            if arg.type_list_attr:
                types += attrs[arg.type_list_attr]
            else:
                count = _count(arg, attrs) or 0
                require(count <= MAX_RESULTS, "{} results are past the limit of {}", count, MAX_RESULTS)
                types += [attrs[arg.type_attr] if arg.type_attr else attributes.as_type(arg.type)] * count
        return types

    def encode_attrs(self, attrs: Mapping[str, Any]) -> dict[str, Any]:
        """Bound attributes as values that JSON holds exactly."""
        return {name: attributes.encode(self.attr(name), value) for name, value in attrs.items()}

    def decode_attrs(self, data: Any) -> dict[str, Any]:
        if not isinstance(data, Mapping):
            raise BadValue(f"an op's attributes are a JSON object, not {data!r:.80}")
        return {name: attributes.decode(self.attr(name), value) for name, value in data.items()}


MAX_RESULTS = 1 << 16
_parse_attr = functools.lru_cache(maxsize=256)(parse_attr)  # most ops declare "T: type"


def length_attr(arg: ArgDef) -> str | None:
    """The attribute that tells how long a list is; None for a single value."""
    return arg.number_attr or arg.type_list_attr


def _count(arg: ArgDef, attrs: Mapping[str, Any]) -> int | None:
    if arg.type_list_attr:
        return len(attrs[arg.type_list_attr]) if arg.type_list_attr in attrs else None
    return attrs.get(arg.number_attr) if arg.number_attr else 1


def _grouped(args: Iterable[ArgDef], flat: Sequence[Any], counts: Iterable[int]) -> list[Any]:
    groups = []
    start = 0
    for arg, count in zip(args, counts):
        groups.append(list(flat[start : start + count]) if length_attr(arg) else flat[start])
        start += count
    return groups


def _shown(value: Any) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(_shown, value))}]"
    return "a tuple" if value is None else dtypes.NAME.get(value, str(value))


def _check_declaration(attr: AttrDef, is_length: bool) -> None:
    if is_length and (attr.minimum or 0) < 0:
        raise BadValue("the length of a list cannot have a negative minimum")
    if attr.default is not None:
        attributes.check_limits(attr, attr.default)


def _reading(spec: str, step: Callable[..., T], *arguments: Any) -> T:
    try:
        return step(*arguments)
    except Error as error:
        raise BadValue(f'bad spec "{spec}": {error.cause}') from None
