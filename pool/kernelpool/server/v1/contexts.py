"""Further kernels. A cell names one by its `context` or its `language`."""

from dataclasses import asdict
from typing import Annotated

from fastapi import APIRouter, Path, Request, Response
from pydantic import BaseModel, Field

from ...arguments import ContextArguments
from ...records import ContextInfo
from ..frontend import while_connected
from ..problems import Json
from . import schemas
from .lookup import find
from .schemas import Key

router = APIRouter(prefix="/sessions/{key}", tags=["contexts"])

ContextId = Annotated[str, Path(description="Its `id`.")]


class NewContext(schemas.Body):
    language: str = Field("python", examples=["bash"])
    cwd: str | None = Field(None, description="From /workspace, or absolute.")


class Contexts(BaseModel):
    contexts: list[ContextInfo]


class Languages(BaseModel):
    languages: list[str]


@router.post("/contexts", status_code=201, responses={201: {"model": ContextInfo}})
async def create_context(request: Request, key: Key, context: NewContext) -> Response:
    """Start a further kernel in the key's session, which is made on first use."""
    arguments = ContextArguments(context.language, context.cwd)

    async def work() -> ContextInfo:
        return await (await find(request, key, create=True)).create_context(arguments)

    return Json(asdict(await while_connected(request, work())), 201)


@router.get("/contexts", responses=schemas.reply_of(Contexts))
async def list_contexts(request: Request, key: Key) -> Response:
    """Its further kernels. One that a cell's `language` started has that as its id."""
    return Json({"contexts": list(map(asdict, await (await find(request, key)).list_contexts()))})


@router.post("/contexts/{id}/restart", status_code=204)
async def restart_context(request: Request, key: Key, id: ContextId) -> None:
    """Go on in a fresh kernel, with no variables."""
    await (await find(request, key)).restart_context(id)


@router.delete("/contexts/{id}", status_code=204)
async def close_context(request: Request, key: Key, id: ContextId) -> None:
    """End its kernel, and all that the kernel has started."""
    await (await find(request, key)).close_context(id)


@router.get("/languages", responses=schemas.reply_of(Languages))
async def languages(request: Request, key: Key) -> Response:
    """The languages that its image has a kernel for."""
    return Json({"languages": await (await find(request, key)).languages()})
