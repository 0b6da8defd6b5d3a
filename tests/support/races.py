"""A race detector for the simulated GPU, which computes everything at once and so never shows a race by itself.

Each stream, and the host, has a vector clock: how much of each stream's work is sure to be done before its next piece.
Two uses of the same bytes, one of them a write, race if neither is sure to be done first, whatever the timing.
"""

import collections
import itertools
from typing import NamedTuple

from comfy_nibble.tests.support.fake_driver import Kind

HOST = None  # in the place of a stream: the host does it now, and queues nothing
_handles = itertools.count(1)


class Stream:
    def __init__(self, order):
        self.cuda_stream = next(_handles)
        self.clock = collections.Counter()
        self.time = 0.0  # when the work queued so far ends
        self._order = order

    def wait_stream(self, other):
        self._order.catch_up()
        self.clock |= other.clock
        self.time = max(self.time, other.time)

    def synchronize(self):
        self._order.catch_up()
        self._order.host_clock |= self.clock

    def __enter__(self):
        self._order.entered.append(self)

    def __exit__(self, *_):
        self._order.entered.pop()


class Span(NamedTuple):
    start: int
    size: int

    @classmethod
    def of(cls, tensor):
        last = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return cls(tensor.data_ptr(), (last + 1) * tensor.element_size() if tensor.numel() else 0)

    def overlaps(self, other):
        return self.start < other.start + other.size and other.start < self.start + self.size

    def shared_with(self, other):
        return max(min(self.start + self.size, other.start + other.size) - max(self.start, other.start), 0)


class Use(NamedTuple):
    what: str
    span: Span
    is_write: bool
    stream: Stream
    tick: int


class Order:
    """A device's streams, and the work that may be pending on them. `faults` says what went wrong."""

    def __init__(self):
        self.faults = set()
        self.driver = None  # whose journal is read, while the device is watched
        self.host_clock = collections.Counter()
        self.compute = Stream(self)
        self.offloading = [Stream(self), Stream(self)]
        self.entered = [self.compute]
        self._streams = {stream.cuda_stream: stream for stream in (self.compute, *self.offloading)}
        self._pending = []
        self._events = {}
        self._reserved = []
        self._mapped = set()
        self._pinned = {}

    @property
    def current(self):
        return self.entered[-1]

    def synchronize(self):
        self.catch_up()
        self._finish_all()

    def register(self, start, size):
        self.catch_up()
        self._pinned[start] = Span(start, size)

    def unregister(self, start):
        self.catch_up()
        self._unregister(start)

    def is_vram(self, span):
        self.catch_up()
        return any(map(span.overlaps, self._reserved))

    def kernel(self, span, is_write=False):
        if self.is_vram(span):
            self._use_vram("a kernel", span, is_write, self.current)

    def copy(self, target, source):
        """What torch's `copy_` does."""
        if self.is_vram(target) and not self.is_vram(source):
            self._upload(target, source, self.current)
        else:
            self.kernel(source)
            self.kernel(target, is_write=True)
            self.host_write(target)

    def host_write(self, span):
        self.catch_up()
        self._use("the host's write", span, True, HOST)

    def catch_up(self):
        """With what aimdo has asked of the driver."""
        for kind, address, size, source, handle in self.driver.take_journal() if self.driver else ():
            span = Span(address, size)
            stream = self._streams.get(handle, self.compute)
            match kind:
                case Kind.SYNCHRONIZE:
                    self._finish_all()
                case Kind.RESERVE:
                    self._reserved.append(span)
                case Kind.MAP:
                    self._mapped.add(span)
                case Kind.UNMAP:
                    self._use("unmapping", span, True, HOST)
                    self._mapped -= set(filter(span.overlaps, self._mapped))
                case Kind.COPY:
                    self._upload(span, Span(source, size), stream)
                case Kind.RECORD:
                    self._events[address] = stream.clock.copy()
                case Kind.AWAIT:
                    self.host_clock |= self._events.pop(address, collections.Counter())
                case Kind.UNREGISTER:
                    self._unregister(address)

    def _finish_all(self):
        for stream in self._streams.values():
            self.host_clock |= stream.clock
        self._pending.clear()

    def _unregister(self, start):
        """The driver is taken to finish the copies from these bytes first, and no other work."""
        if span := self._pinned.pop(start, None):
            self._pending = [use for use in self._pending if not use.span.overlaps(span)]

    def _upload(self, target, source, stream):
        self._use_vram("an upload", target, True, stream)
        if any(map(source.overlaps, self._pinned.values())):  # other RAM is read before the call returns
            self._use("an upload from pinned RAM", source, False, stream)

    def _use_vram(self, what, span, is_write, stream):
        if sum(map(span.shared_with, self._mapped)) < span.size:
            self.faults.add(f"{what} uses freed VRAM")
        self._use(what, span, is_write, stream)

    def _use(self, what, span, is_write, stream):
        clock = self.host_clock
        if stream is not HOST:
            stream.clock |= self.host_clock
            stream.clock[stream] += 1
            clock = stream.clock
        for earlier in self._pending:
            if (is_write or earlier.is_write) and span.overlaps(earlier.span) and clock[earlier.stream] < earlier.tick:
                self.faults.add(f"{what} races with {earlier.what}")
        if stream is not HOST:
            self._pending.append(Use(what, span, is_write, stream, clock[stream]))
