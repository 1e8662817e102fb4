"""Moves a kernel's variables to the host and back. To the host they are bytes, never a pickle."""

from __future__ import annotations

import asyncio
import itertools
import time
from collections import deque

from ..kernel import Exchange, Kernel, Message
from ..kernel_image.guest.frames import CHUNK, Frame
from ..limits import MIB
from ..tasks import resolve, settled
from ..text import one_line
from .blob import Blob, Span

QUIET_SECONDS = 30.0  # pickling starts with a pass that sends nothing
IMPORT_SECONDS = 120.0  # unpickling imports all that the cells did, and giving up loses everything
SECONDS_PER_BYTE = 1 / (2 * MIB)

_tags = itertools.count(1)


class NotMoved(Exception):
    """The message is the reason, to follow "because"."""


def new_tag() -> int:
    """Names one snapshot or restore, so that a late call cannot meet the next one."""
    return next(_tags)


async def pull(kernel: Kernel, tag: int) -> Span:
    """The bytes of the snapshot that the kernel took under this tag."""
    deadline = time.monotonic() + QUIET_SECONDS
    window = deque(kernel.call("pull", tag=tag) for _ in range(3))
    try:
        blob = Blob()
        while True:
            answer = window.popleft()
            if not await settled(answer, deadline - time.monotonic()):
                raise NotMoved("saving them took too long")
            if not (frame := answer.result()) or "refused" in frame.meta:
                for_memory = frame and frame.meta["refused"] == "memory"
                raise NotMoved("memory was too short" if for_memory else "saving them was cut off")
            blob.append(frame.body)
            if blob.size > 2 * kernel.limits.memory:
                raise NotMoved("they are larger than twice the memory limit")
            if len(frame.body) < CHUNK:
                return blob.last(blob.size)
            deadline += CHUNK * SECONDS_PER_BYTE
            window.append(kernel.call("pull", tag=tag))
    except OSError as error:
        raise NotMoved(f"the host could not hold them ({error.strerror})") from error
    finally:
        kernel.call("drop", tag=tag)


async def push(kernel: Kernel, variables: Span) -> list[str]:
    """Restore into a fresh kernel, and describe each variable that did not come back.

    After NotMoved the kernel is of no use.
    """
    tag, exchange = new_tag(), Exchange(kernel.limits)
    ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
    request = Message("kernelpool_request", {"op": "restore", "tag": tag})
    kernel.send(request, exchange, lambda: resolve(ended, None), quiet=True, channel=[tag, 0])
    deadline = time.monotonic() + IMPORT_SECONDS + variables.size * SECONDS_PER_BYTE
    window: deque[asyncio.Future[Frame | None]] = deque()
    for chunk in itertools.chain(variables.chunks(), [b""]):
        window.append(kernel.call("push", chunk, tag=tag))
        if len(window) > 3 and not await settled(window.popleft(), deadline - time.monotonic()):
            break
        if ended.done():
            break
    if not await settled(ended, deadline - time.monotonic()):
        raise NotMoved("loading them took too long")
    if exchange.reply is None:
        out_of_memory = kernel.died.result().cause in ("oom", "host_oom")
        raise NotMoved("they do not fit in memory" if out_of_memory else "loading them crashed")
    if error := exchange.transcript.error():
        raise NotMoved(f"loading them failed ({one_line(f'{error.name}: {error.value}', 100)})")
    kernel.call("drop", tag=tag)
    lost = exchange.reply.get("lost")
    return [
        f"{one_line(str(pair[0]), 40)} ({one_line(str(pair[1]), 60)})"
        for pair in (lost[:1000] if isinstance(lost, list) else ())
        if isinstance(pair, list) and len(pair) == 2
    ]
