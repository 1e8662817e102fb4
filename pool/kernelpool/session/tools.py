"""Functions of the host that one lease's cells may call. Only JSON crosses."""

from __future__ import annotations

import asyncio
import contextvars
import functools
import inspect
import json
import keyword
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from typing import Any

from ..backends.threads import in_daemon_thread
from ..kernel.tunnels import Tunnel
from ..limits import MAX_TOOL_CALLS, MAX_TOOL_REQUEST, MAX_TOOL_RESULT, format_size
from ..tasks import log

Functions = Mapping[str, Callable[..., Any]]
Runner = Callable[[Coroutine[Any, Any, bytes]], Awaitable[bytes]]


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    try:
        signature = inspect.signature(function)
    except ValueError:  # some built-in functions have none
        return inspect.signature(lambda *args, **kwargs: None)
    fixed = _fixed(function)
    return signature.replace(
        parameters=[p for p in signature.parameters.values() if p.name not in fixed]
    )


def _fixed(function: Callable[..., Any]) -> set[str]:
    """What partial(query, user="ann") has set. A cell may neither see nor replace it."""
    inner = inspect.unwrap(function, stop=lambda f: isinstance(f, functools.partial))
    return set(inner.keywords) if isinstance(inner, functools.partial) else set()


def _annotation(annotation: object) -> str | None:
    if annotation is inspect.Parameter.empty:
        return None
    return annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)


def _default(value: object) -> str | None:
    if value is inspect.Parameter.empty:
        return None
    # The repr of a connection or a client can hold its credentials.
    return repr(value) if isinstance(value, str | int | float | None) else "..."


def _spec(name: str, function: Callable[..., Any]) -> dict[str, Any]:
    signature = _signature(function)
    undocumented = isinstance(function, functools.partial) and "__doc__" not in vars(function)
    return {
        "name": name,
        "doc": inspect.getdoc(getattr(function, "func", function) if undocumented else function),
        "returns": _annotation(signature.return_annotation),
        "parameters": [
            [p.name, int(p.kind), _default(p.default), _annotation(p.annotation)]
            for p in signature.parameters.values()
        ],
    }


class Toolbox:
    """Made where `lease` is called, whose context variables the functions then see."""

    def __init__(self, functions: Functions, runner: Runner | None = None) -> None:
        if not isinstance(functions, Mapping):
            raise ValueError("tools must map names to functions, as in {'query': query}.")
        for name, function in functions.items():
            is_name = isinstance(name, str) and name.isidentifier() and not keyword.iskeyword(name)
            if not is_name or name.startswith("_"):
                raise ValueError(f"tools: {name!r} is not a name that a cell could call.")
            if not callable(function):
                raise ValueError(f"tools: {name} is a {type(function).__name__}, not a function.")
        self.specs = [_spec(name, function) for name, function in functions.items()]
        self._functions = dict(functions)
        self._context = contextvars.copy_context()
        self._runner = runner

    async def call(
        self, name: str, args: list[Any], kwargs: dict[str, Any], done: Callable[[], None]
    ) -> bytes:
        """The answer, encoded. `done` is called when the function has really ended."""
        loop = asyncio.get_running_loop()

        def work() -> Any:
            try:
                outcome = self._context.copy().run(self._begin, name, args, kwargs)
                return outcome if inspect.isawaitable(outcome) else _answer(name, outcome)
            except BaseException as error:
                return _failure(error)

        # A thread cannot be stopped, so a call that is given up still counts until it returns.
        running = loop.create_task(in_daemon_thread(work))
        running.add_done_callback(lambda _: done())
        outcome = await asyncio.shield(running)
        if isinstance(outcome, bytes):
            return outcome
        runner: Runner = self._runner or loop.create_task
        return await self._context.copy().run(runner, _guarded(name, outcome))

    def _begin(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if name not in self._functions:
            raise AttributeError(f"There is no tool {name!r} in this lease.")
        function = self._functions[name]
        try:
            _signature(function).bind(*args, **kwargs)
            if forbidden := _fixed(function) & kwargs.keys():
                raise TypeError(f"got an unexpected keyword argument {min(forbidden)!r}")
        except TypeError as error:
            raise TypeError(f"tools.{name}() {error}") from None
        return function(*args, **kwargs)


async def _guarded(name: str, outcome: Awaitable[Any]) -> bytes:
    try:
        return _answer(name, await outcome)
    except (Exception, SystemExit) as error:
        return _failure(error)


def _answer(name: str, value: object) -> bytes:
    try:
        answer = json.dumps({"value": value}).encode()
    except (TypeError, ValueError) as error:
        raise TypeError(f"tools.{name} returned something that is not JSON: {error}") from None
    if len(answer) > MAX_TOOL_RESULT:
        raise ValueError(
            f"tools.{name} returned {format_size(len(answer))}, and a result may have "
            f"{format_size(MAX_TOOL_RESULT)}. Ask for less at a time."
        )
    return answer


def _failure(error: BaseException) -> bytes:
    """Its type and message. The traceback stays on the host."""
    log.debug("a tool raised", exc_info=error)
    kinds = (
        k for k in type(error).__mro__ if k.__module__ == "builtins" and issubclass(k, Exception)
    )
    base = next(kinds, RuntimeError)
    return json.dumps(
        {"error": [type(error).__name__, base.__name__, str(error)[:10_000]]}
    ).encode()


class ToolDesk:
    """Serves one lease's calls, from whichever sandbox it has, with the toolbox it has now."""

    def __init__(self) -> None:
        self.toolbox = Toolbox({})
        self._places = asyncio.Semaphore(MAX_TOOL_CALLS)

    async def serve(self, tunnel: Tunnel) -> None:
        try:
            name, args, kwargs = await _request(tunnel)
        except ValueError as error:
            await tunnel.write(_failure(error) + b"\n")
            return
        # The stand-in sends nothing more, so input now means that the cell has stopped waiting.
        calling = asyncio.ensure_future(self._call(name, args, kwargs))
        gone = asyncio.ensure_future(tunnel.read())
        try:
            await asyncio.wait([calling, gone], return_when=asyncio.FIRST_COMPLETED)
            if calling.done():
                await tunnel.write(calling.result() + b"\n")
        finally:
            calling.cancel()
            gone.cancel()

    async def _call(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> bytes:
        await self._places.acquire()
        return await self.toolbox.call(name, args, kwargs, self._places.release)


async def _request(tunnel: Tunnel) -> tuple[str, list[Any], dict[str, Any]]:
    data, size = bytearray(), 0
    while len(data) < 8 + size:
        if not (chunk := await tunnel.read()):
            raise ValueError("The call was cut short.")
        data += chunk
        size = int.from_bytes(data[:8], "big") if len(data) >= 8 else 0
        if size > MAX_TOOL_REQUEST:
            raise ValueError(
                f"The arguments are {format_size(size)}, and a call may have "
                f"{format_size(MAX_TOOL_REQUEST)}. Send less at a time."
            )
    try:
        match json.loads(data[8:]):
            case {"name": str(name), "args": list(args), "kwargs": dict(kwargs)}:
                return name, args, kwargs
    except RecursionError:
        pass
    raise ValueError("That is not a call of a tool.")
