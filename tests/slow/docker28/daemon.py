"""daemon.py ENGINE LAYER COMMAND...: runs the command against the Docker unpacked in ENGINE."""

import json
import os
import subprocess
import sys
from pathlib import Path

from support.daemons import Daemon
from support.needs import need_program

MIRROR = "127.0.0.1:5000"  # on the daemon's own loopback

_START = """
set -e
ip link set lo up
docker-registry serve "$0/registry.json" 2>"$0/registry.log" >&2 &
"$PYTHON" "$PUBLISH" "$MIRROR" "$LAYER"
mount --bind "$ENGINE/usr" /usr
exec "$@"
"""


class Docker28(Daemon):
    def __init__(self, engine, layer):
        features = {"containerd-snapshotter": True}
        super().__init__(settings={"features": features, "registry-mirrors": [f"http://{MIRROR}"]})
        self._environment = {
            "ENGINE": engine,
            "LAYER": layer,
            "MIRROR": MIRROR,
            "PUBLISH": Path(__file__).with_name("publish.py"),
            "PYTHON": sys.executable,
            "PATH": "/usr/sbin:/usr/bin",
        }

    def _configure(self):
        super()._configure()
        need_program("docker-registry")
        storage = {"filesystem": {"rootdirectory": str(self.folder / "data/registry")}}
        settings = {"version": "0.1", "storage": storage, "http": {"addr": MIRROR}}
        (self.folder / "registry.json").write_text(json.dumps(settings))

    def _command(self):
        start = ["unshare", "--mount", "sh", "-c", _START, str(self.folder)]
        environment = [f"{name}={value}" for name, value in self._environment.items()]
        return ["env", "-i", *environment, *start, *super()._command()]


if __name__ == "__main__":
    engine, layer, *command = sys.argv[1:]
    with Docker28(engine, layer) as daemon:
        for part in daemon.client.version()["Components"]:
            print(part["Name"], part["Version"], flush=True)
        # No snapshot and no credential of the user's own.
        own = {"XDG_CACHE_HOME": "cache", "DOCKER_CONFIG": "config"}
        folders = {name: str(daemon.folder / folder) for name, folder in own.items()}
        sys.exit(subprocess.call(command, env=os.environ | daemon.environ | folders))
