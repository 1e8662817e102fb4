"""How the demo looks: each step with its time, its code, and what the model is told."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console, RenderableType
from rich.rule import Rule
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text

from ...errors import KernelPoolError
from ...result import Result, Status
from ...sync import Session

_WIDEST = 88


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # Rich's own answer is to exit with 1


class Display:
    def __init__(self) -> None:
        self._console = _Console(markup=False, highlight=False, emoji=False)
        self._console.width = min(self._console.width, _WIDEST)
        self._plain = self._console.options.ascii_only

    def heading(self, title: str) -> None:
        self._console.print()
        self._console.print(Rule(Text(title, "bold cyan"), align="left", style="cyan"))

    def paragraph(self, text: str, style: str = "") -> None:
        self._console.print()
        self._console.print(text, style=style)

    def detail(self, text: str) -> None:
        self._console.print(f"  {text}", soft_wrap=True)  # a path stays whole, to be copied

    @contextmanager
    def step(self, title: str) -> Iterator[None]:
        """Times its body, and then shows the title with that time."""
        started = time.perf_counter()
        yield
        seconds = time.perf_counter() - started
        taken = f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1000:.1f} ms"
        row = Table.grid(expand=True, padding=(0, 2))
        row.add_column(style="bold")
        row.add_column(style="green", justify="right", no_wrap=True)
        row.add_row(title, taken)
        self._console.print()
        self._console.print(row)

    def cell(
        self,
        session: Session,
        title: str,
        code: str,
        expect: Status = "ok",
        timeout: float | None = None,
    ) -> Result:
        with self.step(title):
            result = session.run(code, timeout=timeout)
        self._quote("code", Syntax(code, "python", theme="ansi_dark", word_wrap=True), "dim")
        style = "" if result.ok else "yellow"
        self._quote("told", Text(result.to_text(), style), style or "cyan")
        if result.status != expect:
            raise KernelPoolError(
                f"The step {title!r} ended as {result.status!r}, and not as {expect!r}. "
                "The demo needs an image with pandas and matplotlib, such as the default one."
            )
        return result

    def _quote(self, label: str, content: RenderableType, style: str) -> None:
        bar = "|" if self._plain else "│"
        options = self._console.options.update_width(max(self._console.width - 9, 20))
        for number, segments in enumerate(self._console.render_lines(content, options, pad=False)):
            line = Text.assemble(
                (f"  {'' if number else label:4} {bar} ", style),
                *((segment.text, segment.style or "") for segment in segments),
            )
            line.rstrip()
            self._console.print(line, soft_wrap=True)
