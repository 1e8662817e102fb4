"""The tools. A class's docstring and fields are what the model reads."""

from __future__ import annotations

import base64
import codecs
import inspect
import io
import json
from collections import Counter
from typing import Annotated, ClassVar, Literal

from mcp import types
from pydantic import BaseModel, ConfigDict, Field, PrivateAttr

from ...arguments import CellArguments, CommandArguments
from ...errors import LimitExceeded
from ...kernel.paths import workspace_path
from ...limits import KIB, format_size
from ...relay import OutputSink
from ...result import Result
from ...session import LocalSession
from ...session.workspace.files import entry_of, read_into
from ...spec import WORKSPACE
from ...text import count, encodable, one_line, shorten
from ..results import render
from . import images

MAX_TEXT = 48 * KIB
MAX_BINARY = 720 * KIB  # as base64, with its envelope, under the 1 MB that clients take
MAX_IMAGES = 10
MAX_LISTED = 300
MAX_LISTING = 64 * KIB
MAX_TIMEOUT = 600.0  # or the pool's own, if that is longer

Path = Annotated[str, Field(description="Relative to /workspace.")]
Encoding = Annotated[Literal["utf-8", "base64"], Field(description="base64 is for binary files.")]


def reply(text: str, *shown: types.ImageContent, failed: bool = False) -> types.CallToolResult:
    return types.CallToolResult(content=[types.TextContent(text=text), *shown], is_error=failed)


class Tool(BaseModel):
    model_config = ConfigDict(extra="forbid")
    read_only: ClassVar[bool] = False
    _to_link: list[str] = PrivateAttr(default_factory=list)

    @property
    def to_link(self) -> list[str]:
        """After `perform`, the files that the user may want to download."""
        return self._to_link

    @classmethod
    def declare(cls, name: str, description: str = "", open_world: bool = False) -> types.Tool:
        schema = cls.model_json_schema()
        for part in (schema, *schema["properties"].values()):
            part.pop("title")
        schema.pop("description", None)
        return types.Tool(
            name=name,
            description=description or " ".join(inspect.cleandoc(cls.__doc__ or "").split()),
            input_schema=schema,
            annotations=types.ToolAnnotations(
                read_only_hint=cls.read_only, open_world_hint=open_world
            ),
        )

    async def perform(self, session: LocalSession, sink: OutputSink) -> types.CallToolResult:
        raise NotImplementedError


def _checked(timeout: float | None, session: LocalSession) -> float | None:
    longest = session.group.max_timeout or max(MAX_TIMEOUT, session.settings.timeout)
    if (timeout or 0) > longest:
        raise LimitExceeded(f"timeout is in seconds, and may be at most {longest:g}.")
    return timeout


class RunPython(Tool):
    code: str = Field(description="Python. IPython's !commands and %magics work too.")
    timeout: float | None = Field(
        None, gt=0, description="Seconds, for a cell that needs longer than the usual limit."
    )
    language: str | None = Field(
        None,
        description="Leave it out for Python. Another, such as bash or javascript, has a kernel "
        "with its own variables and the same files. If there is none, the error lists the others.",
    )

    async def perform(self, session: LocalSession, sink: OutputSink) -> types.CallToolResult:
        cell = CellArguments(self.code, _checked(self.timeout, session), language=self.language)
        result = await session.start(cell, sink).result()
        self._to_link = [file.path for file in result.files]
        text = await render(Result.to_text, result)
        first = [image.data for image in result.images[:MAX_IMAGES]]
        shown, reasons = await images.fit_all(session, first, MAX_BINARY - len(json.dumps(text)))
        reasons += [f"a result holds {MAX_IMAGES}"] * (len(result.images) - len(first))
        for reason, times in Counter(reasons).items():
            text += f"\n[{count(times, 'image')} not shown: {reason}.]"
        return reply(text, *shown, failed=not result.ok)


class RunShell(Tool):
    """Run a bash command in the sandbox of run_python, with the same files and limits. Each call
    is a new shell with no input, so `cd` and `export` do not last. At the timeout the command is
    killed, and Python's variables are kept. To leave a server running, end the line with `&` and
    redirect its output to a file."""

    command: str
    cwd: Path = "."
    timeout: float | None = Field(
        None, gt=0, description="Seconds, for a command that needs longer than the usual limit."
    )

    async def perform(self, session: LocalSession, sink: OutputSink) -> types.CallToolResult:
        timeout = _checked(self.timeout, session)
        command = CommandArguments(self.command, cwd=self.cwd, timeout=timeout)
        result = await session.execute(command, sink).result()
        self._to_link = [file.path for file in result.files]
        return reply(await render(Result.to_text, result), failed=not result.ok)


class ReadFile(Tool):
    """Read a file in /workspace: text, or an image to look at. Of a long text only the start is
    returned."""

    read_only = True
    path: Path
    encoding: Encoding = "utf-8"

    async def perform(self, session: LocalSession, sink: OutputSink) -> types.CallToolResult:
        file = io.BytesIO()
        size = await read_into(file, session.workspace, self.path, MAX_BINARY + 1)
        data, what = file.getvalue(), f"{one_line(self.path)} ({format_size(size)})"
        if self.encoding == "base64":
            if size > MAX_BINARY:
                raise LimitExceeded(f"{what} is over {format_size(MAX_BINARY)}. Split it first.")
            return reply(base64.b64encode(data).decode())
        if images.header_of(data):
            path = f"{WORKSPACE}/{workspace_path(self.path)}"
            try:
                return reply(what, await images.fit(session, data, MAX_BINARY, path))
            except images.NotShown as reason:
                raise LimitExceeded(f"{what} cannot be shown: {reason}.") from None
        is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        decoder = codecs.getincrementaldecoder("utf-16" if is_wide else "utf-8-sig")()
        try:
            text = decoder.decode(data[:MAX_TEXT], final=size <= MAX_TEXT)
        except UnicodeError:
            text = "\0"
        if "\0" in text:
            raise ValueError(
                f"{what} is binary, or text that is not UTF-8. Open it with run_python, "
                "or pass encoding='base64'."
            )
        if size > MAX_TEXT:
            text += f"\n[The first {format_size(MAX_TEXT)} of {what}. Use run_python for the rest.]"
        return reply(text or "(empty file)")


class WriteFile(Tool):
    """Create or replace a file in /workspace, with the folders above it. Code can then open it,
    or import it if it is a module."""

    path: Path
    content: str
    encoding: Encoding = "utf-8"

    async def perform(self, session: LocalSession, sink: OutputSink) -> types.CallToolResult:
        data = self.content.encode()
        if self.encoding == "base64":
            try:
                data = base64.b64decode(b"".join(data.split()), validate=True)
            except ValueError as error:
                raise ValueError(f"content is not base64: {error}") from None
        await session.files.write(self.path, data)
        self._to_link = [workspace_path(self.path)]
        return reply(f"Wrote {one_line(self.path)} ({format_size(len(data))}).")


class ListFiles(Tool):
    """List the files in /workspace, or under one of its folders, with their sizes."""

    read_only = True
    path: Path = "."

    async def perform(self, session: LocalSession, sink: OutputSink) -> types.CallToolResult:
        files = await session.files.list(self.path)
        lines = [f"{encodable(f.path)} ({format_size(f.size)})" for f in files[:MAX_LISTED]]
        if len(files) > MAX_LISTED:
            lines.append(f"[and {len(files) - MAX_LISTED:,} more; name a folder to see its files]")
        return reply(shorten("\n".join(lines), MAX_LISTING) or "(no files)")


class LinkFile(Tool):
    """Get a link from which the user can download a file in /workspace."""

    read_only = True
    path: Path

    async def perform(self, session: LocalSession, sink: OutputSink) -> types.CallToolResult:
        name = workspace_path(self.path)
        file = await session.workspace.transfer(lambda transfer: entry_of(transfer, name))
        self._to_link = [name]
        return reply(f"{one_line(name)} has {format_size(file.size)}.")


class Reset(Tool):
    """Start again in a fresh sandbox. All variables, imports and files are deleted."""

    async def perform(self, session: LocalSession, sink: OutputSink) -> types.CallToolResult:
        await session.reset()
        return reply("The sandbox is fresh: no variables, imports or files.")


TOOLS: dict[str, type[Tool]] = {
    "run_python": RunPython,
    "read_file": ReadFile,
    "write_file": WriteFile,
    "list_files": ListFiles,
    "reset": Reset,
    "run_shell": RunShell,
}
