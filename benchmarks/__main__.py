"""Runs the benchmarks and prints their rows as a Markdown table."""

from __future__ import annotations

import argparse
import multiprocessing
import os
import platform
import resource
from pathlib import Path

from . import (
    cells,
    chart,
    checkpoints,
    commands,
    density,
    disk,
    fairness,
    growth,
    large_files,
    lifecycle,
    replicas,
    throughput,
)
from .timing import HEADER

USUAL = (
    cells.small_cells,
    cells.heavy_cells,
    cells.first_cells,
    commands.commands,
    lifecycle.leases,
    lifecycle.cold_starts,
    lifecycle.files,
    large_files.large_upload,
    large_files.beside_files,
    density.idle,
    throughput.throughput,
    density.service_load,
    fairness.fairness,
    replicas.forwarding,
    checkpoints.checkpoints,
    checkpoints.store,
    growth.tenfold,
    disk.disk_caps,
    disk.disk_handover,
    density.crowd,
)
ON_REQUEST = (checkpoints.sleepers, density.crowd_embedded)
PARTS = {part.__name__: part for part in (*USUAL, *ON_REQUEST)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "parts", nargs="*", help=f"of {', '.join(PARTS)}; the last two only if named"
    )
    parser.add_argument("--scale", type=float, default=1, help="0.2 takes a fifth of the samples")
    parser.add_argument("--chart", type=Path, default=Path("docs/images/latency.png"))
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part named {min(unknown)}")
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # for the crowd
    print(
        f"{os.cpu_count()} cores, Python {platform.python_version()}, load {os.getloadavg()[0]:.1f}"
    )
    print(HEADER, flush=True)
    for name in options.parts or [part.__name__ for part in USUAL]:
        # In one process, a part would reuse memory that an earlier one freed, and measure none.
        process = multiprocessing.get_context("fork").Process(target=_run, args=(name, options))
        process.start()
        process.join()
        if process.exitcode:
            raise SystemExit(f"The part {name} failed.")


def _run(name: str, options: argparse.Namespace) -> None:
    rows = []
    for row in PARTS[name](options.scale):
        rows.append(row)
        print(row.line(), flush=True)
    if PARTS[name] is cells.small_cells:
        chart.draw(rows, options.chart)


if __name__ == "__main__":
    main()
