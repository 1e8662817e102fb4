"""The backend while its daemon is slow, hung, stopped and restarted."""

from __future__ import annotations

import asyncio
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

import pytest

from kernelpool.backends.docker import api
from kernelpool.backends.docker.http import Response
from kernelpool.errors import BackendError
from kernelpool.limits import Limits
from support.daemons import MACHINE, Daemon, wait_until

from .probe import Opener, ask


@pytest.fixture
def daemon(image: str, monkeypatch: pytest.MonkeyPatch) -> Iterator[Daemon]:
    monkeypatch.setattr(api, "QUIET_SECONDS", 0.2)
    monkeypatch.setattr(api, "PING_SECONDS", 2.0)
    with Daemon() as daemon:
        daemon.load(image)
        daemon.use(monkeypatch)
        yield daemon


async def test_hung_daemon_ends_every_call_and_leaves_nothing_when_it_wakes(
    daemon: Daemon, open_backend: Opener
) -> None:
    rig = await open_backend()
    doomed, survivor = await rig.start(), await rig.start()
    daemon.hang()
    calls = [rig.backend.sweep(), survivor.promote(), open_backend()]
    calls += [rig.start() for _ in range(40)]
    ending, *errors = await asyncio.gather(rig.destroy(doomed), *calls, return_exceptions=True)
    daemon.resume()
    assert ending.engine_lost
    assert all(isinstance(error, BackendError) for error in errors)
    assert all("does not answer" in str(error) for error in errors)
    assert await ask(survivor, "1") == 1
    fresh = await rig.start()
    kept = {survivor.id, fresh.id}
    await asyncio.to_thread(wait_until, lambda: set(daemon.containers()) == kept, "the clean-up")


async def test_slow_call_is_awaited_while_the_daemon_answers_pings(
    daemon: Daemon, open_backend: Opener, monkeypatch: pytest.MonkeyPatch
) -> None:
    read_body = Response.read_body

    async def slowly(response: Response) -> None:
        if response.status == 201:
            await asyncio.sleep(api.QUIET_SECONDS + api.PING_SECONDS + 0.5)
        await read_body(response)

    monkeypatch.setattr(Response, "read_body", slowly)
    assert await ask(await (await open_backend()).start(), "1") == 1


async def test_call_that_outlasts_its_limit_is_not_blamed_on_a_silent_daemon() -> None:
    with pytest.raises(BackendError, match=r"is running, but a call to it did not end in 0\.1 s"):
        await api.Api(MACHINE).while_alive(asyncio.Event().wait(), 0.1)


@pytest.mark.parametrize("crash", [False, True])
async def test_stopped_daemon_is_named_and_works_again_after_a_restart(
    daemon: Daemon, open_backend: Opener, crash: bool
) -> None:
    rig = await open_backend()
    early, late = await rig.start(), await rig.start()
    await asyncio.to_thread(daemon.stop, crash=crash)
    assert await early.read() == await late.read() == b""
    assert (await rig.destroy(early)).engine_lost
    with pytest.raises(BackendError, match="Docker is not running"):
        await rig.start()
    await asyncio.to_thread(daemon.start)
    fresh = await rig.start()
    ending = await rig.destroy(late)
    assert (ending.engine_lost, ending.oom) == (True, False)
    assert await ask(fresh, "1") == 1
    await asyncio.to_thread(wait_until, lambda: daemon.containers() == [fresh.id], "the clean-up")


async def test_oom_is_still_known_after_the_stream_of_events_was_cut(
    daemon: Daemon, open_backend: Opener, monkeypatch: pytest.MonkeyPatch
) -> None:
    subscriptions: asyncio.Queue[Response] = asyncio.Queue()
    stream = api.Api.stream

    async def noting(self: api.Api, method: str, path: str, *args: Any, **kwargs: Any) -> Any:
        response = await stream(self, method, path, *args, **kwargs)
        if path == "/events":
            subscriptions.put_nowait(response)
        return response

    monkeypatch.setattr(api.Api, "stream", noting)
    rig = await open_backend(limits=Limits(memory="96m"))
    sandbox = await rig.start()
    (await subscriptions.get()).link.close()
    await asyncio.wait_for(subscriptions.get(), 30)
    with pytest.raises(EOFError):
        await ask(sandbox, "len(b'x' * 2**28)")
    ending = await rig.destroy(sandbox)
    assert (ending.oom, ending.engine_lost) == (True, False)


def test_endless_image_build_does_not_keep_the_interpreter_from_exiting(daemon: Daemon) -> None:
    script = """if True:
        import asyncio, threading, kernelpool.image
        from kernelpool.backends import create_backend
        from kernelpool.limits import Limits
        from kernelpool.spec import Spec

        async def main():
            def build(client):
                loop.call_soon_threadsafe(opening.cancel)
                threading.Event().wait()

            kernelpool.image.ensure_image = build
            loop, backend = asyncio.get_running_loop(), create_backend("docker")
            opening = asyncio.ensure_future(backend.open(Spec(("cat",), Limits())))
            await asyncio.wait([opening])
            await backend.close()
            assert opening.cancelled()

        asyncio.run(main())
    """
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
