"""A sandbox that is lost: the true cause, the files that are carried over, and the next cell."""

import pytest

from support.cells import BLOW_UP, LOOP, PROCESSES, SEGFAULT, evaluate

STRAGGLER = "import subprocess; subprocess.Popen(['sleep', '601'], start_new_session=True)"


@pytest.fixture(scope="module")
def survivor(pool):
    """One conversation goes through every loss, which saves a start for each."""
    with pool.lease() as session:
        yield session


@pytest.mark.parametrize(
    ("code", "timeout", "status", "exit_code", "words"),
    [
        pytest.param(LOOP, 1, "timeout", 124, "1 s", id="timeout"),
        pytest.param("print('started')\n" + BLOW_UP, None, "oom", 137, "512 MiB", id="oom"),
        pytest.param("print('started')\n" + SEGFAULT, None, "crashed", 139, "SIGSEGV", id="segv"),
        pytest.param(
            "import os; print('started'); os.kill(os.getpid(), 9)",
            *(None, "crashed", 137, "SIGKILL"),
            id="sigkill",
        ),
    ],
)
def test_loss_is_told_truly_and_work_goes_on(survivor, code, timeout, status, exit_code, words):
    survivor.files.write("data/in.txt", words)
    evaluate(survivor, f"x = 1; open('out.txt', 'w').write({status!r}); {STRAGGLER}; None")
    first = survivor.sandbox_id

    result = survivor.run(code, timeout=timeout)
    assert (result.status, result.exit_code) == (status, exit_code)
    assert (result.state, result.workspace) == ("lost", "kept")
    assert result.stdout == "started\n"
    assert words in result.notice
    assert "the 2 files in /workspace were kept" in result.to_text()

    after = survivor.run("'x' in globals(), PREPARED, open('out.txt').read()")
    assert after.value == repr((False, "yes", status))
    assert (after.state, after.notice, after.files) == ("kept", None, [])
    assert survivor.files.read("data/in.txt") == words.encode()
    assert not any("601" in command for command in evaluate(survivor, PROCESSES))
    assert survivor.sandbox_id not in (None, first)


def test_reset_gives_a_fresh_empty_sandbox(survivor):
    evaluate(survivor, "x = 1; open('kept.txt', 'w').close()")
    first = survivor.sandbox_id
    survivor.reset()
    assert survivor.files.list() == []
    assert evaluate(survivor, "'x' in globals(), PREPARED") == (False, "yes")
    assert survivor.sandbox_id not in (None, first)
