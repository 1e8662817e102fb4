"""Starting and ending: nothing is left, and the ending is true."""

from __future__ import annotations

import asyncio
import itertools
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pytest

from kernelpool.backends import create_backend
from kernelpool.backends.docker import sweep
from kernelpool.backends.docker.api import Api
from kernelpool.errors import BackendError
from kernelpool.spec import LABEL
from support.daemons import Daemon, wait_until

from .probe import Opener, ask

OWNER = """
import asyncio, os, subprocess, sys, time
from kernelpool.backends import create_backend
from kernelpool.backends.docker.container import Container
from kernelpool.limits import Limits
from kernelpool.spec import Spec

async def main(image, role, name):
    if role == "dies before start":
        Container.start = lambda self: os.kill(os.getpid(), 9)
    backend = create_backend(name)
    await backend.open(Spec(("cat",), Limits(), image))
    sandbox = await backend.start()
    if role == "forks":
        if not os.fork():
            time.sleep(600)
        subprocess.Popen(["sleep", "600"], close_fds=False)
    if role == "has a child that cleans up":
        if not (child := os.fork()):
            ending = asyncio.new_event_loop().run_until_complete(sandbox.destroy())
            os._exit(ending.exit_code or 0)
        assert os.waitpid(child, 0)[1] == 0
    print(sandbox.id, flush=True)
    sandbox.write(b"alive")
    print((await sandbox.read()).decode(), flush=True)
    await asyncio.Event().wait()

asyncio.run(main(*sys.argv[1:]))
"""


@contextmanager
def owner(image: str, role: str, backend: str = "docker") -> Iterator[subprocess.Popen[bytes]]:
    command = [sys.executable, "-c", OWNER, image, role, backend]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as process:
        try:
            yield process
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def alive(owner: subprocess.Popen[bytes]) -> str:
    """The id of its sandbox, once that has answered."""
    assert owner.stdout
    sandbox_id = owner.stdout.readline().decode().strip()
    assert owner.stdout.readline() == b"alive\n"
    return sandbox_id


async def test_destroy_wakes_the_reader_and_returns_once_it_is_gone(
    daemon: Daemon, open_backend: Opener
) -> None:
    rig = await open_backend(command=("sleep", "600"))
    sandbox = await rig.start()
    assert daemon.containers() == [sandbox.id]
    reading = asyncio.ensure_future(sandbox.read())
    await asyncio.sleep(0)
    ending = await rig.destroy(sandbox)
    assert daemon.containers() == []
    assert await reading == b""
    assert (ending.oom, ending.engine_lost) == (False, False)


@pytest.mark.parametrize("runtime", ["runc", "runsc"])
async def test_removal_from_outside_is_not_an_oom(
    daemon: Daemon, open_backend: Opener, runtime: str
) -> None:
    rig = await open_backend(runtime=runtime)
    sandbox = await rig.start()
    assert await ask(sandbox, "1") == 1
    daemon.client.remove_container(sandbox.id, force=True)
    assert await sandbox.read() == b""
    await sandbox.promote()
    ending = await rig.destroy(sandbox)
    assert (ending.exit_code, ending.oom, ending.engine_lost) == (137, False, False)


@pytest.mark.parametrize("runtime", ["runc", "runsc"])
async def test_missing_interpreter_is_named(
    daemon: Daemon, open_backend: Opener, runtime: str
) -> None:
    rig = await open_backend(command=("python2", "-c", "pass"), runtime=runtime)
    with pytest.raises(BackendError, match="has no `python2` on its PATH"):
        await rig.start()
    assert daemon.containers() == []


async def test_mount_that_has_vanished_is_not_made_anew(
    daemon: Daemon, open_backend: Opener, tmp_path: Path
) -> None:
    rig = await open_backend(mounts={str(tmp_path / "gone"): "/data"})
    with pytest.raises(BackendError, match="does not exist"):
        await rig.start()
    assert not (tmp_path / "gone").exists()


async def test_start_cancelled_around_any_call_leaves_nothing(
    daemon: Daemon, open_backend: Opener, monkeypatch: pytest.MonkeyPatch
) -> None:
    exchange = Api._exchange

    async def cancelling(*args: Any, **kwargs: Any) -> Any:
        step()
        response = await exchange(*args, **kwargs)
        step()
        return response

    def step() -> None:
        if next(steps) == when:
            starting.cancel()

    for when in itertools.count():
        rig = await open_backend(command=("sleep", "600"))
        with monkeypatch.context() as patch:
            patch.setattr(Api, "_exchange", cancelling)
            steps, starting = itertools.count(), asyncio.ensure_future(rig.start())
            await asyncio.wait([starting])
        if not starting.cancelled():
            break
        assert daemon.containers() == [], f"cancelled at step {when}"
    assert when >= 8
    assert daemon.containers() == [starting.result().id]


async def test_close_finishes_the_clean_up_of_a_start_cancelled_again_and_again(
    daemon: Daemon, open_backend: Opener
) -> None:
    rig = await open_backend(command=("sleep", "600"))
    starting = asyncio.ensure_future(rig.start())
    await asyncio.sleep(0)
    while starting.cancel():
        await asyncio.sleep(0)
    await rig.backend.close()
    assert daemon.containers() == []
    assert asyncio.all_tasks() == {asyncio.current_task()}


@pytest.mark.parametrize("role", ["plain", "forks", "has a child that cleans up"])
def test_sandbox_lives_exactly_as_long_as_its_owner(daemon: Daemon, image: str, role: str) -> None:
    with owner(image, role) as process:
        assert [alive(process)] == daemon.containers()
        process.kill()
        wait_until(lambda: not daemon.containers(), "the sandbox to follow its owner", 20)


async def test_sweep_takes_only_what_is_ours_stopped_and_past_the_grace(
    daemon: Daemon, open_backend: Opener, image: str, monkeypatch: pytest.MonkeyPatch
) -> None:
    with owner(image, "dies before start") as process:
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
    [orphan] = daemon.containers()
    assert LABEL in daemon.client.inspect_container(orphan)["Config"]["Labels"]
    live = await (await open_backend()).start()
    foreign = daemon.client.create_container(image, ["true"])["Id"]
    sweeper = create_backend("auto")
    try:
        assert await sweeper.sweep() == []
        monkeypatch.setattr(sweep, "GRACE_SECONDS", 0)
        assert await sweeper.sweep() == [orphan]
        assert set(daemon.containers()) == {live.id, foreign}
    finally:
        await sweeper.close()
        daemon.client.remove_container(foreign)
