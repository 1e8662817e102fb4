"""Functions of the host that one lease's cells may call. Only JSON crosses."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
import inspect
import json
import keyword
import logging
import math
import re
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from typing import Any

from ..backends.threads import in_daemon_thread
from ..kernel.tunnels import RateLimiter, Tunnel, run_in_slot
from ..limits import MAX_TOOL_CALLS, MAX_TOOL_REQUEST, MAX_TOOL_RESULT, format_size
from ..text import shorten

Functions = Mapping[str, Callable[..., Any]]
Runner = Callable[[Coroutine[Any, Any, bytes]], Awaitable[bytes]]

# Arguments are parsed on the loop that serves every session.
ARGUMENT_BYTES_PER_SECOND = 4 * MAX_TOOL_REQUEST

_SECRET = re.compile("key|token|secret|pass|pwd|auth|cred|cookie|dsn|conn|ur[il]", re.I)

log = logging.getLogger("kernelpool.tools")


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    fixed = _fixed(function)
    try:
        signature = inspect.signature(_bare(function))
    except (ValueError, NameError):  # a built-in, or a lazy annotation that names nothing
        return inspect.signature(lambda *args, **kwargs: None)
    return signature.replace(
        parameters=[p for p in signature.parameters.values() if p.name not in fixed]
    )


def _bare(function: Callable[..., Any]) -> Callable[..., Any]:
    """After update_wrapper, a partial's signature would show the parameters that it has set."""
    if isinstance(function, functools.partial):
        return functools.partial(_bare(function.func), *function.args, **function.keywords)
    return function


def _is_decorated(function: Callable[..., Any]) -> bool:
    if isinstance(function, functools.partial):
        return _is_decorated(function.func)
    return hasattr(function, "__wrapped__")


def _fixed(function: Callable[..., Any]) -> set[str]:
    """What partial(query, user="ann") has set. A cell may neither see nor replace it."""
    inner = function
    if not isinstance(inner, functools.partial):
        inner = inspect.unwrap(function, stop=lambda f: isinstance(f, functools.partial))
    if isinstance(inner, functools.partial):
        return set(inner.keywords) | _fixed(inner.func)
    return set()


def _annotation(annotation: object) -> str | None:
    if annotation is inspect.Parameter.empty:
        return None
    return annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)


def _default(parameter: inspect.Parameter) -> str | None:
    value = parameter.default
    if value is inspect.Parameter.empty:
        return None
    # The repr of a client can hold its credentials, and `api_key=os.environ[...]` is one.
    is_plain = isinstance(value, str) and not _SECRET.search(parameter.name)
    return repr(value) if is_plain or isinstance(value, int | float | None) else "..."


def _spec(name: str, function: Callable[..., Any]) -> dict[str, Any]:
    signature = _signature(function)
    undocumented = isinstance(function, functools.partial) and "__doc__" not in vars(function)
    return {
        "name": name,
        "doc": inspect.getdoc(getattr(function, "func", function) if undocumented else function),
        "returns": _annotation(signature.return_annotation),
        "parameters": [
            [p.name, int(p.kind), _default(p), _annotation(p.annotation)]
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
        self, name: str, args: list[Any], kwargs: dict[str, Any], threads: asyncio.Semaphore
    ) -> bytes:
        """The answer, encoded. A plain function runs on one of the `threads`."""
        begin = functools.partial(self._begin, name, args, kwargs)
        runner: Runner = self._runner or asyncio.get_running_loop().create_task
        context = self._context.copy()

        def work() -> Any:
            try:
                outcome = context.run(begin)
                return outcome if inspect.isawaitable(outcome) else _answer(name, outcome)
            except BaseException as error:
                return _failure(error)

        if inspect.iscoroutinefunction(self._functions.get(name)):
            return await context.run(runner, _awaited(name, begin))
        outcome = await run_in_slot(threads, lambda: in_daemon_thread(work))
        if isinstance(outcome, bytes):
            return outcome
        return await context.run(runner, _awaited(name, lambda: outcome))

    def _begin(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if name not in self._functions:
            raise AttributeError(f"There is no tool {name!r} in this lease.")
        function = self._functions[name]
        try:
            # A decorator may supply an argument itself, such as a connection.
            signature = _signature(function)
            (signature.bind_partial if _is_decorated(function) else signature.bind)(*args, **kwargs)
            if forbidden := _fixed(function) & kwargs.keys():
                raise TypeError(f"got an unexpected keyword argument {min(forbidden)!r}")
        except TypeError as error:
            raise TypeError(f"tools.{name}() {error}") from None
        return function(*args, **kwargs)


async def _awaited(name: str, begin: Callable[[], Awaitable[Any]]) -> bytes:
    try:
        return _answer(name, await begin())
    except GeneratorExit:
        raise
    except BaseException as error:
        # A cancellation may be the tool's own. If it is ours, nobody reads this.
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
    try:
        message = shorten(str(error), 10_000)
    except Exception:
        message = "(its message could not be read)"
    return json.dumps({"error": [type(error).__name__, base.__name__, message]}).encode()


class ToolDispatcher:
    """Serves one lease's calls, from whichever sandbox it has, with the toolbox it has now."""

    def __init__(self) -> None:
        self.toolbox = Toolbox({})
        self._calls = asyncio.Semaphore(MAX_TOOL_CALLS)
        self._threads = asyncio.Semaphore(MAX_TOOL_CALLS)
        self._limiter = RateLimiter(ARGUMENT_BYTES_PER_SECOND)

    async def serve(self, tunnel: Tunnel) -> None:
        try:
            request = await _receive(tunnel)
        except ValueError as error:
            await tunnel.write(_failure(error) + b"\n")
            return
        # The cell sends nothing more, so input now means that it has stopped waiting.
        answering = asyncio.ensure_future(self._answer(request, tunnel))
        gone = asyncio.ensure_future(tunnel.read())
        try:
            await asyncio.wait([answering, gone], return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
        finally:
            answering.cancel()
            gone.cancel()

    async def _answer(self, request: bytearray, tunnel: Tunnel) -> None:
        # Held from the parsing to the answer's last byte, which bounds the memory of both.
        async with self._calls:
            await asyncio.sleep(self._limiter.delay(len(request)))
            try:
                call = _parse(request)
            except ValueError as error:
                answer = _failure(error)
            else:
                answer = await self.toolbox.call(*call, self._threads)
            await tunnel.write(answer + b"\n")


async def _receive(tunnel: Tunnel) -> bytearray:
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
    return data[8:]


def _finite(text: str) -> float:
    """NaN would pass a tool's `if amount > limit`."""
    if not math.isfinite(number := float(text)):
        raise ValueError(f"Only JSON can go to a tool, and {number} is not that. Send None.")
    return number


def _parse(request: bytearray) -> tuple[str, list[Any], dict[str, Any]]:
    with contextlib.suppress(json.JSONDecodeError, UnicodeError, RecursionError):
        match json.loads(request, parse_float=_finite, parse_constant=_finite):
            case {"name": str(name), "args": list(args), "kwargs": dict(kwargs)}:
                return name, args, kwargs
    raise ValueError("That is not a call of a tool.")
