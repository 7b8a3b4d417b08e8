"""Resource handles: names for the state that stateful ops keep between calls."""

from __future__ import annotations

import threading
import weakref
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..support.errors import BadShape, BadType, BadValue
from ..types.dtypes import RESOURCE
from .strings import as_bytes, encode_string, encode_varint, read_string, read_varint

# TensorFlow's ResourceHandleProto, by field number.
_FIELDS = {1: "device", 2: "container", 3: "name", 4: "hash_code", 5: "type_name"}
# Protobuf's wire types, which are the low three bits of a field's tag.
_VARINT = 0
_LENGTH_PREFIXED = 2


class _ResourceState(dict[str, Any]):
    """A dict that a weak reference can point at."""


_STATES: weakref.WeakValueDictionary[tuple[str, str, str], _ResourceState] = weakref.WeakValueDictionary()
_LOCK = threading.Lock()


@dataclass(frozen=True)
class Resource:
    """Handles with the same device, container and name share one `state`, which lives while any of them does."""

    name: str
    container: str = ""
    device: str = ""
    hash_code: int = 0
    type_name: str = ""
    state: dict[str, Any] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        key = self.device, self.container, self.name
        if not all(isinstance(text, str) for text in (*key, self.type_name)):
            raise BadType(f"a resource's names are text: {self}")
        if not (self.name and isinstance(self.hash_code, int) and 0 <= self.hash_code < 1 << 64):
            raise BadValue(f"a resource needs a name, and a hash code of 64 bits: {self}")
        with _LOCK:
            object.__setattr__(self, "state", _STATES.setdefault(key, _ResourceState()))

    def serialize(self) -> bytes:
        encoded = b""
        for number, name in _FIELDS.items():
            value = getattr(self, name)
            if value and name == "hash_code":
                encoded += encode_varint(number << 3 | _VARINT) + encode_varint(value)
            elif value:
                encoded += encode_varint(number << 3 | _LENGTH_PREFIXED) + encode_string(as_bytes(value))
        return encoded

    @staticmethod
    def parse(data: bytes) -> Resource:
        fields: dict[str, Any] = {"name": ""}
        at = 0
        try:
            while at < len(data):
                tag, at = read_varint(data, at)
                name = _FIELDS.get(tag >> 3)
                if tag < 8 or tag & 7 != (_VARINT if name == "hash_code" else _LENGTH_PREFIXED):
                    raise BadValue(f"it has no field with the tag {tag}")
                value, at = read_varint(data, at) if name == "hash_code" else read_string(data, at)
                if name:
                    fields[name] = value if isinstance(value, int) else value.decode(errors="surrogateescape")
            return Resource(**fields)
        except BadValue as error:
            raise BadValue(f"malformed resource handle: {error.cause}") from None


def resource_array(handle: Resource) -> np.ndarray:
    return np.array((handle,), RESOURCE)


def resource_in(array: np.ndarray) -> Resource:
    require_scalar(array.shape)
    handle = array["resource"].item()
    if not isinstance(handle, Resource):
        raise BadValue(f"malformed resource handle: {handle!r}")
    return handle


def require_scalar(dims: tuple[int | None, ...] | None) -> None:
    if dims:
        raise BadShape(f"a resource handle must be a scalar, and this one has the sizes {list(dims)}")
