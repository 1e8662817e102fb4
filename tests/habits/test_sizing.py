"""Libraries size themselves to the sandbox, and its memory is accounted for truly."""

import os
import subprocess
import sys

import pytest

from kernelpool import Limits
from support.cells import evaluate

COUNTS = """
import concurrent.futures, duckdb, joblib, multiprocessing, os, polars, subprocess
child = "python -c 'import multiprocessing; print(multiprocessing.cpu_count())'"
with multiprocessing.Pool():
    workers = len(multiprocessing.active_children())
{
    workers, os.cpu_count(), concurrent.futures.ProcessPoolExecutor()._max_workers,
    joblib.effective_n_jobs(-1), polars.thread_pool_size(),
    duckdb.sql("select current_setting('threads')").fetchone()[0],
    int(subprocess.getoutput(child)), int(subprocess.getoutput("nproc")),
}
"""

GUARDED = """
import dataclasses, multiprocessing, sqlite3

database = sqlite3.connect(":memory:")  # which cannot be pickled

@dataclasses.dataclass
class Answer:
    value: int

def triple(n):
    return Answer(database.execute("select 3 * ?", [n]).fetchone()[0])

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.map(triple, [1, 5]))
"""

# Scattered reads of `pages`, with the heap filled to 78% of 256 MiB.
FAULTS = """
import mmap, os, random, resource, time
def held():
    stat = next(filter(os.path.exists, ("/sys/fs/cgroup/" + name for name in
                                        ("memory/memory.stat", "memory.stat"))))
    counts = dict(map(str.split, open(stat)))
    return int(counts.get("anon") or counts["rss"])
ballast = b"x" * (200 * 2**20 - held())
file = open("/data/pages", "rb")
pages = mmap.mmap(file.fileno(), 0, {})
pages.madvise(mmap.MADV_RANDOM)
end = time.monotonic() + {}
while time.monotonic() < end:
    pages[random.randrange(len(pages))]
resource.getrusage(resource.RUSAGE_SELF).ru_majflt
"""


def test_every_default_pool_follows_cpus(shared_session):
    assert evaluate(shared_session, COUNTS) == {1}


def test_free_shows_the_sandboxs_memory(shared_session):
    assert shared_session.run("!free -m").stdout.splitlines()[1].split()[1] == "512"


def test_joblib_shares_a_large_array_and_says_when_it_cannot(session):
    code = """
import joblib, numpy
grid = None
grid = numpy.arange({} * 2**17, dtype=float)
joblib.Parallel(2)(joblib.delayed(len)(grid) for _ in "ab")
"""
    assert evaluate(session, code.format(80)) == [80 * 2**17] * 2
    assert "do not fit in 128 MiB" in session.run(code.format(130)).notice


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_new_interpreters_run_what_cells_define(shared_session, method):
    evaluate(shared_session, "import math; scale = 10\ndef area(r): return math.ceil(r) * scale")
    code = f"""
import concurrent.futures, multiprocessing
with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context({method!r})) as pool:
    areas = list(pool.map(area, [0.5, 2]))
areas
"""
    assert evaluate(shared_session, code) == [10, 20]


def test_run_of_a_guarded_script_that_spawns_prints_its_result(tmp_path):
    (script := tmp_path / "job.py").write_text(GUARDED)
    command = [sys.executable, "-m", "kernelpool", "run", "--timeout=60", script]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "[Answer(value=3), Answer(value=15)]\n")


def test_oom_notice_names_files_only_when_they_held_much(session):
    grow = "heap = []\nwhile True: heap.append(b'x' * 2**22)"
    assert "Files" not in session.run(grow).notice
    result = session.run("open('big', 'wb').write(bytes(100 * 2**20))\n" + grow)
    assert result.status == "oom"
    assert "they held 100 MiB" in result.notice


def test_faults_beside_work_on_data_go_on_and_on_code_alone_are_called_thrashing(
    make_pool, tmp_path
):
    # A file with holes reads as fast as memory, and each page that it lacks is still a major fault.
    with open(tmp_path / "pages", "wb") as file:
        os.truncate(file.fileno(), 2**32)
    tmp_path.chmod(0o755)
    pool = make_pool(limits=Limits("256m"), mounts={tmp_path: "/data"}, warm=0)
    with pool.lease() as session:
        assert evaluate(session, FAULTS.format("prot=mmap.PROT_READ", 4)) > 2000
        as_code = "mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_EXEC"
        writing = FAULTS.format(as_code, 4).replace(
            "    pages[", "    out.write(b'x' * 2**16); pages["
        )
        assert (
            evaluate(session, "del ballast, pages; out = open(os.devnull, 'wb')" + writing) > 2000
        )
        result = session.run("del ballast, pages\n" + FAULTS.format(as_code, 50))
    assert result.status == "oom"
    assert "thrashing" in result.notice
    assert "went over" not in result.notice
