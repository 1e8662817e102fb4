"""PID 1: relays between the host and the kernel, outlives the kernel, and says how it died.

It has one thread, as at the process limit it could start no other.
"""

from __future__ import annotations

import contextlib
import errno
import os
import select
import signal
import time
from typing import Any

from . import frames, resolver, scratch, tunnels
from .changes import Changes
from .checkpoint_guard import CheckpointGuard
from .config import Config
from .frames import Frame
from .memory import Memory
from .outbox import Outbox
from .process import Launcher, fork_kernel, kill_all
from .reactor import Reactor
from .system import read_available, set_dumpable
from .workspace import Answer, Workspace

FLUSH_SECONDS = 0.01  # output waits this long for company, so a small cell is one write
IDLE_FLUSH_SECONDS = 0.1
PIPE_REST_SECONDS = 0.002  # a loop of prints must not wake us for each line
INTERRUPT_SECONDS = 0.05  # a signal sent sooner could arrive before the cell listens for it
WATCH_SECONDS = 0.05
CLOSE_WATCH_SECONDS = 0.01  # while a checkpoint shares the memory
IDLE_WATCH_SECONDS = 30.0


class Supervisor:
    def __init__(self, config: Config, from_host: int, to_host: int, launcher: Launcher) -> None:
        self._config = config
        self._from_host, self._to_host = from_host, to_host
        os.set_blocking(to_host, False)
        listeners = {"tools": tunnels.listen(tunnels.TOOLS_SOCKET)}
        if config["proxy"]:
            listeners["proxy"] = tunnels.listen(("127.0.0.1", 0))
            url = f"http://127.0.0.1:{listeners['proxy'].getsockname()[1]}"
            names = {"http_proxy": url, "https_proxy": url, "no_proxy": config["no_proxy"]}
            os.environ.update(names | {name.upper(): value for name, value in names.items()})
        private = (from_host, to_host, *(listener.fileno() for listener in listeners.values()))
        self._reactor = Reactor()
        self._disk = None
        if config["on_disk"]:
            from .disk import Disk  # a sandbox that has none need not compile it

            self._disk = Disk(config["workspace"], self._reactor, lambda: self._die(cause="disk"))
        scratch.link_image_home()
        self._kernel = fork_kernel(config, private, launcher)
        self._host_frames = frames.Decoder(config["max_body"])
        self._kernel_frames = frames.Decoder(config["max_body"])
        self._unsent = bytearray()
        self._pipes = {self._kernel.stdout: frames.STDOUT, self._kernel.stderr: frames.STDERR}
        self._outbox = Outbox(config["output"], config["rich_output"], config["max_outputs"])
        self._memory = Memory(config["memory"])
        bounds = (config["workspace"], config["max_files"], config["max_path"])
        self._workspace, self._changes = Workspace(*bounds), Changes(*bounds)
        self._scratch = scratch.ScratchFiles(config["max_files"], config["max_path"])

        self._request = 0  # the id of the request that is running, if one is
        self._quiet = False  # it is the pool's own, so output keeps waiting for the next cell
        self._listening = False  # a Jupyter client wants output between cells too
        self._started = 0.0
        self._interrupted = False
        self._dead = False
        self._held = 0
        self._watch_interval = WATCH_SECONDS

        self._checkpoints = CheckpointGuard(self._kernel, self._memory, self._reactor, self._send)
        self._tunnels = tunnels.Tunnels(listeners, config["max_tunnels"], self._reactor, self._send)
        self._signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._reactor.watch(from_host, self._on_host)
        self._reactor.watch(self._kernel.link, self._on_kernel)
        self._reactor.watch(self._signals, self._reap)
        resolver.serve(self._reactor)
        self._wake_pipes()
        self._reap()

    @property
    def _in_cell(self) -> bool:
        return bool(self._request) and not self._quiet

    def run(self) -> None:
        self._reactor.run()

    def _send(self, data: bytes) -> None:
        # This blocks, which is the back-pressure: the host reads whenever it is alive.
        view = memoryview(data)
        while view:
            try:
                view = view[os.write(self._to_host, view) :]
            except BlockingIOError:
                self._wait_for_host()
            except OSError:
                os._exit(0)

    def _wait_for_host(self) -> None:
        """A busy host can take longer to read than a cell takes to fill the memory."""
        seconds = CLOSE_WATCH_SECONDS if self._checkpoints.writer else None
        if not select.select([], [self._to_host], [], seconds)[1]:
            self._checkpoints.hold_cell(self._memory.held(), self._in_cell)

    def _to_kernel(self, data: bytes) -> None:
        self._unsent += data
        try:
            del self._unsent[: os.write(self._kernel.link, self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()
        if self._reactor.watches(self._kernel.link):
            wanted = select.POLLIN | (select.POLLOUT if self._unsent else 0)
            self._reactor.watch(self._kernel.link, self._on_kernel, wanted)

    # From the host

    def _on_host(self) -> None:
        data = os.read(self._from_host, 65536)
        if not data:
            os._exit(0)  # the owner is gone, and when PID 1 exits so does everything else
        if self._config["heartbeat"]:
            signal.alarm(self._config["heartbeat"])
        for frame in self._host_frames.feed(data):
            if frame.kind == frames.CALL and "tag" in frame.meta:
                self._checkpoints.call(frame)
            elif frame.kind == frames.CALL:
                self._send(self._call(frame))
            elif frame.kind in frames.TUNNEL_KINDS:
                self._tunnels.on_frame(frame)
            elif self._dead:
                pass
            elif frame.kind == frames.REQUEST:
                self._begin(frame)
            elif frame.kind == frames.INPUT:
                self._to_kernel(frames.encode(*frame))
            elif frame.kind == frames.INTERRUPT and frame.id == self._request:
                age = time.monotonic() - self._started
                self._reactor.after(INTERRUPT_SECONDS - age, self._interrupt)
            elif frame.kind == frames.STOP:
                self._die(cause="stopped")

    def _begin(self, request: Frame) -> None:
        if "channel" in request.meta:
            self._checkpoints.open(*request.meta["channel"])
        self._to_kernel(frames.encode(*request))
        self._request, self._quiet = request.id, request.meta.get("quiet", False)
        self._started, self._interrupted = time.monotonic(), False
        self._watch_interval = WATCH_SECONDS
        self._reactor.after(CLOSE_WATCH_SECONDS, self._watch)
        self._rest_pipes()
        self._flush_soon()

    def _interrupt(self) -> None:
        self._interrupted = True
        with contextlib.suppress(OSError):
            os.killpg(self._kernel.pid, signal.SIGINT)

    def _call(self, call: Frame) -> bytes:
        arguments = call.meta
        name = arguments.pop("op")
        answer: Answer
        try:
            if name == "memory":
                answer = {"held": self._memory.held()}, b""
            elif name == "echo":
                answer = {}, call.body
            elif name == "listen":
                self._listening, answer = True, ({}, b"")
            elif name in ("list", "read", "abort"):
                answer = getattr(self._workspace, name)(**arguments)
            elif self._dead:
                # The files may have been carried over already; the host repeats it over there.
                raise OSError(errno.ESTALE, "The sandbox has ended")
            elif name == "disk" and self._disk:
                step = arguments.pop("step")
                answer = getattr(self._disk, step)(**arguments), b""
                if step == "put_back":
                    self._changes.take()  # they are no cell's doing
            elif name == "write":
                if self._disk:
                    self._disk.admit(len(call.body))
                answer = self._workspace.write(call.body, **arguments)
                if "path" in arguments:
                    self._changes.forget(arguments["path"])
            else:
                answer = getattr(self._workspace, name)(**arguments)
                if self._disk:
                    self._disk.refresh()
        except OSError as error:
            meta = {"errno": error.errno or errno.EIO, "message": error.strerror or str(error)}
            return frames.encode(frames.RETURN, call.id, meta)
        except RecursionError:
            meta = {"errno": errno.ELOOP, "message": "The folders are nested too deeply"}
            return frames.encode(frames.RETURN, call.id, meta)
        return frames.encode(frames.RETURN, call.id, *answer)

    # From the kernel

    def _on_kernel(self) -> None:
        if self._unsent:
            self._to_kernel(b"")
        data = read_available(self._kernel.link)
        if data == b"":
            # Usually the process is exiting, and its status is the better story.
            self._reactor.ignore(self._kernel.link)
            self._reactor.after(2, self._link_broke)
        # Whatever was printed before these frames were sent is in the pipes by now.
        self._read_pipes()
        try:
            for frame in self._kernel_frames.feed(data or b""):
                self._on_kernel_frame(frame)
        except (frames.FrameError, LookupError, TypeError, AttributeError):
            self._link_broke()

    def _on_kernel_frame(self, frame: Frame) -> None:
        if frame.kind == frames.SYNC:
            with contextlib.suppress(OSError):
                os.write(self._kernel.acks, frame.id.to_bytes(4, "big"))
        elif frame.kind == frames.DONE:
            if frame.id == self._request and not self._dead:
                self._finish(frame)
        elif frame.kind != frames.MESSAGE:
            raise frames.FrameError("not a frame that a kernel sends")
        elif frame.meta["type"] in ("input_request", "execute_input"):
            if self._request:
                self._send(self._outbox.take() + frames.encode(*frame))
        else:
            self._outbox.add_message(frame)
            self._flush_soon()

    def _link_broke(self) -> None:
        self._die(cause="link")

    def _finish(self, done: Frame) -> None:
        if self._checkpoints.oom_killed():
            self._die(cause="oom")
            return
        output, meta = self._close_request()
        self._send(output + frames.encode(frames.DONE, done.id, done.meta | meta, done.body))

    def _close_request(self) -> tuple[bytes, dict[str, Any]]:
        request, self._request = self._request, 0
        self._reactor.cancel(self._interrupt)
        if self._quiet or not request:
            return b"", {}
        self._reactor.cancel(self._flush)
        output, meta = self._outbox.finish()
        if self._interrupted:
            meta["interrupted"] = True
        with contextlib.suppress(OSError):
            if changed := self._changes.take():
                output += frames.encode(
                    frames.CHANGES, request, body=frames.dump({"rows": changed})
                )
            if outside := self._scratch.take(copied=(path for path, _ in changed)):
                meta |= {"outside": outside[:3], "outside_count": len(outside)}
        return output, meta

    def _read_pipes(self) -> int:
        total = 0
        for fd, kind in list(self._pipes.items()):
            data = read_available(fd, 2**20)
            if data:
                total += len(data)
                self._outbox.add_text(kind, data)
                self._flush_soon()
            elif data is not None:
                self._reactor.ignore(fd)
                del self._pipes[fd]
        return total

    def _on_pipes(self) -> None:
        if self._read_pipes() < 16384:
            self._rest_pipes()

    def _rest_pipes(self) -> None:
        for fd in self._pipes:
            self._reactor.ignore(fd)
        self._reactor.after(PIPE_REST_SECONDS, self._wake_pipes)

    def _wake_pipes(self) -> None:
        for fd in self._pipes:
            self._reactor.watch(fd, self._on_pipes)

    def _flush_soon(self) -> None:
        if self._outbox.has_ready and not self._reactor.is_due(self._flush):
            if self._in_cell:
                self._reactor.after(FLUSH_SECONDS, self._flush)
            elif self._listening:
                self._reactor.after(IDLE_FLUSH_SECONDS, self._flush)

    def _flush(self) -> None:
        if self._in_cell:
            self._send(self._outbox.take())
        else:
            self._send(self._outbox.finish()[0] + frames.encode(frames.DONE, body=b"{}"))

    # Death

    def _watch(self) -> None:
        held, exhausted = self._memory.check()
        checkpoint = self._checkpoints.free_memory(held, self._in_cell)
        if (exhausted and not checkpoint) or self._checkpoints.oom_killed():
            self._die(cause="oom", thrashing=exhausted == "thrashing")
            return
        # Between cells only a leaking thread or child can fill memory, so look less and less.
        growing, self._held = abs(held - self._held) > 2**18, held
        backed_off = min(self._watch_interval * 2, IDLE_WATCH_SECONDS)
        self._watch_interval = WATCH_SECONDS if self._request or growing else backed_off
        self._reactor.after(
            CLOSE_WATCH_SECONDS if checkpoint else self._watch_interval, self._watch
        )

    def _reap(self) -> None:
        """Collect every child that has ended: orphans would otherwise use up the process limit."""
        read_available(self._signals)
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._kernel.pid:
                    self._die(cause="exit", status=os.waitstatus_to_exitcode(ended[1]))

    def _die(self, **why: Any) -> None:
        if self._dead:
            return
        self._dead = True
        in_files = self._memory.in_files()  # before the files that have no name go
        kill_all(but=self._checkpoints.writer)
        if self._checkpoints.oom_killed():
            why = {"cause": "oom" if self._memory.limit_was_reached() else "host_oom"}
        why["in_files"] = in_files
        for _ in range(8):  # a socket buffer's worth of last messages
            self._on_kernel()
        for fd in (self._kernel.link, *self._pipes):
            self._reactor.ignore(fd)
        request, self._quiet = self._request, False
        output, meta = self._close_request()
        for action in (self._watch, self._flush, self._wake_pipes):
            self._reactor.cancel(action)
        self._send(output + frames.encode(frames.DIED, request, why | meta))


def main(config: Config, launcher: Launcher | None = None) -> None:
    # The cell has our uid. Not being dumpable keeps it out of our descriptors, and Linux delivers
    # to PID 1 only the signals that it has a handler for.
    set_dumpable(False)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    from_host, to_host = os.dup(0), os.dup(1)
    null = os.open(os.devnull, os.O_RDWR)
    os.dup2(null, 0)
    os.dup2(null, 1)
    os.close(null)
    supervisor = Supervisor(config, from_host, to_host, launcher or Launcher())
    if config["heartbeat"]:
        signal.signal(signal.SIGALRM, lambda *_: os._exit(0))
        signal.alarm(config["heartbeat"])
    supervisor.run()
