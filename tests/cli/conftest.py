import os
from typing import NamedTuple

import pytest

from kernelpool.backends import choice
from kernelpool.cli import main
from support.daemons import Daemon


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    def is_error(self, code, *words):
        """Whether it failed as a command should: one line on stderr, which holds these words."""
        assert (self.code, self.out, self.err.count("\n")) == (code, "", 1), self
        assert self.err.startswith("kernelpool: ")
        return all(word in self.err for word in words)


@pytest.fixture
def cli(capfd, monkeypatch, tmp_path):
    """Runs the command in this process, in an empty folder, with none of the user's settings."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(choice, "_tell_always", False)  # an earlier command may have set it
    for name in list(os.environ):
        if name.startswith("KERNELPOOL_") and name != "KERNELPOOL_BASE":
            monkeypatch.delenv(name)

    def run(*arguments):
        capfd.readouterr()
        return Outcome(main([str(argument) for argument in arguments]), *capfd.readouterr())

    return run


@pytest.fixture(scope="module")
def module_daemon():
    with Daemon() as daemon:
        daemon.image = daemon.load_default_image()
        yield daemon


@pytest.fixture
def own_daemon(module_daemon, monkeypatch):
    """An engine that no other test file uses. The test must leave no container on it."""
    module_daemon.use(monkeypatch)
    yield module_daemon
    assert module_daemon.containers() == []


@pytest.fixture
def leaves_nothing(request):
    """Only root can start an engine on which to count containers. Others run without that check."""
    if os.getuid() == 0:
        request.getfixturevalue("own_daemon")
