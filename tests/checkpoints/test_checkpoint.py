import asyncio
import json
import os
import pickle
import stat
from pathlib import Path

import nbformat
import pytest
from checkpoints import version1, version1_arrays

from kernelpool import AsyncPool, Checkpoint

SAMPLE = Path(__file__).with_name("version1.checkpoint")


def ok(session, code):
    result = session.run(code)
    assert result.ok, result.to_text()
    return result


def assert_whole(session):
    first = session.run("None")
    assert (first.state, first.workspace, first.notice) == ("restored", "restored", None)
    assert {code: ok(session, code).value for code in version1.FACTS} == version1.FACTS


def test_saved_checkpoint_comes_back_whole_in_a_fresh_container(pool, session, tmp_path):
    for cell in version1.CELLS:
        ok(session, cell)
    session.checkpoint().save(tmp_path / "saved")

    assert stat.S_IMODE((tmp_path / "saved").stat().st_mode) == 0o600
    assert os.listdir(tmp_path) == ["saved"]
    with pool.lease(restore=Checkpoint.load(tmp_path / "saved")) as restored:
        assert restored.sandbox_id != session.sandbox_id
        assert_whole(restored)


def test_version_1_sample_from_another_image_comes_back_whole(pool):
    with pool.lease(restore=Checkpoint.load(SAMPLE)) as session:
        assert [cell.source for cell in session.notebook().cells] == version1.CELLS
        assert_whole(session)


def test_version_1_sample_with_shared_arrays_and_module_state_comes_back_whole(pool):
    path, facts = SAMPLE.with_name("version1_arrays.checkpoint"), version1_arrays.FACTS
    with pool.lease(restore=Checkpoint.load(path)) as session:
        assert session.run("None").notice is None
        assert {code: ok(session, code).value for code in facts} == facts


def test_write_to_a_restored_frame_shows_in_no_other_and_a_figure_shows(session):
    ok(
        session,
        """
import matplotlib.pyplot as plt, pandas as pd
days = pd.date_range("2020", periods=2, tz="Europe/Oslo")
frame = pd.DataFrame(dict(kind=pd.Categorical(["a", "b"]), day=days, n=[1, 2], s=["x", "y"]))
part, renamed, groups = frame[["kind"]], frame.rename(columns={"n": "m"}), frame.groupby("s")
figure, axes = plt.subplots()
""",
    )
    with session.fork() as fork:
        ok(fork, "frame.loc[0, 'kind'] = 'b'; frame.loc[0, 'day'] = days[1]")
        values = "frame.kind[0], part.kind[0], renamed.kind[0], str(renamed.day[0])"
        result = ok(fork, f"{values}, groups.obj is frame, axes.figure is figure")

        assert result.value == "('b', 'a', 'a', '2020-01-01 00:00:00+01:00', True, True)"
        assert not result.images
        assert len(ok(fork, "figure").images) == 1


DEFINITIONS = """
import abc, dataclasses, enum, functools, os, random, typing
from os import environ
from random import randint
class Base(abc.ABC):
    @functools.cached_property
    def lazy(self): return rate
@functools.singledispatch
def kind(value): return "any"
@kind.register
def _(value: int): return rate
@dataclasses.dataclass
class Job:
    seed: dataclasses.InitVar[int] = 0
    _: dataclasses.KW_ONLY
    size: int
@dataclasses.dataclass(slots=True)
class Slim:
    n: int
@dataclasses.dataclass
class Wide(Slim):
    m: int = 2
class Planet(enum.Enum):
    EARTH = (6, 7)
    def __init__(self, mass, radius): self.mass = mass
UserId = typing.NewType("UserId", int)
rate = 2
pair = same_pair = ([], [])
"""


def test_less_common_definitions_come_back_working(session):
    facts = {
        "rate = 3; Base().lazy, kind(1), kind('a')": "(3, 3, 'any')",
        "Job(1, size=2), Wide(1), dataclasses.asdict(Slim(1))": (
            "(Job(size=2), Wide(n=1, m=2), {'n': 1})"
        ),
        "Planet.EARTH.mass, UserId(5), pair is same_pair": "(6, 5, True)",
        "random.seed(1); randint(0, 10**6), environ is os.environ": "(140891, True)",
    }
    ok(session, DEFINITIONS)
    with session.fork() as fork:
        assert fork.run("None").notice is None
        assert {code: ok(fork, code).value for code in facts} == facts


def test_variable_that_setup_made_again_is_named_and_a_locked_file_costs_no_other(make_pool):
    setup = "import sqlite3; db = sqlite3.connect(':memory:'); config = {}"
    session = make_pool(warm=0, setup=setup).lease()
    ok(
        session,
        "import os; db.execute('create table t (n)'); config['mine'] = 1\n"
        "open('locked', 'w').write('a'); os.chmod('locked', 0); open('big', 'w').write('larger')",
    )
    result = ok(session.fork(), "db.execute('select 1').fetchone(), config, open('big').read()")

    assert result.value == "((1,), {'mine': 1}, 'larger')"
    assert (result.state, result.workspace) == ("restored", "lost")
    assert result.notice == (
        "These variables could not be restored: db (now as `setup` made it). "
        "These files could not be kept: locked."
    )


async def test_checkpoint_that_is_cancelled_again_and_again_harms_nothing(pool_options):
    async with AsyncPool(**pool_options | {"warm": 0}) as pool, pool.lease() as session:
        await session.run("import os, time; os.register_at_fork(before=lambda: time.sleep(0.3))")
        taking = asyncio.create_task(session.checkpoint())
        while not session._core._queue._background:
            await asyncio.sleep(0)
        while taking.cancel():  # as anyio's cancel scopes do
            await asyncio.sleep(0)
        result = await session.run("6 * 7")

        assert (result.value, result.state) == ("42", "kept")
        # Its fork is killed, and has thus ended or is about to.
        assert (await session.run("os.wait()[1]", timeout=20)).value == "9"


def test_fork_is_a_copy_that_goes_its_own_way(pool, session):
    ok(session, "rows = [1]; open('f', 'w').write('before')")
    fork = session.fork("the-fork")
    ok(fork, "rows.append(2); open('f', 'w').write('after')")

    assert pool.get("the-fork") is fork
    assert ok(session, "rows, open('f').read()").value == "([1], 'before')"
    assert ok(fork, "rows").value == "[1, 2]"
    with pytest.raises(ValueError, match="has a session already"):
        pool.lease("the-fork", restore=session.checkpoint())
    assert ok(fork, "rows").value == "[1, 2]"
    fork.close()


def test_what_cannot_come_back_is_named_and_costs_nothing_else(session):
    ok(
        session,
        """
import socket, sqlite3, sys, threading, time, types
shared = [1]
numbers, database, lock = (n for n in shared), sqlite3.connect(':memory:'), threading.Lock()
log = open('log.txt', 'w'); log.write('precious'); log.flush()
reading = open('log.txt')
class Odd:
    def __init__(self, way): self.way, self.shared = way, shared
    def __getstate__(self):
        shared.append('changed by saving')
        if self.way == 'hangs': time.sleep(1000)
        return self.way
    def __setstate__(self, way):
        if way == 'refuses': raise RuntimeError('will not load')
        self.way = way
hangs, refuses, fine = Odd('hangs'), Odd('refuses'), Odd('fine')
absent = sys.modules['absent'] = types.ModuleType('absent')
half = [shared, socket.socket()]
last = 42
""",
    )
    with session.fork() as fork:
        result = ok(fork, "shared[0], fine.way, type(fine) is Odd, last, open('log.txt').read()")
        names = {variable.name for variable in fork.variables()}

    lost = {"numbers", "database", "lock", "log", "reading", "hangs", "refuses", "absent", "half"}
    assert result.value == "(1, 'fine', True, 42, 'precious')"
    assert all(name in result.notice for name in lost), result.notice
    assert not names & lost
    assert ok(session, "shared, next(numbers), reading.read()").value == "([1], 1, 'precious')"


def test_state_that_kills_the_kernel_as_it_loads_leaves_the_files(session):
    ok(
        session,
        "import os\nclass Bomb:\n    def __reduce__(self): return os.abort, ()\n"
        "bomb = Bomb(); open('f', 'w').write('kept')",
    )
    with session.fork() as fork:
        result = ok(fork, "open('f').read()")

    assert (result.value, result.state, result.workspace) == ("'kept'", "lost", "restored")
    assert "could not be restored, because loading them crashed" in result.notice


def test_host_never_unpickles(pool, shared_session, tmp_path, monkeypatch):
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.setattr(pickle, name, None)
    marker = tmp_path / "touched"
    ok(
        shared_session,
        f"class Trap:\n    def __reduce__(self): return open, ({str(marker)!r}, 'w')\n"
        "trap = Trap()",
    )
    shared_session.checkpoint().save(tmp_path / "saved")
    with pool.lease(restore=Checkpoint.load(tmp_path / "saved")) as restored:
        assert "trap (" in restored.run("1").notice  # it ran, in there
    assert not marker.exists()


def flip(data, index):
    return data[:index] + bytes([data[index] ^ 1]) + data[index:][1:]


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda data: b"", "not a kernelpool checkpoint"),
        (lambda data: pickle.dumps({}), "not a kernelpool checkpoint"),
        (lambda data: data.replace(b"\n", b"\r\n"), "changed as if it were text"),
        (lambda data: data[:60], "cut short"),
        (lambda data: data[:-500], "cut short: 500 bytes"),
        (lambda data: data[:-1], "cut short"),
        (lambda data: data + b"\n", "corrupt"),
        (lambda data: flip(data, -500), "corrupt"),
        (lambda data: flip(data, 24), "corrupt"),
        (lambda data: data.replace(b'"helper.py"', b'"../lper.py"', 1), "header is malformed"),
        (lambda data: data.replace(b"checkpoint 1", b"checkpoint 2", 1), "format 2.*Upgrade"),
    ],
)
def test_damaged_or_newer_file_gets_a_clear_error_and_stays(tmp_path, damage, complaint):
    path, data = tmp_path / "damaged", damage(SAMPLE.read_bytes())
    path.write_bytes(data)

    with pytest.raises(ValueError, match=complaint):
        Checkpoint.load(path)

    assert path.read_bytes() == data


@pytest.mark.parametrize("field", ["image", "variables", "files", "history", "notice", "born"])
@pytest.mark.parametrize("value", [[[]], {"a": 1}, 2**1024, float("nan"), [[1, 2, 3, 4]]])
def test_a_header_field_of_the_wrong_kind_is_malformed(tmp_path, field, value):
    first, header, rest = SAMPLE.read_bytes().split(b"\n", 2)
    header = json.dumps(json.loads(header) | {field: value}).encode()
    (tmp_path / "odd").write_bytes(b"\n".join([first, header, rest]))

    with pytest.raises(ValueError, match="header is malformed"):
        Checkpoint.load(tmp_path / "odd")


def test_failed_save_leaves_the_earlier_file(tmp_path, monkeypatch):
    def full_disk(fd):
        raise OSError(28, "No space left on device")

    (tmp_path / "saved").write_text("earlier")
    monkeypatch.setattr(os, "fsync", full_disk)

    with pytest.raises(OSError, match="No space"):
        Checkpoint.load(SAMPLE).save(tmp_path / "saved")

    assert [(p.name, p.read_text()) for p in tmp_path.iterdir()] == [("saved", "earlier")]


def test_notebook_is_valid_and_has_the_failures(session):
    session.run("print('a'); 1 + 1")
    session.run("1 / 0")
    session.run("print('going', flush=True)\nwhile True: pass", timeout=1)
    session.run("from IPython.display import HTML; HTML('<b>hi</b>')")
    notebook = nbformat.reads(nbformat.writes(session.notebook()), as_version=4)

    nbformat.validate(notebook)
    value, error, timeout, html = notebook.cells
    assert [cell.execution_count for cell in notebook.cells] == [1, 2, 3, 4]
    assert (value.outputs[0].text, value.outputs[1].data["text/plain"]) == ("a\n", "2")
    assert error.outputs[0].ename == "ZeroDivisionError"
    assert timeout.outputs[-1].ename == "Timeout"
    assert "1 s limit" in timeout.outputs[-1].evalue
    assert html.outputs[0].data["text/html"] == "<b>hi</b>"


def test_notebook_keeps_only_the_latest_cells(shared_session):
    for number in range(12):
        ok(shared_session, f"print('x' * 900_000)  # {number}")
    notebook = shared_session.notebook()

    nbformat.validate(notebook)
    assert "left out" in notebook.cells[0].source
    assert notebook.cells[-1].source.endswith("# 11")
    assert len(nbformat.writes(notebook)) < 9_000_000
