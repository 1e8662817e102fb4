"""The HTTP client of a service: its failures become the errors of a local pool."""

from __future__ import annotations

import contextlib
import json
import os
import re
import ssl
from collections.abc import AsyncIterable, AsyncIterator, Mapping
from typing import Any

import httpx

from .. import tracing
from ..config import HostPath
from ..errors import BackendError, check_process, pool_closed
from ..wire import BYTES, DEFAULT_HOST, DEFAULT_PORT, EVENTS, socket_options, to_json, url_of
from .replies import error_of

CONNECT_SECONDS = 10


class HttpClient:
    def __init__(self, url: str | None, token: str | None, ca: HostPath | None) -> None:
        self.url = _check_url(
            os.environ.get("KERNELPOOL_URL") or url_of(DEFAULT_HOST, DEFAULT_PORT)
            if url is None
            else url
        )
        self.closed = False
        self._has_answered = False
        self.pid = os.getpid()
        self._authorization = f"Bearer {_check_token(token)}"
        # The bare transport: no proxy from the environment, and no redirect, gets the token.
        self._transport = httpx.AsyncHTTPTransport(
            verify=_trusted(self.url, ca),
            limits=httpx.Limits(max_connections=None, keepalive_expiry=30),
            socket_options=socket_options(),
        )

    @contextlib.asynccontextmanager
    async def open(
        self,
        method: str,
        path: str,
        body: Mapping[str, object] | None = None,
        *,
        content: bytes | AsyncIterable[bytes] | None = None,
        events: bool = False,
        headers: Mapping[str, str] | None = None,
    ) -> AsyncIterator[httpx.Response]:
        """A reply that is no error, with its body still to be read. Leaving early hangs up."""
        sent = {"Authorization": self._authorization, **tracing.headers(), **(headers or {})}
        if events:
            sent["Accept"] = EVENTS
        if body is not None or content is not None:
            sent["Content-Type"] = BYTES if body is None else "application/json"
        request = httpx.Request(
            method,
            f"{self.url}/v1{path}",
            headers=sent,
            content=content if body is None else to_json(body),
            # The service keeps the deadlines, and a call may queue behind others for long.
            extensions={"timeout": {"connect": CONNECT_SECONDS}},
        )
        self.check_open()
        try:
            reply = await self._transport.handle_async_request(request)
            self._has_answered = True
            async with contextlib.aclosing(reply):
                if reply.status_code >= 300:
                    raise self._error(reply.status_code, await reply.aread())
                yield reply
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise self._unreachable(error) from error
        except httpx.RequestError as error:
            self.check_open()
            raise self.broken() from error

    async def ask(self, method: str, path: str, body: Mapping[str, object] | None = None) -> Any:
        async with self.open(method, path, body) as reply:
            return await self.read(reply)

    async def read(self, reply: httpx.Response) -> Any:
        return self._parse(await reply.aread() or b"null")

    async def events(self, reply: httpx.Response) -> AsyncIterator[tuple[str, Any]]:
        name = ""
        async for line in reply.aiter_lines():
            if line.startswith("event: "):
                name = line[7:]
            elif line.startswith("data: "):
                if name == "error":
                    raise self._error(502, line[6:].encode())
                yield name, self._parse(line[6:])

    async def close(self) -> None:
        self.closed = True
        await self._transport.aclose()

    def _parse(self, text: bytes | str) -> Any:
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            raise self.not_kernelpool() from None

    def _unreachable(self, error: Exception) -> BackendError:
        cause: BaseException | None = error
        while cause and not isinstance(cause, ssl.SSLError):
            cause = cause.__cause__ or cause.__context__
        if isinstance(cause, ssl.SSLCertVerificationError):
            return BackendError(
                f"The TLS certificate of {self.url} is not trusted: "
                f"{cause.verify_message.rstrip('.')}. Use a name that it was issued for, and give "
                "its issuer's certificate as ca=, --ca or KERNELPOOL_CA."
            )
        if cause:
            return BackendError(
                f"The TLS handshake with {self.url} failed ({error}). "
                "If the service has no tls_cert, use http://."
            )
        return BackendError(
            f"No service answers at {self.url} ({str(error) or 'timed out'}). "
            "Start `kernelpool serve`, or check the URL."
        )

    def not_kernelpool(self) -> BackendError:
        return BackendError(f"What answers at {self.url} is not kernelpool. Check the URL.")

    def broken(self) -> BackendError:
        if not self._has_answered and self.url.startswith("http:"):
            return BackendError(
                f"{self.url} closed the connection with no reply. If the service has TLS, use "
                "https://. Otherwise check the service and its log."
            )
        return BackendError(
            f"The connection to {self.url} broke, so the call may or may not have been done. "
            "Check the service and its log."
        )

    def _error(self, status: int, body: bytes) -> Exception:
        if status == 401:
            return BackendError(
                f"The service at {self.url} refused the token. "
                "Give the one that `kernelpool serve` was given, or printed."
            )
        try:
            return error_of(json.loads(body)["error"])
        except (ValueError, LookupError, TypeError):
            return BackendError(
                f"{self.url} answered {status}, and not as kernelpool does. "
                "Check the URL, and any proxy before the service."
            )

    def check_open(self) -> None:
        check_process(self.pid)
        if self.closed:
            raise pool_closed()


def _check_url(url: object) -> str:
    with contextlib.suppress(httpx.InvalidURL):
        parts = httpx.URL(url if isinstance(url, str) else "")
        is_bare = not (parts.query or parts.fragment or parts.userinfo)
        if (
            parts.scheme in ("http", "https")
            and parts.host
            and is_bare
            and (parts.port or 0) < 65536
        ):
            return str(parts).rstrip("/").removesuffix("/v1")
    # It is not repeated here: it may hold a token.
    raise ValueError("The URL must be like http://127.0.0.1:8000, with the token given apart.")


def _trusted(url: str, ca: HostPath | None) -> ssl.SSLContext | bool:
    if not url.startswith("https:"):
        if ca is not None:
            raise ValueError(f"ca is given, but {url} has no TLS. Use https://.")
        return False  # loading the certificates takes a while
    if not (ca := ca or os.environ.get("KERNELPOOL_CA")):
        return True
    try:
        return ssl.create_default_context(cafile=os.path.expanduser(ca))
    except OSError as error:
        raise ValueError(
            f"ca: {ca} must be a PEM file of certificates: {error.strerror}."
        ) from None


def _check_token(token: str | None) -> str:
    if token is None:  # the service's own variable, which may list several
        token = os.environ.get("KERNELPOOL_TOKEN", "").partition(",")[0]
    if not (isinstance(token, str) and re.fullmatch(r"\s*[!-~]+\s*", token)):
        raise ValueError("Give the service's token, as token= or in KERNELPOOL_TOKEN.")
    return token.strip()
