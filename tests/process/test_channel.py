import os
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from rlvr_lab.process import BadMessage, Channel, ChannelClosed, JobChannel, UnixChannel
from rlvr_lab.process.channel import frame, take_messages

MESSAGES = [b"", b"one\ntwo", bytes(range(256)) * 2**13, b"last"]


@pytest.fixture(params=["pipes", "socket", "non-blocking"])
def ends(request):
    if request.param == "socket":
        one, other = UnixChannel.pair()
    else:
        (a, b), (c, d) = os.pipe(), os.pipe()
        one, other = Channel(a, d), Channel(c, b)
        for descriptor in (a, b, c, d):
            os.set_blocking(descriptor, request.param == "pipes")
    yield one, other
    one.close()
    other.close()


def job(*chunks):
    return SimpleNamespace(receive=iter([*chunks, b""]).__next__)


@pytest.mark.parametrize("seconds", [None, 10**9])
def test_messages_arrive_whole_and_in_order(ends, seconds):
    one, other = ends
    deadline = seconds and time.monotonic() + seconds
    with ThreadPoolExecutor(1) as thread:
        received = thread.submit(lambda: [other.receive(deadline=deadline) for _ in MESSAGES])
        for message in MESSAGES:
            one.send(message, deadline=deadline)
        assert received.result() == MESSAGES


def test_nothing_is_read_past_a_message(ends):
    one, other = ends
    assert not other.ready()
    os.write(one.writer, frame(b"first") + b"the rest")
    assert other.receive() == b"first"
    assert other.ready()
    assert os.read(other.fileno(), 100) == b"the rest"


def test_a_receive_that_timed_out_goes_on_where_it_stopped(ends):
    one, other = ends
    for byte in frame(b"slow"):
        with pytest.raises(TimeoutError):
            other.receive(deadline=0)
        os.write(one.writer, bytes([byte]))
    assert other.receive(deadline=0) == b"slow"


def test_a_send_that_nobody_reads_times_out(ends):
    with pytest.raises(TimeoutError):
        ends[0].send(bytes(2**24), deadline=time.monotonic() + 0.05)


def test_the_size_cap_is_checked_before_the_body_is_read(ends):
    one, other = ends
    other.max_bytes = 4
    one.send(b"1234")
    assert other.receive() == b"1234"
    os.write(one.writer, frame(b"12345")[:-5])
    with pytest.raises(BadMessage, match="over 4 bytes"):
        other.receive()


def test_either_end_sees_a_close_even_within_a_message(ends):
    one = ends[0]
    os.write(one.writer, frame(b"cut short")[:-1])
    one.close()
    for end in ends:
        with pytest.raises(ChannelClosed):
            end.receive()
        with pytest.raises(ChannelClosed):
            end.send(b"anyone?")


@pytest.mark.parametrize("junk", [b"x", b"-0000001", b"0x000001a", b"0000_001a", b" 0000001a", b"00\n00001a"])
def test_what_is_not_a_message_is_refused_at_once(junk):
    with pytest.raises(BadMessage, match="not a message"):
        JobChannel(job(junk)).receive()


@pytest.mark.parametrize("size", [1, 7, 100])
def test_a_job_may_cut_its_output_anywhere(size):
    stream = frame(b"a") + frame(b"") + frame("é".encode())
    assert stream.decode()  # Text stays text.
    channel = JobChannel(job(*(stream[start : start + size] for start in range(0, len(stream), size))))
    assert [channel.receive() for _ in range(3)] == [b"a", b"", "é".encode()]
    with pytest.raises(ChannelClosed):
        channel.receive()


def test_take_messages_leaves_an_unfinished_one():
    buffer = bytearray(frame(b"a") + frame(b"b") + frame(b"cd")[:-1])
    assert list(take_messages(buffer)) == [b"a", b"b"]
    assert list(take_messages(buffer + b"d")) == [b"cd"]


def test_descriptors_travel_with_their_message():
    one, other = UnixChannel.pair()
    reader, writer = os.pipe()
    one.send(b"plain")
    one.send(b"a pipe", descriptors=[writer])
    os.close(writer)
    assert (other.receive(), other.take_descriptors()) == (b"plain", [])
    assert other.receive() == b"a pipe"
    with os.fdopen(*other.take_descriptors(), "wb") as file:
        file.write(b"through")
    with os.fdopen(reader, "rb") as file:
        assert file.read() == b"through"
    one.close()
    other.close()
