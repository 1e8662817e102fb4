"""Other system calls and other wheels, under the same seccomp profile."""

import pytest

from kernelpool import BackendError, Limits, Pool
from kernelpool.verify import verify
from support.cells import evaluate
from support.copies import IS_COPY, THREADS_AND_FORKS


@pytest.fixture(scope="module")
def pool(pool_options):
    with Pool(**pool_options | {"limits": Limits(memory="512m", disk="32m")}) as pool:
        yield pool


def test_kernel_starts_with_no_snapshot_and_says_why(make_pool, pool, shared_session):
    assert evaluate(shared_session, "import os; os.uname().machine") == "aarch64"
    assert "Seccomp:\t2" in evaluate(shared_session, "open('/proc/self/status').read()")
    assert not evaluate(shared_session, IS_COPY)
    assert "not x86_64" in pool.stats().snapshot
    with pytest.raises(BackendError, match="not x86_64"):
        make_pool(snapshot=True)


def test_workspace_on_disk_refuses_to_preallocate(shared_session):
    # The guest's own filter, which knows this call by its number.
    code = """
import ctypes
file, libc = open('a', 'w'), ctypes.CDLL(None, use_errno=True)
libc.fallocate(file.fileno(), 1, ctypes.c_long(0), ctypes.c_long(2**20)), ctypes.get_errno()
"""
    assert evaluate(shared_session, code) == (-1, 95)


def test_threads_forks_and_a_deep_stack_work(shared_session):
    evaluate(shared_session, "churn = abs" + THREADS_AND_FORKS)


def test_native_libraries_and_file_operations_work(shared_session):
    code = """
import numpy, os, pandas, shutil, sqlite3
pandas.DataFrame(numpy.linalg.inv(numpy.eye(20) / 2)).to_parquet('a.parquet')
os.mkdir('d'); shutil.copy2('a.parquet', 'd/b'); os.rename('d/b', 'd/c'); os.symlink('d/c', 'e')
sqlite3.connect('a.db').execute('pragma journal_mode=wal')
int(pandas.read_parquet('e').sum().sum())
"""
    assert evaluate(shared_session, code) == 40


def test_every_restriction_holds(pool_options):
    report = verify(pool_options | {"limits": Limits(memory="256m", cpus=0.5, pids=32)})
    assert report.ok, report
