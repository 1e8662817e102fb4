"""Says whose limit kept a caller from a session. A tenant is told nothing of the others' use."""

from __future__ import annotations

from ..config import Settings
from ..errors import BusyLimit, KernelPoolError, PoolBusy
from ..limits import format_size
from .admission import Admission, Slot

_CLOSE = "Close sessions when a conversation ends, or"


def refusal(
    limit: BusyLimit,
    slot: Slot,
    settings: Settings,
    admission: Admission,
    *,
    waited: bool,
    waiting: int,
    shared: bool,
    failure: KernelPoolError | None,
) -> PoolBusy:
    """`waiting` is the whole pool's count. A `shared` pool has several tenants."""
    group = slot.group
    if limit == "pool" and settings.max_memory and not settings.max_sessions:
        limit = "memory"  # the number of slots came from it
    what = f"no session came free in {settings.lease_timeout:g} s"
    if limit == "start":
        what = f"no sandbox was ready in {settings.start_timeout:g} s"
    elif not waited:
        what = "no session is free, and the queue is full"
    leased, most = admission.taken, admission.slots
    if limit == "tenant" or shared:
        leased, most, waiting = group.leased, min(group.max_sessions or most, most), group.waiting
    counts = f"{leased} of {most} leased, {waiting} waiting"
    if limit == "tenant":
        advice = (
            f"That is the limit of the tenant {group.name!r}. "
            f"{_CLOSE} ask the operator to raise the tenant's max_sessions."
        )
    elif shared:
        setting = {"memory": "max_memory", "queue": "max_waiting", "start": "start_timeout"}
        counts = f"the tenant {group.name!r} has {leased} leased, {waiting} waiting"
        advice = (
            f"That is the service's limit, {setting.get(limit, 'max_sessions')}, and not the "
            "tenant's. Try again later, or ask the operator for more room."
        )
    elif limit == "start":
        advice = "The host is starting them too slowly: raise warm or start_timeout."
    elif limit == "memory":
        sizes = map(format_size, (admission.memory, admission.max_memory, slot.memory))
        advice = "The leases' memory limits add up to {} of {}, and this one needs {}".format(
            *sizes
        )
        if admission.memory + slot.memory <= admission.max_memory:
            advice += " after a larger one that came first"
        advice += f". {_CLOSE} raise max_memory."
    else:
        advice = f"{_CLOSE} raise max_sessions."
    message, last = f"{what} ({counts}). {advice}", str(failure) if failure and not shared else None
    if last:
        message += f" The last failure to start a sandbox: {last}"
    return PoolBusy(message, leased, most, waiting, last, limit)
