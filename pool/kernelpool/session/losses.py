"""The facts of what a conversation lost, and why. notices.py puts them into words."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from ..errors import Closed
from ..kernel import Death
from ..result import Fate
from .workspace.host_copy import CopyReport


class Stopped(NamedTuple):
    """The host ended the kernel."""

    reason: Literal[
        "timeout", "interrupted", "ignored_interrupt", "no_answer", "context_ended", "shutdown"
    ]
    seconds: float = 0  # the deadline


class Ended(NamedTuple):
    """An earlier session of the key ended, although nobody closed it."""

    reason: str


class NotSaved(NamedTuple):
    """What the automatic checkpoints lack. It is not lost, but would be with the sandbox."""

    what: Literal["store", "files", "variables", "variable"]
    why: str
    name: str = ""  # of the one variable


class Beside(NamedTuple):
    """What ran beside the main kernel, which no checkpoint holds."""

    kernels: tuple[str, ...] = ()
    commands: tuple[str, ...] = ()


class Failure(NamedTuple):
    """Why the variables could not be saved, or loaded."""

    reason: str  # a key of notices.FAILURES
    detail: str = ""


@dataclass(eq=False)
class Loss:
    """A change of sandbox under a conversation. It is brought up to date as the state returns."""

    cause: Death | Stopped | Ended | Closed | None = None  # None: it woke, or was restored
    # "gone_earlier": before the checkpoint was taken, which `carried` says.
    variables: Literal["gone", "gone_earlier", "unsaved", "unloadable", "restored", "kept"] = "gone"
    failure: Failure | None = None
    behind: int = 0  # the finished cells whose changes to the variables were not saved
    missing: tuple[tuple[str, str], ...] = ()  # single variables, each with the reason
    files: Literal[
        "gone",
        "gone_earlier",
        "unreachable",
        "salvaged",
        "handed_over",
        "older",
        "restored",
        "unrestorable",
    ] = "gone"
    report: CopyReport | None = None
    files_error: str = ""
    scratch: tuple[str, ...] = ()  # some of the files that cells had left in /tmp and ~
    carried: str = ""  # the notice that a checkpoint came with
    beside: Beside = Beside()  # noqa: RUF009 - it is immutable
    kernel: str = ""  # a further kernel's name, if the loss is of that alone
    bystander: str = ""  # "cell" or "command": one that ended with the sandbox, beside its cause
    told: bool = False  # by a command or a further kernel; the main kernel's cells have yet to

    def still_to_tell(self) -> Loss:
        """Once it has been `told`, only what the main kernel's next cell must know is left."""
        if not self.told:
            return self
        carried = self.carried if self.variables == "gone_earlier" else ""
        rest = Loss(None, self.variables, self.failure, self.behind, self.missing, "salvaged")
        return replace(rest, carried=carried)

    @property
    def state(self) -> Fate:
        if self.variables == "kept":
            return "kept"
        return "restored" if self.variables == "restored" else "lost"

    @property
    def workspace(self) -> Fate:
        if self.report and not self.report.whole:
            return "lost"
        if self.files in ("older", "restored"):
            return "restored"
        return "kept" if self.files in ("salvaged", "handed_over") else "lost"


class PendingLosses(list[Loss]):
    """Those that the next result has to report."""

    def add(self, loss: Loss) -> None:
        # Cells that nobody waits for could pile these up; the first, worst and last say enough.
        loss.told = False
        earlier = [each for each in self if each is not loss]
        kept = earlier[:1]
        for part in ("state", "workspace"):
            fates = [getattr(each, part) for each in earlier]
            kept += [earlier[fates.index(worst(fates))]] if fates else []
        self[:] = [*(each for each in earlier if each in kept), loss]


def worst(fates: list[Fate]) -> Fate:
    return "lost" if "lost" in fates else "restored" if "restored" in fates else "kept"
