"""XLA's executables for modules that call our code. XLA takes up to 10 ms to compile one call, and 0.5 ms to load it.

So an executable is kept, in memory and on disk, as a *template* for every module that differs only in its handles.
Those all have as many digits, and each stands in the serialized executable as text, where it is simply replaced.
"""

from __future__ import annotations

import copy
import hashlib
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from ....runtime.host.deputy import Deputy
from ....runtime.host.disk_cache import Entry
from ....runtime.xla.callables import the_handler
from ..bridge.mlir_api import ir, note_size, recent_context
from .stored import platform_key

_HANDLE = re.compile(rb"(?<=program = )\d{19}")
_MOST_TEMPLATES = 4096  # in memory, at some 5 kB each
_LARGEST_IN_MEMORY = 1 << 16  # bytes

_templates: dict[bytes, bytes] = {}
_stub_compiler = Deputy("minormajor-stubs")


class Request(NamedTuple):
    """What JAX has asked to be compiled."""

    backend: Any
    module: Any
    devices: Any
    options: Any
    callbacks: Sequence[Callable[..., Any]]

    @property
    def name(self) -> str:
        return self.module.operation.attributes["sym_name"].value.removeprefix("jit_")

    def compile(self, module: Any, callbacks: Sequence[Any] = ()) -> Any:
        """Past JAX's own cache on disk, which would keep a handle that means nothing to the next process."""
        return self.backend.compile_and_load(module, self.devices, self.options, host_callbacks=list(callbacks))

    def without_passes(self) -> Request:
        options = copy.deepcopy(self.options)
        options.env_option_overrides += [("xla_disable_all_hlo_passes", True)]
        return self._replace(options=options)


class Template:
    """The place of one module's executable. `outline` is the module's text, or all that decides it."""

    def __init__(self, request: Request, outline: bytes, has_passes: bool = True) -> None:
        self._request = request
        self._has_passes = has_passes
        self._handles = list(dict.fromkeys(_HANDLE.findall(outline)))
        settings = repr((has_passes, [device.id for device in request.devices])).encode()
        parts = [platform_key(), settings, request.options.SerializeAsString(), self._anonymous(outline)]
        self._key = hashlib.sha256(b"\0".join(parts)).digest()

    def _anonymous(self, content: bytes) -> bytes:
        return _swapped(content, self._handles, self._placeholders)

    @property
    def _placeholders(self) -> list[bytes]:
        return [b"%019d" % (10**18 + number) for number in range(len(self._handles))]

    def load(self) -> Any:
        """None if there is no such template."""
        content = _templates.get(self._key)
        if content is None and (entry := Entry.of([b"executable", self._key])):
            content = entry.read()
        if content is None:
            return None
        self._remember(content)
        backend, _, devices, options, _ = self._request
        content = _swapped(content, self._placeholders, self._handles)
        holders = {handle: the_handler().holders(int(handle)) for handle in self._handles}
        try:  # if XLA stops storing handles as text, that must cost only time
            executable = backend.deserialize_executable(content, devices, options)
        except jax.errors.JaxRuntimeError:
            return None
        return executable if all(the_handler().holders(int(x)) > before for x, before in holders.items()) else None

    def compile(self, module: Any) -> Any:
        executable = (self._request if self._has_passes else self._request.without_passes()).compile(module)
        try:
            content = self._anonymous(self._request.backend.serialize_executable(executable))
        except jax.errors.JaxRuntimeError:
            return executable
        self._remember(content)
        if entry := Entry.of([b"executable", self._key]):
            entry.write(content)
        return executable

    def begin(self, write: Callable[[], bytes]) -> Callable[[], Any]:
        """Gives what waits for the executable. Only compiling takes another thread, since loading holds the GIL."""
        if executable := self.load():
            return lambda: executable
        text = write()
        return _stub_compiler.submit(lambda: self.compile(_parsed(text))).result

    def _remember(self, content: bytes) -> None:
        if len(content) <= _LARGEST_IN_MEMORY and len(_templates) < _MOST_TEMPLATES:
            _templates[self._key] = content


def _parsed(text: bytes) -> Any:
    note_size(context := recent_context(), len(text))
    return ir.Module.parse(text, context)


def _swapped(content: bytes, old: Sequence[bytes], new: Sequence[bytes]) -> bytes:
    replacements = dict(zip(old, new))
    return _HANDLE.sub(lambda found: replacements.get(found[0], found[0]), content)
