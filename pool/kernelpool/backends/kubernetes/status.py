"""What a pod's status means. No I/O."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

from ...tasks import settled
from ...text import one_line
from ..base import Ending

_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_CREATE_FAILURES = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError")
_KILLED = 137

NODE_LOST = "its node stopped answering"


def _words(part: dict[str, Any]) -> str:
    return one_line(part.get("message") or part.get("reason") or "no reason given").rstrip(".")


class Status:
    """The latest news of one pod."""

    def __init__(self) -> None:
        self.known = False
        self.deleted = False
        self.ran = False
        self._status: dict[str, Any] = {}
        self._changed = asyncio.get_running_loop().create_future()

    def update(self, pod: dict[str, Any] | None, *, deleted: bool = False) -> None:
        if pod:
            self.known, self._status = True, pod.get("status") or {}
            deleted = deleted or "deletionTimestamp" in pod["metadata"]
        self.deleted |= deleted
        self.ran |= self._condition("Ready", "True") is not None
        self.wake()

    def wake(self) -> None:
        self._changed.set_result(None)
        self._changed = asyncio.get_running_loop().create_future()

    async def until(self, condition: Callable[[], object], seconds: float | None) -> bool:
        clock = asyncio.get_running_loop().time
        start = clock()
        while not condition():
            left = None if seconds is None else max(start + seconds - clock(), 0)
            if not await settled(self._changed, left):
                return False
        return True

    def _condition(self, kind: str, value: str) -> dict[str, Any] | None:
        conditions = self._status.get("conditions") or ()
        return next((c for c in conditions if (c["type"], c["status"]) == (kind, value)), None)

    def _state(self, name: str) -> dict[str, Any]:
        # A mutating webhook may have added containers of its own.
        containers = self._status.get("containerStatuses") or ()
        state: dict[str, dict[str, Any]]
        state = next((c.get("state") or {} for c in containers if c["name"] == "sandbox"), {})
        return state.get(name) or {}

    @property
    def address(self) -> str:
        return str(self._status.get("podIP", ""))

    @property
    def running(self) -> bool:
        return bool(self._state("running"))

    @property
    def unschedulable(self) -> str:
        condition = self._condition("PodScheduled", "False")
        return _words(condition) if condition else ""

    @property
    def disruption(self) -> str:
        """Why the cluster, and not the sandbox itself, ended it."""
        if self._status.get("phase") == "Failed" and self._status.get("reason"):
            verb = "evicted" if self._status["reason"] == "Evicted" else "stopped by its node"
            return f"its pod was {verb}: {_words(self._status)}"
        if condition := self._condition("DisruptionTarget", "True"):
            if condition.get("reason") in ("DeletionByTaintManager", "DeletionByPodGC"):
                return f"its node was lost or taken out of service: {_words(condition)}"
            return f"its pod was evicted: {_words(condition)}"
        if self.deleted:
            return "its pod was deleted"
        # With no probes, only the node controller calls a running container not ready.
        if self.ran and self.running and self._condition("Ready", "False"):
            return NODE_LOST
        return ""

    @property
    def over(self) -> bool:
        return bool(self.disruption or self._state("terminated"))

    def start_error(self, image: str) -> str:
        """Why it will not start, and the fix; empty while it still may."""
        waiting, ended = self._state("waiting"), self._state("terminated")
        if waiting.get("reason") in _PULL_FAILURES:
            return (
                f"The cluster could not pull the image {image} ({_words(waiting)}). "
                "Check the name and pull_secrets, and that the image was pushed."
            )
        if self.disruption:
            return f"A sandbox ended while it started: {self.disruption}. Check its node."
        if ended or waiting.get("reason") in _CREATE_FAILURES:
            return (
                f"A pod of the image {image} could not run ({_words(ended or waiting)}). "
                "It needs Python 3.10+ as `python`, for the node's processor."
            )
        return ""

    def ending(self, stderr: str) -> Ending:
        ended = self._state("terminated")
        code = ended.get("exitCode")
        # Where an OOM takes every process at once, as on cgroup v2, this is the only evidence.
        if ended.get("reason") == "OOMKilled":
            return Ending(code, oom=True, stderr=stderr)
        reason = self.disruption
        if not reason and code == _KILLED:
            reason = "its node killed it, perhaps for lack of memory"
        # The supervisor exits with 0 only when it has lost its owner.
        elif not reason and not code and not stderr:
            reason = "the connection to it through the cluster's API server broke"
        return Ending(code, stderr=stderr, reason=reason)
