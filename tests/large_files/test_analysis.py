"""Data that is larger than the sandbox's memory, and more files than a tmpfs takes.

`make test-large-files` runs these with a 5 GB file and 100,000 files.
"""

import os
import tracemalloc

import pytest

from kernelpool import Limits, connect
from support.cells import evaluate
from support.server import TOKEN, Server

FULL = bool(os.environ.get("FULL_SIZE"))
BYTES, FILES = (5 * 10**9, 100_000) if FULL else (560 * 10**6, 22_000)
BLOCK, GROUPS = 10_000, 10
ROWS = "read_csv('big.csv', buffer_size=4_000_000)"
SORT = f"copy (select * from {ROWS} order by key) to 'sorted.parquet'"


@pytest.fixture(scope="module")
def server(disk_options):
    limits = Limits(memory="512m", disk=4 * BYTES)
    with Server(**disk_options | {"limits": limits, "timeout": 3000}) as server:
        yield server


@pytest.fixture(scope="module")
def remote(server):
    with connect(server.url, token=TOKEN) as remote:
        yield remote


@pytest.fixture(scope="module")
def data(remote, tmp_path_factory):
    """A session with big.csv, each group's total, and the memory that the upload took."""
    path = tmp_path_factory.mktemp("large") / "big.csv"
    rows = (f"{n % GROUPS},3,{n * 7919 % BLOCK},{os.urandom(58).hex()}\n" for n in range(BLOCK))
    block = "".join(rows).encode()
    with path.open("wb") as file:
        file.write(b"kind,amount,key,text\n")
        file.writelines([block] * (blocks := -(-BYTES // len(block))))
    session = remote.lease()
    tracemalloc.start()
    session.files.upload(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    path.unlink()
    return session, [3 * blocks * BLOCK // GROUPS] * GROUPS, peak


def test_upload_over_http_takes_little_memory_in_client_and_service(data):
    session, _, peak = data
    assert session.files.list("big.csv")[0].size > BYTES
    assert peak < 24 * 2**20


@pytest.mark.parametrize(
    "code",
    [
        "import duckdb; query = \"select sum(amount) from 'big.csv' group by kind\"\n"
        "[total for total, in duckdb.sql(query).fetchall()]",
        "import polars as pl\n"
        "pl.scan_csv('big.csv').group_by('kind').agg(pl.sum('amount')).collect()['amount'].to_list()",
        "import pandas as pd; chunks = pd.read_csv('big.csv', chunksize=50_000, usecols=[0, 1])\n"
        "sum(chunk.groupby('kind').amount.sum() for chunk in chunks).tolist()",
    ],
    ids=["duckdb", "polars", "pandas"],
)
def test_file_larger_than_memory_is_aggregated(data, code):
    session, totals, _ = data
    assert evaluate(session, code) == totals


def test_sort_larger_than_memory_spills_and_only_its_result_is_reported(data):
    session, totals, _ = data
    session.run("import os; os._exit(0)")  # the other libraries' memory
    result = session.run(f"import duckdb, os; duckdb.sql({SORT!r})")
    assert result.ok, result.to_text()
    assert [file.path for file in result.files] == ["sorted.parquet"]
    check = """
keys = duckdb.sql("select key from 'sorted.parquet'").to_arrow_reader()
ends = [key for batch in keys for key in (batch[0][0].as_py(), batch[0][-1].as_py())]
ends == sorted(ends), ends[-1], duckdb.sql("select sum(amount) from 'sorted.parquet'").fetchone()
"""
    assert evaluate(session, check) == (True, BLOCK - 1, (sum(totals),))
    session.files.remove("sorted.parquet")
    assert evaluate(session, "os.system('LC_ALL=C sort -u -t, -k3 big.csv > unique.csv')") == 0
    assert session.files.read("unique.csv").count(b"\n") == BLOCK + 1
    session.files.remove("unique.csv")


def test_duckdb_that_runs_out_of_its_own_memory_is_told_what_helps(data):
    connection = "import duckdb; duckdb.connect(config={'memory_limit': '40MB'})"
    result = data[0].run(f"{connection}.sql(\"from 'big.csv' order by key\").fetchone()")
    assert (result.error.name, result.state) == ("OutOfMemoryException", "kept")
    assert "buffer_size" in result.notice


def test_spill_files_are_not_listed_and_do_not_reach_the_next_sandbox(data):
    session = data[0]
    spill = """
import duckdb, glob, os, tempfile
held = tempfile.NamedTemporaryFile(); db = duckdb.connect(config={'memory_limit': '30MB'})
db.sql('create table t as select hash(range) from range(8000000)')
len(glob.glob('.*/*')) > 1
"""
    result = session.run(spill)
    assert (result.value, result.files) == ("True", [])
    assert [file.path for file in session.files.list() if file.path[0] == "."] == []
    assert session.run("os._exit(1)").workspace == "kept"
    result = session.run("import glob; glob.glob('.*/*')")
    assert (result.value, result.files) == ("[]", [])


def test_page_cache_of_a_large_write_is_not_taken_for_a_full_memory(data):
    code = """
import os; os.system('rm -rf .[a-z]*')
held = bytearray(b'x') * (360 * 2**20)
with open('written', 'wb') as file:
    for _ in range(700): file.write(memoryview(held)[: 2**20])
del held; os.remove('written')
"""
    data[0].run("import os; os._exit(0)")
    evaluate(data[0], code)
    evaluate(data[0], "import tempfile; tempfile.TemporaryFile().close()")


def test_many_files_are_reported_listed_and_taken_over(remote):
    session = remote.lease()
    result = session.run(f"for n in range({FILES}): open(f'{{n}}.txt', 'w').write(str(n))")
    assert len(result.files) == len(session.files.list()) == FILES
    assert session.run("import os; os._exit(1)").workspace == "kept"
    result = session.run("open('7.txt', 'a').write('!')")
    assert [file.path for file in result.files] == ["7.txt"]
    assert session.files.read("7.txt") == b"7!"
