"""Where a compiler of ours takes a function over from `jax.jit`. See `internals` for the rest of JAX's internals.

Every transformation of JAX's turns a call of a jitted function into other such calls, and keeps its name. So a mark on
the name is all that it takes to find a function again when it is lowered, whatever has been done to it.
"""

from __future__ import annotations

import collections
import ctypes
import dataclasses
import functools
import inspect
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np
from jax._src import core, pjit, sharding_impls, util
from jax._src import effects as jax_effects
from jax._src.interpreters import mlir, partial_eval
from jax.extend import source_info_util

from ....ir.support.errors import Unsupported
from ....ir.types.shape import TOKEN, Shape
from .internals import IMPORT_RULES, StableHlo, ir, shape_of_type, stablehlo, stored
from .spelling import write_type

MARK = "minormajor:"
TARGET = "minormajor"  # of the custom calls

_TYPED_FFI = 4  # StableHLO's `api_version` for it
_NEEDS_OUT_AVALS = "out_avals" in inspect.signature(mlir.lower_jaxpr_to_fun).parameters  # JAX 0.10 has none

name_of = util.fun_name
hide_from_tracebacks = source_info_util.register_exclusion


class Lowered(NamedTuple):
    """A marked function. `main` has a parameter for each input: a constant, or None for the call's next operand."""

    code: StableHlo
    inputs: Sequence[np.ndarray | None]


@dataclasses.dataclass(frozen=True, eq=False)
class Compiled:
    """What runs a marked function. Tokens aside, it has the function's operands and results, in types of its own."""

    handle: int
    arguments: Sequence[Shape]
    results: Sequence[Shape]
    donors: Mapping[int, int]  # the result that takes the memory of each of these arguments
    owner: object  # of the code, which must outlive every executable that calls it

    def __call__(self) -> None:
        """It passes for a callback, since those alone an executable keeps alive, also while it runs."""

    def __reduce__(self) -> NoReturn:
        raise Unsupported("only this process can run an executable that calls minormajor's code: use `jax.export`")


# From the function's name, what lowers it, and the result that is meant for each donated operand. None is for XLA.
Compiler = Callable[[str, Callable[[], Lowered], tuple[tuple[int, int], ...]], Compiled | None]


def register_handler(address: int) -> None:
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(ctypes.c_void_p(address)), platform="cpu")


def pass_off_as(jitted: Any, function: Callable[..., Any]) -> None:
    """Make what `jax.jit` gave look as if it had been given this function. It and its copies keep that alive."""
    its_own = {name: value for name, value in vars(jitted).items() if not name.startswith("__")}
    functools.update_wrapper(jitted, function)
    vars(jitted).update(its_own)  # the function may be a jitted one, with fields of the same names
    jitted._cache_miss.function = function


def take_over_marked(compiler: Compiler) -> None:
    """From now on it compiles the marked functions that run on one CPU. JAX lowers all else as before."""
    compiled: weakref.WeakKeyDictionary[Any, dict[Any, Compiled | None]] = weakref.WeakKeyDictionary()

    def rule(context: Any, *operands: Any, name: str, jaxpr: Any, **options: Any) -> Any:
        if name.startswith(MARK) and _runs_here(context):
            tokens = [context.tokens_in.get(effect) for effect in _ordered_effects(jaxpr)]
            donations = _donations(operands)
            versions = compiled.setdefault(jaxpr, {})
            if donations not in versions:
                versions[donations] = compiler(name.removeprefix(MARK), lambda: _lower(context, jaxpr), donations)
            if (version := versions[donations]) is not None:
                return _call(context, jaxpr, version, [*tokens, *operands])
            context.module_context = _under_import_rules(context.module_context)  # what it calls goes to XLA with it
        return pjit._pjit_lowering(context, *operands, name=name, jaxpr=jaxpr, **options)

    mlir.register_lowering(pjit.jit_p, rule, cacheable=False)


def _runs_here(context: Any) -> bool:
    """An export is for other processes."""
    module = context.module_context
    axes = module.axis_context
    devices = axes.mesh.size if isinstance(axes, sharding_impls.SPMDAxisContext) else getattr(axes, "num_devices", 0)
    is_portable = module.lowering_parameters.for_export or context.dim_var_values
    return tuple(module.platforms) == ("cpu",) and devices == 1 and not is_portable


def _ordered_effects(jaxpr: Any) -> list[Any]:
    return list(jax_effects.ordered_effects.filter_in(jaxpr.effects))


def _under_import_rules(module: Any, /, **changes: Any) -> Any:
    parameters = module.lowering_parameters
    rules = (*(parameters.override_lowering_rules or ()), *IMPORT_RULES)
    return module.replace(lowering_parameters=dataclasses.replace(parameters, override_lowering_rules=rules), **changes)


def _is_token(value: Any) -> bool:
    return shape_of_type(value.type) == TOKEN


def _donations(operands: Sequence[Any]) -> tuple[tuple[int, int], ...]:
    """The operands that the whole program's caller has donated, each with the result that JAX means it for.

    Tokens are not counted. To write over any other operand would only make XLA copy it first.
    """
    arrays = [operand for operand in operands if not _is_token(operand)]
    function = ir.InsertionPoint.current.block.owner.operation
    if function.name != "func.func" or "arg_attrs" not in function.attributes:
        return ()
    marks = dict(zip(function.regions[0].blocks[0].arguments, function.attributes["arg_attrs"]))
    outputs = [shape_of_type(result) != TOKEN for result in function.attributes["function_type"].value.results]
    counts = collections.Counter(arrays)
    return tuple(
        (at, sum(outputs[: marks[array]["tf.aliasing_output"].value]))
        for at, array in enumerate(arrays)
        if "tf.aliasing_output" in marks.get(array, ()) and counts[array] == 1 and not any(array.uses)
    )


def _lower(context: Any, jaxpr: Any) -> Lowered:
    """In a module of its own. The arrays that the function closes over do not pass through MLIR."""
    caches = dict.fromkeys(("ip", "symbol_table", "lowering_cache", "cached_primitive_lowerings"))
    module = _under_import_rules(context.module_context, module=ir.Module.create(), host_callbacks=[], **caches)
    opened, closed_over = partial_eval.separate_consts(jaxpr)
    hoisted = core.jaxpr_const_args(opened.jaxpr)
    effects = _ordered_effects(jaxpr)
    avals: dict[str, Any] = {"in_avals": [*(aval for _, aval in hoisted), *opened.in_avals]}
    if _NEEDS_OUT_AVALS:
        avals["out_avals"] = opened.out_avals
    mlir.lower_jaxpr_to_fun(module, "main", opened, effects, num_const_args=len(hoisted), **avals)
    constants = [*(value for value, _ in hoisted), *closed_over]
    arrays = [_as_array(value, aval) for value, aval in zip(constants, avals["in_avals"])]
    inputs = [*[None] * len(effects), *arrays, *[None] * len(context.avals_in)]
    return Lowered(StableHlo(module.module, module.host_callbacks), inputs)


def _as_array(constant: Any, aval: Any) -> np.ndarray:
    if aval.dtype == jax.dtypes.float0:
        return np.zeros(aval.shape, bool)
    with jax.ensure_compile_time_eval():
        return np.asarray(stored(constant)) if isinstance(constant, jax.Array) else np.asarray(constant, aval.dtype)


def _call(context: Any, jaxpr: Any, compiled: Compiled, operands: Sequence[Any]) -> list[Any]:
    """Tokens go last among the custom call's operands and results, where the handler does not look."""
    module = context.module_context
    module.add_host_callback(compiled)
    effects = _ordered_effects(jaxpr)
    avals = [*[core.abstract_token] * len(effects), *context.avals_out]
    wanted = [mlir.aval_to_ir_type(module, aval) for aval in avals]
    token_types = [kind for kind, aval in zip(wanted, avals) if aval is core.abstract_token]
    tokens = list(filter(_is_token, operands))
    arrays = [operand for operand in operands if not _is_token(operand)]
    call = mlir.custom_call(
        TARGET,
        operands=[*map(_converted, arrays, map(_type, compiled.arguments)), *tokens],
        result_types=[*map(_type, compiled.results), *token_types],
        operand_layouts=[*map(_row_major, compiled.arguments), *[()] * len(tokens)],
        result_layouts=[*map(_row_major, compiled.results), *[()] * len(token_types)],
        operand_output_aliases=dict(compiled.donors),
        has_side_effect=bool(jaxpr.effects or token_types),
        api_version=_TYPED_FFI,
    )
    call.attributes["backend_config"] = ir.DictAttr.get({"program": mlir.i64_attr(compiled.handle)})
    given = iter(call.results)
    new_tokens = iter(list(call.results)[len(compiled.results) :])
    results = [
        next(new_tokens) if aval is core.abstract_token else _converted(next(given), kind)
        for kind, aval in zip(wanted, avals)
    ]
    if effects:
        context.set_tokens_out(context.tokens_in.update_tokens(mlir.TokenSet(dict(zip(effects, results)))))
    return results[len(effects) :]


def _type(shape: Shape) -> Any:
    return ir.Type.parse(write_type(shape))


def _row_major(shape: Shape) -> list[int]:
    return list(reversed(range(shape.rank)))


def _converted(value: Any, kind: Any) -> Any:
    return value if value.type == kind else stablehlo.convert(kind, value)
