"""The files that the image is built from, and the tag that they give."""

from __future__ import annotations

import hashlib
import io
import json
import re
import tarfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from .. import kernel_image

REPOSITORY = "kernelpool"
# install.py starts the title of each of its steps with this.
STEP_MARK = "==> "
FOLDER = "/opt/recipe"  # where install.py runs from
_FILES = (
    *("Dockerfile", "requirements.txt", "minimal.txt"),
    *("install.py", "commands.py", "matplotlibrc", "font_fallback.txt"),
)


@dataclass(frozen=True)
class Recipe:
    files: dict[str, bytes]

    @property
    def pins(self) -> str:
        return self.files["requirements.txt"].decode()

    @property
    def environment(self) -> dict[str, str]:
        """The environment variables that the Dockerfile sets."""
        return self._pairs("ENV")

    @property
    def labels(self) -> dict[str, str]:
        return self._pairs("LABEL")

    @property
    def settings(self) -> list[str]:
        """The Dockerfile's instructions that follow the installation."""
        return [f"{name} {self._arguments(name)[-1]}" for name in ("CMD", "USER")]

    def _arguments(self, instruction: str) -> list[str]:
        return re.findall(rf"^{instruction} (.+)", self.files["Dockerfile"].decode(), re.MULTILINE)

    def _pairs(self, instruction: str) -> dict[str, str]:
        lines = self._arguments(instruction)
        return dict(pair.split("=", 1) for line in lines for pair in line.split())

    def minimal(self) -> Recipe:
        return Recipe(self.files | {"requirements.txt": self.files["minimal.txt"]})

    def adding(self, packages: Iterable[str]) -> Recipe:
        """Names the packages that the user asked for, spelled as in a wheel's name."""
        names = sorted({re.sub(r"[-_.]+", "_", name).lower() for name in packages})
        return Recipe(self.files | {"added.txt": "\n".join(names).encode()}) if names else self

    def tag(self, *inputs: str) -> str:
        """The image's name. `inputs` is all else that it depends on: the base, added wheels."""
        files = {name: hashlib.sha256(data).hexdigest() for name, data in self.files.items()}
        digest = hashlib.sha256(json.dumps([files, inputs], sort_keys=True).encode())
        return f"{REPOSITORY}:{digest.hexdigest()[:12]}"

    def write_context(self, wheels: list[Path], archive: Path) -> None:
        """A tar file that gives FOLDER when it is unpacked at the root."""
        with tarfile.open(archive, "w") as tar:
            for name, data in self.files.items():
                entry = tarfile.TarInfo(f"{FOLDER[1:]}/{name}")
                entry.size = len(data)
                tar.addfile(entry, io.BytesIO(data))
            for wheel in wheels:
                entry = tarfile.TarInfo(f"{FOLDER[1:]}/wheels/{wheel.name}")
                entry.size = wheel.stat().st_size
                with wheel.open("rb") as file:
                    tar.addfile(entry, file)


def install_command(python: str) -> list[str]:
    return [python, "-I", "-B", f"{FOLDER}/install.py"]


def load() -> Recipe:
    folder = Path(kernel_image.__path__[0])
    return Recipe({name: (folder / name).read_bytes() for name in _FILES})
