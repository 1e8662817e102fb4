"""What goes into a pool's snapshot, and which pools cannot use one."""

from __future__ import annotations

import hashlib
import itertools
import json
import platform
import re
import sys
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

from ..backends.base import Engine
from ..config import DEFAULT_PRELOAD, Settings
from ..kernel import launch
from ..spec import Spec

#: The default preload where there is a snapshot.
LARGE_PRELOAD = (
    *DEFAULT_PRELOAD,
    *("seaborn", "scipy.stats", "scipy.optimize", "scipy.signal"),
    *("sklearn.cluster", "sklearn.decomposition", "sklearn.ensemble", "sklearn.linear_model"),
    *("sklearn.metrics", "sklearn.model_selection", "sklearn.pipeline", "sklearn.preprocessing"),
    "openpyxl",
)

# The packages whose import is known to leave no state but what the guest renews in each copy.
# Polars starts threads as it is imported, and statsmodels.api imports it.
_REVIEWED = frozenset(name.partition(".")[0] for name in LARGE_PRELOAD) | {"PIL", "pyarrow"}

# What their C code, and libc, take from the environment as they load. The template itself reports
# what Python code asks for. The interpreter's own settings, such as PYTHONPATH, are not here: it is
# running before `env` is set in a normal start too.
_READ_BY_C = re.compile(
    "(ACC_DEVICE|ARROW|AZURE_LOG|BLIS|FREETYPE|GFORTRAN|GOMP|GOTO|GOTOBLAS|HB|JE|KMP|LC|MALLOC"
    "|MIMALLOC|MKL|NPY|NUMPY|OMP|OPENBLAS|OPENSSL|PANDAS|PSUTIL|SCIPY|XML)_.*"
    "|AWS_(COMMON|CONFIG|EC2|SHARED)_.*|LANG|LANGUAGE|LOCPATH|SSLKEYLOGFILE|TZ|TZDIR"
)


class NoSnapshot(Exception):
    """The message is the reason, as a clause."""


class SnapshotFailed(NoSnapshot):
    """There should have been one. Another try may work."""


@dataclass(frozen=True)
class Recipe:
    """All that a snapshot depends on."""

    # One boot stands for the Linux build and the CPU, and for the monotonic clock's zero.
    boot_id: str
    engine: tuple[str | None, ...]
    image_id: str
    guest: str
    preload: tuple[str, ...]
    threads: int
    packages: bool

    @property
    def key(self) -> str:
        return _digest(asdict(self))


@dataclass(frozen=True)
class Contents:
    """What the template reports of its snapshot."""

    modules: list[str]  # of the preload, those that the image has
    environment: list[str]  # the environment variables that were read
    paths: list[str]  # where it loaded from


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text("ascii").strip()


def recipe_for(settings: Settings, spec: Spec, engine: Engine) -> Recipe:
    if settings.snapshot is False:
        raise NoSnapshot("the pool's settings turn it off")
    if engine.remote:
        raise NoSnapshot("the sandboxes run on another machine, and cannot map a file of this one")
    if engine.gvisor:
        raise NoSnapshot("gVisor cannot restore one")
    if sys.platform != "linux" or platform.machine() != "x86_64":
        raise NoSnapshot("this machine is not x86_64 Linux")
    if not engine.image_id:
        raise NoSnapshot("the image is a folder, whose files may change")
    _check_environment(filter(_READ_BY_C.fullmatch, settings.env or ()))
    return Recipe(
        boot_id=boot_id(),
        engine=(engine.name, *map(engine.facts.get, ("runtime", "user namespace"))),
        image_id=engine.image_id,
        guest=_digest([launch.TEMPLATE_COMMAND, launch.guest_sources(), launch.template_sources()]),
        preload=_preload(settings, spec),
        threads=launch.guest_config(settings)["threads"],
        packages=spec.packages,
    )


def check_fit(contents: Contents, settings: Settings, spec: Spec) -> None:
    """The template had no `env` and no mounts. Refuse if they could have changed what it did."""
    names = launch.guest_config(settings)["env"]
    _check_environment(name for name in names if name in contents.environment)
    for target, path in itertools.product(spec.mounts.values(), contents.paths):
        if f"{target}/".startswith(f"{path}/") or path.startswith(f"{target}/"):
            raise NoSnapshot(f"the mount at {target} could change what a kernel loads as it starts")


def _preload(settings: Settings, spec: Spec) -> tuple[str, ...]:
    if settings.preload is None:
        # A cell could not upgrade a package that is already imported.
        return DEFAULT_PRELOAD if spec.packages else LARGE_PRELOAD
    # From the first other module on, each sandbox imports them itself, which keeps their order.
    return tuple(
        itertools.takewhile(lambda name: name.split(".")[0] in _REVIEWED, settings.preload)
    )


def _check_environment(read_at_start: Iterable[str]) -> None:
    for name in read_at_start:
        raise NoSnapshot(f"env sets {name}, which a kernel reads as it starts")


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]
