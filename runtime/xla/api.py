"""The structs of XLA's foreign function interface that we use. They are those of jaxlib's xla/ffi/api/c_api.h.

Later versions only add fields at the end.
"""

from __future__ import annotations

from ctypes import c_int32, c_int64, c_size_t, c_void_p
from typing import Any

from ..llvm.structs import struct

MAJOR_VERSION = 0
MINOR_VERSION = 3
ASKS_FOR_METADATA = 1  # the type of an extension
INSTANTIATE = 0  # the stage at which XLA loads an executable

CANCELLED = 1
NOT_FOUND = 5
RESOURCE_EXHAUSTED = 8
INTERNAL = 13


def _extensible(name: str, **fields: Any) -> Any:
    return struct(name, struct_size=c_size_t, extension=c_void_p, **fields)


Version = _extensible("Version", major=c_int32, minor=c_int32)
Metadata = struct("Metadata", struct_size=c_size_t, version=Version, traits=c_int32, state_type=c_int64)
Extension = struct("Extension", struct_size=c_size_t, type=c_int32, next=c_void_p, metadata=c_void_p)
XlaBuffer = _extensible("XlaBuffer", dtype=c_int32, data=c_void_p)
Scalar = struct("Scalar", dtype=c_int32, value=c_void_p)
Buffers = _extensible("Buffers", size=c_int64, types=c_void_p, items=c_void_p)
Attributes = _extensible("Attributes", size=c_int64, types=c_void_p, names=c_void_p, items=c_void_p)
CallFrame = _extensible(
    "CallFrame",
    api=c_void_p,
    context=c_void_p,
    stage=c_int32,
    arguments=Buffers,
    results=Buffers,
    attributes=Attributes,
)
Api = _extensible(
    "Api", version=Version, internal=c_void_p, create_error=c_void_p, unused=c_void_p * 6, set_state=c_void_p
)
CreateError = _extensible("CreateError", message=c_void_p, code=c_int32)
SetState = _extensible("SetState", context=c_void_p, stage=c_int32, type=c_void_p, state=c_void_p)
TypeInfo = _extensible("TypeInfo", deleter=c_void_p)
