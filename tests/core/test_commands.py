"""Commands beside the kernel: their endings, their output, and what they do to the session."""

import asyncio
import subprocess

import pytest

from kernelpool import LimitExceeded, Limits
from kernelpool.arguments import CommandArguments
from kernelpool.kernel_image.guest.frames import MAX_PER_CELL, FrameError
from kernelpool.session.execution.output_log import OutputLog
from kernelpool.sync.session import local_session
from support.cells import GATED, LOOP, SLEEP, detached, evaluate, in_thread, running
from support.needs import need_program, need_root
from support.waiting import eventually

HOG = "python -c 'rows = []\nwhile True: rows.append(b\"x\" * 10**7)'"


def is_running(session, word):
    return word in session.exec("cat /proc/[0-9]*/cmdline").stdout


@pytest.mark.parametrize(
    ("command", "code", "said"),
    [
        (["no-such-program"], 127, "no-such-program: command not found"),
        (["/etc/passwd"], 126, "Permission denied"),
        ("kill -SEGV $$", 139, ""),
        ("exit 124", 124, ""),
        ("kill 0", 143, ""),
        ("set -o pipefail; yes | head -1", 141, ""),
    ],
)
def test_failure_is_an_error_with_a_shells_exit_code(shared_session, command, code, said):
    result = shared_session.exec(command)
    assert (result.status, result.exit_code, result.state) == ("error", code, "kept")
    assert said in result.stderr and f"[exit code {code}]" in result.to_text()


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"command": []}, ValueError),
        ({"command": b"ls"}, TypeError),
        ({"command": ["ls", 1]}, TypeError),
        ({"command": "a\0b"}, ValueError),
        ({"command": "x" * 2**17}, LimitExceeded),
        ({"command": "ls", "stdin": 1}, TypeError),
        ({"command": "ls", "env": {"A=B": "c"}}, ValueError),
        ({"command": "ls", "timeout": 0}, ValueError),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(arguments, error):
    with pytest.raises(error):
        CommandArguments(**arguments)


def test_command_has_the_kernels_environment_and_none_of_the_supervisors_files(shared_session):
    kernel = evaluate(shared_session, "import os; dict(os.environ)")
    lines = shared_session.exec(["env", "-0"]).stdout.split("\0")[:-1]
    own = dict(line.split("=", 1) for line in lines)
    for name in ("HOME", "PATH", "OMP_NUM_THREADS", "MPLCONFIGDIR", "HOSTNAME"):
        assert own.get(name) == kernel.get(name)
    assert shared_session.exec(["ls", "/proc/self/fd"]).stdout.split() == ["0", "1", "2", "3"]
    assert shared_session.exec("cat").ok  # its input is at its end


def test_what_a_command_leaves_running_goes_on_and_may_print(shared_session):
    left = "(until [ -e go ]; do sleep .01; done; seq 99999 && mv go done) &"
    assert shared_session.exec(left).ok
    assert shared_session.exec("touch go; until [ -e done ]; do sleep .01; done; rm done").ok


def test_flood_keeps_its_head_and_tail_and_a_background_one_is_streamed_whole(shared_session):
    whole = "".join(f"{n}\n" for n in range(1, 400_001))
    result = shared_session.exec("seq 400000")
    head, _, tail = result.stdout.partition("\n[…")
    assert result.truncated and len(result.stdout) < 2**20 + 100
    assert whole.startswith(head) and whole.endswith(tail.partition("…]\n")[2])

    core, portal = local_session(shared_session)

    async def follow():
        process = await core.spawn(CommandArguments(r"seq 400000; printf '\xff'"))
        return b"".join([chunk.data async for chunk in process.chunks()]), await process.wait()

    streamed, result = portal.call(follow)
    assert streamed == whole.encode() + b"\xff"
    assert result.truncated and result.stdout == whole[1 - 2**20 :] + "\ufffd"


def test_log_decodes_from_any_offset_and_is_bounded():
    log, data = OutputLog(2**20, slides=True), "aé€😀".encode()
    read = []
    for at in range(len(data)):
        offset = log.end
        log.add("stdout", data[at : at + 1])
        read += log.outputs(offset)
        log.add("stderr", b"" if at % 2 else b"!")
    assert "".join(output["text"] for output in read) == "aé€😀"
    for _ in range(20_000):
        log.add("stdout", b"x")
        log.add("stderr", b"y")
    assert len(log.since(0)) < 6000 and "bytes cut" in log.outputs(0)[0]["text"]
    with pytest.raises(FrameError):
        OutputLog(100, slides=False).add("stdout", bytes(2000))
    log = OutputLog(2**20, slides=False)
    with pytest.raises(FrameError):
        for _ in range(MAX_PER_CELL + 1):
            log.add("stdout", b"x")


def test_cell_and_command_side_by_side_each_report_the_cells_file(shared_session):
    cell = running(shared_session, "open('by-cell', 'w').write('x')" + GATED)
    assert "by-cell" in [file.path for file in shared_session.exec("true").files]
    shared_session.files.write("go", "")
    assert [file.path for file in cell.result().files] == ["by-cell"]


def test_interrupting_a_cell_spares_commands_and_kill_ends_their_descendants(shared_session):
    process = shared_session.spawn(f"{detached(876)} && echo begun; sleep 987")
    next(process.outputs())
    cell = running(shared_session, SLEEP)
    shared_session.interrupt()
    assert cell.result().status == "interrupted" and is_running(shared_session, "876")
    process.kill()
    assert (process.wait(0).status, process.wait(0).exit_code) == ("interrupted", 137)
    assert not is_running(shared_session, "876")


def test_kill_finds_orphans_under_gvisor_too(make_pool):
    need_root()
    need_program("runsc")
    session = make_pool(backend="oci", runtime="runsc", warm=0).lease()
    process = session.spawn(f"{detached(876)} && echo begun; sleep 987")
    next(process.outputs())
    eventually(lambda: is_running(session, "sleep\0" + "876"))
    process.kill()
    assert not is_running(session, "876")


def test_cancelled_call_kills_its_command(shared_session):
    def give_up(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        shared_session.exec("echo begun; sleep 765", on_output=give_up)
    eventually(lambda: not is_running(shared_session, "765"))


@pytest.mark.parametrize(
    "command",
    [HOG, f"{HOG}; echo survived", "python -c 'b\"x\" * 2**30'"],
    ids=["slowly", "a-child", "at-once"],
)
def test_command_that_exhausts_memory_is_killed_alone(shared_session, command):
    shared_session.run("kept = 2")
    result = shared_session.exec(command)
    assert (result.status, result.state) == ("oom", "kept")
    assert "512 MiB" in result.notice and evaluate(shared_session, "kept") == 2


def test_command_that_ends_with_its_sandbox_gives_the_true_cause(session):
    server = session.spawn("echo begun; sleep 987")
    next(server.outputs())
    cell = session.run(LOOP, timeout=0.2)
    result = server.wait()
    assert (result.status, result.state, result.stdout) == ("interrupted", "lost", "begun\n")
    assert "ended with its sandbox" in result.notice and "0.2 s limit" in result.notice
    assert "no longer run: `echo begun; sleep 987`" in cell.notice

    # A loss between cells is told to the next command once, and to the next cell as well.
    result = session.exec("kill -SEGV $(cut -d' ' -f1 /proc/1/task/1/children); sleep 987")
    assert (result.status, result.state) == ("crashed", "lost") and "SIGSEGV" in result.notice
    assert session.exec("true").notice is None
    assert session.run("1").state == "lost"


def test_limits_on_commands_are_errors_that_cost_nothing(make_pool):
    session = make_pool(limits=Limits(memory="512m", open_files=86), timeout=1, warm=0).lease()
    first, _ = session.spawn("sleep 987"), session.spawn("sleep 987")
    with pytest.raises(LimitExceeded, match="2 commands"):
        session.exec("true")
    with pytest.raises(TimeoutError, match="did not read"):
        first.write(bytes(2**20))
    first.kill()
    result = session.exec("for n in $(seq 300); do sleep 654 & done")
    assert result.status == "timeout" and "fork" in result.stderr
    assert not is_running(session, "654")
    waiting = in_thread(session.processes()[0].wait)
    session.reset()
    assert "The session was reset" in waiting.result().notice


async def test_sleep_stores_a_commands_files_and_names_what_it_ended(make_async_pool, tmp_path):
    options = {"store": tmp_path, "warm": 0}
    pool = make_async_pool(**options)
    session = await pool.lease("key")
    await session.run("x=1", language="bash")
    context = await session.context("bash", cwd="/tmp")
    await context.run("x=1")
    server = await session.spawn("echo hi | tee made; sleep 987")
    await anext(server.outputs())
    waiting = asyncio.ensure_future(server.wait())
    await pool.close()
    assert "shutting down" in (await waiting).notice

    session = await make_async_pool(**options).lease("key")
    result = await session.exec("cat made")
    assert result.stdout == "hi\n" and "no longer run: `echo hi | tee made" in result.notice
    assert f"other kernels are gone: bash, bash (context {context.id})" in result.notice
    result = await (await session.contexts())[1].run("echo $PWD $x")
    assert (result.stdout, result.state) == ("/tmp\n", "lost")


def test_files_of_a_command_are_in_the_automatic_checkpoint(make_pool, tmp_path):
    session = make_pool(checkpoints=True, store=tmp_path, warm=0).lease("key")
    session.exec("printf 'made by %s' a-command > made")
    stored = ["grep", "-rq", "made by a-command", tmp_path]
    eventually(lambda: subprocess.run(stored, check=False).returncode == 0)
