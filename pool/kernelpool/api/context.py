"""AsyncContext."""

from __future__ import annotations

import contextlib

from ..arguments import CellArguments
from ..errors import Closed, NoSuchContext
from ..records import ContextInfo
from ..relay import OnOutput, relay
from ..result import Result
from .protocols import SessionCore


class ContextBase:
    def __init__(self, session: SessionCore, info: ContextInfo) -> None:
        self._session = session
        self._info = info

    def __repr__(self) -> str:
        return f"<{self.language} context {self.id}>"

    @property
    def id(self) -> str:
        """Its id in the service's routes, and in notices."""
        return self._info.id

    @property
    def language(self) -> str:
        """Its kernel's language."""
        return self._info.language


class AsyncContext(ContextBase):
    """A further kernel in a session's sandbox. Get one from `AsyncSession.context`.

    It shares the files and limits, and has its own variables. Leaving `async with` closes it.
    """

    async def __aenter__(self) -> AsyncContext:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    async def run(
        self,
        code: str,
        *,
        timeout: float | None = None,
        on_output: OnOutput | None = None,
        structured: bool = False,
    ) -> Result:
        """Run a cell as the session's `run` does. It waits only for this context's cells."""
        cell = CellArguments(code, timeout, structured, context=self.id)
        return await relay(lambda sink: self._session.start(cell, sink), on_output)

    async def restart(self) -> None:
        """Go on in a fresh kernel, with no variables. A cell that is running is stopped."""
        await self._session.restart_context(self.id)

    async def close(self) -> None:
        """End its kernel, and all that the kernel has started."""
        with contextlib.suppress(Closed, NoSuchContext):
            await self._session.close_context(self.id)
