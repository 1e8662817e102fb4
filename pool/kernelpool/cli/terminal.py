"""Shows a cell's output as it comes. Nothing from a sandbox may steer the user's terminal."""

from __future__ import annotations

import re
import sys

from ..rendering import Page
from ..result import Output, Result
from ..text import without_escapes
from .errors import say

_UNFINISHED_ESCAPE = re.compile(r"\x1b(?:\[[0-?]{0,40})?\Z")
# Without the way back up, each redrawing of an inner bar would take a new line.
_NESTED_BAR = re.compile(r"\n{1,9}(\r[^\n\x1b]*)(?:\x1b\[A)+")
_LIMIT_FLAGS = {"timeout": "--timeout", "oom": "--memory"}


class Printer:
    """An `on_output` callback. It filters for a pipe too, which may well end on a terminal."""

    def __init__(self) -> None:
        self._held: dict[str, str] = {}  # by stream: the start of a colour that a frame cut in two
        self._mid_line: set[str] = set()

    def __call__(self, output: Output) -> None:
        if output["output_type"] == "stream":
            name = output["name"]
            text = self._held.pop(name, "") + output["text"]
            if unfinished := _UNFINISHED_ESCAPE.search(text):
                text, self._held[name] = text[: unfinished.start()], unfinished[0]
            self._write(name, _NESTED_BAR.sub(r"\1", text))
        elif output["output_type"] == "error":
            self._write_lines("stderr", _error_text(output))
        elif output["data"]:
            self._write_lines("stdout", Page([output]).text(2**30))

    def finish(self, result: Result) -> None:
        """After the cell: its notice, if it has one. That is for a model, which has no flags."""
        if result.notice:
            flag = _LIMIT_FLAGS.get(result.status)
            self.say(f"{result.notice} {flag} sets the limit." if flag else result.notice)

    def say(self, text: str) -> None:
        self.end_line("stderr")
        say(text)

    def _write_lines(self, name: str, text: str) -> None:
        if text:
            self.end_line(name)
            self._write(name, text.removesuffix("\n") + "\n")

    def end_line(self, name: str) -> None:
        # On a terminal the two streams share a line. Redirected, stdout stays as it was printed.
        for other in ("stdout", "stderr"):
            if other in self._mid_line and (other == name or sys.stdout.isatty()):
                self._write(other, "\n")

    def _write(self, name: str, text: str) -> None:
        if text := without_escapes(text):
            print(text, end="", file=getattr(sys, name), flush=True)
            self._mid_line.discard(name)
            if not text.endswith("\n"):
                self._mid_line.add(name)


def _error_text(error: Output) -> str:
    if error["ename"] == "SystemExit":  # as Python does: a message is printed, and a number is not
        return "" if re.fullmatch(r"-?\d+", error["evalue"]) else str(error["evalue"])
    lines = [line.removesuffix("\n") for line in error["traceback"]]
    return "\n".join(lines) or f"{error['ename']}: {error['evalue']}"
