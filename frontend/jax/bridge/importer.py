"""StableHLO to a graph."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ....ir import ops
from ....ir.core.graph import Computation, Instruction, walk
from ....ir.core.registry import DEFAULT, Registry
from ....ir.expansions import with_meaning
from ....ir.expansions.building import as_type
from ....ir.ops.control import branch_number
from ....ir.ops.opaque import MEANINGS
from ....ir.program import control_flow
from ....ir.program.trace import (
    Trace,
    Tracer,
    Value,
    current_trace,
    instruction_of,
    trace_of,
    trace_region,
    type_of,
    unpack,
)
from ....ir.support.errors import NOWHERE, BadValue, Error, Location, TooLarge, Unsupported, called_from, user_location
from ....ir.types import dtypes
from ....ir.types.bounds import is_symbolic
from ....ir.types.tuples import one_or_tuple, pack
from ....ir.values.literal import Literal, borrow, values_of
from . import spelling
from .annotations import Meshes, annotate_entry, annotations_of, opaque_attrs
from .internals import MlirBlock, Operation, StableHlo
from .threefry import as_threefry

MAX_INSTRUCTIONS = 1_000_000  # copied by inlining, which can double a program at each level of calls

_OUR_NAMES = {f"stablehlo.{theirs}": ours for ours, theirs in spelling.OP_NAMES.items()}
_PER_AXIS = {"window_size": 1, "window_stride": 1, "lhs_dilate": 1, "rhs_dilate": 1, "rhs_reversal": 0}
_UNWRITTEN = {"index_vector_dim": 0, "dimension": -1, "is_stable": False, "lower": False}
_DEPRECATED = re.compile(r"stablehlo\.(broadcast|create_token|dot)")
_COLLECTIVE = re.compile(r"stablehlo\.(all_\w+|collective_\w+|cross-replica-sum|reduce_scatter|send|recv|async_\w+)")
_OF_OTHER_DEVICES = ("stablehlo.custom_call", "stablehlo.partition_id", "sdy.manual_computation")
_ANNOTATED = frozenset({"mhlo.frontend_attributes", "mhlo.sharding", "precision_config", "sdy.sharding", "sharding"})

ImportRule = Callable[..., Any]
_RULES: dict[str, ImportRule] = {}


def rule(*names: str) -> Callable[[ImportRule], ImportRule]:
    """How to import ops that the tables do not cover: `(importer, op, *operands)` gives the result, or a list."""

    def register(function: ImportRule) -> ImportRule:
        _RULES.update({name if "." in name else f"stablehlo.{name}": function for name in names})
        return function

    return register


class Importer:
    def __init__(self, program: StableHlo, registry: Registry, keeps_locations: bool = True) -> None:
        self.program = program
        self.registry = registry
        self._values: dict[Any, Value] = {}
        self._imported: dict[Any, tuple[Computation, int] | None] = {}  # with its size; None while it is being read
        self._inlined = 0
        self._has_begun = False
        self._meshes = Meshes(program)
        self._keeps_locations = keeps_locations
        self.is_symbolic = False  # whether its arguments have symbolic sizes, which then decide the dynamic ops
        self.keeps_unknown = False  # as opaque ops, in place of refusing them

    def block(self, block: MlirBlock, arguments: Sequence[Value]) -> list[Value]:
        """Record a block's ops in the current trace. Gives what it returns."""
        trace = current_trace()
        assert trace is not None
        self._has_begun = True
        outer = trace.location or NOWHERE
        self._values.update(zip(block.arguments, [trace.wrap(trace.lift(x)) for x in arguments]))
        for op in block:
            location = op.location if self._keeps_locations else NOWHERE
            here = trace.location = location if location.file else called_from(outer, location)
            operands = [self._operand(value, trace) for value in op.operands]
            if op.name.endswith(".return"):
                return operands
            try:
                results = self._imported_op(op, operands)
            except Error as error:
                if here.file and error.location == user_location():  # or else an inner op has placed it
                    error.location = here
                raise
            except RecursionError:
                raise TooLarge("calls and regions nest too deeply", location) from None
            if not isinstance(results, list):
                results = [results] if len(op.results) == 1 else unpack(results)
            if operands and not _ANNOTATED.isdisjoint(op.attrs):
                self._annotate(op, operands, results)
            self._values.update(zip(op.results, results))
        raise BadValue("a block must end with a return", outer)

    def _imported_op(self, op: Operation, operands: Sequence[Value]) -> Any:
        try:
            return _RULES.get(op.name, Importer.by_table)(self, op, *operands)
        except Unsupported as error:
            is_known = op.name in _RULES or op.name in _OUR_NAMES
            may_be_opaque = not is_known or _COLLECTIVE.fullmatch(op.name) or op.name in _OF_OTHER_DEVICES
            has_meaning = op.attrs.get("call_target_name") in MEANINGS
            if not ((self.keeps_unknown and may_be_opaque) or has_meaning) or isinstance(error, UnknownSize):
                raise
            attrs = with_meaning(opaque_attrs(op, operands, list(map(self.region, op.regions)), error.cause))
            if attrs["refusal"] and not self.keeps_unknown:
                raise Unsupported(attrs["refusal"]) from None
            return ops.opaque(*operands, **attrs)

    def _annotate(self, op: Operation, operands: Sequence[Value], results: Sequence[Value]) -> None:
        """An op that became several leaves what is said of it on the last one."""
        if not results or op.name in ("func.call", "stablehlo.composite") or not isinstance(results[0], Tracer):
            return
        x = instruction_of(results[0])
        if len(results) > 1 and x.op is ops.get_tuple_element:
            x = x.operands[0]
        if x not in map(instruction_of, operands) and len(x.shape.leaves()) == len(results):
            x.annotations = annotations_of(op.attrs, self._meshes)

    def _operand(self, key: Any, trace: Trace) -> Value:
        value = self._values[key]
        if trace_of(value) is not trace and (literal := _literal(value)):  # a region gets its own copy
            return ops.constant(value=literal)
        return value

    def function(self, block: MlirBlock) -> Callable[..., list[Value]]:
        """A block as a Python function. The entry's also keeps what is said of its parameters and results."""
        read = self.block if self._has_begun else self._entry
        return lambda *arguments: read(block, arguments)

    def _entry(self, block: MlirBlock, arguments: Sequence[Value]) -> list[Value]:
        trace = current_trace()
        assert trace is not None
        inputs = [trace.lift(x) for x in arguments]
        functions = self.program.functions
        public = (f for f in functions.values() if f.attrs.get("sym_visibility", "public") == "public")
        main = functions.get("main") or next(public)
        results = self.block(block, list(map(trace.wrap, inputs)))
        is_partitioned = self.program.attrs.get("mhlo.num_partitions", 1) > 1
        for at, attrs in enumerate(main.attrs.get("res_attrs", ()) if is_partitioned else ()):
            if written := annotations_of(attrs, self._meshes):
                results[at] = ops.annotate(results[at], call="Sharding")
                instruction_of(results[at]).annotations = written
        annotate_entry(trace.computation, self.program, main, inputs, self._meshes)
        return results

    def region(self, block: MlirBlock) -> Computation:
        return trace_region(lambda *arguments: pack(self.block(block, arguments)), block.shapes)

    def call(self, name: str, arguments: Sequence[Value]) -> list[Value]:
        """JAX marks the arguments that hold a size or the platform's number. Those stay constants in the callee."""
        if name not in self.program.functions:
            raise BadValue(f"there is no function called {name!r}")
        function = self.program.functions[name]
        if self.is_symbolic:  # any argument may hold a size
            return self.block(function.regions[0], arguments)
        marked = [at for at, marks in enumerate(function.attrs.get("arg_attrs", ())) if "jax.global_constant" in marks]
        fixed = {at: literal for at in marked if (literal := _literal(arguments[at]))}

        def body(*parameters: Value) -> list[Value]:
            return self.block(function.regions[0], [fixed.get(at, x) for at, x in enumerate(parameters)])

        random_bits = as_threefry(self.program, name, arguments, body)
        return random_bits or self._inline(name, (*fixed.items(),), body, arguments)

    def expand(self, op: Operation, arguments: Sequence[Value]) -> list[Value]:
        """Import jaxlib's expansion of an op."""
        if not all(type_of(x).is_static and not is_symbolic(type_of(x)) for x in arguments):
            raise UnknownSize(f"{op.name} needs known sizes")

        def body(*parameters: Value) -> list[Value]:
            program = op.expansion(list(map(type_of, parameters)))
            block = program.functions["main"].regions[0]
            if any(inner.name == op.name for inner in block):
                raise Unsupported(f"the op {op.name} is not supported")
            return Importer(program, self.registry, keeps_locations=False).block(block, parameters)

        variant = op if op.regions or op.name.endswith("_like") else (repr(op.attrs), *op.shapes)
        return self._inline(op.name, variant, body, arguments)

    def _inline(self, name: str, variant: Any, body: Callable[..., Any], arguments: Sequence[Value]) -> list[Value]:
        """A function is read once, and copied to each call. Its ops' lines and scopes lie within the call's."""
        shapes = tuple(map(type_of, arguments))
        key = name, variant, shapes
        trace = current_trace()
        assert trace is not None and trace.location is not None
        if key not in self._imported:
            self._imported[key] = None
            with Trace(location=NOWHERE).active() as callee:
                graph = callee.finish(tuple(body(*map(callee.parameter, shapes))))
            instructions = walk(graph)
            _forget_first_call(instructions, trace.location)
            self._imported[key] = graph, len(instructions)
        if (imported := self._imported[key]) is None:
            raise Unsupported(f"{name} is defined by itself, and recursion is not supported")
        self._inlined += imported[1]
        if self._inlined > MAX_INSTRUCTIONS:
            raise TooLarge(f"inlining the calls makes more than {MAX_INSTRUCTIONS:,} instructions")
        inputs = [trace.wrap(trace.lift(x)) for x in arguments]
        last = next(reversed(trace.computation), None)
        results = control_flow.inline_results(imported[0], inputs)
        placed: dict[tuple[Location, Any], Location] = {}
        for instruction in reversed(trace.computation):
            if instruction is last:
                break
            for copy in walk([instruction]):
                inner = copy.location, copy.location.frames
                if inner not in placed:
                    placed[inner] = called_from(trace.location, copy.location)
                copy.location = placed[inner]
        return results

    def by_table(self, op: Operation, *operands: Value, name: str = "", **attrs: Any) -> Value:
        """Apply the op that `spelling` names, with `attrs` on top of the attributes that it translates."""
        if not (name := name or _OUR_NAMES.get(op.name, "")):
            if op.name.startswith("chlo.") or _DEPRECATED.fullmatch(op.name):
                return self.expand(op, operands)
            kind = "collective" if _COLLECTIVE.fullmatch(op.name) else "op"
            raise Unsupported(f"the {kind} {op.name} is not supported")
        ours = DEFAULT[name]
        for attr in ours.attrs:
            if attr.name in ("dtype", "dims") and attr.name not in attrs:
                attrs[attr.name] = getattr(op.shapes[-1], attr.name)
        if None in (attrs.get("dims") or ()):
            raise UnknownSize(f"{op.name} needs a result of known sizes")
        for field, theirs in spelling.ATTRIBUTES.get(name, {}).items():
            if field not in attrs:
                attrs[field] = _translate(op, field, theirs, operands)
        if ours.region_attrs:
            attrs.update(zip(spelling.REGIONS.get(name, ("to_apply",)), map(self.region, op.regions)))
        return ours(*operands, **attrs)


class UnknownSize(Unsupported):
    """A size that only the arguments of a call could tell."""


def _literal(value: Value) -> Literal | None:
    return instruction_of(value).attrs["value"] if instruction_of(value).op is ops.constant else None


def _forget_first_call(instructions: Sequence[Instruction], call: Location) -> None:
    """JAX's own jitted functions have no lines. When it transforms one, it gives all its ops the stack of that moment,
    and keeps the result for every later call, in other programs too."""
    chains = {x.location.frames for x in instructions} - {()}
    jitted = re.search(r"jit\((\w+)\)+$", call.op_name)
    if jitted and len(chains) == 1 and all(frame.function.split(".")[-1] != jitted[1] for frame in chains.pop()):
        for x in instructions:
            x.location = Location(op_name=x.location.op_name)


def _translate(op: Operation, field: str, theirs: str, operands: Sequence[Value]) -> Any:
    outer, _, inner = theirs.partition(".")
    value = op.attrs.get(outer)
    if value is None and (field in _PER_AXIS or outer == "padding"):
        return (_PER_AXIS.get(field, 0),) * (type_of(operands[0]).rank - 2 * ("conv" in op.name))
    if outer == "padding":
        return tuple(op.attrs[outer][:, int(inner == "high")].tolist())
    if inner and value is not None:
        value = value.get(inner)
    return _UNWRITTEN.get(field, ()) if value is None else value


@rule("constant", "chlo.constant", "arith.constant")
def _constant(importer: Importer, op: Operation) -> Value:
    values = op.constant()
    dims = op.shapes[0].dims
    constant = ops.constant(value=borrow(values))
    return constant if values.shape == dims else ops.broadcast(constant, dims=dims, dimensions=())


@rule("func.call")
def _call(importer: Importer, op: Operation, *arguments: Value) -> list[Value]:
    return importer.call(op.attrs["callee"], arguments)


@rule("chlo.mulhi")
def _high_product(importer: Importer, op: Operation, x: Value, y: Value) -> Value:
    return ops.mulhi(x, y)


@rule("chlo.top_k")
def _top_k(importer: Importer, op: Operation, x: Value) -> Value:
    return ops.topk(x, k=op.attrs["k"], largest=True)


@rule("sdy.sharding_constraint", "sdy.reshard")
def _sharding_constraint(importer: Importer, op: Operation, x: Value) -> Value:
    return ops.annotate(x, call="Sharding")


@rule("sdy.propagation_barrier", "sdy.sharding_group", "tensor.cast")
def _identity(importer: Importer, op: Operation, x: Value) -> list[Value]:
    return [x]


@rule("optimization_barrier")
def _barrier(importer: Importer, op: Operation, *values: Value) -> Value:
    return ops.opt_barrier(pack(values))


@rule("while")
def _while(importer: Importer, op: Operation, *state: Value) -> list[Value]:
    condition, body = op.regions
    return control_flow.while_loop(lambda *xs: importer.block(condition, xs)[0], importer.function(body), state)


@rule("case", "if")
def _case(importer: Importer, op: Operation, index: Value) -> list[Value]:
    """A known index reads one branch alone: the others may be for platforms whose custom calls we lack."""
    branches = [importer.function(branch) for branch in op.regions]
    if literal := _literal(index):
        return branches[branch_number(values_of(literal), len(branches))]()
    return control_flow.switch(index, branches, ())


@rule("convert")
def _convert(importer: Importer, op: Operation, x: Value) -> Value:
    return as_type(x, op.shapes[0].dtype)


@rule("compare")
def _compare(importer: Importer, op: Operation, x: Value, y: Value) -> Value:
    total_order = op.attrs.get("compare_type") == "TOTALORDER" and dtypes.KIND[x.dtype] == "f"
    return ops.compare(x, y, direction=op.attrs["comparison_direction"], total_order=total_order)


@rule("select", "clamp")
def _with_scalars(importer: Importer, op: Operation, *operands: Value) -> Value:
    """HLO's text wants all three operands to have one shape."""
    full = type_of(operands[1])
    if full.rank and full.is_static:
        operands = tuple(x if x.ndim else ops.broadcast(x, dims=full.dims, dimensions=()) for x in operands)
    return importer.by_table(op, *operands)


@rule("dot_general")
def _dot(importer: Importer, op: Operation, *operands: Value) -> Value:
    """An algorithm of one pass rounds the operands to its types. One of several passes aims at full precision."""
    algorithm = op.attrs.get("algorithm", {})
    if algorithm.get("num_primitive_operations") == 1:
        types = (spelling.ELEMENTS.get(algorithm[f"{side}_precision_type"]) for side in ("lhs", "rhs"))
        operands = tuple(x if dtype is None else as_type(x, dtype) for x, dtype in zip(operands, types))
    return importer.by_table(op, *operands)


@rule("sort")
def _sort(importer: Importer, op: Operation, *operands: Value) -> Value:
    return importer.by_table(op, *operands, dimension=op.attrs.get("dimension", -1) % operands[0].ndim)


@rule("reduce", "reduce_window")
def _reduce(importer: Importer, op: Operation, *operands: Value) -> Value:
    """A body may work in wider types than the operands have."""
    return importer.by_table(op, *(as_type(x, shape.dtype) for x, shape in zip(operands, op.shapes * 2)))


@rule("scatter")
def _scatter(importer: Importer, op: Operation, *operands: Value) -> Value:
    shapes = [*op.shapes, type_of(operands[len(op.results)]), *op.shapes]
    return importer.by_table(op, *(as_type(x, shape.dtype) for x, shape in zip(operands, shapes)))


@rule("select_and_scatter")
def _select_and_scatter(importer: Importer, op: Operation, x: Value, *others: Value) -> Value:
    return importer.by_table(op, x, *(as_type(other, op.shapes[0].dtype) for other in others))


@rule("bitcast_convert")
def _bitcast_convert(importer: Importer, op: Operation, x: Value) -> Value:
    """StableHLO's pred is one bit wide, where ours is a byte."""
    (result,) = op.shapes
    if (x.dtype == dtypes.PRED) == (result.dtype == dtypes.PRED):
        return importer.by_table(op, x)
    bits = type_of(x) if x.dtype == dtypes.PRED else result
    word = dtypes.as_dtype(f"u{bits.dims[-1]}")
    last = bits.rank - 1
    places = ops.iota(dtype=word, dims=bits.dims, iota_dimension=last)
    if x.dtype == dtypes.PRED:
        zero = np.zeros((), word)
        shifted = ops.shift_left(as_type(x, word), places)
        packed = ops.reduce(shifted, zero, dimensions=[last], to_apply=trace_region(ops.or_, [type_of(zero)] * 2))
        return ops.bitcast_convert(packed, dtype=result.dtype)
    spread = ops.broadcast(ops.bitcast_convert(x, dtype=word), dims=bits.dims, dimensions=tuple(range(last)))
    one = ops.broadcast(np.ones((), word), dims=bits.dims, dimensions=())
    return as_type(ops.and_(ops.shift_right_logical(spread, places), one), dtypes.PRED)


@rule("rng_bit_generator")
def _random_bits(importer: Importer, op: Operation, state: Value) -> Value:
    return importer.by_table(op, state, algorithm=f"rng_{op.attrs['rng_algorithm'].lower()}")


@rule("replica_id", "partition_id")
def _only_device(importer: Importer, op: Operation) -> Value:
    if op.name.endswith("partition_id") and importer.program.attrs.get("mhlo.num_partitions", 1) > 1:
        raise Unsupported("partition_id is supported on one device alone")
    return ops.constant(value=borrow(np.zeros((), dtypes.U32)))


@rule("infeed")
def _infeed(importer: Importer, op: Operation, token: Value) -> list[Value]:
    shapes = op.shapes[:-1]
    fed, token = unpack(ops.infeed(token, shape=one_or_tuple(shapes)))
    return [*([fed] if len(shapes) == 1 else unpack(fed)), token]


@rule("outfeed")
def _outfeed(importer: Importer, op: Operation, *operands: Value) -> Value:
    return ops.outfeed(pack(operands[:-1]), operands[-1])
