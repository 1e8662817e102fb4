from __future__ import annotations

import asyncio
import functools
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack
from typing import Any

import pytest

from kernelpool.backends import create_backend
from kernelpool.backends.docker import connect
from kernelpool.image import ensure_image
from kernelpool.limits import Limits
from kernelpool.spec import Spec
from support.daemons import MACHINE, Daemon

from .probe import EVALUATE, Opener, Rig, python


@pytest.fixture(scope="session")
def image() -> str:
    with connect(MACHINE) as client:
        return ensure_image(client)


@pytest.fixture(scope="module")
def shared_daemon(image: str) -> Iterator[Daemon]:
    # Defaults that a sandbox must not inherit.
    settings = {"init": True, "default-ipc-mode": "shareable", "default-cgroupns-mode": "host"}
    with Daemon(gvisor=True, settings=settings) as daemon:
        daemon.load(image)
        yield daemon


@pytest.fixture
def daemon(shared_daemon: Daemon, monkeypatch: pytest.MonkeyPatch) -> Daemon:
    """A private daemon, so that every container on it is the test's own."""
    shared_daemon.use(monkeypatch)
    return shared_daemon


@pytest.fixture
def backend_name() -> str:
    return "docker"


@pytest.fixture
async def open_backend(backend_name: str, image: str) -> AsyncIterator[Opener]:
    """Opens a backend on the daemon that the environment names. Takes the fields of Spec."""

    async def destroy_rest(rig: Rig) -> None:
        await asyncio.gather(*(sandbox.destroy() for sandbox in rig.live))

    async with AsyncExitStack() as stack:

        async def opener(**fields: Any) -> Rig:
            backend = create_backend(backend_name)
            stack.push_async_callback(backend.close)
            spec = functools.partial(Spec, command=python(EVALUATE), limits=Limits(), image=image)
            rig = Rig(backend, await backend.open(spec(**fields)))
            stack.push_async_callback(destroy_rest, rig)
            return rig

        yield opener
