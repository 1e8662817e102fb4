"""The header by which a replica knows that a request, or a reply, comes from another.

It is signed with a secret that is in the store. It stands in for no client's credentials: those
go along, and each replica checks them.
"""

from __future__ import annotations

import hmac
import re
import secrets
from typing import NamedTuple

from starlette.types import Scope

from ..problems import Problem

HEADER = b"kernelpool-replica"
SECRET_FILE = "replicas.secret"

_REQUEST = re.compile(r"(([\w-]+) (\d) ([01]) ([\w,]*) ([0-9a-f]+)) ([0-9a-f]{64})", re.A)


class Hop(NamedTuple):
    """How a request came here. The default is a client's own."""

    target: str = ""  # the id of the replica that it was meant for
    number: int = 0  # of the replicas that have passed it on
    local: bool = False  # it asks what this replica alone has
    avoid: tuple[str, ...] = ()  # the tags of replicas that take no session now
    nonce: str = ""


class HopSigner:
    def __init__(self, secret: bytes) -> None:
        self._secret = secret

    def _sign(self, *parts: str | bytes) -> str:
        text = b"\n".join(part.encode() if isinstance(part, str) else part for part in parts)
        return hmac.digest(self._secret, text, "sha256").hex()

    def request(self, hop: Hop, scope: Scope) -> tuple[str, str]:
        """The header's value, and the nonce that the reply must answer."""
        nonce = secrets.token_hex(8)
        fields = f"{hop.target} {hop.number} {hop.local:d} {','.join(hop.avoid)} {nonce}"
        return (
            f"{fields} {self._sign(fields, scope.get('method', 'GET'), scope['raw_path'])}",
            nonce,
        )

    def check_request(self, value: str, scope: Scope) -> Hop:
        if match := _REQUEST.fullmatch(value):
            fields, target, number, local, avoid, nonce, signature = match.groups()
            expected = self._sign(fields, scope.get("method", "GET"), scope["raw_path"])
            if hmac.compare_digest(expected, signature):
                avoided = tuple(filter(None, avoid.split(",")))
                return Hop(target, int(number), local == "1", avoided, nonce)
        raise Problem(403, "Only a replica of this service may send Kernelpool-Replica.")

    def reply(self, nonce: str, served_by: str) -> str:
        return f"{served_by} {self._sign('reply', nonce, served_by)}"

    def check_reply(self, value: str, nonce: str) -> str | None:
        """The tag of the replica that served the request, if the reply is a replica's."""
        served_by = value.partition(" ")[0]
        if value.isascii() and hmac.compare_digest(self.reply(nonce, served_by), value):
            return served_by
        return None
