"""The pool in Prometheus's terms. No label holds a key, a token or a user's words."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ..pool import LocalPool
from ..pool.events import Event
from ..result import Status
from .service import Service
from .tenant import Tenant

_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
# By the field of a tenant's usage.
_TENANT_GAUGES = {
    "leased": ("leased", "Its live sessions."),
    "max_sessions": ("max_sessions", "Sessions that it may have at once."),
    "waiting": ("waiting", "Its callers in the queue."),
    "reserved_memory": ("reserved_memory_bytes", "The sum of its live sessions' memory limits."),
    "peak_memory": ("peak_memory_bytes", "The most memory that one of its cells has used."),
}
_TENANT_COUNTERS = {
    "leases": ("leases", "Its sessions begun or woken."),
    "cells": ("cells", "Its cells."),
    "cpu_seconds": ("cpu_seconds", "The CPU time of its cells."),
}


@dataclass
class Visible(Collector):
    """The metrics that one tenant may read."""

    service: Service
    of_pool: CollectorRegistry
    viewer: Tenant

    def collect(self) -> Iterator[Metric]:
        if self.viewer.settings.sees_pool:
            yield from self.of_pool.collect()
        rows = self.service.accounting.usage_for(self.viewer)
        for kind, table in (
            (GaugeMetricFamily, _TENANT_GAUGES),
            (CounterMetricFamily, _TENANT_COUNTERS),
        ):
            for field, (name, text) in table.items():
                family = kind(f"kernelpool_tenant_{name}", text, labels=["tenant"])
                for row in rows:
                    family.add_metric([str(row["tenant"])], float(row[field]))
                yield family


class _Counts(Collector):
    def __init__(self, pool: LocalPool) -> None:
        self._pool = pool

    def collect(self) -> Iterator[Metric]:
        stats = self._pool.stats_now()
        for name, text, value in (
            ("warm", "Sandboxes that are ready.", stats.warm),
            ("starting", "Sandboxes being started.", stats.starting),
            ("leased", "Live sessions.", stats.leased),
            ("max_sessions", "Sessions that may live at once.", stats.max_sessions),
            ("waiting", "Callers in the queue for a session.", stats.waiting),
        ):
            yield GaugeMetricFamily(f"kernelpool_{name}", text, value)
        for name, text, value in (
            ("leases", "Sessions begun.", stats.leases),
            ("sandboxes_started", "Sandboxes that became ready.", stats.started),
            ("start_failures", "Sandboxes that failed to start.", stats.start_failures),
        ):
            yield CounterMetricFamily(f"kernelpool_{name}", text, value)
        ends = CounterMetricFamily(
            "kernelpool_sandbox_ends", "Sandboxes destroyed.", labels=["reason"]
        )
        # At zero from the start, or `increase()` would miss the first of each.
        for reason, number in ({"oom": 0, "timeout": 0, "crashed": 0} | stats.ends).items():
            ends.add_metric([reason], number)
        yield ends


def watch(pool: LocalPool) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(_Counts(pool))
    ProcessCollector(registry=registry)
    waits = Histogram(
        "kernelpool_lease_wait_seconds", "Waits for a session.", registry=registry, buckets=_BUCKETS
    )
    cells = Histogram(
        "kernelpool_cell_seconds", "Cells' times.", ["status"], registry=registry, buckets=_BUCKETS
    )
    ends = Counter("kernelpool_lease_ends", "Sessions ended.", ["reason"], registry=registry)
    by_status = {status: cells.labels(status) for status in get_args(Status)}

    def record(event: Event) -> None:
        if event.kind == "cell":
            by_status[event.detail].observe(event.seconds)
        elif event.kind == "lease":
            waits.observe(event.seconds)
        elif event.kind == "lease_end":
            ends.labels(event.detail).inc()

    pool.observers.append(record)
    return registry
