"""Three replicas behind deploy/nginx.conf, which are killed, paused, cut off and restarted in turn.

    PYTHONPATH=tests unshare --net python -m support.failover [CLIENTS] [ROUNDS] [BACKEND]

The clients, nginx and MinIO are in this network namespace, and each replica is in one of its own.
"""

import asyncio
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import httpx

from . import s3
from .counting import Crowd
from .needs import need_program
from .waiting import eventually_async

TOKEN = "token-of-the-failover-test"
BALANCER, STORE = "10.0.0.1", "10.0.0.2"
NGINX = """
daemon off; master_process off; pid nginx.pid; error_log nginx.log;
events {{ worker_connections 8192; }}
http {{
    access_log off;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .;
    uwsgi_temp_path .; scgi_temp_path .;
    include {};
}}
"""


def ip(*commands, inside=()):
    batch = "\n".join(commands).encode()
    subprocess.run([*inside, need_program("ip"), "-batch", "-"], input=batch, check=True)


@contextlib.contextmanager
def running(*command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


class Replica:
    def __init__(self, number, stack, folder, options, environment):
        self.address, self.log = f"10.0.0.1{number}", folder / f"replica-{number}.log"
        self._options, self._environment, self.process = options, environment, None
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holder = stack.enter_context(running("unshare", "--net", "sh", "-c", "echo; cat", **pipes))
        holder.stdout.readline()
        self._inside = "nsenter", f"--net=/proc/{holder.pid}/ns/net"
        ip(
            f"link add to{number} type veth peer name eth0 netns {holder.pid}",
            f"link set to{number} master hub up",
        )
        self._ip("link set lo up", "link set eth0 up", f"address add {self.address}/24 dev eth0")
        stack.callback(self._end)

    def _ip(self, *commands):
        ip(*commands, inside=self._inside)

    def _end(self):
        if self.process:
            for number in (signal.SIGCONT, signal.SIGTERM):
                self.process.send_signal(number)
            self.process.wait()

    async def start(self):
        url = f"http://{self.address}:8000"
        command = [*self._inside, sys.executable, "-m", "kernelpool", "serve", *self._options]
        with open(self.log, "a") as log:
            self.process = subprocess.Popen(
                [*command, f"--host={self.address}", f"--advertise-url={url}"],
                env=self._environment,
                stdout=log,
                stderr=log,
            )

        def is_ready():
            assert self.process.poll() is None, self.log.read_text()[-3000:]
            with contextlib.suppress(httpx.TransportError):
                return httpx.get(f"{url}/readyz", trust_env=False, verify=False).is_success

        await eventually_async(is_ready, 240)

    async def leased(self, http):
        return (await http.get(f"http://{self.address}:8000/v1/pool")).json()["stats"]["leased"]

    # Each fault lasts for its `async with`.

    @contextlib.asynccontextmanager
    async def killed(self):
        self.process.kill()
        self.process.wait()
        yield
        await self.start()

    @contextlib.asynccontextmanager
    async def paused(self):
        self.process.send_signal(signal.SIGSTOP)
        yield
        self.process.send_signal(signal.SIGCONT)

    @contextlib.asynccontextmanager
    async def partitioned(self):
        """Its packets for the store go to a card that is not there, so nothing refuses them."""
        self._ip(f"neighbour replace {STORE} lladdr 02:00:00:00:00:99 dev eth0 nud permanent")
        yield
        self._ip(f"neighbour delete {STORE} dev eth0")

    @contextlib.asynccontextmanager
    async def restarted(self):
        self.process.terminate()
        assert await asyncio.to_thread(self.process.wait) == 0
        yield
        await self.start()


async def _disturb(crowd, replicas, rounds):
    report = defaultdict(list)
    for fault in ["killed", "paused", "partitioned", "restarted"] * rounds:
        # The one with the most to lose. Its keys go to the other two, so each has its turns.
        sessions = {replica: await replica.leased(crowd.http) for replica in replicas}
        victim = max(replicas, key=sessions.get)
        began = time.monotonic()
        async with getattr(victim, fault)():
            await _until_moved(crowd, sessions[victim], began)
        await crowd.until_all_count_after(time.monotonic())
        await asyncio.sleep(len(crowd.clients) / 8)  # for the usual mix of cells and files
        waits = sorted(filter(None, (_wait_of(client, began) for client in crowd.clients)))
        report[fault].append(
            {
                "sessions": sessions[victim],
                "moved": len(waits),
                "first_seconds": round(waits[0], 1),
                "last_seconds": round(waits[-1], 1),
                "failed": len(crowd.failures(began)),
                "notices": len(crowd.notices(began)),
            }
        )
        print(fault, victim.address, report[fault][-1], file=sys.stderr)
        if fault == "restarted":
            assert not (bad := crowd.failures(began) + crowd.notices(began)), bad[:5]
    return report


def _wait_of(client, moment):
    """The seconds from that moment to its first result from another sandbox."""
    before = {cell.sandbox for cell in client.cells if cell.ran_at < moment}
    return next((c.answered_at - moment for c in client.cells if c.sandbox not in before), None)


async def _until_moved(crowd, sessions, moment):
    while sum(bool(_wait_of(client, moment)) for client in crowd.clients) < sessions:
        assert time.monotonic() < moment + 240, crowd.failures(moment)[-5:]
        await crowd.until_all_count_after(time.monotonic())


async def run(clients=64, rounds=3, backend="oci"):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "Run it under unshare --net."
    ip("link set lo up", "link add hub type bridge", "link set hub address 02:00:00:00:00:01 up")
    ip(*(f"address add {address}/24 dev hub" for address in (BALANCER, STORE)))
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kpf-")))
        (folder / "minio").mkdir()
        minio = stack.enter_context(s3.Minio(folder / "minio", STORE))
        shipped = Path(__file__).parents[2] / "deploy/nginx.conf"
        (folder / "nginx.conf").write_text(NGINX.format(shipped))
        nginx = need_program("nginx"), "-p", folder, "-c", "nginx.conf", "-e", "nginx.log"
        stack.enter_context(running(*nginx))
        options = f"--token={TOKEN} --store={s3.new_store()} --checkpoints --backend={backend}"
        options += f" --preload=none --warm=1 --max-sessions={clients}"
        environment = {k: v for k, v in os.environ.items() if not k.upper().endswith("_PROXY")}
        environment |= s3.environ(minio.address) | {"KERNELPOOL_BASE": "host"}
        replicas = [Replica(n, stack, folder, options.split(), environment) for n in (1, 2, 3)]
        crowd = Crowd(f"http://{BALANCER}:8000", TOKEN, clients, pause=clients / 8)
        try:
            await asyncio.gather(*(replica.start() for replica in replicas))
            async with crowd.talking():
                report = await _disturb(crowd, replicas, rounds)
            report["counts"] = crowd.check()
        finally:
            lines = [line for each in replicas for line in each.log.read_text().splitlines()]
            notable = (line for line in lines if line[0] == "{" and '"info"' not in line)
            print(*sorted(notable), sep="\n", file=sys.stderr)
        bugs = [line for line in lines if '"traceback"' in line and "StoreError" not in line]
        assert not bugs, bugs[:3]
    return report


if __name__ == "__main__":
    given = (int(each) if each.isdigit() else each for each in sys.argv[1:])
    print(json.dumps(asyncio.run(run(*given)), indent=1))
