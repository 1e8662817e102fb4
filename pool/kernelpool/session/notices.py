"""What a model is told when something went wrong: what happened, what is left, what to do."""

from __future__ import annotations

import re
from dataclasses import dataclass

from ..kernel import Death, Exchange
from ..limits import MAX_FILES, MAX_OUTPUTS, Limits, format_size
from ..result import CellError, Fate
from ..text import count, listing, one_line
from .spool import Haul

# Linux's numbers, which are not every host's.
_SIGNALS = (
    "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP "
    "TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS"
)


@dataclass(frozen=True)
class Loss:
    """A sandbox that a conversation lost."""

    what: str
    survived: str = "Variables, imports and files are gone."
    advice: str = ""
    state: Fate = "lost"
    workspace: Fate = "lost"

    def now(self) -> str:
        return f"{self.what} {self.survived} {self.advice}".strip()

    def earlier(self) -> str:
        return f"Before this cell ran, the sandbox was replaced. {self.what} {self.survived}"


def timeout(seconds: float) -> str:
    return f"Timeout: the cell was stopped at its {seconds:g} s limit."


TIMEOUT_ADVICE = "Do less in one cell, and look for a loop or a wait that never ends."
INTERRUPTED = "Interrupted: the cell was stopped before it finished."
IGNORED_INTERRUPT = "Interrupted: the cell did not stop when asked, so it was killed."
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
                "To end a cell early, use sys.exit() and not os._exit().",
            )
        case "link":
            return (
                "Crashed: the Python process closed or wrote over its connection to the pool.",
                "Leave alone the file descriptors that the cell did not open, and avoid os.exec.",
            )
        case "protocol":
            return f"Crashed: the sandbox was destroyed because {death.detail}.", again
        case "engine":
            return "Crashed: the container engine stopped, and the sandbox with it.", again
        case "vanished":
            detail = f" ({death.detail})" if death.detail else ""
            return f"Crashed: the whole sandbox ended or was removed{detail}.", again
        case _:
            return "Crashed: the sandbox stopped answering.", again


def survivors(haul: Haul | None) -> str:
    if haul is None:
        return "Variables, imports and the files in /workspace are gone."
    text = "Variables and imports are gone"
    if haul.files:
        some = "the " if haul.whole else ""
        verb = "was" if haul.files == 1 else "were"
        text += f"; {some}{count(haul.files, 'file')} in /workspace {verb} kept"
    return f"{text}.{left_behind(haul)}"


def left_behind(haul: Haul) -> str:
    text = ""
    if haul.missed:
        text += f" These files could not be kept: {listing(haul.missed)}."
    if haul.unlisted:
        text += f" {count(haul.unlisted, 'file')} with too long a path could not be kept."
    if haul.special:
        text += f" Links and special files are not kept: {listing(haul.special)}."
    return text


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
            f"{format_size(limits.rich_output)} and {MAX_OUTPUTS:,} outputs. "
            "Show fewer or smaller ones, or save them to files."
        )
    return notices


_NO_NETWORK = re.compile(
    "Network is unreachable|failure in name resolution|Name or service not known|gaierror"
    "|NameResolutionError|Could not resolve host|No address associated|No route to host"
    "|No matching distribution found"
)
_NO_PROCESSES = re.compile(
    r"can't start new thread|BlockingIOError: \[Errno 11\]|[Cc]annot fork|fork: retry"
    "|pthread_create failed"
)


def wall(error: CellError | None, printed: str, limits: Limits) -> str | None:
    """The explanation for an error that one of the walls caused. `printed` is what a shell said."""
    text = f"{error.name}: {error.value[:2000]}" if error else printed[-2000:]
    if _NO_NETWORK.search(text):
        return (
            "This sandbox has no network, so nothing can be downloaded or installed. "
            "Work with the files in /workspace and the packages that are installed."
        )
    if not error:
        return None
    if error.name == "ModuleNotFoundError" or "Missing optional dependency" in text:
        name = re.search("['`]([^'`]+)['`]", error.value[:2000])
        missing = f"The module {one_line(name[1], 80)!r}" if name else "That package"
        return f"{missing} is not installed in this sandbox. Use one that is (see `%pip list`)."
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
    if _NO_PROCESSES.search(text):
        return (
            f"Too many processes: this sandbox allows {limits.pids}, threads included. "
            "Use fewer workers, and end the ones that are running."
        )
    return None
