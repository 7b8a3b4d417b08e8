"""Takes over one program that JAX is about to compile: all of it if we can, and otherwise its segments."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import re
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ....ir.support.errors import Unsupported
from ....runtime.xla.callables import XlaCallable, the_handler
from ..bridge.mlir_api import ir, note_size, passmanager
from . import analyses, log, stored, stubs
from .executables import Request, Template
from .partitioning import per_device
from .segments import Cutter, copy_of, entry_block, functions_of, is_marked_call, ops_of
from .state import switch
from .stored import Built, Source
from .stubs import Manner, Stub

_MOST_IN_A_KEY = 1 << 21  # elements of a constant. To print a larger one would take longer than to run the passes.
_PLUMBING = ("func.return", "stablehlo.constant", "sdy.sharding_constraint")
_HEADINGS = re.compile(rb"^(module |  sdy\.mesh |  func\.func public @main\().*\n", re.MULTILINE)

_alive: weakref.WeakValueDictionary[object, XlaCallable] = weakref.WeakValueDictionary()


class Outcome(NamedTuple):
    executable: Any  # None if the program is left to XLA as it is
    runner: str
    reason: str


def take_over(request: Request, wants_all: bool, refuse: Callable[[Exception], str]) -> Outcome:
    """`refuse` is told why a segment stays with XLA, and gives that in words."""
    stubs.register_handler()
    main = functions_of(request.module)["main"]
    is_wanted = wants_all or all(op.name in _PLUMBING or is_marked_call(op) for op in ops_of(entry_block(main)))
    if is_wanted and len(request.devices) == 1:
        with contextlib.suppress(Unsupported), _handles() as new_handle:  # the segments will show what we lack
            return _whole(request, main, new_handle())
    with _handles() as new_handle:
        return _in_segments(request, wants_all, new_handle, refuse)


@contextlib.contextmanager
def _handles() -> Iterator[Callable[[], int]]:
    """Afterwards only XLA's executables keep their programs alive."""
    reserved: list[int] = []

    def new_handle() -> int:
        reserved.append(the_handler().reserve())
        return reserved[-1]

    try:
        yield new_handle
    finally:
        for handle in reserved:
            the_handler().hand_over(handle)


def _compiling() -> Any:
    """Only a program that is not on disk needs the compiler."""
    stored.open_front_door()
    from . import compiling

    return compiling


def _text(module: Any) -> bytes | None:
    text = module.operation.get_asm(binary=True, large_elements_limit=_MOST_IN_A_KEY, assume_verified=True)
    return None if b"dense_resource<" in text else text


def _loaded(
    request: Request, source: Source, callers: int = 1, before_compiling: Callable[[], None] = lambda: None
) -> tuple[Built, XlaCallable, str]:
    """And a remark for the summary."""
    if switch.build:
        built = switch.build(request.name, source)
        return built, XlaCallable(built.artifact, built.host_steps, callers), ""
    key = source.digest, source.name, (*source.donations.items(),), (*source.callbacks,), callers
    if source.digest and (code := _alive.get(key)):
        return Built(code.program.artifact, code.program.host_steps), code, "it shares an equal program's code"
    entry = stored.entry_for(source)
    built = entry and stored.read(entry, source.callbacks)
    remark = "its code was on disk" if built else ""
    if not built:
        before_compiling()
        built = _compiling().compiled(source)
        if entry:
            stored.write(entry, built, source.callbacks)
    code = _alive[key] = XlaCallable(built.artifact, built.host_steps, callers)
    return built, code, remark


def _digest(module: Any, main: Any) -> bytes | None:
    """Of all that decides our code. JAX compiles again when an argument's placement changes, but we need not."""
    text = _text(module)
    if text:
        note_size(module.context, len(text))
    signature = str(main.attributes["function_type"]).encode()
    return text and hashlib.sha256(signature + _HEADINGS.sub(b"", text)).digest()


def _whole(request: Request, main: Any, handle: int) -> Outcome:
    """XLA compiles the stub that the program is likely to need, while we compile the program."""
    stub = Stub(request.module, main)

    @functools.cache
    def executable(donations: tuple[tuple[int, int], ...], is_asynchronous: bool) -> Any:
        call = handle, Manner(dict(donations), is_asynchronous), bool(request.callbacks)
        if stub.is_plain(dict(donations)):
            return Template(request, stub.outline(*call), has_passes=False).begin(lambda: stub.text(*call))
        text = stub.text(*call)
        return Template(request, text).begin(lambda: text)

    def begin_likely_stub() -> None:
        if likely := stub.likely_manner():
            executable(tuple(likely.donations.items()), likely.is_asynchronous and not request.callbacks)

    source = Source(request.module, _digest(request.module, main), "main", request.callbacks, stub.donations)
    built, code, remark = _loaded(request, source, before_compiling=begin_likely_stub)
    if not stub.can_alias(built.donations):
        built, code, remark = _loaded(request, source._replace(donations={}))
    the_handler().assign(handle, code)
    manner = Manner.of(built)
    loaded = executable(tuple(sorted(manner.donations.items())), manner.is_asynchronous)()
    analyses.describe(loaded, request, [code])
    return Outcome(loaded, log.OURS, remark)


def _executable(request: Request, module: Any) -> Any:
    """XLA's, from the cache if it can be kept there."""
    if request.callbacks or not (text := _text(module)):
        return request.compile(module, request.callbacks)
    template = Template(request, text)
    return template.load() or template.compile(module)


def _in_segments(
    request: Request, wants_all: bool, new_handle: Callable[[], int], refuse: Callable[[Exception], str]
) -> Outcome:
    def cut(module: Any) -> tuple[Any, Cutter]:
        with module.context:
            cutter = Cutter(module, len(request.devices), lambda call: _compiling().serves(request.callbacks, call))
            cutter.cut(wants_all)
        return module, cutter

    module, cutter = cut(copy_of(request.module))  # JAX may compile its own again, or print it
    if wants_all and cutter.has_shared_work and (partitioned := per_device(request, _text(request.module))):
        module, cutter = cut(partitioned)
    digest = _digest(module, functions_of(module)["main"])
    local_devices = len(request.devices.addressable_device_list)
    reasons = [f"XLA runs {', '.join(cutter.left_to_xla)}"] if cutter.left_to_xla else []
    segments = {}
    for call in cutter.calls:
        try:
            source = Source(module, digest, call.attributes["callee"].value, request.callbacks, {})
            built, code, _ = _loaded(request, source, local_devices)
            segments[call] = Manner.of(built), code
        except Exception as error:
            reasons.append(refuse(error))
    if cutter.has_shared_work:
        reasons.append(f"XLA partitions it among {len(request.devices)} devices")
    elif not wants_all:
        reasons.append("XLA runs what lies outside `minormajor.jax.jit`")
    if not segments:
        if reasons:
            return Outcome(None, log.XLA, "; ".join(reasons))
        return Outcome(_executable(request, request.module), log.XLA, "it only moves data")
    with module.context:
        for call, (manner, code) in segments.items():
            the_handler().assign(handle := new_handle(), code)
            with ir.InsertionPoint(call), call.location:
                kinds = [result.type for result in call.results]
                results = stubs.call(handle, list(call.operands), kinds, manner, cutter.has_effects(call))
            for old, new in zip(call.results, results):
                old.replace_all_uses_with(new)
        for call in segments:
            call.erase()
        passmanager.PassManager.parse("builtin.module(symbol-dce)").run(module.operation)
    executable = _executable(request, module)
    analyses.describe(executable, request, [code for _, code in segments.values()])
    return Outcome(executable, log.BOTH if reasons else log.OURS, "; ".join(reasons))
