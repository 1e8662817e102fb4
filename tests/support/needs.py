"""What some tests need beyond an engine. A lack fails a test in CI, and else leaves it out."""

import os
import shutil
import sys

import pytest

from kernelpool.image import hostbase

_SYSTEM_PATH = "/usr/sbin:/sbin"


def _lack(what):
    if os.environ.get("CI", "").lower() in ("true", "1"):
        pytest.fail(f"This test needs {what}.", pytrace=False)
    pytest.skip(f"needs {what}")


def need_root():
    if os.getuid() != 0:
        _lack("root")


def need_host_base():
    if obstacle := hostbase.obstacle():
        _lack(f"the host base, and {obstacle}")


def need_program(*names):
    """The path of the first of these that is installed."""
    path = f"{os.environ['PATH']}:{sys.prefix}/bin:{_SYSTEM_PATH}"
    found = next(filter(None, (shutil.which(name, path=path) for name in names)), None)
    return found or _lack(f"{names[0]} (scripts/install-test-tools)")
