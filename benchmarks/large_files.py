"""A workspace on disk: moving a large file, and small cells beside it or beside many files."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from kernelpool import Limits, Pool, Session, connect

from . import contenders
from .cells import image_of, small
from .contenders import checked
from .timing import Row, Samples, interleaved, median, milliseconds, proc_size

LIMITS = Limits(memory="512m", disk="10g")
_TOKEN = "token-of-the-benchmark"
_CREATE = "for n in range({}): open(f'{{n}}.txt', 'w').write('x')"
_ZEROS = "import os; assert os.system('head -c {} /dev/zero > big') == 0"


@contextlib.contextmanager
def _service() -> Iterator[tuple[Pool, int]]:
    """A client of a service in a process of its own, and that process."""
    flags = f"--port=0 --token={_TOKEN} --backend=docker --warm=0 --memory=512m --disk=10g"
    command = [sys.executable, "-m", "kernelpool", "serve", *flags.split()]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as process:
        try:
            url = next(line for line in process.stdout or () if "Serving on" in line)
            with connect(url.partition("Serving on")[2].split()[0], token=_TOKEN) as remote:
                yield remote, process.pid
        finally:
            process.terminate()


def _plain_copy(command: list[str], source: Path) -> float:
    """The milliseconds until it is in a volume of the engine's, without the removal of that."""
    *options, image = command
    program = [*options, "--user=0", "--volume=/data", image, "sh", "-c", "cat > /data/big; echo"]
    with (
        source.open("rb") as given,
        subprocess.Popen(program, stdin=given, stdout=subprocess.PIPE) as process,
    ):
        assert process.stdout
        taken = milliseconds(process.stdout.readline)
    assert process.returncode == 0
    return taken


def large_upload(scale: float) -> Iterator[Row]:
    size, megabyte = int(5000 * scale), os.urandom(10**6)
    with (
        Pool(warm=0, backend="docker", limits=LIMITS) as pool,
        _service() as (remote, service),
        contenders.docker_run(image_of(pool)) as command,
        tempfile.TemporaryDirectory() as folder,
    ):
        source = Path(folder, "big")
        with source.open("wb") as file:
            file.writelines([megabyte] * size)
        os.sync()
        plain = _plain_copy(command, source) - _plain_copy(command, Path(os.devnull))
        against = ("docker run -i cat", size / plain * 1000)
        for name, each, pid in (("Python", pool, os.getpid()), ("HTTP", remote, service)):
            with each.lease() as session:
                Path(f"/proc/{pid}/clear_refs").write_text("5")  # the peak starts again
                before = proc_size(f"{pid}/status", "VmRSS")
                rate = size / milliseconds(session.files.upload, source) * 1000
                gained = proc_size(f"{pid}/status", "VmHWM") - before
                assert session.files.list()[0].size == size * 10**6
            yield Row(f"{size:,} MB upload, {name}", rate, "MB/s", *against, at_least=0.5)
            yield Row(f"host memory that it took, {name}", gained / 1e6, "MB")


def _settle(session: Session, code: str) -> None:
    assert session.run(code, timeout=600).ok
    session.files.write("saved", "")  # with a store, this waits for the save


def beside_files(scale: float) -> Iterator[Row]:
    count, size, rounds = int(100_000 * scale), int(5000 * scale), max(int(150 * scale), 15)
    contents = {
        "nothing": "0",
        f"{count:,} files": _CREATE.format(count),
        f"{size:,} MB": _ZEROS.format(size * 10**6),
    }
    cells = {
        "small cell": small,
        "cell that writes a file": "_ = open('out', 'w').write('{}')".format,
    }
    with tempfile.TemporaryDirectory() as folder:
        for suffix, store in (("", None), (", with a store and checkpoints", folder)):
            with Pool(warm=0, limits=LIMITS, store=store, checkpoints=bool(store)) as pool:
                sessions = {name: pool.lease(name) for name in contents}
                for name, code in contents.items():
                    _settle(sessions[name], code)
                os.sync()
                runners = {name: checked(session) for name, session in sessions.items()}
                times: dict[str, dict[str, Samples]] = {
                    what: interleaved(runners, cell, rounds) for what, cell in cells.items()
                }
                writes = {name: partial(each.files.write, "f") for name, each in sessions.items()}
                times["files.write"] = interleaved(writes, str, rounds // 3)
                for session in sessions.values():
                    session.close()
            for what, samples in times.items():
                empty = ("beside nothing", median(samples.pop("nothing")))
                for name, each in samples.items():
                    target = 1.5 if what == "small cell" else None
                    yield Row(f"{what} beside {name}{suffix}", median(each), "ms", *empty, target)
