"""Parses a setting's value from text or from TOML.

These only convert. The ranges are checked by Pool and Limits, as they are for Python's callers.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

_UNITS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_TRUTH = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)


@dataclass(frozen=True)
class Parser:
    metavar: str
    expects: str  # completes "must be ..."
    # Takes text, or any TOML value, and the folder that relative paths start from. A ValueError
    # or TypeError from it is reported with `expects`, and never with the value: it may be secret.
    read: Callable[[Any, Path], Any]
    many: bool = False  # its flag repeats, and `read` gets a list; else text is split at commas


def _only(value: Any, *types: type) -> Any:
    if type(value) not in types:
        raise TypeError
    return value


def _switch(value: Any, _: Path) -> bool:
    return _only(_TRUTH.get(str(value).strip().lower()), bool) is True


def _auto(value: Any, folder: Path) -> bool | str:
    return "auto" if str(value).strip().lower() == "auto" else _switch(value, folder)


def _seconds(value: Any, _: Path) -> float:
    if isinstance(value, str) and (match := re.fullmatch(r"(.*[\d.]) ?([a-z]*)", value.strip())):
        if match[2] not in _UNITS:
            raise ValueError
        return float(match[1]) * _UNITS[match[2]]
    return float(_only(value, int, float))


def _path(value: Any, folder: Path) -> str:
    if not _only(value, str):
        raise ValueError
    return str(folder / os.path.expanduser(value))


def _store(value: Any, folder: Path) -> str:
    is_url = re.match(r"s3:|\w\w+:/", _only(value, str), re.I)
    return str(value) if is_url else _path(value, folder)


def _names(value: Any, _: Path) -> list[str]:
    items = [value] if isinstance(value, str) else _only(value, list)
    names = [name.strip() for item in items for name in _only(item, str).split(",") if name.strip()]
    return [] if names == ["none"] else names


def _pairs(value: Any, _: Path) -> dict[str, str]:
    if isinstance(value, dict):
        return {name: str(_only(text, str, int)) for name, text in value.items()}
    found = {}
    for item in _only(value, list):
        name, equals, text = _only(item, str).partition("=")
        found[name] = text if equals else _only(os.environ.get(name), str)
    return found


def _mounts(value: Any, folder: Path) -> dict[str, str]:
    if isinstance(value, dict):
        pairs = list(value.items())
    else:
        # Every mount is read-only, but Docker's users will say so out of habit.
        items = [_only(item, str).removesuffix(":ro") for item in _only(value, list)]
        pairs = [item.rpartition(":")[::2] for item in items]
    mounts = {_path(source, folder): _only(target, str) for source, target in pairs}
    if len(mounts) < len(pairs) or not all(target.startswith("/") for target in mounts.values()):
        raise ValueError
    return mounts


class Tables(NamedTuple):
    """Named tables of settings, whose values are yet to be parsed."""

    by_name: dict[str, dict[str, Any]]
    folder: Path
    repeated: bool  # they come from flags, so each value is a list of the texts given for it


def _tables(value: Any, folder: Path) -> Tables:
    if isinstance(value, dict):
        return Tables({name: _only(table, dict) for name, table in value.items()}, folder, False)
    tables: dict[str, dict[str, Any]] = {}
    for item in _only(value, list):
        path, text = _only(item, str).split("=", 1)
        name, key = path.split(".")
        tables.setdefault(name, {}).setdefault(key, []).append(text)
    return Tables(tables, folder, True)


def or_none(parser: Parser) -> Parser:
    """The same, or "none": TOML has no null, and a flag may need to undo the file."""

    def read(value: Any, folder: Path) -> Any:
        return None if str(value).strip().lower() == "none" else parser.read(value, folder)

    return replace(parser, expects=f'{parser.expects}, or "none"', read=read)


TEXT = Parser("TEXT", "text", lambda value, _: _only(value, str))
NAME = replace(TEXT, metavar="NAME")
INTEGER = Parser("N", "a whole number", lambda value, _: int(_only(value, str, int)))
NUMBER = Parser("NUMBER", "a number, such as 1.5", lambda v, _: float(_only(v, str, int, float)))
SECONDS = Parser("SECONDS", "seconds, or a time such as 90s, 15m or 2h", _seconds)
SIZE = Parser("SIZE", "a size, such as 512m or 2g", lambda value, _: _only(value, str, int, float))
SWITCH = Parser("", "true or false", _switch)
AUTO = Parser("WHEN", "auto, true or false", _auto)
PATH = Parser("PATH", "a path", _path)
STORE = Parser("PATH", "a path, or s3://BUCKET/PREFIX", _store)
NAMES = Parser("NAME,...", "a list of names", _names, many=True)
PAIRS = Parser(
    "NAME=VALUE",
    "NAME=VALUE, or a NAME from the environment",
    _pairs,
    many=True,
)
PROFILES = Parser(
    "NAME.KEY=VALUE",
    "NAME.KEY=VALUE, such as large.memory=8g, or in a file a table such as [profiles.large]",
    _tables,
    many=True,
)
MOUNTS = Parser(
    "FOLDER:INSIDE", "FOLDER:INSIDE, such as ./data:/data, each folder once", _mounts, many=True
)
