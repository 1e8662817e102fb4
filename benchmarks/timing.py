"""Clocks, medians and the rows of the report."""

from __future__ import annotations

import math
import os
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from operator import ge, le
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
    at_least: float | None = None

    @property
    def judged(self) -> float:
        return self.value / self.other if self.other else self.value

    def line(self) -> str:
        other = f"{self.against}: {_figure(self.other)} {self.unit}".strip() if self.other else ""
        ratio = f"{self.judged:.3f}" if self.other else ""
        target = ""
        for sign, bound, meets in (("≤", self.at_most, le), ("≥", self.at_least, ge)):
            if bound is not None:
                wanted = f"{sign} {round(bound, 3):g} {'' if self.other else self.unit}".strip()
                target = f"{wanted}: {'met' if meets(self.judged, bound) else '**missed**'}"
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


def proc_size(file: str, name: str) -> int:
    """A size from a file such as /proc/meminfo, in bytes."""
    with open(f"/proc/{file}") as sizes:
        return next(int(line.split()[1]) * 1024 for line in sizes if line.startswith(f"{name}:"))


def machine_cpu_seconds() -> float:
    """What all processes and Linux itself have used, so an engine's daemons count too."""
    with open("/proc/stat") as stat:
        user, nice, system, _, _, irq, softirq = map(int, stat.readline().split()[1:8])
    return (user + nice + system + irq + softirq) / os.sysconf("SC_CLK_TCK")
