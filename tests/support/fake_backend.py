"""A backend with no engine and a loop with no real time, for the pool's scheduling alone.

Its sandboxes speak the real frames and run no code. A cell is one of the words "ok", "hang"
(until SIGINT), "stubborn" (until it is killed) and "crash".
"""

import asyncio
import selectors

from kernelpool import BackendError
from kernelpool.backends import Ending, Engine
from kernelpool.kernel_image.guest import frames

START_SECONDS = 1.0
DESTROY_SECONDS = 0.1
_OK = frames.dump({"status": "ok"})


class FakeSandbox:
    def __init__(self, id):
        self.id = id
        self.cells = []
        self.calls = []
        self.destroyed = False
        self._stdout = asyncio.Queue()
        self._decoder = None
        self._running = (0, "")

    async def read(self):
        return await self._stdout.get()

    def write(self, data):
        if self._decoder is None:  # the first write is the guest package
            self._decoder = frames.Decoder(2**30)
            return
        for frame in self._decoder.feed(data):
            id, code = self._running
            if frame.kind == frames.REQUEST:
                self._begin(frame.id, frames.load(frame.body))
            elif frame.kind == frames.CALL:
                self.calls.append(frame.meta["op"])
                self._send(frames.RETURN, frame.id, {}, frames.dump({"rows": []}))
            elif frame.kind == frames.STOP:
                self._end(frames.DIED, id, {"cause": "stopped"})
            elif frame.kind == frames.INTERRUPT and code == "hang":
                self._end(frames.DONE, id, {"interrupted": True}, _OK)

    def _begin(self, id, request):
        assert not self._running[0], "two requests at once"
        code = "ok" if request.get("silent") else request.get("code", "ok")
        if "code" in request and not request.get("silent"):
            self.cells.append(code)
        if code == "ok":
            self._end(frames.DONE, id, {}, _OK)
        elif code == "crash":
            self._end(frames.DIED, id, {"cause": "exit", "status": -11})
        else:
            self._running = (id, code)

    def _end(self, *frame):
        self._running = (0, "")
        self._send(*frame)

    def _send(self, *frame):
        self._stdout.put_nowait(frames.encode(*frame))

    def vanish(self):
        self._stdout.put_nowait(b"")

    async def promote(self):
        await asyncio.sleep(0)

    async def destroy(self):
        self.vanish()
        await asyncio.sleep(DESTROY_SECONDS)
        self.destroyed = True
        return Ending()


class FakeBackend:
    def __init__(self):
        self.sandboxes = {}
        self.broken = False
        self.passing_failures = 0  # the next starts that fail
        self.attempts = 0
        self.starting = 0
        self.most_starting = 0

    @property
    def live(self):
        return [sandbox for sandbox in self.sandboxes.values() if not sandbox.destroyed]

    async def open(self, spec):
        await asyncio.sleep(0)
        return Engine("fake", memory=8 * 2**30, cpus=2, remote=False)

    async def start(self, *, full_share=False, spec=None):
        self.attempts += 1
        self.starting += 1
        self.most_starting = max(self.most_starting, self.starting)
        try:
            await asyncio.sleep(START_SECONDS)
        finally:
            self.starting -= 1
        if self.broken or self.passing_failures:
            self.passing_failures = max(self.passing_failures - 1, 0)
            raise BackendError("The engine is down. Start it.")
        sandbox = FakeSandbox(f"fake-{len(self.sandboxes)}")
        self.sandboxes[sandbox.id] = sandbox
        return sandbox

    async def sweep(self, disk_folder=None):
        return []

    async def close(self):
        await asyncio.sleep(0)


class _Clock(selectors.DefaultSelector):
    now = 0.0
    on_turn = None

    def select(self, timeout=None):
        assert timeout is not None, "every task waits, and nothing will wake one"
        self.now += timeout
        if self.on_turn:
            self.on_turn()
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    """Where it would sleep, it moves its clock. `clock.on_turn` is called before each turn."""

    def __init__(self):
        self.clock = _Clock()
        self.errors = []
        super().__init__(self.clock)
        self.set_exception_handler(lambda _, context: self.errors.append(context))

    def time(self):
        return self.clock.now
