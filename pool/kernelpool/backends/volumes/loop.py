"""A workspace with a hard cap: a file system of its own, on a loop device. It needs root.

Its sparse file has no name, and the device detaches itself when its last user has gone. So Linux
frees both when the owner and the sandbox have ended, however they end.
"""

from __future__ import annotations

import asyncio
import errno
import os
import shutil
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

from ...errors import BackendError
from ...kernel_image.guest.disk_usage import MARGIN, seconds_to_fill
from ...limits import MIB, max_files
from ...spec import UID, Spec, VolumeMount
from ...tasks import in_thread, log, resolve
from ...text import one_line
from ..base import Volume
from ..link import open_unshared
from .space import disk_folder, free_bytes, require_room

MOUNT_OPTIONS = "discard,noinit_itable"  # the file grows by what is stored, and shrinks again
CHECK_SECONDS = 0.02

_CONTROL = "/dev/loop-control"
_LOOP_CTL_GET_FREE, _LOOP_CONFIGURE = 0x4C82, 0x4C0A
_AUTOCLEAR, _DIRECT_IO = 4, 16
_BLOCK, _INODE = 4096, 256

# What each workspace has accepted into the page cache, and has yet to write to the host's disk.
_unwritten: dict[Volume, int] = {}


def _program(name: str) -> str | None:
    return shutil.which(name, path=f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin")


def available() -> bool:
    """Whether this process can make one, and set the reserve of its file system."""
    if sys.platform != "linux" or os.geteuid():
        return False
    try:
        os.close(os.open(_CONTROL, os.O_RDWR))
        mounts = Path("/proc/self/mounts").read_text(errors="replace")
    except OSError:
        return False
    release = tuple(int(part) for part in os.uname().release.replace("-", ".").split(".")[:2])
    return (
        release >= (5, 8)
        and " /dev devtmpfs " in mounts  # a container's /dev would not show a new device
        and os.access("/sys/fs/ext4", os.W_OK)
        and all(map(_program, ("mkfs.ext4", "debugfs")))
    )


class _Device:
    """Making one blocks. If nobody takes it, its descriptors are collected, and it goes."""

    def __init__(self, spec: Spec) -> None:
        folder = disk_folder(spec.disk_folder)
        try:
            require_room(free_bytes(folder), spec.disk_reserve + MARGIN, spec, folder)
            with tempfile.TemporaryFile(dir=folder) as file:
                self.size = _format(file.fileno(), spec)
                self.file = open_unshared(f"/proc/self/fd/{file.fileno()}", os.O_PATH)
                self.name = self._attach(file.fileno())
        except (OSError, subprocess.TimeoutExpired) as error:
            raise BackendError(
                f"Could not make a workspace on disk in {folder}: {error}. "
                "Check disk_folder, and lower limits.disk if no file there can be so large."
            ) from error

    def _attach(self, file: int) -> str:
        import fcntl

        # struct loop_config: the file, the block size, and among the zeros the flags.
        config = struct.pack("II52xI240x", file, _BLOCK, _AUTOCLEAR | _DIRECT_IO)
        with open(_CONTROL, "rb") as control:
            while True:
                name = f"loop{fcntl.ioctl(control, _LOOP_CTL_GET_FREE)}"
                self._device = open_unshared(f"/dev/{name}", os.O_RDWR)
                try:
                    fcntl.ioctl(self._device, _LOOP_CONFIGURE, config)
                    return name
                except OSError as error:
                    self._device.close()
                    if error.errno != errno.EBUSY:  # another process took it first
                        raise

    def close(self) -> None:
        """The last close frees the file, which takes as long as removing it would."""
        self._device.close()
        self.file.close()


async def create(spec: Spec) -> Volume:
    return LoopVolume(await in_thread(lambda: _Device(spec)), spec.disk_reserve)


class LoopVolume(Volume):
    hard = True

    def __init__(self, device: _Device, reserve: int) -> None:
        super().__init__(VolumeMount("device", f"/dev/{device.name}"))
        self._device = device
        self._floor = reserve + MARGIN  # writes go on until the next check
        self._settings = Path("/sys/fs/ext4", device.name)
        self._keep_reserve()

    def _keep_reserve(self) -> None:
        """While the host is short of space, ext4 holds back every free block of the workspace."""
        room = 0
        try:
            _unwritten[self] = 0
            room = free_bytes(self._device.file.fileno()) - self._floor
            blocks = int((self._settings / "delayed_allocation_blocks").read_bytes())
            _unwritten[self] = blocks * _BLOCK
            room -= sum(_unwritten.copy().values())  # other pools have other threads
            short = room < 0
            if short or self.host_is_short:  # each new mount begins with the default again
                size = self._device.size
                held = (size - 1 if short else _own_reserve(size)) // _BLOCK
                (self._settings / "reserved_clusters").write_text(str(held))
            if short and not self.host_is_short:
                log.warning("The host's disk is down to its reserve, so a workspace cannot grow")
            self.host_is_short = short
            self.host_was_short |= short
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENODEV):  # no sandbox has it mounted now
                log.error("The reserve of the host's disk cannot be kept: %s", error)
                resolve(self.breach, "unwatched")
        seconds = max(seconds_to_fill(room), CHECK_SECONDS)
        self._timer = asyncio.get_running_loop().call_later(seconds, self._keep_reserve)

    async def remove(self) -> None:
        self._timer.cancel()
        del _unwritten[self]
        await in_thread(self._device.close)


def _own_reserve(size: int) -> int:
    """What ext4 holds back by default."""
    return min(size // 50, 16 * MIB)


def _format(file: int, spec: Spec) -> int:
    """Make the file system, and return its size: the cap, and what ext4 takes for itself."""
    cap, inodes = spec.limits.workspace, max_files(spec.limits) + 16
    size = cap + inodes * _INODE
    size += _own_reserve(size)
    size -= size % _BLOCK
    os.ftruncate(file, size)
    # It never outlives a boot, so it needs no journal and no spare superblock.
    features = "none,extent,flex_bg,dir_index,filetype,large_file,huge_file,dir_nlink,ext_attr"
    features += ",extra_isize,sparse_super,sparse_super2,uninit_bg,64bit"
    extended = f"root_owner={UID}:{UID},num_backup_sb=0,nodiscard,lazy_itable_init=1"
    sizes = ("-b", str(_BLOCK), "-I", str(_INODE), "-N", str(inodes), "-m", "0")
    _run(file, "mkfs.ext4", "-q", "-F", "-T", "default", *sizes, "-O", features, "-E", extended)
    _run(file, "debugfs", "-w", "-R", "rmdir lost+found")
    return size


def _run(file: int, program: str, *arguments: str) -> None:
    done = subprocess.run(
        [_program(program) or program, *arguments, f"/proc/self/fd/{file}"],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
        pass_fds=[file],
        timeout=60,
        check=False,
    )
    if done.returncode:
        raise OSError(f"{program} failed ({one_line(done.stderr)})")
