"""Fetches the image's wheels with the host's pip, so that the user's index and proxy apply."""

from __future__ import annotations

import hashlib
import json
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ..errors import BackendError
from .requirements import Wanted, parse_pins
from .target import Target

# ipykernel requires it, but only for a debugger that nothing here can attach to, and imports it
# at every start if it is there.
_LEFT_OUT = {"debugpy"}

# Stored checkpoints hold these packages' objects, so only the user may move their versions.
_FIRM = {
    *("cloudpickle", "ipykernel", "ipython", "matplotlib", "numpy"),
    *("pandas", "pyarrow", "scikit-learn", "scipy"),
}

# pip's --platform and --python-version choose among a package's wheels, but it still evaluates
# markers for the host, and has no option for that: on macOS it would fetch appnope and miss
# what only Linux needs.
_PIP = """
import json, runpy, sys
if not sys.path[0]:
    del sys.path[0]
from pip._vendor.packaging import markers
target = json.loads(sys.argv.pop(1))
markers.default_environment = lambda: dict(target)
for name in ("sys_platform", "platform_machine", "python_version"):
    if not markers.Marker("%s == '%s'" % (name, target[name])).evaluate():
        sys.exit("ERROR: this version of pip cannot resolve for another platform")
runpy.run_module("pip", run_name="__main__", alter_sys=True)
"""


def fetch(
    pins: str,
    wanted: Wanted,
    target: Target,
    folder: Path,
    report: Callable[[str], None],
) -> list[Path]:
    """Download the pins and the user's packages into `folder`, and return the wheels.

    A pin that conflicts with the user's packages is lifted, unless it is one of _FIRM.
    """
    theirs = _applying(wanted.packages, target)
    constraints = _applying(wanted.constraints, target)
    named = _names(theirs)
    ours = [
        # A constraint chooses a version, and the package must still be asked for.
        Requirement(pin.name) if _name(pin) in _names(constraints) else pin
        for pin in _applying(parse_pins(pins), target)
        if _name(pin) not in named
    ]
    folder.mkdir(parents=True, exist_ok=True)
    arguments = [
        *("download", "--dest", str(folder), "--only-binary=:all:", "--progress-bar=off"),
        *("--no-input", "--disable-pip-version-check", "--implementation=cp"),
        f"--python-version={target.release}",
        f"--abi={target.abi}",
        *(f"--platform={platform}" for platform in target.platforms),
        f"--constraint={_write(folder / 'constraints.txt', constraints)}",
    ]
    customised = bool(theirs or constraints)
    if not customised:
        # The pins are complete, so there is nothing to resolve.
        arguments.append("--no-deps")
    while True:
        file = _write(folder / "requirements.txt", [*wanted.options, *theirs, *ours])
        status, output = _run_pip([*arguments, f"--requirement={file}"], target, report)
        if status == 0:
            break
        involved = set(map(canonicalize_name, re.findall(r"[\w.-]+", _conflict(output))))
        lifted = involved & _names(pin for pin in ours if pin.specifier) - _FIRM
        if not lifted:
            raise _explain(output, target, ours, customised)
        ours = [Requirement(pin.name) if _name(pin) in lifted else pin for pin in ours]

    wheels = {canonicalize_name(path.name.split("-")[0]): path for path in folder.glob("*.whl")}
    for requirement, hashes in wanted.hashes:
        if _applying([requirement], target) and _name(requirement) in wheels:
            _check_hash(wheels[canonicalize_name(requirement.name)], hashes)
    return sorted(path for name, path in wheels.items() if name not in _LEFT_OUT - named)


def digest(wheel: Path, algorithm: str = "sha256") -> str:
    state = hashlib.new(algorithm)
    with wheel.open("rb") as file:
        while chunk := file.read(1 << 20):
            state.update(chunk)
    return f"{algorithm}:{state.hexdigest()}"


def _name(requirement: Requirement) -> str:
    return canonicalize_name(requirement.name)


def _names(requirements: Iterable[Requirement]) -> set[str]:
    return {_name(requirement) for requirement in requirements}


def _applying(requirements: Iterable[Requirement], target: Target) -> list[Requirement]:
    return [
        each for each in requirements if not each.marker or each.marker.evaluate(target.markers)
    ]


def _write(path: Path, lines: Iterable[Requirement | str]) -> Path:
    path.write_text("".join(f"{each}\n" for each in lines), encoding="utf-8-sig")
    return path


def _run_pip(
    arguments: list[str], target: Target, report: Callable[[str], None]
) -> tuple[int, list[str]]:
    output = []
    with subprocess.Popen(
        [sys.executable, "-u", "-c", _PIP, json.dumps(target.markers), *arguments],
        # Nothing is installed here, so a rule against installing outside a venv does not apply.
        env={**os.environ, "PIP_REQUIRE_VIRTUALENV": "0", "NO_COLOR": "1"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as pip:
        assert pip.stdout is not None
        try:
            for line in pip.stdout:
                output.append(line.strip())
                if collecting := re.match(r"Collecting ([\w.-]+)", line):
                    report(collecting[1])
        except BaseException:
            pip.kill()
            raise
    return pip.returncode, output


def _conflict(output: list[str]) -> str:
    found = re.search(r"The conflict is caused by:\n(.+?)\n\n", "\n".join(output), re.DOTALL)
    return "; ".join(found[1].splitlines()) if found else ""


def _explain(
    output: list[str], target: Target, ours: list[Requirement], customised: bool
) -> Exception:
    text = "\n".join(output)
    if "No module named 'pip'" in text:
        return BackendError(
            "Building the image needs pip, which this environment lacks. Reinstall kernelpool "
            "with its dependencies, or run `python -m ensurepip`."
        )
    missing = re.search(r"No matching distribution found for (.+)", text)
    broken = re.findall(r"(?:connection broken by '|Could not fetch URL .*: )(\w+)", text)
    if broken and (missing or "ResolutionImpossible" in text):
        return BackendError(
            f"pip cannot reach the package index ({broken[-1]}). Check the network, and pip's "
            "index and proxy settings (`pip config list`)."
        )
    if causes := _conflict(output):
        for pin in ours:
            if pin.specifier:
                said = re.escape(f"{pin.name}{pin.specifier}")
                causes = re.sub(
                    rf"The user requested ({said})(?=;|$)", r"kernelpool pins \1", causes
                )
        return (ValueError if customised else BackendError)(
            f"The packages conflict: {causes.replace('The user requested', 'you asked for')}. "
            "To lift one of kernelpool's pins, name that package too (--with NAME)."
        )
    if missing and any(str(pin).split(";")[0] == missing[1].split(";")[0] for pin in ours):
        return BackendError(
            f"The package index has no wheel of {missing[1].split(';')[0]} for {target}. Check "
            "pip's index settings (`pip config list`), or choose another base (KERNELPOOL_BASE)."
        )
    if missing:
        return ValueError(
            f"The package index has no wheel of {missing[1]} for {target}. Check the name and "
            "version; if it comes only as source, build it with `pip wheel` and give that file."
        )
    errors = [line.removeprefix("ERROR: ") for line in output if line.startswith("ERROR: ")]
    cause = (errors or [line for line in output if line] or ["it printed nothing"])[-1]
    return BackendError(
        f"pip could not fetch the image's wheels: {cause.rstrip('.')}. "
        "Check the packages, and pip's settings (`pip config list`)."
    )


def _check_hash(wheel: Path, allowed: list[str]) -> None:
    algorithms = {each.partition(":")[0] for each in allowed}
    if {digest(wheel, name) for name in algorithms}.isdisjoint(each.lower() for each in allowed):
        raise ValueError(
            f"{wheel.name} matches none of its hashes in the requirements. If you trust the "
            f"file, add --hash={digest(wheel)}."
        )
