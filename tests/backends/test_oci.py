"""The embedded backend: Docker's isolation, and nothing left behind though no daemon cleans up."""

from __future__ import annotations

import asyncio
import dataclasses
import itertools
import os
import platform
import re
import signal
import subprocess
import sys
import threading

import pytest

from kernelpool import Limits
from kernelpool.backends import create_backend
from kernelpool.backends.oci import state
from kernelpool.backends.oci.host import Host
from kernelpool.backends.oci.images import provide_root
from kernelpool.backends.oci.roots import Root
from kernelpool.backends.oci.sandbox import OciSandbox
from kernelpool.errors import BackendError
from kernelpool.image import folders
from kernelpool.verify import verify
from support.cells import BLOW_UP
from support.daemons import wait_until
from support.embedded import is_running, parent_of, shim_of, traces
from support.needs import need_program, need_root

from .probe import ask
from .test_isolation import (  # noqa: F401  (pytest runs them here, with this file's fixtures)
    both_runtimes,
    test_crash_leaves_no_core_dump,
    test_everyday_work_passes_the_filter,
    test_first_process_is_unprivileged_in_the_workspace,
    test_going_over_the_memory_limit_ends_as_an_oom,
    test_listener_on_the_host_is_out_of_reach,
    test_mount_is_read_only,
    test_mount_leaves_out_the_mounts_beneath_it,
    test_number_of_files_is_capped,
    test_only_everyday_sockets_can_be_made,
    test_only_the_three_tmpfs_can_be_written_and_each_has_its_cap,
    test_processes_and_open_files_are_capped,
    test_programs_run_from_the_workspace_but_not_from_tmp,
    test_promotion_raises_the_cpu_share_and_leaves_every_limit,
    test_seccomp_denies_what_is_not_listed,
)
from .test_lifecycle import alive, owner


@pytest.fixture(scope="module", autouse=True)
def _root():
    need_root()


@pytest.fixture(scope="module")
def image():
    return provide_root(Host.detect(None), None).name


@pytest.fixture
def backend_name():
    return "oci"


@pytest.fixture
def daemon():
    """There is none."""


@pytest.fixture
def names(monkeypatch):
    """The id of each sandbox that this test has begun to make."""
    made, new_name = [], state.new_name

    def recorded():
        made.append(new_name().removeprefix(state.PREFIX))
        return state.PREFIX + made[-1]

    monkeypatch.setattr(state, "new_name", recorded)
    return made


@pytest.fixture
def own_state(monkeypatch, tmp_path):
    """A state folder that no other test's pool sweeps."""
    monkeypatch.setattr(state, "folder", lambda: tmp_path)
    return tmp_path


def in_mount_namespace(preparation, *arguments):
    command = [sys.executable, "-m", "kernelpool", "run", "--backend", "oci", *arguments]
    script = f'set -e; {preparation}; exec "$@"'
    return subprocess.run(
        ["unshare", "--mount", "sh", "-c", script, "sh", *command], capture_output=True, text=True
    )


def test_verify_finds_every_restriction(pool_options):
    limits = Limits(memory="256m", pids=32, open_files=64)
    report = verify(pool_options | {"backend": "oci", "limits": limits})
    assert report.ok, report
    assert report.host["engine"].startswith("embedded, runc")


def test_conversation_under_gvisor_goes_on_after_an_oom(make_pool):
    with make_pool(backend="oci", runtime="runsc", warm=0).lease() as session:
        assert session.run("import os; os.uname().release").value != repr(platform.release())
        assert session.run(BLOW_UP).status == "oom"
        assert session.run("1 + 1").value == "2"


def test_crun_runs_a_kernel_and_tells_an_oom():
    need_program("crun")
    # It refuses a host that has both versions of cgroups mounted.
    one_version = "[ ! -d /sys/fs/cgroup/unified ] || mount -t tmpfs tmpfs /sys/fs/cgroup/unified"
    options = ("--runtime", "crun", "--memory", "256m")
    done = in_mount_namespace(one_version, *options, "-c", f"print(6 * 7)\n{BLOW_UP}")
    assert (done.returncode, done.stdout) == (137, "42\n"), done.stderr


def test_limits_that_cannot_be_applied_are_refused_with_the_fix():
    frozen = (
        "for m in $(findmnt -rno TARGET -R /sys/fs/cgroup); do mount -o remount,bind,ro $m; done"
    )
    done = in_mount_namespace(frozen, "-c", "1")
    assert "cannot apply these restrictions: cpu, memory, processes, swap" in done.stderr
    assert "writable" in done.stderr and "waive=" in done.stderr


async def test_limit_that_the_runtime_drops_is_refused_before_anything_runs(
    open_backend, names, monkeypatch
):
    class Forgetful(OciSandbox):
        def __init__(self, plan, **options):
            linux = plan["config"]["linux"]
            linux["resources"] = {k: v for k, v in linux["resources"].items() if k != "pids"}
            super().__init__(plan, **options)

    monkeypatch.setattr("kernelpool.backends.oci.backend.OciSandbox", Forgetful)
    with pytest.raises(BackendError, match=r"restrictions: processes\. .*did not set it"):
        await (await open_backend()).start()
    assert traces(names[-1]) == []
    assert await ask(await (await open_backend(waive={"processes"})).start(), "1") == 1


@both_runtimes
async def test_destroy_wakes_the_reader_and_leaves_nothing(open_backend, runtime):
    files = len(os.listdir("/proc/self/fd"))
    rig = await open_backend(command=("sleep", "600"), runtime=runtime)
    sandbox = await rig.start()
    kinds = {trace.split()[0][:5] for trace in traces(sandbox.id)}
    assert kinds == {"proce", "/sys/", "/run/"}
    reading = asyncio.ensure_future(sandbox.read())
    await asyncio.sleep(0)
    ending = await rig.destroy(sandbox)
    assert await reading == b""
    assert (ending.oom, ending.engine_lost, traces(sandbox.id)) == (False, False, [])
    assert len(os.listdir("/proc/self/fd")) <= files + 1  # the fork server's socket
    await rig.backend.close()
    assert len(os.listdir("/proc/self/fd")) <= files


@both_runtimes
async def test_ending_has_the_exit_code_and_the_end_of_stderr(open_backend, runtime):
    script = "echo out; yes | head -c 300000 >&2; echo last >&2; exit 3"
    rig = await open_backend(command=("sh", "-c", script), runtime=runtime)
    sandbox = await rig.start()
    assert [await sandbox.read(), await sandbox.read()] == [b"out\n", b""]
    await sandbox.promote()
    ending = await rig.destroy(sandbox)
    assert (ending.exit_code, ending.oom, ending.engine_lost) == (3, False, False)
    assert ending.stderr.endswith("y\nlast\n") and len(ending.stderr) <= 8192


@pytest.mark.parametrize("role", ["plain", "forks", "has a child that cleans up"])
def test_nothing_outlives_an_owner_that_is_killed(image, role):
    with owner(image, role, "oci") as process:
        sandbox_id = alive(process)
        assert traces(sandbox_id)
        server = parent_of(shim_of(sandbox_id))
        assert parent_of(server) == process.pid
        process.kill()
        wait_until(lambda: not traces(sandbox_id), "the sandbox to follow its owner", 30)
        wait_until(lambda: not is_running(server), "the fork server to follow its owner", 30)


async def test_shims_share_a_fork_server_that_they_can_do_without(open_backend):
    rig = await open_backend()
    first, second = await rig.start(), await rig.start()
    [server] = {parent_of(shim_of(each.id)) for each in (first, second)}
    for pid in (server, shim_of(first.id)):
        os.kill(pid, signal.SIGTERM)  # as a service manager sends to all
    assert parent_of(shim_of((await rig.start()).id)) == server
    os.kill(server, signal.SIGKILL)
    wait_until(lambda: not is_running(server), "the fork server to die")
    successor = parent_of(shim_of((await rig.start()).id))
    assert await ask(first, "1") == 1
    assert not (await rig.destroy(first)).engine_lost
    wait_until(lambda: not traces(first.id), "init to reap the shim")
    for sandbox in list(rig.live):
        await rig.destroy(sandbox)
    await rig.backend.close()
    assert not any(os.path.exists(f"/proc/{pid}") for pid in (server, successor))


async def test_hung_shim_or_fork_server_is_killed(open_backend, monkeypatch):
    rig = await open_backend()
    sandbox = await rig.start()
    shim = shim_of(sandbox.id)
    server = parent_of(shim)
    for pid in (shim, server):
        os.kill(pid, signal.SIGSTOP)
    with monkeypatch.context() as patch:
        patch.setattr("kernelpool.backends.oci.sandbox._ANSWER_SECONDS", 0.1)
        with pytest.raises(BackendError, match="does not answer"):
            await rig.start()
    assert await ask(await rig.start(), "1") == 1
    assert not is_running(server)
    monkeypatch.setattr("kernelpool.backends.oci.sandbox._ANSWER_SECONDS", 3)
    assert (await rig.destroy(sandbox)).engine_lost
    wait_until(lambda: not traces(sandbox.id), "init to reap the sandbox")


async def test_runc_runs_once_for_a_sandbox_that_is_awaited(open_backend, tmp_path):
    runc, calls = tmp_path / "runc", tmp_path / "calls"
    runc.write_text(f'#!/bin/sh\necho "$*" >>{calls}\nexec runc "$@"\n')
    runc.chmod(0o755)
    rig = await open_backend(runtime=str(runc))
    sandbox = await rig.start(full_share=True)
    await sandbox.promote()
    assert await ask(sandbox, "1") == 1
    root = f"/run/kernelpool/kernelpool-{sandbox.id}/state"
    assert " running " in subprocess.check_output(["runc", "--root", root, "list"], text=True)
    await rig.destroy(sandbox)
    # Only runc knows how to remove what systemd made for it.
    expected = ["create", *["delete"] * Host.detect(None).cgroups.systemd]
    assert (
        re.findall(rf" (create|start|update|delete) .*{sandbox.id}", calls.read_text()) == expected
    )
    assert traces(sandbox.id) == []


async def test_start_cancelled_at_any_moment_leaves_nothing(open_backend, names):
    rig = await open_backend(command=("sleep", "600"))
    for step in itertools.count():
        starting = asyncio.ensure_future(rig.start())
        await asyncio.wait([starting], timeout=0.01 * 2**step)
        while starting.cancel():
            await asyncio.sleep(0)
        if not starting.cancelled():
            break
    await rig.backend.close()
    assert step > 0 and starting.result().id == names[-1]
    assert [traces(name) for name in names[:-1]] == [[]] * step


async def test_slow_disk_does_not_block_the_event_loop(open_backend, monkeypatch):
    rig, loop, layout = await open_backend(), asyncio.get_running_loop(), Root.layout
    loop_ran = threading.Event()

    def slowly(root, targets):
        loop.call_soon_threadsafe(loop_ran.set)
        assert loop_ran.wait(30)
        return layout(root, targets)

    monkeypatch.setattr(Root, "layout", slowly)
    assert await ask(await rig.start(), "1") == 1
    assert loop_ran.is_set()


async def test_image_whose_folder_is_gone_is_provided_again(open_backend, tmp_path):
    rig = await open_backend()
    rig.backend._root = dataclasses.replace(rig.backend._root, path=tmp_path / "gone")
    assert await ask(await rig.start(), "1") == 1


async def test_killed_shim_is_made_up_for_by_the_owner(open_backend):
    rig = await open_backend()
    sandbox = await rig.start()
    os.kill(shim_of(sandbox.id), signal.SIGKILL)
    assert await ask(sandbox, "1") == 1
    assert sandbox.id not in await rig.backend.sweep()
    assert (await rig.destroy(sandbox)).engine_lost
    wait_until(lambda: not traces(sandbox.id), "init to reap the sandbox")


async def test_sweep_takes_only_what_has_neither_owner_nor_shim(
    open_backend, own_state, monkeypatch
):
    rig = await open_backend()
    live, orphan = await rig.start(), await rig.backend.start()
    os.kill(shim_of(orphan.id, own_state), signal.SIGKILL)
    orphan._shim.stream.close()
    orphan._shim._control.close()
    wait_until(lambda: not any("process" in t for t in traces(orphan.id)), "the sandbox to exit")
    (own_state / "kernelpool-young").mkdir()
    (own_state / "other").mkdir()
    sweeper = create_backend("oci")
    assert await sweeper.sweep() == [orphan.id]
    assert traces(orphan.id) == []
    monkeypatch.setattr(state, "GRACE_SECONDS", -5)
    assert await sweeper.sweep() == ["young"]
    assert {path.name for path in own_state.iterdir()} == {"other", state.PREFIX + live.id}
    assert await ask(live, "1") == 1


@both_runtimes
async def test_mount_points_are_not_made_in_the_shared_image(
    open_backend, image, tmp_path, runtime
):
    mounts = {}
    for name, target in (("a", "/new/a"), ("b", "/usr/local/b,c d")):
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").write_text(name)
        mounts[str(tmp_path / name)] = target
    sandbox = await (await open_backend(mounts=mounts, runtime=runtime)).start()
    read = f"[open(path + '/file').read() for path in {list(mounts.values())}]"
    assert await ask(sandbox, read) == ["a", "b"]
    assert await ask(sandbox, "subprocess.call(['/bin/sh', '-c', 'cat /etc/passwd >&2'])") == 0
    for path in ("/x", "/new/x", "/usr/local/x", "/workspace/../etc/x"):
        assert await ask(sandbox, f"open({path!r}, 'w')") in ("EROFS", "EACCES")
    assert not any((folders.find(image) / path[1:]).exists() for path in mounts.values())


async def test_folder_can_be_the_image_and_is_left_as_it_was(open_backend, image, tmp_path):
    subprocess.run(["cp", "-al", folders.find(image) / "usr", tmp_path], check=True)
    for name in ("bin", "lib", "lib64"):
        (tmp_path / name).symlink_to(f"usr/{name}")
    tmp_path.chmod(0o755)
    sandbox = await (await open_backend(image=str(tmp_path))).start()
    assert await ask(sandbox, "[os.getcwd(), 'MPLCONFIGDIR' in os.environ]") == [
        "/workspace",
        False,
    ]
    assert sorted(os.listdir(tmp_path)) == ["bin", "lib", "lib64", "usr"]


async def test_host_environment_reaches_neither_the_runtime_nor_the_sandbox(
    open_backend, monkeypatch, tmp_path
):
    monkeypatch.setenv("NOTIFY_SOCKET", str(tmp_path / "secret"))
    sandbox = await (await open_backend()).start()
    names = await ask(sandbox, "sorted(os.environ)")
    assert names == ["HOME", "LANG", "MPLCONFIGDIR", "PATH", "SSL_CERT_FILE"]
    assert await ask(sandbox, "os.listdir('/proc/self/fd')") == ["0", "1", "2", "3"]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"runtime": "warp"}, "'warp' is not installed"),
        ({"runtime": "true"}, "not one of runc, crun, runsc"),
        ({"image": "python:3.12-slim"}, "has no image .* pulls none"),
        ({"image": "x" * 5000}, "has no image"),
        ({"image": "./absent"}, "cannot be a sandbox's root: there is no such folder"),
        ({"image": "/"}, "cannot be a sandbox's root: it is a home folder, or holds one"),
        ({"command": ("python2",)}, "has no `python2` on its PATH"),
        ({"command": ("python2",), "runtime": "runsc"}, "has no `python2` on its PATH"),
        ({"mounts": {"/srv/kernelpool-gone": "/data"}}, "could not start .*kernelpool-gone"),
    ],
)
async def test_bad_setting_is_one_clear_line(open_backend, names, settings, words):
    with pytest.raises(BackendError, match=words) as caught:
        await (await open_backend(**settings)).start()
    assert "\n" not in str(caught.value)
    assert not any(map(traces, names))


def test_state_folder_that_others_can_change_is_refused(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "geteuid", lambda: 4321)
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    with pytest.raises(BackendError, match="not a folder that only you can change"):
        state.folder()


async def test_user_who_is_out_of_kernel_keys_is_told_the_fix(open_backend, tmp_path):
    # Root has a million, so a fake says what runc does to a user.
    words = "unable to join session keyring: unable to create session key: disk quota exceeded"
    (runc := tmp_path / "runc").write_text(
        f'#!/bin/sh\ncase "$*" in *" create "*) echo {words} >&2; exit 1;; esac\nexec runc "$@"\n'
    )
    runc.chmod(0o755)
    with pytest.raises(BackendError, match=r"sysctl kernel\.keys\.maxkeys"):
        await (await open_backend(runtime=str(runc))).start()


async def test_gvisor_takes_mounts_where_the_state_folder_is_noexec(
    open_backend, monkeypatch, tmp_path
):
    # As /run is under systemd.
    need_program("runsc")
    run, data = tmp_path / "run", tmp_path / "data"
    for folder in (run, data):
        folder.mkdir()
    (data / "a.csv").touch()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "noexec,mode=700", "tmpfs", run], check=True)
    try:
        monkeypatch.setattr(state, "folder", lambda: run)
        rig = await open_backend(runtime="runsc", mounts={str(data): "/data"})
        sandbox = await rig.start()
        assert await ask(sandbox, "os.listdir('/data')") == ["a.csv"]
        assert await ask(sandbox, "os.mkdir('/new')") == "EROFS"
        # Only newer releases of gVisor would have failed to start.
        assert not os.statvfs(next(run.glob("*/root"))).f_flag & os.ST_NOEXEC
        await rig.destroy(sandbox)
        assert traces(sandbox.id) == list(run.iterdir()) == []
    finally:
        subprocess.run(["umount", "--lazy", run], check=True)
