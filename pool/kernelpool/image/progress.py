"""Shows on stderr what a build is doing: live on a terminal, as plain lines anywhere else."""

from __future__ import annotations

import time

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TaskID, TextColumn, TimeElapsedColumn


class Display:
    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        self._live = self._console.is_terminal and not self._console.is_dumb_terminal
        self._steps = Progress(
            SpinnerColumn(finished_text="✓"),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False),
            TextColumn("{task.fields[detail]}", markup=False, style="dim"),
            console=self._console,
            # The build runs in a thread of someone else's program, whose streams are its own.
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._current: TaskID | None = None
        self._started = time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def say(self, text: str) -> None:
        self._console.print(f"kernelpool: {text}", soft_wrap=True)

    def step(self, title: str) -> None:
        if not self._live:
            self.say(f"{title} ...")
            return
        self._finish_step()
        self._current = self._steps.add_task(title, total=1, detail="")
        self._steps.start()

    def detail(self, text: str) -> None:
        if self._current is not None:
            self._steps.update(self._current, detail=text)

    def close(self, succeeded: bool) -> None:
        if self._current is not None:
            if succeeded:
                self._finish_step()
            self._steps.stop()
            self._current = None

    def _finish_step(self) -> None:
        if self._current is not None:
            self._steps.update(self._current, completed=1, detail="")
