"""Takes new tokens and certificates from their files, as they change or on SIGHUP."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable
from pathlib import Path

from ..errors import KernelPoolError
from .logs import log
from .service import Service, Tables

POLL_SECONDS = 1.0

ReadTokens = Callable[[], tuple[Iterable[str], Tables]]


class Reloader:
    """`read` gives the plain tokens and the tenants, from `config` and whatever overrides it."""

    def __init__(self, service: Service, config: Path | None, read: ReadTokens) -> None:
        self._service, self._read = service, read
        # A pipe, as in `--config <(command)`, cannot be read twice.
        self._config = [config] if config and config.is_file() else []
        self.files = self._config + (service.tls.files if service.tls else [])
        self._loaded = self._stamps()
        self._asked = False

    def ask(self) -> None:
        self._asked = True

    async def watch(self) -> None:
        seen = self._loaded
        while self.files:
            await asyncio.sleep(POLL_SECONDS)
            before, seen = seen, await asyncio.to_thread(self._stamps)
            # Only once they are still: half a file can be valid, and lack some tenants.
            if seen == before and (seen != self._loaded or self._asked):
                self._loaded, self._asked = seen, False
                await self._reload()

    async def _reload(self) -> None:
        """Each part by itself, so that a bad certificate keeps no token from being revoked."""
        parts = {"tokens": self._reload_tokens} if self._config else {}
        if tls := self._service.tls:
            parts["certificate"] = lambda: asyncio.to_thread(tls.reload)
        for part, reload in parts.items():
            try:
                await reload()
            except (KernelPoolError, OSError, ValueError) as error:
                log.error("reload_failed", extra={"fields": {"part": part, "cause": str(error)}})
            else:
                log.info("reloaded", extra={"fields": {"part": part}})

    async def _reload_tokens(self) -> None:
        await self._service.reload(*await asyncio.to_thread(self._read))

    def _stamps(self) -> list[tuple[int, int, int] | None]:
        return list(map(_stamp, self.files))


def _stamp(file: Path) -> tuple[int, int, int] | None:
    try:
        info = file.stat()  # through links, which is how Kubernetes swaps a mounted secret
    except OSError:
        return None
    return info.st_ino, info.st_ctime_ns, info.st_size
