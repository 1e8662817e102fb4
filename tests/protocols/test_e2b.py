"""E2B's own SDK, pointed at a server on loopback by its environment variables alone."""

import asyncio
import base64
import gzip
import io
import json
import os
import struct
import threading

import e2b
import httpx
import pytest
from e2b_code_interpreter import AsyncSandbox, Sandbox
from PIL import Image

from support.server import OTHER_TOKEN
from support.waiting import eventually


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


def test_a_frames_data_is_whole_or_absent(sandbox):
    code = """
import pandas as pd
days = pd.date_range("2024-01-01", periods=500)
pd.DataFrame({"day": days, 7: [1.5, None] * 250, "note": "x" * 2000}).set_index(days)
"""
    (result,) = sandbox.run_code(code).results
    assert (list(result.data), result.extra) == (["day", "7", "note"], {})
    assert (result.data["day"][1], result.data["7"][-2:]) == ("2024-01-02T00:00:00", [1.5, None])
    assert result.data["note"] == ["x" * 2000] * 500
    for large in ("pd.DataFrame({'n': range(100_001)})", "pd.DataFrame({'s': ['x' * 2**20] * 3})"):
        (result,) = sandbox.run_code(large).results
        assert (result.data, bool(result.html)) == (None, True)

    code = "import numpy as np; {'a': np.arange(2), 1: [float('nan'), np.int8(3)]}"
    assert sandbox.run_code(code).results[0].json == {"a": [0, 1], "1": [None, 3]}
    for odd in ("[object()]", "a = []; a.append(a); a", "[0] * 2**21"):
        run = sandbox.run_code(odd)
        assert (run.results[0].formats(), run.logs.stderr) == (["text"], [])


def test_charts_and_saved_images(sandbox):
    code = """
import matplotlib.pyplot as plt
_, (left, right) = plt.subplots(1, 2)
left.barh(["north", "south"], [8, 4], label="sales")
left.set(xlabel="Total (EUR)", ylabel="Region")
right.plot([3, 3, 3], [1, 2, 4])
right.set_ylabel("Depth [m]")
plt.show()
"""
    bars, line = sandbox.run_code(code).results[0].chart.elements
    assert [(bar.label, bar.value) for bar in bars.elements] == [("north", 8), ("south", 4)]
    assert (bars.x_label, bars.x_unit, bars.y_unit) == ("Region", None, "EUR")
    assert (line.y_unit, line.elements[0].points) == ("m", [(3, 1), (3, 2), (3, 4)])

    save = "from PIL import Image; Image.new('RGB', (2, 2)).save('dot.png')"
    (image,) = sandbox.run_code(save).results
    assert Image.open(io.BytesIO(base64.b64decode(image.png))).size == (2, 2)
    assert sandbox.files.exists("dot.png")


def test_other_frontends_get_none_of_e2bs_formats(sandbox, server):
    sandbox.run_code("from PIL import Image")
    code = "Image.new('RGB', (2, 2)).save('dot.png'); [1]"
    result = server.http.post(f"/v1/sessions/{sandbox.sandbox_id}/run", json={"code": code}).json()
    assert [output["data"] for output in result["outputs"]] == [{"text/plain": "[1]"}]


def test_contexts_have_their_own_variables_and_share_the_files(sandbox):
    sandbox.files.write("data/n", "5")
    sandbox.run_code("x = 'main'")
    context = sandbox.create_code_context(cwd="/home/user/data")
    main, listed = sandbox.list_code_contexts()
    assert (main.language, listed) == ("python", context)
    assert sandbox.run_code("x", context=context).error.name == "NameError"
    run = sandbox.run_code("x = [int(open('n').read())]; x", context=context)
    assert (run.results[0].json, run.execution_count) == ([5], 2)
    assert sandbox.run_code("x", context=main).text == "main"

    sandbox.restart_code_context(main)
    assert sandbox.run_code("x").error.name == "NameError"
    assert sandbox.run_code("x", context=context).text == "[5]"
    sandbox.restart_code_context(context)
    assert sandbox.run_code("x", context=context).error.name == "NameError"
    assert sandbox.files.read("data/n") == "5"

    sandbox.remove_code_context(context)
    assert sandbox.list_code_contexts() == [main]
    for call in (sandbox.remove_code_context, lambda each: sandbox.run_code("1", context=each)):
        with pytest.raises(e2b.NotFoundException, match=context.id):
            call(context)
    with pytest.raises(e2b.SandboxException, match="nowhere"):
        sandbox.create_code_context(cwd="nowhere")


def test_languages(pointed):
    with Sandbox.create(envs={"A": "lasting"}) as sandbox:

        def bash(code, **options):
            return "".join(sandbox.run_code(code, language="bash", **options).logs.stdout)

        assert bash("n=1; echo $A; pwd", envs={"A": "it's $once"}) == "it's $once\n/home/user\n"
        assert bash("echo $A $n") == "lasting 1\n"
        contexts = sandbox.list_code_contexts()
        assert [context.language for context in contexts] == ["python", "bash"]
        assert sandbox.run_code("echo $n", context=contexts[1]).logs.stdout == ["1\n"]
        assert "image build" in sandbox.run_code("1", language="js").error.value
        with pytest.raises(e2b.NotFoundException, match="image build"):
            sandbox.create_code_context(language="js")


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
        (lambda: files.write("x", bytes(40 * 2**20), gzip=True), "workspace holds 16 MiB"),
    ]:
        with pytest.raises(e2b.SandboxException, match=cause):
            call()
    with pytest.raises(e2b.NotEnoughSpaceException, match="No space left"):
        files.write("x", bytes(14 * 2**20))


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
    with pytest.raises(e2b.TimeoutException, match="killed while the request was in progress"):
        first.run_code(code, on_stdout=lambda line: "1" in line.line and killer.start())
    killer.join()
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
        assert await sandbox.pause()
        await sandbox.connect()
        assert (await sandbox.run_code("n")).text == "20"
        await sandbox.set_timeout(100)
    assert not await sandbox.is_running()


def test_what_is_not_supported_says_so(sandbox, server):
    for path in ("/volumes", "/secrets", "/v3/templates"):
        assert "does not support" in server.http.post(path).json()["message"]
    for call in [
        lambda: sandbox.pty.create(e2b.PtySize(rows=9, cols=9)),
        lambda: sandbox.files.watch_dir("."),
        sandbox.get_metrics,
        lambda: sandbox.remove_code_context("python"),
        lambda: Sandbox.create("my-template"),
        lambda: Sandbox.create(network={"mask_request_host": "api.invalid"}),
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


def test_signed_urls_open_one_file_of_one_sandbox_for_one_operation(sandbox, server):
    name = "/home/user/a:write:é b.txt"
    with Sandbox.create() as sibling, server.client() as http:
        sibling.files.write(name, "the sibling's")
        http.post(sandbox.upload_url(name), files={"file": b"mine"}).raise_for_status()
        url = sandbox.download_url(name, use_signature_expiration=60)
        assert http.get(url, headers={"E2b-Sandbox-Id": sibling.sandbox_id}).text == "mine"
        assert http.get(theirs := sibling.download_url(name)).text == "the sibling's"

        assert http.post(url, content=b"x").status_code == 401
        as_user = {"path": "/home/user/a", "username": "é b.txt:read:"}
        assert http.post(httpx.URL(url).copy_merge_params(as_user)).status_code == 401
        for changed in (url.replace("b.txt", "c.txt"), url + "0", url.replace("/files", "/health")):
            assert http.get(changed).status_code == 401
        assert "expired" in http.get(sandbox.download_url(name, use_signature_expiration=-1)).text
    with server.client() as http:
        assert http.get(theirs).status_code == 401


def test_bad_requests_get_a_4xx_and_files_are_downloads(sandbox, server):
    base = {"E2b-Sandbox-Id": sandbox.sandbox_id, "Content-Type": "application/json"}

    def refused(path, body, **headers):
        reply = server.http.post(path, content=body, headers=base | headers)
        assert 400 <= reply.status_code < 500, (path, body[:50], reply.text)
        return reply.json()["message"]

    rpcs = ["Stat", "ListDir", "MakeDir", "Remove", "Move"]
    for path in [
        *("/v2/sandboxes", f"/sandboxes/{sandbox.sandbox_id}/timeout", "/execute", "/files"),
        *(f"/sandboxes/{sandbox.sandbox_id}/{call}" for call in ("fork", "connect")),
        *(f"/process.Process/{name}" for name in ("Start", "SendSignal", "SendInput", "Connect")),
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


def test_errors_have_the_codes_of_connect_by_which_the_javascript_sdk_goes(sandbox, server):
    headers = {"E2b-Sandbox-Id": sandbox.sandbox_id}

    def code(call, body):
        return server.http.post(call, json=body, headers=headers).json()["code"]

    assert code("/filesystem.Filesystem/Stat", {"path": "missing"}) == "not_found"
    assert code("/filesystem.Filesystem/MakeDir", {"path": "."}) == "already_exists"
    assert code("/process.Process/SendSignal", {"process": {"pid": 1}}) == "not_found"
    sandbox.kill()
    assert code("/process.Process/List", {}) == "unavailable"
    start = b'{"process": {"cmd": "true"}}'
    reply = server.http.post(
        "/process.Process/Start",
        content=struct.pack(">BI", 0, len(start)) + start,
        headers=headers | {"Content-Type": "application/connect+json"},
    )
    assert (reply.status_code, reply.content[0]) == (200, 2)
    assert json.loads(reply.content[5:])["error"]["code"] == "unavailable"


def test_keepalives_do_not_hold_off_a_calls_timeout(sandbox, server, monkeypatch):
    monkeypatch.setattr("kernelpool.server.v1.streams.PING_SECONDS", 0.05)
    forever = "import time; time.sleep(200)"
    headers = {"E2b-Sandbox-Id": sandbox.sandbox_id}
    with server.http.stream("POST", "/execute", json={"code": forever}, headers=headers) as reply:
        assert json.loads(next(reply.iter_lines())) == {"type": "keepalive"}
    with pytest.raises(e2b.TimeoutException):
        sandbox.run_code(forever, timeout=0.5)
    assert sandbox.commands.run("sleep 0.3; echo done").stdout == "done\n"


def test_a_reader_that_stalls_holds_up_nobody(sandbox, server):
    code = "for _ in range(14): display({'text/html': 'x' * 2**20}, raw=True)\nx = 1"
    headers = {"E2b-Sandbox-Id": sandbox.sandbox_id}
    with server.http.stream("POST", "/execute", json={"code": code}, headers=headers):
        assert sandbox.run_code("x").text == "1"


def test_logs_come_in_whole_lines(sandbox, monkeypatch):
    monkeypatch.setattr("kernelpool.server.lines.HOLD_SECONDS", 600)
    code = "for n in range(5000): print('row', n, 'of many')\nprint('no newline', end='')"
    *lines, last = sandbox.run_code(code).logs.stdout
    assert all(line.endswith(" of many\n") for line in lines)
    assert ("".join(lines).count("\n"), last) == (5000, "no newline")
