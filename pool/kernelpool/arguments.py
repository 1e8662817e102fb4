"""What a caller says about one cell, command, context or lease.

Each is checked as it is made, so that a bad one costs no sandbox and no request.
"""

from __future__ import annotations

import os
import posixpath
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from .config import check_code, check_environment, check_key, check_profile_name, check_seconds
from .errors import LimitExceeded
from .groups import DEFAULT_PROFILE
from .limits import KIB, MAX_CODE_BYTES, MAX_PATH_BYTES, format_size
from .spec import WORKSPACE

MAX_METADATA = 256 * KIB
SIGKILL = 9  # Linux's number
MAX_ARGUMENT_BYTES = 128 * KIB - 1  # Linux's limit

CommandLine = str | Sequence[str | os.PathLike[str]]
Folder = str | os.PathLike[str]

LANGUAGE = re.compile(r"[\w.+#-]{1,64}", re.ASCII)
_UNSENDABLE = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")
_ALIASES = {
    **dict.fromkeys(("py", "python3"), "python"),
    **dict.fromkeys(("sh", "shell"), "bash"),
    "js": "javascript",
    "ts": "typescript",
}


@dataclass(slots=True)
class CellArguments:
    """With no `language` and no `context`, the cell is for the main Python kernel."""

    code: str
    timeout: float | None = None
    structured: bool = False
    language: str | None = None
    context: str | None = None
    env: Mapping[str, str] | None = None  # for this cell only
    on_timeout: Literal["replace", "interrupt"] | None = None

    def __post_init__(self) -> None:
        self.code = check_code(self.code)
        if self.timeout is not None:
            self.timeout = check_seconds("timeout", self.timeout)
        if not isinstance(self.structured, bool):
            raise TypeError(f"structured must be True or False, not {self.structured!r:.60}.")
        if self.context is not None:
            check_key(self.context, "A context's id")
            if self.language is not None:
                raise ValueError("Give language or context, not both: a context has its language.")
        elif self.language is not None:
            language = check_language(self.language)
            self.language = None if language == "python" else language
        if self.env is not None:
            self.env = check_environment(self.env)


@dataclass(slots=True, init=False)
class ContextArguments:
    language: str
    cwd: str

    def __init__(self, language: str = "python", cwd: Folder | None = None) -> None:
        self.language, self.cwd = check_language(language), _folder(cwd)


@dataclass(slots=True)
class CommandArguments:
    command: CommandLine
    stdin: bytes | str | None = None
    cwd: Folder | None = None
    env: Mapping[str, str] | None = None
    timeout: float | None = None

    def __post_init__(self) -> None:
        self.command = _command(self.command)
        if self.stdin is not None:
            self.stdin = check_input("stdin", self.stdin)
        self.cwd, self.env = _folder(self.cwd), check_environment(self.env)
        if self.timeout is not None:
            self.timeout = check_seconds("timeout", self.timeout)

    @property
    def line(self) -> str:
        command = self.command
        return command if isinstance(command, str) else shlex.join(map(str, command))

    @property
    def input(self) -> bytes:
        return check_input("stdin", self.stdin or b"")


@dataclass(frozen=True)
class LeaseArguments:
    """None is what the caller left out. No message repeats a value of `env` or `metadata`."""

    profile: str | None = None
    env: Mapping[str, str] | None = field(default=None, repr=False)
    metadata: Mapping[str, str] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.profile is not None:
            check_profile_name(self.profile)
        if self.env is not None:
            object.__setattr__(self, "env", check_environment(self.env))
        if self.metadata is not None:
            object.__setattr__(self, "metadata", _metadata(self.metadata))

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def check_agrees(self, existing: LeaseArguments) -> None:
        """For a key that has a session, which was leased with `existing`."""
        profile = existing.profile or DEFAULT_PROFILE
        for name, value in self.given().items():
            if value != (profile if name == "profile" else getattr(existing, name) or {}):
                what = f"the profile {profile!r}, not {value!r}"
                raise ValueError(
                    f"This key has a session with {what if name == 'profile' else f'other {name}'}."
                    f" Leave {name} out to get that session, or close it first."
                )


def check_language(language: object) -> str:
    if not (isinstance(language, str) and LANGUAGE.fullmatch(language)):
        raise ValueError(f"language={language!r:.80} must be a name, such as 'bash'.")
    return _ALIASES.get(language.lower(), language.lower())


def check_input(name: str, data: object) -> bytes:
    if isinstance(data, str):
        return data.encode(errors="surrogateescape")
    if not isinstance(data, bytes | bytearray | memoryview):
        raise TypeError(f"{name} must be text or bytes, not {type(data).__name__}.")
    return bytes(data)


def check_signal(signal: object) -> int:
    if isinstance(signal, bool) or not isinstance(signal, int) or not 0 < signal <= 64:
        raise ValueError(f"signal={signal!r:.60} must be one of Linux's numbers, from 1 to 64.")
    return int(signal)


def _text(what: str, value: object, most: int) -> str:
    if not isinstance(text := os.fspath(value) if isinstance(value, os.PathLike) else value, str):
        raise TypeError(f"{what} must be text, not {type(value).__name__}.")
    if _UNSENDABLE.search(text):
        raise ValueError(f"{what} may hold no NUL and no lone surrogate.")
    if len(text.encode(errors="surrogateescape")) > most:
        raise LimitExceeded(
            f"{what} is longer than {format_size(most)}. Put long text in a file, or in stdin."
        )
    return text


def _command(command: object) -> str | list[str]:
    if isinstance(command, str):
        return _text("A shell line", command, MAX_ARGUMENT_BYTES)
    if not isinstance(command, Sequence) or isinstance(command, bytes):
        kind = type(command).__name__
        raise TypeError(f"command must be a shell line or a list of arguments, not {kind}.")
    argv = [_text("An argument", each, MAX_ARGUMENT_BYTES) for each in command]
    if not (argv and argv[0]):
        raise ValueError("A list of arguments must begin with a program's name.")
    _text("The list of arguments", " ".join(argv), MAX_CODE_BYTES // 2)
    return argv


def _folder(cwd: object) -> str:
    path = "" if cwd is None else _text("cwd", cwd, MAX_PATH_BYTES)
    return posixpath.normpath(posixpath.join(WORKSPACE, path))


def _metadata(metadata: object) -> dict[str, str]:
    if not isinstance(metadata, Mapping) or not all(
        isinstance(text, str) for pair in metadata.items() for text in pair
    ):
        raise ValueError("metadata must map text to text.")
    if sum(len(name) + len(value) for name, value in metadata.items()) > MAX_METADATA:
        raise ValueError(f"metadata is larger than {format_size(MAX_METADATA)}.")
    return dict(metadata)
