"""Workspaces on disk: each kind of cap against each way round it, and what is left afterwards."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from kernelpool import BackendError, Limits, Pool
from kernelpool.backends.oci.host import Host
from kernelpool.backends.oci.images import provide_root
from kernelpool.backends.volumes import loop
from kernelpool.sync.session import local_session
from kernelpool.verify import resources, verify
from support.cells import evaluate
from support.daemons import Podman
from support.disks import Disk
from support.needs import need_program, need_root
from support.waiting import eventually

MIB = 2**20
LIMITS = Limits(memory="256m", disk="32m")

WRITE = """
import ctypes, errno, fcntl, mmap, os, resource, struct, time
def write(file, mib):
    for _ in range(mib):
        file.write(b"x" * 2**20)
        time.sleep(0.002)
    return file
def new(name):
    return open(name, "w+b", buffering=0)
def unnamed():
    file = new("gone")
    os.remove("gone")
    return file
def shut(name):
    os.makedirs("shut", exist_ok=True)
    os.chmod("shut", 0o300)
    return new(f"shut/{name}")
"""


@pytest.fixture(scope="module", autouse=True)
def _root():
    need_root()


@contextlib.contextmanager
def opened(kind, **options):
    defaults = {"backend": "oci", "warm": 0, "preload": (), "limits": LIMITS, "timeout": 120}
    with pytest.MonkeyPatch.context() as patch:
        if kind == "watched":
            patch.setattr(loop, "available", lambda: False)
        with Pool(**defaults | options) as pool:
            yield pool


@pytest.fixture(params=["hard", "watched"])
def kind(request):
    return request.param


def held_in(folder):
    """The folders there, and the loop devices whose files are or were."""
    backing = []
    for path in Path("/sys/block").glob("loop*/loop/backing_file"):
        with contextlib.suppress(OSError):
            backing.append(path.read_text())
    return [*folder.iterdir(), *(file for file in backing if file.startswith(f"{folder}/"))]


def watcher_of(session):
    return int(local_session(session)[0].slot.kernel.volume._watcher.id)


WAYS_ROUND = {
    "plain files": "for n in range(9): write(new(str(n)), 20)",
    "deleted but open": "held = []\nfor n in range(9): held.append(write(unnamed(), 20))",
    "unreadable folder": "for n in range(9): write(shut(n), 20)",
    "fallocate": "for n in range(9): os.posix_fallocate((f := new(str(n))).fileno(), 0, 20 << 20)"
    "; time.sleep(0.05)",
    "too long a path": "for _ in range(30): os.mkdir('d' * 200); os.chdir('d' * 200)\n"
    "for n in range(9): write(new(str(n)), 20)",
    "one sparse file": "new('sparse').truncate(2**40)",
}
CLEAN_UP = """
held = f = None
os.chdir("/workspace")
os.system("chmod -R u+rwx .; rm -rf [0-9] d* shut sparse")
"""


def test_no_way_round_the_cap_works(kind):
    with opened(kind) as pool, pool.lease() as session:
        session.run(WRITE + "new('earlier').write(b'kept')")
        for way, code in WAYS_ROUND.items():
            result = session.run(code)
            assert result.error and result.error.name == "OSError", (way, result)
            assert "32 MiB" in result.notice, way
            session.run("%xmode minimal\n1 / 0")  # the last traceback holds the files open
            assert session.run(CLEAN_UP + "import gc; gc.collect()").ok
            assert session.run("write(new('0'), 20).close(); os.remove('0')").ok, way
        assert session.files.read("earlier") == b"kept"

        # These take space at once, and beyond the end of a file, where no limit on its size looks.
        keep_size = (
            "ctypes.CDLL(None).fallocate(f.fileno(), 1, ctypes.c_long(0), ctypes.c_long(2**24))"
        )
        assert evaluate(session, f"f = new('f'); {keep_size}") == -1
        reserve = "fcntl.ioctl(f, 0x40305828, struct.pack('hhqq24x', 0, 0, 0, 2**24))"
        assert "not supported" in session.run(reserve).error.value

        # Holes take no room, and links take it once.
        sparse = "for n in range(9): new(f's{n}').truncate(30 << 20)"
        links = "write(new('0'), 20)\nfor n in range(9): os.link('0', f'l{n}')"
        result = session.run(f"{sparse}\n{links}\nwrite(new('1'), 2)")
        assert result.ok and result.notice is None

        result = session.run("for n in range(15_000): open(f'n{n}', 'w').close()")
        assert "10,000 files" in result.notice


def test_cell_that_ignores_the_refusals_is_killed_and_its_files_kept():
    stubborn = """
for n in range(10_000):
    try:
        resource.setrlimit(resource.RLIMIT_FSIZE, (32 << 20, resource.getrlimit(1)[1]))
        write(new(str(n)), 8)
    except OSError:
        pass
"""
    with opened("watched") as pool, pool.lease() as session:
        session.run(WRITE + "new('earlier').write(b'kept')")
        result = session.run(stubborn)
        assert (result.status, result.workspace) == ("crashed", "kept")
        assert "Out of disk: /workspace grew far past its limit of 32 MiB" in result.notice
        assert "File too large" in session.run("open('a', 'wb', 0).write(b'a')").error.value
        assert session.run("!rm [0-9]*").notice is None
        assert session.run("open('a', 'wb', 0).write(b'a')").ok
        assert session.files.read("earlier") == b"kept"


def test_watcher_outside_ends_a_sandbox_whose_supervisor_does_nothing(monkeypatch, tmp_path):
    async def not_watching(*_):
        pass

    monkeypatch.setattr("kernelpool.kernel.disk.watch", not_watching)
    endless = WRITE + "while True: write(new(str(time.time())), 30)"
    with opened("watched", disk_folder=tmp_path) as pool, pool.lease() as session:
        session.files.write("earlier", "kept")
        first = session.run(endless)
        assert (first.status, first.workspace) == ("crashed", "kept")
        assert "Out of disk" in first.notice and session.files.read("earlier") == b"kept"

        second = session.run(endless)
        assert (second.status, second.workspace) == ("crashed", "lost")
        assert "went on growing past its limit, and was removed" in second.notice
        assert session.files.list() == []
        eventually(lambda: len(held_in(tmp_path)) == 1)


def test_sandbox_does_not_go_on_without_its_watcher(tmp_path):
    with opened("watched", disk_folder=tmp_path) as pool, pool.lease() as session:
        session.files.write("a", "a")
        os.kill(watcher_of(session), signal.SIGKILL)
        result = session.run("import time; time.sleep(100)")
        assert (result.status, result.workspace) == ("crashed", "lost")
        assert "the watcher of its disk ended" in result.notice
    assert held_in(tmp_path) == []


def test_reserve_of_the_host_stays_free(kind, tmp_path):
    limits, reserve = Limits(memory="256m", disk="4g"), 100 * MIB
    with Disk(tmp_path / "disk", "700m") as disk:
        options = {"limits": limits, "disk_folder": disk.path, "disk_reserve": reserve}
        with opened(kind, **options) as pool, pool.lease() as session:
            result = session.run(WRITE + "write(file := new('large'), 900)")
            assert result.error.name == "OSError" and "host's own disk" in result.notice
            session.run("os.fsync(file.fileno()); file.close()")
            space = os.statvfs(disk.path)
            assert space.f_bavail * space.f_frsize >= reserve

            result = session.run("os.remove('large')")
            eventually(lambda: session.run("write(new('small'), 1)").ok)

            (disk.path / "another program's").write_bytes(bytes(400 * MIB))
            with pytest.raises(BackendError, match="too near the reserve of 100 MiB"):
                pool.lease()


def test_space_that_no_count_finds_is_stopped_before_the_reserve(tmp_path):
    hidden = """
ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)  # not dumpable, so the supervisor cannot list its files
held = []
while True:
    try:
        resource.setrlimit(resource.RLIMIT_FSIZE, (32 << 20, resource.getrlimit(1)[1]))
        held.append(file := unnamed())
        write(file, 16)
    except OSError as error:
        if error.errno == errno.ENOSPC: raise
"""
    with Disk(tmp_path / "disk", "900m") as disk:
        # This disk is a tmpfs, whose pages count as the sandbox's memory.
        options = {
            "limits": Limits(memory="1g", disk="32m", open_files=4096),
            "disk_reserve": "300m",
        }
        with opened("watched", disk_folder=disk.path, **options) as pool, pool.lease() as session:
            session.files.write("earlier", "kept")
            result = session.run(WRITE + hidden)
            assert (result.status, result.workspace) == ("crashed", "kept")
            assert "the host's own disk is nearly full" in result.notice
            assert session.run("open('a', 'wb', 0).write(b'a')").ok
            assert session.files.read("earlier") == b"kept"


def test_files_survive_an_oom_under_gvisor(kind):
    need_program("runsc")
    with opened(kind, runtime="runsc") as pool, pool.lease() as session:
        result = session.run(WRITE + "write(new('a'), 20); b'x' * 2**29")
        assert (result.status, result.workspace) == ("oom", "kept")
        assert evaluate(session, "import os; os.path.getsize('a')") == 20 * MIB
        result = session.run(WRITE + WAYS_ROUND["deleted but open"])
        assert result.error.name == "OSError" and "32 MiB" in result.notice


def test_warm_copies_of_the_snapshot_have_workspaces_of_their_own(make_pool):
    pool = make_pool(backend="oci", limits=LIMITS, snapshot=True)
    with pool.lease() as first, pool.lease() as second:
        result = first.run("open('a', 'w').write('a')\nwhile True: pass", timeout=2)
        assert (result.status, result.workspace) == ("timeout", "kept")
        assert evaluate(first, "open('a').read()") == "a"
        assert second.files.list() == []
    assert pool.stats().snapshot == "on"


def test_next_sandbox_starts_whatever_the_last_one_left():
    options = {"preload": ["dateutil"], "setup": "prepared = True", "snapshot": False}
    with opened("hard", **options) as pool, pool.lease() as session:
        session.files.write("dateutil.py", "raise SystemError")
        session.run(WRITE + "os.mkdir('a'); write(new('full'), 99)")
        session.run("while True: os.mkdir(str(time.time_ns()))")
        assert session.run("os._exit(1)").workspace == "kept"
        assert evaluate(session, "import os; prepared, os.path.isdir('a')") == (True, True)


def test_mount_in_a_watched_workspace_is_neither_counted_nor_moved(tmp_path):
    (tmp_path / "data").mkdir(0o755)
    (tmp_path / "data/large").write_bytes(bytes(40 * MIB))
    options = {
        "mounts": {tmp_path / "data": "/workspace/in/data"},
        "disk_folder": tmp_path / "workspaces",
        "setup": "import os; size = os.path.getsize('in/data/large')",
    }
    with opened("watched", **options) as pool, pool.lease() as session:
        assert session.run("open('a', 'w').write('a'); os._exit(1)").workspace == "kept"
        result = session.run("open('b', 'wb', 0).write(b'b'); size")
        assert (result.value, result.notice) == (str(40 * MIB), None)
    assert (tmp_path / "data/large").exists()


OWNER = """
import json, os, sys, time
from kernelpool import Limits, Pool
from kernelpool.backends.volumes import loop
backend, kind, folder = sys.argv[1:]
if kind == "watched":
    loop.available = lambda: False
limits = Limits(memory="256m", disk="32m")
pool = Pool(backend=backend, warm=0, preload=(), limits=limits, disk_folder=folder)
session = pool.lease()
session.run("import os; os.mkdir('a'); open('a/b', 'w').write('b'); os.chmod('a', 0); os._exit(1)")
assert session.run("import os; os.listdir()").ok
if not os.fork():
    sys.stdin.read()
    os._exit(0)
print(session.sandbox_id, flush=True)
sys.stdin.read()
"""


@contextlib.contextmanager
def owner(*arguments):
    command = [sys.executable, "-c", OWNER, *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield process, process.stdout.readline().decode().strip()


def docker(*arguments):
    return subprocess.run(["docker", *arguments], capture_output=True, text=True).stdout


@pytest.mark.parametrize("backend", ["oci", "docker"])
def test_workspace_does_not_outlive_an_owner_that_is_killed(backend, kind, tmp_path):
    with owner(backend, kind, tmp_path) as (process, sandbox_id):
        volumes = set()
        if backend == "docker":
            mounts = json.loads(docker("inspect", sandbox_id))[0]["Mounts"]
            volumes = {mount["Name"] for mount in mounts if mount["Type"] == "volume"}

        def left():
            known = set(docker("volume", "ls", "-q").split()) if volumes else set()
            return [*held_in(tmp_path), *volumes & known]

        assert left()
        process.kill()
        eventually(lambda: not left())


def test_podman_removes_the_volume_of_an_owner_that_is_killed(monkeypatch, tmp_path):
    with Podman() as podman:
        podman.load_default_image()
        monkeypatch.setenv("CONTAINER_HOST", podman.url)
        with owner("podman", "watched", tmp_path) as (process, _):
            assert podman.client.volumes()["Volumes"]
            process.kill()
            eventually(lambda: not podman.client.volumes()["Volumes"])


def test_prune_removes_only_a_folder_that_has_lost_its_watcher(tmp_path):
    orphan, other = tmp_path / "kernelpool-0123456789abcdef", tmp_path / "kernelpool-mine"
    with opened("watched", disk_folder=tmp_path) as pool, pool.lease() as session:
        session.files.write("a", "a")
        for folder in (orphan, other):
            (folder / "files/data").mkdir(parents=True)
        command = ["-m", "kernelpool", "prune", "--backend=oci", f"--disk-folder={tmp_path}"]
        printed = subprocess.check_output([sys.executable, *command], text=True)
        assert str(orphan) in printed and not orphan.exists()
        assert session.files.read("a") == b"a"
    assert held_in(tmp_path) == [other]


def test_closing_a_lease_removes_the_volume_that_waits_for_a_sandbox(kind, tmp_path):
    with opened(kind, disk_folder=tmp_path) as pool:
        with pool.lease() as session:
            assert session.run("import os; os._exit(1)").workspace == "kept"
        eventually(lambda: not held_in(tmp_path))
        stats = pool.stats()
        assert stats.started == stats.destroyed


def test_verify_tries_the_cap_and_says_its_kind(kind, monkeypatch, pool_options):
    if kind == "watched":
        monkeypatch.setattr(loop, "available", lambda: False)
    monkeypatch.setattr("kernelpool.verify.runner.CHECKS", {"disk": resources.disk})
    options = pool_options | {"backend": "oci", "limits": Limits(memory="256m", disk="10g")}
    report = verify(options)
    assert report.ok and report.host["disk cap"] == kind
    assert f"{kind} cap on disk" in report.walls[0].evidence


# Gives the user nobody subordinate ids, and a way to this Python, checkout and image.
AS_NOBODY = """
set -e
python=$1 packages=$2 checkout=$3 image=$4 folder=$5; shift 5
mount -t tmpfs -o mode=755 tmpfs /mnt
for name in python packages checkout image folder; do
    mkdir /mnt/$name; eval mount --bind \\"\\$$name\\" /mnt/$name
done
echo nobody:300000:65536 >/mnt/ids
mount --bind /mnt/ids /etc/subuid; mount --bind /mnt/ids /etc/subgid
install -d -o nobody -m 700 /mnt/run; chown nobody /mnt/folder; cd /
exec setpriv --reuid nobody --regid nogroup --clear-groups env -i PATH=/usr/bin:/usr/sbin \\
    HOME=/mnt/run XDG_RUNTIME_DIR=/mnt/run LD_LIBRARY_PATH=/mnt/python/lib \\
    PYTHONPATH=/mnt/checkout/pool:/mnt/packages /mnt/python/bin/python3 -B "$@"
"""
ROOTLESS = """
import sys
from kernelpool import Limits, Pool
limits, waive = Limits(memory="256m", disk="32m"), ["memory", "swap", "cpu", "processes"]
options = {"image": "/mnt/image", "disk_folder": "/mnt/folder", "limits": limits, "waive": waive}
session = Pool(backend="oci", warm=0, preload=(), **options).lease()
session.run(sys.argv[1])
assert "32 MiB" in session.run("for n in range(9): write(shut(n), 20)").notice
assert session.run("os._exit(1)").workspace == "kept"
assert session.run("import os; os.path.getsize('shut/0') >> 20").value == "20"
print("ready", flush=True)
sys.stdin.read()
"""


def test_user_with_no_root_has_a_watched_workspace_that_goes_with_the_owner(tmp_path):
    need_program("newuidmap")
    image = provide_root(Host.detect(None), None).path
    places = (sys.base_prefix, sysconfig.get_path("purelib"), Path(__file__).parents[2], image)
    script = ["unshare", "--mount", "sh", "-c", AS_NOBODY, "sh", *places, tmp_path]
    command = [*script, "-c", ROOTLESS, WRITE]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"ready\n"
        (file,) = tmp_path.glob("*/files/shut/0")
        assert file.stat().st_uid > 300_000
        process.kill()
        eventually(lambda: not held_in(tmp_path))
