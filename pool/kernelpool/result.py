"""What a cell gave."""

from __future__ import annotations

import base64
import copy
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from .charts import Chart
from .limits import format_size, whole_number
from .records import FileInfo, Usage, record_of
from .rendering import Page, fold_frames
from .text import listing, one_line, shorten, without_escapes

Status = Literal["ok", "error", "timeout", "oom", "crashed", "interrupted"]
Fate = Literal["kept", "restored", "lost"]
Output = dict[str, Any]


@dataclass(frozen=True)
class CellError:
    """The exception that ended a cell.

    Attributes:
        name: The name of its class.
        value: Its message.
        traceback: The whole traceback, as text.
    """

    name: str
    value: str
    traceback: str


@dataclass(frozen=True)
class Image:
    """A picture that a cell displayed.

    Attributes:
        mime: Its type, such as `image/png`.
        data: Its bytes.
    """

    mime: str
    data: bytes = field(repr=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write its bytes to a file."""
        Path(path).write_bytes(self.data)


@dataclass(frozen=True)
class Table:
    """The start of a data frame that a cell displayed.

    Attributes:
        columns: The first 200 names. A pandas index comes first, unless it is of integers and has
            no name. A missing name is `""`, and levels are joined with ` / `.
        types: The library's own name for each column's type, such as `int64` or `String`.
        rows: The first 100, or fewer if they pass 1 MiB as JSON.
        row_count: The number of rows in the whole frame.
        column_count: The number of columns in the whole frame.
    """

    columns: list[str]
    types: list[str]
    rows: list[list[Any]] = field(repr=False)
    row_count: int
    column_count: int


@dataclass(frozen=True, kw_only=True)
class Result:
    """The outcome of a cell or a command. `to_text()` is what a model should read.

    Attributes:
        status: `"ok"`, `"error"`, `"timeout"`, `"oom"`, `"crashed"` or `"interrupted"`.
        exit_code: For a cell, in that order: 0, 1, 124, 137, 128 + the signal (never 0), and 130.
            `sys.exit(n)` gives n.
        state: What became of earlier cells' variables: `"kept"`, `"restored"` from a checkpoint,
            or `"lost"`. A cell that is stopped before it begins leaves that to the next one, and
            says `"kept"`.
        workspace: The same for the files. If only some were lost, the notice names them.
        stdout: What was printed, by child processes too, up to any timeout or crash.
        stderr: The same for standard error.
        value: The last expression as text, or `None`.
        error: The exception that ended the cell, or `None`.
        images: The plots and other pictures that it displayed.
        tables: With `structured=True`, the data frames that it displayed.
        charts: With `structured=True`, the charts that it displayed.
        outputs: All output in order, in nbformat's shapes.
        files: The files that it created or changed.
        seconds: The time that it took.
        truncated: Whether a limit on output cut anything.
        notice: What went wrong and what to do about it, in words for a model; or `None`.
        new_session: True on the first result of a session that began empty.
        usage: Its CPU time and peak memory.
    """

    status: Status
    exit_code: int
    state: Fate = "kept"
    workspace: Fate = "kept"
    stdout: str = ""
    stderr: str = ""
    value: str | None = None
    error: CellError | None = None
    images: list[Image] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    charts: list[Chart] = field(default_factory=list)
    outputs: list[Output] = field(default_factory=list, repr=False)
    files: list[FileInfo] = field(default_factory=list)
    seconds: float = 0.0
    truncated: bool = False
    notice: str | None = None
    new_session: bool = False
    usage: Usage = field(default_factory=Usage)

    @property
    def ok(self) -> bool:
        """Whether the cell ran to its end with no error."""
        return self.status == "ok"

    def to_dict(self) -> dict[str, Any]:
        """Return every field, as strict JSON. An image's data is in base64."""
        return vars(self) | {
            "ok": self.ok,
            "error": asdict(self.error) if self.error else None,
            "images": [
                {"mime": image.mime, "data": base64.b64encode(image.data).decode()}
                for image in self.images
            ],
            "usage": dict(vars(self.usage)),
            "tables": [asdict(table) for table in self.tables],
            "charts": [asdict(chart) for chart in self.charts],
            "outputs": copy.deepcopy(self.outputs),
            "files": [{"path": file.path, "size": file.size} for file in self.files],
        }

    def to_text(self, max_chars: int = 8000) -> str:
        """Return the result as text for a model, shortened in the middle to `max_chars`.

        The notice and the error's name and message stay even if `max_chars` has no room for them.
        """
        room = whole_number("max_chars", max_chars, 1) - len(self.notice or "") - 2
        errors = [output for output in self.outputs if output["output_type"] == "error"]
        # The cell's own error comes last. Others come from a __repr__, or from drawing a plot.
        own_error = errors[-1] if self.error and errors else None
        page = Page([output for output in self.outputs if output is not own_error])
        if self.files:
            names = [f"{one_line(f.path, 60)} ({format_size(f.size)})" for f in self.files]
            page.add_item(f"[files written: {listing(names, 20)}]")
        if self.status == "error" and not self.error:
            page.add_item(f"[exit code {self.exit_code}]")
        body, error = page.text(room), ""
        if self.error:
            error = _error_text(self.error, max(room // 2, room - len(body)))
            body = page.text(room - len(error))
        parts = (body, error, self.notice)
        return "\n".join(part for part in parts if part) or shorten("(no output)", max_chars)


def result_from_dict(body: dict[str, Any]) -> Result:
    """The reverse of `to_dict`."""
    nested = {
        "error": body["error"] and record_of(CellError, body["error"]),
        "images": [Image(each["mime"], base64.b64decode(each["data"])) for each in body["images"]],
        "tables": [record_of(Table, table) for table in body.get("tables", ())],
        "usage": record_of(Usage, body.get("usage", {})),
        "charts": [record_of(Chart, chart) for chart in body.get("charts", ())],
        "files": [record_of(FileInfo, file) for file in body["files"]],
    }
    return record_of(Result, body | nested)


def _error_text(error: CellError, room: int) -> str:
    # A carriage return in the message must not erase the name before it.
    headline = f"{error.name}: {error.value}" if error.value else error.name
    headline, traceback = (
        without_escapes(t.replace("\r", "\n")).strip() for t in (headline, error.traceback)
    )
    traceback = fold_frames(traceback)
    if error.name not in traceback:
        traceback = f"{traceback}\n{headline}".strip()
    if len(traceback) <= room:
        return traceback
    # A long message can push the error's own name out of both the head and the tail.
    frames = traceback.removesuffix(headline.strip()).rstrip()
    headline = shorten(headline, max(room // 2, room - len(frames) - 1, 2 * len(error.name) + 100))
    return f"{shorten(frames, room - len(headline) - 1)}\n{headline}".lstrip("\n")
