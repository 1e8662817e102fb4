"""A session's files. Bodies pass through a nameless temporary file, so memory stays flat and a
slow client never runs down the deadline of a transfer with the sandbox."""

import contextlib
import stat
import tempfile
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from ...kernel.paths import join, workspace_path
from ...kernel.transfer import Entry
from ...session import LocalSession
from ...session.workspace.files import read_into
from ...session.workspace.upload_download import chunks_of
from ...tasks import write_in_thread
from ...wire import from_segment
from ..frontend import while_connected
from ..problems import Json, Problem
from . import schemas
from .lookup import find
from .schemas import FilePath, Key
from .streams import file_response

router = APIRouter(tags=["files"])

_ONE = "/sessions/{key}/files/{path:path}"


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


@router.get(_ONE, responses=schemas.DOWNLOAD, response_class=Response)
async def read_file(request: Request, key: Key, path: FilePath) -> Response:
    """A file's bytes, as a download."""
    name = workspace_path(from_segment(path))
    return await download(request, await find(request, key), name)


async def download(request: Request, session: LocalSession, path: str) -> Response:
    with contextlib.ExitStack() as stack:
        spool = stack.enter_context(tempfile.TemporaryFile())
        await while_connected(request, read_into(spool, session.workspace, path))
        stack.pop_all()
    return file_response(spool, path.rpartition("/")[2])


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
    with tempfile.TemporaryFile() as spool:
        await write_in_thread(request.stream(), spool)
        entry = Entry(name, mode, spool.tell())
        workspace = (await while_connected(request, find(request, key, create=True))).workspace
        await workspace.transfer(lambda transfer: transfer.store([(entry, chunks_of(spool))]))


@router.delete(_ONE, status_code=204)
async def remove_file(request: Request, key: Key, path: FilePath) -> None:
    """Remove a file, or a folder with all that it holds."""
    await (await find(request, key)).files.remove(from_segment(path))
