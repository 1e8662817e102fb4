"""A session's files."""

import errno
import stat
import tempfile
from collections.abc import AsyncIterator
from typing import IO, Annotated

from fastapi import APIRouter, Query, Request, Response

from ...kernel.paths import join, workspace_path
from ...kernel.transfer import Entry
from ...kernel_image.guest.frames import CHUNK
from ...limits import MIB
from ...session import LocalSession
from ...session.workspace.upload_download import chunks_of
from ...tasks import write_in_thread
from ...wire import from_segment
from ..frontend import BODY_LIMIT, while_connected
from ..problems import Json, Problem
from . import schemas
from .downloads import Download
from .lookup import find
from .schemas import FilePath, Key

router = APIRouter(tags=["files"])

_ONE = "/sessions/{key}/files/{path:path}"
_RANGED = schemas.DOWNLOAD | {206: schemas.DOWNLOAD[200] | {"description": "A range of it."}}
_HELD_BYTES = 8 * MIB


@router.get("/sessions/{key}/files", responses=schemas.reply_of(schemas.Listing))
async def list_files(
    request: Request,
    key: Key,
    path: Annotated[str, Query(description="A folder, or one file.")] = ".",
    recursive: bool = True,
) -> Response:
    """What is under a folder, with paths from /workspace."""
    if "\ufffd" in path:  # a name that is not UTF-8, which FastAPI has spoilt
        pairs = (pair.partition(b"=") for pair in request.scope["query_string"].split(b"&"))
        raw = {name: value for name, _, value in pairs}.get(b"path", b"")
        path = from_segment(raw.decode("latin-1").replace("+", " "))
    name, workspace = workspace_path(path), (await find(request, key)).workspace
    entries, skipped = await workspace.transfer(
        lambda transfer: transfer.list(name, deep=recursive)
    )
    rows = [
        {
            "path": join(name, entry.path),
            "size": 0 if entry.is_dir else entry.size,
            "type": "folder" if entry.is_dir else "file" if entry.is_file else "other",
        }
        for entry in sorted(entries)
    ]
    return Json({"files": rows, "skipped": skipped})


@router.get(_ONE, responses=_RANGED, response_class=Response)
async def read_file(request: Request, key: Key, path: FilePath) -> Response:
    """A file's bytes, as a download. It takes one `Range`, and an ETag as `If-Range`."""
    name = workspace_path(from_segment(path))
    return Download(request, await find(request, key), name)


@router.head(_ONE, response_class=Response)
async def describe_file(request: Request, key: Key, path: FilePath) -> Response:
    """The headers of a file's download, with its size."""
    return await read_file(request, key, path)


@router.put(_ONE, status_code=204, openapi_extra=schemas.UPLOAD)
async def write_file(
    request: Request, key: Key, path: FilePath, executable: bool = False, folder: bool = False
) -> None:
    """Create or replace a file, whole or not at all; or make a `folder`. Like a cell, this makes
    the session on first use."""
    name = workspace_path(from_segment(path))
    if request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise Problem(415, "Send the file's own bytes, as `curl -T FILE` does, and not a form.")
    mode = stat.S_IFDIR | 0o755 if folder else stat.S_IFREG | (0o755 if executable else 0o644)
    body = _in_chunks(request.stream())
    with tempfile.TemporaryFile() as spool:
        # The start is held, so a small upload that is cut short makes no session.
        await write_in_thread(_first(body, _HELD_BYTES), spool)
        finding = find(request, key, create=True)
        # To watch for the client's going is to read from it, which would take the rest.
        is_whole = spool.tell() < _HELD_BYTES
        session = await (while_connected(request, finding) if is_whole else finding)
        request.scope[BODY_LIMIT] = session.settings.limits.workspace
        await _store(session, Entry(name, mode, 0), spool, body)


async def _store(
    session: LocalSession, entry: Entry, spool: IO[bytes], rest: AsyncIterator[bytes]
) -> None:
    """What the spool holds can be sent again to the next sandbox. The `rest` passes only once."""
    if not session.settings.limits.disk:
        await write_in_thread(rest, spool)
    has_passed = False

    async def chunks() -> AsyncIterator[bytes]:
        nonlocal has_passed
        if has_passed:
            message = "The sandbox ended during the upload. Send the file again"
            raise OSError(errno.EAGAIN, message, entry.path)
        async for chunk in chunks_of(spool):
            yield chunk
        async for chunk in rest:
            has_passed = True
            session.check_open()  # a pool that closes waits for its file calls
            yield chunk

    await session.workspace.transfer(lambda transfer: transfer.store([(entry, chunks())]))


async def _in_chunks(body: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Of at most CHUNK, and few. Each byte is copied once at most."""
    parts, size = list[bytes](), 0
    async for piece in body:
        for at in range(0, len(piece), CHUNK):
            part = piece[at : at + CHUNK]
            if size + len(part) > CHUNK or len(parts) >= 1024:
                yield b"".join(parts)
                parts, size = [], 0
            parts.append(part)
            size += len(part)
    if parts:
        yield b"".join(parts)


async def _first(chunks: AsyncIterator[bytes], size: int) -> AsyncIterator[bytes]:
    while size > 0 and (chunk := await anext(chunks, b"")):
        size -= len(chunk)
        yield chunk


@router.delete(_ONE, status_code=204)
async def remove_file(request: Request, key: Key, path: FilePath) -> None:
    """Remove a file, or a folder with all that it holds."""
    await (await find(request, key)).files.remove(from_segment(path))
