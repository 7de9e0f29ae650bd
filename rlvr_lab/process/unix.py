"""A channel over a Unix socket, between two processes of one machine. A message can carry file descriptors."""

from __future__ import annotations

import array
import contextlib
import os
import socket
from collections.abc import Sequence

from rlvr_lab.process.channel import MAX_BYTES, Channel, ChannelClosed, frame

_MOST_DESCRIPTORS = 16
_CLOSE_ON_EXEC = getattr(socket, "MSG_CMSG_CLOEXEC", 0)  # macOS has none.


class UnixChannel(Channel):
    """Owns the descriptor of a connected stream socket."""

    def __init__(self, descriptor: int, *, max_bytes: int = MAX_BYTES) -> None:
        super().__init__(descriptor, max_bytes=max_bytes)
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, fileno=descriptor)
        self.socket.setblocking(True)  # Whatever the caller has given to `socket.setdefaulttimeout`.
        self._descriptors: list[int] = []

    @classmethod
    def pair(cls) -> tuple[UnixChannel, UnixChannel]:
        """Both ends, as before a fork."""
        one, other = socket.socketpair()
        return cls(one.detach()), cls(other.detach())

    def send(self, message: bytes, *, deadline: float | None = None, descriptors: Sequence[int] = ()) -> None:
        """The other end gets its own copies of `descriptors`, from `take_descriptors`."""
        data = frame(message)
        if descriptors:
            try:
                data = data[socket.send_fds(self.socket, [data], descriptors) :]
            except ConnectionError:
                raise ChannelClosed from None
        self._write(data, deadline)

    def take_descriptors(self) -> list[int]:
        """Those that came with the messages received so far. Some are missing if too many files are open."""
        taken, self._descriptors = self._descriptors, []
        return taken

    def shutdown(self) -> None:
        """End the conversation. Unlike `close`, this reaches the copies that forks hold, and wakes a reader."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.reader = self.writer = -1
        self.socket.close()
        for descriptor in self.take_descriptors():
            os.close(descriptor)

    def _read_once(self, count: int) -> bytes:
        room = socket.CMSG_SPACE(4 * _MOST_DESCRIPTORS)
        data, extras, _, _ = self.socket.recvmsg(count, room, _CLOSE_ON_EXEC)
        for *_, numbers in extras:
            self._descriptors += array.array("i", numbers)
        return data
