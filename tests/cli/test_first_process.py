"""The command as the first process of a container."""

import os
import signal
import subprocess
import sys
from pathlib import Path

from support.needs import need_root


def test_sigterm_ends_a_service_that_is_still_starting(tmp_path):
    need_root()
    os.mkfifo(config := tmp_path / "kernelpool.toml")
    serve = [sys.executable, "-m", "kernelpool", "serve", "--port=0", "--config", config]
    with subprocess.Popen(["unshare", "--pid", "--kill-child", *serve]) as parent:
        try:
            with open(config, "w"):  # it now waits for its settings
                child = Path(f"/proc/{parent.pid}/task/{parent.pid}/children").read_text()
                os.kill(int(child), signal.SIGTERM)
                assert parent.wait(60) == 128 + signal.SIGTERM
        finally:
            parent.kill()
