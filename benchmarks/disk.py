"""A workspace on disk: how far each kind of cap is passed, and the time of a handover."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from typing import Any
from unittest import mock

from kernelpool import Limits, Pool, Session
from kernelpool.backends.volumes import loop
from kernelpool.kernel import disk
from kernelpool.limits import GIB, MIB

from .contenders import checked
from .timing import Row, median, milliseconds

_FLOOD = """
import multiprocessing, os, resource
def flood(number, stubborn={stubborn}):
    block = bytes(2**20)
    for part in range(10**6):
        try:
            if stubborn: resource.setrlimit(resource.RLIMIT_FSIZE, [resource.getrlimit(1)[1]] * 2)
            with open(f"flood-{{number}}-{{part}}", "wb", buffering=0) as file:
                for _ in range(32): file.write(block)
        except OSError:
            if not stubborn: return
with multiprocessing.Pool(4) as workers: workers.map(flood, range(4))
"""
_USED = "sum(entry.stat().st_blocks * 512 for entry in __import__('os').scandir())"
_SMALL_FILES = "for n in range(100_000): open(f'f{n}', 'w').close()"


@contextlib.contextmanager
def _pool(kind: str, size: int, **options: Any) -> Iterator[Pool]:
    limits = Limits(memory="512m", cpus=2, disk=size)
    with contextlib.ExitStack() as stack:
        if kind != "hard":
            stack.enter_context(mock.patch.object(loop, "available", lambda: False))
        if kind == "outside":  # as if a cell had taken over its supervisor
            stack.enter_context(mock.patch.object(disk, "watch", mock.AsyncMock()))
        yield stack.enter_context(
            Pool(backend="oci", limits=limits, timeout=300, warm=0, **options)
        )


def _flood(session: Session, stubborn: bool, first: str = "") -> int:
    checked(session)(first)
    session.run(_FLOOD.format(stubborn=stubborn))
    return int(session.run(_USED).value or "")


def disk_caps(scale: float) -> Iterator[Row]:
    """Four processes write as fast as they can. Each figure is the worst of its rounds."""
    cases = (
        ("hard", False, "", "a hard cap"),
        ("watched", False, "", "a watched cap, stopping at the first error"),
        ("watched", False, _SMALL_FILES, "the same beside 100,000 files"),
        ("watched", True, "", "a watched cap, ignoring the errors"),
        ("outside", True, "", "the watcher outside alone"),
        ("outside", True, _SMALL_FILES, "the same beside 100,000 files"),
    )
    for kind, stubborn, first, name in cases:
        used = []
        with _pool(kind, cap := 512 * MIB, preload=()) as pool:
            for _ in range(max(round(3 * scale), 1)):
                with pool.lease() as session:
                    used.append(_flood(session, stubborn, first))
        yield Row(f"Past a 512 MiB workspace: {name}", (max(used) - cap) / MIB, "MiB")
    for kind in ("hard", "watched"):
        with tempfile.TemporaryDirectory() as folder:
            reserve = _free(folder) - 2 * GIB
            options = {"disk_folder": folder, "disk_reserve": reserve, "preload": ()}
            with _pool(kind, 4 * GIB, **options) as pool, pool.lease() as session:
                session.run(_FLOOD.format(stubborn=kind == "watched"))
                os.sync()
                left = (_free(folder) - reserve) / MIB
        yield Row(f"Free beyond the reserve after a flood: {kind}", left, "MiB", at_least=0)


def _free(folder: str) -> int:
    space = os.statvfs(folder)
    return space.f_bavail * space.f_frsize


def _crash(session: Session) -> None:
    assert session.run("import os; os._exit(1)").workspace == "kept"
    checked(session)("1")


def disk_handover(scale: float) -> Iterator[Row]:
    """From a crash until the next cell has run."""
    fill = "with open('f', 'wb') as f:\n for _ in range(5000): f.write(bytes(10**6))"
    for kind in ("hard", "watched"):
        with _pool(kind, 6 * GIB) as pool, pool.lease() as empty, pool.lease() as full:
            checked(full)(fill)
            os.sync()
            rounds = range(max(round(9 * scale), 1))
            times = [[milliseconds(_crash, each) for each in (full, empty)] for _ in rounds]
        with_files, without = (median(list(samples)) for samples in zip(*times, strict=True))
        yield Row(f"Handover of 5 GB, {kind} cap", with_files, "ms", "no files", without, 1.5)
