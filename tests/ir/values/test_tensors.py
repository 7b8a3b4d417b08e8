"""Tensors, their allocator, and the flat forms of strings and resources."""

import copy
import gc
import math
import mmap
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import minormajor as mm
from minormajor import Tensor
from minormajor.ir.types import dtypes
from minormajor.ir.values.resources import resource_in
from minormajor.ir.values.tensor import may_reuse


def aligned_bytes(count, offset=0):
    return np.asarray(Tensor(np.arange(count + offset), "u8"))[offset:]


def numpy_exports(dtype):
    """Newer versions of NumPy export more types."""
    try:
        np.zeros(1, dtype).__dlpack__()
    except BufferError:
        return False
    return True


def test_allocation_is_aligned_and_counted():
    gc.collect()
    before, _ = Tensor.memory_usage(reset_peak=True)
    tensor = Tensor.allocate("f32[10,30]{0,1}")
    view = np.asarray(tensor)[2:]
    assert (tensor.dtype, tensor.dims, tensor.size, tensor.nbytes, tensor.alignment) == ("f4", (10, 30), 300, 1200, 64)
    assert view.strides == (4, 40) and not view.any()
    del tensor
    assert Tensor.memory_usage() == (before + 1200, before + 1200)
    del view
    assert Tensor.memory_usage() == (before, before + 1200)


def test_wrap_releases_once_when_the_last_view_dies():
    memory, released = aligned_bytes(30), []
    tensor = Tensor.wrap(memory, "u8[2,3]{0,1}", lambda: released.append(1))
    views = [np.asarray(tensor).T[1:], tensor.bitcast("s16[3]"), np.from_dlpack(tensor)]
    assert np.asarray(tensor).tolist() == [[0, 2, 4], [1, 3, 5]]
    assert all(np.shares_memory(np.asarray(view), memory) for view in views)
    del tensor
    while views:
        assert not released
        views.pop()
    assert released == [1]


def test_release_may_close_the_buffer():
    for shape in ("f32[4]", "string[0]"):
        pages = mmap.mmap(-1, 4096)
        Tensor.wrap(pages, shape, pages.close)
        assert pages.closed


def test_misaligned_memory_is_copied_and_released_at_once():
    memory, released = aligned_bytes(8, offset=1), []
    tensor = Tensor.wrap(memory, "u32[2]", lambda: released.append(1))
    assert released == [1] and tensor.to_bytes() == memory.tobytes() and tensor.alignment == 64
    assert not np.shares_memory(np.asarray(tensor), memory)
    del tensor
    assert released == [1]


def test_read_only_memory_stays_so():
    memory = aligned_bytes(4)
    memory.flags.writeable = False
    assert not np.asarray(Tensor.wrap(memory, "f32[]")).flags.writeable


@pytest.mark.parametrize("share", [np.asarray, np.from_dlpack, lambda tensor: tensor.bitcast("u8[8]")])
def test_only_unshared_memory_of_its_own_is_reused(share):
    tensor = Tensor([1, 2], "f32")
    sharer = share(tensor)
    assert not may_reuse(tensor)
    del sharer
    assert may_reuse(tensor)
    assert not may_reuse(Tensor.wrap(aligned_bytes(8), "f32[2]"))


@pytest.mark.parametrize("dtype", dtypes.NUMERIC, ids=str)
@pytest.mark.parametrize("dims", [(), (2, 0), (2, 3)])
def test_bytes_and_dlpack_round_trip(dtype, dims):
    tensor = Tensor(np.arange(1, math.prod(dims) + 1).reshape(dims), dtype, layout=range(len(dims)))
    twins = [Tensor.wrap(tensor.to_bytes(), tensor.shape), copy.deepcopy(tensor), tensor.bitcast(tensor.shape)]
    if numpy_exports(dtype):
        twins.append(Tensor.from_dlpack(tensor))
        assert np.shares_memory(np.asarray(twins[-1]), np.asarray(tensor)) == bool(tensor.size)
    else:
        with pytest.raises(mm.Error, match="DLPack"):
            np.from_dlpack(tensor)
    assert all(mm.Literal(twin) == mm.Literal(tensor) for twin in twins)


def test_dlpack_copies_what_is_not_dense():
    assert np.asarray(Tensor.from_dlpack(np.arange(6)[::-2])).tolist() == [5, 3, 1]


def test_strings_have_tensorflows_flat_form():
    tensor = Tensor([["ab", b"\0"], ["x" * 200, ""]])
    flat = struct.pack("<4Q", 0, 3, 5, 207) + b"\2ab\1\0\xc8\1" + b"x" * 200 + b"\0"
    assert (tensor.to_bytes(), tensor.nbytes) == (flat, len(flat))


@given(st.lists(st.binary(max_size=300), max_size=5))
def test_strings_round_trip(strings):
    tensor = Tensor(strings, "string")
    assert np.asarray(Tensor.wrap(tensor.to_bytes(), tensor.shape)).tolist() == strings
    for string in strings:
        assert Tensor.decode_string(Tensor.encode_string(string) + b"more") == (string, Tensor.encoded_size(string))


@settings(max_examples=200)
@given(st.lists(st.integers(0, 12) | st.integers(0, 2**64 - 1), max_size=3), st.binary(max_size=14), st.integers(0, 3))
def test_fuzzed_bytes_decode_or_raise_our_error(offsets, body, count):
    for data, shape in [
        (np.array(offsets, "<u8").tobytes() + body, f"string[{count}]"),
        (b"\x1a\1a" + body, "resource[]"),
    ]:
        try:
            tensor = Tensor.wrap(data, shape)
        except mm.Error:
            continue
        assert Tensor.wrap(tensor.to_bytes(), shape).to_bytes() == tensor.to_bytes()


def test_a_parsed_resource_finds_its_state():
    handle = Tensor.resource("n", "c", hash_code=300)
    assert handle.to_bytes() == b"\x12\1c\x1a\1n\x20\xac\2"
    resource_in(np.asarray(handle)).state["count"] = 1
    assert resource_in(np.asarray(Tensor.wrap(handle.to_bytes(), "resource[]"))).state == {"count": 1}
    assert resource_in(np.asarray(Tensor.resource("n"))).state == {}


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: Tensor.wrap(bytes(7), "f32[2]"), "too short"),
        (lambda: Tensor.wrap(np.arange(8)[::2], "u8[2]"), "contiguous"),
        (lambda: Tensor.wrap([1, 2], "u8[2]"), "buffer"),
        (lambda: Tensor.wrap(bytes(8), "f32[?]"), "known sizes"),
        (lambda: Tensor.wrap(bytes(8), "(f32[])"), "an array"),
        (lambda: Tensor.wrap(bytes(8), "f32[]", release=3), "callable"),
        (lambda: Tensor.allocate("f32[1000000,1000000,1000]"), "too large"),
        (lambda: Tensor.allocate("string[1000000,1000000,1000]"), "too large"),
        (lambda: Tensor.allocate("f32[3]").bitcast("f64[2]"), "12 and 16 bytes"),
        (lambda: Tensor([b"a"]).bitcast("u64[1]"), "no fixed bits"),
        (lambda: Tensor.wrap(bytes(15), "string[2]"), "table is too short"),
        (lambda: Tensor.wrap(struct.pack("<Q", 2**63) + b"\0", "string[1]"), "out of range"),
        (lambda: Tensor.wrap(bytes(8) + b"\x80", "string[1]"), "cut short"),
        (lambda: Tensor.wrap(bytes(8) + b"\3ab", "string[1]"), "past the end"),
        (lambda: Tensor.decode_string(b"\xff" * 11), "past 64 bits"),
        (lambda: Tensor.wrap(b"\x1a\5a", "resource[]"), "malformed resource"),
        (lambda: Tensor.wrap(b"\x1a\1a", "resource[1]"), "must be a scalar"),
        (lambda: Tensor(np.asarray(Tensor.resource("r")).reshape(1)), "must be a scalar"),
        (lambda: Tensor(np.zeros((), dtypes.RESOURCE)), "malformed resource"),
        (lambda: np.asarray(Tensor.uninitialized("f32[2]")), "uninitialized"),
        (lambda: np.from_dlpack(Tensor.uninitialized("f32[2]")), "uninitialized"),
        (lambda: Tensor.uninitialized("f32[2]").to_bytes(), "uninitialized"),
        (lambda: Tensor.from_dlpack([1]), "DLPack"),
    ],
)
def test_refusals(action, message):
    with pytest.raises(mm.Error, match=message):
        action()
