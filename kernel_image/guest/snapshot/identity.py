"""What must differ between copies: random state, keys and what the engine sets.

OpenSSL and tempfile reseed when the pid changes. It always has: the template is PID 1, and no
kernel is. Arrow seeds itself at its first draw, so the template must make none.
"""

from __future__ import annotations

import gc
import os
import random
import sys
import threading
import uuid
from typing import Any


def _generators() -> list[Any]:
    """Every generator of Python's or numpy's, whichever module holds it."""
    kinds: tuple[type, ...] = (random.Random,)
    if numpy_random := sys.modules.get("numpy.random"):
        kinds += (numpy_random.BitGenerator,)
    gc.unfreeze()
    gc.collect()
    found = [each for each in gc.get_objects() if issubclass(type(each), kinds)]
    gc.freeze()
    return [each for each in found if not isinstance(each, random.SystemRandom)]


def _parse(environment: bytes) -> dict[bytes, bytes]:
    return dict(entry.partition(b"=")[::2] for entry in environment.split(b"\0") if entry)


class Identity:
    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        self._generators = _generators()
        with open("/proc/self/environ", "rb") as file:
            self._environment = _parse(file.read())

    def renew(self) -> None:
        """In each kernel."""
        for generator in self._generators:
            if isinstance(generator, random.Random):
                generator.seed()
            else:
                generator.state = type(generator)().state
        if numpy_random := sys.modules.get("numpy.random"):
            numpy_random.seed()  # which also drops a normal variate that it may have kept
        if process := sys.modules.get("multiprocessing.process"):
            process.current_process().authkey = os.urandom(32)
        session = self._kernel.session
        self._kernel.ident, session.session = str(uuid.uuid4()), str(uuid.uuid4())
        session.key, session.pid = os.urandom(16).hex().encode(), os.getpid()
        if platform := sys.modules.get("platform"):
            vars(platform)["_uname_cache"] = None
        vars(threading.main_thread())["_native_id"] = threading.get_native_id()

    def renew_environment(self, environment: bytes) -> None:
        """`environment` is what the engine gave this copy, such as its HOSTNAME."""
        theirs, ours = self._environment, _parse(environment)
        for name in {*theirs, *ours}:
            if ours.get(name) != theirs.get(name) == os.environb.get(name):
                os.environb.pop(name, None)
                os.environb.update({name: ours[name]} if name in ours else {})
