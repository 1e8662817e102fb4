import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def programs():
    return Path(sys.executable).parent


@pytest.fixture(scope="session")
def command(programs):
    def run(*arguments, program="kernelpool", **options):
        line = [programs / program, *map(str, arguments)]
        return subprocess.run(line, capture_output=True, text=True, timeout=240, **options)

    return run


@pytest.fixture(scope="session")
def jupyter_home(tmp_path_factory, command):
    """The variables of a Jupyter in which the real command has installed the kernel."""
    home = tmp_path_factory.mktemp("jupyter")
    names = ("JUPYTER_DATA_DIR", "JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    variables = {name: str(home / name.lower()) for name in names}
    (home / "data/chosen").mkdir(parents=True)
    settings = ("--memory", "256m", "--env", "GREETING=hello", "--mounts", "./data:/data")
    done = command("kernelspec", "install", *settings, env=os.environ | variables, cwd=home)
    assert done.returncode == 0, done.stderr
    return variables


@pytest.fixture(scope="module")
def installed(jupyter_home):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in jupyter_home.items():
            patch.setenv(name, value)
        yield Path(jupyter_home["JUPYTER_DATA_DIR"], "kernels", "kernelpool")
