"""Turns a program on sharded arrays into the one that each device runs, as if the user had written `shard_map`.

Shardy decides how every array is sharded, and XLA's partitioner writes one device's program, with its collectives. XLA
offers no way to run that alone. So we have it dump the module after that pass, and end the compilation early with a
custom call that nothing implements. The result goes inside a manual computation, where `segments` can cut it.
"""

from __future__ import annotations

import contextlib
import copy
import re
import tempfile
from pathlib import Path
from typing import Any

import jax
import jaxlib.version

from ....runtime.host.disk_cache import Entry
from ..bridge.mlir_api import ir, passmanager
from .executables import Request
from .segments import bytecode_of, copy_of, entry_block, functions_of, marks_of, nested, ops_of

_SHARDING = "sdy.sharding"
_STOP = "minormajor.stop"
_PASS = "spmd-partitioning"
_AXIS = re.compile(r'"(?:[^"\\]|\\.)*"(?==)')


def per_device(request: Request, text: bytes | None) -> Any:
    """A new module, or None if the program is one to leave to XLA. `text` is the request's module's."""
    settings = jaxlib.version.__version__.encode(), request.options.SerializeAsString()
    entry = text and Entry.of([b"partitioned", *settings, text])
    if entry and (content := entry.read()):
        return ir.Module.parse(content, request.module.context)
    try:
        with request.module.context, ir.Location.unknown():
            module = _per_device(request)
    except (ir.MLIRError, jax.errors.JaxRuntimeError):
        return None
    if entry and module:
        entry.write(bytecode_of(module))
    return module


def _per_device(request: Request) -> Any:
    """None if it has a token, a callback or several meshes."""
    module = copy_of(request.module)
    meshes = [op for op in ops_of(module.body) if op.name == "sdy.mesh" and _AXIS.search(str(op.attributes["mesh"]))]
    main = functions_of(module)["main"]
    kind = main.attributes["function_type"].value
    are_arrays = all(isinstance(x, ir.RankedTensorType) for x in (*kind.inputs, *kind.results))
    if request.callbacks or len(meshes) != 1 or not are_arrays:
        return None
    (mesh,) = meshes
    symbol = str(ir.FlatSymbolRefAttr.get(mesh.attributes["sym_name"].value))
    propagated = copy_of(module)  # XLA would not take this one, but it tells how arguments and results are sharded
    passmanager.PassManager.parse("builtin.module(sdy-propagation-pipeline)").run(propagated.operation)
    decided = functions_of(propagated)["main"]
    inputs = _pin_shardings(main, decided, "arg_attrs", kind.inputs, symbol)
    outputs = _pin_shardings(main, decided, "res_attrs", kind.results, symbol)
    if local := _partitioned(request, module):
        axes = ", ".join(_AXIS.findall(str(mesh.attributes["mesh"])))
        _wrap(local, module, mesh, _manual_attributes(inputs, outputs, axes))
        local.operation.verify()
    return local


def _pin_shardings(main: Any, decided: Any, side: str, kinds: Any, mesh: str) -> list[str]:
    """An array of which nothing is said is replicated. Gives each sharding as text."""
    marks = marks_of(decided, side) or [{} for _ in kinds]
    for each, kind in zip(marks, kinds):
        if _SHARDING not in each or f"{mesh}," not in str(each[_SHARDING]):
            each[_SHARDING] = ir.Attribute.parse(f"#sdy.sharding<{mesh}, [{', '.join(['{}'] * kind.rank)}]>")
    main.attributes[side] = ir.ArrayAttr.get(list(map(ir.DictAttr.get, marks)))
    return [str(each[_SHARDING]).removeprefix("#sdy.sharding") for each in marks]


def _manual_attributes(inputs: list[str], outputs: list[str], axes: str) -> dict[str, Any]:
    return {
        "in_shardings": ir.Attribute.parse(f"#sdy.sharding_per_value<[{', '.join(inputs)}]>"),
        "out_shardings": ir.Attribute.parse(f"#sdy.sharding_per_value<[{', '.join(outputs)}]>"),
        "manual_axes": ir.Attribute.parse(f"#sdy<manual_axes{{{axes}}}>"),
    }


def _set_results(function: Any, values: list[Any]) -> None:
    block = entry_block(function)
    ops_of(block)[-1].erase()
    ir.Operation.create("func.return", operands=values, ip=ir.InsertionPoint(block))
    kind = ir.FunctionType.get([x.type for x in block.arguments], [x.type for x in values])
    function.attributes["function_type"] = ir.TypeAttr.get(kind)


def _partitioned(request: Request, module: Any) -> Any:
    """One device's module, from XLA's dump. Its last result is that of the custom call which stopped XLA."""
    from jax.extend.mlir import hlo_to_stablehlo  # which is slow to import

    doomed = copy_of(module)
    main = functions_of(doomed)["main"]
    end = ops_of(entry_block(main))[-1]
    attributes = {"call_target_name": ir.StringAttr.get(_STOP), "api_version": ir.Attribute.parse("4 : i32")}
    scalar = ir.Type.parse("tensor<f32>")
    stop = ir.Operation.create("stablehlo.custom_call", [scalar], [], attributes, ip=ir.InsertionPoint(end))
    _set_results(main, [*end.operands, *stop.results])
    main.attributes["res_attrs"] = ir.ArrayAttr.get([*main.attributes["res_attrs"], ir.DictAttr.get({})])
    options = copy.deepcopy(request.options)
    options.executable_build_options.allow_spmd_sharding_propagation_to_parameters = [False]
    options.executable_build_options.allow_spmd_sharding_propagation_to_output = [False]
    with tempfile.TemporaryDirectory() as folder:
        dumping = {"xla_dump_to": folder, "xla_dump_hlo_pass_re": _PASS, "xla_dump_hlo_as_proto": True}
        plain_groups = "xla_enable_rgv3_materialization", False  # lists of devices, and not axes of a mesh of XLA's own
        options.env_option_overrides += [*dumping.items(), plain_groups]
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            request._replace(options=options).compile(doomed)
        dumps = [file.read_bytes() for file in Path(folder).glob(f"*after_{_PASS}*.pb")]
    return ir.Module.parse(hlo_to_stablehlo(_first_field(dumps[0]))) if dumps else None


def _first_field(message: bytes) -> bytes:
    """Of a protocol buffer: a tag, a length in groups of seven bits, and then that many bytes."""
    digits = next(count for count, byte in enumerate(message[1:], 1) if byte < 0x80)
    length = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(message[1 : 1 + digits]))
    return message[1 + digits :][:length]


def _wrap(local: Any, whole: Any, mesh: Any, attributes: dict[str, Any]) -> None:
    """Give one device's module the signature of the whole program."""
    part = functions_of(local)["main"]
    *results, stopped = ops_of(entry_block(part))[-1].operands
    _set_results(part, results)
    stopped.owner.operation.erase()
    for op in [op for op in nested(local.operation) if op.name == "mhlo.copy"]:
        op.results[0].replace_all_uses_with(op.operands[0])
        op.erase()
    for holder, kept in ((part, ("function_type",)), (local.operation, ())):
        for name in [name for name in holder.attributes if name not in kept]:
            del holder.attributes[name]
    part.attributes["sym_name"] = ir.StringAttr.get("minormajor.part")
    part.attributes["sym_visibility"] = ir.StringAttr.get("private")
    for name in whole.operation.attributes:
        local.operation.attributes[name] = whole.operation.attributes[name]

    theirs = functions_of(whole)["main"].attributes
    kind = theirs["function_type"].value
    local_kind = part.attributes["function_type"].value
    with ir.InsertionPoint.at_block_begin(local.body):
        mesh.clone()
        main = ir.Operation.create("func.func", attributes={name: theirs[name] for name in theirs}, regions=1)
    with ir.InsertionPoint(outer := main.regions[0].blocks.append(*kind.inputs)):
        manual = ir.Operation.create(
            "sdy.manual_computation", kind.results, list(outer.arguments), attributes, regions=1
        )
        ir.Operation.create("func.return", operands=list(manual.results))
    with ir.InsertionPoint(inner := manual.regions[0].blocks.append(*local_kind.inputs)):
        callee = {"callee": ir.FlatSymbolRefAttr.get("minormajor.part")}
        call = ir.Operation.create("func.call", local_kind.results, list(inner.arguments), callee)
        ir.Operation.create("sdy.return", operands=list(call.results))
    passmanager.PassManager.parse("builtin.module(symbol-dce)").run(local.operation)
