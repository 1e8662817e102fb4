"""The host's end of the tunnels, against frames that only a subverted supervisor would send."""

import asyncio

import pytest

from kernelpool.kernel.tunnels import Tunnels
from kernelpool.kernel_image.guest import frames
from kernelpool.kernel_image.guest.frames import ACK, CLOSE, DATA, OPEN, Frame, FrameError
from kernelpool.limits import MAX_TUNNELS


def frame(kind, id=1, body=b""):
    return Frame(kind, id, {"service": "idle"}, body)


FAULTS = {
    "opened twice": [frame(OPEN)],
    "too many": [frame(OPEN, id) for id in range(2, MAX_TUNNELS + 2)],
    "too many, each closed at once": [
        frame(kind, id) for id in range(2, MAX_TUNNELS + 2) for kind in (OPEN, CLOSE)
    ][:-1],
    "not open": [frame(DATA, 2, b"x")],
    "past the window": [frame(DATA, body=b"x")] * (frames.TUNNEL_WINDOW + 1),
    "too large": [frame(DATA, body=bytes(frames.TUNNEL_CHUNK + 1))],
    "after its end": [frame(DATA), frame(DATA, body=b"x")],
    "after its close": [frame(CLOSE), frame(DATA, body=b"x")],
    "credit from nowhere": [frame(ACK)],
}


@pytest.mark.parametrize("fault", FAULTS)
async def test_last_frame_is_a_fault_of_the_protocol(fault):
    tunnels = Tunnels(lambda _: None)
    tunnels.services["idle"] = lambda _: asyncio.Event().wait()
    *allowed, last = frame(OPEN), *FAULTS[fault]
    for each in allowed:
        tunnels.feed(each)
    with pytest.raises(FrameError):
        tunnels.feed(last)
    tunnels.close()


async def test_unknown_service_is_hung_up_on():
    sent = asyncio.Queue()
    Tunnels(sent.put_nowait).feed(frame(OPEN))
    assert await sent.get() == frames.encode(CLOSE, 1)
