"""The files that the image is built from, and the tag that they give."""

from __future__ import annotations

import hashlib
import io
import json
import re
import tarfile
from dataclasses import dataclass
from pathlib import Path

from .. import kernel_image

REPOSITORY = "kernelpool"
# install.py starts the title of each of its steps with this.
STEP_MARK = "==> "
_FILES = ("Dockerfile", "requirements.txt", "install.py", "matplotlibrc", "font_fallback.txt")


@dataclass(frozen=True)
class Recipe:
    files: dict[str, bytes]

    @property
    def pins(self) -> str:
        return self.files["requirements.txt"].decode()

    @property
    def environment(self) -> dict[str, str]:
        """The environment variables that the Dockerfile sets."""
        lines = re.findall(r"^ENV (.+)", self.files["Dockerfile"].decode(), re.MULTILINE)
        return dict(pair.split("=", 1) for line in lines for pair in line.split())

    def tag(self, *inputs: str) -> str:
        """The image's name. `inputs` is all else that it depends on: the base, added wheels."""
        files = {name: hashlib.sha256(data).hexdigest() for name, data in self.files.items()}
        digest = hashlib.sha256(json.dumps([files, inputs], sort_keys=True).encode())
        return f"{REPOSITORY}:{digest.hexdigest()[:12]}"

    def write_context(self, wheels: list[Path], archive: Path) -> None:
        with tarfile.open(archive, "w") as tar:
            for name, data in self.files.items():
                entry = tarfile.TarInfo(name)
                entry.size = len(data)
                tar.addfile(entry, io.BytesIO(data))
            for wheel in wheels:
                entry = tarfile.TarInfo(f"wheels/{wheel.name}")
                entry.size = wheel.stat().st_size
                with wheel.open("rb") as file:
                    tar.addfile(entry, file)


def load() -> Recipe:
    folder = Path(kernel_image.__path__[0])
    return Recipe({name: (folder / name).read_bytes() for name in _FILES})
