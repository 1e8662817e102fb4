"""Drives a real service against a model of what each key must hold, and injects faults.

    PYTHONPATH=tests python -m support.crashes [KILLS] [SEED] [folder|bucket]

The seed fixes each client's calls and the faults. Where they meet is up to the scheduler.
"""

import ast
import contextlib
import itertools
import math
import multiprocessing
import os
import random
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
from obstore.exceptions import BaseError

from kernelpool.backends.docker.endpoint import find_endpoint
from kernelpool.store.head import home_of
from kernelpool.store.manifest import Damaged, Manifest, unpack

from . import s3
from .disks import Disk
from .proxy import Proxy
from .stores import BucketObjects, FolderFiles
from .waiting import eventually

TOKEN = "token-of-the-crash-test"
CELL = """import os
seen = globals().get('n'), {{name: open(name).read(12) for name in os.listdir()}}
n, ballast = {number}, os.urandom({ballast})
seen"""


def serve(arguments, environment, log):
    from kernelpool.cli import main
    from kernelpool.store.bucket import members

    members.EXPIRY_SECONDS = 4  # each restart waits that long for its predecessor's keys
    os.environ.update(environment)
    for fd in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), fd)
    sys.argv = ["kernelpool", "serve", *arguments]
    main()


class Conversation:
    """One key's client, and what the key may hold. None stands for a variable or file not there."""

    def __init__(self, world, key, seed):
        self.world, self.key, self.random = world, key, random.Random(f"{seed} {key}")
        self.numbers = itertools.count(1)
        self.files = defaultdict(lambda: {None})
        self.allowed = [None]  # values of `n`, from the last that must have been saved
        self.unless_lost = {None}  # those that it may have with no word of a loss
        self.acknowledged = []  # cells that become durable if no fault comes in time

    def call(self, method, path, **options):
        """The reply, or None if the call may or may not have taken effect."""
        try:
            reply = self.world.http.request(method, f"/v1/sessions/{self.key}{path}", **options)
        except httpx.TransportError:
            return None
        assert reply.status_code in (200, 204, 404, 429, 502, 503), reply.text
        self.world.counts["calls" if reply.status_code < 429 else "refused"] += 1
        return reply if reply.status_code < 429 else None

    def talk(self):
        steps = [self.cell] * 8 + [self.write] * 5 + [self.remove, self.wipe, self.wait_for_store]
        while not self.world.done:
            self.world.up.wait()
            self.random.choice(steps)()
            time.sleep(self.random.choice([0, 0, 0.02, 0.1, 0.5]))

    def write(self):
        name, tag = self.random.choice("abc"), f"{next(self.numbers):012}"
        body = tag.encode() + self.random.randbytes(self.random.choice([0, 100_000])).hex().encode()
        if self.call("PUT", f"/files/{name}", content=body):
            self.files[name] = {tag}
        else:
            self.files[name].add(tag)

    def remove(self):
        name = self.random.choice("abc")
        reply = self.call("DELETE", f"/files/{name}")
        if reply and reply.status_code == 204:
            self.files[name] = {None}
        elif reply:
            assert None in self.files[name], f"{self.key}: the file {name} was lost"
        else:
            self.files[name].add(None)

    def wipe(self):
        if self.call(*self.random.choice([("POST", "/reset"), ("DELETE", "")])):
            self.files.clear()
            self.allowed, self.unless_lost = [None], {None}
        else:
            for values in self.files.values():
                values.add(None)
            self.allowed.append(None)
            self.unless_lost.add(None)
        self.acknowledged.clear()

    def cell(self):
        number = next(self.numbers)
        code = CELL.format(number=number, ballast=self.random.choice([0, 300_000]))
        reply = self.call("POST", "/run", json={"code": code})
        result = reply and reply.json()
        if result and result["state"] != "kept":
            self.unless_lost |= set(self.allowed) if result["notice"] else set()
            self.world.counts[result["state"]] += 1
        if result and result["ok"]:
            self.check(*ast.literal_eval(result["value"]), result)
            self.unless_lost = set()
            self.acknowledged.append((number, time.monotonic(), self.world.calm_since))
        self.allowed.append(number)
        self.unless_lost.add(number)
        return number if result and result["ok"] else None

    def check(self, number, files, result):
        for value, moment, calm_since in list(self.acknowledged):
            if calm_since and self.world.was_calm(calm_since, moment):
                self.saved(value)
        story = f"{self.key}: {result['state']}, {result['notice']}"
        assert number in self.allowed, (
            f"an acknowledged loss: {number}, not {self.allowed}; {story}"
        )
        assert number in self.unless_lost, (
            f"a false kept: {number}, not {self.unless_lost}; {story}"
        )
        for name in {*files, *self.files}:
            assert files.get(name) in self.files[name], f"the file {name} was lost; {story}"
        if number is not None and number not in [value for value, *_ in self.acknowledged[-1:]]:
            self.acknowledged.clear()  # they were lost in time, and reported
        self.world.counts["checks"] += 1

    def saved(self, number):
        if number in self.allowed:
            del self.allowed[: self.allowed.index(number)]
        self.acknowledged = [each for each in self.acknowledged if each[0] > number]

    def wait_for_store(self):
        calm_since, number = self.world.calm_since, self.cell()
        while number and calm_since and self.world.calm_since == calm_since and not self.world.done:
            if self.world.holds(self.key, number):
                self.world.counts["seen in the store"] += 1
                return self.saved(number)
            time.sleep(0.05)
        return None


class World:
    """A cell's state must survive after `grace` seconds. A `minio` keeps its data on the disk."""

    def __init__(self, folder, disk, minio, grace):
        self.disk, self.grace, self.log = disk, grace, folder / "log"
        engine = Proxy(find_endpoint().url.removeprefix("unix://"), str(folder / "engine.sock"))
        self.proxies = {"engine": engine} | ({"S3": Proxy(minio.address)} if minio else {})
        self.store = BucketObjects(minio, s3.new_store()) if minio else FolderFiles(disk.path)
        self.counts, self.done, self.up = Counter(), False, threading.Event()
        self.calm_since, self._calm_until = None, {}
        self.port = s3.free_port()
        self.http = httpx.Client(
            base_url=f"http://127.0.0.1:{self.port}",
            headers={"Authorization": f"Bearer {TOKEN}"},
            timeout=240,
            trust_env=False,
        )
        # Restarts are forks of a process that has done the imports.
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(["kernelpool.server.process", "httpx", "pytest"])

    def was_calm(self, since, moment):
        return self._calm_until.get(since, time.monotonic()) - moment > self.grace

    def disturb(self):
        if self.calm_since:
            self._calm_until[self.calm_since], self.calm_since = time.monotonic(), None

    def holds(self, key, number):
        from kernelpool.server.tenant_settings import tenant_id

        self._tenant = getattr(self, "_tenant", None) or tenant_id(TOKEN)
        home = home_of(f"{self._tenant}/{key}")
        with contextlib.suppress(OSError, LookupError, Damaged, BaseError):  # it is being changed
            manifest = Manifest.decode(self.store.read_manifest(home))
            state = unpack(manifest, lambda ref: self.store.read_blob(ref.name), whole=False)
            code = state.history[-1]["code"] if state.history else ""
            return f"ballast = {number}," in code and not state.notice
        return False

    def repair(self):
        self.disk.repair()
        for proxy in self.proxies.values():
            proxy.start()

    def start(self):
        self.repair()
        arguments = f"--port={self.port} --token={TOKEN} --backend=docker --checkpoints --warm=1"
        arguments += f" --max-sessions=2 --preload=none --store={self.store.location}"
        environment = {"DOCKER_HOST": f"unix://{self.proxies['engine'].address}"}
        if "S3" in self.proxies:
            environment |= s3.environ(self.proxies["S3"].address)
        self.service = self._context.Process(
            target=serve, args=(arguments.split(), environment, self.log)
        )
        self.service.start()
        eventually(self._answers, 240)
        self.calm_since = time.monotonic()
        self.up.set()

    def _answers(self):
        assert self.service.is_alive(), self.log.read_text()[-3000:]
        with contextlib.suppress(httpx.TransportError):
            return self.http.get("/readyz").is_success

    def stop(self, gently=False):
        self.disturb()
        (self.service.terminate if gently else self.service.kill)()
        self.up.clear()
        self.service.join()


def run(kills, seed, kind, grace=math.inf):
    """The counts of what happened. A broken promise raises AssertionError."""
    choose = random.Random(seed)
    with (
        tempfile.TemporaryDirectory(prefix="kpc-") as folder,
        Disk(Path(folder, "store"), "32m") as disk,
        s3.Minio(disk.path) if kind == "bucket" else contextlib.nullcontext() as minio,
        ThreadPoolExecutor() as threads,
    ):
        world = World(Path(folder), disk, minio, grace)
        faults = {"full": disk.fill, "read-only": disk.make_read_only}
        faults |= {name: proxy.stop for name, proxy in world.proxies.items()}
        plan = itertools.cycle(choose.sample([*faults, None, None, None][:6], 6))
        conversations = [Conversation(world, key, seed) for key in ("one", "two", "three")]
        world.start()
        talks = [threads.submit(conversation.talk) for conversation in conversations]

        def run_on(checks):
            wanted = world.counts["checks"] + checks
            eventually(
                lambda: world.counts["checks"] >= wanted or any(t.done() for t in talks), 240
            )
            time.sleep(choose.random() * choose.choice([0.1, 0.5, 2.5]))

        try:
            while world.counts["kills"] < kills and not any(talk.done() for talk in talks):
                run_on(choose.randrange(4))
                if fault := next(plan):
                    world.disturb()
                    world.counts[fault] += 1
                    faults[fault]()
                    time.sleep(choose.random())
                    if choose.random() < 0.3:  # it passes, and the service recovers unaided
                        world.repair()
                        run_on(2)
                gently = choose.random() < 0.15
                world.stop(gently)
                world.counts["shutdowns" if gently else "kills"] += 1
                world.start()
            world.done = True
            for talk in talks:
                talk.result()
            for conversation in conversations:
                assert conversation.cell()
        finally:
            world.done = True
            world.stop(gently=True)
            world.up.set()
            for proxy in world.proxies.values():
                proxy.stop()
        bugs = [line for line in world.log.read_text().splitlines() if '"traceback"' in line]
        assert not [line for line in bugs if "StoreError" not in line], bugs[:3]
    return world.counts


if __name__ == "__main__":
    os.environ.setdefault("KERNELPOOL_BASE", "host")
    kills, seed, kind = [*sys.argv[1:], *["300", "1", "folder"][len(sys.argv) - 1 :]]
    counts = run(int(kills), int(seed), kind, grace=2.0)
    print(f"Seed {seed}: no acknowledged loss, and no false kept.", dict(counts))
