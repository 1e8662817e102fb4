"""A pool whose engine stops, hangs and comes back."""

from __future__ import annotations

from collections.abc import Iterator

import pytest

from kernelpool import BackendError, Pool, Result
from kernelpool.backends.docker import api
from support.daemons import Daemon, wait_until

LONG_CELL = "import time; print('began', flush=True); time.sleep(600)"


@pytest.fixture
def daemon(image: str, monkeypatch: pytest.MonkeyPatch) -> Iterator[Daemon]:
    monkeypatch.setattr(api, "QUIET_SECONDS", 0.5)
    monkeypatch.setattr(api, "PING_SECONDS", 3.0)
    with Daemon() as daemon:
        daemon.load(image)
        daemon.use(monkeypatch)
        yield daemon


def wait_for_refill(pool: Pool) -> None:
    wait_until(lambda: pool.stats().warm == 1, "the pool to refill unaided")


@pytest.mark.parametrize("crash", [False, True])
def test_engine_that_stops_mid_cell_is_named_and_the_pool_recovers(
    daemon: Daemon, crash: bool
) -> None:
    with Pool(warm=1, preload=()) as pool:
        busy, idle = pool.lease("busy"), pool.lease("idle")
        idle.run("x = 1")
        pool.wait()
        result = busy.run(LONG_CELL, on_output=lambda _: daemon.stop(crash=crash))
        assert (result.status, result.state, result.stdout) == ("crashed", "lost", "began\n")
        assert "engine stopped" in result.notice
        for call in (pool.lease, lambda: busy.run("1"), lambda: idle.files.read("a")):
            with pytest.raises(BackendError, match="Docker is not running"):
                call()

        daemon.start()
        wait_for_refill(pool)
        assert busy.run("1 + 1").value == "2"
        told = idle.run("'x' in globals()")
        assert (told.value, told.state) == ("False", "lost")
        assert "engine stopped" in told.notice
    assert daemon.containers() == []


def test_engine_that_hangs_ends_each_call_and_the_pool_recovers(daemon: Daemon) -> None:
    with Pool(warm=0, preload=()) as pool:
        busy, idle = pool.lease("busy"), pool.lease("idle")
        idle.run("x = 1")
        result = busy.run(LONG_CELL, timeout=2, on_output=lambda _: daemon.hang())
        assert (result.status, result.workspace) == ("timeout", "lost")
        for call in (pool.lease, lambda: busy.run("1")):
            with pytest.raises(BackendError, match="does not answer"):
                call()

        daemon.resume()
        assert idle.run("x").value == "1"
        results: list[Result] = []

        def runs_again() -> bool:
            try:
                results.append(busy.run("1 + 1"))
            except BackendError:  # callers fail fast until the pool's back-off ends
                return False
            return True

        wait_until(runs_again, "the session to go on")
        assert results[0].value == "2"
        live = {busy.sandbox_id, idle.sandbox_id}
        wait_until(lambda: set(daemon.containers()) == live, "the clean-up")


def test_pool_closes_while_the_engine_hangs_and_nothing_runs_on_when_it_wakes(
    daemon: Daemon,
) -> None:
    with Pool(warm=2, preload=()) as pool:
        pool.wait()
        daemon.hang()
        pool.lease()
        wait_until(lambda: pool.stats().starting, "a refill to be in flight")
    with pytest.raises(BackendError, match="does not answer"):
        Pool(preload=())
    daemon.resume()
    wait_until(lambda: not daemon.client.containers(), "the sandboxes to end")


def test_engine_that_stops_before_the_pool_closes_costs_no_checkpoint(daemon, tmp_path):
    with Pool(warm=0, preload=(), checkpoints=True, store=tmp_path) as pool:
        session = pool.lease("a")
        session.run("x = 7; open('f', 'w').write('kept')")
        wait_until(lambda: session._core._autosave.is_settled, "the checkpoint")
        for manifest in tmp_path.glob("*/manifest"):
            manifest.unlink()  # so that only the closing can save it
        daemon.stop()
    daemon.start()

    with Pool(warm=0, preload=(), store=tmp_path) as pool:
        result = pool.lease("a").run("x, open('f').read()")
    assert (result.value, result.state, result.workspace) == ("(7, 'kept')", *["restored"] * 2)
