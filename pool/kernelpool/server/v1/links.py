"""Links to a session's files, for a browser that has no token."""

from fastapi import APIRouter, Request, Response

from ...kernel.paths import workspace_path
from ...session.workspace.files import entry_of
from ..frontend import tenant_of
from ..problems import Json
from . import schemas
from .lookup import find, service_of
from .schemas import Key, NewLink

router = APIRouter(tags=["files"])


@router.post("/sessions/{key}/links", responses=schemas.reply_of(schemas.Link))
async def make_link(request: Request, key: Key, new: NewLink) -> Response:
    """A URL from which anyone can download one file, until it expires or the session ends."""
    path, session = workspace_path(new.path), await find(request, key)
    await session.workspace.transfer(lambda transfer: entry_of(transfer, path))
    signer = service_of(request).signer
    return Json(
        {"url": await signer.url(request, tenant_of(request), session, path, new.expires_in)}
    )
