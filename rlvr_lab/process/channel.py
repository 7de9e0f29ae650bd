"""Whole messages over a byte stream. It runs inside sandboxes, so it needs only Python 3.10's standard library.

A message is its length in eight hexadecimal digits, and then its bytes. So a message of text stays text, and
can cross a sandbox that carries nothing else.

What the bytes mean is up to the two ends. Never unpickle or unmarshal what untrusted code may have written:
the host may send it marshal or pickle, and it answers in JSON.
"""

from __future__ import annotations

import os
import select
import time
from collections.abc import Iterator
from typing import Any

MAX_BYTES = 2**32 - 1
_HEADER_BYTES = 8
_CHUNK_BYTES = 2**18


class ChannelClosed(EOFError):
    """The other end has gone."""


class BadMessage(ValueError):
    """The other end sent something that is not a message, or one over the size cap. Nothing can follow it."""


def frame(message: bytes) -> bytes:
    """A message as it travels."""
    if len(message) > MAX_BYTES:
        raise ValueError("a message holds less than 4 GB")
    return b"%08x" % len(message) + message


def take_messages(buffer: bytearray, max_bytes: int = MAX_BYTES) -> Iterator[bytes]:
    """Take each whole message off the front of `buffer`, for a caller that does its own reading."""
    while len(buffer) >= (end := _message_end(buffer, max_bytes)):
        message = bytes(memoryview(buffer)[_HEADER_BYTES:end])
        del buffer[:end]
        yield message


def _message_end(buffer: bytearray, max_bytes: int) -> int:
    """Where the first message ends, or its header if that is not yet whole."""
    header = buffer[:_HEADER_BYTES]
    if header.strip(b"0123456789abcdef"):
        raise BadMessage("it is not a message")
    if len(header) < _HEADER_BYTES:
        return _HEADER_BYTES
    if (size := int(header, 16)) > max_bytes:
        raise BadMessage(f"it has over {max_bytes:,} bytes")
    return _HEADER_BYTES + size


class Channel:
    """Messages over file descriptors, which it owns: two pipes, or one socket for both directions.

    It never reads past the end of a message. So `select` on it tells the truth, and the rest of the stream may be
    left to another process. One thread may send while another receives. A deadline is a `time.monotonic()`.
    """

    def __init__(self, reader: int, writer: int | None = None, *, max_bytes: int = MAX_BYTES) -> None:
        self.reader, self.writer = reader, reader if writer is None else writer
        self.max_bytes = max_bytes
        """The longest message that it accepts."""
        self._unread = bytearray()

    @classmethod
    def from_stdio(cls, *, keep_stderr: bool = False, max_bytes: int = MAX_BYTES) -> Channel:
        """A job's end. Its standard streams become the null device, so `print` and `input` cannot reach this."""
        channel = cls(os.dup(0), os.dup(1), max_bytes=max_bytes)
        nowhere = os.open(os.devnull, os.O_RDWR)
        for standard in (0, 1) if keep_stderr else (0, 1, 2):
            os.dup2(nowhere, standard)
        os.close(nowhere)
        return channel

    def send(self, message: bytes, *, deadline: float | None = None) -> None:
        """Raises ChannelClosed or TimeoutError. After either, part of the message may have gone."""
        self._write(frame(message), deadline)

    def receive(self, *, deadline: float | None = None) -> bytes:
        """Raises ChannelClosed, BadMessage or TimeoutError. After a timeout, the next call goes on from there."""
        while (missing := _message_end(self._unread, self.max_bytes) - len(self._unread)) > 0:
            if not (data := self._read(min(missing, _CHUNK_BYTES), deadline)):
                raise ChannelClosed
            self._unread += data
        return next(take_messages(self._unread))

    def ready(self) -> bool:
        """Whether a message has begun to arrive, or the other end has gone."""
        return _wait(self.reader, select.POLLIN, 0)

    def fileno(self) -> int:
        return self.reader

    def close(self) -> None:
        descriptors, self.reader, self.writer = {self.reader, self.writer} - {-1}, -1, -1
        for descriptor in descriptors:
            os.close(descriptor)

    def _read(self, count: int, deadline: float | None) -> bytes:
        """Some bytes, or none at the end of the stream."""
        while self.reader >= 0:
            if deadline is not None and not _wait(self.reader, select.POLLIN, deadline):
                raise TimeoutError("no message came in time")
            try:
                return self._read_once(count)
            except BlockingIOError:
                _wait(self.reader, select.POLLIN, deadline)
            except ConnectionError:
                break
        return b""

    def _read_once(self, count: int) -> bytes:
        return os.read(self.reader, count)

    def _write(self, data: bytes, deadline: float | None) -> None:
        rest = memoryview(data)
        while rest:
            if self.writer < 0:
                raise ChannelClosed
            if deadline is not None and not _wait(self.writer, select.POLLOUT, deadline):
                raise TimeoutError("the message was not taken in time")
            try:  # A descriptor that is ready takes PIPE_BUF bytes without blocking, and may take no more.
                rest = rest[os.write(self.writer, rest if deadline is None else rest[: select.PIPE_BUF]) :]
            except BlockingIOError:
                _wait(self.writer, select.POLLOUT, deadline)
            except ConnectionError:
                raise ChannelClosed from None


class JobChannel(Channel):
    """The host's end of a channel to a sandbox's `Job`, or to anything else with its `send` and `receive`.

    The job's own time limit is the deadline, and its owner ends it. What is sent to an ended job is dropped.
    """

    def __init__(self, job: Any, *, max_bytes: int = MAX_BYTES) -> None:
        super().__init__(-1, max_bytes=max_bytes)
        self.job = job

    def _read(self, count: int, deadline: float | None) -> bytes:
        data: bytes = self.job.receive()
        return data

    def _write(self, data: bytes, deadline: float | None) -> None:
        self.job.send(data)


def _wait(descriptor: int, event: int, deadline: float | None) -> bool:
    poll = select.poll()
    poll.register(descriptor, event)
    while True:
        left = 3600.0 if deadline is None else max(deadline - time.monotonic(), 0)
        if poll.poll(min(left, 3600) * 1000):  # Its milliseconds must fit in 32 bits.
            return True
        if left < 3600:
            return False
