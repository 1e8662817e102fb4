"""A file of a session as a response: whole, as a range, or only its headers."""

from __future__ import annotations

import asyncio
import errno
import re
from email.utils import formatdate

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from ...kernel.paths import workspace_path
from ...kernel.transfer import Entry, RangedTransfer
from ...session import LocalSession
from ...session.workspace.files import check_size, entry_of
from ...tasks import log, settled
from ...wire import BYTES
from .. import guard
from ..frontend import while_connected
from ..problems import EXPECTED, Problem, problem_of
from .streams import attachment

_RANGE = re.compile(r"bytes=\s*(\d{0,30})-(\d{0,30})\s*", re.A | re.I)


class Download(Response):
    """The bytes go straight from the sandbox or the store to the client.

    The headers wait for the first chunk, so a file that cannot be read is an ordinary error. No
    browser shows it as a page, whatever its name.
    """

    def __init__(self, request: Request, session: LocalSession, path: str) -> None:
        super().__init__()
        self._request, self._session, self._name = request, session, workspace_path(path)
        self._begun: Entry | None = None  # the file that the headers describe
        self._offset = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sending = self._session.workspace.transfer(lambda transfer: self._send_file(transfer, send))
        try:
            await while_connected(self._request, sending)
        except EXPECTED as error:
            if not self._begun:
                raise
            if not isinstance(error, ClientDisconnect):
                # With no end to its body, the connection is closed and the client sees the cut.
                log.warning("a download was cut short (%s)", problem_of(error).kind)
        else:
            await send({"type": "http.response.body"})

    async def _send_file(self, transfer: RangedTransfer, send: Send) -> None:
        """If the sandbox ends under it, this runs again with the next one, and goes on."""
        file = await entry_of(transfer, self._name)
        if self._begun and _tag(self._begun) != _tag(file):
            raise OSError(errno.EAGAIN, "The file changed while it was read", self._name)
        part = self._wanted(file)
        start, end = part or (0, file.size)

        async def begin() -> None:
            headers = {"Content-Length": str(end - start), "Content-Type": BYTES}
            headers |= {"Accept-Ranges": "bytes", "ETag": _tag(file)}
            headers |= {"Last-Modified": formatdate((file.mtime or 0) // 10**9, usegmt=True)}
            if part:
                headers["Content-Range"] = f"bytes {start}-{end - 1}/{file.size}"
            self.init_headers(headers | attachment(self._name.rpartition("/")[2]))
            self._begun, status = file, 206 if part else 200
            await send(
                {"type": "http.response.start", "status": status, "headers": self.raw_headers}
            )

        async def sink(_: Entry, offset: int, data: bytes) -> None:
            if not self._begun:
                await begin()
            await self._write(send, {"type": "http.response.body", "body": data, "more_body": True})
            self._offset = offset + len(data)

        check_size(self._session.workspace, self._name, end - start)
        if self._request.method == "HEAD":
            await transfer.fetch([file._replace(size=0)], lambda *_: begin())  # can it be read?
        else:
            await transfer.fetch([file._replace(size=end)], sink, max(start, self._offset))

    async def _write(self, send: Send, message: Message) -> None:
        """A client that reads nothing must not keep the session awake, or the pool open."""
        sending, seconds = asyncio.ensure_future(send(message)), 0.0
        try:
            self._session.check_open()
            while not await settled(sending, 0.5):
                self._session.check_open()
                if (seconds := seconds + 0.5) >= guard.BODY_GAP_SECONDS:
                    raise ClientDisconnect
            sending.result()
        finally:
            sending.cancel()

    def _wanted(self, file: Entry) -> tuple[int, int] | None:
        """The start and the end of the range. Several, or a malformed one, get the whole file."""
        headers = self._request.headers
        match = _RANGE.fullmatch(headers.get("range", ""))
        if self._request.method != "GET" or headers.get("if-range", _tag(file)) != _tag(file):
            return None
        if not (match and any(match.groups())):
            return None
        first, last = (int(number) if number else None for number in match.groups())
        if first is None:
            start, end = max(file.size - (last or 0), 0), file.size
        elif last is not None and last < first:
            return None
        else:
            start, end = first, file.size if last is None else min(last + 1, file.size)
        if start >= end:
            message = f"The range is outside the file, which has {file.size:,} bytes."
            raise Problem(416, message, headers={"Content-Range": f"bytes */{file.size}"})
        return start, end


def _tag(file: Entry) -> str:
    """Of what a file keeps in a new sandbox and in the store, so a download resumes there."""
    return f'"{file.size:x}-{file.mtime or 0:x}"'
