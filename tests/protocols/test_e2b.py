"""E2B's own SDK, pointed at a server on loopback by its environment variables alone."""

import asyncio
import base64
import gzip
import io
import os
import threading

import e2b
import pytest
from e2b_code_interpreter import AsyncSandbox, Sandbox

from support.server import OTHER_TOKEN, TOKEN, Server
from support.waiting import eventually


def point_at(server, monkeypatch):
    for name in [name for name in os.environ if name.startswith("E2B_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("E2B_API_URL", server.url)
    monkeypatch.setenv("E2B_SANDBOX_URL", server.url)
    monkeypatch.setenv("E2B_API_KEY", TOKEN)
    config = e2b.ConnectionConfig()
    assert config.api_url == config.get_sandbox_url("id", "domain", 49999) == server.url


@pytest.fixture
def pointed(server, monkeypatch):
    point_at(server, monkeypatch)


@pytest.fixture
def sandbox(pointed):
    with Sandbox.create() as sandbox:
        yield sandbox


def test_run_code_streams_logs_results_and_errors(sandbox):
    seen = []
    callbacks = dict.fromkeys(("on_stdout", "on_stderr", "on_result", "on_error"), seen.append)
    code = "import sys; x = 2; print('a\\u2028é'); print('b', file=sys.stderr); x * 21"
    run = sandbox.run_code(code, **callbacks)
    assert (run.text, run.error, run.execution_count) == ("42", None, 1)
    assert ("".join(run.logs.stdout), "".join(run.logs.stderr)) == ("a\u2028é\n", "b\n")
    assert seen[-1] is run.results[0]
    assert {message.error for message in seen[:-1]} == {False, True}

    run = sandbox.run_code("x / 0", **callbacks)
    assert (run.error.name, run.error.value) == ("ZeroDivisionError", "division by zero")
    assert "x / 0" in run.error.traceback
    assert "\x1b" not in run.error.traceback
    assert (seen[-1], run.execution_count) == (run.error, 2)
    assert sandbox.run_code("%nope").error.name == "UsageError"
    assert Sandbox.connect(sandbox.sandbox_id).run_code("str(x)").text == "2"

    code = (
        "import matplotlib.pyplot as plt; plt.plot([1, 2]); plt.show()\n"
        "display({'text/html': '<b>', 'application/json': {'a': 1}, 'text/x': 'y'}, raw=True)"
    )
    plot, rich = sandbox.run_code(code).results
    assert base64.b64decode(plot.png).startswith(b"\x89PNG")
    assert (rich.html, rich.json, rich.extra) == ("<b>", {"a": 1}, {"text/x": "y"})


def test_output_arrives_while_the_cell_runs_and_a_timeout_stops_it(sandbox):
    code = "import os, time; print('waiting')\nwhile not os.path.exists('go'): time.sleep(0.01)"
    assert not sandbox.run_code(code, on_stdout=lambda _: sandbox.files.write("go", "")).error
    with pytest.raises(e2b.TimeoutException):
        sandbox.run_code("x = 1; time.sleep(50); x = 2", timeout=1, envs={"ONCE": "1"})
    assert sandbox.run_code("x, os.getenv('ONCE')").text == "(1, None)"


def test_variables_of_the_sandbox_outlast_a_crash_and_those_of_a_call_do_not(pointed):
    show = "import os; os.getenv('A'), os.getenv('B')"
    with Sandbox.create(envs={"A": "it's\n"}) as sandbox:
        assert sandbox.run_code(show, envs={"A": "1", "B": "2"}).text == "('1', '2')"
        assert sandbox.commands.run('echo "$A$B$C"', envs={"C": "c"}).stdout == "it's\nc\n"
        assert sandbox.run_code("os._exit(3)").error.name == "Crashed"
        assert sandbox.run_code(show).text == """("it's\\n", None)"""


def test_files(sandbox):
    files, data = sandbox.files, os.urandom(3 * 2**20)
    assert files.write('/home/user/a/é "1".txt', "naïve").path == '/workspace/a/é "1".txt'
    assert sandbox.run_code("open('a/é \"1\".txt').read()").text == "naïve"
    assert sandbox.run_code("open('/home/user/a/é \"1\".txt').read()").text == "naïve"
    assert files.read('~/a/é "1".txt') == "naïve"
    for options in ({}, {"gzip": True}, {"use_octet_stream": False}):
        files.write("big", io.BytesIO(data), **options)
        assert files.read("big", format="bytes") == data
    assert b"".join(files.read("big", format="stream")) == data
    files.write_files([{"path": "a/b/c", "data": b"1"}, {"path": "empty", "data": ""}])
    assert (files.make_dir("new/sub"), files.make_dir("new/sub")) == (True, False)
    listed = [(entry.name, entry.type.value) for entry in files.list("/home/user")]
    assert listed == [("a", "dir"), ("big", "file"), ("empty", "file"), ("new", "dir")]
    assert [entry.name for entry in files.list("a", depth=2)] == ["b", "c", 'é "1".txt']
    assert (files.get_info("big").size, files.get_info("a").permissions) == (
        len(data),
        "drwxr-xr-x",
    )
    assert files.rename("a/b", "moved/b").type == e2b.FileType.DIR
    assert files.read("moved/b/c") == "1"
    files.remove("moved")
    files.remove("moved")
    assert [files.exists(path) for path in ("moved", "big/x", "new", ".")] == [0, 0, 1, 1]

    for missing in (files.read, files.list, files.get_info, lambda path: files.rename(path, "b")):
        with pytest.raises(e2b.FileNotFoundException):
            missing("missing")
    for call, cause in [
        (lambda: files.write("/tmp/x", ""), "leaves /workspace"),
        (lambda: files.read("a"), "Is a directory"),
        (lambda: files.list("big"), "not a folder"),
        (lambda: files.make_dir("big"), "in the way"),
        (lambda: files.rename("new", "a"), "not empty"),
        (lambda: files.write("x", bytes(14 * 2**20)), "No space left"),
        (lambda: files.write("x", bytes(40 * 2**20), gzip=True), "workspace holds 16 MiB"),
    ]:
        with pytest.raises(e2b.SandboxException, match=cause):
            call()


def test_commands_run_inside_and_leave_the_namespace_alone(sandbox):
    state = "print(sorted(n for n in globals() if not n.startswith('_i')), _, os.getcwd())"
    sandbox.run_code("import os; exec = names = 5; os.chdir('/tmp'); 'last'")
    before, lines = sandbox.run_code(state), []
    done = sandbox.commands.run("id -u; pwd; cat; echo é >&2", on_stdout=lines.append)
    assert (done.stdout, done.stderr, done.exit_code) == ("10001\n/workspace\n", "é\n", 0)
    assert "".join(lines) == done.stdout
    assert sandbox.commands.run("pwd", cwd="/tmp").stdout == "/tmp\n"
    assert sandbox.commands.run("python -c 'print(6 * 7)'", user="root").stdout == "42\n"
    for command, options, code in [("exit 3", {}, 3), ("nope", {}, 127), ("ls", {"cwd": "x"}, 127)]:
        with pytest.raises(e2b.CommandExitException) as caught:
            sandbox.commands.run(command, **options)
        assert caught.value.exit_code == code
    flood = sandbox.commands.run("yes | head -c 20000000; echo end")
    assert len(flood.stdout) < 1.1 * 2**20
    assert flood.stdout.endswith("end\n")
    after = sandbox.run_code(state)
    assert "".join(after.logs.stdout) == "".join(before.logs.stdout)
    assert after.execution_count == before.execution_count + 1


def test_commands_in_the_background_timed_out_and_killed(sandbox):
    sandbox.run_code("x = 1")
    sandbox.commands.run("sleep 0.2; echo done > result", background=True).disconnect()
    assert sandbox.run_code("open('result').read().strip()").text == "done"
    with pytest.raises(e2b.TimeoutException):
        sandbox.commands.run("sleep 50 & sleep 51", timeout=1)
    handle = sandbox.commands.run("touch started; sleep 52", background=True)
    eventually(lambda: sandbox.files.exists("started"))
    assert [process.pid for process in sandbox.commands.list()] == [handle.pid]
    assert handle.kill()
    with pytest.raises(e2b.CommandExitException) as caught:
        handle.wait()
    assert caught.value.exit_code == 137
    assert not handle.kill()
    assert "sleep" not in sandbox.commands.run("cat /proc/[0-9]*/comm; true").stdout
    assert sandbox.run_code("x").text == "1"


def test_listing_timeouts_and_the_end(pointed, server):
    first = Sandbox.create(metadata={"who": "a&b=é"}, timeout=1000, idempotency_key="once")
    assert Sandbox.create(idempotency_key="once").sandbox_id == first.sandbox_id
    second = Sandbox.create(allow_internet_access=False)
    assert second.get_info().allow_internet_access is False
    pages = Sandbox.list(limit=1)
    assert [pages.next_items()[0].sandbox_id for _ in "12"] == [second.sandbox_id, first.sandbox_id]
    assert not pages.has_next
    (info,) = Sandbox.list(e2b.SandboxQuery(metadata={"who": "a&b=é"})).next_items()
    assert (info.sandbox_id, info.memory_mb) == (first.sandbox_id, 512)
    assert first.connect(timeout=10).get_info().end_at == info.end_at
    assert first.get_host(80).endswith(".invalid")

    second.set_timeout(1)
    eventually(lambda: not second.is_running())
    killer = threading.Thread(target=first.kill)
    code = "print(1); import time; time.sleep(50)"
    run = first.run_code(code, on_stdout=lambda line: "1" in line.line and killer.start())
    killer.join()
    assert "closed" in run.error.value
    assert not first.kill()
    for call in (first.run_code, first.files.read, first.files.list, first.commands.run):
        with pytest.raises(e2b.TimeoutException, match="was not found"):
            call("x")
    with pytest.raises(e2b.SandboxNotFoundException):
        Sandbox.connect(first.sandbox_id)


async def test_the_async_client(pointed):
    async with await AsyncSandbox.create() as sandbox:
        seen = []

        async def on_stdout(message):
            seen.append(message.line)

        await sandbox.files.write("n", "20")
        await sandbox.run_code("n = int(open('n').read()); print(n)", on_stdout=on_stdout)
        assert "".join(seen) == "20\n"
        again = await AsyncSandbox.connect(sandbox.sandbox_id)
        runs = await asyncio.gather(*(again.run_code(f"n + {i}") for i in range(5)))
        assert [run.text for run in runs] == ["20", "21", "22", "23", "24"]
        assert (await sandbox.run_code("nope")).error.name == "NameError"
        assert (await sandbox.commands.run("cp n m; cat m")).stdout == "20"
        assert [entry.name for entry in await sandbox.files.list(".")] == ["m", "n"]
        assert await sandbox.files.read("m") == "20"
        with pytest.raises(e2b.TimeoutException):
            await sandbox.run_code("import time; time.sleep(50)", timeout=0.5)
        with pytest.raises(e2b.SandboxException, match="does not support"):
            await sandbox.create_code_context()
        await sandbox.set_timeout(100)
    assert not await sandbox.is_running()


def test_what_is_not_supported_says_so(sandbox, server):
    for path in ("/volumes", "/secrets", "/v3/templates"):
        assert "does not support" in server.http.post(path).json()["message"]
    (context,) = sandbox.list_code_contexts()
    assert sandbox.run_code("1", context=context).text == "1"
    for call in [
        sandbox.create_code_context,
        lambda: sandbox.restart_code_context(context),
        lambda: sandbox.remove_code_context(context),
        lambda: sandbox.run_code("1", language="js"),
        lambda: sandbox.commands.run("cat", stdin=True),
        lambda: sandbox.commands.connect(1),
        lambda: sandbox.pty.create(e2b.PtySize(rows=9, cols=9)),
        lambda: sandbox.files.watch_dir("."),
        sandbox.pause,
        sandbox.fork,
        sandbox.get_metrics,
        sandbox.create_snapshot,
        lambda: Sandbox.create("my-template"),
        lambda: Sandbox.create(lifecycle={"on_timeout": "pause"}),
    ]:
        with pytest.raises(e2b.SandboxException, match="kernelpool does not support"):
            call()
    with pytest.raises(e2b.SandboxException, match="512 MiB"):
        Sandbox.create(memory_mb=4096)


def test_tokens_open_only_what_is_theirs(sandbox, server):
    id, access = sandbox.sandbox_id, sandbox._envd_access_token
    with pytest.raises(e2b.AuthenticationException):
        Sandbox.create(api_key="not-the-token")
    assert Sandbox.list(api_key=OTHER_TOKEN).next_items() == []
    assert not Sandbox.kill(id, api_key=OTHER_TOKEN)
    with pytest.raises(e2b.SandboxNotFoundException):
        Sandbox.connect(id, api_key=OTHER_TOKEN)
    with Sandbox.create() as sibling, server.client() as http:

        def status(path, id, **headers):
            return http.get(path, headers={"E2b-Sandbox-Id": id} | headers).status_code

        assert status("/health", id, **{"X-Access-Token": access}) == 204
        assert status("/health", sibling.sandbox_id, **{"X-Access-Token": access}) == 401
        assert status("/health", id, **{"X-API-KEY": OTHER_TOKEN}) == 502  # as if it had ended
        for path in ("/v2/sandboxes", f"/sandboxes/{id}", "/v1/sessions"):
            assert status(path, id, **{"X-Access-Token": access}) == 401
        for path in ("/execute", "/files", "/contexts", "/health", "/process.Process/List"):
            assert status(path, id) == 401
        assert http.get(sandbox.download_url("x")).status_code == 401


def test_bad_requests_get_a_4xx_and_files_are_downloads(sandbox, server):
    base = {"E2b-Sandbox-Id": sandbox.sandbox_id, "Content-Type": "application/json"}

    def refused(path, body, **headers):
        reply = server.http.post(path, content=body, headers=base | headers)
        assert 400 <= reply.status_code < 500, (path, body[:50], reply.text)
        return reply.json()["message"]

    rpcs = ["Stat", "ListDir", "MakeDir", "Remove", "Move"]
    for path in [
        *("/v2/sandboxes", f"/sandboxes/{sandbox.sandbox_id}/timeout", "/execute", "/files"),
        *("/process.Process/Start", "/process.Process/SendSignal"),
        *(f"/filesystem.Filesystem/{name}" for name in rpcs),
    ]:
        odd = b'{"timeout": 1e99, "code": 1, "path": "\\u0000"}'
        for body in (b"{", b"[]", b"\xff", b"[" * 10**5, odd, b"\0\0\0\0\2{}"):
            assert refused(path, body)
    assert "env_vars" in refused("/execute", b'{"code": "", "env_vars": {"a=b": ""}}')
    assert "4 MiB" in refused("/execute", b'{"code": "%b"}' % (b"x" * 5 * 2**20))
    assert "limit" in refused("/files?path=x", bytes(18 * 2**20))
    assert "gzip" in refused(
        "/files?path=x", gzip.compress(b"x")[:-3], **{"Content-Encoding": "gzip"}
    )
    for kind in ("multipart/form-data", "multipart/form-data; boundary=b"):
        assert refused("/files", b"junk", **{"Content-Type": kind})
    sandbox.files.write("page.html", "<script>")
    page = server.http.get("/files?path=page.html", headers=base)
    assert page.headers["content-disposition"].startswith("attachment")
    assert page.headers["content-type"] == "application/octet-stream"


def test_a_reader_that_stalls_holds_up_nobody(sandbox, server):
    code = "for _ in range(14): display({'text/html': 'x' * 2**20}, raw=True)\nx = 1"
    headers = {"E2b-Sandbox-Id": sandbox.sandbox_id}
    with server.http.stream("POST", "/execute", json={"code": code}, headers=headers):
        assert sandbox.run_code("x").text == "1"


def test_the_pools_limits_hold(small_server, monkeypatch):
    point_at(small_server, monkeypatch)
    with Sandbox.create() as sandbox:
        with pytest.raises(e2b.RateLimitException, match="1 of 1 leased"):
            Sandbox.create(retries=0)
        sandbox.run_code("x = 1")
        with pytest.raises(e2b.TimeoutException, match="service's 3 s limit"):
            sandbox.commands.run("trap '' INT; sleep 50", timeout=0)
        assert sandbox.run_code("x").text == "1"
        assert sandbox.run_code("while True: pass", timeout=0).error.name == "Timeout"


def test_a_command_is_under_the_memory_limit(sandbox):
    with pytest.raises(e2b.CommandExitException, match="Out of memory") as caught:
        sandbox.commands.run("""python -c 'b"x" * 2**30'""")
    assert caught.value.exit_code == 137
    assert sandbox.commands.run("echo back").stdout == "back\n"


def test_logs_come_in_whole_lines(sandbox, monkeypatch):
    monkeypatch.setattr("kernelpool.server.lines.HOLD_SECONDS", 600)
    code = "for n in range(5000): print('row', n, 'of many')\nprint('no newline', end='')"
    *lines, last = sandbox.run_code(code).logs.stdout
    assert all(line.endswith(" of many\n") for line in lines)
    assert ("".join(lines).count("\n"), last) == (5000, "no newline")


def test_no_internet_is_refused_where_hosts_are_allowed(pool_options, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "*")
    monkeypatch.setenv("no_proxy", "*")
    with Server(**pool_options | {"allow_hosts": ["api.invalid"]}) as server:
        point_at(server, monkeypatch)
        with pytest.raises(e2b.SandboxException, match="--allow-hosts"):
            Sandbox.create(allow_internet_access=False)
        assert Sandbox.create().get_info().allow_internet_access is True
