"""Each restriction by its effect, from inside a sandbox."""

from __future__ import annotations

import io
import json
import platform
import re
import socket
import subprocess
from pathlib import Path

import pytest

from kernelpool.backends.docker import connect
from kernelpool.backends.profiles import APPARMOR_FILE, APPARMOR_NAME
from kernelpool.errors import BackendError
from kernelpool.limits import MAX_FILES, MIB, Limits
from kernelpool.spec import UID, Spec
from support.daemons import REMAP_BASE, Daemon
from support.needs import need_program, need_root

from .probe import Opener, ask

both_runtimes = pytest.mark.parametrize("runtime", ["runc", "runsc"])

FILL = """
def fill(folder):
    with open(folder + "/big", "wb", buffering=0) as file:
        try:
            for _ in range(2048):
                file.write(bytes(2**16))
        except OSError as error:
            return [errno.errorcode[error.errno], file.tell()]
[fill("/workspace"), fill("/tmp"), fill("/dev/shm")]
"""

SPIN = """
def busy_share(seconds):
    start, used = time.monotonic(), time.process_time()
    while time.monotonic() - start < seconds:
        pass
    return (time.process_time() - used) / (time.monotonic() - start)
busy_share(1)
"""

# The numbers on x86_64 and on aarch64. Called with zeros, most would succeed or give another
# error if the filter let them through.
FORBIDDEN_CALLS = {
    "mount": (165, 40),
    "ptrace": (101, 117),
    "process_vm_readv": (310, 270),
    "process_vm_writev": (311, 271),
    "keyctl": (250, 219),
    "add_key": (248, 217),
    "bpf": (321, 280),
    "perf_event_open": (298, 241),
    "unshare": (272, 97),
    "setns": (308, 268),
    "io_uring_setup": (425, 425),
    "userfaultfd": (323, 282),
    "personality": (135, 92),
    "open_tree": (428, 428),
}


def syscall(numbers: tuple[int, int], first: int = 0) -> str:
    number = numbers[platform.machine() == "aarch64"]
    return (
        f"ctypes.CDLL(None, use_errno=True).syscall({number}, {first}, 0, 0, 0, 0, 0) == -1 "
        "and errno.errorcode[ctypes.get_errno()]"
    )


@both_runtimes
async def test_first_process_is_unprivileged_in_the_workspace(
    daemon: Daemon, open_backend: Opener, runtime: str
) -> None:
    sandbox = await (await open_backend(runtime=runtime)).start()
    seen = await ask(sandbox, "[os.getpid(), os.getuid(), os.getgid(), os.getcwd()]")
    assert seen == [1, UID, UID, "/workspace"]
    assert await ask(sandbox, "os.setuid(0)") == "EPERM"
    status = await ask(sandbox, "open('/proc/self/status').read()")
    assert "CapBnd:\t0000000000000000" in status
    assert await ask(sandbox, "ctypes.CDLL(None).prctl(39, 0, 0, 0, 0)") == 1  # no_new_privs


@both_runtimes
async def test_only_the_three_tmpfs_can_be_written_and_each_has_its_cap(
    daemon: Daemon, open_backend: Opener, runtime: str
) -> None:
    limits = Limits(memory="256m", workspace="8m", tmp="4m")
    sandbox = await (await open_backend(runtime=runtime, limits=limits)).start()
    for folder in ("/", "/etc", "/usr", "/dev", "/dev/mqueue", "/sys/fs/cgroup"):
        answer = await ask(sandbox, f"open('{folder}/new', 'w').close()")
        assert answer in ("EROFS", "EACCES", "EMFILE", "ENOENT", "EPERM"), folder
    assert await ask(sandbox, FILL) == [["ENOSPC", size * MIB] for size in (8, 4, 64)]


@both_runtimes
async def test_programs_run_from_the_workspace_but_not_from_tmp(
    daemon: Daemon, open_backend: Opener, runtime: str
) -> None:
    sandbox = await (await open_backend(runtime=runtime)).start()
    run = "import shutil; subprocess.call([shutil.copy(shutil.which('cat'), {!r}), '/dev/null'])"
    answers = [await ask(sandbox, run.format(path)) for path in ("/workspace", "/tmp", "/dev/shm")]
    assert answers == [0, "EACCES", "EACCES"]


async def test_number_of_files_is_capped(open_backend: Opener) -> None:
    sandbox = await (await open_backend()).start()
    assert await ask(sandbox, "[open(str(n), 'w').close() for n in range(20000)]") == "ENOSPC"
    assert await ask(sandbox, "len(os.listdir())") == MAX_FILES


async def test_listener_on_the_host_is_out_of_reach(open_backend: Opener) -> None:
    sandbox = await (await open_backend()).start()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = listener.getsockname()
        assert await ask(sandbox, f"socket.socket().connect({address})") == "ECONNREFUSED"
    assert await ask(sandbox, "open('/proc/net/route').readlines()[1:]") == []


@both_runtimes
async def test_processes_and_open_files_are_capped(
    daemon: Daemon, open_backend: Opener, runtime: str
) -> None:
    rig = await open_backend(runtime=runtime, limits=Limits(pids=16, open_files=64))
    sandbox = await rig.start()
    spawn = """
        children = []
        for _ in range(40):
            children.append(os.posix_spawnp("sleep", ["sleep", "60"], {}))
        "unlimited"
    """
    assert await ask(sandbox, spawn) == "EAGAIN"
    assert await ask(sandbox, "len(children)") in (15, 16)
    assert await ask(sandbox, "[os.dup(0) for _ in range(64)]") == "EMFILE"


@both_runtimes
async def test_going_over_the_memory_limit_ends_as_an_oom(
    daemon: Daemon, open_backend: Opener, runtime: str
) -> None:
    rig = await open_backend(runtime=runtime, limits=Limits(memory="128m"))
    sandbox = await rig.start()
    assert await ask(sandbox, "len(b'x' * 2**25)") == 2**25
    with pytest.raises(EOFError):
        await ask(sandbox, "len(b'x' * 2**28)")
    ending = await rig.destroy(sandbox)
    assert (ending.exit_code, ending.oom, ending.engine_lost) == (137, True, False)


async def test_promotion_raises_the_cpu_share_and_leaves_every_limit(open_backend: Opener) -> None:
    rig = await open_backend(limits=Limits(cpus=0.25))
    sandbox = await rig.start()
    settings = """
        names = "cpu.weight cpu.max memory.max memory.swap.max pids.max"
        names += " cpu/cpu.shares cpu/cpu.cfs_quota_us memory/memory.limit_in_bytes"
        names += " memory/memory.memsw.limit_in_bytes pids/pids.max"
        paths = [f"/sys/fs/cgroup/{name}" for name in names.split()]
        [int(open(path).read().split()[0]) for path in paths if os.path.exists(path)]
    """
    low, *limits = await ask(sandbox, settings)
    await sandbox.promote()
    high, *after = await ask(sandbox, settings)
    assert high > low
    assert after == limits
    assert await ask(await rig.start(full_share=True), settings) == [high, *limits]
    assert limits in ([25000, 2**30, 0, 128], [25000, 2**30, 2**30, 128])
    assert await ask(sandbox, SPIN) < 0.4


async def test_more_cpus_than_the_engine_has_means_all_of_them(open_backend: Opener) -> None:
    rig = await open_backend(limits=Limits(cpus=4096))
    with connect() as client:
        settings = client.inspect_container((await rig.start()).id)["HostConfig"]
    assert settings["NanoCpus"] == rig.engine.cpus * 10**9


async def test_crash_leaves_no_core_dump(open_backend: Opener) -> None:
    sandbox = await (await open_backend()).start()
    crash = """
        if not (pid := os.fork()):
            _, most = resource.getrlimit(resource.RLIMIT_CORE)
            resource.setrlimit(resource.RLIMIT_CORE, (most, most))
            os.abort()
        status = os.waitpid(pid, 0)[1]
        [os.WTERMSIG(status), os.WCOREDUMP(status), os.listdir()]
    """
    assert await ask(sandbox, crash) == [6, False, []]


async def test_seccomp_denies_what_is_not_listed(open_backend: Opener) -> None:
    sandbox = await (await open_backend()).start()
    answers = {name: await ask(sandbox, syscall(pair)) for name, pair in FORBIDDEN_CALLS.items()}
    assert answers == dict.fromkeys(FORBIDDEN_CALLS, "EPERM")
    assert await ask(sandbox, syscall((435, 435))) == "ENOSYS"  # clone3
    # CLONE_THREAD alone is invalid, so the kernel's EINVAL shows which calls the filter passed.
    assert await ask(sandbox, syscall((56, 220), 0x10000)) == "EINVAL"
    for namespace in (0x20000, *(1 << bit for bit in range(25, 31))):
        assert await ask(sandbox, syscall((56, 220), 0x10000 | namespace)) == "EPERM"


async def test_only_everyday_sockets_can_be_made(open_backend: Opener) -> None:
    sandbox = await (await open_backend()).start()
    expected = {
        "socket.AF_UNIX, socket.SOCK_SEQPACKET": None,
        "socket.AF_INET, socket.SOCK_STREAM | socket.SOCK_NONBLOCK": None,
        "socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP": None,
        "socket.AF_INET, socket.SOCK_DGRAM": None,
        "socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_SCTP": "EPERM",
        "socket.AF_INET, socket.SOCK_SEQPACKET": "EPERM",
        "socket.AF_ALG, socket.SOCK_SEQPACKET": "EPERM",
        "socket.AF_VSOCK, socket.SOCK_STREAM": "EPERM",
        "socket.AF_NETLINK, socket.SOCK_RAW": "ENOTSUP",
    }
    found = {kind: await ask(sandbox, f"socket.socket({kind}).close()") for kind in expected}
    assert found == expected


async def test_everyday_work_passes_the_filter(open_backend: Opener) -> None:
    sandbox = await (await open_backend()).start()
    work = """
        import asyncio, multiprocessing, shutil, sqlite3, pandas, pyarrow.parquet
        from sklearn.ensemble import RandomForestRegressor
        frame = pandas.DataFrame({"x": range(50), "y": range(50)})
        frame.to_parquet("a.parquet")
        shutil.copy2("a.parquet", "/tmp/b.parquet")
        with multiprocessing.get_context("fork").Pool(2) as pool:
            mapped = pool.map(abs, [-1, -2])
        forest = RandomForestRegressor(4, n_jobs=2).fit(frame[["x"]], frame.y)
        database = sqlite3.connect("a.db")
        database.execute("pragma journal_mode=wal")
        pandas.read_parquet("/tmp/b.parquet").to_sql("t", database)
        pip = subprocess.check_output([sys.executable, "-m", "pip", "freeze"], text=True)
        shell = subprocess.check_output("mkdir d; cp -a a.db d; mv d e; ls e; rm -r e", shell=True)
        [mapped, len(forest), database.execute("select sum(x) from t").fetchone()[0],
         "pandas" in pip, shell.decode(), asyncio.run(asyncio.to_thread(int, "7"))]
    """
    assert await ask(sandbox, work) == [[1, 2], 4, 1225, True, "a.db\n", 7]


async def test_no_host_environment_variable_or_proxy_setting_gets_in(
    daemon: Daemon, open_backend: Opener, monkeypatch: pytest.MonkeyPatch, tmp_path: Path
) -> None:
    proxies = {"proxies": {"default": {"httpProxy": "http://secret@proxy.invalid"}}}
    (tmp_path / "config.json").write_text(json.dumps(proxies))
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.setenv("API_TOKEN", "secret")
    sandbox = await (await open_backend()).start()
    assert "secret" not in await ask(sandbox, "repr(os.environ)")


async def test_daemon_keeps_no_log_and_its_defaults_do_not_apply(
    daemon: Daemon, open_backend: Opener
) -> None:
    sandbox = await (await open_backend()).start()
    cgroups = await ask(sandbox, "open('/proc/self/cgroup').read().split()")
    assert all(line.endswith(":/") for line in cgroups)
    found = daemon.client.inspect_container(sandbox.id)
    assert found["LogPath"] == ""
    assert found["HostConfig"]["IpcMode"] == "private"
    assert "kernelpool" in found["Config"]["Labels"]


@both_runtimes
async def test_image_cannot_choose_its_user_its_command_or_where_to_write(
    daemon: Daemon, open_backend: Opener, image: str, runtime: str
) -> None:
    recipe = f"""
        FROM {image}
        USER root
        RUN mkdir -m 777 /open
        WORKDIR /etc
        VOLUME ["/store/", "/tmp"]
        HEALTHCHECK --interval=1s CMD ["false"]
        ENTRYPOINT ["false"]
        CMD ["extra"]
    """
    list(daemon.client.build(fileobj=io.BytesIO(recipe.encode()), tag="wilful", rm=True))
    sandbox = await (await open_backend(image="wilful", runtime=runtime)).start()
    assert await ask(sandbox, "[os.getuid(), os.getcwd(), sys.argv]") == [UID, "/workspace", ["-c"]]
    assert await ask(sandbox, "open('/open/new', 'w')") == "EROFS"
    assert await ask(sandbox, "open('/store/new', 'w')") == "EROFS"
    assert await ask(sandbox, "open('/tmp/new', 'w').write('x')") == 1
    assert not daemon.client.volumes()["Volumes"]
    assert "Health" not in daemon.client.inspect_container(sandbox.id)["State"]


@both_runtimes
async def test_mount_is_read_only(
    daemon: Daemon, open_backend: Opener, tmp_path: Path, runtime: str
) -> None:
    tmp_path.chmod(0o777)
    (tmp_path / "a.txt").write_text("hello")
    rig = await open_backend(runtime=runtime, mounts={str(tmp_path): "/workspace/data"})
    sandbox = await rig.start()
    assert await ask(sandbox, "open('data/a.txt').read()") == "hello"
    assert await ask(sandbox, "open('data/b.txt', 'w')") == "EROFS"
    assert await ask(sandbox, "open('b.txt', 'w').write('x')") == 1


async def test_mount_leaves_out_the_mounts_beneath_it(open_backend: Opener, tmp_path: Path) -> None:
    need_root()
    tmp_path.chmod(0o755)
    (inner := tmp_path / "inner").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", inner], check=True)
    try:
        (inner / "hidden").touch()
        sandbox = await (await open_backend(mounts={str(tmp_path): "/data"})).start()
        assert await ask(sandbox, "os.listdir('/data/inner')") == []
    finally:
        subprocess.run(["umount", inner], check=True)


async def test_gvisor_is_the_kernel_that_a_sandbox_sees(
    daemon: Daemon, open_backend: Opener
) -> None:
    rig = await open_backend(runtime="runsc")
    assert rig.engine.facts["runtime"] == "runsc (gVisor)"
    assert await ask(await rig.start(), "os.uname().release") != platform.release()


async def test_unknown_runtime_is_refused_with_the_known_ones(open_backend: Opener) -> None:
    with pytest.raises(BackendError, match=r"no runtime 'warp'; it has .*runc"):
        await open_backend(runtime="warp")


async def test_under_userns_remap_the_user_is_another_on_the_host(
    open_backend: Opener, image: str, monkeypatch: pytest.MonkeyPatch
) -> None:
    with Daemon(userns_remap=True) as daemon:
        daemon.load(image)
        daemon.use(monkeypatch)
        rig = await open_backend()
        sandbox = await rig.start()
        assert rig.engine.facts["user namespace"] == "userns-remap"
        assert await ask(sandbox, "int(open('/proc/self/uid_map').read().split()[1])") == REMAP_BASE
        assert await ask(sandbox, "open('a', 'w').close() or os.stat('a').st_uid") == UID
        await rig.destroy(sandbox)


def test_apparmor_profile_lets_a_sandbox_write_to_each_tmpfs() -> None:
    (writable,) = re.findall(r"/\{(\S+?)\}/\S+ rwlk,", APPARMOR_FILE.read_text())
    folders = Spec(("python",), Limits(), packages=True).tmpfs
    assert {f"/{name}" for name in writable.split(",")} == {folder.path for folder in folders}


def test_apparmor_profile_compiles_under_its_name() -> None:
    parser = [need_program("apparmor_parser"), "--skip-kernel-load", "--skip-cache"]
    subprocess.run([*parser, APPARMOR_FILE], check=True)
    names = subprocess.run([*parser, "--names", APPARMOR_FILE], capture_output=True, text=True)
    assert names.stdout.split() == [APPARMOR_NAME]
