"""The `tools` that a cell sees: stand-ins that call functions on the host, with JSON."""

from __future__ import annotations

import builtins
import contextlib
import inspect
import json
import socket
from typing import Any, NoReturn

from .tunnels import TOOLS_SOCKET


class _Shown:
    """An annotation or a default that exists only on the host, as it reads there."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return self._text


def _shown(text: str | None) -> object:
    return inspect.Parameter.empty if text is None else _Shown(text)


def _plain(value: Any) -> Any:
    if type(value).__module__ == "numpy":
        return value.tolist()
    raise TypeError(f"Only JSON can go to a tool, and a {type(value).__name__} is not that.")


def _exception(name: str, base_name: str, message: str) -> Exception:
    """Of the same built-in kind as the host's, so that `except ValueError` works."""
    base = getattr(builtins, base_name, Exception)
    try:
        error: Exception = base(message)
    except TypeError:  # its constructor wants more than a message
        base, error = Exception, Exception(message)
    if type(error).__name__ != name or str(error) != message:
        error = type(name, (base,), {"__str__": lambda _: message, "__module__": "builtins"})(
            message
        )
    return error


def _call(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    request = json.dumps({"name": name, "args": args, "kwargs": kwargs}, default=_plain).encode()
    with socket.socket(socket.AF_UNIX) as connection:
        connection.setblocking(True)  # whatever default timeout the cell has set
        connection.connect(TOOLS_SOCKET)
        with contextlib.suppress(ConnectionError):  # refused early; the answer says why
            connection.sendall(len(request).to_bytes(8, "big") + request)
        with connection.makefile("rb") as stream:
            line = stream.readline()
    if not line.endswith(b"\n"):
        raise ConnectionError(f"The host gave no answer to tools.{name}.")
    return json.loads(line)


def _stand_in(spec: dict[str, Any]) -> Any:
    def tool(*args: Any, **kwargs: Any) -> Any:
        answer = _call(spec["name"], args, kwargs)
        if "error" in answer:
            raise _exception(*answer["error"])
        return answer["value"]

    parameters = [
        inspect.Parameter(name, kind, default=_shown(default), annotation=_shown(annotation))
        for name, kind, default, annotation in spec["parameters"]
    ]
    tool.__name__ = tool.__qualname__ = spec["name"]
    tool.__doc__, tool.__annotations__ = spec["doc"], {}
    signature = inspect.Signature(parameters, return_annotation=_shown(spec["returns"]))
    vars(tool)["__signature__"] = signature
    return tool


class Tools:
    """Functions that run on the host. Their arguments and results are JSON."""

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"There is no tool {name!r}. There are: {', '.join(vars(self))}.")

    def __repr__(self) -> str:
        return "\n".join(
            f"tools.{name}{inspect.signature(tool)}  {(tool.__doc__ or '').partition(chr(10))[0]}"
            for name, tool in vars(self).items()
        )

    def __reduce__(self) -> NoReturn:
        raise TypeError("tools belong to their lease")


def bind(shell: Any, specs: list[dict[str, Any]]) -> None:
    if specs:
        tools = Tools()
        vars(tools).update({spec["name"]: _stand_in(spec) for spec in specs})
        shell.push({"tools": tools}, interactive=False)  # hidden, so no checkpoint takes it
    elif isinstance(shell.user_ns.get("tools"), Tools):
        del shell.user_ns["tools"]
