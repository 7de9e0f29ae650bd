"""The messages between the host and a supervisor in a container or a microVM, and the supervisor's end of them.

A message is a byte for its kind, and a body. They travel over the standard streams of the first process in there:

    READY ->   <- START (the request)   <- STDIN ...   <- CLOSE_STDIN   <- DONE
                  STDOUT, STDERR and TAKEN ... ->   ENDED (the status) ->

The host ends every job with DONE, early if it wants it killed, and then waits for READY.
"""

import json
import os
import time
from collections.abc import Iterator

from rlvr_lab.process.channel import BadMessage, frame, take_messages
from rlvr_lab.sandbox import supervisor
from rlvr_lab.sandbox.supervisor import CHUNK, Ending, Request

STDIN, STDOUT, STDERR = 0, 1, 2
START, CLOSE_STDIN, DONE = 3, 4, 5
READY, TAKEN, ENDED = 6, 7, 8
"""The host's input may run `BACKLOG` bytes ahead of the job. Each TAKEN makes room for one more `CHUNK`."""


def encode(kind: int, body: bytes = b"") -> bytes:
    return frame(bytes([kind]) + body)


def decode(buffer: bytearray) -> Iterator[tuple[int, bytes]]:
    """Take each whole message off the front of `buffer`. Raises `BadMessage`."""
    for message in take_messages(buffer, 2 * CHUNK):
        if not message:
            raise BadMessage("it is empty")
        yield message[0], message[1:]


class Host:
    """The host, as the supervisor sees it. Raises `EOFError` or `BrokenPipeError` once it has gone."""

    def __init__(self) -> None:
        self.unread = bytearray()

    def next_request(self) -> Request:
        supervisor.write_all(1, encode(READY))
        request: Request = json.loads(self.wait_for(START))
        return request

    def wait_for(self, wanted: int) -> bytes:
        while True:
            for kind, body in decode(self.unread):
                if kind == wanted:
                    return body
            self.idle()
            self.read()

    def idle(self) -> None:
        """What to do between two jobs, until the host has sent more."""

    def read(self) -> None:
        if not (data := os.read(0, CHUNK)):
            raise EOFError
        self.unread += data


class MessageRelay(supervisor.Relay):
    def __init__(self, request: Request, pipes: list[int], host: Host) -> None:
        super().__init__(request, pipes, 0, 1)
        self.host, self.taken, self.started = host, 0, time.monotonic()

    def receive(self, is_readable: bool) -> None:
        if is_readable:
            self.host.read()
        for kind, body in decode(self.host.unread):
            self.for_job += body
            self.input_over |= kind == CLOSE_STDIN
            self.stopped |= kind == DONE

    def encode(self, stream: int, data: bytes) -> bytes:
        return encode(stream, data)

    def delivered(self, count: int) -> None:
        chunks, self.taken = divmod(self.taken + count, CHUNK)
        self.for_host += encode(TAKEN) * chunks

    def report(self, ending: Ending) -> None:
        """Send the rest, and wait until the host is done: input that is on its way must not reach the next job."""
        body = json.dumps([*ending, time.monotonic() - self.started]).encode()
        supervisor.write_all(1, self.for_host + encode(ENDED, body))
        if not self.stopped:
            self.host.wait_for(DONE)
