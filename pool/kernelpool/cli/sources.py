"""Where settings come from: the file, the variables and the flags."""

from __future__ import annotations

import csv
import difflib
import os
import sys
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from .decoding import decode, read_bounded
from .kinds import Kind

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
    kinds: Mapping[str, Kind], known: Collection[str], file: Path | None, flags: Mapping[str, Any]
) -> dict[str, Any]:
    """The value of each setting in `kinds` that was given. Others in `known` are passed over."""
    given = [
        *(_from_file(file, known) if file else ()),
        *_from_variables(kinds, known),
        *(_Given(name, v, flag_name(name)) for name, v in flags.items() if v not in (None, [])),
    ]
    winners = {each.name: each for each in given if each.name in kinds}
    return {name: _read(kinds[name], each) for name, each in winners.items()}


def _read(kind: Kind, given: _Given) -> Any:
    try:
        return kind.read(given.value, given.folder)
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"{given.label} must be {kind.expects}.") from None


def _from_file(file: Path, known: Collection[str]) -> Iterator[_Given]:
    table = _load(file)
    # In Python the limits are an object of their own, so a [limits] table is natural too.
    limits = table.pop("limits") if isinstance(table.get("limits"), dict) else {}
    for name, value in [*table.items(), *limits.items()]:
        if name not in known:
            nearest = difflib.get_close_matches(name.lower(), known, 1)
            mend = f"Did you mean {nearest[0]!r}?" if nearest else "See --help for the names."
            if isinstance(value, dict) and any(key in known for key in value):
                mend = f"Remove the line [{name}]: settings need no heading."
            raise ValueError(f"{file}: {name!r} is not a setting. {mend}")
        if name in table and name in limits:
            raise ValueError(f"{file}: {name} is set twice, once under [limits]. Remove one.")
        # TOML gives every line after [env] to that table, so a limit there would not apply.
        for key, inner in value.items() if isinstance(value, dict) else ():
            if key in known and not str(inner).startswith("/"):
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
        mend = 'A line reads like this: memory = "1g"'
        if any(mark in text for mark in "\xa0\u201c\u201d"):
            mend = "It holds no-break spaces or curly quotes; use plain ones."
        raise ValueError(f"{file} is not valid TOML: {error}. {mend}") from None


def _from_variables(kinds: Mapping[str, Kind], known: Collection[str]) -> Iterator[_Given]:
    for variable, text in os.environ.items():
        # Compose and CI systems pass on a variable that is not set as an empty one.
        if not variable.startswith(PREFIX) or not text.strip():
            continue
        name = variable.removeprefix(PREFIX).lower()
        if name in kinds:
            yield _Given(name, _split(text) if kinds[name].many else text, variable)
        elif name == "max_output":
            raise ValueError(f"{variable} is not a setting. Did you mean {PREFIX}OUTPUT?")
        # Only a near miss is an error: Kubernetes sets many such names for a Service kernelpool.
        elif name not in known and (near := difflib.get_close_matches(name, known, 1, 0.8)):
            raise ValueError(
                f"{variable} is not a setting. Did you mean {PREFIX}{near[0].upper()}?"
            )


def _split(text: str) -> list[str]:
    return [item for row in csv.reader(text.splitlines(), skipinitialspace=True) for item in row]
