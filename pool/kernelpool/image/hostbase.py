"""Assembles a root filesystem from the host's interpreter, for hosts that reach no registry.

Everything in it is named here, or is a library that something named here links to. No folder of
the host's settings or packages is copied.
"""

from __future__ import annotations

import io
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import time
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from ..errors import BackendError

# Part of the image's tag. Raise it when the same host would give another filesystem.
_LAYOUT = 2

_PREFIX = PurePosixPath("/usr/local")
_SYSTEM_PATH = "/usr/bin:/bin"
# python:3.12-slim has these too, but for a few that kernel_image/commands.py stands in for.
_TOOLS = """
    [ arch awk base32 base64 basename bash bzip2 cat chmod cksum cmp comm cp csplit cut date dd df
    diff dirname du echo egrep env expand expr factor false fgrep find fmt fold getconf grep
    groups gunzip gzip head hostname iconv id install join kill ln ls md5sum mkdir mkfifo mktemp
    more mv nice nl nohup nproc numfmt od paste pr printenv printf ps pwd readlink realpath rev rm
    rmdir sdiff sed seq sh sha1sum sha256sum sha512sum shuf sleep sort split stat sync tac tail
    tar tee test timeout touch tr true truncate tsort uname unexpand uniq unlink unzip wc which
    whoami xargs xz yes zcat zgrep
"""
# manylinux wheels expect these of the system, and the C library loads the last ones by name, so
# ldd shows none of them.
_LIBRARIES = """
    libstdc++.so.6 libgcc_s.so.1 libgomp.so.1 libz.so.1 libexpat.so.1 libm.so.6 libmvec.so.1
    libdl.so.2 librt.so.1 libpthread.so.0 libutil.so.1 libnsl.so.1 libanl.so.1 libresolv.so.2
    libnss_files.so.2 libnss_dns.so.2
"""
_UNWANTED_MODULES = {"ensurepip", "idlelib", "tkinter", "turtle", "turtledemo"}
_UNWANTED_EXTENSIONS = ("_tkinter", "_test", "_ctypes_test", "_xxtest", "xx")
_ETC = {
    "passwd": "root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/:/bin/false\n",
    "group": "root:x:0:\nnogroup:x:65534:\n",
    "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
    # Docker hides it behind its own. A bare OCI runtime brings none.
    "hosts": "127.0.0.1 localhost\n::1 localhost\n",
}
_DESCRIBE = """
import json, os, sys, sysconfig
print(json.dumps({
    "executable": os.path.realpath(sys._base_executable),
    "prefix": os.path.realpath(sys.base_prefix),
    "stdlib": os.path.dirname(os.path.realpath(os.__file__)),
    "extensions": next(path for path in sys.path if path.endswith("lib-dynload")),
    "platlibdir": sys.platlibdir,
    "modules": sorted(sys.stdlib_module_names),
}))
"""


def identity() -> str:
    """What the filesystem depends on, found without starting a process. Venvs share it."""
    executable = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
    return f"host {_LAYOUT} {executable} {sys.version} {platform.machine()} {_glibc()}"


def obstacle() -> str | None:
    """Why this host cannot supply a base, or None if it can."""
    if sys.platform != "linux":
        return "this host is not Linux"
    if _glibc() is None:
        return "this host's C library is not glibc"
    if shutil.which("ldd") is None:
        return "this host has no ldd"
    return None


def write(archive: Path, python: str = sys.executable) -> None:
    """Write the root filesystem as a tar file: all of it root's, and readable by all."""
    with tarfile.open(archive, "w") as tar:
        tree = _Tree(tar)
        for name in ("bin", "sbin", "lib", "lib64"):
            tree.folder(PurePosixPath("/usr", name))
            tree.link(PurePosixPath("/", name), f"usr/{name}")
        tree.folder(PurePosixPath("/tmp"), 0o1777)
        tree.folder(PurePosixPath("/root"), 0o700)
        for name, text in _ETC.items():
            tree.text(PurePosixPath("/etc", name), text)

        # -S keeps the host's sitecustomize and .pth files from changing the answer.
        interpreter = json.loads(_run([python, "-I", "-S", "-c", _DESCRIBE]).stdout)
        programs = [*_add_python(tree, interpreter), *_add_tools(tree)]
        _add_libraries(tree, programs, Path(interpreter["prefix"]))
        for locale in Path("/usr/lib/locale").glob("C.[uU][tT][fF]*8"):
            for file in _files(locale):
                tree.file(PurePosixPath(file), file)


def _add_python(tree: _Tree, interpreter: dict[str, Any]) -> list[Path]:
    """Python finds its library from where it lies, so it can move out of the user's home."""
    executable, stdlib = Path(interpreter["executable"]), Path(interpreter["stdlib"])
    tree.file(_PREFIX / "bin" / stdlib.name, executable)
    for alias in ("python", "python3"):
        tree.link(_PREFIX / "bin" / alias, stdlib.name)

    home = _PREFIX / interpreter["platlibdir"] / stdlib.name
    modules = set(interpreter["modules"]) - _UNWANTED_MODULES
    for entry in sorted(stdlib.iterdir()):
        name = entry.name.removesuffix(".py")
        if name in modules or name.startswith("_sysconfig") or name == "LICENSE.txt":
            for file in _files(entry):
                tree.file(home / file.relative_to(stdlib), file)

    extensions = [
        file
        for file in sorted(Path(interpreter["extensions"]).glob("*.so"))
        if not file.name.startswith(_UNWANTED_EXTENSIONS)
    ]
    tree.folder(home / "lib-dynload")
    for file in extensions:
        tree.file(home / "lib-dynload" / file.name, file)
    return [executable, *extensions]


def _add_tools(tree: _Tree) -> list[Path]:
    tools = []
    for name in _TOOLS.split():
        # The user's PATH may lead to wrappers and shims, which need more than ldd shows.
        if found := shutil.which(name, path=_SYSTEM_PATH):
            tree.file(PurePosixPath("/usr/bin", name), Path(found))
            tools.append(Path(found))
    return tools


def _add_libraries(tree: _Tree, programs: list[Path], prefix: Path) -> None:
    libraries = _linked(programs)
    # The loader searches the C library's folder without being told.
    system = next(path for name, path in libraries if name == "libc.so.6").parent
    expected = [system / name for name in _LIBRARIES.split() if (system / name).exists()]
    for file in _files(system / "gconv"):  # iconv's encodings
        tree.file(PurePosixPath(file), file)
    libraries |= {(path.name, path) for path in expected} | _linked(expected)

    private = []
    for name, path in sorted(libraries):
        folder = path.parent.resolve()
        if name.startswith("/") and "/../" not in name:
            # Asked for by its full path, as the loader is. With "..", ldd has expanded $ORIGIN.
            tree.file(PurePosixPath(name), path)
        elif folder != system.resolve() and folder.is_relative_to(prefix):
            # conda and uv find their own libraries relative to the interpreter.
            private.append(_PREFIX / folder.relative_to(prefix) / path.name)
            tree.file(private[-1], path)
        else:
            tree.file(PurePosixPath(system, path.name), path)
    for library in private:
        # pyenv finds libpython by an absolute path, which is gone after the move.
        tree.link(PurePosixPath(system, library.name), str(library))


def _linked(programs: list[Path]) -> set[tuple[str, Path]]:
    """Each library that the programs load: the name they ask for, and where the host has it."""
    # ldd fails for scripts and static programs, and still lists the rest.
    listing = _run(["ldd", *map(str, programs)], check=False).stdout
    found = re.findall(r"^\t(?:(.+?) => )?(/.+) \(0x[0-9a-f]+\)$", listing, re.MULTILINE)
    return {(name or path, Path(path)) for name, path in found}


def _files(path: Path) -> Iterator[Path]:
    if path.is_file():
        yield path
    elif path.is_dir() and path.name not in ("__pycache__", "test", "tests"):
        for child in sorted(path.iterdir()):
            yield from _files(child)


def _glibc() -> str | None:
    try:
        return os.confstr("CS_GNU_LIBC_VERSION")
    except (AttributeError, OSError, ValueError):
        return None


def _run(command: list[str], check: bool = True) -> subprocess.CompletedProcess[str]:
    # A preloaded library belongs to the host's session, and ldd would list it.
    env = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    done = subprocess.run(command, capture_output=True, text=True, env=env, check=False)
    if check and done.returncode != 0:
        cause = (done.stderr.strip().splitlines() or [f"exit code {done.returncode}"])[-1]
        raise BackendError(
            f"{command[0]} cannot describe its installation ({cause}). "
            "Set KERNELPOOL_BASE to an image with Python."
        )
    return done


class _Tree:
    """A tar file that takes nothing from the host but contents. A path's first entry wins."""

    def __init__(self, tar: tarfile.TarFile) -> None:
        self._tar = tar
        self._taken = {PurePosixPath("/")}
        self._stored: dict[tuple[int, int], str] = {}
        self._now = int(time.time())

    def folder(self, path: PurePosixPath, mode: int = 0o755) -> None:
        if entry := self._entry(path, tarfile.DIRTYPE, mode):
            self._tar.addfile(entry)

    def link(self, path: PurePosixPath, target: str) -> None:
        if entry := self._entry(path, tarfile.SYMTYPE, 0o777):
            entry.linkname = target
            self._tar.addfile(entry)

    def text(self, path: PurePosixPath, text: str) -> None:
        if entry := self._entry(path, tarfile.REGTYPE, 0o644):
            entry.size = len(text)
            self._tar.addfile(entry, io.BytesIO(text.encode("ascii")))

    def file(self, path: PurePosixPath, source: Path) -> None:
        status = source.stat()
        entry = self._entry(path, tarfile.REGTYPE, 0o755 if status.st_mode & 0o111 else 0o644)
        if entry is None:
            return
        first = self._stored.setdefault((status.st_dev, status.st_ino), entry.name)
        if first != entry.name:
            # On some systems all the tools are one large program.
            entry.type, entry.linkname = tarfile.LNKTYPE, first
            self._tar.addfile(entry)
        else:
            entry.size = status.st_size
            with source.open("rb") as file:
                self._tar.addfile(entry, file)

    def _entry(self, path: PurePosixPath, kind: bytes, mode: int) -> tarfile.TarInfo | None:
        path = PurePosixPath(os.path.normpath(path))
        # /lib and /usr/lib are one folder, whichever of them the host's programs name.
        if len(path.parts) > 2 and path.parts[1] in ("bin", "sbin", "lib", "lib64"):
            path = PurePosixPath("/usr", *path.parts[1:])
        if path in self._taken:
            return None
        self.folder(path.parent)
        self._taken.add(path)
        entry = tarfile.TarInfo(str(path.relative_to("/")))
        entry.type, entry.mode, entry.mtime = kind, mode, self._now
        return entry
