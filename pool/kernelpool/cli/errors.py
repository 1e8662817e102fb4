"""How a command fails: one line on stderr, and an exit code."""

from __future__ import annotations

import errno
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from ..errors import KernelPoolError, LimitExceeded, install_command
from ..result import Result
from ..text import one_line

USAGE = 2  # the arguments, the settings, or a file that they name
FAILURE = 125  # the pool itself, as with `docker run` and `timeout`
INTERRUPTED = 130
BROKEN_PIPE = 141

# What a path in the arguments can cause. Any other OSError is not the user's doing.
_FIXES: dict[int | None, str] = {
    errno.ENOENT: "Check the path.",
    errno.ENOTDIR: "Check the path.",
    errno.ENAMETOOLONG: "Check the path.",
    errno.EISDIR: "Name a file.",
    errno.EEXIST: "Choose another path.",
    errno.EROFS: "Choose another path.",
    errno.EACCES: "Check the path and its permissions.",
    errno.EPERM: "Check the path and its permissions.",
    errno.ELOOP: "",
    errno.EINVAL: "",
}


def exit_code(result: Result) -> int:
    # A process has eight bits for it, in which sys.exit(256) would read as success.
    return 0 if result.ok else min(max(result.exit_code, 1), 255)


def say(text: str) -> None:
    """A line of the command's own, on stderr. `text` may hold a sandbox's words."""
    print(f"kernelpool: {one_line(text, 2000)}", file=sys.stderr, flush=True)


def report(error: Exception) -> int:
    """Say what went wrong, and return the exit code."""
    message, code = _explain(error)
    say(message)
    return code


def _explain(error: Exception) -> tuple[str, int]:
    # By its method, since the class is Click's in older Typers and private in newer ones.
    if hasattr(error, "format_message"):
        command = getattr(getattr(error, "ctx", None), "command_path", "kernelpool")
        return f"{_sentence(error.format_message())} See `{command} --help`.", USAGE
    if isinstance(error, KernelPoolError) and not isinstance(error, LimitExceeded):
        return str(error), FAILURE
    if isinstance(error, ValueError | LimitExceeded):
        return str(error), USAGE
    if isinstance(error, OSError):
        prefix = f"{error.filename}: " if error.filename else ""
        fix = _FIXES.get(error.errno, "")
        cause = _sentence(error.strerror or str(error))
        return f"{prefix}{cause} {fix}", USAGE if error.errno in _FIXES else FAILURE
    cause = _sentence(f"{type(error).__name__}: {error}")
    return f"Unexpected {cause} Set KERNELPOOL_DEBUG=1 to see the traceback.", FAILURE


def _sentence(text: str) -> str:
    return text if text.rstrip(") ").endswith((".", "?")) else f"{text}."


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Around imports that need an extra: `with needs_extra("server"): from ..server import app`."""
    try:
        yield
    except ModuleNotFoundError as error:
        missing = (error.name or "kernelpool").partition(".")[0]
        if missing == "kernelpool":
            raise
        # The `pip` on the PATH may be another environment's, and would ask an index for this name.
        raise KernelPoolError(
            f"This command needs {missing}, which comes with the {extra!r} extra. "
            f"Add it with: {install_command(extra)}"
        ) from error
