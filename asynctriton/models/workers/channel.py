"""Messages from one process to another: small ones on a socket, large ones in shared memory.

The memory is a memfd. It has no name, so nothing is left behind however the processes end.
"""

import ctypes
import mmap
import os
import pickle
import socket
import struct
import threading
import weakref
from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np

from ..._native import Tensor, TensorPicklingError
from .lending import pickle_lending

type End = tuple[int, int]  # The descriptors of a socket and of the memory.

_INLINE_UP_TO = 16 * 1024
_ALIGNMENT = 64  # A region's first line holds its busy flag.
_MAX_LEASES = 64
_CLOSE_ON_EXEC = 1
_LENGTH = struct.Struct("q")  # Negative if what follows says where in memory the message is.


def open_channel() -> tuple[End, End]:
    # Portable builds of Python lack os.memfd_create.
    memory = ctypes.CDLL(None, use_errno=True).memfd_create(b"asynctriton-worker", _CLOSE_ON_EXEC)
    if memory < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    os.ftruncate(memory, mmap.PAGESIZE)  # The first page counts the messages received.
    left, right = socket.socketpair()
    return (left.detach(), memory), (right.detach(), os.dup(memory))


class _Endpoint:
    def __init__(self, end: End) -> None:
        descriptor, self._memory = end
        self._socket = socket.socket(fileno=descriptor)
        self._socket.setblocking(True)  # Whatever the program's default timeout is.
        self._regions: dict[int, mmap.mmap] = {}  # By offset.
        self._received = memoryview(self._map(0, mmap.PAGESIZE)).cast("q")

    @property
    def received(self) -> int:
        """How many messages the receiver has begun on. It outlives the receiver's process."""
        return self._received[0]

    def close(self) -> None:
        """Arrays that came through it stay valid."""
        self._socket.close()
        self._regions.clear()
        os.close(self._memory)

    def _map(self, offset: int, size: int) -> mmap.mmap:
        return mmap.mmap(self._memory, size, offset=offset, trackfd=False)


class Sender(_Endpoint):
    """Any thread may send. What is sent to a process that has gone is dropped."""

    def __init__(self, end: End) -> None:
        super().__init__(end)
        self.sent = 0
        self._lock = threading.RLock()  # A finaliser may send in the middle of a send.
        self._size = mmap.PAGESIZE
        self._is_closed = False
        self._loans: dict[int, list[Tensor]] = {}  # By the region of the message that names them.

    def send(self, *message: object) -> int:
        """Returns the message's size. Arrays are copied by then."""
        parts: list[Any] = []

        def is_inline(buffer: pickle.PickleBuffer) -> bool:
            if (view := buffer.raw()).nbytes > _INLINE_UP_TO:
                parts.append(view)
            return view.nbytes <= _INLINE_UP_TO

        try:
            data, loans = pickle.dumps(message, 5, buffer_callback=is_inline), None
        except TensorPicklingError:
            parts.clear()
            self.end_loans()
            data, loans = pickle_lending(message, is_inline)
        size = length = len(data)
        if parts or loans or size > _INLINE_UP_TO:
            sizes = [size, *map(len, parts)]
            data = pickle.dumps(self._place([data, *parts], sizes, loans))
            size, length = sum(sizes), -len(data)
        with self._lock:
            self.sent += 1
            self._write(_LENGTH.pack(length) + data)
        return size

    def end_loans(self) -> None:
        """Frees the GPU memory of the messages that the receiver is done with."""
        if self._loans:
            with self._lock:
                self._loans = {at: each for at, each in self._loans.items() if self._regions[at][0]}

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._loans.clear()
            super().close()

    def _write(self, data: bytes) -> None:
        with suppress(OSError):
            self._socket.sendall(data, socket.MSG_NOSIGNAL)

    def _place(self, parts: list[Any], sizes: list[int], loans: list[Tensor] | None) -> object:
        spans, end = [], _ALIGNMENT
        for size in sizes:
            spans.append((end, end + size))
            end += size + -size % _ALIGNMENT
        with self._lock:
            if self._is_closed:
                return None
            offset, region = self._claim(end)
            if loans:
                self._loans[offset] = loans
        target = np.frombuffer(region, np.uint8)
        for (start, stop), part in zip(spans, parts, strict=True):
            target[start:stop] = np.frombuffer(part, np.uint8)  # This releases the GIL.
        return offset, len(region), spans

    def _claim(self, size: int) -> tuple[int, mmap.mmap]:
        free = [each for each in self._regions.items() if not each[1][0]]
        fitting = [each for each in free if len(each[1]) >= size]
        if fitting:
            offset, region = min(fitting, key=lambda each: len(each[1]))
        else:
            for _, outgrown in free:
                outgrown.madvise(mmap.MADV_REMOVE)
            offset, capacity = self._size, max(1 << size.bit_length(), mmap.PAGESIZE)
            self._size += capacity
            os.ftruncate(self._memory, self._size)
            region = self._regions[offset] = self._map(offset, capacity)
        region[0] = True
        return offset, region


class PatientSender(Sender):
    """Never blocks, so that a stuck worker holds up none of the server's threads."""

    def __init__(self, end: End) -> None:
        super().__init__(end)
        self._backlog: deque[bytes] = deque()

    def _write(self, data: bytes) -> None:
        if self._backlog:
            return self._backlog.append(data)
        try:
            written = self._socket.send(data, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
        except BlockingIOError:
            written = 0
        except OSError:
            return
        if written < len(data):
            self._backlog.append(data[written:])
            threading.Thread(target=self._catch_up, name="asynctriton-backlog", daemon=True).start()

    def _catch_up(self) -> None:
        while True:
            super()._write(self._backlog[0])
            with self._lock:
                self._backlog.popleft()
                if not self._backlog:
                    return


class Receiver(_Endpoint):
    """Large arrays are read in place. The sender reuses their memory once they are all dropped."""

    def __init__(self, end: End) -> None:
        super().__init__(end)
        self._file = self._socket.makefile("rb", 4 * _INLINE_UP_TO)
        self._leases: set[int] = set()

    def receive(self) -> Any:
        """Raises EOFError once the sender has gone."""
        [length] = _LENGTH.unpack(self._read(_LENGTH.size))
        data = self._read(abs(length))
        self._received[0] += 1
        if length > 0:
            return pickle.loads(data)
        offset, capacity, spans = pickle.loads(data)
        if offset not in self._regions:
            self._regions[offset] = self._map(offset, capacity)
        lease = np.frombuffer(self._regions[offset], np.uint8, spans[-1][1])
        self._leases.add(offset)
        weakref.finalize(lease, self._release, offset, self._regions[offset], os.getpid())
        if len(self._leases) > _MAX_LEASES:  # A model keeps its inputs, and mappings are scarce.
            lease = lease.copy()
        message, *buffers = (lease[start:stop] for start, stop in spans)
        return pickle.loads(message.data, buffers=buffers)

    def stop(self) -> None:
        """Has `receive` end after what is already sent, even if a fork keeps the socket open."""
        self._socket.shutdown(socket.SHUT_RD)

    def close(self) -> None:
        self._file.close()
        super().close()

    def _read(self, size: int) -> bytes:
        if len(data := self._file.read(size)) < size:
            raise EOFError
        return data

    def _release(self, offset: int, region: mmap.mmap, pid: int) -> None:
        self._leases.discard(offset)
        if os.getpid() == pid:  # Not in a fork.
            region[0] = False
