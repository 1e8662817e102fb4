"""Where the shell's cells and answers come from: a keyboard, or a pipe."""

from __future__ import annotations

import contextlib
import getpass
import re
import select
import sys
from collections.abc import Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.lexers import PygmentsLexer
from pygments.lexers.python import PythonLexer

from ..errors import KernelPoolError
from ..text import without_escapes
from .driver import END_OF_INPUT, Driver
from .sanitize import Content

_MAX_MATCHES = 500


def _indent(driver: Driver, code: str) -> str | None:
    """How the next line begins, or None if the code can run as it is."""
    reply = driver.ask("is_complete", code=code)
    return " " * min(len(reply["indent"]), 80) if reply["status"] == "incomplete" else None


class Pipe:
    """Lines are read as if typed: a blank one ends a block, and input() takes the next."""

    interactive = False

    def __init__(self, driver: Driver) -> None:
        self._driver = driver

    def cell(self) -> str | None:
        lines: list[str] = []
        while (line := self._line()) is not None:
            lines.append(line)
            if _indent(self._driver, "\n".join(lines)) is None:
                break
        return "\n".join(lines) if lines else None

    def answer(self, question: Content) -> str:
        print(without_escapes(question["prompt"]), end="", flush=True)
        return END_OF_INPUT if (line := self._line()) is None else line

    def _line(self) -> str | None:
        line = sys.stdin.buffer.readline() if sys.stdin else b""
        try:
            return line.decode("utf-8-sig").rstrip("\r\n") if line else None
        except UnicodeDecodeError:
            raise ValueError("Standard input is not UTF-8 text. Save it as UTF-8.") from None


class Keyboard(Completer):
    """History lasts as long as the shell: what is typed into a sandbox leaves no file behind."""

    interactive = True

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        keys = KeyBindings()
        keys.add("enter")(self._on_enter)
        keys.add("tab", filter=Condition(self._in_margin))(self._on_tab)
        self._prompt: PromptSession[str] = PromptSession(
            multiline=True,
            key_bindings=keys,
            completer=self,
            complete_while_typing=False,
            enable_history_search=True,
            lexer=PygmentsLexer(PythonLexer),
            prompt_continuation=lambda width, *_: "...: ".rjust(width),
        )

    def cell(self) -> str | None:
        while True:
            try:
                return self._prompt.prompt([("ansigreen", f"In [{self._driver.count + 1}]: ")])
            except KeyboardInterrupt:
                continue
            except EOFError:
                return None

    def answer(self, question: Content) -> str:
        prompt = without_escapes(question["prompt"])
        try:
            if question["password"]:
                return getpass.getpass(prompt or "Password: ")
            print(prompt, end="", flush=True)
            # A Ctrl-C that comes just before a blocking read does not end that read.
            while not select.select([sys.stdin], [], [], 0.1)[0]:
                pass
            return input()
        except EOFError:
            return END_OF_INPUT

    def get_completions(self, document: Document, _: CompleteEvent) -> Iterator[Completion]:
        cursor = document.cursor_position
        with contextlib.suppress(KernelPoolError):  # the next cell will say what is wrong
            reply = self._driver.ask("complete", code=document.text, cursor_pos=cursor)
            start = min(max(reply["cursor_start"], 0), cursor)
            for match in reply["matches"][:_MAX_MATCHES]:
                if match.isprintable():
                    yield Completion(match, start - cursor)

    def _in_margin(self) -> bool:
        return not self._prompt.default_buffer.document.current_line_before_cursor.strip()

    def _on_tab(self, event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("    ")

    def _on_enter(self, event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if buffer.complete_state and buffer.complete_state.current_completion:
            buffer.complete_state = None  # take the choice, and go on typing
            return
        if not buffer.document.on_last_line and buffer.document.text_after_cursor.strip():
            buffer.newline()
            return
        indent = None
        with contextlib.suppress(KernelPoolError):
            indent = _indent(self._driver, buffer.text)
        if indent is None:
            buffer.text = re.sub(r"\n[ \t]*\Z", "", buffer.text)
            buffer.validate_and_handle()
        else:
            buffer.insert_text(f"\n{indent}")
