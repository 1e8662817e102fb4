"""The README's chart."""

from __future__ import annotations

from pathlib import Path

from .cells import BARE, GATEWAY, HTTP, LLM, ONE_SHOT, OURS
from .timing import Row

_KINDS = {
    OURS: "sandboxed, stateful",
    HTTP: "sandboxed, stateful",
    BARE: "no sandbox",
    GATEWAY: "no sandbox",
    LLM: "a container, stateful",
    ONE_SHOT: "sandboxed, no state",
}


def draw(rows: list[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    figures = {row.measure: row.value for row in rows}
    names = sorted(_KINDS, key=lambda name: -figures[f"{name}: median"])
    medians = [figures[f"{name}: median"] for name in names]
    figure = Figure(figsize=(8, 3.6), dpi=130, layout="constrained")
    axes = figure.subplots()
    colours = ["#0f766e" if name in (OURS, HTTP) else "#a8b1bd" for name in names]
    bars = axes.barh([f"{name}\n({_KINDS[name]})" for name in names], medians, 0.6, color=colours)
    labels = [
        f"{median:.3g} ms  (p99 {figures[f'{name}: p99']:.3g})"
        for name, median in zip(names, medians, strict=True)
    ]
    axes.bar_label(bars, labels, padding=5, fontsize=9)
    axes.set(xlim=(0, max(medians) * 1.33), xticks=[])
    axes.set_title("One small cell, from call to result (median)", loc="left", weight="bold")
    axes.tick_params(length=0, labelsize=9)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path)
