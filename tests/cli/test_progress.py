"""`kernelpool run` shows how far a large input or output has come."""

import sys

import pytest

from kernelpool.cli import progress


@pytest.mark.parametrize("is_terminal", [False, True])
def test_large_input_and_output_show_progress_and_small_ones_none(
    cli, tmp_path, monkeypatch, is_terminal
):
    monkeypatch.setattr(progress, "LARGE", 2**20)
    monkeypatch.setattr(progress, "LINE_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal, raising=False)
    (tmp_path / "[red]big").write_bytes(bytes(2 * 2**20))
    (tmp_path / "small").write_bytes(b"x")
    code = "_ = open('made', 'wb').write(bytes(3 * 2**20))"
    status, out, err = cli("run", "-c", code, "--input=[red]big", "--input=small", "--output=out")
    assert (status, out) == (0, "")
    assert "Copying [red]big" in err and "small" not in err
    shown = ("2.0/2.0 MiB", "3.0/3.0 MiB") if is_terminal else ("25% of 2 MiB", "100% of 3 MiB")
    assert all(text in err for text in shown), err
    assert (tmp_path / "out/made").stat().st_size == 3 * 2**20
