"""Moves a kernel's variables to the host and back. To the host they are bytes, never a pickle."""

from __future__ import annotations

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from ...errors import KernelPoolError
from ...kernel import Exchange, Kernel, Message
from ...kernel_image.guest.frames import CHUNK, Frame
from ...limits import MIB
from ...tasks import in_thread, read_in_thread, resolve, settled
from ...text import one_line
from .. import notices
from ..losses import Failure
from ..temp_blob import Blob, Span
from . import records

QUIET_SECONDS = 120.0  # pickling starts with a pass that sends nothing, and has its own limits
IMPORT_SECONDS = 120.0  # unpickling imports all that the cells did, and giving up loses everything
SECONDS_PER_BYTE = 1 / (2 * MIB)

# Why a variable that has a pickle was not saved. For any other, the reason is pickle's error.
NO_MEMORY = "too large for the memory that is free"
CRASHED = "saving it crashed"
STALLED = "saving it did not end"

_tags = itertools.count(1)


class VariablesError(KernelPoolError):
    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(notices.failure(Failure(reason, detail)))
        self.failure = Failure(reason, detail)


class SavedVariables(NamedTuple):
    # One stream, cut so that what a cell did not change gives the same parts again.
    parts: tuple[Span, ...]
    unsaved: tuple[tuple[str, str], ...] = ()  # the variables that it lacks, each with the reason

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    def chunks(self) -> Iterator[bytes]:
        return (chunk for part in self.parts for chunk in part.chunks())


def new_tag() -> int:
    """Names one checkpoint or restore, so that a late call cannot meet the next one."""
    return next(_tags)


async def pull(kernel: Kernel, tag: int) -> SavedVariables:
    """The bytes of the checkpoint that the kernel took under this tag."""
    deadline = time.monotonic() + QUIET_SECONDS
    window = deque(kernel.call("pull", tag=tag) for _ in range(3))
    try:
        blob, received = Blob(), 0
        while True:
            answer = window.popleft()
            if not await settled(answer, deadline - time.monotonic()):
                raise VariablesError("save_timeout")
            if not (frame := answer.result()) or "refused" in frame.meta:
                for_memory = frame and frame.meta["refused"] == "memory"
                raise VariablesError("save_memory" if for_memory else "save_cut_off")
            if "restarted" in frame.meta:  # without the variable that it failed on
                blob = Blob()
            await blob.write(frame.body)
            if blob.size > 2 * kernel.limits.memory:
                raise VariablesError("too_large")
            if len(frame.body) < CHUNK:
                return await in_thread(partial(_examine, blob.last(blob.size)))
            if (received := received + CHUNK) <= 4 * kernel.limits.memory:
                deadline += CHUNK * SECONDS_PER_BYTE
            window.append(kernel.call("pull", tag=tag))
    except OSError as error:
        raise VariablesError("host", str(error.strerror)) from error
    finally:
        kernel.call("drop", tag=tag)


def _examine(stream: Span) -> SavedVariables:
    return SavedVariables(records.split(stream), records.unsaved(stream))


async def push(kernel: Kernel, variables: SavedVariables) -> tuple[tuple[str, str], ...]:
    """Restore into a fresh kernel, and name each variable that did not come back, with the reason.

    After VariablesError the kernel is of no use.
    """
    tag, exchange = new_tag(), Exchange(kernel.limits)
    ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
    request = Message("kernelpool_request", {"op": "restore", "tag": tag})
    kernel.send(request, exchange, lambda: resolve(ended, None), quiet=True, channel=[tag, 0])
    deadline = time.monotonic() + IMPORT_SECONDS + variables.size * SECONDS_PER_BYTE
    window: deque[asyncio.Future[Frame | None]] = deque()
    async for chunk in read_in_thread(itertools.chain(variables.chunks(), [b""])):
        window.append(kernel.call("push", chunk, tag=tag))
        if len(window) > 3 and not await settled(window.popleft(), deadline - time.monotonic()):
            break
        if ended.done():
            break
    if not await settled(ended, deadline - time.monotonic()):
        raise VariablesError("load_timeout")
    if exchange.reply is None:
        out_of_memory = kernel.died.result().cause in ("oom", "host_oom")
        raise VariablesError("load_memory" if out_of_memory else "load_crash")
    if error := exchange.transcript.error():
        raise VariablesError("load_error", one_line(f"{error.name}: {error.value}", 100))
    kernel.call("drop", tag=tag)
    return records.named_reasons(exchange.reply.get("lost"))
