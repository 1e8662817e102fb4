"""The display on a terminal. The builds in test_build.py show the plain one."""

import os
import pty
import subprocess
import sys

SCRIPT = """
from kernelpool.image.progress import Display
display = Display()
display.step("Fetching [wheels]")
print("the caller's own output")
display.step("Installing")
display.close(succeeded=False)
"""


def test_a_terminal_shows_finished_steps_and_gets_its_cursor_back():
    ours, theirs = pty.openpty()
    with os.fdopen(ours, "rb", buffering=0) as terminal, os.fdopen(theirs, "wb") as stderr:
        done = subprocess.run(
            [sys.executable, "-c", SCRIPT],
            stdout=subprocess.PIPE,
            stderr=stderr,
            env={"TERM": "xterm", "LANG": "C.UTF-8"},
            check=True,
        )
        os.write(theirs, b"\0")
        shown = b""
        while not shown.endswith(b"\0"):
            shown += terminal.read(4096)

    first, second, after = shown.decode().split("\r\n")[-3:]
    assert "✓" in first and "Fetching [wheels]" in first
    assert "✓" not in second and "Installing" in second
    assert "\x1b[?25h" in after
    assert done.stdout == b"the caller's own output\n"
