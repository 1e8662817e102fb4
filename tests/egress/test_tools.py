"""What a cell can do with a host tool, and what crosses."""

import asyncio
import contextvars
import functools
import os
import sqlite3
import time

import pytest

from kernelpool import AsyncPool
from kernelpool.kernel_image.guest.tunnels import TOOLS_SOCKET
from kernelpool.limits import MAX_TOOL_REQUEST, MAX_TOOL_RESULT, TUNNELS_PER_SECOND
from support.cells import evaluate, value_of

USER = contextvars.ContextVar("user")

DIAL = f"""
import socket
def dial(data):
    connection = socket.socket(socket.AF_UNIX)
    connection.connect({TOOLS_SOCKET!r})
    connection.sendall(data)
    return connection
"""


def query(sql: str, limit: int = 10, *, order="id") -> list[dict]:
    """Run a query.

    It only reads.
    """
    return [{"sql": sql, "limit": limit, "order": order}]


def echo(value):
    return value


async def whoami():
    await asyncio.sleep(0)
    return os.getpid(), USER.get()


@pytest.fixture
def given(pool):
    """The module's one session, with other tools."""
    return lambda **tools: pool.lease("tools", tools=tools)


@pytest.fixture(scope="module", autouse=True)
def close_the_session(pool):
    yield
    pool.lease("tools").close()


def test_tool_has_its_signature_and_docstring(given):
    session = given(query=query)
    signature = "(sql: str, limit: int = 10, *, order='id') -> list[dict]"
    code = "import inspect; str(inspect.signature(tools.query)), tools.query.__doc__"
    assert evaluate(session, code) == (signature, "Run a query.\n\nIt only reads.")
    for code in ("tools", "help(tools.query)"):
        text = session.run(code).to_text()
        assert f"query{signature}" in text and "It only reads." in text
    assert evaluate(session, "tools.query('x', order='y')") == [query("x", order="y")[0]]


def test_mistakes_in_a_call_are_named(given):
    session = given(query=query)
    assert "tools.query() missing a required argument" in session.run("tools.query()").error.value
    assert "There are: query." in session.run("tools.qeury()").error.value


KINDS = {
    "plain": lambda: (os.getpid(), USER.get()),
    "waits": whoami,
    "wrapped": lambda: whoami(),
    "partial": functools.partial(whoami),
}
CALL_EACH = "[tool() for tool in vars(tools).values()]"


def test_sync_and_async_tools_run_on_the_host_in_the_leasers_context(given):
    USER.set("ann")
    assert evaluate(given(**KINDS), CALL_EACH) == [[os.getpid(), "ann"]] * 4


async def test_async_pool_runs_them_too_and_async_ones_on_the_callers_loop(pool_options):
    USER.set("ben")
    loop = asyncio.get_running_loop()

    async def on_loop():
        return asyncio.get_running_loop() is loop

    tools = KINDS | {"on_loop": on_loop}
    async with AsyncPool(**pool_options) as pool, pool.lease(tools=tools) as session:
        assert value_of(await session.run(CALL_EACH)) == [*[[os.getpid(), "ben"]] * 4, True]


def test_secrets_in_defaults_and_partials_stay_on_the_host(given):
    def fetch(account, path, user=None, api_key="s3cret", client=b"s3cret", **more):
        return account, path, user

    inner = functools.update_wrapper(functools.partial(fetch, "s3cret-account", user="ann"), fetch)
    session = given(fetch=functools.partial(inner, tenant="s3cret"))
    assert session.run("tools").value.startswith("tools.fetch(path, *, api_key=..., client=..., **")
    assert evaluate(session, "tools.fetch('/')[1:]") == ["/", "ann"]
    for arguments in ("'/', user='bob'", "'/', 'bob'", "'/', tenant='x'", "'/', account='x'"):
        assert session.run(f"tools.fetch({arguments})").error.name == "TypeError"


def test_json_crosses_both_ways(given):
    value = {"text": "é\n\0😀", "numbers": [2**70, -0.5], "flags": [True, None]}
    session = given(echo=echo)
    assert evaluate(session, f"tools.echo({value!r})") == value
    assert evaluate(session, "import numpy; tools.echo((numpy.int64(1), numpy.ones(1)))") == [
        1,
        [1],
    ]


@pytest.mark.parametrize("argument", ["b'x'", "{1}", "open", "float('nan')", "[-1e999]"])
def test_argument_that_is_not_json_never_reaches_the_tool(given, argument):
    calls = []
    result = given(note=calls.append).run(f"tools.note({argument})")
    assert "Only JSON can go to a tool" in result.error.value
    assert calls == []


def test_result_that_is_not_json_is_an_error_that_shows_none_of_it(given):
    result = given(leak=lambda: {b"s3cret"}).run("tools.leak()")
    assert "tools.leak returned something that is not JSON" in result.error.value
    assert "s3cret" not in str(result.to_dict())


def test_arguments_and_results_have_size_limits(given):
    session = given(size=len, make=lambda n: "x" * n)
    fits = MAX_TOOL_REQUEST - 100
    assert evaluate(session, f"tools.size('x' * {fits})") == fits
    assert "a call may have 1 MiB" in session.run(f"tools.size('x' * {8 * fits})").error.value
    fits = MAX_TOOL_RESULT - 100
    assert evaluate(session, f"len(tools.make({fits}))") == fits
    assert "a result may have 16 MiB" in session.run(f"tools.make({fits + 200})").error.value


@pytest.mark.parametrize(("calls", "size"), [(2 * TUNNELS_PER_SECOND + 1, 0), (9, 1_000_000)])
def test_calls_and_their_bytes_are_held_to_a_rate(given, calls, size):
    session, started = given(size=len), time.monotonic()
    evaluate(session, f"for _ in range({calls}): tools.size('x' * {size})")
    assert time.monotonic() - started > 1  # a second's worth at once, and another at the rate


class Unspeakable(LookupError):
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("error", "caught_as", "message"),
    [
        (ValueError("no such row"), "ValueError", "no such row"),
        (KeyError("id"), "KeyError", "'id'"),
        (sqlite3.OperationalError("locked"), "Exception", "locked"),
        (UnicodeDecodeError("ascii", b"\xff", 0, 1, "bad"), "ValueError", "position 0: bad"),
        (SystemExit("bye"), "Exception", "bye"),
        (asyncio.CancelledError("off"), "Exception", "off"),
        (Unspeakable(), "LookupError", "could not be read)"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_exception_has_its_type_and_message_only(given, error, caught_as, message, is_async):
    def host_function():
        raise error from OSError("s3cret")

    async def host_coroutine():
        host_function()

    session = given(fail=host_coroutine if is_async else host_function)
    result = session.run("tools.fail()")
    assert result.error.name == type(error).__name__ and result.error.value.endswith(message)
    for private in ("host_function", "test_tools", "s3cret"):
        assert private not in str(result.to_dict())
    assert session.run(f"try: tools.fail()\nexcept {caught_as}: pass").ok


def test_failure_of_a_tool_is_not_blamed_on_the_sandbox(given):
    result = given(load=lambda: __import__("absent_on_the_host")).run("tools.load()")
    assert result.error.name == "ModuleNotFoundError" and result.notice is None


def test_threads_and_worker_processes_get_their_own_answers(given):
    code = """
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
with ProcessPoolExecutor(3, get_context('fork')) as workers:
    forked = list(workers.map(tools.echo, range(30)))
    failure = workers.submit(tools.sql, 'nonsense').exception()
with ThreadPoolExecutor(50) as workers:
    threaded = list(workers.map(tools.echo, range(100)))
forked, threaded, type(failure).__name__
"""

    def sql(text):
        raise sqlite3.OperationalError(text)

    expected = (list(range(30)), list(range(100)), "OperationalError")
    assert evaluate(given(echo=echo, sql=sql), code) == expected


def test_tools_outlast_reset_magic_and_can_be_imported(given):
    session = given(echo=echo)
    session.files.write("library.py", "def twice(n): return 2 * tools.echo(n)")
    evaluate(session, "tools = 'shadowed'\n%reset -f")
    assert evaluate(session, "import library; tools.echo(1), library.twice(2)") == (1, 4)
    assert evaluate(session, "from tools import echo; echo(3)") == 3


def sized(body):
    return len(body).to_bytes(8, "big") + body


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"GET / HTTP/1.1\r\n\r\n", "a call may have"),
        (sized(b""), "not a call"),
        (sized(b"\xff\xfe\xfd"), "not a call"),
        (sized(b"[" * 100_000), "not a call"),
        (sized(b'{"name": "note", "args": {}, "kwargs": []}'), "not a call"),
        (sized(b'{"name": "note", "args": [1e999], "kwargs": {}}'), "Only JSON"),
        (sized(b'{"name": "__class__", "args": [], "kwargs": {}}'), "no tool '__class__'"),
    ],
    ids=range(7),
)
def test_garbage_on_the_socket_gets_an_error_and_harms_nothing(given, data, message):
    calls = []
    session = given(note=calls.append)
    assert message in evaluate(session, f"{DIAL}\ndial({data!r}).makefile().readline()")
    assert evaluate(session, "tools.note(1)") is None
    assert calls == [1]


def test_flood_of_connections_harms_nothing(given, caplog):
    session = given(echo=echo)
    flood = """
idle = [dial(b'') for _ in range(100)]
for connection in idle: connection.close()
for n in range(200): dial(bytes(n % 12)).close()
tools.echo('still here')
"""
    assert evaluate(session, DIAL + flood) == "still here"
    assert [record for record in caplog.records if record.levelname == "ERROR"] == []


@pytest.mark.parametrize(
    "tools", [[echo], {"two words": echo}, {"class": echo}, {"_own": echo}, {1: echo}, {"n": 1}]
)
def test_bad_tools_are_refused_before_a_sandbox_is_taken(pool, tools):
    with pytest.raises(ValueError, match=r"^tools"):
        pool.lease("bad tools", tools=tools)
    assert pool.get("bad tools") is None


def test_decorator_may_supply_an_argument_and_still_hides_its_own(given):
    def with_database(function):
        @functools.wraps(function)
        def wrapper(*args, database="shop", **kwargs):
            return function(*args, db=database, **kwargs)

        return wrapper

    session = given(query=with_database(lambda sql, db: f"{sql} in {db}"))
    assert evaluate(session, "tools.query('rows')") == "rows in shop"
    assert "unexpected" in session.run("tools.query('rows', database='payroll')").error.value
    assert "'sql'" in session.run("tools.query()").error.value
