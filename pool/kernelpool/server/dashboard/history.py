"""The recent past, in a fixed amount of memory."""

from __future__ import annotations

import random
import time
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import Any

from ...pool.events import Event
from ..accounting import FATAL
from ..service import Service
from ..tenant import Tenant

STEP_SECONDS = 5
STEPS = 120
_SAMPLES = 200
_ENDS = 30


@dataclass
class _Step:
    start: int
    count: int = 0
    samples: list[float] = field(default_factory=list)


class Timeline:
    """Medians and 95th percentiles, from an even sample of each step's times."""

    def __init__(self) -> None:
        self._steps: deque[_Step] = deque(maxlen=STEPS)

    def add(self, seconds: float) -> None:
        start = int(time.time()) // STEP_SECONDS * STEP_SECONDS
        if not self._steps or self._steps[-1].start != start:
            self._steps.append(_Step(start))
        step = self._steps[-1]
        step.count += 1
        if step.count <= _SAMPLES:
            step.samples.append(seconds)
        elif (place := random.randrange(step.count)) < _SAMPLES:
            step.samples[place] = seconds

    def points(self) -> list[dict[str, float]]:
        since, points = time.time() - STEPS * STEP_SECONDS, []
        for step in self._steps:
            if step.start >= since:
                times = sorted(step.samples)
                p50, p95 = times[len(times) // 2], times[len(times) * 95 // 100]
                points.append({"time": step.start, "count": step.count, "p50": p50, "p95": p95})
        return points


class RecentEvents:
    def __init__(self, service: Service) -> None:
        self.ends: dict[Tenant, deque[dict[str, Any]]] = defaultdict(lambda: deque(maxlen=_ENDS))
        self._times: dict[Tenant | None, dict[str, Timeline]]  # None has the whole pool's
        self._times = defaultdict(lambda: {"cell": Timeline(), "lease": Timeline()})
        self._service = service
        service.pool.observers.append(self._record)

    def times_for(self, viewer: Tenant) -> dict[str, Timeline]:
        return self._times[None if viewer.settings.sees_pool else viewer]

    def _record(self, event: Event) -> None:
        session = event.session
        if not (session and (tenant := self._service.tenants.owner_of(session))):
            return
        if event.kind in ("cell", "lease"):
            for owner in (None, tenant):
                self._times[owner][event.kind].add(event.seconds)
        if event.kind == "lease_end" or event.detail in FATAL:
            end = {"time": time.time(), "name": tenant.name_of(session), "reason": event.detail}
            self.ends[tenant].appendleft(end)
