"""Everything that a program can rely on, as one fact a line.

    PYTHONPATH=tests python -m support.surface    # adds the new facts to tests/surface.txt

The facts are small, so that a compatible change only adds lines: a new optional argument, field,
flag or route. A change that would break a caller takes a line away.
"""

import asyncio
import dataclasses
import importlib.metadata
import inspect
import re
import warnings
from pathlib import Path
from typing import get_args

from fastapi import FastAPI

import kernelpool
from kernelpool import config, result
from kernelpool.cli import app as cli
from kernelpool.cli import errors, settings
from kernelpool.jupyter import kernelspec
from kernelpool.remote.client import AsyncRemotePool, RemotePool
from kernelpool.server import metrics, v1
from kernelpool.server.app import FRONTENDS
from kernelpool.server.mcp.tools import TOOLS
from kernelpool.server.service import Service
from kernelpool.session.workspace.files import AsyncFiles
from kernelpool.sync.session import Files

RECORD = Path(__file__).parents[1] / "surface.txt"

# Calls return these, so their members are public although their names are not.
_RETURNED = {
    "Session.files": Files,
    "AsyncSession.files": AsyncFiles,
    "connect()": RemotePool,
    "connect_async()": AsyncRemotePool,
}
# The page's own data, and the routes that only refuse.
_PRIVATE_ROUTES = re.compile(r" /(dashboard\.json|\{path\}|contexts\{rest\})")
_MADE_BY_USERS = ("Limits", "Pool", "AsyncPool")
_PROTOCOLS = ("__enter__", "__aenter__", "__await__")


def callable_facts(name, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    required = [p.name for p in parameters if p.default is p.empty and p.kind != p.VAR_KEYWORD]
    kind = "coroutine" if inspect.iscoroutinefunction(function) else "function"
    yield f"{name}: {kind} that requires ({', '.join(required)})"
    for place, p in enumerate(parameters):
        if p.kind != p.VAR_KEYWORD and not p.name.startswith("_"):
            default = "" if p.default is p.empty else f" = {p.default!r}"
            where = "" if p.kind == p.KEYWORD_ONLY else f", at place {place}"
            yield f"{name}: takes {p.name}{default}{where}"


def _class_facts(name, kind):
    if issubclass(kind, Exception):
        yield from (f"{name}: is a {base.__name__}" for base in kind.__mro__[1:-2])
        yield from (f"{name}.{attribute}: attribute" for attribute in vars(kind("")))
        return
    if name in _MADE_BY_USERS:
        yield from callable_facts(name, kind)
    fields = [f.name for f in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    for member in {*dir(kind), *fields, *inspect.get_annotations(kind)}:
        value = getattr(kind, member, None)
        if member in _PROTOCOLS:
            yield f"{name}.{member}: protocol"
        elif not member.startswith("_"):
            if inspect.isroutine(value):
                yield from callable_facts(f"{name}.{member}", value)
            else:
                yield f"{name}.{member}: attribute"


def _python():
    yield f"__version__: {type(kernelpool.__version__).__name__}"
    for name, value in {n: getattr(kernelpool, n) for n in kernelpool.__all__}.items():
        yield f"{name}: exported"
        yield from (_class_facts if inspect.isclass(value) else callable_facts)(name, value)
    for name, kind in _RETURNED.items():
        yield from _class_facts(name, kind)
    defaults = inspect.signature(config.Settings).parameters
    for name in defaults:
        yield f"Pool: takes {name} = {defaults[name].default!r}"
    yield from (f"Result.status: may be {status}" for status in get_args(result.Status))
    yield from (f"Result.state: may be {fate}" for fate in get_args(result.Fate))
    keys = kernelpool.Result(status="ok", exit_code=0).to_dict()
    yield from (f"Result.to_dict: gives {key}" for key in keys)


def _command_facts(name, command):
    yield f"{name}: requires ({', '.join(p.name for p in command.params if p.required)})"
    for parameter in command.params:
        if parameter.param_type_name == "argument":
            yield f"{name}: takes an argument {parameter.name}"
            continue
        kind = "switch" if parameter.is_flag else "values" if parameter.multiple else "value"
        for flag in (*parameter.opts, *parameter.secondary_opts):
            yield f"{name}: takes {flag} ({kind})"
    for word, inner in getattr(command, "commands", {}).items():
        yield from _command_facts(f"{name} {word}", inner)


def _command_line():
    yield from _command_facts("kernelpool", cli._assemble())
    yield from (f"setting {name}" for name in settings._known)
    package = Path(kernelpool.__file__).parent
    source = "".join(file.read_text("utf-8") for file in package.rglob("*.py"))
    for name in re.findall(r'"KERNELPOOL_([A-Z_]+)"', source):
        if name.lower() not in settings._known:
            yield f"variable KERNELPOOL_{name}"
    for name in ("USAGE", "FAILURE", "INTERRUPTED", "BROKEN_PIPE"):
        yield f"exit code {getattr(errors, name)}: {name.lower()}"


def _installed_kernel():
    """Users' kernelspecs hold these, and are not written again on an upgrade."""
    module, function = re.search(r"from (\S+) import (\w+)", kernelspec._START).groups()
    assert callable(getattr(importlib.import_module(module), function))
    yield f"kernelspec: runs {module}:{function}"
    for point in importlib.metadata.distribution("kernelpool").entry_points:
        yield f"entry point {point.name}: in {point.group}"


def _schema_facts(name, schema, *, is_input):
    yield from (f"{name}: has {field}" for field in schema.get("properties", ()))
    if is_input:
        yield f"{name}: requires ({', '.join(sorted(schema.get('required', ())))})"


def _route_facts(document):
    def resolved(content):
        schema = content.get("application/json", {}).get("schema", {})
        schema = schema.get("anyOf", [schema])[0]
        known = document.get("components", {}).get("schemas", {})
        return known.get(schema.get("$ref", "").rpartition("/")[2], schema)

    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            name = f"{method.upper()} {path}"
            yield f"{name}: route"
            for p in operation.get("parameters", ()):
                if p["in"] != "path":
                    verb = "requires" if p["required"] else "takes"
                    yield f"{name}: {verb} {p['in']} {p['name']}"
            if body := operation.get("requestBody"):
                yield from _schema_facts(f"{name} body", resolved(body["content"]), is_input=True)
            for status, answer in operation["responses"].items():
                if status.startswith("2"):
                    yield f"{name}: answers {status}"
                    schema = resolved(answer.get("content", {}))
                    yield from _schema_facts(f"{name} answer", schema, is_input=False)


def _service_facts(service):
    api = v1.api_of(service)
    yield from _route_facts(api.openapi())
    # No schema lists these. The guard answers the first two, which tests/server checks.
    yield from (f"GET {path}: route" for path in ("/healthz", "/readyz", api.openapi_url))
    for frontend in (make(service) for make in FRONTENDS):
        yield from (f"served: {path}" for path in frontend.paths)
        if isinstance(frontend.app, FastAPI):
            # The bodies of these are for E2B and Jupyter to define.
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Duplicate Operation ID")
                facts = _route_facts(frontend.app.openapi())
            yield from (fact for fact in facts if fact.endswith(": route"))
    for name, tool in TOOLS.items():
        yield from _schema_facts(f"MCP {name}", tool.model_json_schema(), is_input=True)
    for metric in metrics.Visible(service, metrics.watch(service.pool), *service.tenants).collect():
        if metric.name.startswith("kernelpool"):
            yield f"metric {metric.name}: {metric.type}"


async def _service():
    async with kernelpool.AsyncPool(warm=0, preload=()) as pool:
        return set(_service_facts(Service(pool._core)))


def current():
    facts = {*_python(), *_command_line(), *_installed_kernel(), *asyncio.run(_service())}
    return {fact for fact in facts if not _PRIVATE_ROUTES.search(fact)}


def recorded():
    return set(RECORD.read_text().splitlines())


if __name__ == "__main__":
    RECORD.write_text("".join(f"{fact}\n" for fact in sorted(recorded() | current())))
