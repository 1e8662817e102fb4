"""Reads requirements: our pins, and what a user adds."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from ..decoding import decode_requirements

_COMMENT = re.compile(r"(^|\s)#.*")
_HASH = re.compile(r"\s--hash[=\s]\s*(sha(?:256|384|512):[0-9a-fA-F]+)")
_OPTION = re.compile(r"(--[\w-]+|-\w)[=\s]*(.*)")
_SHORT = {"-r": "--requirement", "-c": "--constraint", "-i": "--index-url", "-f": "--find-links"}
_WITH_VALUE = {"--index-url", "--extra-index-url", "--find-links", "--trusted-host"}
_FLAGS = {"--no-index", "--pre"}
# Only wheels are ever fetched, and hashes are checked wherever they are given.
_IMPLIED = {"--only-binary", "--prefer-binary", "--require-hashes"}


@dataclass
class Wanted:
    packages: list[Requirement] = field(default_factory=list)
    constraints: list[Requirement] = field(default_factory=list)
    hashes: list[tuple[Requirement, list[str]]] = field(default_factory=list)
    options: list[str] = field(default_factory=list)
    """Lines for pip that say where to look. It expands the ${NAME} in them itself."""


def gather(packages: Sequence[str], files: Sequence[Path]) -> Wanted:
    """What the user asked for. Raises ValueError, naming the file and line where there is one."""
    if isinstance(packages, str):
        raise ValueError(f"packages takes a list, such as [{packages!r}].")
    if isinstance(files, str | os.PathLike):
        raise ValueError(f"requirements takes a list, such as [{str(files)!r}].")
    wanted = Wanted([_requirement(text.strip(), Path.cwd()) for text in packages])
    for file in files:
        _read(Path(file).expanduser(), wanted, wanted.packages, ())
    return wanted


def parse_pins(text: str) -> list[Requirement]:
    return [Requirement(line) for _, line in _lines(text)]


def _read(path: Path, wanted: Wanted, into: list[Requirement], chain: tuple[Path, ...]) -> None:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ValueError(
            f"Cannot read the requirements file {path}: {error.strerror}. Check the path."
        ) from None
    if path.resolve() in chain:
        raise ValueError(f"{path} includes itself. Remove that line.")
    text = decode_requirements(data)
    if "\0" in text:
        raise ValueError(f"{path} mixes encodings, or is not text. Save it as UTF-8.")
    for number, line in _lines(text):
        try:
            if option := _OPTION.fullmatch(line):
                name, value = _SHORT.get(option[1], option[1]), _unquote(option[2])
                if name in ("--requirement", "--constraint"):
                    nested = into if name == "--requirement" else wanted.constraints
                    _read(path.parent / value, wanted, nested, (*chain, path.resolve()))
                else:
                    wanted.options += _pip_lines(name, value, path.parent)
                continue
            into.append(_requirement(_HASH.sub("", line).strip(), path.parent))
            if hashes := _HASH.findall(line):
                wanted.hashes.append((into[-1], hashes))
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None


def _lines(text: str) -> list[tuple[int, str]]:
    """Logical lines without comments, each with the number of the line that it starts on."""
    lines: list[tuple[int, str]] = []
    continued = False
    for number, physical in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        line = _COMMENT.sub("", physical).replace("\xa0", " ").rstrip()
        start, before = lines.pop() if continued else (number, "")
        continued = line.endswith("\\")
        lines.append((start, before + line.removesuffix("\\")))
    return [(number, line.strip()) for number, line in lines if line.strip()]


def _unquote(value: str) -> str:
    return " ".join(shlex.split(value)) if value.startswith(("'", '"')) else value


def _pip_lines(name: str, value: str, folder: Path) -> list[str]:
    if name in _IMPLIED:
        return []
    if name in _FLAGS:
        return [name]
    if name not in _WITH_VALUE:
        raise ValueError(
            f"{name} cannot be used in an image, which is made of wheels only. "
            "Remove the line, or build a wheel with `pip wheel` and name that."
        )
    if name == "--find-links" and (folder / value).exists():
        value = (folder / value).absolute().as_uri()
    return [f"{name} {shlex.quote(value)}"]


def _requirement(text: str, folder: Path) -> Requirement:
    if text.endswith(".whl") and "://" not in text:
        return _local_wheel(folder / Path(text).expanduser())
    try:
        requirement = Requirement(text)
    except InvalidRequirement:
        requirement = None
    # The grammar lets a URL hold a line break, which would start another requirement.
    if requirement is None or not text.replace("\t", " ").isprintable():
        raise ValueError(
            f"{text[:200]!r} is not a requirement. Give one package, such as polars or "
            "'polars>=1.0', or the path of a wheel."
        )
    # pip would run a source tree's build on the host, and for the host.
    if requirement.url and not re.search(r"\.whl($|[?#])", requirement.url):
        raise ValueError(
            f"{requirement.name} points at source code, and an image is made of wheels only. "
            "Build one with `pip wheel` and give its path."
        )
    return requirement


def _local_wheel(path: Path) -> Requirement:
    if not path.is_file():
        raise ValueError(f"There is no wheel at {str(path)!r}. Check the path.")
    try:
        name = parse_wheel_filename(path.name)[0]
    except InvalidWheelFilename:
        raise ValueError(f"{path.name!r} is not a wheel's name. Restore its original.") from None
    return Requirement(f"{name} @ {path.absolute().as_uri()}")
