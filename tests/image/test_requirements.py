"""Requirement files as people save them."""

import pytest

from kernelpool.image.requirements import gather

TEXT = "polars>=1.0  # déjà vu\n\n  xarray[io] \\\n  ==2025.1 ; python_version >= '3.10'\n"


def read(path, data):
    path.write_bytes(data)
    return [str(each) for each in gather([], [path]).packages]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_encodings_and_line_ends_read_alike(tmp_path, encoding, newline):
    assert read(tmp_path / "r.txt", TEXT.replace("\n", newline).encode(encoding)) == [
        "polars>=1.0",
        'xarray[io]==2025.1; python_version >= "3.10"',
    ]


def test_lines_that_powershell_appended_to_a_utf_8_file_are_refused_with_the_cause(tmp_path):
    with pytest.raises(ValueError, match="Save it as UTF-8"):
        read(tmp_path / "r.txt", b"polars\r\n" + "xarray\r\n".encode("utf-16-le"))


def test_included_files_are_found_beside_the_one_that_names_them(tmp_path):
    (tmp_path / "more").mkdir()
    (tmp_path / "more" / "a.txt").write_text("--requirement=b.txt")
    (tmp_path / "more" / "b.txt").write_text("xarray", encoding="utf-16")
    assert read(tmp_path / "r.txt", b"polars\n-r more/a.txt") == ["polars", "xarray"]


@pytest.mark.parametrize(
    "line, message",
    [
        ("numpy=1.26", "'numpy=1.26' is not a requirement"),
        ("-e .", "-e cannot be used"),
        ("--no-binary :all:", "--no-binary cannot be used"),
        ("mine @ file:///src/mine", "points at source code"),
        ("gone-1.0-py3-none-any.whl", "There is no wheel"),
        ("-r r.txt", "includes itself"),
        ("-r gone.txt", "Cannot read"),
        ("polars --hash=crc:00", "is not a requirement"),
    ],
)
def test_a_bad_line_is_refused_by_its_number(tmp_path, line, message):
    with pytest.raises(ValueError, match=rf"r\.txt, line 3: .*{message}"):
        read(tmp_path / "r.txt", f"polars\n# a comment\n{line}\n".encode())


@pytest.mark.parametrize("text", ["", "a b", "a; id", "a\n--no-index", "a @ file:///a\n-f.whl"])
def test_a_package_is_one_requirement_and_nothing_else(text):
    with pytest.raises(ValueError, match="is not a requirement"):
        gather([text], [])
