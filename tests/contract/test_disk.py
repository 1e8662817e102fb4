"""A workspace on disk. As root it has a hard cap on Docker and runc, and is watched elsewhere."""

import errno

import pytest

from kernelpool import Limits
from support.cells import evaluate

MIB = 2**20
CAP = 192 * MIB

WRITE = """
def write(name, mib):
    with open(name, "wb", buffering=0) as file:
        for _ in range(mib):
            file.write(b"x" * 2**20)
"""
# It would fail, or undo a cell's work, if it ran among the files of an earlier sandbox.
SETUP = f"import os; os.mkdir('out'); open('seed', 'w').write('first')\n{WRITE}"


@pytest.fixture(scope="module")
def pool(target, pool_options):
    options = {"limits": Limits(memory="128m", disk=CAP), "setup": SETUP, "warm": 0}
    with target.open_pool(pool_options | options) as pool:
        yield pool


def names(session):
    return [file.path for file in session.files.list()]


def test_files_larger_than_memory_survive_an_oom_and_end_with_a_reset(pool):
    with pool.lease() as session:
        assert session.run("write('large', 150); open('seed', 'w').write('second')").ok
        inode = evaluate(session, "os.stat('large').st_ino")
        session.run("os.symlink('large', 'link'); os.chmod('out', 0); os.chmod('.', 0)")

        result = session.run("b'x' * 2**29")
        assert (result.status, result.workspace) == ("oom", "kept")
        result = session.run("os.stat('link')[1], os.stat('link').st_size, open('seed').read()")
        assert result.value == repr((inode, 150 * MIB, "second"))
        assert (result.files, result.notice) == ([], None)

        session.reset()
        assert names(session) == ["seed"]


def test_cell_that_goes_over_is_told_and_the_earlier_files_stay(pool):
    with pool.lease() as session:
        session.files.write("earlier", "kept")
        result = session.run("x = 1; write('a', 150); write('b', 150); write('c', 150)")
        assert result.error.name == "OSError" and "limits.disk" in result.notice
        with pytest.raises(OSError, match=r"limits\.disk") as refused:
            session.files.write("more", bytes(8 * MIB))
        assert refused.value.errno == errno.ENOSPC
        assert evaluate(session, "x") == 1

        session.files.remove("a")
        assert session.run("[os.remove(n) for n in 'bc' if os.path.exists(n)]").ok
        result = session.run("write('d', 10)")
        assert result.ok and result.notice is None
        assert session.files.read("earlier") == b"kept"
