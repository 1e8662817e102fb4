"""`sandbox.files`: contents over /files, and the rest over Connect's JSON protocol."""

import asyncio
import contextlib
import errno
import gzip
import os
import posixpath
import re
import stat
import tempfile
import zlib
from datetime import datetime, timezone
from typing import IO, Annotated, Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field
from starlette.datastructures import UploadFile

from ...arguments import CommandArguments
from ...kernel.paths import join, workspace_path
from ...kernel.transfer import Entry
from ...kernel_image.guest.frames import CHUNK
from ...limits import MIB
from ...session import LocalSession
from ...session.workspace.files import check_size
from ...session.workspace.upload_download import chunks_of
from ...spec import WORKSPACE
from ...tasks import write_in_thread
from ...text import encodable, one_line
from ..frontend import BODY_LIMIT, tenant_of
from ..problems import Json, Problem
from ..v1.downloads import Download
from . import rpc
from .sandboxes import SIGNED_ID, addressed, sandboxes_of

router = APIRouter()
rpc_router = APIRouter(prefix="/filesystem.Filesystem", route_class=rpc.Route)

HOME = "/home/user"
_HOME = re.compile(rf"^({HOME}|~)(?=/|\Z)")
_FOLDER = stat.S_IFDIR | 0o755
_TYPES = {stat.S_IFDIR: "DIRECTORY", stat.S_IFREG: "FILE", stat.S_IFLNK: "SYMLINK"}
_MOVE = 'mkdir -p -- "${2%/*}" && mv -fT -- "$1" "$2"'


class Target(BaseModel):
    path: str = ""


class Listing(Target):
    depth: Annotated[int, Field(ge=0)] = 1


class Move(BaseModel):
    source: str
    destination: str


def at_home(path: str) -> str:
    """E2B's home folder is our workspace."""
    return _HOME.sub(WORKSPACE, path)


def _name(path: str) -> str:
    return workspace_path(at_home(path))


def _full(name: str) -> str:
    return join(WORKSPACE, name)


@router.get("/files")
async def read(request: Request, path: str) -> Response:
    if sandboxes_of(request).service.is_asked(request):  # whose signature this is
        return Json([tenant_of(request).id, request.scope.get(SIGNED_ID, "")])
    return Download(request, (await addressed(request)).session, at_home(path))


@router.post("/files")
async def write(request: Request, path: str | None = None) -> Any:
    """Bodies pass through temporary files, so a slow client runs down no sandbox's deadline."""
    session = (await addressed(request)).session
    request.scope[BODY_LIMIT] = session.settings.limits.workspace + MIB  # with a form's own bytes
    async with contextlib.AsyncExitStack() as stack:
        stack.enter_context(session.in_use())  # a pause waits for it
        if request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
            form = await stack.enter_async_context(request.form(max_fields=10))
            parts = [part for part in form.getlist("file") if isinstance(part, UploadFile)]
            files = [(path or part.filename, part.file) for part in parts]
        else:
            spool: Any = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            await write_in_thread(request.stream(), spool)
            if request.headers.get("content-encoding") == "gzip":
                packed, spool = spool, stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
                await _unpack(packed, spool, session)
            files = [(path, spool)]
        if not files or not all(name for name, _ in files):
            raise Problem(400, "Send a body with ?path=, or named multipart files as `file`.")
        entries = [
            (Entry(_name(name or ""), stat.S_IFREG | 0o644, file.seek(0, 2)), file)
            for name, file in files
        ]
        check_size(session.workspace, "The upload", sum(entry.size for entry, _ in entries))
        await session.workspace.transfer(lambda t: t.store((e, chunks_of(f)) for e, f in entries))
    return [
        {"name": posixpath.basename(entry.path), "path": _full(entry.path), "type": "file"}
        for entry, _ in entries
    ]


async def _unpack(packed: IO[bytes], into: IO[bytes], session: LocalSession) -> None:
    packed.seek(0)
    try:
        with gzip.GzipFile(fileobj=packed, mode="rb") as file:
            # On a thread: a body of empty members gives no chunk to pause at.
            while chunk := await asyncio.to_thread(file.read, CHUNK):
                await asyncio.to_thread(into.write, chunk)
                check_size(session.workspace, "What has been unpacked so far", into.tell())
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise Problem(400, f"The body is not gzip: {error}") from None


@rpc_router.post("/Stat")
async def get_info(request: Request, target: Target) -> Any:
    return {"entry": _describe(await _stat((await addressed(request)).session, _name(target.path)))}


@rpc_router.post("/ListDir")
async def list_folder(request: Request, wanted: Listing) -> Any:
    name, depth = _name(wanted.path), wanted.depth or 1
    workspace = (await addressed(request)).session.workspace
    entries, skipped = await workspace.transfer(
        lambda transfer: transfer.list(name, deep=depth > 1)
    )
    if entries and not entries[0].path:
        raise Problem(400, f"{_full(name)} is not a folder.")
    if skipped:
        raise Problem(400, f"{_full(name)} holds too many files to list. Name a folder inside it.")
    shown = (entry for entry in sorted(entries) if entry.path.count("/") < depth)
    return {"entries": [_describe(e._replace(path=join(name, e.path))) for e in shown]}


@rpc_router.post("/MakeDir")
async def make_folder(request: Request, target: Target) -> Any:
    session, name = (await addressed(request)).session, _name(target.path)
    with contextlib.suppress(FileNotFoundError):
        if (await _stat(session, name)).is_dir:
            raise Problem(409, "The folder is there already.")  # the SDK then returns False
    try:
        await session.workspace.transfer(lambda t: t.store([(Entry(name, _FOLDER, 0), None)]))
    except NotADirectoryError:
        raise Problem(400, f"A file is in the way of {_full(name)}.") from None
    return {"entry": _describe(await _stat(session, name))}


@rpc_router.post("/Remove")
async def remove(request: Request, target: Target) -> Any:
    with contextlib.suppress(FileNotFoundError):
        await (await addressed(request)).session.files.remove(at_home(target.path))
    return {}


@rpc_router.post("/Move")
async def rename(request: Request, move: Move) -> Any:
    session = (await addressed(request)).session
    source, destination = _name(move.source), _name(move.destination)
    await _stat(session, source)
    command = ["sh", "-c", _MOVE, "sh", _full(source), _full(destination)]
    result = await session.execute(CommandArguments(command), None).result()
    if not result.ok:
        raise Problem(400, one_line(result.stderr or result.to_text()))
    return {"entry": _describe(await _stat(session, destination))}


async def _stat(session: LocalSession, name: str) -> Entry:
    async def rows(path: str) -> list[Entry]:
        return (await session.workspace.transfer(lambda t: t.list(path, deep=False)))[0]

    try:
        own = await rows(name)
    except NotADirectoryError:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name) from None
    if not own or own[0].path:  # a folder gives its contents, and its own row is in its parent
        parent, base = posixpath.split(name)
        own = [entry for entry in await rows(parent) if entry.path == base and entry.is_dir]
    return own[0]._replace(path=name) if own else Entry(name, _FOLDER, 0)


def _describe(entry: Entry) -> dict[str, Any]:
    path = encodable(_full(entry.path))
    modified = datetime.fromtimestamp((entry.mtime or 0) / 1e9, timezone.utc)
    return {
        "name": posixpath.basename(path),
        "path": path,
        "type": f"FILE_TYPE_{_TYPES.get(stat.S_IFMT(entry.mode), 'UNSPECIFIED')}",
        "size": str(entry.size),
        "mode": entry.mode & 0o777,
        "permissions": stat.filemode(entry.mode),
        "owner": "user",
        "group": "user",
        "modifiedTime": modified.strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
    }
