"""The one way that a command takes settings: a TOML file, then variables, then flags.

    @takes_settings(
        without=[STORE, "max_waiting"],  # groups or names that mean nothing to this command
        own=[Setting("port", kinds.INTEGER, "The port to listen on.", default=8000)],
    )
    def serve(settings: Chosen, quiet: Annotated[bool, typer.Option()] = False) -> None:
        with Pool(**settings.pool) as pool:
            listen(pool, settings["port"])

The command gains `--config` and a flag for each setting. `port` then comes from `port = 1` in the
file, KERNELPOOL_PORT or `--port`, the later winning. `settings.pool` holds what the user gave, over
the command's `defaults={"timeout": 60}`, which --help then shows. One file serves every command:
each passes over the settings that it lacks.

A new argument of Pool or Limits is one line in POOL_SETTINGS, and one row in docs/cli.md.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, cast

import typer

from ..config import Options, Settings
from ..limits import Limits
from . import kinds, sources
from .kinds import INTEGER, NAME, NAMES, SECONDS, SIZE, Kind, or_none

# The groups, which are also the headings in --help.
LIMITS, SANDBOX, ENGINE, LEASES, STORE = "Limits", "Sandbox", "Engine", "Leases", "Checkpoints"
_OWN = "Options"


@dataclass(frozen=True)
class Setting:
    name: str
    kind: Kind
    help: str
    group: str = _OWN
    default: Any = None  # for a command's own; those of Pool and Limits are theirs


POOL_SETTINGS = [
    Setting("timeout", SECONDS, "How long a cell may run.", LIMITS),
    Setting("memory", SIZE, "Memory, with no swap.", LIMITS),
    Setting("cpus", kinds.NUMBER, "CPU time, in cores.", LIMITS),
    Setting("pids", INTEGER, "Processes and threads.", LIMITS),
    Setting("open_files", INTEGER, "Open files of each process.", LIMITS),
    Setting("workspace", SIZE, "Room in /workspace; a quarter of the memory if not set.", LIMITS),
    Setting("tmp", SIZE, "Room in /tmp; an eighth of the memory if not set.", LIMITS),
    Setting("output", SIZE, "A cell's text; its head and tail are kept.", LIMITS),
    Setting("rich_output", SIZE, "A cell's images and HTML.", LIMITS),
    Setting("egress", SIZE, "A sandbox's traffic with the allowed hosts.", LIMITS),
    Setting("on_timeout", NAME, "At the timeout: replace, or interrupt.", SANDBOX),
    Setting("preload", NAMES, "Modules to import while warming, or none.", SANDBOX),
    Setting("setup", kinds.TEXT, "Code to run while warming.", SANDBOX),
    Setting("env", kinds.VARIABLES, "A variable to pass in. Repeatable.", SANDBOX),
    Setting("mounts", kinds.MOUNTS, "A folder to show, read-only. Repeatable.", SANDBOX),
    Setting("allow_hosts", NAMES, "Hosts that cells may reach over HTTP and HTTPS.", SANDBOX),
    Setting("image", or_none(NAME), "An image with Python 3.10+ and ipykernel.", SANDBOX),
    Setting("runtime", or_none(NAME), "The container runtime; runsc is gVisor.", SANDBOX),
    Setting("namespace", or_none(NAME), "Kubernetes: the namespace of the pods.", SANDBOX),
    Setting("node_selector", kinds.VARIABLES, "Kubernetes: a node's label. Repeatable.", SANDBOX),
    Setting("pull_secrets", NAMES, "Kubernetes: the secrets that pull the image.", SANDBOX),
    Setting("waive", NAMES, "Walls to go without, if the engine cannot apply them.", SANDBOX),
    Setting("backend", NAME, "auto, docker, podman, oci or kubernetes.", ENGINE),
    Setting("warm", INTEGER, "Sandboxes kept ready.", LEASES),
    Setting("max_sessions", or_none(INTEGER), "Leases at once; by memory if not set.", LEASES),
    Setting("max_waiting", INTEGER, "Callers that may wait for a lease.", LEASES),
    Setting("lease_timeout", SECONDS, "How long a caller waits for a lease.", LEASES),
    Setting("idle_timeout", or_none(SECONDS), "How long a lease may be idle.", LEASES),
    Setting("max_lifetime", or_none(SECONDS), "How long a lease may last.", LEASES),
    Setting("checkpoints", kinds.SWITCH, "Restore the variables after a failure.", STORE),
    Setting("store", or_none(kinds.PATH), "A folder where idle sessions sleep.", STORE),
    Setting("store_size", SIZE, "How much the store may hold.", STORE),
    Setting("store_expiry", or_none(SECONDS), "How long a session sleeps there.", STORE),
]

_LIMIT_FIELDS = inspect.signature(Limits).parameters
_POOL_FIELDS = inspect.signature(Settings).parameters
_known = {setting.name for setting in POOL_SETTINGS}  # and each command's own, as it is declared


@dataclass(frozen=True, repr=False)
class Chosen:
    """`pool` is for `Pool(**settings.pool)`, and `settings[name]` is one of the command's own."""

    pool: Options
    _own: dict[str, Any]

    def __getitem__(self, name: str) -> Any:
        return self._own[name]


def takes_settings(
    *, without: Collection[str] = (), own: Sequence[Setting] = (), defaults: Options | None = None
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Gives a command the flags, and fills its parameter `settings` with a Chosen."""
    shared = [s for s in POOL_SETTINGS if s.name not in without and s.group not in without]
    taken, usual = [*own, *shared], dict(defaults or {})
    _known.update(setting.name for setting in own)

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        parameters = dict(inspect.signature(command, eval_str=True).parameters)
        del parameters["settings"]

        @functools.wraps(command)
        def with_settings(config: Path | None = None, **arguments: Any) -> None:
            flags = {s.name: arguments.pop(f"setting_{s.name}", None) for s in taken}
            given = sources.gather({s.name: s.kind for s in taken}, _known, config, flags)
            mine = {setting.name: given.pop(setting.name, setting.default) for setting in own}
            command(settings=Chosen(_pool_options(usual | given), mine), **arguments)

        config = typer.Option("--config", metavar="FILE", help="A TOML file of settings.")
        added = [_parameter("config", Annotated[Path | None, config])]
        added += [_flag(setting, usual) for setting in taken]
        signature = inspect.Signature([*parameters.values(), *added])
        # Typer reads a command's options from these two.
        with_settings.__signature__ = signature  # type: ignore[attr-defined]
        with_settings.__annotations__ = {
            p.name: p.annotation for p in signature.parameters.values()
        }
        return with_settings

    return decorate


def _pool_options(given: dict[str, Any]) -> Options:
    options = {name: value for name, value in given.items() if name not in _LIMIT_FIELDS}
    if limits := {name: value for name, value in given.items() if name in _LIMIT_FIELDS}:
        options["limits"] = Limits(**limits)
    Settings(**options)  # a bad value should not wait for the command's slow work
    return cast(Options, options)


def _flag(setting: Setting, usual: dict[str, Any]) -> inspect.Parameter:
    flag, kind, default = sources.flag_name(setting.name), setting.kind, setting.default
    if field := _LIMIT_FIELDS.get(setting.name) or _POOL_FIELDS.get(setting.name):
        default = usual.get(setting.name, field.default)
    option = typer.Option(
        f"{flag}/--no-{flag[2:]}" if kind is kinds.SWITCH else flag,
        metavar=kind.metavar or None,
        help=f"{setting.help} Default: {default}." if default else setting.help,
        show_default=False,
        rich_help_panel=setting.group,
    )
    given: Any = bool if kind is kinds.SWITCH else list[str] if kind.many else str
    return _parameter(f"setting_{setting.name}", Annotated[given | None, option])


def _parameter(name: str, annotation: Any) -> inspect.Parameter:
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, kind, default=None, annotation=annotation)
