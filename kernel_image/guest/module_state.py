"""What analyses set inside modules: random states, environment variables and options.

A checkpoint holds only what has changed since `setup` ended. So the pool's own settings, which may
be secret, stay out of it, and those of the pool that restores it keep their meaning.

Checkpoints on users' disks name each kind, so keep its name and the meaning of its entries.
"""

from __future__ import annotations

import contextlib
import importlib
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

Entries = dict[Any, Any]
Changes = tuple[Entries, list[Any]]  # what was set, and the keys that were removed


class Kind(NamedTuple):
    """Each function takes the module."""

    module: str
    read: Callable[[Any], Entries]
    write: Callable[[Any, Entries], object]
    # What an import gives, for a module that only a cell has imported.
    defaults: Callable[[Any], Entries] = lambda _: {}
    remove: Callable[[Any, Any], object] = lambda _, key: None
    early: bool = False  # imports and unpickling depend on it


def _single(module: str, getter: str, setter: str, *, early: bool = False) -> Kind:
    return Kind(
        module,
        lambda found: {"value": getattr(found, getter)()},
        lambda found, entries: getattr(found, setter)(entries["value"]),
        early=early,
    )


def _keywords(module: str, getter: str, setter: str, defaults: Entries) -> Kind:
    return Kind(
        module,
        lambda found: dict(getattr(found, getter)()),
        lambda found, entries: getattr(found, setter)(**entries),
        lambda _: defaults,
    )


def _write_environment(os: Any, entries: Entries) -> None:
    os.environ.update(entries)
    time.tzset()
    # Polars keeps its options here, and newer versions read them once.
    if (polars := sys.modules.get("polars")) and hasattr(polars.Config, "reload_env_vars"):
        polars.Config.reload_env_vars()


def _read_numpy_random(random: Any) -> Entries:
    return {"pickle": importlib.import_module("pickle").dumps(random.get_state(legacy=False), 5)}


def _write_numpy_random(random: Any, entries: Entries) -> None:
    state = importlib.import_module("pickle").loads(entries["pickle"])
    if state["bit_generator"] != random.get_state(legacy=False)["bit_generator"]:
        random.set_bit_generator(getattr(random, state["bit_generator"])())
    random.set_state(state)


def _read_decimal(context: Any) -> Entries:
    names = ("prec", "rounding", "Emin", "Emax", "capitals", "clamp")
    return {name: getattr(context, name) for name in names} | {"traps": dict(context.traps)}


def _write_decimal(decimal: Any, entries: Entries) -> None:
    for name, value in entries.items():
        setattr(decimal.getcontext(), name, value)


def _registered_options() -> dict[str, Any]:
    options: dict[str, Any] = vars(sys.modules["pandas._config.config"])["_registered_options"]
    return options


def _read_pandas(_: Any) -> Entries:
    """`get_option` searches every name, and warns of the deprecated ones."""
    entries = {}
    for name in _registered_options():
        value = vars(sys.modules["pandas._config.config"])["_global_config"]
        for part in name.split("."):
            value = value[part]
        entries[name] = value
    return entries


def _read_rc(parameters: Any) -> Entries:
    # The backend is the kernel's affair, and asking for it the usual way would load one.
    ours = ("backend", "backend_fallback", "interactive")
    return {
        name: value.copy() if isinstance(value, list) else value
        for name, value in dict.items(parameters)
        if name not in ours
    }


def _write_filters(warnings: Any, entries: Entries) -> None:
    for action, message, category, module, line in entries:
        patterns = [getattr(each, "pattern", each) or "" for each in (message, module)]
        warnings.filterwarnings(action, patterns[0], category, patterns[1], line)


def _remove_filter(warnings: Any, entry: Any) -> None:
    with contextlib.suppress(ValueError):
        warnings.filters.remove(entry)


def _read_logging(logging: Any) -> Entries:
    loggers = {"": logging.root, **logging.root.manager.loggerDict}
    entries: Entries = {
        ("level", name): logger.level
        for name, logger in loggers.items()
        if isinstance(logger, logging.Logger) and logger.level
    }
    for handler in logging.root.handlers:  # as `basicConfig` makes them
        for name in ("stdout", "stderr"):
            if type(handler) is logging.StreamHandler and handler.stream is getattr(sys, name):
                formatter = vars(handler.formatter or logging.Formatter())
                style = type(formatter["_style"]).__name__
                entries["handler", name] = (formatter["_fmt"], formatter["datefmt"], style)
    return entries | {("disable", ""): logging.root.manager.disable}


def _write_logging(logging: Any, entries: Entries) -> None:
    for (what, name), value in entries.items():
        if what == "level":
            logging.getLogger(name).setLevel(value)
        elif what == "disable":
            logging.disable(value)
        else:
            style = {"StrFormatStyle": "{", "StringTemplateStyle": "$"}.get(value[2], "%")
            stream = getattr(sys, f"__{name}__")  # a restore has the other redirected
            present = (h for h in logging.root.handlers if getattr(h, "stream", None) is stream)
            handler = next(present, None) or logging.StreamHandler(stream)
            handler.setFormatter(logging.Formatter(*value[:2], style))
            logging.root.addHandler(handler)


_LOGGING_DEFAULTS = {("level", ""): 30, ("disable", ""): 0}
_NUMPY_ERRORS = {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"}
_NUMPY_PRINTING = {
    "edgeitems": 3,
    "threshold": 1000,
    "floatmode": "maxprec",
    "precision": 8,
    "sign": "-",
    "suppress": False,
    "linewidth": 75,
    "nanstr": "nan",
    "infstr": "inf",
    "legacy": False,
    "formatter": None,
    "override_repr": None,
}

KINDS = {
    "os.environ": Kind(
        "os",
        lambda os: dict(os.environ),
        _write_environment,
        remove=lambda os, name: os.environ.pop(name, None),
        early=True,
    ),
    "the recursion limit": _single("sys", "getrecursionlimit", "setrecursionlimit", early=True),
    "the state of random": _single("random", "getstate", "setstate"),
    "the state of numpy.random": Kind("numpy.random", _read_numpy_random, _write_numpy_random),
    "the CSV field size limit": _single("csv", "field_size_limit", "field_size_limit"),
    "the default socket timeout": _single("socket", "getdefaulttimeout", "setdefaulttimeout"),
    "the locale": Kind(
        "locale",
        lambda locale: {"value": locale.setlocale(locale.LC_ALL)},
        lambda locale, entries: locale.setlocale(locale.LC_ALL, entries["value"]),
    ),
    "the decimal context": Kind(
        "decimal",
        lambda decimal: _read_decimal(decimal.getcontext()),
        _write_decimal,
        lambda decimal: _read_decimal(decimal.Context()),
    ),
    "logging's settings": Kind(
        "logging", _read_logging, _write_logging, lambda _: _LOGGING_DEFAULTS
    ),
    "numpy's print options": _keywords(
        "numpy", "get_printoptions", "set_printoptions", _NUMPY_PRINTING
    ),
    "numpy's error handling": _keywords("numpy", "geterr", "seterr", _NUMPY_ERRORS),
    "pandas' options": Kind(
        "pandas",
        _read_pandas,
        lambda pandas, entries: [pandas.set_option(*entry) for entry in entries.items()],
        lambda _: {name: option.defval for name, option in _registered_options().items()},
    ),
    "matplotlib's rcParams": Kind(
        "matplotlib",
        lambda matplotlib: _read_rc(matplotlib.rcParams),
        lambda matplotlib, entries: matplotlib.rcParams.update(entries),
        lambda matplotlib: _read_rc(matplotlib.rcParamsOrig),
    ),
    "scikit-learn's settings": Kind(
        "sklearn",
        lambda sklearn: dict(sklearn.get_config()),
        lambda sklearn, entries: sklearn.set_config(**entries),
        lambda _: dict(vars(sys.modules["sklearn._config"])["_global_config"]),
    ),
    # Last, as a filter can turn the others' warnings into errors.
    "the warning filters": Kind(
        "warnings",
        lambda warnings: dict.fromkeys(reversed(warnings.filters)),
        _write_filters,
        remove=_remove_filter,
    ),
}

_baseline: dict[str, Entries] = {}


def baseline(shell: Any) -> dict[str, Any]:
    """Note what the pool's settings have made. The host asks for this once `setup` has run."""
    for name, kind in KINDS.items():
        if module := sys.modules.get(kind.module):
            with contextlib.suppress(Exception):  # the checkpoint will meet it again, and say so
                _baseline[name] = kind.read(module)
    return {}


def environment(shell: Any, env: dict[str, str]) -> dict[str, Any]:
    """Set the lease's own variables. They join the baseline, so that no checkpoint holds them."""
    _write_environment(sys.modules["os"], env)
    _baseline["os.environ"].update(env)
    return {}


def changes(name: str) -> Changes | None:
    kind = KINDS[name]
    if not (module := sys.modules.get(kind.module)):
        return None
    # A library can register more options as more of it is imported.
    before, now = kind.defaults(module) | _baseline.get(name, {}), kind.read(module)
    changed = {key: now[key] for key in now if key not in before or _differs(before[key], now[key])}
    removed = [key for key in before if key not in now]
    return (changed, removed) if changed or removed else None


def _differs(before: Any, now: Any) -> bool:
    try:
        return before is not now and bool(before != now)
    except ValueError:  # they hold arrays
        return True


def apply(name: str, changes: Changes) -> None:
    kind = KINDS[name]
    module, (changed, removed) = importlib.import_module(kind.module), changes
    for key in removed:
        kind.remove(module, key)
    kind.write(module, changed)
