"""Each supported CPython can be saved. Debian's own is linked at a fixed address."""

import subprocess
import sys
import tarfile

import pytest

from kernelpool.backends.docker import connect
from kernelpool.image import engine, hostbase
from support.cells import evaluate
from support.copies import CHURN, DRAWS, THREADS_AND_FORKS
from support.needs import need_program

pytestmark = pytest.mark.slow


@pytest.fixture(params=["python3.10", "python3.11", "python3.12", "python3.13", "/usr/bin/python3"])
def image(request, tmp_path, monkeypatch):
    python, archive, packages = (
        need_program(request.param),
        tmp_path / "base.tar",
        tmp_path / "site",
    )
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    if request.param.startswith("python"):  # pyenv's shims run only the version that is selected
        monkeypatch.setenv("PYENV_VERSION", request.param.removeprefix("python"))
    install = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet"]
    subprocess.run([*install, "--target", packages, "ipykernel", "numpy"], check=True)
    subprocess.run(["chmod", "-R", "a+rX", packages], check=True)
    hostbase.write(archive, python)
    ask = "import site; print(site.getsitepackages(['/usr/local'])[0])"
    site = subprocess.check_output([python, "-c", ask], text=True).strip()
    with tarfile.open(archive, "a") as tar:
        tar.add(packages, site.lstrip("/"))
    with connect() as client:
        image = engine.import_filesystem(client, archive)
        yield image
        client.remove_image(image, force=True)


def test_copies_work_and_differ(image, make_pool):
    pool = make_pool(image=image, backend="docker", preload=["numpy.random"], snapshot=True, warm=0)
    draws = f"{DRAWS}\nimport numpy; list(map(str, [*draws, numpy.random.random()]))"
    with pool.lease() as first, pool.lease() as second:
        assert not {*evaluate(first, draws)} & {*evaluate(second, draws)}
        evaluate(first, CHURN + THREADS_AND_FORKS)
    assert pool.stats().snapshot == "on"
