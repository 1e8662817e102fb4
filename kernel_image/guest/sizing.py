"""Has libraries size their pools to the sandbox. Linux shows them the whole host."""

from __future__ import annotations

import os
import posix

_THREAD_COUNTS = (
    "OMP_NUM_THREADS",  # Arrow and nproc read this one too
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "POLARS_MAX_THREADS",
    "RAYON_NUM_THREADS",
    "ARROW_IO_THREADS",
    "LOKY_MAX_CPU_COUNT",
    "PYTHON_CPU_COUNT",
)


def set_cpu_count(threads: int) -> None:
    os.environ.update(dict.fromkeys(_THREAD_COUNTS, str(threads)))
    # Python reads PYTHON_CPU_COUNT only as it starts, and only since 3.13.
    for name in {"cpu_count", "process_cpu_count"} & vars(os).keys():
        setattr(os, name, cpu_count)


def cpu_count() -> int | None:
    count = os.environ.get("PYTHON_CPU_COUNT", "")
    return int(count) if count.isdecimal() else posix.cpu_count()
