"""E2B's `commands`, and the deadlines of commands and cells."""

import hashlib
import os

import e2b
import pytest
from e2b_code_interpreter import Sandbox

from support.server import TOKEN, Server
from support.waiting import eventually


def test_commands_run_inside(sandbox):
    sandbox.run_code("import os; os.chdir('/tmp')")
    lines = []
    done = sandbox.commands.run("id -u; pwd -P; cat; echo é >&2", on_stdout=lines.append)
    assert (done.stdout, done.stderr, done.exit_code) == ("10001\n/workspace\n", "é\n", 0)
    assert "".join(lines) == done.stdout
    assert sandbox.commands.run("pwd", cwd="/tmp").stdout == "/tmp\n"
    assert sandbox.commands.run("python -c 'print(6 * 7)'", user="root").stdout == "42\n"
    for command, code in [("exit 3", 3), ("nope", 127)]:
        with pytest.raises(e2b.CommandExitException) as caught:
            sandbox.commands.run(command)
        assert caught.value.exit_code == code
    with pytest.raises(e2b.InvalidArgumentException, match="nowhere"):
        sandbox.commands.run("ls", cwd="nowhere")
    assert sandbox.run_code("1").execution_count == 2


def test_a_background_command_runs_beside_cells_until_it_is_killed(sandbox):
    handle = sandbox.commands.run("echo $$ > pid; sleep 50 & sleep 51", background=True)
    eventually(lambda: sandbox.files.exists("pid") and sandbox.files.read("pid"))
    assert sandbox.run_code("x = int(open('pid').read()); x").text == str(handle.pid)
    (listed,) = sandbox.commands.list()
    assert (listed.pid, listed.args[-1][:7]) == (handle.pid, "echo $$")
    assert handle.kill()
    with pytest.raises(e2b.CommandExitException) as caught:
        handle.wait()
    assert (caught.value.exit_code, handle.kill(), sandbox.commands.list()) == (137, False, [])

    with pytest.raises(e2b.TimeoutException):
        sandbox.commands.run("sleep 52 & sleep 53", timeout=1)
    eventually(lambda: "sleep" not in sandbox.commands.run("cat /proc/[0-9]*/comm; true").stdout)
    assert sandbox.run_code("x").text == str(handle.pid)


def test_stdin_and_connecting_again(sandbox):
    commands, data = sandbox.commands, os.urandom(2**20)
    first = commands.run("read name; echo hello $name; sha256sum", background=True, stdin=True)
    first.disconnect()
    again = commands.connect(first.pid)
    again.send_stdin("é\n")
    commands.send_stdin(first.pid, data)
    commands.stream_input(first.pid, [data, data[:5]])
    again.close_stdin()
    digest = hashlib.sha256(data * 2 + data[:5]).hexdigest()
    assert again.wait().stdout == f"hello é\n{digest}  -\n"
    with pytest.raises(e2b.NotFoundException):
        commands.connect(first.pid)

    closed = commands.run("sleep 50", background=True)
    with pytest.raises(e2b.InvalidArgumentException, match="stdin=True"):
        closed.send_stdin("x")
    sandbox.kill()
    with pytest.raises(e2b.TimeoutException, match="was not found"):
        closed.wait()


def test_a_command_is_under_the_memory_limit(sandbox):
    sandbox.run_code("x = 1")
    with pytest.raises(e2b.CommandExitException, match="Out of memory") as caught:
        sandbox.commands.run("""python -c 'b"x" * 2**30'""")
    assert caught.value.exit_code == 137
    assert sandbox.run_code("x").text == "1"


def test_a_command_that_ends_with_its_sandbox_says_why(sandbox, server):
    command = sandbox.commands.run("sleep 50", background=True)
    server.http.post(f"/v1/sessions/{sandbox.sandbox_id}/reset").raise_for_status()
    with pytest.raises(e2b.CommandExitException, match="The session was reset"):
        command.wait()


def test_a_calls_timeout_replaces_the_services_up_to_the_tenants_ceiling(pool_options, point_at):
    tenants = {"acme": {"tokens": [TOKEN], "max_timeout": 4}}
    options = pool_options | {"timeout": 0.5, "max_sessions": 1, "max_waiting": 0}
    with Server(tokens=(), tenants=tenants, **options) as server:
        point_at(server)
        sandbox = Sandbox.create()
        with pytest.raises(e2b.RateLimitException, match="1 of 1 leased"):
            Sandbox.create(retries=0)
        slow = sandbox.commands.run("sleep 1; echo done", background=True, timeout=300)
        assert sandbox.run_code("import time; time.sleep(1); x = 1; x", timeout=300).text == "1"
        assert slow.wait().stdout == "done\n"

        endless = sandbox.commands.run("sleep 200", background=True, timeout=0)
        error = sandbox.run_code("time.sleep(200)", timeout=300).error
        assert (error.name, "4 s" in error.value) == ("Timeout", True)
        with pytest.raises(e2b.TimeoutException, match="max_timeout, 4 s"):
            endless.wait()
        assert sandbox.run_code("x").text == "1"
