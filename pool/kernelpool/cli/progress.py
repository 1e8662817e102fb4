"""Shows on stderr how far a large input or output has come."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..limits import MIB, format_size
from ..sync import Session
from ..sync.session import local_session
from ..text import one_line
from .errors import say

LARGE = 100 * MIB
LINE_SECONDS = 5.0


@contextmanager
def progress(session: Session, title: str, total: int) -> Iterator[None]:
    """Of the session's transfers meanwhile: a bar on a terminal, and lines anywhere else."""
    if total < LARGE:
        yield
        return
    workspace = local_session(session)[0].workspace
    with (_bar if sys.stderr.isatty() else _lines)(one_line(title, 60), total) as advance:
        workspace.on_bytes = advance
        try:
            yield
        finally:
            workspace.on_bytes = None


@contextmanager
def _bar(title: str, total: int) -> Iterator[Callable[[int], None]]:
    from rich import progress as bars
    from rich.console import Console

    with bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.DownloadColumn(binary_units=True),
        bars.TransferSpeedColumn(),
        bars.TimeRemainingColumn(),
        console=Console(stderr=True),
        redirect_stdout=False,
        redirect_stderr=False,
    ) as bar:
        task = bar.add_task(title, total=total)
        yield lambda size: bar.advance(task, size)


@contextmanager
def _lines(title: str, total: int) -> Iterator[Callable[[int], None]]:
    done, shown_at = 0, time.monotonic()

    def show() -> None:
        say(f"{title}: {min(100 * done // total, 100)}% of {format_size(total)}")

    def advance(size: int) -> None:
        nonlocal done, shown_at
        done += size
        if time.monotonic() - shown_at >= LINE_SECONDS and done < total:
            shown_at = time.monotonic()
            show()

    show()
    yield advance
    show()
