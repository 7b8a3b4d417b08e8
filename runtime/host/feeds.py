"""The bounded queues between a running program and the threads that feed it."""

from __future__ import annotations

import contextlib
import math
import numbers
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ...ir import ops
from ...ir.core.graph import walk
from ...ir.ops.feeds import host
from ...ir.program.program import Program
from ...ir.support.context import setting
from ...ir.support.errors import BadShape, BadValue, Error
from ...ir.types.shape import Shape, order_of, shape_of
from ...ir.types.tuples import leaves_of, nest
from ...ir.values import memory
from ...ir.values.arrays import as_array, as_array_like

# A queue is full at either.
MAX_ITEMS = 256
MAX_BYTES = 1 << 30
_GRACE = 1.0  # seconds: how long a wait that begins after a failed run gives the next run to start
_POLL = 0.1  # Ctrl-C does not interrupt a lock on every platform


class FeedTimeout(Error, TimeoutError):
    """A queue stayed full or empty for longer than its caller would wait."""


class RunFailed(Error, RuntimeError):
    """The program that a thread was waiting for has failed."""


class _Queue:
    """The program waits on it for as long as it takes. The host gives up at a timeout, or when a run fails."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self._items: deque[tuple[Any, Shape]] = deque()
        self._bytes = 0
        self._failures = 0
        self._cause = ""
        self._stopped = False

    def has_item(self) -> bool:
        return bool(self._items)

    def has_room(self) -> bool:
        return len(self._items) < MAX_ITEMS and self._bytes < MAX_BYTES

    def next_shape(self) -> Shape:
        return self._items[0][1]

    def push(self, value: Any) -> None:
        shape = shape_of(value)
        self._items.append((value, shape))
        self._bytes += shape.nbytes
        self.changed.notify_all()

    def pop(self) -> Any:
        value, shape = self._items.popleft()
        self._bytes -= shape.nbytes
        self.changed.notify_all()
        return value

    def program_waits(self, ready: Callable[[], bool]) -> None:
        while not ready():
            self.changed.wait(_POLL)

    def host_waits(self, ready: Callable[[], bool], timeout: float | None, problem: str) -> None:
        if timeout is not None and not (isinstance(timeout, numbers.Real) and timeout >= 0):
            raise BadValue(f"a timeout is None or a number of seconds from 0 up, not {timeout!r}")
        limit = math.inf if timeout is None else timeout
        start = time.monotonic()
        failures = self._failures
        while not ready():
            waited = time.monotonic() - start
            if self._failures != failures or (self._stopped and waited >= _GRACE):
                raise RunFailed(f"{problem}, and the run has failed: {self._cause}")
            if waited >= limit:
                raise FeedTimeout(f"timed out after {timeout} s: {problem}")
            self.changed.wait(min(_POLL, limit - waited))

    def start(self) -> None:
        with self.changed:
            self._stopped = False

    def fail(self, error: BaseException) -> None:
        with self.changed:
            self._failures += 1
            self._cause = f"{type(error).__name__}: {error}"
            self._stopped = True
            self.changed.notify_all()


class Infeed:
    """The host's end of `lax.infeed`."""

    def __init__(self, queue: _Queue, shapes: Sequence[Shape]) -> None:
        self._queue = queue
        self._shapes = shapes

    @property
    def layout_vector(self) -> list[int]:
        """The layouts that the program reads. If it takes several shapes, their vectors are joined."""
        return [axis for shape in self._shapes for leaf in shape.leaves() for axis in order_of(leaf)]

    def put(self, x: Any, timeout: float | None = None) -> None:
        """Queue an array, or a tuple of them. One in the program's layout is borrowed until the program has used it."""
        value = self._checked(x)
        with self._queue.changed:
            self._queue.host_waits(self._queue.has_room, timeout, "the infeed is full")
            self._queue.push(value)

    def _checked(self, x: Any) -> Any:
        if not self._shapes:
            raise BadValue("this program has no infeed")
        for shape in self._shapes:
            value = _read_like(x, shape)
            if shape_of(value).is_compatible_with(shape):
                return nest(shape, map(_in_layout, leaves_of(value), shape.leaves()))
        wanted = " or ".join(str(shape.without_layout()) for shape in self._shapes)
        raise BadShape(f"the infeed takes the shape {wanted}, not {shape_of(_read_like(x, self._shapes[0]))}")


class Outfeed:
    """The host's end of `lax.outfeed`."""

    def __init__(self, queue: _Queue, used: bool) -> None:
        self._queue = queue
        self._used = used

    def get(self, timeout: float | None = None) -> Any:
        """The oldest value that the program has sent: an array of the caller's own, or a tuple of them."""
        if not self._used:
            raise BadValue("this program has no outfeed")
        with self._queue.changed:
            self._queue.host_waits(self._queue.has_item, timeout, "the outfeed is empty")
            return self._queue.pop()


class Feeds:
    """Both queues of one laid-out module. They outlive its runs."""

    def __init__(self, program: Program) -> None:
        self._incoming = _Queue()
        self._outgoing = _Queue()
        instructions = walk(program.entry)
        shapes: dict[Shape, Shape] = {}
        for instruction in instructions:
            if instruction.op is ops.infeed:
                fed = instruction.shape.elements[0]
                fed = instruction.attrs["shape"] if fed == fed.without_layout() else fed
                shapes.setdefault(fed.without_layout(), fed)
        self.infeed = Infeed(self._incoming, list(shapes.values()))
        self.outfeed = Outfeed(self._outgoing, any(instruction.op is ops.outfeed for instruction in instructions))

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Serve the feeds of one run. If it fails, the queues keep their items and the host stops waiting."""
        self._incoming.start()
        self._outgoing.start()
        try:
            with setting(host, self):
                yield
        except BaseException as error:
            self._incoming.fail(error)
            self._outgoing.fail(error)
            raise

    def receive(self, shape: Shape) -> Any:
        queue = self._incoming
        with queue.changed:
            queue.program_waits(queue.has_item)
            if not queue.next_shape().is_compatible_with(shape):
                raise BadShape(f"this infeed takes {shape}, but the next value in the queue is {queue.next_shape()}")
            return queue.pop()

    def send(self, value: Any) -> None:
        shape = shape_of(value)
        queue = self._outgoing
        copy = nest(shape, map(memory.copy_of, leaves_of(value), shape.leaves()))
        with queue.changed:
            queue.program_waits(queue.has_room)
            queue.push(copy)


def uses_feeds(program: Program) -> bool:
    return any(instruction.op in (ops.infeed, ops.outfeed) for instruction in walk(program.entry))


def _read_like(x: Any, shape: Shape) -> Any:
    if not shape.is_tuple:
        return as_array_like(x, shape.dtype)
    if isinstance(x, tuple | list) and len(x) == len(shape.elements):
        return tuple(map(_read_like, x, shape.elements))
    return as_array(x)


def _in_layout(array: np.ndarray, leaf: Shape) -> np.ndarray:
    """Always a copy, since the caller may fill its array again before the program has taken this one."""
    return memory.read_only(memory.copy_of(array, shape_of(array).with_layout(leaf.layout)))
