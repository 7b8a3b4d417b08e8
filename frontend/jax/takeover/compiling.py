"""From a function of a StableHLO module to an artifact. A restart finds that on disk, and never imports this file."""

from __future__ import annotations

import contextlib
from typing import Any

from ....ir import ops
from ....ir.core.graph import leaves_in, walk
from ....ir.core.registry import DEFAULT
from ....ir.plan.steps import Plan
from ....ir.program.custom_calls import PYTHON_CALLBACK, UnknownTarget, custom_call
from ....ir.program.program import Program
from ....ir.program.trace import Trace, Value, type_of
from ....ir.support.collector import collector_paused
from ....ir.support.errors import NOWHERE, Error, Unsupported
from ....ir.support.float_mode import in_ieee_mode
from ....ir.types.dtypes import U8
from ....ir.types.shape import TOKEN, Shape, array_shape
from ....ir.types.tuples import one_or_tuple
from ....passes.pipeline import Pipeline
from ....runtime.llvm.engine import host_machine
from ....runtime.native.emitter import emit
from ....runtime.native.lowerings import target_for
from ....runtime.native.slots import host_steps_of
from ..bridge import expansions  # noqa: F401 (it registers its rules)
from ..bridge.importer import Importer, as_type
from ..bridge.internals import StableHlo, shape_of_type
from .stored import Built, Callbacks, Source
from .stubs import in_transit, stays_packed

_LOST_IN_DISPATCH = 1 << 13  # work: even poor code for so little takes less time than JAX takes to call it


def compiled(source: Source) -> Built:
    """The ops' stacks take a third of the import to read. So only a second try has them, if an error may need one."""
    with contextlib.suppress(Error):
        built = built_from(imported(source, keeps_locations=False))
        if all(step.is_callback for step in built.host_steps.values()):
            return built
    return built_from(imported(source))


@in_ieee_mode
@collector_paused()
def built_from(program: Program) -> Built:
    plan = planned(program)
    artifact = emit(plan, hasty_below=_LOST_IN_DISPATCH)
    return Built(artifact, host_steps_of(plan, artifact.manifest.host_steps))


def planned(program: Program) -> Plan:
    program.target = target_for(host_machine())
    Pipeline(program).run(None)
    if program.plan is None or any(leaf.dtype.hasobject for leaf in leaves_in(walk(program.entry))):
        raise Unsupported("it has values that native code cannot hold")
    return program.plan


@in_ieee_mode
@collector_paused()
def imported(source: Source, keeps_locations: bool = True) -> Program:
    """It takes and gives no token: its effects run in its own order, and XLA orders it among other programs."""
    code = StableHlo(source.module, source.callbacks)
    function = code.functions[source.name]
    body = function.regions[0]
    with Trace(location=function.location).active() as trace:

        def operand(shape: Shape) -> Value:
            if shape == TOKEN:
                return ops.after_all()
            if not stays_packed(shape):
                return as_type(trace.parameter(in_transit(shape)), shape.dtype)
            pairs = trace.parameter(in_transit(array_shape(U8, (*shape.dims[:-1], shape.dims[-1] // 2))))
            return ops.reshape(ops.bitcast_convert(pairs, dtype=shape.dtype), dims=shape.dims)

        results = Importer(code, DEFAULT, keeps_locations).block(body, list(map(operand, body.shapes)))
        arrays = [x for x in results if type_of(x) != TOKEN]
        shapes = [in_transit(type_of(x)) for x in arrays]
        program = Program(trace.finish(tuple(as_type(x, shape.dtype) for x, shape in zip(arrays, shapes))))
    program.result_pins = tuple(shape.layout for shape in shapes)
    arguments = program.parameter_shapes
    program.aliased_outputs = {at: result for at, result in source.donations.items() if shapes[result] == arguments[at]}
    program.donated = frozenset(program.aliased_outputs)
    return program


def serves(callbacks: Callbacks, call: Any) -> bool:
    """Whether we have an op for a custom call's target."""
    target = call.attributes["call_target_name"].value
    if target == PYTHON_CALLBACK:
        return bool(callbacks)
    try:
        with Trace(location=NOWHERE).active() as trace:
            operands = [trace.parameter(shape_of_type(x.type)) for x in call.operands]
            custom_call(target, operands, one_or_tuple([shape_of_type(x.type) for x in call.results]), {}, DEFAULT)
    except Error as error:  # it may only lack its attributes
        return not isinstance(error, UnknownTarget)
    return True
