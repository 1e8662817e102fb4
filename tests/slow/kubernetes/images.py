"""Builds the cluster's images with Docker, and writes them to FOLDER/images.tar.

Their names point at the cluster's own loopback, so that no pull can go anywhere else.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from kernelpool.backends.docker import connect
from kernelpool.image import ensure_image

ROOT = Path(__file__).parents[3]
SANDBOX, PAUSE, SERVICE = (
    f"127.0.0.1:5000/{name}:test" for name in ("sandbox", "pause", "service")
)


def run(*command, **options):
    subprocess.run(command, check=True, text=True, stdout=subprocess.DEVNULL, **options)


def build_pause(folder):
    program = "#include <unistd.h>\nint main() { for (;;) pause(); }"
    run("gcc", "-static", "-x", "c", "-o", "pause", "-", input=program, cwd=folder)
    run("tar", "cf", "pause.tar", "pause", cwd=folder)
    run("docker", "import", "-c", 'ENTRYPOINT ["/pause"]', "pause.tar", PAUSE, cwd=folder)


def build_service(folder):
    """The shipped Dockerfile, with no network, on a base that needs no registry."""
    for name in ("pool", "kernel_image", "seccomp"):
        shutil.copytree(ROOT / name, folder / name, symlinks=True)
    shutil.copy(ROOT / "deploy/compose/Dockerfile", folder)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".dockerignore"):
        shutil.copy(ROOT / name, folder)
    run(sys.executable, "-m", "pip", "download", "--dest=wheels", ".[all]", "hatchling", cwd=folder)
    run("docker", "build", "-q", "-t", SERVICE, "-", input=f"FROM {SANDBOX}\nUSER 0:0")
    settings = [f"--build-arg={s}" for s in (f"BASE={SERVICE}", "PIP_NO_INDEX=1", "EXTRAS=all")]
    run("docker", "build", "-q", "--network=none", *settings, "-t", SERVICE, folder)


def main(destination):
    print("Building the images", flush=True)
    with connect() as client:
        run("docker", "tag", ensure_image(client), SANDBOX)
    try:
        with tempfile.TemporaryDirectory() as folder:
            build_pause(folder)
            build_service(Path(folder))
        run("docker", "save", "-o", f"{destination}/images.tar", SANDBOX, PAUSE, SERVICE)
    finally:
        subprocess.run(["docker", "rmi", SERVICE, PAUSE, SANDBOX], capture_output=True)


if __name__ == "__main__":
    main(sys.argv[1])
