"""Makes a snapshot in a template sandbox, and tests it in two copies."""

from __future__ import annotations

import asyncio
import functools
import os
import secrets
from collections.abc import AsyncIterator
from dataclasses import fields, replace
from pathlib import Path
from typing import IO

from ..backends.base import Backend, Sandbox
from ..config import Settings
from ..errors import BackendError
from ..kernel import Message, launch
from ..kernel_image.guest import frames
from ..kernel_image.guest.config import Order
from ..kernel_image.guest.frames import Frame, FrameError
from ..limits import GIB, Limits
from ..spec import SNAPSHOT, Spec
from ..tasks import in_thread, within
from ..text import one_line
from .cache import Entry, Snapshot
from .recipe import Contents, NoSnapshot, Recipe, SnapshotFailed

MAX_SIZE = 2 * GIB

# What a restore could get wrong: the heap's end, the stack's growth, the vDSO, threads, signals and
# forks. Each line that it prints must differ between two copies.
_SELF_TEST = """
import json, multiprocessing, os, random, secrets, signal, sys, tempfile, threading, time, uuid
def churn():
    for size in (100, 5000, 100_000):
        blocks = [bytes([n % 256]) * size for n in range(300)]
        assert all(block.count(n % 256) == size for n, block in enumerate(blocks))
        del blocks
        assert bytes(size).count(0) == size
    passed.append(True)
passed = []
thread = threading.Thread(target=churn)
thread.start(); churn(); thread.join()
signal.signal(signal.SIGUSR1, lambda *_: passed.append(True))
signal.raise_signal(signal.SIGUSR1)
if not (pid := os.fork()): os._exit(7)
assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 7 and len(passed) == 3
with tempfile.NamedTemporaryFile() as file:
    assert abs(os.stat(file.name).st_mtime - time.time()) < 60 and json.loads("[" * 500 + "]" * 500)
    print(file.name, random.random(), uuid.uuid4(), secrets.token_hex(), sep="\\n")
print(multiprocessing.current_process().authkey.hex())
if ssl := sys.modules.get("ssl"): print(ssl.RAND_bytes(16).hex())
if numpy := sys.modules.get("numpy"):
    assert (numpy.ones((200, 200)) @ numpy.ones((200, 200)) == 200).all()
    print(numpy.random.random())
"""


def copy_spec(spec: Spec, path: Path, image_id: str) -> Spec:
    """A sandbox as `spec` has it, whose first process is the snapshot."""
    mounts = {**spec.mounts, str(path): SNAPSHOT}
    return replace(spec, command=(SNAPSHOT,), mounts=mounts, image_id=image_id)


async def make(
    entry: Entry, recipe: Recipe, backend: Backend, spec: Spec, settings: Settings
) -> Snapshot:
    # Pools with any limits share the result, and nothing of the user's may get into it.
    limits = Limits(memory="2g", pids=max(128, 16 * recipe.threads))
    plain = replace(settings, limits=limits, env=None, setup=None, preload=())
    spec = copy_spec(replace(spec, limits=limits, mounts={}), entry.path, recipe.image_id)
    config = launch.guest_config(plain)
    config["threads"] = recipe.threads
    config["max_body"] = 2**32  # a copy's supervisor applies the real one
    order = Order(
        config=config,
        preload=list(recipe.preload),
        folders=[folder.path for folder in spec.tmpfs],
        boot_id=recipe.boot_id,
        path=SNAPSHOT,
        marker=secrets.token_hex(),
    )
    try:
        with entry.create() as file:
            # The engine looks the path up among its own files. For a pool in a container those are
            # the host's, where anybody may have put a program under this name.
            os.pwrite(file.fileno(), order["marker"].encode(), 0)
            sandbox = await _start_template(backend, spec, entry.path)
            contents = await _run_template(sandbox, order, file)
        first, second = [await _self_test(backend, spec, plain) for _ in range(2)]
        if not first or first & second:
            raise SnapshotFailed("in the self-test, two copies drew the same random numbers")
        return entry.keep(contents)
    except BaseException as error:
        entry.discard(error if isinstance(error, NoSnapshot) else None)
        raise


async def _start_template(backend: Backend, spec: Spec, path: Path) -> Sandbox:
    template = replace(spec, command=launch.TEMPLATE_COMMAND)
    try:
        return await backend.start(full_share=True, spec=template)
    except BackendError as error:
        if str(path) not in str(error):
            raise
        fix = "set XDG_CACHE_HOME to a folder that it has under the same path"
        raise SnapshotFailed(f"the engine cannot mount {path}; {fix}") from None


async def _run_template(sandbox: Sandbox, order: Order, file: IO[bytes]) -> Contents:
    seconds = 2 * launch.START_SECONDS
    try:
        sources = launch.guest_sources() | launch.template_sources()
        sandbox.write(launch.packet(sources) + launch.packet(order))
        return await within(_receive(_frames(sandbox), file), seconds)
    except asyncio.TimeoutError:
        raise SnapshotFailed(f"the template was not done within {seconds} s") from None
    except FrameError as error:
        raise SnapshotFailed(f"the template sent {error}") from None
    except EOFError:
        pass
    finally:
        ending = await asyncio.shield(sandbox.destroy())
    if ending.engine_lost:
        raise BackendError("the engine went away")
    last_words = one_line(ending.stderr.strip().rpartition("\n")[2])
    why = "it ran out of memory" if ending.oom else last_words or f"status {ending.exit_code}"
    raise SnapshotFailed(f"the template ended early ({why})")


async def _frames(sandbox: Sandbox) -> AsyncIterator[Frame]:
    decoder = frames.Decoder(frames.CHUNK)
    while data := await sandbox.read():
        for frame in decoder.feed(data):
            yield frame
    raise EOFError


async def _receive(stream: AsyncIterator[Frame], file: IO[bytes]) -> Contents:
    """A report, and then the file. The host never reads the file: only sandboxes run it."""
    report = frames.load((await anext(stream)).body)
    if "reason" in report:
        raise NoSnapshot(one_line(str(report["reason"])))
    lists = [report.get(each.name) for each in fields(Contents)]
    checked = [each for each in lists if isinstance(each, list)]
    if len(checked) < len(lists) or not all(type(name) is str for each in checked for name in each):
        raise FrameError("a malformed report")
    while (frame := await anext(stream)).kind == frames.DATA:
        if file.tell() > MAX_SIZE:
            raise FrameError("too large a file")
        await in_thread(functools.partial(file.write, frame.body))
    return Contents(*checked)


async def _self_test(backend: Backend, spec: Spec, settings: Settings) -> set[str]:
    needed = asyncio.Event()
    try:
        sandbox = await backend.start(full_share=True, spec=spec)
        kernel = await launch.start_kernel(sandbox, settings, False, needed, loaded=())
    except BackendError as error:
        raise SnapshotFailed(f"in the self-test, {error}") from None
    try:
        exchange = await kernel.ask(Message.execute(_SELF_TEST), launch.START_SECONDS)
    finally:
        await kernel.destroy()
    if not exchange.reply or exchange.reply.get("status") != "ok":
        failure = exchange.transcript.error()
        why = one_line(f"{failure.name}: {failure.value}") if failure else "its kernel died or hung"
        raise SnapshotFailed(f"a copy failed the self-test ({why})")
    return set(exchange.transcript.printed("stdout").split())
