"""Forks and snapshots. Each is a session that starts from a checkpoint of a sandbox."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, Field

from ...session import Checkpoint
from ..frontend import tenant_of, while_connected
from ..problems import EXPECTED, Problem, problem_of
from .control import (
    DEFAULT_SECONDS,
    DEFAULT_TEMPLATES,
    Limit,
    NextToken,
    Pause,
    Seconds,
    page,
    with_tokens,
)
from .sandbox import Sandbox, now
from .sandboxes import named, sandboxes_of

router = APIRouter()


class Fork(BaseModel):
    timeout: Seconds = DEFAULT_SECONDS
    count: Annotated[int, Field(ge=1, le=100)] = 1


class NewSnapshot(Pause):
    name: Annotated[str, Field(min_length=1, max_length=256)] | None = None


async def _copy(request: Request, source: Sandbox, state: Checkpoint, **changes: Any) -> Sandbox:
    anew = {"started": now(), "idempotency_key": None, "ends": None}
    facts = source.facts.model_copy(update=anew | changes)
    session = source.session
    return await sandboxes_of(request).create(
        source.tenant, facts, session.profile, session.env, source.metadata, state
    )


@router.post("/sandboxes/{id}/fork", status_code=201)
async def fork(request: Request, id: str, wanted: Fork | None = None) -> Any:
    source, wanted = await named(request, id), wanted or Fork()

    async def work() -> list[dict[str, Any]]:
        state, results = await source.checkpoint(), []
        try:
            for _ in range(wanted.count):
                copy = await _copy(request, source, state, timeout=wanted.timeout)
                results.append({"sandbox": await with_tokens(request, copy)})
        except EXPECTED as error:  # the rest would only wait for the same
            problem = problem_of(error)
            failure = {"error": {"code": problem.status_code, "message": problem.message}}
            results += [failure] * (wanted.count - len(results))
        return results

    return await while_connected(request, work())


@router.post("/sandboxes/{id}/snapshots", status_code=201)
async def create_snapshot(request: Request, id: str, wanted: NewSnapshot | None = None) -> Any:
    """A name passes to the new snapshot, and the one that had it is deleted."""
    sandboxes, source = sandboxes_of(request), await named(request, id)
    name = (wanted := wanted or NewSnapshot()).name
    if name in (*DEFAULT_TEMPLATES, *sandboxes.service.pool.profiles):
        raise Problem(400, f"{name!r} is the name of a template. Choose another.")
    state = await while_connected(request, source.checkpoint())
    changes = {"snapshot_of": id, "snapshot_name": name, "timeout": DEFAULT_SECONDS}
    snapshot = await _copy(request, source, state, **changes)
    try:
        await snapshot.pause(variables=wanted.memory)
    except BaseException:
        await snapshot.kill()
        raise
    if name:
        namesakes = await sandboxes.snapshots(source.tenant)
        for earlier in [each for each in namesakes if each.facts.snapshot_name == name][:-1]:
            await earlier.kill()
    return _describe(snapshot)


@router.get("/snapshots")
async def list_snapshots(
    request: Request,
    source: Annotated[str | None, Query(alias="sandboxID")] = None,
    name: str | None = None,
    limit: Limit = 100,
    start: NextToken = 0,
) -> Response:
    found = [
        _describe(each)
        for each in reversed(await sandboxes_of(request).snapshots(tenant_of(request)))
        if source in (None, each.facts.snapshot_of)
        if name in (None, each.facts.snapshot_name, each.id)
    ]
    return page(found, start, limit)


@router.delete("/templates/{id:path}", status_code=204)
async def delete_snapshot(request: Request, id: str) -> None:
    if not (snapshot := await sandboxes_of(request).snapshot(tenant_of(request), id)):
        raise Problem(404, f"There is no snapshot {id!r:.60}.")
    await snapshot.kill()


def _describe(snapshot: Sandbox) -> dict[str, Any]:
    name = snapshot.facts.snapshot_name
    return {"snapshotID": snapshot.id, "names": [name] if name else []}
