"""What a model is told when something went wrong: what happened, what is left, what to do."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from ..config import Settings
from ..kernel import Death, Exchange
from ..limits import MAX_FILES, MAX_OUTPUTS, Limits, format_size
from ..result import CellError, Fate
from ..text import count, listing, one_line
from .checkpoint import State
from .spool import Haul

# Linux's numbers, which are not every host's.
_SIGNALS = (
    "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP "
    "TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS"
)


_GONE = "Variables and imports are gone"
_BACK = "Variables were restored as they were after the last finished cell"


@dataclass(frozen=True)
class Loss:
    """A change of sandbox under a conversation, and what came through it."""

    what: str  # empty when nothing went wrong: the caller restored it, or it woke
    advice: str = ""
    variables: str = _GONE
    files: str = "so are the files in /workspace"
    missing: str = ""  # sentences that name single variables
    left_behind: str = ""  # and single files
    state: Fate = "lost"
    workspace: Fate = "lost"

    def _story(self) -> str:
        survived = "; ".join(filter(None, (self.variables, self.files))) + "."
        if not (self.what or self.files) and self.variables in (_BACK, ""):
            survived = ""
        return " ".join(filter(None, (self.what, survived, self.missing, self.left_behind)))

    def now(self) -> str:
        return f"{self._story()} {self.advice}".strip()

    def earlier(self) -> str:
        return (
            "Before this cell ran, the sandbox was replaced. " * bool(self.what)
        ) + self._story()


def timeout(seconds: float) -> str:
    return f"Timeout: the cell was stopped at its {seconds:g} s limit."


TIMEOUT_ADVICE = "Do less in one cell, and look for a loop or a wait that never ends."
INTERRUPTED = "Interrupted: the cell was stopped before it finished."
IGNORED_INTERRUPT = "Interrupted: the cell did not stop when asked, so it was killed."
NO_ANSWER = "The kernel stopped answering between cells, so it was killed."
KEPT = "Variables and files were kept, with whatever the cell had changed so far."
NOT_STARTED = "Interrupted: the cell was stopped before it began. Nothing has changed."


def _signal(number: int) -> str:
    names = _SIGNALS.split()
    return f"SIG{names[number - 1]}" if number <= len(names) else f"signal {number}"


def cause(death: Death, limits: Limits, in_cell: bool) -> tuple[str, str]:
    """What happened, and the advice for it."""
    again = "Run the cell again, after the ones that it needs."
    status = death.status or 0
    match death.cause:
        case "oom":
            who = "the cell" if in_cell else "the sandbox"
            return (
                f"Out of memory: {who} went over the {format_size(limits.memory)} limit.",
                "Read the data in chunks, or fewer columns.",
            )
        case "host_oom":
            return (
                "Out of memory: the host machine ran out, although the sandbox was within its "
                f"{format_size(limits.memory)} limit.",
                "Try again later, or use less memory.",
            )
        case "exit" if status < 0:
            return (
                f"Crashed: the Python process was killed by {_signal(-status)}.",
                "Avoid the call that did it; native code is the usual cause.",
            )
        case "exit":
            return (
                f"Crashed: the Python process exited with code {status}.",
                "If the cell called os._exit() or os.exec, use sys.exit() or subprocess.",
            )
        case "link":
            return (
                "Crashed: the Python process closed or wrote over its connection to the pool.",
                "Leave alone the file descriptors that the cell did not open, and avoid os.exec.",
            )
        case "protocol":
            return f"Crashed: the sandbox was destroyed because {death.detail}.", again
        case "evicted":
            return f"Crashed: {death.detail}.", again
        case "engine":
            return "Crashed: the container engine stopped, and the sandbox with it.", again
        case "vanished":
            detail = f" ({death.detail})" if death.detail else ""
            return f"Crashed: the whole sandbox ended or was removed{detail}.", again
        case _:
            return "Crashed: the sandbox stopped answering.", again


def with_files(loss: Loss, haul: Haul | None, held: int) -> Loss:
    """`held` counts the host's copies, which are older ones if there is no haul."""
    if haul is None:
        if not held:
            return replace(loss, files="the files in /workspace are gone")
        files = "the files in /workspace are as they were at the last checkpoint"
        return replace(loss, files=files, workspace="restored")
    files = ""
    if haul.files:
        verb = "was" if haul.files == 1 else "were"
        files = f"{'the ' * haul.whole}{count(haul.files, 'file')} in /workspace {verb} kept"
    workspace: Fate = "kept" if haul.whole else "lost"
    return replace(loss, files=files, left_behind=left_behind(haul), workspace=workspace)


def left_behind(haul: Haul) -> str:
    told = []
    if haul.missed:
        told.append(f"These files could not be kept: {listing(haul.missed)}.")
    if haul.unlisted:
        told.append(f"{count(haul.unlisted, 'file')} with too long a path could not be kept.")
    if haul.special:
        told.append(f"Links and special files are not kept: {listing(haul.special)}.")
    return " ".join(told)


def inherited(state: State) -> Loss:
    """A loss that came before the checkpoint stays one, however well the checkpoint loads."""
    return Loss(
        "",
        variables="" if "state" in state.lost else _GONE,
        files="",
        left_behind=state.notice,
        workspace="lost" if "workspace" in state.lost else "restored",
    )


def restored(behind: int, why: str) -> str:
    if not behind:
        return _BACK
    return (
        f"Variables were restored as they were {count(behind, 'finished cell')} ago; "
        f"later changes were not saved, because {why}"
    )


def unsaved(why: str) -> str:
    return f"{_GONE}: they could not be saved, because {why}"


def unloaded(why: str) -> str:
    return f"{_GONE}: they could not be restored, because {why}"


def missing(lost: list[str]) -> str:
    if not lost:
        return ""
    names = [description.partition(" ")[0] for description in lost[8:]]
    more = f"; also {listing(names, 40)}" if names else ""
    return f"These variables could not be restored: {', '.join(lost[:8])}{more}."


def truncation(exchange: Exchange, limits: Limits) -> list[str]:
    notices = []
    if exchange.cut:
        notices.append(
            f"The text was over the {format_size(limits.output)} limit, so its middle was cut. "
            "Print less, or write to a file."
        )
    if exchange.dropped:
        notices.append(
            f"{count(exchange.dropped, 'displayed item')} did not fit the limits of "
            f"{format_size(limits.output)} of text, {format_size(limits.rich_output)} of images "
            f"and HTML, and {MAX_OUTPUTS:,} outputs. "
            "Show fewer or smaller ones, or save them to files."
        )
    return notices


_NO_NETWORK = re.compile(
    "Network is unreachable|failure in name resolution|Name or service not known|gaierror"
    "|NameResolutionError|Could not resolve host|No address associated|No route to host"
    "|No matching distribution found"
)
_NO_OPTIONAL = re.compile(r"Missing optional dependency|`Import \S+` failed")
_NO_PROCESSES = re.compile(
    "can't start new thread|[Cc]annot fork|fork: retry|pthread_create failed"
)
# A fork that is refused gives the same error as a socket or a lock that would block.
_WOULD_BLOCK = "BlockingIOError: [Errno 11]"
_FORKS = re.compile("fork|spawn|_execute_child")


# How a shell or pip words a failure. Such a cell ends well, with this in what it printed.
SHELL_FAILURE = re.compile(r"^(?:ERROR|[\w/.-]{2,20}): ", re.MULTILINE)


def wall(error: CellError | None, printed: str, settings: Settings) -> str | None:
    """The explanation for an error that one of the walls caused. `printed` is what a shell said."""
    text = f"{error.name}: {error.value[:2000]}" if error else printed[-2000:]
    if error and "<_kernelpool.tools>" in error.traceback:
        return None  # it was raised on the host, where the walls are not
    limits, hosts = settings.limits, listing(list(settings.allow_hosts), 20)
    if hosts and _NO_NETWORK.search(text) and "No matching distribution" not in text:
        return (
            "This sandbox has no network but HTTP and HTTPS, through the proxy that its "
            f"environment names, to: {hosts}. Use requests or urllib."
        )
    if not hosts and _NO_NETWORK.search(text):
        return (
            "This sandbox has no network, so nothing can be downloaded or installed. "
            "Work with the files in /workspace and the packages that are installed."
        )
    error = error or CellError("", "", "")
    if error.name == "ModuleNotFoundError" or _NO_OPTIONAL.search(error.value[:2000]):
        name = re.search("['`](?:Import )?([^'`]+)['`]", error.value[:2000])
        missing = f"The module {one_line(name[1], 80)!r}" if name else "That package"
        install = " If a package index is an allowed host, `%pip install` works." * bool(hosts)
        return f"{missing} is not installed here. Use one that is (see `%pip list`).{install}"
    if error.name == "StdinNotImplementedError" or text == "EOFError: EOF when reading a line":
        return "Nobody can answer input() here. Put the value in the code, or in a file."
    if error.name == "MemoryError" or error.name.endswith("ArrayMemoryError"):
        return (
            f"The allocation was refused; this sandbox has {format_size(limits.memory)} of memory. "
            "Variables were kept. Work in smaller pieces."
        )
    if "Read-only file system" in text:
        return "That path is read-only. Write under /workspace (the working directory) or /tmp."
    if "No space left on device" in text:
        return (
            f"The disk is full: /workspace holds {format_size(limits.workspace)} and /tmp "
            f"{format_size(limits.tmp)}, in at most {MAX_FILES:,} files each. Remove some files."
        )
    if "Too many open files" in text:
        return f"A process may have {limits.open_files} files open. Close them, as `with` does."
    forked = _FORKS.search(error.traceback[-1000:] or text)
    if _NO_PROCESSES.search(text) or (_WOULD_BLOCK in text and forked):
        return (
            f"Too many processes: this sandbox allows {limits.pids}, threads included. "
            "Use fewer workers, and end the ones that are running."
        )
    return None
