"""The calls into JAX's compiler internals, so that the rest of the bridge sees plain Python values."""

from __future__ import annotations

import codecs
import contextlib
import functools
import importlib
import inspect
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import jax
import jax.core
import numpy as np
from jax.interpreters import ad, batching, mlir

from ....ir.support.errors import BadValue, Location, TooLarge, Unsupported
from ....ir.types import dtypes
from ....ir.types.convert import convert
from ....ir.types.shape import TOKEN, Shape
from .lowerings import IMPORT_RULES
from .mlir_api import ir, passmanager, recent_context, shape_of_type, stablehlo
from .private_names import TESTED_VERSIONS, private, version_hint
from .spelling import read_location, write_type

stablehlo.register_stablehlo_passes()

_TAKES_RULES = "_private_parameters" in inspect.signature(jax.stages.Traced.lower).parameters
_trace_context = private("jax._src.config:trace_context")
_traceback_filtering = private("jax._src.config:traceback_filtering")

_EXPANSION = "builtin.module(func.func(chlo-legalize-to-stablehlo,stablehlo-legalize-deprecated-ops))"
_FROM_VHLO = f"builtin.module(vhlo-to-version{{target={stablehlo.get_current_version()}}},vhlo-legalize-to-stablehlo)"
_MAX_BRACKETS = 512
_BRACKET_STEPS = bytes.maketrans(b"([{<>}])", np.array([1] * 4 + [-1] * 4, np.int8).tobytes())
_NOT_BRACKETS = bytes(range(256)).translate(None, b"([{<>}])")
_SMALL_SOURCE = 1 << 20  # bytes, whose constants may outlive the module
_FIELD = re.compile(r"(\w+) = (\[[^\]]*\]|-?\w+)")


class _Readers(NamedTuple):
    """A module repeats a few types and attributes. It has its own caches, since their keys keep its context alive."""

    shape: Callable[[Any], Shape]
    attribute: Callable[[Any], Any]


class StableHlo:
    """A parsed and verified MLIR module, and the Python functions that its custom calls name by number."""

    def __init__(self, module: Any, callbacks: Sequence[Callable[..., Any]] = ()) -> None:
        self._module = module
        self.callbacks = callbacks
        readers = _Readers(functools.cache(shape_of_type), functools.cache(_attribute))
        self.attrs = Operation(module.operation, readers).attrs
        members = (Operation(op.operation, readers) for op in module.body.operations)
        self.functions = {member.attrs["sym_name"]: member for member in members if member.name == "func.func"}

    def text(self, locations: bool = False) -> str:
        return self._module.operation.get_asm(enable_debug_info=locations)

    def bytecode(self) -> bytes:
        return mlir.module_to_bytecode(self._module)

    def refined(self, shapes: Sequence[Shape]) -> StableHlo:
        """The static program for arguments of these shapes. JAX's assertions on their sizes are checked."""
        module = parse(self.bytecode())._module
        if shapes:
            types = ",".join(map(write_type, shapes))
            _run_passes(module, f"builtin.module(stablehlo-refine-arguments{{types='{types}'}})")
        try:
            return parse(_extended().refine_polymorphic_shapes(mlir.module_to_bytecode(module)))
        except (ValueError, jax.errors.JaxRuntimeError) as error:
            raise _refusal("this program's dynamic sizes do not fold to constants that fit", error) from None


class MlirBlock:
    """The one block of a region. Values are opaque, and good as keys."""

    def __init__(self, block: Any, readers: _Readers) -> None:
        self._block = block
        self._readers = readers
        self.arguments = list(block.arguments)

    @property
    def shapes(self) -> list[Shape]:
        return [self._readers.shape(argument.type) for argument in self.arguments]

    def __iter__(self) -> Iterator[Operation]:
        return (Operation(op.operation, self._readers) for op in self._block.operations)


class Operation:
    def __init__(self, op: Any, readers: _Readers) -> None:
        self._op = op
        self._readers = readers
        self.name: str = op.name
        self.operands = list(op.operands)
        self.results = list(op.results)

    @property
    def shapes(self) -> list[Shape]:
        return [self._readers.shape(result.type) for result in self.results]

    @property
    def location(self) -> Location:
        return read_location(str(self._op.location))

    @property
    def regions(self) -> list[MlirBlock]:
        if any(len(region.blocks) != 1 for region in self._op.regions):
            raise Unsupported(f"{self.name} needs a body of exactly one block", self.location)
        return [MlirBlock(region.blocks[0], self._readers) for region in self._op.regions]

    @functools.cached_property
    def attrs(self) -> dict[str, Any]:
        attributes = self._op.attributes
        return {name: self._readers.attribute(attributes[name]) for name in attributes}

    @property
    def function_results(self) -> list[Shape]:
        return [shape_of_type(result) for result in self._op.attributes["function_type"].value.results]

    def text(self) -> str:
        return self._op.get_asm(assume_verified=True, use_local_scope=True)

    def constant(self) -> np.ndarray:
        """A constant's elements; a scalar if they are all the same."""
        shape = self.shapes[0]
        if dtypes.KIND[shape.dtype] != "c":  # jaxlib cannot wrap a complex attribute
            value = self._op.attributes["value"]
            if isinstance(value, ir.DenseElementsAttr):
                return _elements(value)
        detached = self._op.clone(ip=False)  # or else printing it would number the whole function
        return _read_elements(detached.operation.get_asm(assume_verified=True), shape)

    def expansion(self, operands: Sequence[Shape]) -> StableHlo:
        """A function that does in plain StableHLO what this CHLO op or deprecated op does."""
        parameters = ", ".join(f"%x{number}: {write_type(shape)}" for number, shape in enumerate(operands))
        with self._op.context, ir.Location.unknown():
            module = ir.Module.parse(f"func.func @main({parameters}) {{ return }}")
            function = module.body.operations[0].operation
            block = function.regions[0].blocks[0]
            block.operations[0].operation.erase()
            with ir.InsertionPoint(block):
                twin = self._op.clone().operation
                for slot, argument in enumerate(block.arguments):
                    twin.operands[slot] = argument
                ir.Operation.create("func.return", operands=list(twin.results))
            types = [x.type for x in block.arguments], [x.type for x in twin.results]
            function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(*types))
            _run_passes(module, _EXPANSION)
        return StableHlo(module)


def _attribute(attribute: Any) -> Any:
    """Lists become tuples, structures dicts, and enums their names."""
    if isinstance(attribute, ir.DenseI64ArrayAttr | ir.DenseBoolArrayAttr):
        return tuple(map(int, attribute))
    if isinstance(attribute, ir.StringAttr):
        return attribute.value_bytes.decode(errors="surrogateescape")
    if isinstance(attribute, ir.BoolAttr | ir.IntegerAttr | ir.FloatAttr | ir.FlatSymbolRefAttr):
        return attribute.value
    if isinstance(attribute, ir.ArrayAttr):
        return tuple(map(_attribute, attribute))
    if isinstance(attribute, ir.DictAttr):
        return {entry.name: _attribute(entry.attr) for entry in attribute}
    if isinstance(attribute, ir.DenseElementsAttr):
        return np.broadcast_to(_elements(attribute), attribute.type.shape)
    text = str(attribute)
    if text.startswith("#stablehlo.conv<"):
        numbers = stablehlo.ConvDimensionNumbers(attribute)
        lhs = numbers.input_batch_dimension, numbers.input_feature_dimension, *numbers.input_spatial_dimensions
        out = numbers.output_batch_dimension, numbers.output_feature_dimension, *numbers.output_spatial_dimensions
        rhs = numbers.kernel_output_feature_dimension, numbers.kernel_input_feature_dimension
        return {"lhs_spec": lhs, "rhs_spec": (*rhs, *numbers.kernel_spatial_dimensions), "out_spec": out}
    if text.startswith(("#stablehlo.", "#chlo.")):
        return {name: _field(value) for name, value in _FIELD.findall(text)}
    return text.split()[-1].rstrip(">") if text.startswith(("#stablehlo<", "#chlo<")) else text


def _field(text: str) -> Any:
    if text.startswith("["):
        return tuple(map(int, re.findall(r"-?\d+", text)))
    return text if text[0].isalpha() else int(text)


def _elements(attribute: Any) -> np.ndarray:
    shape = shape_of_type(attribute.type)
    if shape.dtype.isbuiltin != 1 or not shape.size:  # jaxlib has no buffer for the types of ml_dtypes
        return _read_elements(str(attribute), shape)
    view = np.asarray(memoryview(attribute))
    return np.array(view[(0,) * view.ndim] if attribute.is_splat else view, shape.dtype)


def _read_elements(text: str, shape: Shape) -> np.ndarray:
    """The value of a printed constant: hexadecimal bytes, a resource that follows it, or a list of numbers."""
    part = dtypes.real_type(shape.dtype)
    if raw := re.search(r'(?:dense<"0x|: "0x\w{8})(\w*)"', text):
        flat = np.frombuffer(bytes.fromhex(raw[1]), part)
    elif listed := re.search(r"dense<([^>]*)>", text):
        words = re.findall(r"[\w.+-]+", listed[1])
        flat = convert(np.array([0.0 if "x" in word else float(word) for word in words]), part)
        for at, word in enumerate(words):
            if "x" in word:
                flat.view(dtypes.unsigned_type(part))[at] = int(word, 16)
    else:
        raise BadValue(f"the elements of this {shape} constant were left out when it was printed")
    flat = flat.view(shape.dtype)
    if flat.size not in (1, shape.size):
        raise BadValue(f"{flat.size} elements cannot fill a {shape} constant")
    return flat.reshape(() if flat.size == 1 else shape.dims)


def _refusal(what: str, error: Any) -> BadValue | Unsupported:
    """MLIR's first complaint, at its line and column."""
    for diagnostic in getattr(error, "error_diagnostics", ()):
        location = read_location(str(diagnostic.location))
        if "!quant." in diagnostic.message:  # JAX does not load that dialect
            return Unsupported("quantized types (!quant.uniform) are not supported", location)
        return BadValue(f"{what}: {diagnostic.message[:1000]}", location)
    return BadValue(f"{what}: {str(error)[:1000]}")


def _run_passes(module: Any, pipeline: str) -> None:
    try:
        passmanager.PassManager.parse(pipeline, module.context).run(module.operation)
    except ir.MLIRError as error:
        raise _refusal("jaxlib cannot rewrite this StableHLO", error) from None


def has_op(name: str) -> bool:
    """Whether this jaxlib's StableHLO has an op of one word."""
    return hasattr(stablehlo, f"{name.title()}Op")


def parse(source: bytes) -> StableHlo:
    """Read text, bytecode or a portable artifact. The text may be VHLO, and may use a vendor's dialect."""
    context = recent_context() if len(source) < _SMALL_SOURCE else mlir.make_ir_context()
    context.allow_unregistered_dialects = True
    is_text = not source.startswith(b"ML\xefR")
    if is_text and _nesting(source) > _MAX_BRACKETS:
        raise TooLarge(f"brackets nest past the limit of {_MAX_BRACKETS}")
    try:
        if not is_text and b"StableHLO_v" in source[:32]:
            return StableHlo(_extended().deserialize_portable_artifact(source, context))
        if is_vhlo := is_text and b"vhlo.func_v" in source:
            _load_vhlo(context)
        module = ir.Module.parse(source.removeprefix(codecs.BOM_UTF8), context)
        if is_vhlo:
            _run_passes(module, _FROM_VHLO)
        return StableHlo(module)
    except (ir.MLIRError, jax.errors.JaxRuntimeError) as error:
        raise _refusal("invalid StableHLO", error) from None


def _extended() -> Any:
    """Few programs need it, and it takes long to import."""
    return importlib.import_module("jax.extend.mlir")


def _load_vhlo(context: Any) -> None:
    """jaxlib offers no other way than to read an artifact."""
    empty = stablehlo.serialize_portable_artifact_str("module {}", stablehlo.get_current_version())
    _extended().deserialize_portable_artifact(empty, context)


def _nesting(text: bytes) -> int:
    """How deep brackets go, outside strings and comments. MLIR's parser recurses on them with no limit."""
    code = re.sub(rb'"[^"\n]*"|//.*|->', b"", text)
    steps = np.frombuffer(code.translate(_BRACKET_STEPS, _NOT_BRACKETS), np.int8)
    return int(np.cumsum(steps, dtype=int).max(initial=0))


def lower(function: Callable[..., Any], arguments: Sequence[Any], pass_from: int) -> tuple[StableHlo, list[Any]]:
    """What JAX makes of a function for the CPU. It takes its effects' tokens, these constants, and every argument."""

    @functools.wraps(function, ("__name__",), ())
    def anew(*args: Any) -> Any:  # JAX would reuse its trace of `function`, with the values that it read then
        return function(*args)

    traced = jax.jit(anew, keep_unused=True).trace(*arguments)
    closed = traced.jaxpr
    large = {}
    for at, constant in enumerate(closed.consts):
        if isinstance(constant, jax.core.Tracer):
            raise BadValue(f"the function closes over {constant}, which belongs to a trace of JAX's: pass it in")
        if constant.size * constant.dtype.itemsize >= pass_from:
            large[at] = constant
    if large:

        @functools.wraps(function, ("__name__",))
        def opened(large: dict[int, Any], leaves: list[Any]) -> Any:
            return jax.core.eval_jaxpr(closed.jaxpr, [large.get(*entry) for entry in enumerate(closed.consts)], *leaves)

        traced = jax.jit(opened, keep_unused=True).trace(large, jax.tree.leaves(arguments))
    rules: Any = {"_private_parameters": mlir.LoweringParameters(IMPORT_RULES)} if _TAKES_RULES else {}
    lowered = traced.lower(lowering_platforms=("cpu",), **rules)
    hoisted = private("_lowering.const_args", lowered)  # JAX 0.12 takes the constants of inner functions out too
    constants = [*(hoisted or ()), *large.values()]
    callbacks = (private("_lowering.compile_args", lowered) or {}).get("host_callbacks")
    with_x64 = [functools.partial(_call_with_x64, jax.enable_x64.value, callback) for callback in callbacks or ()]
    code = StableHlo(lowered.compiler_ir("stablehlo"), with_x64)
    inputs = [shape for shape in code.functions["main"].regions[0].shapes if shape != TOKEN]
    lacks_constants = hoisted is None and len(inputs) != len(constants) + len(jax.tree.leaves(arguments))
    if lacks_constants or (callbacks is None and "callback" in code.text()):
        raise Unsupported(f"this function's constants or callbacks cannot be read: use JAX {TESTED_VERSIONS}")
    return code, [np.asarray(x) if isinstance(x, np.ndarray | np.generic) else stored(x) for x in constants]


def _call_with_x64(enabled: bool, callback: Callable[..., Any], *arguments: Any) -> Any:
    """JAX narrows a callback's arguments and results by the setting of the moment, and a module runs under any."""
    with jax.enable_x64(enabled):
        return callback(*arguments)


def jit_options(function: Any) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """The static and the donated positions of a function that `jax.jit` made; None for any other."""
    if not isinstance(function, jax.stages.Wrapped):
        return None
    static, donated = (private(f"_jit_info.{kind}_argnums", function) or () for kind in ("static", "donate"))
    return tuple(static), tuple(donated)


def stored(x: Any) -> Any:
    """A JAX array as a program sees it: a PRNG key is its bits."""
    return jax.random.key_data(x) if jax.numpy.issubdtype(x.dtype, jax.dtypes.prng_key) else x


def keep_conversions(is_kept: Callable[[Any, Any], bool]) -> None:
    """Stop traces from folding the conversion of a constant to a type, wherever `is_kept(constant, type)`."""
    if (rules := private("jax._src.interpreters.partial_eval:const_fold_rules")) is None:
        warnings.warn(f"the rounding of Python scalars will not be examined.{version_hint()}", stacklevel=1)
        return
    primitive = jax.lax.convert_element_type_p
    fold = rules[primitive]
    rules[primitive] = lambda xs, params, avals: (
        None if is_kept(xs[0], params["new_dtype"]) else fold(xs, params, avals)
    )


def accept_as_array(kind: type, aval_of: Callable[[Any], Any], convert: Callable[[Any], Any]) -> None:
    """Let JAX's primitives and jitted functions take objects of this class, as what `convert` makes of them."""
    if (avals := private("jax._src.core:pytype_aval_mappings")) is not None:
        avals[kind] = aval_of
    if register := private("jax._src.dtypes:register_canonicalize_value_handler"):
        register(kind, convert)


def convert_indices(convert: Callable[[Any], Any]) -> None:
    """Pass each index of `x[...]` and `x.at[...]` through `convert`. JAX reads them by class, and has no hook."""
    if read := private("jax._src.numpy.indexing:NDIndexer.from_raw_indices"):
        indexer = private("jax._src.numpy.indexing:NDIndexer")
        indexer.from_raw_indices = lambda indices, *args, **kwargs: read(convert(indices), *args, **kwargs)


def trace_settings() -> Any:
    """All of JAX's settings that may change a trace, as a key. If they cannot be read, no two keys are equal."""
    return _trace_context() if _trace_context else object()


def whole_tracebacks() -> Any:
    """A context in which JAX leaves its own frames in tracebacks."""
    return contextlib.nullcontext() if _traceback_filtering is None else _traceback_filtering("off")


@dataclass(frozen=True, eq=False, repr=False)
class _JaxCalls:
    """A program of one function. Each of its custom calls holds the number of the JAX function that stands for it."""

    bytecode: bytes
    results: Sequence[Shape]
    callbacks: Sequence[Callable[..., Any]]

    def __repr__(self) -> str:
        return f"<module giving {Shape.tuple_of(self.results)}>"


def jitted(program: StableHlo, results: Sequence[Shape], callbacks: Sequence[Callable[..., Any]]) -> Callable[..., Any]:
    """A JAX function whose lowering is the body of `program`, so that XLA fuses and shards it with its caller."""
    call = _JaxCalls(program.bytecode(), results, callbacks)

    def minormajor(*leaves: Any) -> Any:
        return _module_p.bind(*leaves, call=call)

    return jax.jit(minormajor)


def _aval(shape: Shape) -> Any:
    return jax.core.ShapedArray(shape.dims, shape.dtype)


def _lower_module(context: Any, *operands: Any, call: _JaxCalls) -> list[Any]:
    module = ir.Module.parse(call.bytecode)
    block = module.body.operations[0].regions[0].blocks[0]
    for argument, operand in zip(block.arguments, operands):
        argument.replace_all_uses_with(operand)
    *body, end = [op.operation for op in block.operations]
    for op in body:
        ir.InsertionPoint.current.insert(op.detach_from_parent())
    for op in body if call.callbacks else ():
        _lower_callbacks(context, op, call)
    return list(end.operands)


def _lower_callbacks(context: Any, op: Any, call: _JaxCalls) -> None:
    for inner in [inner.operation for region in op.regions for block in region for inner in block]:
        _lower_callbacks(context, inner, call)
    if op.name == "stablehlo.custom_call" and "number" in op.attributes:  # a layout's pin has none
        inputs, outputs = ([_aval(shape_of_type(x.type)) for x in values] for values in (op.operands, op.results))
        with ir.InsertionPoint(op), jax.enable_x64():
            lowering = mlir.lower_fun(call.callbacks[op.attributes["number"].value], multiple_results=True)
            values = lowering(context.replace(avals_in=inputs, avals_out=outputs), *op.operands)
        for result, value in zip(op.results, values):
            result.replace_all_uses_with(value)
        op.erase()


def _batch_module(operands: Sequence[Any], axes: Sequence[int | None], *, call: _JaxCalls) -> tuple[Any, list[int]]:
    mapped = {at: jax.numpy.moveaxis(operands[at], axis, 0) for at, axis in enumerate(axes) if axis is not None}
    results = jax.lax.map(lambda xs: _module_p.bind(*(xs.get(*x) for x in enumerate(operands)), call=call), mapped)
    return results, [0] * len(results)


def _eagerly(*leaves: Any, call: _JaxCalls) -> Any:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(_module_p.bind, call=call))(*leaves)


def _refuse_derivative(*_: Any, call: _JaxCalls) -> NoReturn:
    raise Unsupported("JAX cannot differentiate a module: take the gradient first, as in mm.from_jax(jax.grad(f), x)")


_module_p = type(jax.lax.iota_p)("minormajor")  # a `Primitive`, without the import of `jax.extend`
_module_p.multiple_results = True
_module_p.def_abstract_eval(lambda *_, call: [_aval(shape) for shape in call.results])
_module_p.def_impl(_eagerly)
mlir.register_lowering(_module_p, _lower_module, cacheable=False)
batching.primitive_batchers[_module_p] = _batch_module
ad.primitive_jvps[_module_p] = _refuse_derivative
