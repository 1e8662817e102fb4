"""`kernelpool run` on real containers."""

import io
import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

pytestmark = pytest.mark.usefixtures("leaves_nothing")


def start(code):
    command = [sys.executable, "-m", "kernelpool", "run", "--timeout=200", "-c", code]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def created_since(daemon, moment):
    events = daemon.client.events(f"{moment:f}", f"{time.time():f}", {"event": "create"}, True)
    return len(list(events))


def test_code_runs_in_one_bare_sandbox(cli, own_daemon):
    began = time.time()
    code = "import os, sys; print('oh', file=sys.stderr); os.getuid(), 'pandas' in sys.modules"
    assert cli("run", "-c", code) == (0, "(10001, False)\n", "oh\n")
    assert created_since(own_daemon, began) == 1


def test_shell_script_is_known_by_its_name(cli, tmp_path):
    (script := tmp_path / "job.sh").write_text('echo "$0" $((6 * 7)); exit 3')
    assert cli("run", str(script)) == (3, "job.sh 42\n", "")


def test_timeout_gives_124_and_starts_no_replacement(cli, own_daemon):
    began = time.time()
    code, _, err = cli("run", "--timeout", "0.5", "-c", "while True: pass")
    assert code == 124
    assert "Timeout" in err and "0.5 s" in err and "--timeout" in err
    assert created_since(own_daemon, began) == 1


def test_oom_gives_137_and_json_from_standard_input(cli, monkeypatch):
    script = b"print('\\x1b[2J\\x9b', flush=True)\nx = b'x' * 400_000_000"
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(script)))
    code, out, err = cli("run", "-", "--memory", "128m", "--json")
    result = json.loads(out)
    assert (code, err, result["status"], result["stdout"]) == (137, "", "oom", "\x1b[2J\x9b\n")
    assert "128 MiB" in result["notice"]
    assert out.isascii() and out.strip().isprintable()


@pytest.mark.parametrize(
    ("argument", "expected"), [("3", (3, "")), ("256", (255, "")), ("'no'", (1, "no\n"))]
)
def test_sys_exit_gives_its_code_and_a_failure_never_wraps_to_success(cli, argument, expected):
    code, _, err = cli("run", "-c", f"import sys; sys.exit({argument})")
    assert (code, err) == expected


def test_no_escape_reaches_the_terminal_by_any_route(cli):
    code = r"""
import os
from IPython.display import display
evil = "<\x1b]0;title\x07\x1b[2J\x9b\x1b\x1b\x08>"
print(evil)
os.write(2, evil.encode())
display({"text/plain": evil}, raw=True)
open(evil, "w").close()
raise ModuleNotFoundError(repr("x")[:-1] + evil + "'")
"""
    code, out, err = cli("run", "-c", code, "--output", "out")
    assert (code, out) == (1, "<>\n<>\n")
    assert "Traceback" in err and "not installed" in err and "Saved in out: <>" in err
    assert err.replace("\n", "").isprintable()


def test_a_script_from_powershell_runs_as_a_script_with_its_inputs_and_settings(cli, monkeypatch):
    script = """import argparse, pathlib, os, sys
if __name__ == "__main__":
    here = pathlib.Path(__file__).parent
    print(argparse.ArgumentParser().prog, (here / "a b.txt").read_text(), open("lib/b").read())
    print(repr('''é
'''), os.environ["WHO"], os.listdir("/data"), greeting, "wave" in sys.modules)
"""
    Path("work/lib").mkdir(parents=True)
    Path("work/it's.py").write_text(script, encoding="utf-16", newline="\r\n")
    Path("work/lib/b").write_text("two")
    Path("a b.txt").write_text("one")
    Path("work/k.toml").write_text(
        'setup = "greeting = 1"\npreload = ["wave"]\nwarm = 5\nmounts = { lib = "/data" }'
    )
    monkeypatch.chdir("work")
    monkeypatch.setenv("KERNELPOOL_ENV", "WHO=me")
    outcome = cli("run", "it's.py", "--input", "../a b.txt", "--input=lib", "--config", "k.toml")
    assert outcome == (0, "it's.py one two\n'é\\n' me ['b'] 1 True\n", "")


def test_output_gets_what_the_code_made_or_changed_and_its_plots(cli):
    Path("same.txt").write_text("same")
    Path("edited.txt").write_text("old")
    code = """
import os, matplotlib.pyplot as plt
os.makedirs("deep/er")
open("edited.txt", "w").write("new")
open("plot-1.png", "w").write("mine")
never_closed = open("deep/er/log.txt", "w")
never_closed.write("buffered")
plt.plot([1, 2]);
"""
    arguments = ("--input", "same.txt", "--input", "edited.txt", "--output", "a/out")
    assert cli("run", "-c", code, *arguments).code == 0
    found = {
        str(path.relative_to("a/out")): path.read_bytes()[:8]
        for path in Path("a/out").rglob("*")
        if path.is_file()
    }
    assert found == {
        "edited.txt": b"new",
        "plot-1.png": b"mine",
        "deep/er/log.txt": b"buffered",
        "plot-2.png": b"\x89PNG\r\n\x1a\n",
    }
    assert Path("edited.txt").read_text() == "old"


def test_output_keeps_the_work_done_before_a_crash(cli):
    code = "import os; open('half.txt', 'w').write('half'); os.kill(os.getpid(), 11)"
    assert cli("run", "-c", code, "--output", "out").code == 139
    assert Path("out/half.txt").read_text() == "half"


def test_output_stays_inside_its_folder_and_within_the_workspaces_size(cli):
    for folder in ("out/.git", "elsewhere"):
        Path(folder).mkdir(parents=True)
    Path("out/.git/config").write_text("mine")
    Path("out/link").symlink_to("../elsewhere")
    Path("out/other").symlink_to("../elsewhere")
    code = """
import os
os.mkdir(".git"), os.mkdir("link"), os.symlink("/etc/passwd", "passwd")
for name in (".git/config", "link/file", "other", "zz-good"):
    open(name, "w").write("theirs")
for name in ("sparse-1", "sparse-2", "sparse-3"):
    open(name, "w").truncate(1_500_000)
"""
    code, _, err = cli("run", "-c", code, "--output", "out", "--workspace", "2m")
    assert code == 125
    assert "Could not save 4 files" in err and "Hidden files are not saved: .git/config" in err
    assert Path("out/.git/config").read_text() == "mine"
    assert list(Path("elsewhere").iterdir()) == []
    names = {path.name for path in Path("out").iterdir()}
    assert names == {".git", "link", "other", "sparse-1", "zz-good"}


def test_without_output_the_user_hears_what_was_not_kept(cli):
    code, _, err = cli("run", "-c", "open('report.txt', 'w').close()")
    assert code == 0
    assert "1 file" in err and "--output" in err
    assert list(Path().iterdir()) == []


def test_output_streams_and_ctrl_c_ends_quietly_with_130():
    with start("import time; print('begun'); time.sleep(200)") as process:
        assert process.stdout.readline() == "begun\n"
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=60) == ("", "")
    assert process.returncode == 130


def test_a_reader_that_leaves_ends_the_run_quietly():
    with start("import time\nwhile True: print('y'); time.sleep(0.01)") as process:
        assert process.stdout.readline() == "y\n"
        process.stdout.close()
        assert process.wait(60) == 141
        assert process.stderr.read() == ""
