"""One sandbox and its inputs, for a command that needs no warm pool."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from ..config import Options
from ..limits import max_files
from ..session.workspace.upload_download import plan_upload
from ..spec import WORKSPACE
from ..sync import Pool, Session
from ..sync.pool import local_pool
from ..sync.session import local_session
from .progress import progress

Inputs = Annotated[
    list[Path] | None,
    typer.Option(
        "--input", metavar="PATH", help="A file or folder to copy in, by name. Repeatable."
    ),
]


def check_inputs(inputs: Sequence[Path]) -> None:
    for path in inputs:
        path.expanduser().stat()
    for name, times in Counter(path.name for path in set(inputs)).items():
        if times > 1:
            raise ValueError(
                f"{times} inputs are named {name}, and one would replace another in {WORKSPACE}. "
                "Rename one, or give their folders instead."
            )


@contextmanager
def single_session(
    options: Options, inputs: Sequence[Path] = (), *, carry_files: bool = True
) -> Iterator[Session]:
    """A session whose sandbox is the only one started, unless a failure calls for another.

    Nothing is preloaded unless `options` asks: with no warm pool, the user would wait for it.
    Carrying files past a failure takes a second sandbox, so a command that ends there can decline.
    """
    defaults: Options = {"preload": (), "idle_timeout": None}
    one_warm: Options = {"warm": 1}
    # With warm=0, opening would start a sandbox only to prove that it can, and discard it.
    with Pool(**defaults | options | one_warm) as pool:
        local_pool(pool).stop_refilling()
        with pool.lease() as session:
            local_session(session)[0].slot.recovers = carry_files
            for path in inputs:
                _upload(session, path)
            yield session


def _upload(session: Session, path: Path) -> None:
    limits = local_session(session)[0].settings.limits
    plan = plan_upload(path.expanduser(), "", max_files(limits))
    size = sum(entry.size for entry, _ in plan)
    with progress(session, f"Copying {path.name}", size if size <= limits.workspace else 0):
        session.files.upload(path)
