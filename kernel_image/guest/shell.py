"""How our ipykernel differs from a notebook's, through the hooks that it offers to subclasses."""

from __future__ import annotations

import asyncio
import codecs
import contextlib
import contextvars
import functools
import itertools
import os
import signal
import socket
import subprocess
import sys
import warnings
from collections.abc import Iterator
from typing import Any, NoReturn

from ipykernel.ipkernel import IPythonKernel
from ipykernel.zmqshell import ZMQInteractiveShell
from IPython.core.error import UsageError
from traitlets import Type
from traitlets.config import Config

from . import background, environment, fences, libraries, nested_loops, operations


def configuration() -> Config:
    config = Config()
    config.HistoryManager.enabled = False  # no SQLite file and no thread; In and Out still work
    config.InteractiveShell.xmode = "Plain"  # the traceback that a model knows, and a short one
    return config


def _exit(code: object = None) -> NoReturn:
    """End the cell. The kernel goes on."""
    raise SystemExit(code)


def _without_repeats(frames: list[str]) -> Iterator[str]:
    """A RecursionError has thousands of frames, which Python's own tracebacks fold up too."""
    for frame, run in itertools.groupby(frames):
        times = len(list(run))
        yield from [frame] * min(times, 3)
        if times > 3:
            yield f"  [Previous line repeated {times - 3} more times]\n"


class Shell(ZMQInteractiveShell):
    exit_code: int | None = None
    # For checkpoints:
    control: socket.socket
    first_path: tuple[str, ...]

    def init_environment(self) -> None:
        """The base class forces colours."""

    def init_user_ns(self) -> None:
        super().init_user_ns()
        self.push({"exit": _exit, "quit": _exit}, interactive=False)

    def enable_gui(self, gui: Any = None) -> None:
        if gui not in (None, "inline"):
            raise UsageError(f"A sandbox has no screen for {gui}. Use %matplotlib inline.")
        self.active_eventloop = gui

    def _tee(self, channel: str) -> Any:
        # IPython 9 keeps a copy of all that is printed, so a flood of output would be an OOM.
        return contextlib.nullcontext()

    def showtraceback(self, *args: Any, **kwargs: Any) -> None:
        error = sys.exc_info()[1]
        if isinstance(error, SystemExit):
            self.exit_code = int(error.code) if isinstance(error.code, int) else 1
            if error.code is None:
                self.exit_code = 0
            warnings.filterwarnings("ignore", "To exit: use")
            if self.exit_code:
                self._showtraceback(type(error), error, [f"SystemExit: {error}"])
        else:
            super().showtraceback(*args, **kwargs)

    def show_usage_error(self, exc: BaseException) -> None:
        # The base class prints it, and the reply would then tell of it a second time.
        self._showtraceback(type(exc), exc, [f"UsageError: {exc}"])

    def _showtraceback(self, etype: Any, evalue: Any, stb: list[str]) -> None:
        super()._showtraceback(etype, evalue, list(_without_repeats(stb)))

    def system(self, cmd: str) -> None:
        """`!command`, on a pipe. On IPython's terminal, one that reads input would never end."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        with subprocess.Popen(
            self.var_expand(cmd, depth=1),
            shell=True,
            executable="/bin/bash" if os.path.exists("/bin/bash") else None,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
        ) as child:
            try:
                for data in background.output_until_exit(child):
                    sys.stdout.write(decoder.decode(data))  # which %%capture may have replaced
            except BaseException:
                child.kill()
                raise
        self.user_ns["_exit_code"] = child.returncode


class SandboxKernel(IPythonKernel):
    shell_class = Type(Shell)
    shell: Any

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.shell_handlers["kernelpool_request"] = self._operate
        self._workspace = os.getcwd()
        # Where IPython puts it: a file in the workspace cannot shadow the standard library.
        packages = (i for i, path in enumerate(sys.path) if path.endswith("-packages"))
        index = next(packages, len(sys.path))
        sys.path[index:index] = ["", self._workspace]
        self.shell.first_path = tuple(sys.path)
        self.shell.input_transformer_manager.cleanup_transforms.insert(0, fences.without_fences)
        # `get_ipython` is a builtin outside cells too. pandas chooses its display options by that,
        # also when it is preloaded or a checkpoint imports it.
        self.shell.builtin_trap.__enter__()
        libraries.adapt()
        nested_loops.allow()
        self._keep_async_context()

    def _keep_async_context(self) -> None:
        """A cell with `await` runs as a task, whose context variables would end with it."""
        run_cell_async = self.shell.run_cell_async
        self._left_context: contextvars.Context | None = None

        @functools.wraps(run_cell_async)
        async def run(*args: Any, **kwargs: Any) -> Any:
            try:
                return await run_cell_async(*args, **kwargs)
            finally:
                self._left_context = contextvars.copy_context()

        self.shell.run_cell_async = run

    @contextlib.contextmanager
    def _cancel_on_sigint(self, future: asyncio.Future[Any]) -> Iterator[None]:
        """The base class's neither wakes an idle loop nor stops a cell that never awaits again."""

        def handle(*_: object) -> None:
            if asyncio.current_task() is not None or asyncio.get_running_loop() is not loop:
                raise KeyboardInterrupt
            loop.call_soon_threadsafe(future.cancel)

        loop, previous = future.get_loop(), signal.signal(signal.SIGINT, handle)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, previous)

    async def execute_request(self, stream: Any, ident: Any, parent: Any) -> None:
        if variables := parent["content"].pop("kernelpool_env", None):
            with environment.for_one_cell(variables):
                await self.execute_request(stream, ident, parent)
            return
        if "kernelpool_tools" in parent["content"]:
            from . import tools

            tools.bind(parent["content"]["kernelpool_tools"])
        if forms := parent["content"].get("kernelpool_structured"):
            from . import structured

            with structured.enabled(self.shell, forms):
                await super().execute_request(stream, ident, parent)
        else:
            await super().execute_request(stream, ident, parent)

    async def do_execute(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        # The finder trusts a folder's mtime, which is too coarse for a file written a moment ago.
        sys.path_importer_cache.pop(self._workspace, None)
        self.shell.exit_code = None
        reply: dict[str, Any] = await super().do_execute(*args, **kwargs)
        context, self._left_context = self._left_context, None
        for variable, value in context.items() if context else ():
            if variable.get(variable) is not value:
                variable.set(value)
        if reply.get("ename") == "SystemExit" and self.shell.exit_code is not None:
            if self.shell.exit_code:
                return reply | {"exit_code": self.shell.exit_code}
            kept = {name: reply[name] for name in ("execution_count", "payload")}
            return kept | {"status": "ok", "user_expressions": {}}
        return reply

    def _operate(self, stream: Any, ident: Any, request: dict[str, Any]) -> None:
        reply = operations.perform(self.shell, request["content"])
        assert self.session
        self.session.send(stream, "kernelpool_reply", reply, request, ident)
