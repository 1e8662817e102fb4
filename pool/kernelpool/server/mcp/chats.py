"""What chat apps need: a session named by a header, and links to the files that a call wrote."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable, Sequence

from starlette.requests import HTTPConnection

from ...config import check_key
from ...errors import StoreError
from ...session import LocalSession
from ...text import count, encodable, one_line

LINK_SECONDS = 24 * 3600
MAX_LINKS = 20
_MAX_TEXT = 8000
# What a template gives when the chat has no id yet. Every such chat would get the same sandbox.
_NO_ID = re.compile(r"\{\{|\$\{|(^|[:/])(|new|null|none|undefined)([:/]|$)", re.I)

MakeLink = Callable[[LocalSession, str], Awaitable[str]]


def session_key(request: HTTPConnection, header: str) -> str:
    values = set(request.headers.getlist(header))
    if len(values) != 1 or _NO_ID.search(key := values.pop()):
        raise ValueError(
            f"This service gives each chat its own sandbox, and the call's {header} header is "
            "missing, repeated or holds no chat's id. Nothing was run. The chat app's "
            f"administrator must have it send the chat's id as {header}."
        )
    return check_key(key, f"The {header} header")


async def links_text(session: LocalSession, paths: Sequence[str], make_link: MakeLink) -> str:
    """As Markdown, which a model can repeat as it is."""
    lines = [f"Download links to give the user, good for {LINK_SECONDS // 3600} hours:"]
    for path in paths[:MAX_LINKS]:
        label = re.sub(r"[][\\<>`*_&~$]", r"\\\g<0>", one_line(encodable(path), 80))
        try:
            lines.append(f"- [{label}]({await make_link(session, path)})")
        except StoreError as error:  # the call's own result must still arrive
            return f"[No download links: the store could not be used ({error.why}).]"
        if sum(map(len, lines)) > _MAX_TEXT:
            break
    if rest := len(paths) - (len(lines) - 1):
        lines.append(f"link_file gives a link to any of the {count(rest, 'other file')}.")
    return "\n".join(lines)
