"""Jupyter Kernel Gateway's API: kernels over REST, and their messages over a websocket."""

from __future__ import annotations

from importlib.metadata import version
from typing import Any

from fastapi import Request, Response, WebSocket
from pydantic import BaseModel

from ...tasks import Tasks, settled
from ...text import listing
from ..frontend import Frontend, new_api, tenant_of, while_connected
from ..parsing import parse
from ..problems import Json, Problem
from ..service import Service
from .channels import serve_channels
from .directory import Directory, session_of
from .kernels import NAME

LANGUAGES_SECONDS = 10.0


def _spec(name: str) -> dict[str, Any]:
    spec = {
        "argv": [],
        "env": {},
        "display_name": f"{'Python 3' if name == NAME else name.capitalize()} (kernelpool)",
        "language": "python" if name == NAME else name,
        "interrupt_mode": "message",
        "metadata": {"debugger": False},
    }
    return {"name": name, "spec": spec, "resources": {}}


class NewKernel(BaseModel):
    name: str | None = None


def frontend(service: Service) -> Frontend:
    api, kernels = new_api(_render), Directory(service)
    tasks = Tasks()

    async def names() -> list[str]:
        """Python's alone while the image is being built, or the engine is down."""
        asking = tasks.spawn(service.pool.languages(), awaited=True)
        answered = await settled(asking, LANGUAGES_SECONDS) and not asking.exception()
        return [NAME, *(name for name in (asking.result() if answered else ()) if name != "python")]

    async def known(name: str) -> str:
        if name in (NAME, "python"):
            return NAME
        if name not in (there := await names()):
            raise Problem(404, f"There is no kernel spec {name!r:.60}, only {listing(there, 20)}.")
        return name

    @api.get("/api")
    async def about() -> Any:
        return {"version": version("kernelpool")}

    @api.get("/api/kernelspecs")
    async def list_specs() -> Any:
        return {"default": NAME, "kernelspecs": {name: _spec(name) for name in await names()}}

    @api.get("/api/kernelspecs/{name}")
    async def get_spec(name: str) -> Any:
        return _spec(await known(name))

    @api.get("/api/kernels")
    async def list_kernels(request: Request) -> Any:
        return await kernels.models(request)

    @api.post("/api/kernels")
    async def start(request: Request) -> Response:
        name = await known(parse(NewKernel, await request.body()).name or NAME)
        kernel = await while_connected(request, kernels.start(tenant_of(request), name))
        return Json(kernel.model(), 201, {"Location": f"/api/kernels/{kernel.id}"})

    @api.get("/api/kernels/{id}")
    async def get_kernel(request: Request, id: str) -> Any:
        return await kernels.model(tenant_of(request), id)

    @api.delete("/api/kernels/{id}", status_code=204)
    async def shut_down(request: Request, id: str) -> None:
        await kernels.shut_down(tenant_of(request), id)

    @api.post("/api/kernels/{id}/interrupt", status_code=204)
    async def interrupt(request: Request, id: str) -> None:
        (await kernels.running(tenant_of(request), id)).bridge.interrupt()

    @api.post("/api/kernels/{id}/restart")
    async def restart(request: Request, id: str) -> Any:
        kernel = await kernels.running(tenant_of(request), id)
        await kernel.bridge.restart()
        return kernel.model()

    @api.websocket("/api/kernels/{id}/channels")
    async def channels(websocket: WebSocket, id: str) -> None:
        await serve_channels(websocket, await kernels.running(tenant_of(websocket), id))

    return Frontend(
        app=api, paths=("/api",), token_query="token", session_of=session_of, render=_render
    )


def _render(problem: Problem) -> Response:
    body = {"reason": problem.kind, "message": problem.message}
    return Json(body, problem.status_code, problem.headers)
