"""Further kernels: Bash, and Python again. tests/image has Deno, and tests/slow has R."""

import pytest

from kernelpool.arguments import CellArguments
from kernelpool.sync.session import local_session
from support.cells import BLOW_UP, LOOP, SEGFAULT, SLEEP, detached, evaluate, running, value_of


def bash(session, code, **options):
    return session.run(code, language="bash", **options)


def with_env(session, code, env, **options):
    core, portal = local_session(session)
    return portal.relay(
        lambda sink: core.start(CellArguments(code, env=env, **options), sink), None
    )


@pytest.mark.parametrize(
    ("code", "printed"),
    [
        ("cat <<EOF\na\tb\nEOF", "a\tb\n"),
        ('echo "a!b"', "a!b\n"),
        ("cat\necho next", "next\n"),
        ("printf 'é\\r\\n'", "é\r\n"),
        ('PS1="(.venv) $PS1"; echo a', "a\n"),
        ("PS1='$ ' PROMPT_COMMAND=:; echo a", "a\n"),
        ("f() { echo $1; }; f 'x y'", "x y\n"),
    ],
)
def test_bash_cell_is_read_as_a_script_and_not_typed(shared_session, code, printed):
    result = bash(shared_session, code)
    assert (result.status, result.stdout, result.stderr) == ("ok", printed, "")


def test_bash_can_clean_up_a_full_tmp(shared_session):
    assert "No space left" in bash(shared_session, "cat /dev/zero >/tmp/full").stderr
    assert bash(shared_session, f"rm /tmp/full; echo gone # {'x' * 9000}").stdout == "gone\n"


def test_bash_shows_images_and_reports_errors(shared_session):
    shared_session.files.write("dot.png", b"\x89PNG\r\n\x1a\n" + bytes(300))
    assert bash(shared_session, "display < dot.png").images[0].mime == "image/png"
    result = bash(shared_session, "echo 'unclosed")
    assert (result.status, result.exit_code, result.state) == ("error", 2, "kept")
    assert result.error.name == "ExitStatus" and "unexpected EOF" in result.stderr
    result = bash(shared_session, "seq 400000")
    assert result.truncated and result.stdout.endswith("400000\n")


@pytest.mark.parametrize(
    ("language", "code"),
    [("bash", 'echo "$HOME"'), (None, "print(__import__('os').getenv('HOME'))")],
)
def test_environment_of_one_cell_is_put_back(shared_session, language, code):
    odd = "a'\"$(b)\té\n!"
    result = with_env(shared_session, code, {"HOME": odd}, language=language)
    assert result.stdout == f"{odd}\n"
    assert shared_session.run(code, language=language).stdout == "/tmp/home\n"


def test_interrupt_keeps_a_kernel_and_its_death_costs_only_its_own_variables(shared_session):
    shared_session.run("kept = 1")
    cell = running(shared_session, "x=1; echo started; sleep 987", language="bash")
    assert evaluate(shared_session, "kept") == 1  # it does not wait for the other kernel
    shared_session.interrupt()
    assert (cell.result().status, cell.result().state) == ("interrupted", "kept")

    result = bash(shared_session, "echo $x; exit 3")
    assert (result.status, result.exit_code, result.stdout) == ("crashed", 3, "1\n")
    assert (result.state, result.workspace) == ("lost", "kept")
    assert "the bash kernel exited with code 3" in result.notice

    assert bash(shared_session, f"{detached(876)}; echo $x").stdout == "\n"
    result = bash(shared_session, "sleep 876", timeout=0.2)
    assert (result.status, result.state) == ("timeout", "lost")
    assert "876" not in shared_session.exec("cat /proc/[0-9]*/cmdline").stdout
    after = shared_session.run("kept")
    assert (after.value, after.state, after.notice) == ("1", "kept", None)


def test_bash_cell_does_not_end_before_its_command_does(shared_session):
    def cancelled(code):
        job = shared_session.submit(code, language="bash")
        next(job.outputs())
        job.cancel()
        return job.result()

    result = cancelled("x=1; (trap 'trap - INT' INT; echo started; while :; do sleep 9; done)")
    assert (result.status, result.state) == ("interrupted", "kept")
    assert bash(shared_session, "echo $x").stdout == "1\n"
    assert bash(shared_session, "(exit 7)").exit_code == 7

    result = cancelled("trap '' INT; echo started; sleep 987")
    assert (result.status, result.state) == ("interrupted", "lost")


def test_python_context_is_a_whole_kernel_with_the_same_causes_of_death(pool):
    with pool.lease(tools={"double": lambda n: 2 * n}) as session:
        session.run("x = 'main'; import random")
        context = session.context(cwd="/tmp")
        assert value_of(context.run("import os, random; 'x' in globals(), os.getcwd()")) == (
            False,
            "/tmp",
        )
        assert context.run("random.random()").value != session.run("random.random()").value
        assert value_of(context.run("tools.double(4)")) == 8
        for code, status, said in [(SEGFAULT, "crashed", "SIGSEGV"), (BLOW_UP, "oom", "512 MiB")]:
            result = context.run(code)
            assert (result.status, result.state) == (status, "lost") and said in result.notice

        cell = running(context, "y = 1\n" + SLEEP)
        context.restart()
        assert cell.result().status == "interrupted"
        result = context.run("y")
        assert (result.error.name, result.notice) == ("NameError", None)
        assert evaluate(session, "x") == "main"


def test_loss_of_the_sandbox_names_the_other_kernels_and_reaches_their_cells(session):
    bash(session, "x=1")
    busy = running(session.context("bash"), "echo started; sleep 987")
    cell = session.run(LOOP, timeout=0.2)
    assert "other kernels are gone: bash." in cell.notice
    assert (busy.result().status, busy.result().state) == ("interrupted", "lost")
    assert "main Python kernel had to be killed" in busy.result().notice

    result = bash(session, "echo $x")
    assert (result.status, result.stdout, result.state) == ("ok", "\n", "lost")
    assert bash(session, "true").state == "kept"
    cells = [cell.source for cell in session.notebook().cells]
    assert cells[0] == "%%bash\nx=1"


def test_language_that_the_image_lacks_is_an_error_and_leaves_nothing(shared_session):
    job = shared_session.submit("1", language="cobol")
    job.cancel()
    assert job.result().status == "interrupted"
    assert "cobol" not in [context.id for context in shared_session.contexts()]
    before = [context.id for context in shared_session.contexts()]
    with pytest.raises(ValueError, match=r"no kernel for r; .*--base IMAGE"):
        shared_session.context("R")
    with pytest.raises(ValueError, match="no kernel for cobol"):
        shared_session.run("1", language="cobol")
    with pytest.raises(FileNotFoundError):
        shared_session.context(cwd="nowhere")
    assert [context.id for context in shared_session.contexts()] == before
    assert shared_session.languages() == ["bash", "python"]
