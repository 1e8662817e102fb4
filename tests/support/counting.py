"""Clients that count upward in their sessions, and the checks of all that they were told.

A client that gets no reply in `patience` seconds goes on to its next call, and still takes the
reply when it comes. So a key is asked for at other replicas while one of them is paused.
"""

import ast
import asyncio
import contextlib
import itertools
import random
import time
from collections import Counter
from typing import NamedTuple

import httpx

# The sandboxes share this machine's clock, which puts the cells of a key in their true order.
CELL = """import glob, time
ran = globals().get('ran', []) + [{number}]
time.monotonic(), ran, {{name: open(name).read() for name in glob.glob('*')}}"""


class Cell(NamedTuple):
    ran_at: float
    ran: list  # the numbers of the cells that its state holds: the counter is its length
    files: dict
    sent_at: float
    answered_at: float
    sandbox: str
    result: dict


class Failure(NamedTuple):
    at: float
    status: int
    message: str


class Client:
    def __init__(self, http, key):
        self.key, self.cells, self.failures = key, [], []
        self.is_wanted, self.wanted_since = asyncio.Event(), 0  # a count, with no pause first
        self.written = {}  # when each file was acknowledged
        self._http, self._numbers, self._random = http, itertools.count(1), random.Random(key)

    async def _call(self, method, path, **options):
        try:
            reply = await self._http.request(method, f"/v1/sessions/{self.key}/{path}", **options)
        except httpx.TransportError as error:
            return self.failures.append(Failure(time.monotonic(), 0, repr(error)))
        if reply.is_success:
            return reply
        assert reply.status_code in (429, 502, 503, 504), reply.text
        return self.failures.append(Failure(time.monotonic(), reply.status_code, reply.text))

    async def count(self):
        sent_at, code = time.monotonic(), CELL.format(number=next(self._numbers))
        if not (reply := await self._call("POST", "run", json={"code": code})):
            return
        if (result := reply.json())["ok"]:
            seen, sandbox = ast.literal_eval(result["value"]), reply.headers["kernelpool-sandbox"]
            self.cells.append(Cell(*seen, sent_at, time.monotonic(), sandbox, result))
            if self.cells[-1].ran_at > self.wanted_since:
                self.is_wanted.clear()
        else:
            assert result["status"] != "error" and result["notice"], result
            self.failures.append(Failure(time.monotonic(), 200, result["notice"]))

    async def write(self):
        name = f"file-{next(self._numbers)}"
        if await self._call("PUT", f"files/{name}", content=f"{self.key} {name}"):
            self.written[name] = time.monotonic()

    async def talk(self, pause, patience, done):
        calls = []
        while not done.is_set():
            step = self._random.choice([self.count] * 3 + [self.write])
            calls.append(asyncio.create_task(self.count() if self.is_wanted.is_set() else step()))
            await asyncio.wait(calls[-1:], timeout=patience)
            await asyncio.sleep(0.1)
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self.is_wanted.wait(), self._random.uniform(0, 2 * pause))
        await asyncio.gather(*calls)

    def first_cell_after(self, moment):
        """The first to be answered, of those that ran after this moment."""
        return next((cell for cell in self.cells if cell.ran_at > moment), None)

    def check(self):
        """The counts of what happened. A broken promise raises AssertionError."""
        counts = Counter(cells=len(self.cells), files=len(self.written), failed=len(self.failures))
        cells = sorted(self.cells)
        owners = [sandbox for sandbox, _ in itertools.groupby(cell.sandbox for cell in cells)]
        assert len(owners) == len(set(owners)), f"{self.key} had two owners at once: {owners}"
        counts["moves"] = len(owners) - 1
        for cell in cells:
            assert len(cell.ran) == len(set(cell.ran)), f"{self.key}: a cell ran twice: {cell.ran}"
            for name in (name for name, at in self.written.items() if at < cell.sent_at):
                assert cell.files.get(name) == f"{self.key} {name}", f"{self.key} lost {name}"
        for earlier, cell in itertools.pairwise(cells):
            if cell.ran[: len(earlier.ran)] != earlier.ran:
                counts["went back"] += 1
                is_told = cell.result["notice"] and cell.result["state"] != "kept"
                assert is_told, f"{self.key} went back with no notice: {earlier}, then {cell}"
        return counts


class Crowd:
    """`async with Crowd(…).talking() as crowd:`. Each client pauses for `pause` s on average."""

    def __init__(self, url, token, clients, pause, patience=4.0):
        self.http = httpx.AsyncClient(
            base_url=url,
            headers={"Authorization": f"Bearer {token}"},
            timeout=300,
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=False,
        )
        self.clients = [Client(self.http, f"chat-{number}") for number in range(clients)]
        self._pace = pause, patience

    @contextlib.asynccontextmanager
    async def talking(self):
        done = asyncio.Event()
        async with self.http:
            for client in self.clients:
                await client.count()
            self._talks = [asyncio.create_task(c.talk(*self._pace, done)) for c in self.clients]
            try:
                yield self
                done.set()
                await asyncio.gather(*self._talks)
            finally:
                for talk in self._talks:
                    talk.cancel()
            for client in self.clients:  # which sees every file
                ended = time.monotonic()
                await client.count()
                assert client.first_cell_after(ended), client.failures[-1]

    async def until_all_count_after(self, moment, seconds=240):
        """The seconds from that moment to the last client's next result."""
        for client in self.clients:
            client.wanted_since = moment
            client.is_wanted.set()
        while not all(cells := [client.first_cell_after(moment) for client in self.clients]):
            assert time.monotonic() < moment + seconds, self.failures(moment)[-5:]
            for talk in filter(asyncio.Task.done, self._talks):
                talk.result()
            await asyncio.sleep(0.1)
        return max(cell.answered_at for cell in cells) - moment

    def failures(self, since):
        return sorted(f for client in self.clients for f in client.failures if f.at > since)

    def notices(self, since):
        cells = (cell for client in self.clients for cell in client.cells if cell.ran_at > since)
        return [cell.result["notice"] for cell in cells if cell.result["notice"]]

    def check(self):
        return sum((client.check() for client in self.clients), Counter())
