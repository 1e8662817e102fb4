"""--output: brings a cell's files and plots into a folder on the host."""

from __future__ import annotations

import errno
import itertools
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from ..errors import LimitExceeded
from ..records import FileInfo
from ..result import Result
from ..session.workspace.upload_download import DownloadWriter
from ..sync import Session
from ..text import count, listing
from .progress import progress

# A script's exit would flush the files that it left open. A cell's end does not.
_FLUSH = """
import contextlib, gc, io
for each in gc.get_objects():
    if issubclass(type(each), (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)):
        with contextlib.suppress(Exception):
            each.flush()
"""


def prepare(folder: Path) -> None:
    """Make the folder, and fail now rather than after the work if it cannot be written."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(folder)) from None


def save(
    session: Session,
    result: Result,
    before: list[FileInfo],
    folder: Path,
    max_bytes: int,
    say: Callable[[str], None],
) -> bool:
    """Save what the cell made, up to `max_bytes` bytes of files. False if some of it could not be.

    `before` lists the workspace as it was when the cell began.
    """
    files = _changed(session, result, before)
    plots = _save_plots(result, folder, {file.path.partition("/")[0] for file in files})
    # Given a project's folder, a sandbox could else plant a .git/config that runs its command.
    hidden = {file.path for file in files if "/." in f"/{file.path}"}
    saved, failures = [], []
    files = [file for file in files if file.path not in hidden]
    with progress(session, "Saving", sum(file.size for file in files if file.size <= max_bytes)):
        for file in files:
            try:
                max_bytes -= _fetch(session, file, folder, max_bytes)
            except (OSError, LimitExceeded) as error:
                failures.append(f"{file.path} ({getattr(error, 'strerror', None) or error})")
            else:
                saved.append(file.path)
    if saved or plots:
        say(f"Saved in {folder}: {listing([*saved, *plots])}")
    if hidden:
        say(f"Hidden files are not saved: {listing(sorted(hidden))}")
    if failures:
        say(f"Could not save {count(len(failures), 'file')}: {'; '.join(failures[:3])}")
    return not failures


def _changed(session: Session, result: Result, before: list[FileInfo]) -> list[FileInfo]:
    touched = {file.path for file in result.files}
    if result.state == "kept":
        flushed = session.run(f"__import__('builtins').exec({_FLUSH!r}, {{}})", timeout=30)
        touched.update(file.path for file in flushed.files)
    # A sandbox that was destroyed may not have said what changed, so sizes are compared too.
    known = set(before)
    return [file for file in session.files.list() if file.path in touched or file not in known]


def _fetch(session: Session, file: FileInfo, folder: Path, max_bytes: int) -> int:
    # Sparse files and hard links can add up to far more than the workspace holds.
    if file.size > max_bytes:
        raise LimitExceeded("the files add up to more than the workspace's size")
    parent, _, name = file.path.rpartition("/")
    target = DownloadWriter(folder).folder(parent)
    if (target / name).is_dir():
        raise OSError(errno.EISDIR, "a folder has that name")
    # By way of an empty folder: a process that still runs could turn the file into a tree.
    with tempfile.TemporaryDirectory(dir=target, prefix=".kernelpool-") as scratch:
        fetched = session.files.download(file.path, Path(scratch, "file"))
        if not fetched.is_file():
            raise OSError(errno.EISDIR, "it is no longer a file")
        size = fetched.stat().st_size
        os.replace(fetched, target / name)
    return size


def _save_plots(result: Result, folder: Path, taken: set[str]) -> list[str]:
    numbers, names = itertools.count(1), []
    for image in result.images:
        suffix = image.mime.removeprefix("image/").removesuffix("+xml")
        while (name := f"plot-{next(numbers)}.{suffix}") in taken:
            pass
        DownloadWriter(folder).write(name, len(image.data), 0, image.data)
        names.append(name)
    return names
