"""kernelpool shell, on a terminal and on a pipe."""

import os

import pexpect
import pytest

from kernelpool.cli import main


def test_a_person_at_a_terminal(programs):
    env = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    program = str(programs / "kernelpool")
    with pexpect.spawn(program, ["shell"], env=env, encoding="utf-8", timeout=120) as shell:

        def enter(number, keys, *expected):
            shell.expect_exact(f"In [{number}]:")
            shell.send(keys)
            for text in expected:
                shell.expect_exact(text)

        enter(1, "def double_it(n):\rm = n * 2\rreturn m\r\r")
        enter(2, "double_i\t")
        shell.expect("double_i(?s:.*?)(?<![0-9;?\\[])t")
        shell.send("(617)\r")
        shell.expect_exact("1234\r\n")
        enter(3, "\x1b[A\r", "1234\r\n")
        enter(4, "input('Wh' + 'o? ').upper()\r", "Who? ")
        shell.send("ada\r")
        shell.expect_exact("'ADA'")

        enter(5, "import time; print('sl' + 'eeping'); time.sleep(600)\r", "sleeping")
        shell.sendintr()
        shell.expect_exact("KeyboardInterrupt")
        enter(6, "input('Ag' + 'ain? ')\r", "Again? ")
        shell.sendintr()
        shell.expect_exact("KeyboardInterrupt")
        enter(7, "half a line\x03")
        shell.send("double_it(2222)\r")
        shell.expect_exact("4444")

        enter(8, "print('a\\x1b]0;title\\x07\\x1b[2Jb')\r", "ab\r\n")
        deaf = (
            "import signal; signal.signal(2, signal.SIG_IGN); print('de' + 'af'); time.sleep(600)"
        )
        enter(9, f"{deaf}\r", "deaf")
        shell.sendintr()
        shell.expect_exact("Ctrl-C again")
        shell.sendintr()
        shell.expect_exact("Variables and imports are gone")
        enter(10, "\x04")
        shell.expect(pexpect.EOF)
    assert shell.exitstatus == 0


@pytest.mark.parametrize("words", [["shell"], ["kernelspec", "install"]])
def test_help_shows_the_commands_own_defaults(words, capsys):
    assert main([*words, "--help"]) == 0
    shown = " ".join(capsys.readouterr().out.replace("│", " ").split())
    assert "may run. Default: 3600." in shown
    assert "Default: interrupt." in shown


def test_piped_lines_run_as_if_typed(command, tmp_path):
    (tmp_path / "n.txt").write_text("21")
    lines = [
        "\ufeffn = int(open('n.txt').read())",
        "def double(n):",
        "    return n * 2",
        "",
        "double(n)",
        "input('\\x1b[2JWho? ')",
        "Ada",
        "import not_installed",
        "import os; os._exit(3)",
        "for n in (1, 2):",
        "    print(n); assert n < 2",
    ]
    done = command("shell", "--input", tmp_path / "n.txt", input="\r\n".join(lines))
    assert done.stdout == "42\nWho? 'Ada'\n1\n2\n"
    assert "[kernelpool] The module 'not_installed'" in done.stderr
    assert done.stderr.count("exited with code 3") == 1
    assert done.returncode == 1
