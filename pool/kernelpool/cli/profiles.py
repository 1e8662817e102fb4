"""Profiles as commands take them: `[profiles.large]` in a file, or `large.memory=8g` in a flag."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from ..config import Options, Profile, naming_profile
from ..groups import DEFAULT_PROFILE
from ..limits import Limits
from .parsers import Parser, Tables

_LIMITS = {each.name for each in fields(Limits)}
_KEYS = _LIMITS | {each.name for each in fields(Profile)} - {"limits"}


def read(tables: Tables | None, parsers: Mapping[str, Parser]) -> dict[str, Options]:
    """Each profile's settings, with its limits among them as at the top level."""
    found = {}
    for name, table in tables.by_name.items() if tables else ():
        assert tables
        with naming_profile(name):
            limits = table["limits"] if isinstance(table.get("limits"), dict) else None
            others = {k: v for k, v in table.items() if limits is None or k != "limits"}
            if twice := others.keys() & (limits or {}):
                raise ValueError(f"{min(twice)} is set twice, once under limits. Remove one.")
            pairs = (others | (limits or {})).items()
            found[name] = {key: _value(key, value, tables, parsers) for key, value in pairs}
    return found


def _value(key: str, value: Any, tables: Tables, parsers: Mapping[str, Parser]) -> Any:
    if key in parsers and key not in _KEYS:
        raise ValueError(
            f"{key} is a setting of the whole pool. In a file, move it above the first [table]."
        )
    if key not in _KEYS:
        nearest = difflib.get_close_matches(key.lower(), _KEYS, 1)
        fix = f"Did you mean {nearest[0]!r}?" if nearest else f"Use {', '.join(sorted(_KEYS))}."
        raise ValueError(f"{key!r} is not a setting of a profile. {fix}")
    parser = parsers[key]
    # TOML gives every line after [profiles.NAME.env] to that table, so a limit would not apply.
    for inner in value if key == "env" and isinstance(value, dict) else ():
        if inner in parsers:
            raise ValueError(f"{inner} is under its env. Move it above that line.")
    try:
        return parser.read(
            value[-1] if tables.repeated and not parser.many else value, tables.folder
        )
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"{key} must be {parser.expects}.") from None


def build(profiles: Mapping[str, Options], top: Options) -> dict[str, Profile]:
    """A profile has each limit of the top level that it does not set itself."""
    built = {}
    for name, given in profiles.items():
        with naming_profile(name):
            options = {key: value for key, value in given.items() if key not in _LIMITS}
            if given.keys() & _LIMITS:
                limits = {key: value for key, value in (top | given).items() if key in _LIMITS}
                options["limits"] = Limits(**limits)
            built[name] = Profile(**options)
    return built


def choose(profiles: Mapping[str, Options], name: str) -> Options:
    if name != DEFAULT_PROFILE and name not in profiles:
        known = ", ".join([DEFAULT_PROFILE, *profiles])
        raise ValueError(
            f"There is no profile {name!r}. The profiles are: {known}. "
            f"Give --config a file that has [profiles.{name}]."
        )
    return profiles.get(name, {})
