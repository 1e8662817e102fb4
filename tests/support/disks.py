"""A small disk of a test's own, which can be filled, and made read-only."""

import contextlib
import subprocess

from .needs import need_root


class Disk:
    def __init__(self, path, size):
        need_root()
        self.path = path
        path.mkdir()
        self._mount("-t", "tmpfs", "-o", f"size={size},mode=700", "tmpfs")

    def _mount(self, *arguments, check=True):
        return subprocess.run(["mount", *arguments, self.path], check=check, capture_output=True)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        subprocess.run(["umount", "--lazy", self.path], check=True)

    def fill(self):
        with contextlib.suppress(OSError), open(self.path / "filler", "ab", buffering=0) as file:
            while True:
                file.write(bytes(2**20))

    def make_read_only(self):
        while self._mount("-o", "remount,ro", check=False).returncode:
            pass  # a file was open for writing at that moment

    def repair(self):
        self._mount("-o", "remount,rw")
        (self.path / "filler").unlink(missing_ok=True)
