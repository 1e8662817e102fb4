"""A pytest plugin for `make test-unit`: it skips each test as it reaches for something slow.

That is a real backend, another process, or root. So no list says which tests are unit tests.
"""

import gc

import pytest

_SLOW = (
    "kernelpool.backends.choice.FoundBackend.__init__",
    "kernelpool.backends.docker.DockerBackend.__init__",
    "kernelpool.backends.oci.OciBackend.__init__",
    "docker.APIClient.__init__",
    "subprocess.Popen.__init__",
    "pexpect.spawn.__init__",
)


def _skip(*_, **__):
    pytest.skip("not a unit test")


def pytest_configure():
    # Before the tests import them by name.
    from support import needs

    needs.need_root = needs.need_program = _skip


@pytest.fixture(scope="session", autouse=True)
def _nothing_slow():
    gc.freeze()  # else every full collection walks all that the test modules imported
    with pytest.MonkeyPatch.context() as patch:
        for target in _SLOW:
            patch.setattr(target, _skip)
        yield
