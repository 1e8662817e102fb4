"""The one way that a command takes settings: a TOML file, then the environment, then flags.

    @takes_settings(
        without=[STORE, "max_waiting"],  # groups or names that mean nothing to this command
        own=[Setting("port", parsers.INTEGER, "The port to listen on.", default=8000)],
    )
    def serve(settings: CommandSettings, quiet: Annotated[bool, typer.Option()] = False) -> None:
        with Pool(**settings.pool) as pool:
            listen(pool, settings["port"])

The command gains `--config` and a flag for each setting. `port` then comes from `port = 1` in the
file, KERNELPOOL_PORT or `--port`, the later winning. `settings.pool` holds what the user gave, over
the command's `defaults={"timeout": 60}`, which --help then shows. One file serves every command:
each passes over the settings that it lacks. A command with sandboxes but no `profiles` gains
`--profile`, whose settings then stand in for the file's top level.

A new argument of Pool is one field of config.Settings, and a new limit one line in POOL_SETTINGS.
Each needs a row in docs/reference/settings.md.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any

import typer

from ..config import LIMITS, SANDBOX, Options, Settings
from ..limits import Limits
from . import parsers, profiles, sources
from .parsers import INTEGER, SIZE, Parser, or_none

_OWN = "Options"


@dataclass(frozen=True)
class Setting:
    name: str
    parser: Parser
    help: str
    group: str = _OWN
    default: Any = None  # for a command's own; those of Pool and Limits are theirs


def _declared(name: str, parser: str, help: str, group: str) -> Setting:
    found: Parser = getattr(parsers, parser.removesuffix("?"))
    help += " Repeatable." * found.many
    return Setting(name, or_none(found) if parser.endswith("?") else found, help, group)


POOL_SETTINGS = [
    *(_declared(f.name, **f.metadata) for f in fields(Settings) if f.name != "limits"),
    Setting("memory", SIZE, "Memory, with no swap.", LIMITS),
    Setting("cpus", parsers.NUMBER, "CPU time, in cores.", LIMITS),
    Setting("pids", INTEGER, "Processes and threads.", LIMITS),
    Setting("open_files", INTEGER, "Open files of each process.", LIMITS),
    Setting("workspace", SIZE, "Size of /workspace; a quarter of the memory if not set.", LIMITS),
    Setting("disk", or_none(SIZE), "Put /workspace on disk, with this size.", LIMITS),
    Setting("tmp", SIZE, "Size of /tmp; an eighth of the memory if not set.", LIMITS),
    Setting("output", SIZE, "A cell's text; its head and tail are kept.", LIMITS),
    Setting("rich_output", SIZE, "A cell's images and HTML.", LIMITS),
    Setting("egress", SIZE, "A sandbox's traffic with the allowed hosts.", LIMITS),
]

_PROFILE = Setting("profile", parsers.NAME, "Use this profile's settings.", SANDBOX)
_PARSERS = {setting.name: setting.parser for setting in POOL_SETTINGS}
_LIMIT_FIELDS = inspect.signature(Limits).parameters
_POOL_FIELDS = inspect.signature(Settings).parameters
_known = {*_PARSERS, _PROFILE.name}  # and each command's own, as it is declared


@dataclass(frozen=True, repr=False)
class CommandSettings:
    """`pool` is for `Pool(**settings.pool)`, and `settings[name]` is one of the command's own."""

    pool: Options
    _own: dict[str, Any]
    file: Path | None
    reread: Callable[[], CommandSettings]  # with what the file holds by then

    def __getitem__(self, name: str) -> Any:
        return self._own[name]


def takes_settings(
    *, without: Collection[str] = (), own: Sequence[Setting] = (), defaults: Options | None = None
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Gives a command the flags, and fills its parameter `settings` with a CommandSettings."""
    shared = [s for s in POOL_SETTINGS if s.name not in without and s.group not in without]
    if {"image", "profiles"} & {setting.name for setting in shared} == {"image"}:
        shared.append(_PROFILE)
    taken, base = [*own, *shared], defaults or {}
    _known.update(setting.name for setting in own)

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        parameters = dict(inspect.signature(command, eval_str=True).parameters)
        del parameters["settings"]

        @functools.wraps(command)
        def with_settings(config: Path | None = None, **arguments: Any) -> None:
            flags = {s.name: arguments.pop(f"setting_{s.name}", None) for s in taken}

            def read() -> CommandSettings:
                given = _gather({s.name: s.parser for s in taken}, config, flags)
                mine = {setting.name: given.pop(setting.name, setting.default) for setting in own}
                return CommandSettings(_pool_options(base | given), mine, config, read)

            command(settings=read(), **arguments)

        config = typer.Option("--config", metavar="FILE", help="A TOML file of settings.")
        added = [_parameter("config", Annotated[Path | None, config])]
        added += [_flag(setting, base) for setting in taken]
        every = [*parameters.values(), *added]
        # Typer reads a command's options from these two.
        with_settings.__signature__ = inspect.Signature(every)  # type: ignore[attr-defined]
        with_settings.__annotations__ = {p.name: p.annotation for p in every}
        return with_settings

    return decorate


def _gather(taken: dict[str, Parser], config: Path | None, flags: Options) -> Options:
    given = sources.gather(taken, _known, config, flags)
    if (name := given.pop("profile", None)) is None:
        return given
    tables = sources.gather({"profiles": parsers.PROFILES}, _known, config, {}).get("profiles")
    chosen = profiles.choose(profiles.read(tables, _PARSERS), name)
    given |= chosen | sources.gather(taken, _known, None, flags)
    return {key: value for key, value in given.items() if key in taken and key != "profile"}


def pool_options_from(file: Path | None, defaults: Options) -> Options:
    """For a program that has no flags of ours: the file and the environment, over `defaults`."""
    return _pool_options(defaults | _gather(_PARSERS, file, {}))


def _pool_options(given: dict[str, Any]) -> Options:
    options = {name: value for name, value in given.items() if name not in _LIMIT_FIELDS}
    if "profiles" in given:
        options["profiles"] = profiles.build(profiles.read(given["profiles"], _PARSERS), given)
    if limits := {name: value for name, value in given.items() if name in _LIMIT_FIELDS}:
        options["limits"] = Limits(**limits)
    Settings(**options)  # a bad value should not wait for the command's slow work
    return options


def _flag(setting: Setting, command_defaults: dict[str, Any]) -> inspect.Parameter:
    flag, parser, default = sources.flag_name(setting.name), setting.parser, setting.default
    if field := _LIMIT_FIELDS.get(setting.name) or _POOL_FIELDS.get(setting.name):
        default = command_defaults.get(setting.name, field.default)
    option = typer.Option(
        f"{flag}/--no-{flag[2:]}" if parser is parsers.SWITCH else flag,
        metavar=parser.metavar or None,
        help=f"{setting.help} Default: {default}." if default else setting.help,
        show_default=False,
        rich_help_panel=setting.group,
    )
    given: Any = bool if parser is parsers.SWITCH else list[str] if parser.many else str
    return _parameter(f"setting_{setting.name}", Annotated[given | None, option])


def _parameter(name: str, annotation: Any) -> inspect.Parameter:
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, kind, default=None, annotation=annotation)
