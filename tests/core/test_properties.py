"""Seeded properties of the parts that do no I/O: the frame codec, the Outbox and to_text."""

import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kernelpool import CellError, Result
from kernelpool.kernel_image.guest import frames
from kernelpool.kernel_image.guest.frames import Decoder, Frame, FrameError
from kernelpool.kernel_image.guest.outbox import Outbox
from support.fuzzing import fuzz_once

seeded = settings(
    max_examples=100,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)

metas = st.dictionaries(st.text(max_size=5), st.none() | st.integers() | st.text(), max_size=3)
any_frame = st.builds(
    Frame, st.sampled_from(sorted(frames.KINDS)), st.integers(0, 2**32 - 1), metas, st.binary()
)
piece_sizes = st.integers(1, 60)


def decode(data, size=None, max_body=2**20):
    decoder, size = Decoder(max_body), size or len(data) or 1
    return [f for at in range(0, len(data), size) for f in decoder.feed(data[at : at + size])]


@seeded
@given(st.lists(any_frame, max_size=5), piece_sizes)
def test_frames_come_back_however_the_stream_is_cut(sent, size):
    assert decode(b"".join(frames.encode(*frame) for frame in sent), size) == sent


@seeded
@given(any_frame, st.integers(0))
def test_unfinished_frame_is_never_delivered(frame, n):
    data = frames.encode(*frame)
    assert decode(data[: n % len(data)]) == []


@seeded
@given(st.integers(0, 1000))
def test_oversized_frame_is_refused_at_its_header(limit):
    assert decode(frames.encode(frames.STDOUT, body=bytes(limit)), max_body=limit)
    header = frames.encode(frames.STDOUT, body=bytes(limit + 1))[: frames.HEADER_SIZE]
    with pytest.raises(FrameError):
        decode(header, max_body=limit)


@seeded
@given(st.binary(), st.lists(st.binary(), max_size=4))
def test_buffers_come_back_apart_from_the_content(content, buffers):
    meta = {"buffers": [len(buffer) for buffer in buffers]}
    frame = Frame(frames.MESSAGE, 0, meta, content + b"".join(buffers))
    assert frames.split_buffers(frame) == (content, buffers)


def test_hostile_streams_are_refused_or_give_a_sound_result():
    assert {fuzz_once(seed) for seed in range(1000)} == {"refused", "read"}


# An event is text on a stream, the size of a display, or None for a flush.
streams = st.sampled_from([frames.STDOUT, frames.STDERR])
prints = st.tuples(streams, st.text("a€😀\n", min_size=1, max_size=40))
events = st.lists(prints | st.integers(0, 300) | st.none(), max_size=30)
CUT = re.compile(r"\n\[… ([\d,]+) bytes cut …\]\n")


def through(outbox, events):
    """The frames that leave, and what the outbox says it lost."""
    data = b""
    for n, event in enumerate(events):
        if event is None:
            data += outbox.take()
        elif isinstance(event, int):
            body = frames.dump({"n": n, "data": {"text/html": "x" * event}})
            outbox.add_message(Frame(frames.MESSAGE, 0, {"type": "display_data"}, body))
        else:
            outbox.add_text(event[0], event[1].encode())
    rest, losses = outbox.finish()
    return decode(data + rest), losses


@seeded
@given(events)
def test_outbox_within_its_caps_changes_nothing(events):
    left, losses = through(Outbox(10**4, 10**5, 10**4), events)
    sent, received = [], []
    for n, event in enumerate(events):
        if event is not None:
            sent += [n] if isinstance(event, int) else [(event[0], c) for c in event[1]]
    for kind, _, _, body in left:
        is_message = kind == frames.MESSAGE
        received += [frames.load(body)["n"]] if is_message else [(kind, c) for c in body.decode()]
    assert (received, losses) == (sent, {})


@seeded
@given(events, st.integers(20, 300), st.integers(0, 2000))
def test_outbox_keeps_head_and_tail_and_accounts_for_the_rest(events, cap, rich_cap):
    outbox = Outbox(cap, rich_cap, 10**4)
    left, losses = through(outbox, events)
    printed = "".join(event[1] for event in events if isinstance(event, tuple))
    text = "".join(frame.body.decode() for frame in left if frame.kind != frames.MESSAGE)
    head, *_, tail = [*CUT.split(text), ""] if "cut" not in losses else CUT.split(text)
    assert printed.startswith(head)
    assert printed.endswith(tail)
    assert min(len(printed.encode()), cap - 3) <= len((head + tail).encode()) <= cap
    assert len((head + tail).encode()) + losses.get("cut", 0) == len(printed.encode())

    shown = [frame.body for frame in left if frame.kind == frames.MESSAGE]
    order = [frames.load(body)["n"] for body in shown]
    assert order == sorted(order)
    assert sum(map(len, shown)) <= rich_cap
    assert len(shown) + losses.get("dropped", 0) == sum(isinstance(e, int) for e in events)
    assert through(outbox, events) == (left, losses), "the next cell has the same room"


pieces = ["word ", "\n", "\r", "\x1b[31m", "\x1b]0;t\x07", "\x1b", "\0", "\x9b", "é", "x" * 900]
noise = st.lists(st.sampled_from(pieces), max_size=20).map("".join)


@seeded
@given(noise, st.none() | st.tuples(noise, noise), st.booleans(), st.integers(1, 5000))
def test_text_is_plain_and_bounded_and_keeps_the_error_and_the_notice(printed, failure, told, size):
    error = None
    if failure:
        error = CellError("OddError", failure[0], f"{failure[1]}\nOddError: {failure[0]}")
    notice = "Something happened. Do this next." if told else None
    outputs = [{"output_type": "stream", "name": "stdout", "text": printed}]
    text = Result(status="ok", exit_code=0, outputs=outputs, error=error, notice=notice).to_text(
        size
    )
    assert text
    assert not re.search("[\0\r\x1b\x9b]", text)
    assert len(text) <= (max(size, 160) if error or notice else size)
    assert not error or "OddError" in text
    assert not notice or text.endswith(notice)
