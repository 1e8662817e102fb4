"""What a cell costs in a session that is already there."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from kernelpool import Pool

from . import contenders
from .contenders import checked
from .timing import Row, Samples, interleaved, median, milliseconds, p99

OURS, BARE, GATEWAY = "kernelpool", "bare ipykernel", "Kernel Gateway"
HTTP, RUNC = "kernelpool over HTTP", "kernelpool, embedded runc"
LLM, ONE_SHOT = "llm-sandbox", "one-shot docker run"

_SMALL = (
    "{n} + 1",
    "x{m} = [i * {n} for i in range(10)]",
    "print('step', {n})",
    "sorted({{'b': {n}, 'a': 2}}.items())",
    "def f{m}(a):\n    return a * {n}\nf{m}(2)",
    "import math\nround(math.sqrt({n}), 3)",
    "words = 'the {n} quick foxes'.split()\nprint(len(words))\nwords[-1].upper()",
)

IMPORTS = "import io, numpy as np, pandas as pd, matplotlib.pyplot as plt"
PLOT = "plt.plot([k * k % {n} for k in range(1, 50)]); plt.title('run {n}'); plt.show()"
PANDAS = (
    "df = pd.read_csv(io.StringIO('city,sales\\n' + 'a,{n}\\nb,2\\n' * 200))\n"
    "df.groupby('city').sales.agg(['mean', 'sum'])"
)
_LIBRARIES = "import pandas, matplotlib.pyplot, seaborn, scipy.stats, sklearn"
# A new interpreter in the same sandbox, which times the imports alone.
_COLD_LIBRARIES = f"""
import subprocess, sys
code = "from time import perf_counter as now; t = now(); {_LIBRARIES}; print(now() - t)"
float(subprocess.check_output([sys.executable, "-I", "-c", code])) * 1000
"""
_JOB = """
rng = np.random.default_rng({n})
df = pd.DataFrame({{'k': rng.integers(0, 5000, 2_000_000), 'v': rng.random(2_000_000)}})
df.sort_values('v').groupby('k').v.agg(['mean', 'std', 'median']).sum().sum()
"""


def small(number: int) -> str:
    """No two are the same text, so nothing can be answered from a cache."""
    return _SMALL[number % len(_SMALL)].format(n=number, m=number % 20)


def image_of(pool: Pool) -> str:
    return pool._core.engine.facts["image"]


def small_cells(scale: float) -> Iterator[Row]:
    with contextlib.ExitStack() as stack:
        pool = stack.enter_context(Pool(warm=0, backend="docker"))
        crowded = pool.lease()
        checked(crowded)("for n in range(1000): open(f'file{n}.txt', 'w').write('x')")
        quick = {
            OURS: checked(pool.lease()),
            BARE: stack.enter_context(contenders.bare_kernel()),
            "crowded": checked(crowded),
            GATEWAY: stack.enter_context(contenders.kernel_gateway()),
            HTTP: checked(stack.enter_context(contenders.service()).lease("bench")),
        }
        if contenders.has_runc():
            quick[RUNC] = checked(stack.enter_context(Pool(warm=0, backend="oci")).lease())
        llm, container = stack.enter_context(contenders.llm_sandbox(image_of(pool)))
        command = stack.enter_context(contenders.docker_run(image_of(pool)))
        samples: dict[str, Samples] = {name: [] for name in (*quick, LLM, ONE_SHOT)}
        for run in (*quick.values(), llm):
            interleaved({"": run}, small, 20)
        for first in range(0, max(int(2100 * scale), 70), 70):
            samples[LLM] += [milliseconds(llm, small(first + n)) for n in range(3)]
            container.pause()
            samples[ONE_SHOT].append(milliseconds(contenders.one_shot(command), small(first + 2)))
            for name, run in quick.items():
                samples[name] += [milliseconds(run, small(first + n)) for n in range(70)]
            container.unpause()

    ours, bare, crowded_cells = samples[OURS], samples[BARE], samples.pop("crowded")
    yield Row("small cell, median", median(ours), "ms", BARE, median(bare), 0.4)
    yield Row("small cell, p99", p99(ours), "ms", BARE, p99(bare), 1)
    with_files = "small cell with 1,000 files"
    yield Row(f"{with_files}, median", median(crowded_cells), "ms", BARE, median(bare), 1)
    yield Row(f"{with_files}, p99", p99(crowded_cells), "ms", BARE, p99(bare), 1)
    gateway = median(samples[GATEWAY])
    yield Row("small cell over HTTP, median", median(samples[HTTP]), "ms", GATEWAY, gateway, 1)
    for name, times in samples.items():
        yield Row(f"{name}: median", median(times), "ms")
        yield Row(f"{name}: p99", p99(times), "ms")


def heavy_cells(scale: float) -> Iterator[Row]:
    jobs = {
        "1 MB print": ("print('{n:4}' * 249_000)", 60, 1),
        "1 MB in 10,000 prints": ("for i in range(10_000): print('{n:4}' * 24)", 30, 1),
        "a plot": (PLOT, 40, 1),
        "a CPU-bound pandas job": (_JOB, 20, 1.05),
    }
    with Pool(warm=0) as pool, contenders.bare_kernel() as bare:
        runners = {OURS: checked(pool.lease()), BARE: bare}
        interleaved(runners, lambda _: f"{IMPORTS}\n{PLOT.format(n=3)}", 2)
        for name, (code, rounds, target) in jobs.items():
            cell = lambda n, code=code: code.format(n=n + 7)  # noqa: E731
            times = interleaved(runners, cell, max(int(rounds * scale), 3))
            yield Row(name, median(times[OURS]), "ms", BARE, median(times[BARE]), target)


def first_cells(scale: float) -> Iterator[Row]:
    times: dict[tuple[str, int], Samples] = {}
    with Pool() as pool:
        for number in range(max(int(12 * scale), 2)):
            with pool.lease() as session:
                pool.wait()
                for name, code in (("pandas", PANDAS), ("plot", PLOT)):
                    cell = f"{IMPORTS}\n{code.format(n=number + 7)}"
                    for turn in range(2):
                        taken = milliseconds(checked(session), cell)
                        times.setdefault((name, turn), []).append(taken)
        loaded, cold = [], []
        for _ in range(max(int(3 * scale), 1)):
            with pool.lease() as session:
                pool.wait()
                loaded.append(milliseconds(checked(session), _LIBRARIES))
                cold.append(float(checked(session)(_COLD_LIBRARIES).value))
    for name in ("pandas", "plot"):
        first, again = (median(times[name, turn]) for turn in range(2))
        yield Row(f"first {name} cell", first, "ms", "the same cell again", again, 1.3)
    imports = "importing pandas, pyplot, seaborn, scipy.stats and sklearn"
    yield Row(imports, median(loaded), "ms", "a cold interpreter", median(cold), 0.05)
