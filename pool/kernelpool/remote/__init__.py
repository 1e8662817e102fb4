"""A pool in another process, reached through `kernelpool serve`.

The client needs an extra, so it is loaded only as it is called.
"""

from __future__ import annotations

from importlib.util import find_spec
from typing import TYPE_CHECKING

from ..config import HostPath
from ..errors import install_command

if TYPE_CHECKING:
    from .client import AsyncRemotePool, RemotePool


def connect(
    url: str | None = None, *, token: str | None = None, ca: HostPath | None = None
) -> RemotePool:
    """Connect to `kernelpool serve`. This needs the `server` extra.

    The pool that it returns has the methods of `Pool` except `wait`, and gives the same sessions,
    results and errors.

    Args:
        url: The service's address. The default is `KERNELPOOL_URL`.
        token: The default is `KERNELPOOL_TOKEN`.
        ca: A PEM file of the certificates to trust, in place of the usual ones. The default is
            `KERNELPOOL_CA`.
    """
    _check_extra()
    from .client import RemotePool

    return RemotePool(url, token=token, ca=ca)


def connect_async(
    url: str | None = None, *, token: str | None = None, ca: HostPath | None = None
) -> AsyncRemotePool:
    """As `connect`, for asyncio. The pool connects when it is awaited, entered or first used."""
    _check_extra()
    from .client import AsyncRemotePool

    return AsyncRemotePool(url, token=token, ca=ca)


def _check_extra() -> None:
    if not find_spec("httpx"):
        message = f"Connecting needs httpx. Add it with: {install_command('server')}"
        raise ModuleNotFoundError(message, name="httpx")
