"""States that take most of a sandbox's memory."""

import pytest

from kernelpool import Limits, Pool
from kernelpool.session.recovery import variables
from kernelpool.session.temp_blob import Blob
from support.waiting import eventually

LEAK = "leak = []\nwhile True: leak.append(b'x' * 10_000_000)"
LIMIT = 512 * 2**20
IMPORTS = "import numpy as np, pandas as pd, polars as pl, pyarrow as pa"
HELD = "int(open('/proc/self/status').read().split('RssAnon:')[1].split()[0]) * 1024"


@pytest.fixture(scope="module")
def pool(pool_options):
    limits = Limits(memory=LIMIT, cpus=2)  # so that the libraries have threads, which a fork lacks
    with Pool(**pool_options | {"limits": limits, "warm": 0}) as pool:
        yield pool


def ok(session, code):
    result = session.run(code)
    assert result.ok, result.to_text()
    return result


def fill_to(session, share):
    ok(session, f"ballast = np.ones(int({share * LIMIT} - {HELD}), 'u1')")


def assert_fork_agrees(session, facts):
    with session.fork() as fork:
        assert fork.run("None").notice is None
        assert ok(fork, facts).value == ok(session, facts).value


def test_arrays_and_frames_are_saved_and_restored_with_85_percent_in_use(session):
    ok(
        session,
        f"""{IMPORTS}
def texts():
    return pa.chunked_array([[f"{{k}} {{n:0400}}" for n in range(5000)] for k in range(30)])
frame = pd.DataFrame({{"text": pd.arrays.ArrowExtensionArray(texts()), "n": np.arange(150_000)}})
frame["text"] = frame.text.astype("string[pyarrow]")
part, head, table = frame[["text"]], frame.head(), pa.Table.from_pandas(frame)
days = np.arange(6_000_000).view("M8[s]")
odd, windows = days[::-2], np.lib.stride_tricks.sliding_window_view(days, 100)
dated = pd.DataFrame({{"day": days}}, copy=False)
renamed = dated.rename(columns=str.upper)
polar = pl.select(n=pl.int_range(6_000_000))
first = polar.head(5_900_000)
kinds = polar.head(70_000).with_columns(
    text=pl.format("number {{}} of many", "n"), list=pl.concat_list("n", "n"),
    category=(pl.col("n") % 3).cast(str).cast(pl.Categorical),
    enum=pl.lit("a", pl.Enum(["b", "a"])), wide=pl.col("n").cast(pl.Int128),
)
few, lazy = kinds.tail(3), kinds.head(2).lazy()
""",
    )
    fill_to(session, 0.83)  # and the supervisor's 2%

    assert_fork_agrees(
        session,
        "frame.text.iloc[-1], part.dtypes, len(head), table['text'][7], odd[:2], windows[5, -1], "
        "windows.flags.writeable, renamed.DAY.max(), first['n'].sum(), kinds.schema, "
        "kinds.row(-1), few.rows(), lazy.collect().rows(), len(ballast)",
    )


def test_object_columns_are_saved_and_restored_with_85_percent_in_use(session):
    ok(
        session,
        """
import datetime, numpy as np, pandas as pd
words = np.fromiter((f"é {n:0200}" for n in range(500_000)), object)
words[:8] = None, np.nan, pd.NA, 2**70, True, datetime.date(2020, 1, 2), b"a", "\\ud800"
frame = pd.DataFrame({"word": words}, dtype=object)
del words
shuffled, part = frame.sample(frac=0.5, random_state=0), frame[["word"]]
mixed = np.array([None] * 40_000 + [inner := {}])
""",
    )
    fill_to(session, 0.83)

    assert_fork_agrees(
        session,
        "ascii([*frame.word[:9], *part.word[-2:], *shuffled.word[:3]]), mixed[-1] is inner, "
        "shuffled.word.iloc[0] is frame.word[shuffled.index[0]], len(ballast)",
    )


def test_write_to_a_large_restored_array_shows_where_it_did_before(session):
    ok(
        session,
        """
import numpy as np, pandas as pd
n = np.arange(300_000)
frame = pd.DataFrame(dict(
    n=n, day=pd.to_datetime(n, utc=True), kind=pd.Categorical(n % 2), gaps=pd.array(n),
    thing=pd.Series(n, dtype=object), text=n.astype(str),
))
view, renamed, column, indexed = n[1:], frame.add_prefix("_"), frame.n, frame.set_index("n")
cube = np.ones((50, 50, 50)).transpose(1, 0, 2) * np.arange(50)
""",
    )

    assert_fork_agrees(
        session,
        "n[1] = -1; column.iloc[2] = -1\n"
        "for place in range(6): frame.iloc[0, place] = frame.iloc[1, place]\n"
        "view[0], frame[:3].values, renamed[:3].values, column[0], "
        "indexed.index[:3], cube[1, 2, 3]",
    )


def test_variable_that_cannot_be_saved_costs_only_itself(make_pool):
    session = make_pool(warm=0, checkpoints=True).lease()
    ok(
        session,
        """
import ctypes, os
class Odd:
    def __init__(self, act, times=0): self.act, self.times = act, times
    def __reduce__(self):
        self.times -= 1
        return self.act() if self.times < 0 else (int, ())
shared, before = [1], bytes(2_000_000)
crashes = Odd(lambda: ctypes.string_at(0))
exits = Odd(lambda: os._exit(0))
deadlocks = Odd(lambda: ctypes.PyDLL(None).sleep(1000))
greedy = Odd(lambda: b"x" * 2**30)
late = [shared, Odd(os.abort, times=1)]  # after a part of the stream has left
rows = same_rows = [{"n": n, "text": str(n)} for n in range(900_000)]
small, holder = 2, [shared]
""",
    )
    eventually(lambda: not session._core.slot.recovery.behind, 120)
    death = session.run("print(len(rows), flush=True); os.abort()")

    assert (death.stdout, death.state) == ("900000\n", "restored")
    assert (
        f"These variables could not be restored: crashes ({variables.CRASHED}), "
        f"exits ({variables.CRASHED}), deadlocks ({variables.STALLED}), "
        f"greedy ({variables.NO_MEMORY}), late ({variables.CRASHED}), "
        f"rows ({variables.NO_MEMORY}), same_rows ({variables.NO_MEMORY})."
    ) in death.notice
    assert ok(session, "small, holder[0] is shared, len(before)").value == "(2, True, 2000000)"


@pytest.fixture
def with_array_on_its_way(make_pool, monkeypatch):
    """A session whose host takes no more of the last checkpoint until the kernel has died."""
    session = make_pool(warm=0, checkpoints=True, timeout=1).lease()  # the pause is a quarter of it
    slot, append = session._core.slot, Blob.append
    assert session.run("import numpy, os; x = 'old'", timeout=60).ok
    eventually(lambda: not slot.recovery.behind)
    kernel = slot.kernel

    def append_late(blob, data):
        eventually(lambda: not kernel.alive)
        append(blob, data)

    monkeypatch.setattr(Blob, "append", append_late)
    assert session.run("x = 'new'; data = numpy.ones(260_000_000, 'u1')", timeout=60).ok
    return session


def test_array_survives_an_oom_in_the_next_cell_although_the_host_is_slow(with_array_on_its_way):
    result = with_array_on_its_way.run(LEAK, timeout=60)

    assert (result.status, result.state) == ("oom", "restored")
    assert with_array_on_its_way.run("x, int(data.sum())", timeout=60).value == "('new', 260000000)"


def test_checkpoint_gives_way_to_a_cell_and_the_notice_says_how_far_back(with_array_on_its_way):
    # The checkpoint's copy of the array and the cell's do not fit together.
    result = with_array_on_its_way.run("data += 1; os.abort()", timeout=60)

    assert (result.status, result.state) == ("crashed", "restored")
    assert "1 finished cell ago; later changes were not saved, because memory" in result.notice
    assert with_array_on_its_way.run("x", timeout=60).value == "'old'"


def test_unchanged_frames_give_the_same_parts(make_pool):
    session = make_pool(warm=0, checkpoints=True).lease()
    recovery = session._core.slot.recovery

    def parts(code):
        ok(session, code)
        eventually(lambda: not recovery.behind)
        return {b"".join(part.chunks()) for part in recovery.variables.parts}

    first = parts(
        "import numpy as np, pandas as pd; early = 1; n = np.arange(200_000)\n"
        "frame = pd.DataFrame(dict(n=n, x=n / 2, text=n.astype(str), day=n.astype('M8[s]')))\n"
        "frame['thing'] = frame.text.astype(object); words = [str(i) for i in n]"
    )
    second = parts("del early; total = frame.describe(); repr(frame); numbers = (i for i in n)")

    assert sum(map(len, first)) > 9_000_000
    assert sum(map(len, second - first)) < 200_000
    assert recovery.variables.unsaved == (("numbers", "cannot pickle 'generator' object"),)
