"""The pool under test, as the checks see it."""

from __future__ import annotations

import functools
import importlib.resources
import json
import secrets
from collections.abc import Callable
from typing import Any, TypeVar

from ..result import Result
from ..sync import Pool, Session
from ..sync.pool import local_pool
from ..sync.session import local_session
from ..text import one_line
from . import probes

T = TypeVar("T")

PROBE_SECONDS = 120

# A new interpreter is as confined as the cell, but cheap to fork, and unpatched by `setup`.
_CELL = """\
__import__("subprocess").run(
    [__import__("sys").executable, "-I", "-S", "-c", {source!r}], input={job!r}, check=False
);
"""


class Unproven(Exception):
    """A check could not be made. The message says why."""


@functools.cache
def _source() -> str:
    return (importlib.resources.files(__package__) / "probes.py").read_text("utf-8")


def run_probe(session: Session, probe: Callable[..., T], *arguments: object) -> T:
    """The answer is the sandbox's word, so it may have any shape."""
    job = json.dumps([probe.__name__, arguments]).encode()
    result = session.run(_CELL.format(source=_source(), job=job), timeout=PROBE_SECONDS)
    try:
        # A thread that `setup` started may print too.
        answer: T = json.loads(result.stdout.rpartition(probes.ANSWER)[2].partition("\n")[0])
    except (ValueError, RecursionError):
        raise failure(result) from None
    return answer


def failure(result: Result) -> Unproven:
    error = result.error and f"{result.error.name}: {result.error.value}"
    why = error or result.notice or result.stderr.strip().rpartition("\n")[2] or "it gave no answer"
    return Unproven(f"the check failed: {one_line(why)}")


class Harness:
    """The checks share one lease, and the two that cost a sandbox each have another."""

    def __init__(self, pool: Pool, canary: str) -> None:
        self.pool = pool
        self.canary = (
            canary  # an environment variable of this process, since before the pool opened
        )
        local = local_pool(pool)
        self.engine, self.spec = local.engine, local.spec
        self.settings, self.limits = local.settings, self.spec.limits
        self.name = f"kp{secrets.token_hex(6)}"  # short enough to name a process
        self.folders = [folder.path for folder in self.spec.tmpfs]
        self.session = pool.lease()
        self.spares: list[Session] = []
        kernel = local_session(self.session)[0].slot.kernel
        volume = kernel.volume if kernel else None
        self.disk_cap = ("hard" if volume.hard else "watched") if volume else None

    def probe(self, probe: Callable[..., T], *arguments: object) -> T:
        return run_probe(self.session, probe, *arguments)

    @functools.cached_property
    def system_info(self) -> dict[str, Any]:
        return self.probe(probes.system_info)

    def run_fatal(self, code: str, timeout: float) -> Result:
        """Run a cell that should end its sandbox, and start no replacement."""
        with self.spares.pop() if self.spares else self.pool.lease() as session:
            local_session(session)[0].slot.recovers = False
            return session.run(code, timeout=timeout)

    def can_spare(self, size: int) -> bool:
        """Whether the engine's machine could lose this much memory for a moment."""
        seen = self.system_info
        # gVisor gives the sandbox's limit as the size of the machine.
        free: int = self.engine.memory if seen["gvisor"] else seen["free_memory"]
        return size < free * 0.75
