"""A private dockerd that a test may stop, hang and restart. Needs root.

    with Daemon(gvisor=True) as daemon:
        daemon.load_default_image()
        daemon.use(monkeypatch)

It lives in namespaces of its own. So it reaches no network and no registry, it cannot touch the
machine's bridge (which `--bridge=none` alone would delete), and when the test's process ends,
however it ends, the daemon, its containers and its data go too.
"""

from __future__ import annotations

import fcntl
import hashlib
import io
import json
import os
import shutil
import signal
import socket
import subprocess
import tarfile
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import docker
import pytest

from kernelpool.backends.docker import connect
from kernelpool.backends.docker.endpoint import find_endpoint
from kernelpool.image import ensure_image
from support.needs import need_program, need_root

#: Under userns-remap, the host's uid for root inside a container.
REMAP_BASE = 2_000_000

# Found on import, before any test points the environment at a private daemon.
MACHINE = find_endpoint()

_SETTINGS = ("DOCKER_CONTEXT", "DOCKER_TLS", "DOCKER_TLS_VERIFY", "DOCKER_CERT_PATH")

_UNSHARE = ("unshare", "--net", "--mount", "--pid", "--fork", "--mount-proc")

# The first process of the namespaces. It reaps orphans, and exits when its input ends.
_HOLDER = """
set -e
mount -t tmpfs -o mode=755 tmpfs /run
mount -t tmpfs -o mode=711 tmpfs data
for volumes in data/volumes data/storage/volumes; do  # Docker's and Podman's, on a real disk
    mkdir -p volumes $volumes
    mount --bind volumes $volumes
done
for ids in subuid subgid; do [ ! -e $ids ] || mount --bind $ids /etc/$ids; done
echo ready
cat
true
"""

# Socket activation is how a daemon with no network gets a port on the machine's loopback.
_WITH_LISTENER = 'LISTEN_PID=$$ LISTEN_FDS=1 exec "$@" 3<&0 </dev/null'

_PODMAN_SETTINGS = {
    "CONF": """
        [engine]
        cgroup_manager = "cgroupfs"
        events_logger = "file"
        runtime = "runc"
        [network]
        network_config_dir = "{folder}/data/networks"
    """,
    "STORAGE_CONF": """
        [storage]
        driver = "overlay"
        graphroot = "{folder}/data/storage"
        runroot = "/run/containers"
    """,
    "REGISTRIES_CONF": "",
}


class Daemon:
    """`gvisor` adds the runtime "runsc". `tcp` and `tls` make `environ` name a port on loopback.

    `settings` are further keys of daemon.json.
    """

    def __init__(
        self,
        *,
        gvisor: bool = False,
        userns_remap: bool = False,
        tcp: bool = False,
        tls: bool = False,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        self._gvisor, self._remap, self._tcp, self._tls = gvisor, userns_remap, tcp or tls, tls
        self._settings = dict(settings or {})
        self._port = 0
        self._launcher: subprocess.Popen[bytes] | None = None
        self._cleanup = ExitStack()

    def __enter__(self) -> Daemon:
        need_root()
        with ExitStack() as stack:
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kpd-")))
            self.folder.chmod(0o711)  # a remapped root must pass through
            self.url = f"unix://{self.folder}/docker.sock"
            self.client = stack.enter_context(docker.APIClient(self.url, "1.41"))
            self._configure()
            stack.callback(self._remove_cgroups)
            self._holder = subprocess.Popen(
                [*_UNSHARE, "sh", "-c", _HOLDER],
                cwd=self.folder,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            stack.callback(self._end_namespaces)
            assert self._holder.stdout
            said = self._holder.stdout.readline()
            assert said == b"ready\n", f"cannot make namespaces: {said!r}"
            self.start()
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @property
    def environ(self) -> dict[str, str]:
        """The environment variables that point `docker`, and kernelpool, at this daemon."""
        found = {"DOCKER_HOST": f"tcp://127.0.0.1:{self._port}" if self._tcp else self.url}
        if self._tls:
            found |= {"DOCKER_TLS_VERIFY": "1", "DOCKER_CERT_PATH": str(self.folder / "client")}
        return found

    def use(self, monkeypatch: pytest.MonkeyPatch) -> None:
        for name in _SETTINGS:
            monkeypatch.delenv(name, raising=False)
        for name, value in self.environ.items():
            monkeypatch.setenv(name, value)

    def containers(self) -> list[str]:
        # After a crash, Docker 20.10 can go on listing, with no name, one that it has removed.
        return [found["Id"] for found in self.client.containers(all=True) if found["Names"]]

    def load_default_image(self) -> str:
        with connect(MACHINE) as machine:
            return self.load(ensure_image(machine))

    def load(self, image: str) -> str:
        """Give it one of the machine's images, by tag. The id may differ.

        A copy of the default image takes 20 s, so where both daemons keep layers as folders, this
        loads empty layers and links them to the machine's.
        """
        with connect(MACHINE) as machine:
            original = machine.inspect_image(image)
            layers = _layer_folders(original)
            if layers and "overlay" in self.client.info()["Driver"]:
                self._load(_empty_archive(image, original, len(layers)))
                if empty := _layer_folders(self.client.inspect_image(image)):
                    for folder, layer in zip(empty, layers, strict=True):
                        outside = Path(f"/proc/{self._pid}/root{folder}")
                        shutil.rmtree(outside)
                        outside.symlink_to(layer)
                    return image
            self._load(machine.get_image(image))
        return image

    def _load(self, archive: Any) -> None:
        for step in self.client.load_image(archive):
            assert "error" not in step, step

    def start(self) -> None:
        """Start the daemon, or start it again with the images that it had. Waits until it is up."""
        assert self._launcher is None, "it is running"
        (self.folder / "docker.pid").unlink(missing_ok=True)
        first = _child_of(self._holder.pid)
        enter = ["nsenter", "--target", str(first), "--net", "--mount", "--pid"]
        command = self._command()
        with ExitStack() as stack:
            log = stack.enter_context((self.folder / "log").open("ab"))
            stdin = subprocess.DEVNULL
            if self._tcp:
                listener = stack.enter_context(socket.create_server(("127.0.0.1", self._port)))
                self._port, stdin = listener.getsockname()[1], listener.fileno()
                command = ["sh", "-c", _WITH_LISTENER, "sh", *command]
            self._launcher = subprocess.Popen(
                enter + command, stdin=stdin, stdout=log, stderr=log, start_new_session=True
            )
        wait_until(self._answers, "the engine to answer")
        self.client = self._cleanup.enter_context(docker.APIClient(self.url, "auto"))
        self._pid = _child_of(self._launcher.pid)

    def stop(self, *, crash: bool = False) -> None:
        """Stop it as a service manager would, or with `crash` as `kill -9` would."""
        assert self._launcher, "it is not running"
        os.kill(self._pid, signal.SIGKILL if crash else signal.SIGTERM)
        self._launcher.send_signal(signal.SIGCONT)
        self._launcher.wait(60)
        self._launcher = None

    def restart(self) -> None:
        self.stop()
        self.start()

    def hang(self) -> None:
        assert self._launcher, "it is not running"
        os.kill(self._pid, signal.SIGSTOP)
        # nsenter stops when its child has, and wakes the child when it is woken itself.
        os.waitid(os.P_PID, self._launcher.pid, os.WSTOPPED)

    def resume(self) -> None:
        assert self._launcher, "it is not running"
        self._launcher.send_signal(signal.SIGCONT)

    def _command(self) -> list[str]:
        return ["dockerd", "--config-file", str(self.folder / "daemon.json")]

    def _answers(self) -> bool:
        assert self._launcher
        assert self._launcher.poll() is None, (self.folder / "log").read_text()[-3000:]
        with suppress(OSError):
            return bool(self.client.version(api_version=False))
        return False

    def _configure(self) -> None:
        (self.folder / "data").mkdir()
        settings: dict[str, Any] = {
            "data-root": str(self.folder / "data"),
            "exec-root": "/run/docker",
            "pidfile": str(self.folder / "docker.pid"),
            "hosts": [self.url, "fd://"] if self._tcp else [self.url],
            "exec-opts": ["native.cgroupdriver=cgroupfs"],
            "cgroup-parent": f"/{self.folder.name}",
            "bridge": "none",
            "iptables": False,
            "ip-forward": False,
            "ip-masq": False,
        }
        if self._gvisor:
            runsc = need_program("runsc")
            settings["runtimes"] = {"runsc": {"path": runsc, "runtimeArgs": ["--network=none"]}}
        if self._remap:
            settings["userns-remap"] = "daemon:daemon"
            for name in ("subuid", "subgid"):
                (self.folder / name).write_text(f"daemon:{REMAP_BASE}:65536\n")
        if self._tls:
            make_certificates(self.folder)
            settings |= {
                "tlsverify": True,
                "tlscacert": str(self.folder / "client/cert.pem"),
                "tlscert": str(self.folder / "server/cert.pem"),
                "tlskey": str(self.folder / "server/key.pem"),
            }
        (self.folder / "daemon.json").write_text(json.dumps(settings | self._settings))

    def _end_namespaces(self) -> None:
        # Not by closing its input: a forked child of the tests may hold that open.
        with suppress(OSError, ValueError):
            os.kill(_child_of(self._holder.pid), signal.SIGKILL)
        if self._launcher:
            self._launcher.send_signal(signal.SIGCONT)
            self._launcher.wait(60)
            self._launcher = None
        self._holder.communicate(timeout=60)

    def _remove_cgroups(self, name: str = "") -> None:
        root, name = Path("/sys/fs/cgroup"), name or self.folder.name
        for parent in (*root.glob(name), *root.glob(f"*/{name}")):
            for group, _, _ in os.walk(parent, topdown=False):
                os.rmdir(group)


class Podman(Daemon):
    """Podman's Docker-compatible service, kept apart from the machine in the same way."""

    def _command(self) -> list[str]:
        # Whatever its settings say, it keeps locks and caches in these.
        script = """
            set -e
            for path in /dev/shm /var/lib/containers /var/tmp; do
                mkdir -p $path "$0/data/$path"
                mount --bind "$0/data/$path" $path
            done
            cd "$0"
            exec "$@"
        """
        settings = [f"CONTAINERS_{name}={self.folder}/{name}" for name in _PODMAN_SETTINGS]
        service = ["podman", "system", "service", "--time=0", self.url]
        return ["sh", "-c", script, str(self.folder), "env", *settings, *service]

    def _configure(self) -> None:
        need_program("podman")
        (self.folder / "data").mkdir()
        for name, text in _PODMAN_SETTINGS.items():
            (self.folder / name).write_text(text.format(folder=self.folder))
        # Every Podman uses one parent cgroup, which the last to leave removes.
        self._cgroups = os.open("/sys/fs/cgroup", os.O_RDONLY)
        fcntl.flock(self._cgroups, fcntl.LOCK_SH)

    def _remove_cgroups(self, name: str = "libpod_parent") -> None:
        with suppress(OSError):
            fcntl.flock(self._cgroups, fcntl.LOCK_EX | fcntl.LOCK_NB)
            super()._remove_cgroups(name)
        os.close(self._cgroups)


def _layer_folders(image: Mapping[str, Any]) -> list[str]:
    found = (image.get("GraphDriver") or {}).get("Data") or {}
    return f"{found.get('UpperDir', '')}:{found.get('LowerDir', '')}".replace(":", " ").split()


def _empty_archive(tag: str, original: Mapping[str, Any], count: int) -> bytes:
    """What `docker save` would give, but with nothing in the layers."""
    layers = {f"{n}.tar": tar_of({f"{original['Id'][-12:]}-{n}": b""}) for n in range(count)}
    digests = [f"sha256:{hashlib.sha256(layer).hexdigest()}" for layer in layers.values()]
    config = {
        "architecture": original["Architecture"],
        "os": "linux",
        "config": original["Config"],
        "rootfs": {"type": "layers", "diff_ids": digests},
    }
    manifest = [{"Config": "config.json", "RepoTags": [tag], "Layers": list(layers)}]
    texts = {"config.json": config, "manifest.json": manifest}
    return tar_of(layers | {name: json.dumps(text).encode() for name, text in texts.items()})


def tar_of(files: Mapping[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, data in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return buffer.getvalue()


def make_certificates(folder: Path) -> None:
    """`server/` and `client/`, with self-signed certificates; the client's ca.pem is the server."""
    for side in ("server", "client"):
        (folder / side).mkdir()
        command = (
            f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 "
            f"-subj /CN={side} -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
        )
        subprocess.run(command.split(), cwd=folder / side, check=True, capture_output=True)
    shutil.copy(folder / "server/cert.pem", folder / "client/ca.pem")


def wait_until(condition: Callable[[], object], what: str, seconds: float = 60) -> None:
    """For changes in another process that send no event."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.03)


def _child_of(pid: int) -> int:
    listing = subprocess.run(["ps", "-o", "pid=", "--ppid", str(pid)], capture_output=True)
    return int(listing.stdout)
