"""One tenant's time to a first result, while another floods the same service."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import json
import multiprocessing
import secrets
import time
from collections.abc import Iterator
from multiprocessing.synchronize import Event

import kernelpool

from . import load
from .timing import Row, Samples, median

FLOOD_CLIENTS = 64
QUOTA, SLOTS = 8, 16
PAUSE_SECONDS = 1.5  # between two of the quiet tenant's conversations
FLOODS = {
    "leases": "new sessions",
    "cells": "small cells",
    "spins": "cells that spin",
}


async def _flood(kind: str, url: str, token: str, begun: Event, stop: Event) -> None:
    async def client(pool, number: int) -> None:
        while True:
            with contextlib.suppress(kernelpool.PoolBusy):
                if kind == "leases":
                    await pool.run("1")
                elif kind == "cells":
                    await sessions[number % QUOTA].run("1")
                else:
                    await sessions[number % QUOTA].run("sum(range(20_000_000))")
                begun.set()

    async with kernelpool.connect_async(url, token=token) as pool:
        sessions = [] if kind == "leases" else [await pool.lease() for _ in range(QUOTA)]
        clients = [asyncio.create_task(client(pool, n)) for n in range(FLOOD_CLIENTS)]
        await asyncio.to_thread(stop.wait)
        for task in clients:
            assert task.cancel(), task.exception()
        await asyncio.wait(clients)


def _run_flood(*arguments) -> None:
    asyncio.run(_flood(*arguments))


@contextlib.contextmanager
def _flooding(kind: str, url: str, token: str) -> Iterator[None]:
    """From a process of its own, so that it does not hold up the client that is timed."""
    context = multiprocessing.get_context("spawn")
    begun, stop = context.Event(), context.Event()
    process = context.Process(target=_run_flood, args=(kind, url, token, begun, stop))
    process.start()
    try:
        assert begun.wait(120), "the flood did not begin"
        yield
    finally:
        stop.set()
        process.join()
    assert process.exitcode == 0, "the flood failed"


def _first_results(pool, count: int) -> Samples:
    samples = []
    for _ in range(count):
        time.sleep(PAUSE_SECONDS)
        started = time.perf_counter()
        session = pool.lease(secrets.token_hex(4))
        assert session.run("1 + 1").value == "2"
        samples.append((time.perf_counter() - started) * 1000)
        session.close()
    return samples


def _measure(url: str, tokens: dict[str, str], count: int) -> dict[str, Samples]:
    samples: dict[str, Samples] = {kind: [] for kind in ("alone", *FLOODS)}
    with kernelpool.connect(url, token=tokens["quiet"]) as pool:
        for _, kind in itertools.product(range(2), samples):  # twice, so that drift hits all
            is_alone = kind == "alone"
            with contextlib.nullcontext() if is_alone else _flooding(kind, url, tokens["flood"]):
                time.sleep(PAUSE_SECONDS)
                samples[kind] += _first_results(pool, count)
    return samples


async def _with_service(count: int) -> dict[str, Samples]:
    tokens = {name: secrets.token_hex(24) for name in ("quiet", "flood")}
    tenants = {name: {"tokens": [token], "max_sessions": QUOTA} for name, token in tokens.items()}
    flags = (f"--max-sessions={SLOTS}", "--warm=4")
    async with load.service(*flags, KERNELPOOL_TENANTS=json.dumps(tenants)) as (url, _):
        return await asyncio.to_thread(_measure, url, tokens, count)


def fairness(scale: float) -> Iterator[Row]:
    samples = asyncio.run(_with_service(max(int(6 * scale), 2)))
    for kind, what in FLOODS.items():
        yield Row(
            f"a tenant's first result, while another floods with {what}",
            median(samples[kind]),
            "ms",
            "alone",
            median(samples["alone"]),
            at_most=2,
        )
