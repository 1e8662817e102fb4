"""Where settings come from: the file, the environment and the flags."""

from __future__ import annotations

import csv
import difflib
import os
import sys
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..decoding import decode, read_bounded
from .parsers import Parser

PREFIX = "KERNELPOOL_"


class _Given(NamedTuple):
    name: str
    value: Any
    label: str  # as the user wrote it
    folder: Path = Path()


def flag_name(name: str) -> str:
    # To a command, --output is where its results go.
    return "--max-output" if name == "output" else f"--{name.replace('_', '-')}"


def gather(
    parsers: Mapping[str, Parser],
    known: Collection[str],
    file: Path | None,
    flags: Mapping[str, Any],
) -> dict[str, Any]:
    """The value of each setting in `parsers` that was given. Others in `known` are passed over."""
    given = [
        *(_from_file(file, known) if file else ()),
        *_from_environment(parsers, known),
        *(_Given(name, v, flag_name(name)) for name, v in flags.items() if v not in (None, [])),
    ]
    winners = {each.name: each for each in given if each.name in parsers}
    return {name: _read(parsers[name], each) for name, each in winners.items()}


def _read(parser: Parser, given: _Given) -> Any:
    try:
        return parser.read(given.value, given.folder)
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"{given.label} must be {parser.expects}.") from None


def _from_file(file: Path, known: Collection[str]) -> Iterator[_Given]:
    table = _load(file)
    # In Python the limits are an object of their own, so a [limits] table is natural too.
    limits = table.pop("limits") if isinstance(table.get("limits"), dict) else {}
    for name, value in [*table.items(), *limits.items()]:
        if name not in known:
            nearest = difflib.get_close_matches(name.lower(), known, 1)
            fix = f"Did you mean {nearest[0]!r}?" if nearest else "See --help for the names."
            if isinstance(value, dict) and any(key in known for key in value):
                fix = f"Remove the line [{name}]: settings need no heading."
            raise ValueError(f"{file}: {name!r} is not a setting. {fix}")
        if name in table and name in limits:
            raise ValueError(f"{file}: {name} is set twice, once under [limits]. Remove one.")
        # TOML gives every line after [env] to that table, so a limit there would not apply.
        for key, inner in value.items() if isinstance(value, dict) else ():
            if key in known and not (isinstance(inner, dict) or str(inner).startswith("/")):
                raise ValueError(f"{file}: {key} is under [{name}]. Move it above that line.")
        yield _Given(name, value, f"{file}: {name}", file.absolute().parent)


def _load(file: Path) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    text = decode(read_bounded(file), str(file))
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        fix = 'A line reads like this: memory = "1g"'
        if any(mark in text for mark in "\xa0\u201c\u201d"):
            fix = "It holds no-break spaces or curly quotes; use plain ones."
        raise ValueError(f"{file} is not valid TOML: {error}. {fix}") from None


def _from_environment(parsers: Mapping[str, Parser], known: Collection[str]) -> Iterator[_Given]:
    for variable, text in os.environ.items():
        # Compose and CI systems pass on an unset environment variable as an empty one.
        if not variable.startswith(PREFIX) or not text.strip():
            continue
        name = variable.removeprefix(PREFIX).lower()
        if name in parsers:
            yield _Given(name, _split(text) if parsers[name].many else text, variable)
        elif name == "max_output":
            raise ValueError(f"{variable} is not a setting. Did you mean {PREFIX}OUTPUT?")
        # Only a near miss is an error: Kubernetes sets many such names for a Service kernelpool.
        elif name not in known and (near := difflib.get_close_matches(name, known, 1, 0.8)):
            meant = PREFIX + near[0].upper()
            raise ValueError(f"{variable} is not a setting. Did you mean {meant}?")


def _split(text: str) -> list[str]:
    return [item for row in csv.reader(text.splitlines(), skipinitialspace=True) for item in row]
