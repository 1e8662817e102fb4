"""Which host folders a sandbox may be shown, and where."""

from __future__ import annotations

import logging
import os
import posixpath
import stat
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from .spec import UID, WORKSPACE

log = logging.getLogger("kernelpool")

# Live views of the host, its secrets, and the storage of other containers.
_SYSTEM_SOURCES = (
    "/proc",
    "/sys",
    "/dev",
    "/run",
    "/var/run",
    "/boot",
    "/etc",
    "/var/lib/docker",
    "/var/lib/containerd",
    "/var/lib/containers",
    "/var/lib/kubelet",
)
_SYSTEM_TARGETS = ("/proc", "/sys", "/dev")
_OWN_TARGETS = ("/", "/tmp", WORKSPACE)
_HOME_PARENTS = ("/home", "/Users")
_NARROWER = "Mount a folder that holds only the data."


def check_mounts(mounts: Mapping[Any, str]) -> dict[str, str]:
    """`{host folder: path inside}` with both in normal form. ValueError if one is unsafe.

    The folders are text or path objects. Each is walked once, as it is now.
    """
    if not isinstance(mounts, Mapping):
        raise ValueError(f"mounts={mounts!r} must be a dict, such as {{'./data': '/data'}}.")
    checked: dict[str, str] = {}
    for given_source, given_target in mounts.items():
        target = _target(given_target)
        source = _source(given_source)
        if source in checked:
            raise ValueError(f"mounts names the folder {source} twice. Mount it once.")
        for other in checked.values():
            if posixpath.commonpath([target, other]) in (target, other):
                raise ValueError(
                    f"mounts puts folders at {other} and {target}, which overlap. "
                    "Give each a path of its own."
                )
        checked[source] = target
    return checked


def _text(path: object) -> str:
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or not text or not text.isprintable():
        raise ValueError(f"mounts holds {path!r}, which is not a path.")
    return text


def _target(given: object) -> str:
    text = _text(given)
    if not text.startswith("/"):
        raise ValueError(f"Cannot mount at {text!r}: give an absolute path, such as '/data'.")
    # normpath keeps two leading slashes.
    target = posixpath.normpath("/" + text.lstrip("/"))
    if target in _OWN_TARGETS or any(map(PurePosixPath(target).is_relative_to, _SYSTEM_TARGETS)):
        raise ValueError(
            f"Cannot mount at {target}: the sandbox needs that path itself. "
            f"Use one such as '/data' or '{WORKSPACE}/data'."
        )
    return target


def _source(given: object) -> str:
    text = _text(given)
    folder = Path(os.path.realpath(os.path.expanduser(text)))
    shown = text if str(folder) == text else f"{text} ({folder})"
    try:
        if not stat.S_ISDIR(folder.stat().st_mode):
            raise ValueError(f"Cannot mount {shown}: it is not a folder. Upload it instead.")
        reason = _forbidden(folder) or _channel_in(folder)
    except FileNotFoundError:
        raise ValueError(f"Cannot mount {shown}: there is no such folder.") from None
    except OSError as error:
        raise ValueError(
            f"Cannot mount {shown}: {error.filename} cannot be checked ({error.strerror}). "
            f"{_NARROWER}"
        ) from None
    if reason:
        raise ValueError(f"Cannot mount {shown}: {reason}. {_NARROWER}")
    # Only a warning: an ACL may let it in, and so does Docker Desktop's file sharing.
    if sys.platform == "linux" and not folder.stat().st_mode & stat.S_IXOTH:
        log.warning(
            "Cells run as uid %d, which may be unable to read %s. Fix it with chmod -R o+rX.",
            UID,
            folder,
        )
    return str(folder)


def _forbidden(folder: Path) -> str | None:
    for home in _homes():
        if _beneath(home, folder) is not None:
            return "it is a home folder, or holds one"
        if (rest := _beneath(folder, home)) and rest[0].startswith("."):
            return "the dot-folders of a home hold keys and settings"
    for name in _SYSTEM_SOURCES:
        system = Path(os.path.realpath(name))
        # Removable disks appear under /run/media on many distributions.
        if _beneath(folder, system) is not None and not _beneath(folder, Path("/run/media")):
            return f"{name} belongs to the host's system"
        if system.exists() and _beneath(system, folder) is not None:
            return f"it holds {name}, which belongs to the host's system"
    return None


def _beneath(path: Path, folder: Path) -> tuple[str, ...] | None:
    """The parts of `path` below `folder`, or None if it is not there."""
    # By identity, since names can differ in case, or through a bind mount.
    for ancestor in (path, *path.parents):
        with suppress(OSError):
            if ancestor == folder or ancestor.samefile(folder):
                return path.parts[len(ancestor.parts) :]
    return None


def _homes() -> Iterator[Path]:
    homes = [os.path.expanduser("~"), "/root"]
    if sys.platform != "win32":
        import pwd

        with suppress(KeyError):
            homes.append(pwd.getpwuid(os.getuid()).pw_dir)
    for parent in _HOME_PARENTS:
        with suppress(OSError):
            homes += [os.path.join(parent, name) for name in os.listdir(parent)]
    return (Path(os.path.realpath(home)) for home in homes if os.path.isdir(home))


def _channel_in(folder: Path) -> str | None:
    """A read-only mount does not stop a cell from talking through a socket or a FIFO."""
    pending = [str(folder)]
    while pending:
        current = pending.pop()
        try:
            with os.scandir(current) as entries:
                for entry in entries:
                    if entry.is_dir(follow_symlinks=False):
                        pending.append(entry.path)
                    elif not entry.is_file(follow_symlinks=False) and not entry.is_symlink():
                        with suppress(FileNotFoundError):
                            mode = stat.S_IFMT(entry.stat(follow_symlinks=False).st_mode)
                            kinds = {stat.S_IFSOCK: "socket", stat.S_IFIFO: "FIFO"}
                            kind = kinds.get(mode, "device")
                            return f"it holds the {kind} {entry.path}, a way out of the sandbox"
        except FileNotFoundError:
            continue
        except PermissionError:
            # lost+found and the like: what others may not enter, the sandbox's user may not.
            if os.stat(current).st_mode & stat.S_IXOTH:
                raise
    return None
