"""Explains the errors that a cell meets because it runs in a sandbox."""

from __future__ import annotations

import re

from ...config import Settings
from ...kernel import Exchange
from ...limits import MAX_FILES, Limits, format_size, max_files
from ...result import CellError
from ...spec import shared_memory
from ...text import listing
from . import substitutes

_NO_NETWORK = re.compile(
    "Network is unreachable|failure in name resolution|Name or service not known|gaierror"
    "|NameResolutionError|Could not resolve host|No address associated|No route to host"
    "|No matching distribution found"
)
_NO_PROCESSES = re.compile(
    "can't start new thread|[Cc]annot fork|fork: retry|pthread_create failed"
)
# A fork that is refused gives the same error as a socket or a lock that would block.
_WOULD_BLOCK = "BlockingIOError: [Errno 11]"
_FORKS = re.compile("fork|spawn|_execute_child")


# How a shell or pip words a failure. Such a cell ends well, with this in what it printed.
SHELL_FAILURE = re.compile(r"^(?:ERROR|[\w/.-]{2,20}): ", re.MULTILINE)


def not_returned(exchange: Exchange) -> str:
    """For a cell that saved files in /tmp or ~."""
    more = exchange.outside_count - len(exchange.outside)
    names = listing(exchange.outside) + f" and {more:,} more" * (more > 0)
    return f"Saved outside /workspace, so not returned: {names}. Save results in /workspace."


def _disk_is_full(limits: Limits) -> str:
    workspace, tmp = format_size(limits.workspace), format_size(limits.tmp)
    if limits.disk:
        return (
            f"The disk is full: /workspace holds {workspace} in at most {max_files(limits):,} "
            f"files, and /tmp {tmp}; ~ is part of /tmp. Remove some files, or raise limits.disk."
        )
    return (
        f"The disk is full: /workspace holds {workspace} and /tmp {tmp}, in at most {MAX_FILES:,} "
        "files each; ~ is part of /tmp. Remove some files. Both are in memory; the pool's setting "
        "limits.disk gives a larger workspace, on disk."
    )


def explain(error: CellError | None, printed: str, settings: Settings) -> str | None:
    """For an error that a limit or a restriction caused. `printed` is what a shell said."""
    text = f"{error.name}: {error.value[:2000]}" if error else printed[-2000:]
    if error and "<_kernelpool.tools>" in error.traceback:
        return None  # it was raised on the host, outside the sandbox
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
    if missing := substitutes.for_module(error.name, error.value[:2000], settings.image is None):
        install = " If a package index is an allowed host, `%pip install` works."
        return missing + install * bool(hosts)
    advice = substitutes.for_program(text) or substitutes.for_call(text)
    if advice and settings.image is None:
        return advice
    if error.name == "StdinNotImplementedError" or text == "EOFError: EOF when reading a line":
        return "Nobody can answer input() here. Put the value in the code, or in a file."
    if error.name == "MemoryError" or error.name.endswith("ArrayMemoryError"):
        return (
            f"The allocation was refused; this sandbox has {format_size(limits.memory)} of memory. "
            "Variables were kept. Work in smaller pieces."
        )
    if error.name == "OutOfMemoryException" and limits.disk:
        return (
            "DuckDB can spill to disk here, but its buffers for a CSV file are too large. Read the "
            "file with read_csv('name.csv', buffer_size=4_000_000), and sort by a short key."
        )
    if "Read-only file system" in text:
        return "That path is read-only. Write under /workspace (the working directory)."
    if error.name == "PicklingError" and "No space left on device" in error.traceback:
        return (
            "joblib passes large arrays to its workers as files, and they do not fit in "
            f"{format_size(max(shared_memory(limits), limits.tmp))}. Use n_jobs=1, or threads."
        )
    if "No space left on device" in text:
        return _disk_is_full(limits)
    if limits.disk and ("File too large" in text or "File size limit exceeded" in text):
        return f"No file can be larger than /workspace, which holds {format_size(limits.disk)}."
    if "Too many open files" in text:
        return f"A process may have {limits.open_files} files open. Close them, as `with` does."
    forked = _FORKS.search(error.traceback[-1000:] or text)
    if _NO_PROCESSES.search(text) or (_WOULD_BLOCK in text and forked):
        return (
            f"Too many processes: this sandbox allows {limits.pids}, threads included. "
            "Use fewer workers, and end the ones that are running."
        )
    return None
