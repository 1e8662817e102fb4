"""What each tenant has used since the service started, and which figures each may see."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace

from ..pool import LocalPool
from ..pool.events import Event
from ..records import Stats
from .tenant import Tenant
from .tenants import Tenants

FATAL = ("oom", "timeout", "crashed")


@dataclass
class Account:
    leases: int = 0
    cells: int = 0
    cpu_seconds: float = 0.0
    peak_memory: int = 0  # of its largest cell
    ends: Counter[str] = field(default_factory=Counter)  # its sandboxes', by reason


class Accounting:
    def __init__(self, pool: LocalPool, tenants: Tenants) -> None:
        self._pool, self._tenants = pool, tenants
        self._accounts: defaultdict[Tenant, Account] = defaultdict(Account)
        pool.observers.append(self._record)

    def _record(self, event: Event) -> None:
        if not (event.session and (tenant := self._tenants.owner_of(event.session))):
            return
        account = self._accounts[tenant]
        account.leases += event.kind == "lease"
        account.cells += event.kind == "cell"
        if event.kind == "cell":
            account.cpu_seconds += event.usage.cpu_seconds
            account.peak_memory = max(account.peak_memory, event.usage.peak_memory)
        lost_its_sandbox = event.detail in FATAL and not event.session.slot.is_live
        if event.kind == "lease_end" or lost_its_sandbox:
            account.ends[event.detail] += 1

    def visible_to(self, viewer: Tenant) -> list[Tenant]:
        return list(self._tenants) if viewer.settings.operator else [viewer]

    def stats_for(self, viewer: Tenant) -> Stats:
        """The pool's counts, or those of a tenant that may see no more than its own."""
        if viewer.settings.sees_pool:
            return self._pool.stats_now()
        own, account = self._pool.stats_now(viewer.group), self._accounts[viewer]
        return replace(
            own,
            leases=account.leases,
            cells=account.cells,
            started=account.ends.total() + own.leased,
            destroyed=account.ends.total(),
            ends=dict(account.ends),
            start_failures=0,
            last_failure=None,
        )

    def usage_for(self, viewer: Tenant) -> list[dict[str, str | float]]:
        return list(map(self._usage_of, self.visible_to(viewer)))

    def _usage_of(self, tenant: Tenant) -> dict[str, str | float]:
        account, group = self._accounts[tenant], tenant.group
        return {
            "tenant": tenant.id,
            "leased": group.leased,
            "max_sessions": self._pool.stats_now(group).max_sessions,
            "waiting": group.waiting,
            "reserved_memory": group.memory,
            "leases": account.leases,
            "cells": account.cells,
            "cpu_seconds": round(account.cpu_seconds, 6),
            "peak_memory": account.peak_memory,
        }
