"""What all commands share: help, errors, reading text and showing output."""

import importlib.metadata
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from kernelpool import KernelPoolError
from kernelpool.cli import prune
from kernelpool.cli.commands import COMMANDS
from kernelpool.cli.demo.steps import new_folder
from kernelpool.cli.errors import needs_extra
from kernelpool.cli.terminal import Printer
from kernelpool.decoding import decode


def test_version(cli):
    assert cli("--version") == (0, f"kernelpool {importlib.metadata.version('kernelpool')}\n", "")


@pytest.mark.parametrize("name", [name for name, _ in COMMANDS])
def test_each_command_is_listed_and_has_help(cli, name):
    assert f" {name} " in cli().out
    code, out, _ = cli(name, "--help")
    assert code == 0 and f"kernelpool {name}" in out
    assert "bool" not in out


def test_help_lists_the_commands_in_order_and_gives_switches_no_value(cli):
    out = cli().out
    places = [out.index(f"│ {name} ") for name, _ in COMMANDS]
    assert places == sorted(places)
    assert "bool" not in out + cli("image", "build", "--help").out


def test_help_loads_nothing_slow_or_optional():
    script = "import sys; from kernelpool.cli import main; main(['--help']); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()[-1]
    slow = {"docker", "zmq", "jupyter_client", "nbformat", "IPython", "fastapi", "mcp", "httpx"}
    assert "typer" in loaded.split()
    assert slow & set(loaded.split()) == set()


def test_a_misspelt_command(cli):
    assert cli("rnu").is_error(2, "rnu", "kernelpool --help")


def test_a_fault_of_our_own_is_one_line_unless_the_traceback_is_asked_for(cli, monkeypatch):
    monkeypatch.setattr(prune, "_sweep", lambda *_: 1 / 0)
    assert cli("prune").is_error(125, "ZeroDivisionError", "KERNELPOOL_DEBUG=1")
    monkeypatch.setenv("KERNELPOOL_DEBUG", "1")
    with pytest.raises(ZeroDivisionError):
        cli("prune")


def test_a_missing_extra_gives_the_command_that_adds_it():
    command = f'{shlex.quote(sys.executable)} -m pip install "kernelpool[server]"'
    message = f"needs no_such_package.*{re.escape(command)}"
    with pytest.raises(KernelPoolError, match=message), needs_extra("server"):
        importlib.import_module("no_such_package.part")


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("head", "encoding"),
    [
        ("", "utf-8"),
        ("", "utf-8-sig"),
        ("", "utf-16"),
        ("", "utf-32"),
        ("# coding: utf-8\n", "utf-16"),
        ("# -*- coding: cp1252 -*-\n", "cp1252"),
        ("#!/usr/bin/env python\n# vim: set fileencoding=latin-1 :\n", "latin-1"),
        ("# é\n# coding: latin-1, for é\n", "latin-1"),
        ("\n# coding: cp1252\n", "cp1252"),
        ("x = 1\n# coding: ascii\n", "utf-8"),
    ],
)
def test_scripts_read_the_same_however_they_were_saved(head, encoding, newline):
    script = f"{head}print('é')\n"
    assert decode(script.replace("\n", newline).encode(encoding), "s.py") == script


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"x = 1\nprint('\xe9')", "line 2, is not utf-8"),
        (b"# coding: klingon\n", "unknown encoding klingon"),
        ("x = 1".encode("utf-16-le"), "NUL"),
    ],
)
def test_an_encoding_is_never_guessed(data, message):
    with pytest.raises(ValueError, match=message):
        decode(data, "s.py")


def test_a_colour_that_is_cut_in_two_leaves_nothing_behind(capsys):
    text = "a\x1b[1;31mb\x1b[0m\rc"
    for cut in range(len(text)):
        printer = Printer()
        for piece in (text[:cut], text[cut:]):
            printer({"output_type": "stream", "name": "stdout", "text": piece})
        printer({"output_type": "execute_result", "data": {"text/plain": "2"}})
        assert capsys.readouterr().out == "ab\rc\n2\n"


def test_the_demo_writes_only_into_a_folder_that_did_not_exist(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("demo-output").mkdir()
    Path("demo-output-2").symlink_to("nowhere")
    assert [new_folder().name, new_folder().name] == ["demo-output-3", "demo-output-4"]
