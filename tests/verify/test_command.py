"""`kernelpool verify` and `kernelpool apparmor`, as a user runs them."""

import json
import os
import re
import subprocess

from kernelpool.cli import main
from kernelpool.verify.runner import CHECKS
from support.needs import need_program


def test_json_report_is_of_a_sandbox_with_the_users_settings(capsys, monkeypatch, tmp_path):
    (tmp_path / "data").mkdir(mode=0o755)
    (config := tmp_path / "pool.toml").write_text('memory = "200m"\npreload = []\noutput = 100\n')
    monkeypatch.setenv("KERNELPOOL_PIDS", "40")
    monkeypatch.setenv("MY_TOKEN", "meant to pass")
    before = dict(os.environ)
    flags = ["--json", "--config", str(config), "--open-files", "70", "--on-timeout", "interrupt"]
    flags += ["--mounts", f"{tmp_path}/data:/data", "--env", "MY_TOKEN=meant to pass"]
    code = main(["verify", *flags])
    report = json.loads(capsys.readouterr().out)
    assert [(f["wall"], f["state"]) for f in report["walls"]] == [(w, "holds") for w in CHECKS]
    assert (code, report["ok"]) == (0, True)
    evidence = {finding["wall"]: finding["evidence"] for finding in report["walls"]}
    assert "oom at 200 MiB" in evidence["memory"]
    assert "limit is 40" in evidence["processes"]
    assert "after 70 files" in evidence["open files"]
    assert "/data" in evidence["read-only root"]
    assert {"cgroup", "apparmor", "user namespace", "gvisor"} <= set(report["host"])
    assert dict(os.environ) == before


def test_missing_restriction_gives_exit_code_1_unless_it_is_waived(capsys, weaken):
    weaken(lambda _, host: host.update(PidsLimit=200))
    command = ["verify", "--preload", "none", "--memory", "128m", "--pids", "32"]
    assert main(command) == 1
    table = capsys.readouterr().out
    assert re.search(r"^processes +open +a cell started 32 more", table, re.M)
    assert re.search(r"^cgroup +v[12]$", table, re.M)
    assert table.endswith("16 of 17 controls hold. Open: processes.\n")

    assert main([*command, "--waive", "processes,noexec"]) == 0
    table = capsys.readouterr().out
    assert re.search(r"^processes +waived ", table, re.M)
    assert re.search(r"^noexec /tmp +holds +waived, but a program", table, re.M)
    assert table.endswith("Waived: processes.\n")


def test_sandbox_that_answers_nonsense_proves_nothing_and_cannot_steer_the_terminal(capsys):
    nonsense = r"""'kernelpool probe: {"uids": ["\\u001b[2J[/red]"], "gids": [1]}'"""
    setup = f"import subprocess; subprocess.run = lambda *_, **__: print({nonsense})"
    assert main(["verify", "--preload", "none", "--memory", "128m", "--setup", setup]) == 1
    table = capsys.readouterr().out
    assert re.findall(r"^(\S.*?)  +holds ", table, re.M) == ["uid", "deadline"]
    assert "[/red]" in table
    assert "\x1b" not in table


def test_printed_apparmor_profile_is_one_that_the_parser_takes(capsys):
    assert main(["apparmor"]) == 0
    parser = [need_program("apparmor_parser"), "--skip-kernel-load", "--skip-cache", "--names"]
    names = subprocess.check_output(parser, input=capsys.readouterr().out, text=True)
    assert names.split() == ["kernelpool"]
