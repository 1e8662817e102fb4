"""Podman through its Docker-compatible socket: Docker's isolation, whatever that API ignores."""

from __future__ import annotations

import os

import pytest

from kernelpool import Limits
from kernelpool.backends import create_backend
from kernelpool.backends.docker import sweep
from kernelpool.backends.docker.api import Api
from kernelpool.errors import BackendError
from kernelpool.spec import WAIVABLE
from kernelpool.verify import verify
from support.daemons import Podman, wait_until

from . import test_isolation as isolation
from .probe import ask, read_exactly
from .test_isolation import (  # noqa: F401  (pytest runs them here, with this file's fixtures)
    test_crash_leaves_no_core_dump,
    test_mount_leaves_out_the_mounts_beneath_it,
    test_only_everyday_sockets_can_be_made,
    test_seccomp_denies_what_is_not_listed,
)
from .test_lifecycle import alive, owner


@pytest.fixture(scope="module")
def podman(image):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("https_proxy", "http://secret@proxy.invalid")
        service = Podman().__enter__()
    try:
        service.load(image)
        yield service
    finally:
        service.__exit__()


@pytest.fixture(autouse=True)
def daemon(podman, monkeypatch):
    monkeypatch.setenv("CONTAINER_HOST", podman.url)
    yield podman
    wait_until(lambda: not podman.containers(), "the test's containers to go")


@pytest.fixture
def backend_name():
    return "podman"


@pytest.fixture
def alter(monkeypatch):
    """Edits the answers to GET for the paths that begin with `wanted`."""

    def install(wanted, edit):
        real = Api.get

        async def altered(api, path, query=None):
            answer = await real(api, path, query)
            if path.startswith(wanted):
                edit(answer)
            return answer

        monkeypatch.setattr(Api, "get", altered)

    return install


@pytest.fixture
def as_on_cgroup2(alter, monkeypatch):
    """Makes the service describe itself as Podman 4 and 5 do there."""
    denied = ("MemoryLimit", "SwapLimit", "CpuCfsQuota", "CpuCfsPeriod", "CPUShares")
    real = Api.podman_info

    def install(rootless, **facts):
        async def own_info(api):
            info = await real(api)
            info["host"] |= {"cgroupVersion": "v2", "cgroupManager": "systemd"} | facts
            info["host"]["security"]["rootless"] = rootless
            return info

        alter("/info", lambda info: info.update(dict.fromkeys(denied, False)))
        monkeypatch.setattr(Api, "podman_info", own_info)

    return install


def test_verify_finds_every_restriction(pool_options):
    limits = Limits(memory="256m", cpus=0.5, pids=32, open_files=64)
    report = verify(pool_options | {"backend": "podman", "limits": limits})
    assert report.ok, report
    assert report.host["engine"].startswith("Podman")


async def test_only_the_three_tmpfs_can_be_written(daemon, open_backend):
    await isolation.test_only_the_three_tmpfs_can_be_written_and_each_has_its_cap(
        daemon, open_backend, None
    )
    sandbox = await (await open_backend()).start()
    for folder in ("/run", "/var/tmp"):
        assert await ask(sandbox, f"open('{folder}/new', 'w')") == "EACCES"


async def test_mount_is_read_only(daemon, open_backend, tmp_path):
    await isolation.test_mount_is_read_only(daemon, open_backend, tmp_path, None)


async def test_proxy_of_the_service_stays_outside(open_backend):
    assert "secret" not in await ask(await (await open_backend()).start(), "repr(os.environ)")


async def test_bytes_that_are_the_detach_keys_pass_like_any_others(open_backend):
    sandbox = await (await open_backend(command=("cat",))).start()
    for data in (b"\x10", b"\x11", b"\x10\x11"):
        sandbox.write(data)
        assert await read_exactly(sandbox, len(data)) == data


async def test_ending_has_the_exit_code_and_the_end_of_stderr(open_backend):
    rig = await open_backend(command=("sh", "-c", "read line; echo last >&2; exit 3"))
    sandbox = await rig.start()
    sandbox.write(b"\n")
    assert await sandbox.read() == b""
    ending = await rig.destroy(sandbox)
    assert (ending.exit_code, ending.stderr, ending.engine_lost) == (3, "last\n", False)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"runtime": "runsc"}, "with runc, not runsc.*containers.conf"),
        ({"mounts": {"/srv/a,rw": "/data"}}, "comma"),
        ({"command": ("python2",)}, "has no `python2` on its PATH"),
    ],
)
async def test_what_it_would_ignore_or_misread_is_refused(open_backend, settings, words):
    with pytest.raises(BackendError, match=words):
        await (await open_backend(**settings)).start()


@pytest.mark.parametrize(
    ("facts", "missing"),
    [
        ({"cgroupVersion": "v1"}, "cpu, memory, processes, swap"),
        ({"cgroupManager": "cgroupfs"}, "cpu, memory, processes, swap"),
        ({"cgroupControllers": ["memory", "pids"]}, "cpu"),
    ],
)
async def test_limits_that_a_rootless_service_would_drop_are_refused(
    open_backend, as_on_cgroup2, facts, missing
):
    as_on_cgroup2(rootless=True, **facts)
    with pytest.raises(BackendError, match=rf"cannot apply these restrictions: {missing}\."):
        await open_backend()


@pytest.mark.parametrize("rootless", [False, True])
@pytest.mark.parametrize("waive", [frozenset(), WAIVABLE])
async def test_every_limit_is_applied_on_cgroup2(
    daemon, open_backend, as_on_cgroup2, rootless, waive
):
    as_on_cgroup2(rootless=rootless)
    limits = Limits(memory="256m", cpus=0.5, pids=32, open_files=64)
    sandbox = await (await open_backend(limits=limits, waive=waive)).start()
    given = daemon.client.inspect_container(sandbox.id)["HostConfig"]
    assert (given["CpuQuota"], given["Memory"], given["PidsLimit"]) == (50_000, 2**28, 32)
    assert await ask(sandbox, "len([open('/dev/null') for _ in range(64)])") == "EMFILE"


async def test_rootless_service_is_not_said_to_apply_apparmor(open_backend, as_on_cgroup2, alter):
    as_on_cgroup2(rootless=True)
    alter("/info", lambda info: info["SecurityOptions"].append("name=apparmor"))
    assert (await open_backend()).engine.facts["apparmor"] == "none"


async def test_waived_limit_with_no_controller_is_not_sent(daemon, open_backend, as_on_cgroup2):
    as_on_cgroup2(rootless=True, cgroupControllers=["cpu", "pids"])
    sandbox = await (await open_backend(waive=frozenset({"memory", "swap"}))).start()
    given = daemon.client.inspect_container(sandbox.id)["HostConfig"]
    assert (given["Memory"], given["CpuQuota"]) == (0, 100_000 * Limits().cpus)


async def test_swap_limit_that_it_drops_without_a_warning_stops_the_start(open_backend, alter):
    rig = await open_backend()
    alter("/containers/", lambda created: created["HostConfig"].pop("MemorySwap"))
    with pytest.raises(BackendError, match=r"restrictions: swap\."):
        await rig.start()


def test_sandbox_follows_an_owner_that_is_killed(daemon, image):
    with owner(image, "forks", "podman") as process:
        assert [alive(process)] == daemon.containers()
        process.kill()
        wait_until(lambda: not daemon.containers(), "the sandbox to follow its owner", 30)


async def test_sweep_takes_what_was_never_started(daemon, open_backend, image, monkeypatch):
    with owner(image, "dies before start", "podman") as process:
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
    [orphan] = daemon.containers()
    live = await (await open_backend()).start()
    sweeper = create_backend("podman")
    assert await sweeper.sweep() == []
    monkeypatch.setattr(sweep, "GRACE_SECONDS", -5)
    assert await sweeper.sweep() == [orphan]
    await sweeper.close()
    assert daemon.containers() == [live.id]


def test_auto_takes_it_when_it_is_named_or_replaces_docker(daemon, make_pool, monkeypatch):
    monkeypatch.delenv("DOCKER_HOST", raising=False)
    assert make_pool(warm=0).stats().backend == "podman"
    monkeypatch.delenv("CONTAINER_HOST")
    daemon.use(monkeypatch)
    assert make_pool(warm=0, backend="podman").stats().backend == "podman"
