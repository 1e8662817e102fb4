"""The real service on loopback, with a real pool, on a thread of the test's process."""

import asyncio
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx

from kernelpool.pool import LocalPool
from kernelpool.server.runner import drain, listen, serving
from kernelpool.server.service import Service
from kernelpool.sync.portal import Portal

from .waiting import eventually

TOKEN = "first-token-of-the-tests"
OTHER_TOKEN = "second-token-of-the-tests"


class Server:
    """`with Server(**pool_options) as server:`; `server.http` is a client that has TOKEN.

    With `replica=True` it advertises its own address.
    """

    def __init__(
        self, tokens=(TOKEN, OTHER_TOKEN), server_names=(), port=0, tenants=None, **pool_options
    ):
        own = {name: pool_options.pop(name, None) for name in ("public_url", "session_header")}
        self._listener = listen("127.0.0.1", port)
        self.port = self._listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        own["advertise_url"] = self.url if pool_options.pop("replica", False) else None
        try:
            self.service = Service(LocalPool(**pool_options), tokens, server_names, tenants, **own)
        except BaseException:
            self._listener.close()
            raise
        self.token = self.service.made_token or next(iter(tokens), None)
        self.http = self.client(self.token)
        self._portal = Portal()

    def client(self, token=None):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        return httpx.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)

    def call(self, work):
        """Run a coroutine function on the server's loop, as in `call(service.pool.stats)`."""
        return self._portal.call(work)

    def drain(self):
        """What SIGTERM does before the pool closes."""
        self.call(lambda: drain(self.service))

    def stats(self):
        return self.call(self.service.pool.stats)

    def __enter__(self):
        try:
            self.call(self._start)
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *exc_info):
        self.close()

    def close(self):
        self.http.close()
        self._portal.stop(self._stop)

    async def _start(self):
        # One task enters and leaves, as the frontends' task groups demand.
        async def serve():
            async with serving(self.service, self._listener):
                ready.set_result(None)
                await self._stopping.wait()

        ready, self._stopping = asyncio.Future(), asyncio.Event()
        self._task = asyncio.create_task(serve())
        done, _ = await asyncio.wait([ready, self._task], return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()

    async def _stop(self):
        self._stopping.set()
        await asyncio.wait([self._task])


def until_met(*replicas):
    """A replica learns of a new one from its next listing of the store."""
    peers = [replica.service.replicas._peers for replica in replicas]
    eventually(lambda: all(len(each.all()) >= len(replicas) - 1 for each in peers))


class Command:
    """`kernelpool serve` in a process of its own, on a free port. Its log goes to a file."""

    def __init__(self, folder, *arguments, env=None, port=0):
        self._log = tempfile.NamedTemporaryFile("r", dir=folder)  # noqa: SIM115
        given = {name: text for name, text in os.environ.items() if "KERNELPOOL" not in name}
        given["KERNELPOOL_BASE"] = os.environ.get("KERNELPOOL_BASE", "host")
        cheap = {"KERNELPOOL_PRELOAD": "none", "KERNELPOOL_WARM": "0"}
        with open(self._log.name, "a") as log:
            self.process = subprocess.Popen(
                [
                    Path(sys.executable).with_name("kernelpool"),
                    "serve",
                    f"--port={port}",
                    *arguments,
                ],
                env=given | cheap | (env or {}),
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        self.said = ""

    def __enter__(self):
        while "Dashboard" not in self.said:
            line = self.process.stdout.readline()
            assert line, self.log()
            self.said += line
        self.url = re.search(r"Serving on (\S+)", self.said)[1]
        return self

    def __exit__(self, *exc_info):
        self.process.kill()
        self.process.communicate()
        self._log.close()

    def log(self):
        return Path(self._log.name).read_text()


def mcp_connection(http):
    """Connects to /mcp with a client from `Server.client`, and gives a function that calls a tool
    and returns the HTTP reply. Its `headers` name the connection."""

    def post(**message):
        return http.post("/mcp", json={"jsonrpc": "2.0", **message}, headers=call.headers)

    def call(tool, **arguments):
        return post(id=2, method="tools/call", params={"name": tool, "arguments": arguments})

    call.headers = {"Accept": "application/json, text/event-stream"}
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}}
    hello["clientInfo"] = {"name": "test", "version": "1"}
    reply = post(id=1, method="initialize", params=hello).raise_for_status()
    call.headers["Mcp-Session-Id"] = reply.headers["mcp-session-id"]
    post(method="notifications/initialized")
    return call
