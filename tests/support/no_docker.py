"""A pytest plugin that leaves out the tests that need Docker, and says which.

`make test` loads it only where Docker is not running, and never in CI. All other tests run on the
backend that "auto" finds.
"""

import asyncio
import functools
import inspect
import re
from collections import Counter
from contextlib import suppress

import docker
import pytest

from kernelpool.backends import create_backend

REASON = "needs Docker"

# Podman's tests take their image from Docker.
_ABOUT_AN_ENGINE = re.compile(r"docker|podman|containers", re.IGNORECASE)
_MISSED_IT = re.compile(r"Docker is not running|No such file or directory: 'docker(d|-\w+)?'")


def _source(function):
    with suppress(OSError, TypeError):
        return inspect.getsource(function)
    return ""


@functools.cache
def _speaks_of_an_engine(function):
    return bool(_ABOUT_AN_ENGINE.search(_source(function)))


@pytest.fixture(scope="session", autouse=True)
def _without_docker():
    # The line that tells of the fall-back comes once, and should not land in a test's output.
    asyncio.run(create_backend("auto").find())
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERNELPOOL_BACKEND", "oci")
        patch.setattr(docker.APIClient, "__init__", lambda *_, **__: pytest.skip(REASON))
        yield


def pytest_collection_modifyitems(items):
    for item in items:
        fixtures = [found[-1].func for found in item._fixtureinfo.name2fixturedefs.values()]
        own = [each for each in fixtures if each.__module__ != __name__]
        if _ABOUT_AN_ENGINE.search(item.name) or any(
            map(_speaks_of_an_engine, [item.function, *own])
        ):
            item.add_marker(pytest.mark.skip(reason=REASON))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed and call.excinfo and _MISSED_IT.search(str(call.excinfo.value)):
        report.outcome, report.longrepr = "skipped", (str(item.path), 0, REASON)
    return report


def pytest_terminal_summary(terminalreporter):
    skipped = terminalreporter.stats.get("skipped", ())
    left_out = Counter(
        each.nodeid.split("::")[0] for each in skipped if REASON in str(each.longrepr)
    )
    terminalreporter.section(f"Docker is not running: {left_out.total()} tests were left out")
    for file, count in sorted(left_out.items()):
        terminalreporter.line(f"{count:4} in {file}")
