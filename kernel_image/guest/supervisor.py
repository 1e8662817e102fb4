"""PID 1: relays between the host and the kernel, outlives the kernel, and says how it died.

It has one thread, as at the process limit it could start no other.
"""

from __future__ import annotations

import contextlib
import errno
import math
import os
import select
import signal
import time
from typing import TYPE_CHECKING, Any

from . import frames, resolver, scratch, spill, tunnels
from .changes import Changes
from .channel import KernelChannel, Route
from .checkpoint_guard import CheckpointGuard
from .config import Config
from .frames import Frame
from .memory import Memory
from .outbox import Outbox
from .process import Launcher, fork_kernel, kill_all
from .reactor import Reactor
from .reports import FileReports
from .system import read_available, set_dumpable
from .usage import Meter
from .workspace import Answer, Workspace

if TYPE_CHECKING:
    from .children import Children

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
            spill.prepare(config["workspace"], config["memory"])
        scratch.link_image_home()
        os.chdir(config["workspace"])
        self._launcher = launcher
        kernel = fork_kernel(config, private, launcher)
        self._host_frames = frames.Decoder(config["max_body"])
        self._memory = Memory(config["memory"], config["on_disk"])
        self._meter = Meter(self._memory, kernel.pid)
        mounts = self._disk.mounts if self._disk else ()
        bounds = (config["workspace"], config["max_files"], config["max_path"], mounts)
        self._workspace, self._changes = Workspace(*bounds), Changes(*bounds)
        in_scratch = scratch.ScratchFiles(config["max_files"], config["max_path"])
        reports = FileReports(config["workspace"], config["max_files"], self._changes, in_scratch)

        self._dead = False
        self._held = 0
        self._watch_interval = WATCH_SECONDS
        self._excused_at = -math.inf

        self._route = Route(self._reactor, self._send, reports, self._meter)
        self._kernel = KernelChannel(
            self._route,
            Outbox(config["output"], config["rich_output"], config["max_outputs"]),
            (kernel.link, kernel.acks, kernel.stdout, kernel.stderr),
            config["max_body"],
            stands=self._check_kills,
            on_broken=lambda: self._die(cause="link"),
        )
        self._kernel.pid = kernel.pid
        self._children: Children | None = None
        self._checkpoints = CheckpointGuard(kernel, self._memory, self._reactor, self._send)
        self._tunnels = tunnels.Tunnels(listeners, config["max_tunnels"], self._reactor, self._send)
        self._signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._reactor.watch(from_host, self._on_host)
        self._reactor.watch(self._signals, self._reap)
        resolver.serve(self._reactor)
        self._reap()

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
            self._checkpoints.hold_cell(self._memory.held(), self._kernel.in_cell)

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
            elif frame.kind == frames.STOP:
                self._die(cause="stopped")
            elif frame.kind == frames.CHILD:
                self._to_child(frame)
            elif frame.kind == frames.REQUEST:
                if "channel" in frame.meta:
                    self._checkpoints.open(*frame.meta["channel"])
                self._kernel.on_frame(frame)
                self._watch_closely()
            else:
                self._kernel.on_frame(frame)

    def _to_child(self, frame: Frame) -> None:
        if not self._children:
            from .children import Children  # a sandbox that has none need not compile it

            self._children = Children(self._config, self._launcher, self._route, self._check_kills)
        self._children.on_frame(frame)
        self._watch_closely()

    def _call(self, call: Frame) -> bytes:
        arguments = call.meta
        name = arguments.pop("op")
        answer: Answer
        try:
            if name == "memory":
                answer = {"held": self._memory.held()}, b""
            elif name == "echo":
                answer = {}, call.body
            elif name == "environment":
                self._config["env"].update(frames.load(call.body))
                answer = {}, b""
            elif name == "listen":
                self._kernel.listening, answer = True, ({}, b"")
            elif name == "changes":
                answer = self._changes.since(call.body, **arguments)
            elif name in ("list", "more", "read", "abort"):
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

    # Death

    def _watch_closely(self) -> None:
        if self._watch_interval > CLOSE_WATCH_SECONDS or not self._reactor.is_due(self._watch):
            self._watch_interval = CLOSE_WATCH_SECONDS
            self._reactor.after(CLOSE_WATCH_SECONDS, self._watch)

    def _watch(self) -> None:
        held, exhausted = self._memory.check()
        self._meter.sample(held)
        checkpoint = self._checkpoints.free_memory(held, self._kernel.in_cell)
        full = bool(exhausted) and not checkpoint
        if self._children:
            self._children.free_memory(full)
        if not self._check_kills():  # only now: at the limit, a kill can come during that scan
            return
        if full and not (self._children and self._children.is_freeing):
            self._die(cause="oom", thrashing=exhausted == "thrashing")
            return
        # Between cells only a leaking thread or child can fill memory, so look less and less.
        growing, self._held = abs(held - self._held) > 2**18, held
        busy = self._kernel.request or growing or (self._children and self._children.busy)
        backed_off = min(max(self._watch_interval * 2, WATCH_SECONDS), IDLE_WATCH_SECONDS)
        self._watch_interval = WATCH_SECONDS if busy else backed_off
        self._reactor.after(
            CLOSE_WATCH_SECONDS if checkpoint else self._watch_interval, self._watch
        )

    def _check_kills(self) -> bool:
        """Whether the kernel goes on. An OOM kill ends it, unless the victim was a child's."""
        if not self._dead and (kills := self._checkpoints.other_kills()) > 0:
            if self._children and self._children.explains(kills, self._kernel.in_cell):
                self._checkpoints.excuse(kills)
                self._excused_at = time.monotonic()
            else:
                self._die(cause="oom")
        return not self._dead

    def _reap(self) -> None:
        """Collect every child that has ended: orphans would otherwise use up the process limit."""
        read_available(self._signals)
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = ended[0], os.waitstatus_to_exitcode(ended[1])
                if pid == self._kernel.pid:
                    self._die(cause="exit", status=status)
                elif self._children:
                    self._children.reaped(pid, status)

    def _die(self, **why: Any) -> None:
        if self._dead:
            return
        self._dead = True
        self._changes.hurry()
        in_files = self._memory.in_files()  # before the files that have no name go
        kill_all(but=self._checkpoints.writer)
        # A kill is counted before its victim has ended, so it may have been put down to a child.
        misjudged = why.get("status") == -signal.SIGKILL and time.monotonic() < self._excused_at + 2
        if misjudged or self._checkpoints.other_kills() > 0:
            why = {"cause": "oom" if self._memory.limit_was_reached() else "host_oom"}
        self._reactor.cancel(self._watch)
        if self._children:
            self._children.end_all()
        self._kernel.end(why | {"in_files": in_files})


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
