"""What the host asks of a supervisor whose workspace is on disk."""

from __future__ import annotations

import asyncio
from typing import Any, NamedTuple

from ..backends.base import Volume
from ..config import Settings
from ..errors import BackendError
from ..kernel_image.guest.disk_usage import MARGIN
from ..limits import max_files, parse_size
from ..tasks import settled
from ..text import one_line
from .channel import Death
from .connection import Kernel

_PREPARE_SECONDS = 120
_REASONS = ("size", "files", "host")


class DiskFull(NamedTuple):
    reason: str  # the cap on its size, the cap on its files, or the host's reserve
    lasts: bool  # it is still so
    hard: bool


async def _ask(
    kernel: Kernel, step: str, seconds: float, **arguments: int
) -> dict[str, Any] | None:
    """Run a method of the guest's Disk. None if there was no answer."""
    answer = kernel.call("disk", b"", step=step, **arguments)
    frame = answer.result() if await settled(answer, seconds) else None
    return frame.meta if frame else None


async def prepare(kernel: Kernel, step: str, **arguments: int) -> None:
    answer = await _ask(kernel, step, _PREPARE_SECONDS, **arguments)
    if answer is None or "errno" in answer:
        why = one_line(str(answer.get("message"))) if answer else "it ended, or did not answer"
        raise BackendError(f"A sandbox could not get its workspace on disk ready: {why}.")


async def watch(kernel: Kernel, volume: Volume, settings: Settings) -> None:
    floor = parse_size("disk_reserve", settings.disk_reserve) + 2 * MARGIN
    if volume.mount.kind == "claim":  # its free space need not be any host's
        floor = 0
    limits = settings.limits
    await prepare(kernel, "watch", size=limits.workspace, files=max_files(limits), floor=floor)


def end_at_breach(kernel: Kernel, volume: Volume) -> None:
    def end(breach: asyncio.Future[str]) -> None:
        kernel.condemn(Death("disk", detail=breach.result()))

    breach = volume.breach
    breach.add_done_callback(end)
    kernel.died.add_done_callback(lambda _: breach.remove_done_callback(end))


async def fullness(kernel: Kernel, seconds: float) -> DiskFull | None:
    """After a cell: why its writes may have failed, where the error itself does not say."""
    if not (volume := kernel.volume):
        return None
    if volume.hard:
        was_short, volume.host_was_short = volume.host_was_short, volume.host_is_short
        return DiskFull("host", volume.host_is_short, hard=True) if was_short else None
    report = await _ask(kernel, "report", seconds) or {}
    reason = report.get("full") or report.get("was_full")
    return DiskFull(str(reason), bool(report.get("full")), False) if reason in _REASONS else None
