"""The `tools` that a cell sees: stubs that call functions on the host, with JSON."""

from __future__ import annotations

import builtins
import contextlib
import importlib.machinery
import inspect
import json
import socket
import sys
import textwrap
from types import ModuleType
from typing import Any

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
    for base in getattr(builtins, base_name, Exception).__mro__:
        with contextlib.suppress(TypeError):  # its constructor wants more than a message
            error: Exception = base(message)
            break
    if base.__name__ == name and str(error) == message:
        return error
    members = {
        "__module__": "builtins",
        "__str__": lambda _: message,
        "__reduce__": lambda _: (_exception, (name, base_name, message)),  # out of a worker
    }
    kind: type[Exception] = type(name, (base,), members)
    return kind(message)


def _call(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    request = json.dumps({"name": name, "args": args, "kwargs": kwargs}, default=_plain).encode()
    with socket.socket(socket.AF_UNIX) as connection:
        connection.setblocking(True)  # whatever default timeout the cell has set
        try:
            connection.connect(TOOLS_SOCKET)
        except FileNotFoundError:
            raise ConnectionError(
                f"{TOOLS_SOCKET} was deleted, so no tool can be called until the session is reset."
            ) from None
        with contextlib.suppress(ConnectionError):  # refused early; the answer says why
            connection.sendall(len(request).to_bytes(8, "big") + request)
        with connection.makefile("rb") as stream:
            line = stream.readline()
    if not line.endswith(b"\n"):
        raise ConnectionError(f"The host gave no answer to tools.{name}.")
    return json.loads(line)


def _stub(name: str) -> Any:
    def tool(*args: Any, **kwargs: Any) -> Any:
        answer = _call(name, args, kwargs)
        if "error" in answer:
            raise _exception(*answer["error"])
        return answer["value"]

    # pickle finds it by this name, so it can be handed to a worker process.
    tool.__name__, tool.__qualname__, tool.__annotations__ = name, f"tools.{name}", {}
    return tool


def _documented(spec: dict[str, Any]) -> Any:
    parameters = [
        inspect.Parameter(name, kind, default=_shown(default), annotation=_shown(annotation))
        for name, kind, default, annotation in spec["parameters"]
    ]
    tool = _stub(spec["name"])
    tool.__doc__ = spec["doc"]
    tool.__signature__ = inspect.Signature(parameters, return_annotation=_shown(spec["returns"]))
    return tool


class Tools:
    """Functions that run on the host. Their arguments and results are JSON."""

    def __getattr__(self, name: str) -> Any:
        if not vars(self) and not name.startswith("_"):
            # A checkpoint that holds `q = tools.query` is loaded before any tool is bound.
            return _stub(name)
        raise AttributeError(f"There is no tool {name!r}. There are: {', '.join(vars(self))}.")

    def __repr__(self) -> str:
        return "\n".join(
            f"tools.{name}{inspect.signature(tool)}\n"
            f"{textwrap.indent(tool.__doc__ or '', '    ')}".rstrip()
            for name, tool in vars(self).items()
        )

    def __reduce__(self) -> str:
        return "tools"


tools = Tools()


class _Importer:
    """Models write `import tools`. This is asked last, so a real module of that name wins."""

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        loader: Any = self
        found = name == "tools" and vars(tools)
        return importlib.machinery.ModuleSpec(name, loader) if found else None

    def create_module(self, spec: object) -> None:
        pass

    def exec_module(self, module: ModuleType) -> None:
        sys.modules["tools"] = tools  # type: ignore[assignment]


sys.meta_path.append(_Importer())


def bind(specs: list[dict[str, Any]]) -> None:
    """As a built-in, which outlasts `%reset` and is seen by the workspace's modules too."""
    vars(tools).clear()
    vars(tools).update({spec["name"]: _documented(spec) for spec in specs})
    if specs:
        vars(builtins)["tools"] = tools
    else:
        vars(builtins).pop("tools", None)
