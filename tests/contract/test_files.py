"""Files, in and out of /workspace."""

import random

import pytest

from kernelpool import FileInfo
from support.cells import evaluate


@pytest.fixture
def files(shared_session):
    return shared_session.files


def test_written_file_is_in_the_working_directory_and_importable(shared_session, files):
    files.write("written_module.py", "WORD = 'größe'")
    result = shared_session.run("import os, written_module; os.getcwd(), written_module.WORD")
    assert result.value == "('/workspace', 'größe')"
    assert result.files == []


def test_result_names_the_files_that_the_cell_changed(shared_session, files):
    files.write("untouched.txt", "old")
    result = shared_session.run("with open('made.txt', 'w') as f: f.write('abc')")
    assert result.files == [FileInfo("made.txt", 3)]
    assert files.read("made.txt") == files.read("/workspace/made.txt") == b"abc"
    assert shared_session.run("1").files == []


@pytest.mark.parametrize("size", [0, 3_000_001])
def test_bytes_come_back_unchanged(files, size):
    data = random.Random(size).randbytes(size)
    files.write("round/trip.bin", data)
    assert files.read("round/trip.bin") == data


@pytest.mark.parametrize("name", ["résumé 2024 (final).csv", "a%2Fb?c#d&e+f", "-rf", "$(x);'\""])
def test_any_name_stays_a_name(shared_session, files, name):
    files.write(f"names/{name}", name)
    assert evaluate(shared_session, f"open({'names/' + name!r}).read()") == name
    assert files.read(f"names/{name}") == name.encode()
    files.remove(f"names/{name}")
    assert files.list("names") == []


def test_file_goes_up_and_comes_down(files, tmp_path):
    (tmp_path / "sales.csv").write_text("a,b\n")
    files.upload(tmp_path / "sales.csv")
    files.upload(tmp_path / "sales.csv", "in/copy.csv")
    assert files.read("sales.csv") == b"a,b\n"
    assert files.download("in/copy.csv", tmp_path / "back.csv") == tmp_path / "back.csv"
    assert (tmp_path / "back.csv").read_text() == "a,b\n"


def test_folder_goes_up_and_comes_down(files, tmp_path):
    (tmp_path / "tree/sub").mkdir(parents=True)
    (tmp_path / "tree/a.txt").write_text("a")
    (tmp_path / "tree/sub/b.txt").write_text("bb")
    files.upload(tmp_path / "tree")
    assert files.list("tree") == [FileInfo("tree/a.txt", 1), FileInfo("tree/sub/b.txt", 2)]
    assert files.list("tree", recursive=False)[1] == FileInfo("tree/sub", 0, is_dir=True)
    files.download("tree", tmp_path / "back")
    assert (tmp_path / "back/a.txt").read_text() == "a"
    assert (tmp_path / "back/sub/b.txt").read_text() == "bb"
    files.remove("tree")
    with pytest.raises(FileNotFoundError):
        files.list("tree")


def test_mistakes_raise_the_built_in_kinds(files, tmp_path):
    files.write("folder/file", "")
    for call in (files.read, files.remove, lambda path: files.download(path, tmp_path / "x")):
        with pytest.raises(FileNotFoundError, match="absent"):
            call("absent")
    with pytest.raises(FileNotFoundError, match="absent"):
        files.upload(tmp_path / "absent")
    with pytest.raises(IsADirectoryError):
        files.read("folder")
    with pytest.raises(NotADirectoryError):
        files.write("folder/file/below", "")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("path", ["../x", "/tmp/x", "a/../../x", "/workspace-2/x"])
def test_path_that_leaves_the_workspace_is_refused(files, path):
    for call in (files.read, files.list, files.remove, lambda path: files.write(path, "")):
        with pytest.raises(PermissionError, match="/workspace"):
            call(path)


def test_link_out_of_the_workspace_is_not_followed(shared_session, files, tmp_path):
    code = "import os; open('/tmp/outside', 'w').write('x'); os.mkdir('links')\n"
    evaluate(shared_session, code + "os.symlink('/tmp/outside', 'links/out')")
    with pytest.raises(PermissionError):
        files.read("links/out")
    files.download("links", tmp_path)
    assert list(tmp_path.iterdir()) == []
