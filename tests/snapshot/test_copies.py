"""A copy of the snapshot is a kernel like any other, and shares no secret with its siblings."""

import pytest

from kernelpool import Limits, Pool
from kernelpool.spec import SNAPSHOT
from support.cells import evaluate
from support.copies import CHURN, DRAWS, THREADS_AND_FORKS


@pytest.fixture(scope="module")
def pool(pool_options):
    with Pool(**pool_options | {"preload": None, "snapshot": True, "warm": 0}) as pool:
        yield pool
        assert pool.stats().snapshot == "on"


def test_heavy_libraries_are_loaded_in_little_memory_of_its_own(session):
    code = """
import sys
status = dict(line.split(':') for line in open('/proc/self/status'))
{'seaborn', 'scipy.stats', 'sklearn.ensemble'} <= set(sys.modules), status['RssAnon'].split()[0]
"""
    loaded, kib = evaluate(session, code)
    assert loaded
    assert int(kib) < 25 * 1024


def test_copies_share_no_random_state_and_no_name(pool):
    code = f"""{DRAWS}
import gc, os, platform, socket, numpy, pandas, pyarrow.compute, scipy.stats
assert platform.node() == socket.gethostname() == os.environ['HOSTNAME']
draws += [numpy.random.random(), numpy.random.normal(), scipy.stats.norm.rvs(), platform.node()]
draws.append(pandas.Series(range(10**4)).sample(5).tolist())
kernel = get_ipython().kernel
draws += [kernel.ident, kernel.session.session, kernel.session.key, pyarrow.compute.random(1)[0]]
gc.unfreeze()
for each in gc.get_objects():
    if issubclass(type(each), random.Random): draws.append(each.random())
    if issubclass(type(each), numpy.random.BitGenerator): draws.append(each.random_raw())
list(map(str, draws))
"""
    with pool.lease() as first, pool.lease() as second:
        assert not {*evaluate(first, code)} & {*evaluate(second, code)}


def test_a_cell_cannot_change_the_snapshot(shared_session):
    for attempt in (f"open({SNAPSHOT!r}, 'r+b')", f"import os; os.chmod({SNAPSHOT!r}, 0o777)"):
        assert shared_session.run(attempt).error.name in ("OSError", "PermissionError")


def test_memory_of_an_allocator_that_counts_on_zeros_is_not_mapped_from_the_file(session):
    """Arrow's allocators are asked for memory in the template, by pandas."""
    code = """
import pyarrow
kept = [pyarrow.allocate_buffer(size) for size in (64, 4096, 100_000) for _ in range(50)]
mapped = [
    range(*(int(end, 16) for end in line.split()[0].split('-')))
    for line in open('/proc/self/maps') if 'kernelpool-snapshot' in line
]
bool(mapped), [buffer.address for buffer in kept if any(buffer.address in part for part in mapped)]
"""
    assert evaluate(session, code) == (True, [])


def test_allocation_churn_corrupts_nothing(session):
    code = f"""{CHURN}
import numpy, pandas, pyarrow
for size in (10**3, 10**5, 10**6) * 3:
    frame = pandas.DataFrame({{'n': numpy.arange(size), 'k': ['a', 'b'] * (size // 2)}})
    table = pyarrow.Table.from_pandas(frame).sort_by('k')
    assert table.to_pandas().groupby('k').n.sum().sum() == size * (size - 1) // 2
    del frame, table
    pyarrow.default_memory_pool().release_unused()
    churn(size)
    assert not numpy.zeros(size).any()
"""
    evaluate(session, code)


def test_memory_pressure_evicts_pages_and_loses_none(session):
    code = """
import ctypes, pandas
frame = pandas.DataFrame({'n': range(1000)})
before = frame.describe().to_csv()
ballast = b'x' * 380 * 2**20
for line in open('/proc/self/maps'):
    start, end = (int(each, 16) for each in line.split()[0].split('-'))
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), 21)  # PAGEOUT
frame.describe().to_csv() == before
"""
    assert evaluate(session, code)
    assert session.run("more = b'x' * 200 * 2**20").status == "oom"


def test_threads_forks_and_a_deep_stack_work(session):
    evaluate(session, CHURN + THREADS_AND_FORKS)


def test_native_thread_pools_work_and_can_be_found(make_pool):
    pool = make_pool(preload=["numpy"], snapshot=True, warm=0, limits=Limits("512m", cpus=2))
    code = """
import numpy, os, threadpoolctl
assert (numpy.ones((600, 600)) @ numpy.ones((600, 600)) == 600).all()
os.setuid(os.getuid())  # glibc has every thread repeat this, by a signal of its own
threads = min(2, len(os.sched_getaffinity(0)))
[(each['user_api'], each['num_threads'] == threads) for each in threadpoolctl.threadpool_info()]
"""
    with pool.lease() as session:
        assert evaluate(session, code) == [("blas", True)]


def test_plot_is_the_same_picture_as_without_a_snapshot_and_checkpoints_pass_both_ways(
    session, make_pool
):
    plot = "import matplotlib.pyplot as plt; plt.plot(frame.n); plt.title('a title');"
    evaluate(session, "import pandas; frame = pandas.DataFrame({'n': [3, 1, 2]})")
    with make_pool(snapshot=False, preload=None, warm=0).lease(
        restore=session.checkpoint()
    ) as plain:
        [image] = plain.run(plot).images
        assert session.run(plot).images == [image]
        evaluate(plain, "frame['n'] *= 2")
        saved = plain.checkpoint()
    with make_pool(snapshot=True, warm=0).lease(restore=saved) as copy:
        assert evaluate(copy, "frame.n.tolist()") == [6, 2, 4]


def test_process_looks_as_it_does_after_a_normal_start(make_pool):
    code = """
import os, signal, sys, threading
status = dict(line.strip().split(':', 1) for line in open('/proc/self/status'))
first = dict(line.strip().split(':', 1) for line in open('/proc/1/status'))
links = [os.readlink(p) for n in range(64) if os.path.lexists(p := f'/proc/self/fd/{n}')]
assert threading.main_thread().native_id == os.getpid()
(
    {name: value for name, value in os.environ.items() if name != 'HOSTNAME'},
    [(status[name], first[name]) for name in ('Name', 'SigBlk', 'SigIgn', 'SigCgt', 'Umask')],
    sorted(link.partition(':')[0] for link in links),
    sorted(f'{top}/{n}' for top, folders, files in os.walk('/tmp') for n in folders + files),
    open('/proc/self/personality').read(), sys.path, sys.argv, tuple(sys.flags), os.getcwd(),
)
"""
    seen = []
    for snapshot in (True, False):
        with make_pool(snapshot=snapshot, warm=0, env={"A_TOKEN": "1"}).lease() as session:
            seen.append(evaluate(session, code))
    assert seen[0] == seen[1]
