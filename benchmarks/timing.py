"""Clocks, medians and the rows of the report."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

Samples = list[float]


@dataclass(frozen=True)
class Row:
    measure: str
    value: float
    unit: str
    against: str = ""
    other: float | None = None  # the figure for `against`, in the same unit
    at_most: float | None = None  # the target: for the ratio if there is one, else for the value

    @property
    def judged(self) -> float:
        return self.value / self.other if self.other else self.value

    def line(self) -> str:
        other = f"{self.against}: {_figure(self.other)} {self.unit}" if self.other else ""
        ratio = f"{self.judged:.3f}" if self.other else ""
        target = ""
        if self.at_most is not None:
            verdict = "met" if self.judged <= self.at_most else "**missed**"
            target = f"≤ {self.at_most:g}{'' if self.other else ' ' + self.unit}: {verdict}"
        value = f"{_figure(self.value)} {self.unit}".strip()
        return f"| {self.measure} | {value} | {other} | {ratio} | {target} |"


HEADER = "| measure | figure | compared with | ratio | target |\n| --- | --- | --- | --- | --- |"


def _figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def milliseconds(work: Callable[..., object], *arguments: Any) -> float:
    started = time.perf_counter()
    work(*arguments)
    return (time.perf_counter() - started) * 1000


def median(samples: Samples) -> float:
    return statistics.median(samples)


def p99(samples: Samples) -> float:
    return sorted(samples)[math.ceil(len(samples) * 0.99) - 1]


def interleaved(
    runners: Mapping[str, Callable[[str], object]], cell: Callable[[int], str], rounds: int
) -> dict[str, Samples]:
    """Each runner gets the same cell in turn, so that a slow moment hits them all."""
    samples: dict[str, Samples] = {name: [] for name in runners}
    for number in range(rounds):
        for name, run in runners.items():
            samples[name].append(milliseconds(run, cell(number)))
    return samples


def status_field(pid: int | str, name: str) -> int:
    """A size from /proc/PID/status, in bytes."""
    with open(f"/proc/{pid}/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith(f"{name}:"))
