"""Finds out whether the NetworkPolicy is enforced: a cluster accepts one either way.

Three pods take part, and the only address that is tried is that of the first.
"""

from __future__ import annotations

import asyncio
import json
from collections.abc import Awaitable, Callable

from . import bootstrap
from .pod import Pod

# A network plugin may take a moment to notice a new pod.
SETTLE_SECONDS = 10
_RETRY_SECONDS = 0.5

Launch = Callable[[str, bytes], Awaitable[Pod]]


async def policy_gap(launch: Launch) -> str:
    """Empty if it is proven. `launch` starts a pod in a role, with an order."""
    launches = await asyncio.gather(
        launch("unconfined", bootstrap.order("listen")),
        launch("unconfined", bootstrap.order("connect")),
        launch("sandbox", bootstrap.order("connect")),
        return_exceptions=True,
    )
    pods = []
    for outcome in launches:
        if isinstance(outcome, BaseException):
            raise outcome
        pods.append(outcome)
    listener, unconfined, sandbox = pods
    port = (await listener.answer()).get("port")
    await listener.status.until(lambda: listener.status.address, SETTLE_SECONDS)
    if not listener.status.address:
        return "our listener got no address, so nothing is proven"
    target = json.dumps([listener.status.address, port]).encode() + b"\n"

    async def settles(pod: Pod, *, reached: bool) -> bool:
        clock = asyncio.get_running_loop().time
        deadline = clock() + SETTLE_SECONDS
        while True:
            pod.write(target)
            if (await pod.answer()).get("reached") is reached:
                return True
            if clock() > deadline:
                return False
            await asyncio.sleep(_RETRY_SECONDS)

    unproven = "even a pod outside the policy cannot reach our listener, so nothing is proven"
    if not await settles(unconfined, reached=True):
        return unproven
    if not await settles(sandbox, reached=False):
        return "a pod with a sandbox's labels reached our listener"
    # The listener must still be there, or the sandbox's failure would mean nothing.
    return "" if await settles(unconfined, reached=True) else unproven
