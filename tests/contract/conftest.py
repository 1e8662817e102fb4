"""Runs each test in this folder against each target.

    pytest tests/contract                               # the default targets
    CONTRACT_TARGETS=docker,http pytest tests/contract  # these; or "all"

The tests use only `lease`, `get`, `sessions`, `run` and the Session, and know no engine.

To add a target, add one module to targets/. Its name is the file's, and it defines:

    open_pool(options)        a context manager that gives a blocking pool
    open_async_pool(options)  an async context manager that gives an asyncio pool

`options` are keyword arguments of Pool. The async pool is opened while the blocking one is open,
and may lead to the same sandboxes. A module may also define:

    prepare()       a context manager around all of the target's tests, for a daemon or a cluster
    DEFAULT = False to run only when it is named
    FAILS           {a test's name: why it cannot hold there}; such a test must then fail

Any module may be imported to read DEFAULT, so none may start anything as it is imported.
"""

import contextlib
import importlib
import os
import pkgutil

import pytest

from . import targets


def _chosen():
    known = [module.name for module in pkgutil.iter_modules(targets.__path__)]
    wanted = os.environ.get("CONTRACT_TARGETS", "").replace(",", " ").split()
    names = known if wanted in ([], ["all"]) else wanted
    if unknown := set(names) - set(known):
        raise pytest.UsageError(f"CONTRACT_TARGETS: {min(unknown)!r} is not one of {known}")
    found = {name: importlib.import_module(f"{targets.__name__}.{name}") for name in names}
    return {name: each for name, each in found.items() if wanted or getattr(each, "DEFAULT", True)}


_TARGETS = _chosen()


@pytest.fixture(scope="package", params=list(_TARGETS))
def target(request):
    module = _TARGETS[request.param]
    with getattr(module, "prepare", contextlib.nullcontext)():
        yield module


@pytest.fixture(autouse=True)
def _known_failure(request, target):
    if reason := getattr(target, "FAILS", {}).get(request.node.originalname):
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))


@pytest.fixture(scope="package")
def contract_options(pool_options):
    return pool_options | {"env": {"GREETING": "hello"}, "setup": "PREPARED = 'yes'"}


@pytest.fixture(scope="package")
def pool(target, contract_options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CONTRACT_HOST_SECRET", "only-on-the-host")
        with target.open_pool(dict(contract_options)) as pool:
            yield pool


@pytest.fixture(scope="package")
def shared_session(pool):
    with pool.lease() as session:
        yield session


@pytest.fixture
async def async_pool(target, pool, contract_options):
    async with target.open_async_pool(dict(contract_options)) as opened:
        yield opened
