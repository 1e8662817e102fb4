"""Each row of docs/reference/limits.md: inside the limit it works, and past it is refused."""

import errno

import pytest

from kernelpool import LimitExceeded, Limits, Pool
from support.cells import evaluate

MIB = 2**20
SMALL = Limits(memory="256m", workspace="4m", output=1000, rich_output=10_000)
HTML = "display({{'text/html': 'x' * {}}}, raw=True)"


@pytest.fixture(scope="module")
def small(pool_options):
    with Pool(**pool_options | {"limits": SMALL}) as pool, pool.lease() as session:
        yield session


def test_code_size(shared_session):
    assert evaluate(shared_session, "1 #".ljust(4 * MIB, "x")) == 1
    with pytest.raises(LimitExceeded, match=r"4 MiB.*session\.files"):
        shared_session.run("é #".ljust(4 * MIB, "x"))
    with pytest.raises(LimitExceeded, match="4 MiB"):
        Pool(setup="#" * (4 * MIB + 1))


def test_frame_size_on_the_way_in(small):
    with pytest.raises(LimitExceeded, match="too large to send"):
        small.run("\x01" * (4 * MIB))  # JSON spells each with six bytes
    assert small.run("1").state == "kept"


def test_file_size(small, tmp_path):
    small.files.write("f", bytes(4 * MIB))
    assert len(small.files.read("f")) == 4 * MIB
    small.files.remove("f")
    (tmp_path / "f").write_bytes(bytes(4 * MIB + 1))
    evaluate(small, "open('sparse', 'w').truncate(2**40)")
    for call in (
        lambda: small.files.write("f", bytes(4 * MIB + 1)),
        lambda: small.files.upload(tmp_path / "f"),
        lambda: small.files.upload(tmp_path),
        lambda: small.files.read("sparse"),
        lambda: small.files.download(".", tmp_path / "out"),
    ):
        with pytest.raises(LimitExceeded, match=r"the workspace holds 4 MiB.*limits\.disk"):
            call()
    assert [file.path for file in small.files.list()] == ["sparse"]
    assert not (tmp_path / "out").exists()
    small.files.remove("sparse")


def test_file_count(small, tmp_path):
    code = "import os; os.mkdir('many')\nfor n in range(10_000): open(f'many/{n}', 'w').close()"
    result = small.run(code)
    assert len(result.files) == len(small.files.list()) == 9_999
    assert "10,000 files" in result.notice and "limits.disk" in result.notice
    with pytest.raises(OSError, match=r"Remove files, or raise limits\.disk") as caught:
        small.files.write("one-more", "")
    assert caught.value.errno == errno.ENOSPC
    small.files.remove("many")

    for n in range(10_000):
        (tmp_path / str(n)).touch()
    with pytest.raises(LimitExceeded, match="10,000 files"):
        small.files.upload(tmp_path)
    assert small.files.list() == []


def test_path_length(small, tmp_path):
    longest = "p/" * 511 + "ab"
    small.files.write(longest, "x")
    assert small.files.read(longest) == b"x"
    for path in (longest + "c", "n" * 256):
        with pytest.raises(OSError, match=r"long") as caught:
            small.files.write(path, "x")
        assert caught.value.errno == errno.ENAMETOOLONG

    assert small.run(f"open({longest + 'c'!r}, 'w').close()").files == []
    assert [file.path for file in small.files.list()] == [longest]
    with pytest.raises(LimitExceeded, match="too long a path"):
        small.files.download(".", tmp_path)
    evaluate(small, "import os; assert os.system('rm -r p') == 0")


def test_printed_text(small):
    exact = small.run("print('x' * 999)")
    assert (len(exact.stdout), exact.truncated, exact.notice) == (1000, False, None)
    over = small.run("print('a' * 500 + 'b' * 77 + 'c' * 499)")
    assert over.stdout == "a" * 500 + "\n[… 77 bytes cut …]\n" + "c" * 499 + "\n"
    assert over.truncated
    assert "1000 bytes" in over.notice


def test_value_and_error_are_shortened_and_never_dropped(small):
    noise = "print('x' * 5000)\nfor _ in range(50): display('y' * 100)\n"
    result = small.run(noise + "'<' + 'v' * 5000 + '>'")
    assert (result.value[:2], result.value[-2:], result.truncated) == ("'<", ">'", True)
    assert len(result.value) < 1100
    result = small.run(noise + "raise KeyError('k' * 5000)")
    assert (result.error.name, result.truncated) == ("KeyError", True)
    assert len(result.error.value) < 1100


def test_rich_output(small):
    result = small.run("\n".join(HTML.format(size) for size in (6000, 6000, 20_000, 1000)))
    kept = [len(o["data"]["text/html"]) for o in result.outputs if "text/html" in o["data"]]
    assert (kept, result.truncated) == ([6000, 1000], True)
    assert "2 displayed items did not fit" in result.notice


def test_display_of_too_much_text_names_the_limit_on_text(small):
    result = small.run("display('x' * 5000)")
    assert (result.outputs, result.truncated) == ([], True)
    assert result.notice.startswith("1 displayed item did not fit the limits of 1000 bytes of text")


def test_output_count(shared_session):
    result = shared_session.run("for n in range(10_050): display({'a/b': ''}, raw=True)\n'end'")
    assert (result.status, result.value, result.truncated) == ("ok", "'end'", True)
    assert len(result.outputs) == 10_001
    assert "50 displayed items" in result.notice


def test_json_depth_and_breadth(small, shared_session):
    code = "deep = 1\nfor _ in range(100): deep = [deep]\n"
    (output,) = small.run(code + "display({'application/json': deep}, raw=True)").outputs
    assert str(output["data"]["application/json"]) == "[" * 62 + "None" + "]" * 62
    result = shared_session.run("display({'application/json': [0] * 1_300_000}, raw=True)")
    assert (result.status, result.outputs, result.truncated) == ("ok", [], True)


def test_variable_count(shared_session):
    evaluate(shared_session, "globals().update({f'v{n}': n for n in range(1200)})")
    assert len(shared_session.variables()) == 1000


def test_cells_kept_for_the_notebook(small):
    for n in range(1001):
        small.run(f"# {n}")
    note, *cells = small.notebook().cells
    assert [cell.source for cell in cells] == [f"# {n}" for n in range(1, 1001)]
    assert "left out" in note.source


def test_key_length(pool):
    assert pool.get("é" * 256) is None
    with pytest.raises(ValueError, match="1 to 256"):
        pool.get("é" * 257)
