"""What the core asks of an engine. Every method raises BackendError and no library's own error."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

from ..errors import BackendError
from ..spec import Spec, VolumeMount


@dataclass(frozen=True)
class Engine:
    """What a backend found when it opened."""

    name: str
    memory: int
    cpus: int
    remote: bool  # on another machine, so a broken link may never show as end of input
    facts: Mapping[str, str] = field(default_factory=dict)  # for people: cgroup version, AppArmor…
    image_id: str = ""  # changes whenever the image's content does; empty if nothing can tell
    gvisor: bool = False


class ImageChanged(BackendError):
    """The image was made again since the backend opened, and is not `Spec.image_id`."""


@dataclass(frozen=True)
class Ending:
    """How a sandbox ended, as far as the engine knows."""

    exit_code: int | None = None
    oom: bool = False
    stderr: str = ""  # the last few KiB that its first process wrote there; hostile text
    engine_lost: bool = False  # the engine itself did not answer
    reason: str = ""  # the engine's own account, as a clause: "its pod was evicted"


class Sandbox(Protocol):
    """One started sandbox, and the byte stream to its first process's stdin and stdout."""

    @property
    def id(self) -> str:
        """The engine's name for it."""

    async def read(self) -> bytes:
        """The next bytes of stdout, or b"" once the stream has ended or broken. Never raises.

        One task calls this in a loop. What has not been read is held back at the source.
        """

    def write(self, data: bytes) -> None:
        """Queue bytes for stdin, in order. Never blocks or raises; the caller bounds the queue."""

    async def promote(self) -> None:
        """Called once, when it is warm or awaited: give it a full share of contended CPU time."""

    async def destroy(self) -> Ending:
        """End it and remove it, within a bounded time. Called once; never raises.

        A `read` that is waiting returns b"". If the stream had already ended, the Ending tells why.
        """


class Volume(ABC):
    """One lease's workspace on disk. Its sandboxes have it one after another."""

    hard = False  # its file system enforces the cap; otherwise it is watched
    usable = True  # a further sandbox could take it over
    host_is_short = False  # it may not grow now, as the host's disk is down to its reserve
    host_was_short = False  # since a result last said so

    def __init__(self, mount: VolumeMount) -> None:
        self.mount = mount
        #: Once this is done its sandbox must end. The result is a word that says why.
        self.breach: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    async def can_hand_over(self) -> bool:
        """Called when a kernel has died, before its files are said to be kept. Never raises."""
        return self.usable

    async def prepare_handover(self) -> None:
        """Called when one sandbox has been destroyed, before the next starts. Never raises."""
        if self.breach.done():
            self.breach = asyncio.get_running_loop().create_future()

    @abstractmethod
    async def remove(self) -> None:
        """Called once, when its last sandbox has been destroyed. Never raises."""


class Backend(Protocol):
    """An engine, bound to one Spec. It is used from one event loop."""

    async def open(self, spec: Spec) -> Engine:
        """Reach the engine, check that it can apply every restriction, and provide the image."""

    async def start(self, *, full_share: bool = False, spec: Spec | None = None) -> Sandbox:
        """Start a sandbox, within a bounded time. Failing or cancelled, it leaves nothing.

        With `full_share` it begins as `promote` would leave it, which saves a call to the engine.
        `spec` gives this one another command, limits or mounts, on an engine with an `image_id`.
        """

    async def create_volume(self, spec: Spec) -> Volume:
        """An empty workspace of `spec.limits.disk`. Failing or cancelled, it leaves nothing."""

    async def sweep(self, disk_folder: str | None = None) -> list[str]:
        """Remove what dead owners left, never a live pool's sandboxes, and return the ids.

        It needs no `open` before it.
        """

    async def close(self) -> None:
        """Called last, after every sandbox was destroyed; also after a failed `open`."""


@runtime_checkable
class Inspectable(Protocol):
    """The quick steps of a Backend's `open`, which change nothing. For `kernelpool doctor`."""

    async def inspect(self, spec: Spec) -> Engine:
        """Reach the engine, and read what it is. Called before the others."""

    def check_restrictions(self) -> None:
        """Raise if it cannot apply a restriction that is not waived."""

    async def has_image(self) -> bool:
        """Whether `open` would neither pull nor build."""
