"""What a model is told when something went wrong: what happened, what is left, what to do."""

from __future__ import annotations

from ..config import Settings
from ..errors import Closed
from ..kernel import Death, Exchange
from ..kernel.disk import DiskFull
from ..kernel.exchange import max_values
from ..kernel_image.guest.frames import MAX_PER_CELL
from ..limits import MAX_OUTPUTS, MIB, Limits, format_size, max_files
from ..text import count, listing, one_line
from .losses import Beside, Ended, Failure, Loss, NotSaved, Stopped
from .workspace.host_copy import CopyReport

# Linux's numbers, which are not every host's.
_SIGNALS = (
    "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP "
    "TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS"
)
NOT_STARTED = "Interrupted: the cell was stopped before it began. Nothing has changed."
SHUTDOWN = "Interrupted: the pool was closed, as its service or program is shutting down."
JOB_CANCELLED = "Interrupted: the job was cancelled before it began. Nothing has changed."
JOB_UNKNOWN = (
    "Crashed: the service or program stopped before this job's result was saved. The job may have "
    "run in whole, in part or not at all, and it is not run again."
)
JOB_OUTPUT_DROPPED = "This job's output is no longer kept, as later jobs needed the room."
SUPERSEDED = "The session was closed, and its key has a newer one."
_STOPS = {
    "interrupted": "Interrupted: the cell was stopped before it finished.",
    "ignored_interrupt": "Interrupted: the cell did not stop when asked, so it was killed.",
    "shutdown": SHUTDOWN,
    "context_ended": "Interrupted: the cell's context was restarted or closed.",
    "no_answer": "The kernel stopped answering between cells, so it was killed.",
}
FAILURES = {  # each follows "because"
    "ended": "the sandbox ended before they were saved",
    "fork": "the kernel could not fork ({})",
    "no_answer": "the kernel did not answer",
    "save_timeout": "saving them took too long",
    "save_memory": "memory was too short",
    "save_cut_off": "saving them was cut off",
    "too_large": "they are larger than twice the memory limit",
    "host": "the host could not hold them ({})",
    "load_timeout": "loading them took too long",
    "load_memory": "they do not fit in memory",
    "load_crash": "loading them crashed",
    "load_error": "loading them failed ({})",
    "error": "{}",
}


def failure(why: Failure | None) -> str:
    return FAILURES[why.reason].format(why.detail) if why else FAILURES["ended"]


def ending(reason: str, settings: Settings) -> str:
    """Why a session has ended."""
    return {
        "closed": "The session was closed.",
        "idle": f"The session ended after {settings.idle_timeout or 0:g} s without use.",
        "lifetime": f"The session reached its {settings.max_lifetime or 0:g} s lifetime.",
        "pool_closed": "The pool was closed.",
        "dropped": "The stored session for this key had expired, or was dropped to make room.",
        "superseded": SUPERSEDED,
        "moved": "The pool was cut off from its store for too long, and gave this session up. "
        "Its key goes on from the last state that was saved.",
        "missing": "The stored session for this key is no longer in the store.",
        "awake": "The program or replica stopped without saving this session.",
        "unsaved": "The session's latest state could not be written to the store, and was dropped.",
        "stored_lifetime": "The stored session for this key had reached its lifetime.",
    }[reason]


def cut_off(why: str) -> str:
    return (
        f"This ran, but the pool is cut off from its store ({why}), so the session may go on from "
        "the last state that was saved. The next result will say so, if it does."
    )


def job_failed(error: BaseException) -> str:
    """For a job whose call raised, which it does only before it has run anything."""
    closed = isinstance(error, Closed) and error.reason == "pool_closed"
    return f"{SHUTDOWN if closed else f'Interrupted: {error}'} The job had not begun."


def stale(status: str, last_cell: str | None, settings: Settings) -> str:
    """For a stored state that may not be the last one that its session had."""
    when = "the last time that it was saved"
    if last_cell:
        when += f", after the cell `{one_line(last_cell, 60)}`"
    what = ending(status, settings)
    return f"{what} Its variables and files are from {when}; what later cells did is gone."


def not_saved(notes: list[NotSaved]) -> list[str]:
    templates = {
        "store": "The session could not be written to the store ({}), so its latest changes "
        "would not survive a restart of the program.",
        "files": "Some files could not be saved ({}), so they would be lost with the sandbox.",
        "variables": "The variables could not be saved, because {}, so the latest changes to them "
        "would not survive a crash.",
    }
    told = [templates[note.what].format(note.why) for note in notes if note.what in templates]
    if names := [f"{note.name} ({note.why})" for note in notes if note.what == "variable"]:
        told.append(
            f"These variables could not be saved, and would not survive a crash: {listing(names)}. "
            "The others were saved."
        )
    return told


def survived(stop: Stopped) -> str:
    """For a cell that was stopped in a sandbox that goes on."""
    what, advice = _stop(stop)
    kept = "Variables and files were kept, with whatever the cell had changed so far."
    return f"{what} {kept} {advice}".strip()


def loss(
    facts: Loss, settings: Settings, *, in_this_cell: bool = False, subject: str = "cell"
) -> str:
    if facts.kernel:
        return _kernel_loss(facts, settings, in_this_cell)
    what, advice = _cause(facts.cause, settings)
    if isinstance(facts.cause, Closed) and facts.cause.reason == "moved":
        return what
    if facts.bystander and not isinstance(facts.cause, Closed):
        whose = " A cell of the main Python kernel had to be killed."
        whose *= isinstance(facts.cause, Stopped)
        what, advice = f"This {facts.bystander} ended with its sandbox.{whose} {what}", ""
    variables, files = _variables(facts), _files(facts)
    if not (what or files or facts.behind) and facts.variables == "restored":
        variables = ""  # nothing went wrong
    left = "; ".join(filter(None, (variables, files)))
    sentences = (
        f"Before this {subject} ran, the sandbox was replaced."
        if what and not in_this_cell
        else "",
        what,
        left and f"{left}.",
        _missing(facts.missing),
        facts.carried,
        left_behind(facts.report) if facts.report else "",
        _scratch(facts.scratch),
        *_beside(facts.beside),
        advice if in_this_cell else "",
    )
    return " ".join(filter(None, sentences))


def _beside(lost: Beside) -> list[str]:
    kernels, commands = listing(list(lost.kernels)), listing([f"`{c}`" for c in lost.commands])
    return [
        kernels and f"The variables of these other kernels are gone: {kernels}.",
        commands and f"These background commands no longer run: {commands}.",
    ]


def _kernel_loss(facts: Loss, settings: Settings, in_this_cell: bool) -> str:
    cause, name = facts.cause, f"the {facts.kernel} kernel"
    if cause is None:
        return f"The variables of {name} did not outlast its earlier sandbox."
    what, advice = _cause(cause, settings)
    if isinstance(cause, Death) and cause.cause == "oom":
        what = f"{_sandbox_full(settings.limits)}, so {name} was killed."
    elif isinstance(cause, Death) and cause.cause == "exit":
        status = cause.status or 0
        how = f"was killed by {_signal(-status)}" if status < 0 else f"exited with code {status}"
        what, advice = f"Crashed: {name} {how}.", ""
        if facts.kernel.startswith("bash") and status >= 0:
            advice = "`exit` and `set -e` end the shell; use them in a subshell, inside ( )."
    elif isinstance(cause, Death):
        what = f"Crashed: {name} closed or wrote over its connection to the pool."
    left = f"The variables of {name} are gone; the files and the other kernels were kept."
    if in_this_cell:
        return f"{what} {left} {advice}".strip()
    return f"Before this cell ran, its kernel was replaced. {what} {left}"


def _sandbox_full(limits: Limits) -> str:
    return f"Out of memory: the sandbox went over the {format_size(limits.memory)} limit"


def command_stopped(why: str, seconds: float | None, limits: Limits) -> str:
    """For a command that was killed in a sandbox that goes on."""
    what = {
        "oom": f"{_sandbox_full(limits)}, so the command was killed.",
        "timeout": f"Timeout: the command was killed at its {seconds or 0:g} s limit, with all "
        "that it had started.",
        "killed": "Interrupted: the command was killed, with all that it had started.",
        "pool_closed": SHUTDOWN,
    }[why]
    return f"{what} Variables and files were kept."


def _cause(cause: object, settings: Settings) -> tuple[str, str]:
    """What happened, and the advice for it."""
    match cause:
        case Death():
            return death_of(cause, settings.limits)
        case Stopped():
            return _stop(cause)
        case Ended():
            return ending(cause.reason, settings), ""
        case Closed(reason="pool_closed"):
            return SHUTDOWN, ""
        case Closed():
            return f"Interrupted: {cause}", ""
    return "", ""


def _stop(stop: Stopped) -> tuple[str, str]:
    if stop.reason != "timeout":
        return _STOPS[stop.reason], ""
    return (
        f"Timeout: the cell was stopped at its {stop.seconds:g} s limit.",
        "Do less in one cell, and look for a loop or a wait that never ends.",
    )


def _signal(number: int) -> str:
    names = _SIGNALS.split()
    return f"SIG{names[number - 1]}" if number <= len(names) else f"signal {number}"


def _out_of_memory(death: Death, limits: Limits) -> tuple[str, str]:
    who, limit = "the sandbox" if death.idle else "the cell", format_size(limits.memory)
    what = f"Out of memory: {who} went over the {limit} limit."
    advice = "Read the data in chunks, or fewer columns."
    if death.thrashing:
        what = (
            f"Out of memory: {who} was thrashing. It held so much of the {limit} limit that its "
            "libraries no longer fit, and were read from disk again and again."
        )
    if death.in_files >= limits.memory // 10:
        size = format_size(round(death.in_files / MIB) * MIB)
        what += f" Files count as memory here, and they held {size}."
        advice = f"Remove the files that are not needed. {advice}"
    return what, advice


_HOST_IS_FULL = "the host's own disk is nearly full"


def _over(reason: str, limits: Limits) -> str:
    size, files = format_size(limits.workspace), f"{max_files(limits):,} files"
    return "its limit of " + {"size": size, "files": files}.get(reason, f"{size} in {files}")


def _breach(reason: str, limits: Limits) -> tuple[str, str]:
    """`reason` is the word of the watcher outside the sandbox, or empty for the supervisor's."""
    if reason == "again":
        return "Out of disk: /workspace went on growing past its limit, and was removed.", ""
    what = f"/workspace grew far past {_over(reason, limits)}"
    if reason in ("host", "reserve"):
        what = _HOST_IS_FULL
    return (
        f"Out of disk: {what}, so the sandbox was stopped.",
        "Remove files before anything else: a workspace that goes on growing is removed.",
    )


def disk_full(full: DiskFull, limits: Limits) -> str:
    """For a cell in a sandbox that goes on."""
    what = f"/workspace went over {_over(full.reason, limits)}"
    advice = "Remove files in one cell, and write in the next; or raise limits.disk."
    if full.reason == "host":
        what, advice = _HOST_IS_FULL, "Remove files that are not needed, or try again later."
    if full.hard:
        when = "cannot grow now" if full.lasts else "could not grow for a time"
        return f"Out of disk: {what}, so /workspace {when}. {advice}"
    if not full.lasts:
        return f'Out of disk: {what} for a time, when writes failed with "File too large".'
    return (
        f'Out of disk: {what}, so every write to a file now fails with "File too large". '
        f"The files were kept. {advice}"
    )


def death_of(death: Death, limits: Limits) -> tuple[str, str]:
    again = "Run the cell again, after the ones that it needs."
    status = death.status or 0
    match death.cause:
        case "oom":
            return _out_of_memory(death, limits)
        case "host_oom":
            return (
                "Out of memory: the host machine ran out, although the sandbox was within its "
                f"{format_size(limits.memory)} limit.",
                "Try again later, or use less memory.",
            )
        case "disk" if death.detail == "unwatched":
            return "Crashed: the watcher of its disk ended, so the sandbox was ended too.", again
        case "disk":
            return _breach(death.detail, limits)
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


def _variables(facts: Loss) -> str:
    gone, why = "Variables and imports are gone", failure(facts.failure)
    when = "after the last finished cell"
    if facts.behind:
        when = f"{count(facts.behind, 'finished cell')} ago; later changes were not saved"
        when += f", because {why}"
    return {
        "gone": gone,
        "gone_earlier": "",
        "kept": "",
        "unsaved": f"{gone}: they could not be saved, because {why}",
        "unloadable": f"{gone}: they could not be restored, because {why}",
        "restored": f"Variables were restored as they were {when}",
    }[facts.variables]


def _missing(lost: tuple[tuple[str, str], ...]) -> str:
    if not lost:
        return ""
    first = ", ".join(f"{name} ({why})" for name, why in lost[:8])
    more = f"; also {listing([name for name, _ in lost[8:]], 40)}" if lost[8:] else ""
    return f"These variables could not be restored: {first}{more}."


def _files(facts: Loss) -> str:
    if facts.files == "salvaged" and (report := facts.report) and report.files:
        verb = "was" if report.files == 1 else "were"
        return f"{'the ' * report.whole}{count(report.files, 'file')} in /workspace {verb} kept"
    return {
        "gone": "so are the files in /workspace",
        "unreachable": "the files in /workspace are gone",
        "handed_over": "the files in /workspace were kept",
        "older": "the files in /workspace are as they were at the last checkpoint",
        "unrestorable": f"not all files could be put back ({facts.files_error})",
    }.get(facts.files, "")


def _scratch(paths: tuple[str, ...]) -> str:
    return f"Files in /tmp and ~ are gone, such as {listing(list(paths))}." if paths else ""


def left_behind(report: CopyReport) -> str:
    told = []
    if report.missed:
        told.append(f"These files could not be kept: {listing(report.missed)}.")
    if report.unlisted:
        told.append(f"{count(report.unlisted, 'file')} with too long a path could not be kept.")
    if report.special:
        told.append(f"Links and special files are not kept: {listing(report.special)}.")
    return " ".join(told)


def text_cut(limit: int, part: str = "middle") -> str:
    return (
        f"The text was over the {format_size(limit)} limit, so its {part} was cut. "
        "Print less, or write to a file."
    )


def truncation(exchange: Exchange, limits: Limits) -> list[str]:
    notices = []
    if exchange.cut:
        notices.append(text_cut(limits.output))
    if exchange.dropped:
        caps = {
            "output": f"{format_size(limits.output)} of text",
            "rich_output": f"{format_size(limits.rich_output)} of images and HTML",
            "outputs": f"{MAX_OUTPUTS:,} displayed items",
            "messages": f"{MAX_PER_CELL:,} updates",
            "values": f"{max_values(limits):,} values in JSON",
        }
        reached = " and ".join(words for cap, words in caps.items() if cap in exchange.caps)
        notices.append(
            f"{count(exchange.dropped, 'displayed item')} did not fit the limits of "
            f"{reached or 'output'} for one cell. "
            "Show fewer or smaller ones, or save them to files."
        )
    return notices
