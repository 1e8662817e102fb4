"""On cgroup v2, running out of memory is told truly, and nothing else is taken for it."""

import itertools
import os
import subprocess
import time
from pathlib import Path

from kernelpool import Limits

AT_THE_LIMIT = "went over the 256 MiB limit"


def assert_oom(result, words=AT_THE_LIMIT):
    assert (result.status, result.exit_code, result.state) == ("oom", 137, "lost"), result
    assert words in result.notice


def test_limits_outlast_a_reload_of_systemd(session):
    scope = Path("/sys/fs/cgroup/system.slice", f"docker-{session.sandbox_id}.scope")
    files = ("memory.max", "memory.swap.max", "pids.max", "cpu.max")
    # systemd now writes each limit anew from what it was told, as it does at any package upgrade.
    subprocess.run(["systemctl", "daemon-reload"], check=True)
    limits = [(scope / name).read_text().strip() for name in files]
    assert limits == [str(2**28), "0", "128", "100000 100000"]


def test_sudden_allocation_is_an_oom_and_the_session_goes_on_with_its_files(session):
    result = session.run("open('a', 'w').write('kept'); print('before'); x = b'x' * 2**29")
    assert_oom(result)
    assert (result.stdout, result.workspace) == ("before\n", "kept")
    assert session.run("open('a').read()").value == "'kept'"


def test_process_that_the_kernel_itself_kills_is_an_oom(pool):
    # Page tables are not in the sum that the supervisor watches, so here Linux acts first.
    code = """
import mmap
sparse = mmap.mmap(-1, 2**38, mmap.MAP_PRIVATE, mmap.PROT_READ)
sparse.madvise(mmap.MADV_NOHUGEPAGE)
sparse[::2**21]
"""
    kills = oom_kills()
    assert_oom(pool.run(code))
    assert oom_kills() > kills


def oom_kills():
    return int(Path("/proc/vmstat").read_text().partition("oom_kill ")[2].split()[0])


def test_worker_that_is_killed_does_not_hang_the_cell(pool):
    code = """
import multiprocessing
def hog(_):
    return len(b'x' * 2**29)
multiprocessing.get_context('fork').Pool(1).map(hog, [0])
"""
    assert_oom(pool.run(code))


def test_full_tmpfs_is_an_error_and_counts_towards_an_oom(session):
    fill = "with open({!r}, 'wb', 0) as file:\n    while True: file.write(bytes(2**20))"
    for path in ("/workspace/big", "/tmp/big", "/dev/shm/big"):
        result = session.run(fill.format(path))
        assert (result.status, result.state) == ("error", "kept"), result
        assert "No space left" in result.error.value
    session.files.remove("big")
    assert_oom(session.run("x = b'x' * 200 * 2**20"))


def test_memory_file_with_no_owner_to_kill_is_an_oom(pool):
    code = """
import os
file = os.memfd_create('hoard')
while True: os.write(file, bytes(2**20))
"""
    assert_oom(pool.run(code))


def test_sigkill_is_no_oom_even_after_the_page_cache_filled_the_limit(session):
    drop_page_cache()
    read = """
import pathlib, sysconfig
files = pathlib.Path(sysconfig.get_path('platlib')).rglob('*.so*')
for path in files:
    with path.open('rb') as file:
        while file.read(2**20): pass
dict(line.split() for line in open('/sys/fs/cgroup/memory.events'))['max'] != '0'
"""
    assert session.run(read).value == "True"
    result = session.run("import os; os.kill(os.getpid(), 9)")
    assert (result.status, result.exit_code) == ("crashed", 137)
    assert "SIGKILL" in result.notice


def drop_page_cache():
    os.sync()
    Path("/proc/sys/vm/drop_caches").write_text("1")


def test_slow_leak_with_a_cold_page_cache_is_an_oom_and_no_timeout(session):
    # So the libraries' pages are charged to this sandbox, which can evict and reread them forever.
    drop_page_cache()
    assert session.run("import numpy, pandas; frame = pandas.DataFrame({'a': range(99)})").ok
    leak = """
held = []
while True:
    held.append(numpy.ones(2**16))
    frame.groupby(frame.a % 3).sum()
    print(end='.', flush=True)
"""
    steps = []
    result = session.run(leak, on_output=lambda _: steps.append(time.monotonic()))
    stall = max(b - a for a, b in itertools.pairwise([*steps, time.monotonic()]))
    print(f"The leak ended after {result.seconds:.1f} s. Its longest stall was {stall:.1f} s.")
    assert_oom(result)


def test_host_that_runs_out_is_not_blamed_on_the_limit(make_pool):
    pool = make_pool(limits=Limits(memory="8g"))  # the machine has 2 GiB
    result = pool.run("held = []\nwhile True: held.append(b'x' * 2**26)")
    assert_oom(result, "the host machine ran out")
