"""A session's state as a whole: looking at it, copying it, and dropping it."""

import asyncio
import json
import tempfile
from collections.abc import AsyncIterator
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from ...arguments import LeaseArguments
from ...config import check_key
from ...session import Checkpoint
from ...session.recovery.checkpoint import encode, encoded_size, state_of
from ...tasks import read_in_thread, write_in_thread
from ...wire import BYTES
from ..frontend import MAX_BODY, tenant_of, while_connected
from ..problems import Json
from . import schemas
from .lookup import find
from .schemas import Key, NewSession
from .sessions import NEW_SESSION, reply_with_session
from .streams import StreamedResponse, Write, attachment

router = APIRouter(tags=["state"])


@router.post("/sessions/{key}/reset", status_code=204)
async def reset(request: Request, key: Key) -> None:
    """Go on in a fresh, empty sandbox."""
    await while_connected(request, (await find(request, key)).reset())


@router.get("/sessions/{key}/variables", responses=schemas.reply_of(schemas.Variables))
async def variables(request: Request, key: Key) -> Response:
    """The names that cells have bound, each with a short summary."""
    found = await while_connected(request, (await find(request, key)).variables())
    return Json({"variables": [asdict(variable) for variable in found]})


@router.get("/sessions/{key}/notebook")
async def notebook(request: Request, key: Key) -> Response:
    """The cells so far and their outputs, as an .ipynb file."""
    book = await while_connected(request, (await find(request, key)).notebook())
    return Json(book, headers=attachment("session.ipynb"))


@router.post("/sessions/{key}/fork", responses=NEW_SESSION)
async def fork(request: Request, key: Key, new: NewSession | None = None) -> Response:
    """A new session with a copy of this one's variables and files."""
    session = await find(request, key)
    return await reply_with_session(
        request, tenant_of(request).fork(session, new.key if new else None)
    )


@router.get("/sessions/{key}/checkpoint", responses=schemas.DOWNLOAD, response_class=Response)
async def checkpoint(request: Request, key: Key) -> Response:
    """The variables and files, as the file that `Checkpoint.load` and /v1/restore take."""
    taken = await while_connected(request, (await find(request, key)).checkpoint())
    state = state_of(taken)
    assert state

    async def write_body(write: Write) -> None:
        async for chunk in read_in_thread(encode(state)):
            await write(chunk)

    headers = {"Content-Length": str(await asyncio.to_thread(encoded_size, state))}
    return StreamedResponse(write_body, BYTES, headers=headers | attachment("session.checkpoint"))


@router.post("/restore", responses=NEW_SESSION, openapi_extra=schemas.UPLOAD)
async def restore(
    request: Request,
    key: str | None = None,
    fields_size: Annotated[int, Query(ge=0, le=MAX_BODY)] = 0,
) -> Response:
    """A new session from the checkpoint in the body. The key must not be in use.

    The body's first `fields_size` bytes are a JSON object with `profile`, `env` and `metadata`.
    """
    fields = bytearray()

    async def after_fields() -> AsyncIterator[bytes]:
        async for chunk in request.stream():
            missing = fields_size - len(fields)
            fields.extend(chunk[:missing])
            yield chunk[missing:]

    if key is not None:
        check_key(key)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "body")
        with path.open("wb") as file:
            await write_in_thread(after_fields(), file)
        arguments = _lease_arguments(fields or b"{}")
        try:
            loaded = await asyncio.to_thread(Checkpoint.load, path)
        except ValueError as error:
            cause = str(error).replace(str(path), "The body").partition(" The file was left")[0]
            raise ValueError(cause) from None
    return await reply_with_session(
        request, tenant_of(request).lease(key, loaded, arguments=arguments)
    )


def _lease_arguments(text: bytes | bytearray) -> LeaseArguments:
    try:
        return LeaseArguments(**json.loads(text))
    except (TypeError, RecursionError, json.JSONDecodeError, UnicodeDecodeError):
        raise ValueError(
            "The body's first fields_size bytes must be a JSON object with no other fields than "
            "profile, env and metadata."
        ) from None
