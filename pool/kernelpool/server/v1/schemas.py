"""The bodies of requests, which are checked, and of replies, which OpenAPI describes."""

from typing import Annotated, Any, Literal

from fastapi import FastAPI, Path
from pydantic import BaseModel, ConfigDict, Field

from ...charts import Chart
from ...records import Stats, Usage, Variable
from ...result import CellError, Fate, Status, Table
from ...wire import BYTES, EVENTS
from ..signing import LONGEST_SECONDS

Key = Annotated[
    str,
    Path(
        description="The session's key, percent-encoded, or the `name` of one that has no key.",
        examples=["chat-42"],
    ),
]
FilePath = Annotated[str, Path(description="From /workspace.", examples=["sales.csv"])]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Cell(Body):
    code: str = Field(description="At most 4 MiB.", examples=["1 + 1"])
    timeout: float | None = Field(
        None, ge=0.001, allow_inf_nan=False, description="Seconds; the pool's own if left out."
    )
    structured: bool = Field(False, description="Fill the result's `tables` and `charts`.")
    language: str | None = Field(
        None, description="Run it in this language's kernel.", examples=["python"]
    )
    context: str | None = Field(
        None, description="Or in the context with this id.", examples=[None]
    )


class NewSession(Body):
    key: str | None = Field(None, description="Printable text of 1 to 256 characters.")


class NewLease(NewSession):
    profile: str | None = Field(None, description="One of the operator's profiles.")
    env: dict[str, str] | None = Field(None, description="Environment variables of this lease.")
    metadata: dict[str, str] | None = Field(None, description="Your own; kept with the session.")


class NewLink(Body):
    path: str = Field(description="One file, from /workspace.", examples=["report.pdf"])
    expires_in: float = Field(3600, ge=1, le=LONGEST_SECONDS, description="Seconds.")


class Link(BaseModel):
    url: str


class Session(BaseModel):
    key: str | None
    name: str = Field(description="What stands for {key} in a URL: the key, or a random name.")
    lease: str = Field(description="Send it as Kernelpool-Lease to get 410 once this has ended.")
    profile: str
    limits: dict[str, float | None] | None = Field(None, description="If it has a named profile.")
    metadata: dict[str, str]
    sandbox_id: str | None
    asleep: bool = Field(description="It is in the store, with no sandbox.")
    busy: bool
    idle_seconds: float
    memory: int | None = Field(None, description="Bytes, by the sandbox's word; on request.")


class Sessions(BaseModel):
    sessions: list[Session]
    complete: bool


class Image(BaseModel):
    mime: str
    data: str = Field(description="In base64.")


class WrittenFile(BaseModel):
    path: str
    size: int


class Result(BaseModel):
    status: Status
    ok: bool
    exit_code: int
    state: Fate
    workspace: Fate
    stdout: str
    stderr: str
    value: str | None
    error: CellError | None
    images: list[Image]
    tables: list[Table]
    charts: list[Chart]
    outputs: list[dict[str, Any]] = Field(description="All output, in nbformat's shapes.")
    files: list[WrittenFile]
    seconds: float
    truncated: bool
    notice: str | None
    new_session: bool = Field(description="The first result of a session that began empty.")
    usage: Usage
    text: str = Field(description="The result for a model to read.")


class JobRow(BaseModel):
    id: str
    done: bool


class Job(JobRow):
    result: Result | None


class Jobs(BaseModel):
    jobs: list[JobRow]


class JobOutputs(BaseModel):
    outputs: list[dict[str, Any]] = Field(description="In nbformat's shapes.")
    next: int = Field(description="The `since` of the next request.")
    done: bool = Field(description="There will be no more.")


class Entry(WrittenFile):
    type: Literal["file", "folder", "other"]


class Listing(BaseModel):
    files: list[Entry]
    skipped: int = Field(description="How many were too many, or too deep, to be listed.")


class Variables(BaseModel):
    variables: list[Variable]


class TenantUsage(BaseModel):
    tenant: str
    leased: int
    max_sessions: int
    waiting: int
    reserved_memory: int = Field(description="The sum of its live sessions' limits, in bytes.")
    leases: int
    cells: int
    cpu_seconds: float
    peak_memory: int = Field(description="Of its largest cell, in bytes.")


class Pool(BaseModel):
    stats: Stats
    stats_of: str | None = Field(description="The tenant that they count, or null for the pool.")
    usage: list[TenantUsage] = Field(description="Since the service started.")
    limits: dict[str, float | None]


class Description(BaseModel):
    text: str


class Cause(BaseModel):
    model_config = ConfigDict(extra="allow")
    type: str
    message: str


class Refusal(BaseModel):
    error: Cause


Replies = dict[int | str, dict[str, Any]]

ERRORS: Replies = {
    "4XX": {"model": Refusal, "description": "A fault of the request; 429 is a full pool."},
    "5XX": {"model": Refusal, "description": "The engine or the sandbox gave no answer."},
}
_BINARY = {BYTES: {"schema": {"type": "string", "format": "binary"}}}
UPLOAD = {"requestBody": {"content": _BINARY}}
DOWNLOAD: Replies = {200: {"description": "A download.", "content": _BINARY}}


def reply_of(model: type[BaseModel], events: str | None = None) -> Replies:
    """Documents a reply, without the cost of checking each one."""
    if events is None:
        return {200: {"model": model}}
    description = f"With `Accept: {EVENTS}`, server-sent events: {events}"
    return {200: {"model": model, "description": description, "content": {EVENTS: {}}}}


def declare_token(api: FastAPI) -> None:
    """The guard asks for it, where FastAPI cannot see."""
    generate = api.openapi

    def openapi() -> dict[str, Any]:
        schema = generate()
        schema["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        return schema | {"security": [{"token": []}]}

    api.openapi = openapi  # type: ignore[method-assign]
