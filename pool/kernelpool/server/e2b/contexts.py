"""Code contexts, on the session's kernels. A language's default one has its name as its id."""

from dataclasses import asdict
from typing import Any

from fastapi import APIRouter, Request
from pydantic import BaseModel

from ...arguments import ContextArguments
from ...records import ContextInfo
from ...session import LocalSession
from ...spec import WORKSPACE
from ..frontend import while_connected
from ..problems import Problem
from .errors import unsupported
from .files import at_home
from .sandboxes import addressed

router = APIRouter(prefix="/contexts")

# E2B starts these with every sandbox. Here the second costs nothing until it is used.
MAIN, JAVASCRIPT = "python", "javascript"


class NewContext(BaseModel):
    language: str | None = None
    cwd: str | None = None


def language_and_context(
    session: LocalSession, language: str | None, id: str | None
) -> tuple[str | None, str | None]:
    """Where a cell runs, as CellArguments has it."""
    if id in (MAIN, JAVASCRIPT, "default") and not language:  # the last is E2B's name for the first
        return (id if id == JAVASCRIPT else None), None
    if id:
        session.contexts.get(id)  # a 404 before the reply begins
    return language or None, id or None


@router.get("")
async def list_contexts(request: Request) -> Any:
    session = (await addressed(request)).session
    defaults = [MAIN, *{JAVASCRIPT}.intersection(await session.languages())]
    found = [ContextInfo(name, name, WORKSPACE) for name in defaults] + session.contexts.list()
    return [asdict(context) for context in {context.id: context for context in found}.values()]


@router.post("")
async def create(request: Request, wanted: NewContext) -> Any:
    session = (await addressed(request)).session
    arguments = ContextArguments(wanted.language or MAIN, at_home(wanted.cwd or ""))
    try:
        return asdict(await while_connected(request, session.create_context(arguments)))
    except (ValueError, PermissionError, NotADirectoryError) as error:
        # The JavaScript SDK shows the message of a 404, and of no other refusal.
        raise Problem(404, str(error)) from None


@router.post("/{id}/restart")
async def restart(request: Request, id: str) -> None:
    sandbox = await addressed(request)
    if id == MAIN:
        await sandbox.session.interrupt()
        await sandbox.forget_variables()
    elif not _is_unused(sandbox.session, id):
        await sandbox.session.restart_context(id)


@router.delete("/{id}")
async def remove(request: Request, id: str) -> None:
    session = (await addressed(request)).session
    if id == MAIN:
        raise unsupported("removing the default Python context", "Restart it instead.")
    if not _is_unused(session, id):
        await session.close_context(id)


def _is_unused(session: LocalSession, id: str) -> bool:
    return id == JAVASCRIPT and all(context.id != id for context in session.contexts.list())
