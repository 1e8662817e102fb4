"""The places where models expect to write, and jobs in the background."""

import pytest

from support.cells import evaluate


def test_mnt_data_is_the_workspace_in_code_and_in_file_calls(shared_session):
    files = shared_session.files
    files.write("/mnt/data/in/rain.txt", "4 mm")
    result = shared_session.run("import shutil; shutil.copy('/mnt/data/in/rain.txt', '/mnt/data')")
    assert ([file.path for file in result.files], result.notice) == (["rain.txt"], None)
    assert files.read("/mnt/data/rain.txt") == b"4 mm"
    assert files.list("/mnt/data") == files.list()
    files.remove("/mnt/data/in")
    assert evaluate(shared_session, "import os; os.path.exists('in')") is False


@pytest.mark.parametrize("path", ["/mnt/data/../x", "/mnt/database/x", "/mnt"])
def test_file_calls_reach_nothing_else_in_mnt(shared_session, path):
    with pytest.raises(PermissionError, match="leaves /workspace"):
        shared_session.files.write(path, "")


def test_mounts_at_mnt_data_and_in_the_images_home_are_where_they_were_put(make_pool, tmp_path):
    for name in ("a", "b"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "given").write_text(name)
    mounts = {tmp_path / "a": "/mnt/data", tmp_path / "b": "/home/sandbox"}
    with make_pool(mounts=mounts, warm=0).lease() as session:
        code = """
import os, pathlib
pathlib.Path("made").write_text("x")
os.listdir("/mnt/data"), os.listdir(), (pathlib.Path.home() / "given").read_text()
"""
        assert evaluate(session, code) == (["given"], ["made"], "b")


def test_home_is_scratch_space_and_the_images_home_stays_read_only(shared_session):
    code = """
import os
os.makedirs(os.path.expanduser("~/.config/tool"))
os.stat(os.path.expanduser("~")).st_dev == os.stat("/tmp").st_dev
"""
    assert evaluate(shared_session, code) is True
    result = shared_session.run("open('/home/sandbox/notes', 'w')")
    assert "read-only" in result.notice
    assert "/tmp" not in result.notice


@pytest.mark.parametrize(
    "line, named",
    [
        ("echo 1 > /tmp/totals.csv", "/tmp/totals.csv."),
        ("echo 1 > ~/report.md", "/tmp/home/report.md."),
        ("mkdir /tmp/out; seq 5 | split -l 1 - /tmp/out/", "/tmp/out/ac and 2 more."),
    ],
)
def test_result_outside_the_workspace_is_pointed_out_once(shared_session, line, named):
    notice = shared_session.run(f"!{line}").notice
    assert named in notice
    assert "Save results in /workspace" in notice
    assert shared_session.run("1").notice is None


@pytest.mark.parametrize(
    "line",
    [
        "echo 1 > /tmp/gone.csv; rm /tmp/gone.csv",
        "echo 1 > /tmp/kept.csv; cp /tmp/kept.csv .",
        "mkdir ~/.tool; echo 1 > ~/.tool/state.json",
    ],
)
def test_scratch_work_brings_no_notice(shared_session, line):
    assert shared_session.run(f"!{line}").notice is None


@pytest.mark.parametrize("rest", ["", " echo started"])
def test_background_job_outlives_its_cell_and_can_still_print(shared_session, rest):
    job = "(until rm go 2>/dev/null; do sleep 0.01; done; echo late && touch done)"
    result = shared_session.run(f"!{job} &{rest}")
    assert (result.status, result.stdout.split()) == ("ok", rest.split()[1:])
    code = """
import os, time
open("go", "w").close()
while not os.path.exists("done"): time.sleep(0.01)
os.remove("done")
"""
    printed = shared_session.run(code).stdout
    while not printed:
        printed = shared_session.run("0").stdout
    assert printed == "late\n"
