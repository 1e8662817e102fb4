"""Engines unlike ours, played by a real daemon whose answers are altered."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pytest

from kernelpool.backends.docker.api import Api, EngineError
from kernelpool.errors import BackendError
from kernelpool.spec import WAIVABLE
from support.daemons import Daemon

from .probe import Opener, ask

Alter = Callable[[str, dict[str, Any]], None]

WITH_APPARMOR = {"SecurityOptions": ["name=apparmor", "name=seccomp,profile=builtin"]}
NO_PROFILE = (
    "runc create failed: unable to apply apparmor profile: apparmor failed to apply profile: "
    "write /proc/self/attr/apparmor/exec: no such file or directory"
)


@pytest.fixture
def alter(daemon: Daemon, monkeypatch: pytest.MonkeyPatch) -> Alter:
    """Overwrites keys in the answer to one path."""
    changes: dict[str, dict[str, Any]] = {}
    call = Api.call

    async def altered(api: Api, method: str, path: str, *args: Any, **kwargs: Any) -> Any:
        response = await call(api, method, path, *args, **kwargs)
        if path in changes:
            response.data |= changes[path]
        return response

    monkeypatch.setattr(Api, "call", altered)
    return changes.__setitem__


def refuse_starts(
    daemon: Daemon, monkeypatch: pytest.MonkeyPatch, option: str, reason: str
) -> None:
    call = Api.call

    async def refusing(api: Api, method: str, path: str, *args: Any, **kwargs: Any) -> Any:
        if path.endswith("/start") and option in options(daemon, path.split("/")[2]):
            raise EngineError(400, reason)
        return await call(api, method, path, *args, **kwargs)

    monkeypatch.setattr(Api, "call", refusing)


def options(daemon: Daemon, container: str) -> list[str]:
    return list(daemon.client.inspect_container(container)["HostConfig"]["SecurityOpt"])


@pytest.mark.parametrize(
    ("restriction", "info"),
    [
        ("seccomp", {"SecurityOptions": None}),
        ("memory", {"MemoryLimit": False}),
        ("swap", {"SwapLimit": False}),
        ("cpu", {"CpuCfsQuota": False}),
        ("processes", {"PidsLimit": False}),
    ],
)
async def test_missing_restriction_is_refused_until_it_is_waived(
    open_backend: Opener, alter: Alter, restriction: str, info: dict[str, Any]
) -> None:
    alter("/info", info)
    with pytest.raises(
        BackendError, match=rf"restrictions: {restriction}\..*waive=\['{restriction}'\]"
    ):
        await open_backend()
    with pytest.raises(BackendError, match=f"restrictions: {restriction}"):
        await open_backend(waive=WAIVABLE - {restriction})
    assert await ask(await (await open_backend(waive=frozenset({restriction}))).start(), "1") == 1


@pytest.mark.parametrize(
    ("info", "fix"),
    [
        ({"CgroupVersion": "1"}, "for swap, boot with swapaccount=1"),
        ({"CgroupVersion": "2"}, "for swap, use a kernel with CONFIG_SWAP"),
        ({"CgroupVersion": "2", "MemoryLimit": False}, "for memory, swap, enable the memory"),
    ],
)
async def test_advice_on_swap_fits_the_cgroups(open_backend, alter, info, fix):
    alter("/info", {"SwapLimit": False} | info)
    with pytest.raises(BackendError, match=fix):
        await open_backend()


async def test_gvisor_stands_in_for_seccomp(open_backend: Opener, alter: Alter) -> None:
    alter("/info", {"SecurityOptions": []})
    assert await ask(await (await open_backend(runtime="runsc")).start(), "1") == 1


async def test_rootless_engine_without_cgroups_lacks_every_limit(
    open_backend: Opener, alter: Alter
) -> None:
    alter("/info", {"CgroupDriver": "none", "SecurityOptions": ["name=seccomp", "name=rootless"]})
    with pytest.raises(BackendError, match="restrictions: cpu, memory, processes, swap"):
        await open_backend()
    facts = (await open_backend(waive=WAIVABLE)).engine.facts
    assert (facts["user namespace"], facts["cgroup"]) == ("rootless", "none")


async def test_restriction_dropped_with_a_warning_stops_the_start(
    daemon: Daemon, open_backend: Opener, alter: Alter
) -> None:
    warning = "Your kernel does not support swap limit capabilities. Memory limited without swap."
    alter("/containers/create", {"Warnings": ["IPv4 forwarding is disabled.", warning]})
    with pytest.raises(BackendError, match=r"restrictions: swap\."):
        await (await open_backend()).start()
    assert daemon.containers() == []
    assert await ask(await (await open_backend(waive=frozenset({"swap"}))).start(), "1") == 1


async def test_waived_restriction_is_still_applied_where_it_can_be(open_backend: Opener) -> None:
    sandbox = await (await open_backend(waive=WAIVABLE)).start()
    assert await ask(sandbox, "socket.socket(socket.AF_NETLINK, socket.SOCK_RAW)") == "ENOTSUP"
    with pytest.raises(EOFError):
        await ask(sandbox, "len(b'x' * (2**30 + 2**27))")


async def test_apparmor_profile_is_used_where_it_is_loaded(
    daemon: Daemon, open_backend: Opener, alter: Alter
) -> None:
    alter("/info", WITH_APPARMOR)
    rig = await open_backend()
    assert rig.engine.facts["apparmor"] == "kernelpool"
    assert daemon.containers() == []
    assert "apparmor=kernelpool" in options(daemon, (await rig.start()).id)


async def test_default_profile_is_used_and_named_where_ours_is_not_loaded(
    daemon: Daemon, open_backend: Opener, alter: Alter, monkeypatch: pytest.MonkeyPatch
) -> None:
    alter("/info", WITH_APPARMOR)
    refuse_starts(daemon, monkeypatch, "apparmor=kernelpool", NO_PROFILE)
    rig = await open_backend()
    assert rig.engine.facts["apparmor"] == "docker-default (kernelpool is not loaded)"
    assert await ask(await rig.start(), "1") == 1


async def test_other_failure_does_not_give_up_the_apparmor_profile(
    daemon: Daemon, open_backend: Opener, alter: Alter, monkeypatch: pytest.MonkeyPatch
) -> None:
    alter("/info", WITH_APPARMOR)
    refuse_starts(daemon, monkeypatch, "apparmor=kernelpool", "no space left on device")
    with pytest.raises(BackendError, match="no space left"):
        await open_backend()
