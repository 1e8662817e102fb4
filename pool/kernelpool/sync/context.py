"""Context."""

from __future__ import annotations

import contextlib

from ..api.context import AsyncContext, ContextBase
from ..api.protocols import SessionCore
from ..arguments import CellArguments
from ..errors import Closed
from ..records import ContextInfo
from ..relay import OnOutput
from ..result import Result
from .portal import Portal, documented_as


@documented_as(AsyncContext)
class Context(ContextBase):
    """A further kernel in a session's sandbox. Get one from `Session.context`.

    It shares the files and limits, and has its own variables. Leaving `with` closes it.
    """

    def __init__(self, session: SessionCore, info: ContextInfo, portal: Portal, owner: object):
        super().__init__(session, info)
        self._twin = AsyncContext(session, info)
        self._portal = portal
        self._owner = owner

    def __enter__(self) -> Context:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def run(
        self,
        code: str,
        *,
        timeout: float | None = None,
        on_output: OnOutput | None = None,
        structured: bool = False,
    ) -> Result:
        cell = CellArguments(code, timeout, structured, context=self.id)
        return self._portal.relay(lambda sink: self._session.start(cell, sink), on_output)

    def restart(self) -> None:
        self._portal.call(self._twin.restart)

    def close(self) -> None:
        with contextlib.suppress(Closed):
            self._portal.call(self._twin.close)
