"""Users' ops. Their functions take grouped operands and the attributes they name; an `Op` gives flat ones and all."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..ir import attributes, ops
from ..ir.dtypes import KIND, RESOURCE, DType
from ..ir.errors import BadShape, BadType, BadValue, Error, Unsupported, require
from ..ir.layout import laid_out
from ..ir.literal import array_from
from ..ir.memory import copy_of, read_only
from ..ir.registry import (
    DEFAULT,
    Attrs,
    Op,
    Registry,
    as_array,
    as_array_like,
    check_deprecation,
    compute,
    handler,
    weakly_fits,
)
from ..ir.resources import Resource, require_scalar, resource_in
from ..ir.shape import Shape, one_or_tuple, shape_of
from ..ir.signature import Signature, length_attr
from ..ir.specs import TYPE_NAME, TYPES, ArgDef
from ..ir.strings import string_array
from ..ir.tensor import Tensor
from ..ir.trace import Node, Tracer, Value, type_of, unpack
from .declared_layouts import Orders, read_layouts

Function = Callable[..., Any]
_OP_NAME = re.compile(r"_.*|[A-Z]\w*(>[A-Z]\w*)*", re.ASCII)


def register_op(
    name: str,
    inputs: Sequence[str] = (),
    outputs: Sequence[str] = (),
    attrs: Sequence[str] = (),
    *,
    shape: Function | None = None,
    kernel: Function | None = None,
    expand: Function | None = None,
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
        meaning = _Meaning(name, signature, shape, kernel, expand, layouts, aggregate)
    except Error as error:
        raise type(error)(f"{name}: {error.cause}") from None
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
    registry._add(op)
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


@dataclass(frozen=True, eq=False, repr=False)
class UserOp(Op):
    _registry: Registry = field(kw_only=True)

    def __call__(self, /, *operands: Any, **attrs: Any) -> Any:
        """A list input takes a list. Several outputs, or one that is a list, give a tuple."""
        check_deprecation(self, self._registry.op_version)
        signature = self.signature
        try:
            flat = _flat_operands(signature, operands, attrs)
        except Error as error:
            raise type(error)(f"{self.name}: {error.cause}") from None
        result = self._apply(flat, attrs)
        results = unpack(result)
        if not any(map(length_attr, signature.outputs)):
            return results[0] if len(results) == 1 else tuple(results)
        groups = signature.group_results(results, signature.bind([Shape(_dtype_of(x)) for x in flat], attrs))
        values = tuple(tuple(group) if isinstance(group, list) else group for group in groups)
        return values[0] if len(values) == 1 else values

    def _apply(self, operands: list[Value], attrs: Attrs) -> Value:
        if not any(map(_is_uninitialized, operands)):
            return handler.get()(self, operands, attrs)
        if not self.allows_uninitialized_input:
            raise BadValue(f"{self.name} does not allow an uninitialized input")
        if self.kernel is None or handler.get() is not compute:
            raise Unsupported(f"{self.name}: only a kernel that is called outside a trace takes an uninitialized input")
        attrs, _ = self.infer(tuple(map(_shape_of, operands)), attrs)
        with np.errstate(all="ignore"):
            return self.kernel(*operands, **attrs)


def _is_uninitialized(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_initialized


def _shape_of(value: Any) -> Shape:
    return value.shape.without_layout() if isinstance(value, Tensor) else shape_of(value)


def _dtype_of(value: Any) -> DType:
    dtype = value.shape.dtype if isinstance(value, Node) else value.dtype
    require(dtype is not None, "an operand is an array, not a tuple")
    return dtype


def _flat_operands(signature: Signature, operands: Sequence[Any], attrs: dict[str, Any]) -> list[Value]:
    """The operands as typed values. Adds to `attrs` what tells the lengths of their lists."""
    given = {name: attributes.accept(signature.attr(name), value) for name, value in attrs.items()}
    is_grouped = len(operands) == len(signature.inputs) and all(
        isinstance(x, list | tuple) for arg, x in zip(signature.inputs, operands) if length_attr(arg)
    )
    groups = operands if is_grouped else signature.group_operands(operands, given)
    slots = _members(signature.inputs, groups)
    flat = [x if _is_weak(x) else _strong(x) for _, x in slots]
    types = {arg.type_attr: _dtype_of(x) for (arg, _), x in zip(slots, flat) if arg.type_attr and not _is_weak(x)}
    types |= given
    weak = {at: x.dtype if hasattr(x, "dtype") else array_from(x).dtype for at, x in enumerate(flat) if _is_weak(x)}
    for at in sorted(weak, key=lambda at: "ocfiub".index(KIND[weak[at]])):  # of 1 and 2.5, the float decides
        arg, x = slots[at]
        dtype = _type_for_weak(weak[at], signature, arg, types)
        flat[at] = ops.convert(x, dtype=dtype) if hasattr(x, "dtype") else array_from(x, dtype)
        if arg.type_attr:
            types.setdefault(arg.type_attr, dtype)
    for arg in signature.inputs:
        if name := length_attr(arg):
            members = tuple(_dtype_of(x) for (owner, _), x in zip(slots, flat) if owner is arg)
            found = len(members) if arg.number_attr else members
            require(given.setdefault(name, found) == found, "the list {} does not fit the attribute {}", arg.name, name)
            attrs[name] = found
    return flat


def _is_weak(value: Any) -> bool:
    return type(value) in (bool, int, float, complex, list, tuple) or getattr(value, "weak_type", False)


def _strong(value: Any) -> Value:
    if isinstance(value, str | bytes) or (isinstance(value, np.ndarray) and value.dtype.kind in "SUO"):
        return string_array(value)
    if isinstance(value, Tracer | Node) or _is_uninitialized(value) or hasattr(value, "weak_type"):  # or JAX's tracer
        return value
    return array_from(value) if isinstance(value, Resource) else as_array(value)


def _type_for_weak(natural: DType, signature: Signature, arg: ArgDef, types: Attrs) -> DType:
    """The type that the input must have; or else its default, the value's own, or the first allowed one that fits."""
    if arg.type_attr is None or arg.type_attr in types:
        names = [TYPE_NAME[types[arg.type_attr]] if arg.type_attr else arg.type]
    else:
        attr, own = signature.attr(arg.type_attr), TYPE_NAME[natural]
        names = [attr.default, *([own] if attr.allowed is None or own in attr.allowed else attr.allowed)]
    known = (TYPES.get(name) for name in names if name)
    fitting = [dtype for dtype in known if dtype is not None and weakly_fits(natural, dtype)]
    same_kind = (dtype for dtype in fitting if KIND[dtype] == KIND[natural])
    return next(same_kind, fitting[0] if fitting else natural)


class _Plan(NamedTuple):
    """What a kernel must get and give, for some shapes and attributes."""

    results: tuple[Shape, ...]
    needs: Orders
    gives: Orders


class _Meaning:
    """The user's functions as an `Op` calls them, each held to the signature and the shape rule."""

    def __init__(
        self, name: str, signature: Signature, shape: Any, kernel: Any, expand: Any, layouts: Any, aggregate: bool
    ) -> None:
        self._name, self._signature, self._aggregate = name, signature, aggregate
        self._rule = None if shape is None else _adapted("shape rule", shape, signature)
        self._kernel = None if kernel is None else _adapted("kernel", kernel, signature)
        self._expand = None if expand is None else _adapted("expansion", expand, signature)
        self._layouts = _adapted("layouts", layouts, signature) if callable(layouts) else lambda *_: layouts
        self._plan = functools.lru_cache(maxsize=64)(self._new_plan)

    def shape(self, /, *operands: Shape, **attrs: Any) -> Shape:
        for operand in operands:
            require(not operand.is_tuple, "an operand is an array, not the tuple {}", operand)
        if self._aggregate and operands:
            try:
                common = functools.reduce(Shape.merge, operands)
            except Error as error:
                raise BadShape(f"an aggregate needs operands of one shape: {error.cause}") from None
            operands = tuple(common.with_dtype(operand.dtype) for operand in operands)
        types = self._signature.result_types(attrs)
        if self._rule is None:
            results = [Shape(dtype, () if dtype == RESOURCE else None) for dtype in types]
        else:
            given = _flat_shapes(self._rule(operands, attrs))
            problem = "too few" if len(given) < len(types) else "too many"
            require(len(given) == len(types), "its rule gives {} shapes: {}, not {}", problem, len(given), len(types))
            results = [shape.without_layout().with_dtype(dtype) for shape, dtype in zip(given, types)]
        for value in (*operands, *results):
            if value.dtype == RESOURCE:
                require_scalar(value.dims)
        self._orders(operands, results, attrs)
        return one_or_tuple(results)

    def layouts(self, /, *operands: Shape, **attrs: Any) -> tuple[Orders, Orders]:
        plan = self._plan(tuple(shape.without_layout() for shape in operands), tuple(attrs.items()))
        return plan.needs, plan.gives

    def kernel(self, /, *operands: Any, **attrs: Any) -> Any:
        assert self._kernel is not None
        plan = self._plan(tuple(map(_shape_of, operands)), tuple(attrs.items()))
        given = self._flat_results("kernel", self._kernel(list(map(_shown, operands, plan.needs)), attrs), attrs)
        results = []
        for value, expected, order in zip(given, plan.results, plan.gives):
            array = self._checked("kernel", value, expected)
            results.append(copy_of(array, shape_of(array).with_layout(order)))  # the kernel may write its own again
        return results[0] if len(results) == 1 else tuple(results)

    def expand(self, /, *operands: Value, **attrs: Any) -> Value:
        assert self._expand is not None
        expected = self._plan(tuple(map(type_of, operands)), tuple(attrs.items())).results
        given = self._flat_results("expansion", self._expand(operands, attrs), attrs)
        results = [self._checked("expansion", *pair) for pair in zip(given, expected)]
        return results[0] if len(results) == 1 else tuple(results)

    def _new_plan(self, operands: tuple[Shape, ...], items: tuple[tuple[str, Any], ...]) -> _Plan:
        attrs = dict(items)
        results = self.shape(*operands, **attrs).leaves()
        return _Plan(results, *self._orders(operands, results, attrs))

    def _orders(self, operands: Sequence[Shape], results: Sequence[Shape], attrs: Attrs) -> tuple[Orders, Orders]:
        signature = self._signature
        if not all(shape.is_static for shape in operands):
            return [None] * len(operands), [None] * len(results)
        inputs = _members(signature.inputs, signature.group_operands(operands, attrs))
        outputs = _members(signature.outputs, signature.group_results(results, attrs))
        return read_layouts(self._layouts(operands, attrs), inputs, outputs)

    def _flat_results(self, role: str, given: Any, attrs: Attrs) -> list[Any]:
        outputs, count = self._signature.outputs, len(self._signature.result_types(attrs))
        if len(outputs) == 1 and not length_attr(outputs[0]):
            flat = list(given) if isinstance(given, tuple) else [] if given is None else [given]
        else:
            flat = list(given) if isinstance(given, tuple | list) else [] if given is None else [given]
            if len(outputs) > 1 and len(flat) == len(outputs):
                is_group = [length_attr(arg) and isinstance(x, tuple | list) for arg, x in zip(outputs, flat)]
                flat = [x for part, grouped in zip(flat, is_group) for x in (part if grouped else [part])]
        require(len(flat) == count, "the {} of {} gave {} results, not {}", role, self._name, len(flat), count)
        return flat

    def _checked(self, role: str, value: Any, expected: Shape) -> Value:
        try:
            if isinstance(value, Tracer | Node):
                is_weak = _is_weak(value) and weakly_fits(_dtype_of(value), expected.dtype)
                value = ops.convert(value, dtype=expected.dtype) if is_weak else value
            elif expected.dtype.hasobject:
                value = array_from(value, expected.dtype)
            else:
                value = as_array_like(value, expected.dtype)
        except Error as error:
            raise type(error)(f"the {role} of {self._name} gave a bad result: {error.cause}") from None
        found = type_of(value)
        if not found.is_compatible_with(expected):
            raise BadShape(f"the {role} of {self._name} gave {found}, but its shape rule says {expected}")
        return value


def _members(args: Sequence[ArgDef], groups: Sequence[Any]) -> list[tuple[ArgDef, Any]]:
    return [(arg, x) for arg, group in zip(args, groups) for x in (group if length_attr(arg) else [group])]


def _flat_shapes(given: Any) -> list[Shape]:
    if isinstance(given, Shape):
        return list(given.leaves())
    if given is None or isinstance(given, tuple | list):
        return [shape for part in given or () for shape in _flat_shapes(part)]
    raise BadType(f"a shape rule gives one Shape for each output, such as `x.with_dims(sizes)`, not {given!r}")


def _shown(operand: Any, order: tuple[int, ...] | None) -> Any:
    """What a kernel sees of an operand."""
    if isinstance(operand, Tensor):  # an uninitialized one
        return operand
    array = np.asarray(operand)
    if array.dtype == RESOURCE:
        return resource_in(array)
    return read_only(array if order is None else laid_out(array, order))


def _adapted(role: str, function: Any, signature: Signature) -> Callable[[Sequence[Any], Attrs], Any]:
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

    def call(operands: Sequence[Any], attrs: Attrs) -> Any:
        arguments = operands if is_flat else signature.group_operands(operands, attrs)
        return function(*arguments, **{name: attributes.plain(attrs[name]) for name in names})

    return call
