"""A pool's settings, checked once as it is made."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import MISSING, dataclass, field, fields, replace
from inspect import getdoc
from typing import Any, Concatenate, Literal, ParamSpec, TypeVar

from .allowlist import Allowlist
from .errors import BackendError, LimitExceeded
from .groups import DEFAULT_PROFILE
from .limits import MAX_CODE_BYTES, MIB, Limits, format_size, parse_size, real_number, whole_number
from .spec import WAIVABLE

DEFAULT_PRELOAD = ("numpy", "pandas", "matplotlib.pyplot")

HostPath = str | os.PathLike[str]


Options = dict[str, Any]
"""Keyword arguments for Pool and AsyncPool: some of the fields of Settings."""

# The groups of settings, which are the headings in a command's --help.
LIMITS, SANDBOX, ENGINE, LEASES, STORE = "Limits", "Sandbox", "Engine", "Leases", "Checkpoints"

_P = ParamSpec("_P")
_T = TypeVar("_T")


def _setting(default: _T, group: str, parser: str, help: str, *, secret: bool = False) -> _T:
    """`parser` names one in cli/parsers.py. A "?" after it lets the command line say "none"."""
    metadata = {"group": group, "parser": parser, "help": help}
    return field(default=default, repr=not secret, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class Profile:
    """A kind of sandbox that a lease can choose by name. Each field is as for Pool.

    One that is left as None is the pool's, and one that is given replaces the pool's whole.
    """

    limits: Limits | None = None
    image: str | None = None
    timeout: float | None = None
    setup: str | None = field(default=None, repr=False)
    mounts: Mapping[str, str] | Mapping[os.PathLike[str], str] | None = None
    allow_hosts: Iterable[str] | None = None
    warm: int | None = None
    preload: Iterable[str] | None = None
    env: Mapping[str, str] | None = field(default=None, repr=False)
    runtime: str | None = None

    def __post_init__(self) -> None:
        checked = Settings(**(given := _given(self)))
        for name in given:
            object.__setattr__(self, name, getattr(checked, name))


def _given(profile: Profile) -> Options:
    return {name: value for name, value in vars(profile).items() if value is not None}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Each field is an argument of Pool, and a flag, environment variable and key of a file."""

    timeout: float = _setting(30, LIMITS, "SECONDS", "How long a cell may run.")
    limits: Limits = field(default_factory=Limits, metadata={"help": "What one sandbox may use."})
    on_timeout: Literal["replace", "interrupt"] = _setting(
        "replace", SANDBOX, "NAME", "At the timeout: replace, or interrupt."
    )
    preload: Iterable[str] | None = _setting(
        None, SANDBOX, "NAMES", "Modules to preimport, or none. Usually the analysis libraries."
    )
    snapshot: bool | Literal["auto"] = _setting(
        "auto", SANDBOX, "AUTO", "Start sandboxes from a snapshot: auto, true or false."
    )
    setup: str | None = _setting(None, SANDBOX, "TEXT", "Code to run while warming.", secret=True)
    env: Mapping[str, str] | None = _setting(
        None, SANDBOX, "PAIRS", "Environment variables to pass in.", secret=True
    )
    mounts: Mapping[str, str] | Mapping[os.PathLike[str], str] | None = _setting(
        None, SANDBOX, "MOUNTS", "Host folders to mount, read-only."
    )
    allow_hosts: Iterable[str] = _setting((), SANDBOX, "NAMES", "Hosts reachable over HTTP(S).")
    image: str | None = _setting(None, SANDBOX, "NAME?", "Image with Python 3.10+ and ipykernel.")
    runtime: str | None = _setting(None, SANDBOX, "NAME?", "The OCI runtime; runsc is gVisor.")
    namespace: str | None = _setting(None, SANDBOX, "NAME?", "Kubernetes: the pods' namespace.")
    node_selector: Mapping[str, str] | None = _setting(
        None, SANDBOX, "PAIRS", "Kubernetes: labels that a node must have."
    )
    pull_secrets: Iterable[str] = _setting((), SANDBOX, "NAMES", "Kubernetes: image pull secrets.")
    storage_class: str | None = _setting(
        None, SANDBOX, "NAME?", "Kubernetes: the class of the workspaces on disk."
    )
    waive: Iterable[str] = _setting(
        (), SANDBOX, "NAMES", "Controls to go without, if the engine cannot apply them."
    )
    backend: str = _setting("auto", ENGINE, "NAME", "auto, docker, podman, oci or kubernetes.")
    disk_folder: HostPath | None = _setting(
        None, ENGINE, "PATH?", "Where workspaces on disk go; the cache folder if not set."
    )
    disk_reserve: int | str = _setting(
        "2g", ENGINE, "SIZE", "How much of the host's disk the workspaces leave free."
    )
    warm: int = _setting(2, LEASES, "INTEGER", "Sandboxes kept ready.")
    profiles: Mapping[str, Profile] | None = _setting(
        None, LEASES, "PROFILES", "Further kinds of sandbox, which a lease chooses by name."
    )
    max_sessions: int | None = _setting(
        None, LEASES, "INTEGER?", "Leases at once; by memory if not set."
    )
    max_memory: int | str | None = _setting(
        None, LEASES, "SIZE?", "All leases' memory limits together; twice the machine's if not set."
    )
    max_waiting: int = _setting(256, LEASES, "INTEGER", "Callers that may wait for a lease.")
    lease_timeout: float = _setting(30, LEASES, "SECONDS", "How long a caller waits for a lease.")
    start_timeout: float = _setting(
        120, LEASES, "SECONDS", "How long a caller who has a slot waits for a sandbox."
    )
    idle_timeout: float | None = _setting(900, LEASES, "SECONDS?", "How long a lease may be idle.")
    max_lifetime: float | None = _setting(None, LEASES, "SECONDS?", "How long a lease may last.")
    checkpoints: bool = _setting(False, STORE, "SWITCH", "Restore the variables after a failure.")
    store: HostPath | None = _setting(
        None, STORE, "STORE?", "A folder, or s3://BUCKET/PREFIX, where idle sessions sleep."
    )
    store_size: int | str = _setting("10g", STORE, "SIZE", "How much the store may hold.")
    store_expiry: float | None = _setting(
        30 * 24 * 3600, STORE, "SECONDS?", "How long a session sleeps in the store."
    )

    def __post_init__(self) -> None:
        whole_number("warm", self.warm, 0)
        whole_number("max_waiting", self.max_waiting, 0)
        real_number("lease_timeout", self.lease_timeout, 0)
        check_seconds("timeout", self.timeout)
        check_seconds("start_timeout", self.start_timeout)
        if self.max_sessions is not None:
            whole_number("max_sessions", self.max_sessions, 1)
        for name in ("idle_timeout", "max_lifetime", "store_expiry"):
            if getattr(self, name) is not None:
                check_seconds(name, getattr(self, name))
        if self.on_timeout not in ("replace", "interrupt"):
            raise ValueError(f"on_timeout={self.on_timeout!r} must be 'replace' or 'interrupt'.")
        if not isinstance(self.limits, Limits):
            raise ValueError(f"limits={self.limits!r} must be a Limits, as in Limits(memory='1g').")
        for name in ("image", "runtime", "backend", "storage_class"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, str) and re.fullmatch(r"\S+", value)):
                raise ValueError(f"{name}={value!r} must be a name, with no spaces.")
        if self.setup is not None:
            if not isinstance(self.setup, str):
                raise ValueError(f"setup must be Python code as text, not {type(self.setup)}.")
            check_code(self.setup)
        if self.snapshot != "auto" and not isinstance(self.snapshot, bool):
            raise ValueError(f"snapshot={self.snapshot!r} must be 'auto', True or False.")
        if not isinstance(self.checkpoints, bool):
            raise ValueError(f"checkpoints={self.checkpoints!r} must be True or False.")
        for name in ("store", "disk_folder"):
            value = getattr(self, name)
            if value is not None and not (value and isinstance(value, str | os.PathLike)):
                raise ValueError(f"{name}={value!r} must be the path of a folder.")
        _check_store(self.store)
        if parse_size("disk_reserve", self.disk_reserve) < 0:
            raise ValueError(f"disk_reserve={self.disk_reserve!r} must be a size such as '2g'.")
        if parse_size("store_size", self.store_size) < 1024:
            raise ValueError(f"store_size={self.store_size!r} must be a size such as '10g'.")
        if self.preload is not None:
            object.__setattr__(self, "preload", _modules(self.preload))
        hosts = Allowlist(names("allow_hosts", self.allow_hosts or ()))
        object.__setattr__(self, "allow_hosts", hosts.entries)
        object.__setattr__(self, "env", check_environment(self.env))
        object.__setattr__(self, "waive", _waived(self.waive))
        object.__setattr__(self, "pull_secrets", names("pull_secrets", self.pull_secrets or ()))
        _check_placement(self)
        object.__setattr__(self, "profiles", _profiles(self.profiles))
        _check_memory(self)

    def by_profile(self) -> dict[str, Settings]:
        """The settings of each profile, the default first."""
        return {DEFAULT_PROFILE: self} | {
            name: replace(self, profiles=None, **_given(profile))
            for name, profile in (self.profiles or {}).items()
        }

    @property
    def control_timeout(self) -> float:
        """Seconds that a sandbox has to answer a call of the pool's own, such as a file's."""
        return min(max(self.timeout, 5), 30)


def with_arguments(cls: type[_T]) -> type[_T]:
    """Adds each setting to the docstring of a pool's class, with its default and meaning."""
    cls.__doc__ = f"{getdoc(cls)}\n\nAll arguments are keywords, and times are in seconds.\n"
    for each in fields(Settings):
        default = f"{each.type}()" if each.default is MISSING else repr(each.default)
        cls.__doc__ += f"\n{each.name}={default}: {each.metadata['help']}"
    return cls


def arguments_of(
    _: Callable[_P, object],
) -> Callable[[Callable[..., None]], Callable[Concatenate[Any, _P], None]]:
    """`@arguments_of(Settings)` on an `__init__` has type checkers check its `**options`."""
    return lambda init: init


def check_options(given: Iterable[str]) -> None:
    """The commands take limits and settings side by side, so people try that in Python too."""
    for name in given:
        if name in Limits.__annotations__:
            raise TypeError(f"{name} is a limit. Give it as limits=Limits({name}=...).")
        if name not in Settings.__annotations__:
            raise TypeError(f"A pool has no argument {name!r}.")


def check_seconds(name: str, value: object) -> float:
    return real_number(name, value, 0.001)


def check_code(code: object) -> str:
    if not isinstance(code, str):
        raise TypeError(f"code must be text, not {type(code).__name__}.")
    if len(code) * 4 > MAX_CODE_BYTES and len(code.encode(errors="replace")) > MAX_CODE_BYTES:
        raise LimitExceeded(
            f"The code is longer than {format_size(MAX_CODE_BYTES)}. "
            "Put data in a file with session.files, and read it from the cell."
        )
    return code.removeprefix("\ufeff")


def check_callback(on_output: object) -> None:
    if on_output is not None and not callable(on_output):
        raise TypeError(f"on_output must be callable, not {type(on_output).__name__}.")


def check_key(key: object, what: str = "A key") -> str:
    if not (isinstance(key, str) and 1 <= len(key) <= 256 and key.isprintable()):
        raise ValueError(f"{what} is printable text of 1 to 256 characters, not {key!r:.80}.")
    return key


def check_idempotency_key(key: object) -> str | None:
    """It travels in a header."""
    if key is None or (isinstance(key, str) and re.fullmatch("[!-~]([ -~]{0,254}[!-~])?", key)):
        return key
    raise ValueError(f"An idempotency key is 1 to 256 printable ASCII characters, not {key!r:.80}.")


def check_profile_name(name: object) -> str:
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z0-9][\w-]{0,63}", name, re.A)):
        raise ValueError(
            f"A profile's name is 1 to 64 letters, digits, '_' and '-', not {name!r:.80}."
        )
    return name


@contextlib.contextmanager
def naming_profile(name: str) -> Iterator[None]:
    """An error in a profile's settings says which profile it is."""
    try:
        yield
    except (BackendError, ValueError) as error:
        if name != DEFAULT_PROFILE:
            error.args = (f"In the profile {name!r}: {error}",)
        raise


def _profiles(profiles: object) -> dict[str, Profile]:
    if profiles is None:
        return {}
    if not isinstance(profiles, Mapping) or not all(
        isinstance(profile, Profile) for profile in profiles.values()
    ):
        raise ValueError("profiles must map names to profiles, as in {'large': Profile(...)}.")
    if DEFAULT_PROFILE in map(check_profile_name, profiles):
        raise ValueError(
            f"The profile {DEFAULT_PROFILE!r} is the pool's own settings. "
            "Set those instead, or give this profile another name."
        )
    return dict(profiles)


def _check_memory(settings: Settings) -> None:
    if settings.max_memory is not None:
        most = parse_size("max_memory", settings.max_memory)
        given = {name: profile.limits for name, profile in (settings.profiles or {}).items()}
        for name, limits in {DEFAULT_PROFILE: settings.limits, **given}.items():
            if limits and limits.memory > most:
                raise ValueError(
                    f"max_memory={settings.max_memory!r} is less than the "
                    f"{format_size(limits.memory)} of one sandbox of the profile {name!r}."
                )


def names(setting: str, values: object) -> tuple[str, ...]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise ValueError(f"{setting}={values!r} must be a list of names.")
    found = tuple(values)
    if not all(isinstance(name, str) for name in found):
        raise ValueError(f"{setting}={found!r} must hold names, as text.")
    return found


def _modules(preload: object) -> tuple[str, ...]:
    modules = names("preload", preload)
    for module in modules:
        if not all(part.isidentifier() for part in module.split(".")):
            raise ValueError(f"preload: {module!r} is not a module's name, such as 'scipy.stats'.")
    return modules


def _waived(waive: object) -> frozenset[str]:
    controls = frozenset(names("waive", waive or ()))
    if unknown := sorted(controls - WAIVABLE):
        raise ValueError(f"waive: {unknown[0]!r} is not one of {', '.join(sorted(WAIVABLE))}.")
    return controls


def is_bucket(store: object) -> bool:
    return isinstance(store, str) and store.startswith("s3://")


def _check_store(store: HostPath | None) -> None:
    """Or a mistyped URL would become a folder on one machine."""
    bucket = r"s3://[a-z0-9][a-z0-9.-]{1,61}[a-z0-9](/(?!\.+(/|$))[\w.=-]+)*/?"
    text = os.fspath(store or "")
    if re.match(r"s3:|[a-z][a-z0-9+]+:/", text, re.I) and not re.fullmatch(bucket, text, re.A):
        raise ValueError(  # it is not repeated here, as a URL may hold a secret key
            "store must be a folder, or text like s3://bucket/prefix: the bucket's name in lower "
            "case, and a prefix of letters, digits and . _ - = /. The endpoint and the keys go in "
            "AWS_ENDPOINT_URL, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )


def _check_placement(settings: Settings) -> None:
    namespace, selector = settings.namespace, settings.node_selector
    if namespace is not None and not (
        isinstance(namespace, str) and re.fullmatch("[a-z0-9][a-z0-9-]{0,62}", namespace)
    ):
        raise ValueError(f"namespace={namespace!r} must be a name of a-z, 0-9 and hyphens.")
    if selector is not None and not (
        isinstance(selector, Mapping)
        and all(isinstance(text, str) for pair in selector.items() for text in pair)
    ):
        raise ValueError(f"node_selector={selector!r} must map labels to their values, as text.")
    for name in ("namespace", "node_selector", "pull_secrets", "storage_class"):
        if getattr(settings, name) and settings.backend != "kubernetes":
            raise ValueError(f"{name} is only for a cluster. Set backend='kubernetes' too.")


def check_environment(env: object) -> dict[str, str]:
    if env is None:
        return {}
    if not isinstance(env, Mapping):
        raise ValueError("env must map the names of environment variables to their values.")
    for name, value in env.items():
        if not isinstance(name, str) or not re.fullmatch("[^=\0\ud800-\udfff]+", name):
            raise ValueError(f"env: {name!r} is not an environment variable's name.")
        # The value may be a secret, so no message repeats it.
        if not isinstance(value, str) or re.search("[\0\ud800-\udfff]", value):
            raise ValueError(f"env: the value of {name} must be text, with no NUL.")
    if sum(len(name) + len(value) for name, value in env.items()) > MIB // 8:
        raise ValueError("env is larger than 128 KiB. Put data in a file, or in a mount.")
    return dict(env)
